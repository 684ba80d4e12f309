//! The active controller's requests and responses.
//!
//! Postcard encodes these types by position, so add variants last, and give a new request its
//! [level](Request::level). A list of results is in the order of the request's list.

use std::collections::BTreeSet;
use std::num::NonZeroU64;

use penstock_config::AlterOp;
use penstock_core::access::{Acl, AclFilter, Change};
use penstock_core::link_messages::LinkChange;
use penstock_core::metadata::{
    FeatureLevel, LinkStop, ManifestHead, Nodes, Overrides, RaftId, TopicLink,
};
use penstock_core::tag_values::Restoration;
use penstock_core::{
    ApiError, BrokerEpoch, Endpoint, ErrorCode, LeaderEpoch, Millis, NodeId, Offset, PartitionId,
    ProducerId, TopicId,
};
use serde::{Deserialize, Serialize};

pub type Outcome<T = ()> = Result<T, ApiError>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Creates topics, answered by [`Response::Created`].
    CreateTopics { topics: Vec<NewTopic>, validate_only: bool },
    /// Deletes topics, answered by [`Response::Deleted`].
    DeleteTopics(Vec<TopicRef>),
    /// Allocates a block of producer ids, answered by [`Response::ProducerIds`].
    AllocateProducerIds,
    /// A partition leader's ISR changes, with its broker epoch, answered by [`Response::Isr`].
    AlterPartition { broker_epoch: BrokerEpoch, changes: Vec<IsrChange> },
    /// Reports that these logs on the sender are unusable, answered by [`Response::Done`].
    ReplicaFailed { broker_epoch: BrokerEpoch, partitions: Vec<PartitionId> },
    /// Changes dynamic configuration, answered by [`Response::Each`].
    AlterConfigs { changes: Vec<ConfigChange>, validate_only: bool },
    /// Starts or cancels reassignments, answered by [`Response::Each`].
    AlterReassignments { reassignments: Vec<Reassignment>, allow_replication_factor_change: bool },
    /// Elects leaders, for every partition that needs one if `partitions` is `None`. Answered by
    /// [`Response::Elected`].
    ElectLeaders { election: Election, partitions: Option<Vec<NamedPartition>> },
    /// Unregisters a fenced broker, answered by [`Response::Done`].
    UnregisterBroker(NodeId),
    /// Describes the quorum, answered by [`Response::Quorum`].
    DescribeQuorum,
    /// Adds partitions to topics, answered by [`Response::Each`].
    CreatePartitions { topics: Vec<NewPartitions>, validate_only: bool },
    /// Reports logs on the sender that are intact but unwritable, answered by [`Response::Done`].
    ReplicaUnwritable { broker_epoch: BrokerEpoch, partitions: Vec<PartitionId> },
    /// Applies each set of access changes atomically, answered by [`Response::Each`].
    AlterAccess(Vec<Vec<Change>>),
    /// Deletes the ACLs that match each filter, answered by [`Response::DeletedAcls`].
    DeleteAcls(Vec<AclFilter>),
    /// Raises the feature level, answered by [`Response::Done`]. Sent only to a controller that
    /// reads level 2.
    RaiseLevel { level: FeatureLevel, validate_only: bool },
    /// Lists the feature levels that the local node knows of, answered by [`Response::Levels`].
    DescribeLevels,
    /// Reports that the leader's logs have records of these epochs, which the metadata lacks
    /// because it was restored from an older backup. Answered by [`Response::Done`].
    RaiseLeaderEpochs(Vec<(PartitionId, LeaderEpoch)>),
    /// Reports that the sender leads these partitions and has damaged records or overdue I/O in
    /// them. Answered by [`Response::Done`].
    ReplicaDamaged { broker_epoch: BrokerEpoch, partitions: Vec<PartitionId> },
    /// Adds or removes a voter, answered by [`Response::Done`] once the change has committed.
    ChangeVoters(VoterChange),
    /// Adds the assigned partitions, with the logs of the lost topic `id`, in a leader epoch that is
    /// reckoned from `wall_ms`. Answered by [`Response::Created`].
    AdoptTopic { id: TopicId, topic: NewTopic, wall_ms: i64 },
    /// Starts reassignments that copy at most `throttle` bytes a second, or changes the throttle of
    /// those in progress. Answered by [`Response::Each`].
    AlterThrottledReassignments {
        reassignments: Vec<Reassignment>,
        allow_replication_factor_change: bool,
        throttle: NonZeroU64,
    },
    /// Sets `transaction.version`, answered by [`Response::Done`].
    SetTransactionVersion { version: u8, allows_downgrade: bool, validate_only: bool },
    /// A leader's changes to what its partitions have in tiered storage, answered by [`Response::Done`].
    CommitRemoteLogs(Vec<RemoteCommit>),
    /// Creates a topic from objects in the bucket, answered by [`Response::Created`].
    RestoreTopic(NewTopic, Restoration),
    /// An operator's change to a cluster link, answered by [`Response::Done`].
    AlterLink(Box<LinkChange>),
    /// Brings a link's topics and ACLs in line with its source. Answered by [`Response::Each`], with a
    /// result for each topic.
    SyncLink(Box<LinkSync>),
    /// A leader's changes to its linked partitions, answered by [`Response::Done`].
    CommitLinkedLogs(Vec<LinkCommit>),
}

impl Request {
    /// The feature level that the request needs. At a lower level the request fails unsent.
    pub fn level(&self) -> FeatureLevel {
        let is_new =
            |change: &Change| matches!(change, Change::Quota(_, it, _) if it.is_fractional());
        let is_new_resource = |change: &ConfigChange| {
            matches!(change.resource, ConfigResource::Group(_) | ConfigResource::ClientMetrics(_))
        };
        match self {
            Self::AlterConfigs { changes, .. } if changes.iter().any(is_new_resource) => {
                FeatureLevel::V2
            }
            Self::AlterAccess(sets) if sets.iter().flatten().any(is_new) => FeatureLevel::V2,
            Self::CreateTopics { .. }
            | Self::DeleteTopics(_)
            | Self::AllocateProducerIds
            | Self::AlterPartition { .. }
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
            Self::ChangeVoters(_) | Self::AdoptTopic { .. } => FeatureLevel::V2,
            Self::AlterThrottledReassignments { .. } => FeatureLevel::V2,
            Self::SetTransactionVersion { .. } => FeatureLevel::V2,
            Self::CommitRemoteLogs(_) | Self::RestoreTopic(..) => FeatureLevel::V2,
            Self::AlterLink(_) | Self::SyncLink(_) | Self::CommitLinkedLogs(_) => FeatureLevel::V2,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum VoterChange {
    /// Gives a vote to the controller that the other nodes reach at this address.
    Add(NodeId, Endpoint),
    Remove(NodeId),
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
    /// The partition count, or -1 for the default or with `assignments`.
    pub partitions: i32,
    /// The replication factor, or -1 for the default or with `assignments`.
    pub replication_factor: i16,
    /// Each partition's index and replicas, or empty for the controller to place the replicas.
    pub assignments: Vec<(i32, Vec<NodeId>)>,
    pub overrides: Overrides,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewPartitions {
    pub topic: String,
    /// The topic's new partition count.
    pub total: i32,
    /// The replicas of each new partition, or `None` for the controller to place them.
    pub assignments: Option<Vec<Vec<NodeId>>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreatedTopic {
    /// The topic's id, which is zero with `validate_only`.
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
    /// Each ISR member with the broker epoch that it fetched in, which is checked if it is joining.
    pub isr: Vec<(NodeId, BrokerEpoch)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteCommit {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    /// The partition's start rises to this offset.
    pub start: Offset,
    pub manifest: Option<ManifestHead>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkSync {
    pub link: String,
    pub topics: Vec<TopicSync>,
    /// The source's ACLs, if they differ from what this cluster has of them.
    pub acls: Option<BTreeSet<Acl>>,
    /// The source's brokers, if one of them is new.
    pub brokers: Option<Vec<Endpoint>>,
}

/// A topic as the source has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicSync {
    pub name: String,
    pub partitions: i32,
    pub link: TopicLink,
    /// Set to reverse a link: this cluster's topic, and where the source was promoted in each partition.
    pub reverses: Option<(TopicId, Vec<Offset>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkCommit {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    /// The offset at which the copy begins, or why it stops.
    pub outcome: Result<Offset, LinkStop>,
}

/// The result of an ISR change. A change that is rejected at the current partition epoch still
/// bumps that epoch, so that no earlier attempt can be applied later. After any response, the
/// latest image therefore holds the committed ISR and a partition epoch to propose against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IsrOutcome {
    Applied,
    /// This request did not change the ISR, and never will.
    Refused(ErrorCode),
    /// The request was sent more than once, and an earlier attempt may have been applied.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ConfigResource {
    Topic(String),
    Broker(NodeId),
    /// The default for every broker.
    Cluster,
    /// One group. This variant and the later ones need level 2.
    Group(String),
    /// A client metrics subscription.
    ClientMetrics(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigChange {
    pub resource: ConfigResource,
    /// Whether the overrides that are not named are dropped, as in Kafka's AlterConfigs.
    pub replace: bool,
    pub edits: Vec<(String, AlterOp, Option<String>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reassignment {
    pub partition: NamedPartition,
    /// The new replicas, or `None` to cancel the reassignment.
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
    /// The learners, and the brokers that follow the log.
    pub observers: Vec<QuorumReplica>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuorumReplica {
    pub node: NodeId,
    /// The Raft id. This field and `endpoint` are set only for controllers.
    pub raft_id: Option<RaftId>,
    pub endpoint: Option<Endpoint>,
    /// One past the last entry that the replica holds.
    pub log_end: u64,
    /// How long ago the replica was last heard from.
    pub silent_ms: Millis,
}
