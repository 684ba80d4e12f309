//! The group coordinator's requests and responses.

pub(crate) mod offsets;
pub(crate) mod share;
pub(crate) mod transactions;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use penstock_core::batch::Marker;
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::work::PIECE;
pub use offsets::FetchedOffsets;

/// The most log bytes for one offset commit, one classic group's members, or one assignment.
pub(crate) const MAX_STORED_BYTES: usize = 16 << 20;

/// Identifies a request, so that the caller can route its reply.
pub type Token = u64;
pub type Reply = Result<Response, ApiError>;

pub type Partitions = BTreeSet<PartitionId>;
/// A topic's name and a partition index.
pub type NamedPartition = (String, i32);

/// A group's offset in a linked partition, with its metadata.
pub type LinkedOffset = (PartitionId, Offset, String);

#[derive(Clone, Debug)]
pub enum Request {
    /// JoinGroup, answered by [`Response::Joined`] or [`Response::MemberIdRequired`].
    Join(Box<Join>),
    /// SyncGroup, answered by [`Response::Synced`].
    Sync {
        identity: MemberIdentity,
        protocol_type: Option<String>,
        protocol: Option<String>,
        assignments: Vec<(String, Bytes)>,
    },
    /// A classic member's heartbeat, answered by [`Response::Done`].
    Heartbeat(MemberIdentity),
    /// LeaveGroup, with each member's reason, answered by [`Response::Each`].
    Leave(Vec<(MemberIdentity, Option<String>)>),
    /// ConsumerGroupHeartbeat, answered by [`Response::ConsumerGroupHeartbeat`].
    ConsumerHeartbeat(Box<ConsumerGroupHeartbeat>),
    /// OffsetCommit, answered by [`Response::Each`].
    Commit {
        identity: MemberIdentity,
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
        /// How long to keep the offsets, which only old clients send.
        retention_ms: Option<i64>,
        /// The topics' ids, if the request gave those in place of names.
        topic_ids: Option<Arc<BTreeSet<TopicId>>>,
    },
    /// Offsets that a cluster link has read from its source, answered by [`Response::Each`].
    CommitLinked(Vec<LinkedOffset>),
    /// An offset commit that takes effect with its transaction, answered by [`Response::Each`].
    TxnOffsetCommit {
        identity: MemberIdentity,
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
        id_and_epoch: transactions::ProducerIdAndEpoch,
        /// The transaction's serial, if it was verified with the transaction coordinator.
        serial: Option<u64>,
        /// The topics' ids, if the request gave those in place of names.
        topic_ids: Option<Arc<BTreeSet<TopicId>>>,
    },
    /// A marker that ends a transaction for every group, answered by [`Response::Done`].
    WriteTxnMarker(Marker),
    /// OffsetFetch, answered by [`Response::Offsets`].
    FetchOffsets {
        identity: MemberIdentity,
        /// The partitions to fetch, or `None` for all.
        partitions: Option<Vec<NamedPartition>>,
        /// Whether to report the partitions that have an offset pending in a transaction (KIP-447).
        require_stable: bool,
    },
    /// OffsetDelete, answered by [`Response::Each`].
    DeleteOffsets(Vec<NamedPartition>),
    /// A request that only a share group takes.
    Share(share::Request),
    /// Describes the group, answered by [`Response::Described`].
    Describe,
    /// Deletes the group, answered by [`Response::Done`].
    Delete,
    /// Lists a page of the groups, answered by [`Response::Listed`].
    List {
        /// The lowest group id to list.
        from: String,
    },
}

impl Request {
    /// Splits a large OffsetCommit into requests that a shard can handle in separate turns. A
    /// commit that is too large to store stays whole, to be refused.
    pub fn into_pieces(self, group: &str) -> Vec<Self> {
        let bytes = |(at, position): &(_, OffsetAndMetadata)| position.stored_bytes(group, at);
        match self {
            Self::Commit { identity, offsets, retention_ms, topic_ids }
                if offsets.len() > PIECE
                    && offsets.iter().map(bytes).sum::<usize>() <= MAX_STORED_BYTES =>
            {
                let (count, mut rest) = (offsets.len().div_ceil(PIECE), offsets.into_iter());
                let piece = |_| {
                    let offsets = rest.by_ref().take(PIECE).collect();
                    let (identity, topic_ids) = (identity.clone(), topic_ids.clone());
                    Self::Commit { identity, offsets, retention_ms, topic_ids }
                };
                (0..count).map(piece).collect()
            }
            whole => vec![whole],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    Done,
    /// Each item's error in the request's order, with `None` for a success.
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
        assignment: Option<Arc<Partitions>>,
    },
    Offsets(FetchedOffsets),
    Described(Description),
    Listed(Page<Listing>),
    Share(share::Response),
    Transaction(transactions::Response),
}

/// One page of a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The id that the next page starts from, unless this page is the last.
    pub next: Option<String>,
}

/// The member that sends a request. A non-member has an empty id and a negative generation.
#[derive(Clone, Debug, Default)]
pub struct MemberIdentity {
    pub member: String,
    pub instance: Option<String>,
    /// The classic group's generation, or the member epoch in the consumer protocol.
    pub generation: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientInfo {
    pub id: String,
    pub host: String,
}

/// The principal and address that ACLs are checked against.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct User {
    pub principal: String,
    pub address: IpAddr,
}

#[derive(Clone, Debug, Default)]
pub struct Join {
    pub identity: MemberIdentity,
    pub client: ClientInfo,
    pub session_timeout_ms: Millis,
    pub rebalance_timeout_ms: Millis,
    pub protocol_type: String,
    /// The supported protocols in order of preference, each with its metadata.
    pub protocols: Vec<(String, Bytes)>,
    pub reason: Option<String>,
    /// Whether the request's version supports `MEMBER_ID_REQUIRED`.
    pub requires_known_member_id: bool,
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
    /// Each member's id, instance id and metadata. Only the leader gets this list.
    pub members: Vec<(String, Option<String>, Bytes)>,
}

/// A heartbeat of the consumer protocol. A field that is `None` is unchanged.
#[derive(Clone, Debug, Default)]
pub struct ConsumerGroupHeartbeat {
    pub identity: MemberIdentity,
    pub client: ClientInfo,
    /// The authenticated user, if ACLs are on.
    pub user: Option<User>,
    pub rack: Option<String>,
    pub rebalance_timeout_ms: Option<Millis>,
    pub topics: Option<BTreeSet<String>>,
    pub regex: Option<String>,
    pub assignor: Option<String>,
    pub owned: Option<Partitions>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OffsetAndMetadata {
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub metadata: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub id: String,
    /// The group's type: `classic`, `consumer` or `share`.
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
    /// Which member caused the last rebalance, and why.
    pub last_rebalance: String,
    pub members: Vec<DescribedMember>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DescribedMember {
    pub id: String,
    pub instance: Option<String>,
    pub client: ClientInfo,
    /// The member's metadata. This field and `assignment` are set in the classic protocol.
    pub metadata: Bytes,
    pub assignment: Bytes,
    /// The member epoch. This field and the later ones are set in the consumer protocol.
    pub epoch: i32,
    pub is_classic: bool,
    pub rack: Option<String>,
    pub topics: Arc<BTreeSet<String>>,
    pub regex: Option<Arc<str>>,
    pub assigned: Arc<Partitions>,
    pub target: Arc<Partitions>,
}

/// An error without further explanation, for codes that are a routine part of the protocol.
pub(crate) fn api_error(code: ErrorCode) -> ApiError {
    code.because(format!("{code:?}"))
}
