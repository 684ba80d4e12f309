//! What can be asked of a group, and the answers.

use std::collections::BTreeSet;
use std::net::IpAddr;

use bytes::Bytes;
use penstock_core::batch::Marker;
use penstock_core::{ErrorCode, LeaderEpoch, Millis, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::transactions;

pub type Partitions = BTreeSet<PartitionId>;
/// A topic's name and an index.
pub type NamedPartition = (String, i32);

#[derive(Clone, Debug)]
pub enum Request {
    /// Answered by [`Response::Joined`] or [`Response::MemberIdRequired`].
    Join(Box<Join>),
    /// Answered by [`Response::Synced`].
    Sync {
        who: Identity,
        protocol_type: Option<String>,
        protocol: Option<String>,
        assignments: Vec<(String, Bytes)>,
    },
    /// Answered by [`Response::Done`].
    Heartbeat(Identity),
    /// Each with its reason. Answered by [`Response::Each`].
    Leave(Vec<(Identity, Option<String>)>),
    /// Answered by [`Response::ConsumerGroupHeartbeat`].
    ConsumerHeartbeat(Box<ConsumerGroupHeartbeat>),
    /// Answered by [`Response::Each`].
    Commit {
        who: Identity,
        positions: Vec<(NamedPartition, Position)>,
        /// Old clients may say how long to keep them.
        retention_ms: Option<i64>,
    },
    /// The same, to take effect when a transaction commits.
    TxnOffsetCommit {
        who: Identity,
        positions: Vec<(NamedPartition, Position)>,
        holder: transactions::ProducerIdAndEpoch,
        /// Of the transaction, if its coordinator was asked.
        serial: Option<u64>,
    },
    /// Ends a transaction for every group. Answered by [`Response::Done`].
    Mark(Marker),
    /// Answered by [`Response::Offsets`].
    FetchOffsets {
        who: Identity,
        /// `None` asks for all.
        partitions: Option<Vec<NamedPartition>>,
        /// Only offsets that no transaction has changed or may change will do.
        is_stable: bool,
    },
    /// Answered by [`Response::Each`].
    DeleteOffsets(Vec<NamedPartition>),
    /// Answered by [`Response::Described`].
    Describe,
    /// Answered by [`Response::Done`].
    Delete,
    /// Of every group. Answered by [`Response::Listed`].
    List,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    Done,
    /// In the order asked, `None` for a success.
    Each(Vec<Option<ErrorCode>>),
    MemberIdRequired(String),
    Joined(Joined),
    Synced {
        protocol_type: String,
        protocol: String,
        assignment: Bytes,
    },
    ConsumerGroupHeartbeat {
        member: String,
        epoch: i32,
        interval_ms: Millis,
        assignment: Option<Partitions>,
    },
    /// If stable ones were asked for, with the partitions that have one pending in a transaction.
    Offsets(Vec<(NamedPartition, Option<Position>)>, BTreeSet<NamedPartition>),
    Described(Description),
    Listed(Vec<Listing>),
    Transaction(transactions::Response),
}

/// Who is asking. Someone outside the group has no member id and a negative generation.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub member: String,
    pub instance: Option<String>,
    /// In the consumer protocol, the member's epoch.
    pub generation: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Client {
    pub id: String,
    pub host: String,
}

/// Whom ACLs are checked for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct User {
    pub principal: String,
    pub address: IpAddr,
}

#[derive(Clone, Debug, Default)]
pub struct Join {
    pub who: Identity,
    pub client: Client,
    pub session_timeout_ms: Millis,
    pub rebalance_timeout_ms: Millis,
    pub protocol_type: String,
    /// By preference, each with its metadata.
    pub protocols: Vec<(String, Bytes)>,
    pub reason: Option<String>,
    /// What the request's version lets the client understand.
    pub takes_member_id_first: bool,
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Joined {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub member: String,
    pub skip_assignment: bool,
    /// For the leader: each member's id, instance id and metadata.
    pub members: Vec<(String, Option<String>, Bytes)>,
}

/// `None` means "as before".
#[derive(Clone, Debug, Default)]
pub struct ConsumerGroupHeartbeat {
    pub who: Identity,
    pub client: Client,
    /// Given if ACLs are on.
    pub user: Option<User>,
    pub rack: Option<String>,
    pub rebalance_timeout_ms: Option<Millis>,
    pub topics: Option<BTreeSet<String>>,
    pub regex: Option<String>,
    pub assignor: Option<String>,
    pub owned: Option<Partitions>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub metadata: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub id: String,
    /// `classic` or `consumer`.
    pub kind: &'static str,
    pub protocol_type: String,
    pub state: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub listing: Listing,
    pub epoch: i32,
    /// The chosen protocol or assignor.
    pub protocol: String,
    /// Which member caused it, and why.
    pub last_rebalance: String,
    pub members: Vec<DescribedMember>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DescribedMember {
    pub id: String,
    pub instance: Option<String>,
    pub client: Client,
    /// In the classic protocol.
    pub metadata: Bytes,
    pub assignment: Bytes,
    /// In the consumer protocol.
    pub epoch: i32,
    pub rack: Option<String>,
    pub topics: BTreeSet<String>,
    pub regex: Option<String>,
    pub assigned: Partitions,
    pub target: Partitions,
}
