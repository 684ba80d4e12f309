//! What a node may ask of the active controller, and the answers.
//!
//! These cross the wire by position: add variants last, and give a new request its
//! [level](Request::level). A list of results is in the order of the list that was asked.

use penstock_config::AlterOp;
use penstock_core::Endpoint;
use penstock_core::access::{Acl, AclFilter, Change};
use penstock_core::metadata::Overrides;
use penstock_core::metadata::{FeatureLevel, Nodes, RaftId};
use penstock_core::{
    ApiError, BrokerEpoch, ErrorCode, LeaderEpoch, Millis, NodeId, PartitionId, ProducerId, TopicId,
};
use serde::{Deserialize, Serialize};

pub type Outcome<T = ()> = Result<T, ApiError>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Response::Created`].
    CreateTopics { topics: Vec<NewTopic>, validate_only: bool },
    /// Answered by [`Response::Deleted`].
    DeleteTopics(Vec<TopicRef>),
    /// Answered by [`Response::ProducerIds`].
    AllocateProducerIds,
    /// From a partition leader, with its own epoch. Answered by [`Response::Isr`].
    AlterIsr { broker_epoch: BrokerEpoch, changes: Vec<IsrChange> },
    /// These logs on the asking broker are damaged. Answered by [`Response::Done`].
    ReplicaFailed { broker_epoch: BrokerEpoch, partitions: Vec<PartitionId> },
    /// Answered by [`Response::Each`].
    AlterConfigs { changes: Vec<ConfigChange>, validate_only: bool },
    /// Answered by [`Response::Each`].
    AlterReassignments { reassignments: Vec<Reassignment>, allow_replication_factor_change: bool },
    /// `None` means every partition that needs it. Answered by [`Response::Elected`].
    ElectLeaders { election: Election, partitions: Option<Vec<NamedPartition>> },
    /// Answered by [`Response::Done`].
    UnregisterBroker(NodeId),
    /// Answered by [`Response::Quorum`].
    DescribeQuorum,
    /// Answered by [`Response::Each`].
    CreatePartitions { topics: Vec<NewPartitions>, validate_only: bool },
    /// These logs on the asking broker are whole but take no writes. Answered by [`Response::Done`].
    ReplicaUnwritable { broker_epoch: BrokerEpoch, partitions: Vec<PartitionId> },
    /// Each set is made whole or not at all. Answered by [`Response::Each`].
    AlterAccess(Vec<Vec<Change>>),
    /// Answered by [`Response::DeletedAcls`].
    DeleteAcls(Vec<AclFilter>),
    /// Answered by [`Response::Done`]. It is sent only to a controller that reads level 2.
    RaiseLevel { level: FeatureLevel, validate_only: bool },
    /// Answered by [`Response::Levels`], from what the asking node itself knows.
    DescribeLevels,
    /// The asking leader's logs have records of these epochs, which the metadata has yet to reach
    /// since it was restored from an older copy. Answered by [`Response::Done`].
    RaiseLeaderEpochs(Vec<(PartitionId, LeaderEpoch)>),
    /// The asking broker leads these partitions, and has damaged records in them. Answered by
    /// [`Response::Done`].
    ReplicaDamaged { broker_epoch: BrokerEpoch, partitions: Vec<PartitionId> },
}

impl Request {
    /// The feature level that the cluster must have. Below it the request is refused, and not sent.
    pub fn level(&self) -> FeatureLevel {
        match self {
            Self::CreateTopics { .. }
            | Self::DeleteTopics(_)
            | Self::AllocateProducerIds
            | Self::AlterIsr { .. }
            | Self::ReplicaFailed { .. }
            | Self::AlterConfigs { .. }
            | Self::AlterReassignments { .. }
            | Self::ElectLeaders { .. }
            | Self::UnregisterBroker(_)
            | Self::DescribeQuorum
            | Self::CreatePartitions { .. }
            | Self::ReplicaUnwritable { .. }
            | Self::AlterAccess(_)
            | Self::DeleteAcls(_)
            | Self::RaiseLevel { .. }
            | Self::DescribeLevels => FeatureLevel::V1,
            Self::RaiseLeaderEpochs(_) | Self::ReplicaDamaged { .. } => FeatureLevel::V2,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    Done,
    Each(Vec<Outcome>),
    Created(Vec<Outcome<CreatedTopic>>),
    Deleted(Vec<Outcome<(TopicId, String)>>),
    ProducerIds { first: ProducerId, count: u32 },
    Isr(Vec<IsrOutcome>),
    Elected(Vec<(NamedPartition, Outcome)>),
    Quorum(QuorumReport),
    DeletedAcls(Vec<Vec<Acl>>),
    Levels(Vec<NodeLevel>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeLevel {
    pub node: NodeId,
    pub is_broker: bool,
    pub is_controller: bool,
    pub is_up: bool,
    /// The highest feature level that the node reads, or read when it last ran.
    pub newest: Option<FeatureLevel>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewTopic {
    pub name: String,
    /// -1 for the default, or with `assignments`.
    pub partitions: i32,
    /// -1 for the default, or with `assignments`.
    pub replication_factor: i16,
    /// Each partition's index and replicas. Empty to have them placed.
    pub assignments: Vec<(i32, Vec<NodeId>)>,
    pub overrides: Overrides,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewPartitions {
    pub topic: String,
    /// How many the topic is to have.
    pub total: i32,
    /// The replicas of each new one. `None` to have them placed.
    pub assignments: Option<Vec<Vec<NodeId>>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreatedTopic {
    /// Zero under `validate_only`.
    pub id: TopicId,
    pub partitions: i32,
    pub replication_factor: i16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TopicRef {
    Name(String),
    Id(TopicId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedPartition {
    pub topic: String,
    pub index: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IsrChange {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: i32,
    /// Each member with the broker epoch it fetched under, which is checked for those that join.
    pub isr: Vec<(NodeId, BrokerEpoch)>,
}

/// A change that is refused at the current partition epoch still uses that epoch up, so that no
/// earlier copy of it can land later. After any answer, then, the image already output holds the
/// committed ISR and a partition epoch to propose against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IsrOutcome {
    Applied,
    /// This request did not change the ISR, and never will.
    Refused(ErrorCode),
    /// The request was sent more than once, and an earlier copy may have been applied.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ConfigResource {
    Topic(String),
    Broker(NodeId),
    /// The default for every broker.
    Cluster,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigChange {
    pub resource: ConfigResource,
    /// Whether overrides that are not named are dropped, as AlterConfigs has it.
    pub replace: bool,
    pub edits: Vec<(String, AlterOp, Option<String>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reassignment {
    pub partition: NamedPartition,
    /// `None` cancels.
    pub target: Option<Nodes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Election {
    Preferred,
    Unclean,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuorumReport {
    pub leader: NodeId,
    pub term: u64,
    /// One past the last committed entry.
    pub high_watermark: u64,
    pub voters: Vec<QuorumReplica>,
    /// Learners, and brokers that follow the log.
    pub observers: Vec<QuorumReplica>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuorumReplica {
    pub node: NodeId,
    /// Controllers have both of these.
    pub raft_id: Option<RaftId>,
    pub endpoint: Option<Endpoint>,
    /// One past the last entry that it holds.
    pub log_end: u64,
    /// How long ago it was last heard from.
    pub silent_ms: Millis,
}
