//! The metadata as of one position in the log. Clones share all of their common data.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;

use imbl::ordmap::DiffItem;
use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{
    DeletedTopics, FeatureLevel, Link, MIN_ISR, Overrides, PartitionLink, RaftId, RemoteLog,
    TopicLink, default_min_isr,
};
use crate::access::Access;
use crate::protocol::TRANSACTION_V2;
use crate::{BrokerEpoch, Endpoint, LeaderEpoch, NodeId, PartitionId, TopicId, Uuid};

pub type Nodes = SmallVec<[NodeId; 4]>;

/// Settings by the name of what they belong to. No entry is empty.
pub type NamedOverrides = OrdMap<Arc<str>, Arc<Overrides>>;

/// A topic in an older image and in a newer one.
pub type TopicChange<'a> = (Option<&'a Arc<Topic>>, Option<&'a Arc<Topic>>);

/// The cluster's metadata. An unchanged broker, topic or partition keeps its `Arc` from one image
/// to the next, unless a snapshot came between them. So `Arc::ptr_eq` proves that a value is
/// unchanged, but only suggests that a value has changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    /// The index of the last entry applied.
    pub index: u64,
    /// A random id chosen by the first controller, which distinguishes this log from a new one with
    /// the same cluster id.
    pub metadata_log_id: Uuid,
    /// The feature level, which sets the newest formats that any node may write.
    pub level: FeatureLevel,
    /// The `transaction.version` that an operator has chosen, if any. Set from level 2 on.
    pub chosen_transaction_version: Option<u8>,
    pub quorum: Vec<Member>,
    /// Whether each controller should vote, for those that were added, removed or replaced. Any
    /// other controller votes if the active controller's settings list it. Set from level 2 on.
    pub should_vote: BTreeMap<NodeId, bool>,
    /// A random id for each recovery of the quorum from one survivor, the oldest first. Only a
    /// snapshot changes the list, and a list that is not empty needs level 2.
    pub recoveries: Arc<[Uuid]>,
    pub brokers: OrdMap<NodeId, Arc<Broker>>,
    pub topics: OrdMap<TopicId, Arc<Topic>>,
    pub names: OrdMap<Arc<str>, TopicId>,
    /// The topics deleted from level 2 on.
    pub deleted_topics: DeletedTopics,
    /// The cluster-wide dynamic configuration.
    pub cluster_overrides: Arc<Overrides>,
    /// The dynamic configuration of single brokers, which need not be registered.
    pub broker_overrides: OrdMap<NodeId, Arc<Overrides>>,
    /// The settings of single groups, which need not exist. Set from level 2 on.
    pub group_overrides: NamedOverrides,
    /// The settings of each client metrics subscription (KIP-714). Set from level 2 on.
    pub client_metrics: NamedOverrides,
    /// The cluster links by name, which need level 2.
    pub links: OrdMap<Arc<str>, Arc<Link>>,
    /// The topics that are linked, or were until their promotion.
    pub topic_links: OrdMap<TopicId, Arc<TopicLink>>,
    /// The cluster-wide settings merged from the nodes' files. Set from level 2 on.
    pub file_settings: Arc<Overrides>,
    /// The `min.insync.replicas` in the active controller's file. Used only at level 1.
    pub default_min_isr: u32,
    pub last_broker_epoch: BrokerEpoch,
    pub next_producer_id: i64,
    /// The replica counts of each broker that has a replica.
    pub load: OrdMap<NodeId, Load>,
    pub access: Arc<Access>,
}

/// A controller's membership in the Raft quorum.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub raft_id: RaftId,
    pub endpoint: Endpoint,
    /// Whether the member is a voter. Any other member is a learner, which only follows the log.
    pub votes: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Broker {
    pub id: NodeId,
    pub epoch: BrokerEpoch,
    /// A random id that the broker's process chooses when it starts.
    pub incarnation: Uuid,
    /// Advertised addresses by listener name.
    pub endpoints: BTreeMap<String, Endpoint>,
    pub inter_broker_listener: String,
    pub rack: Option<String>,
    /// The highest feature level that this run of the broker reads.
    pub newest_level: FeatureLevel,
    /// The settings in the broker's file that the controller acts on. Set from level 2 on.
    pub file_settings: Overrides,
    pub fenced: bool,
    /// Whether the broker requested a controlled shutdown, and so stays fenced for this epoch.
    pub shutting_down: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub overrides: Arc<Overrides>,
    pub partitions: Vector<Arc<Partition>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    /// The replicas, the preferred leader first. During a reassignment, includes `adding` and
    /// `removing`.
    pub replicas: Nodes,
    /// The in-sync replicas, which include the leader. Empty if there is no leader.
    pub isr: Nodes,
    pub adding: Nodes,
    pub removing: Nodes,
    /// The eligible leader replicas (ELR): outside the ISR, yet known to hold all committed data.
    pub elr: Nodes,
    /// The last known ELR: replicas that left the ELR because they may have lost data. Any of them
    /// that lost nothing holds every committed record.
    pub last_known_elr: Nodes,
    /// The replicas that reported a damaged log in their current broker epoch.
    pub damaged: Nodes,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    /// A counter that rises with every change to the partition.
    pub partition_epoch: i32,
    /// Each broker that a reassignment has ever added or removed. Set from level 2 on.
    pub assignments: BTreeMap<NodeId, Assignment>,
    /// Set while an adopted partition has had no leader yet, to the topic id in the directories that
    /// its replicas take their logs from. Needs level 2.
    pub adopts: Option<TopicId>,
    /// The throttle of the reassignment in progress, in bytes a second for each broker. It ends with
    /// the reassignment. Set from level 2 on.
    pub throttle: Option<NonZeroU64>,
    /// Set once the partition has used tiered storage, which needs level 2.
    pub remote: Option<Box<RemoteLog>>,
    /// Set once a cluster link has copied to the partition, which needs level 2.
    pub link: Option<Box<PartitionLink>>,
}

/// The partition epochs in which a broker last gained and last lost its replica of a partition.
/// Zero means never, or before level 2.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    pub added_in: i32,
    pub removed_in: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub replicas: u32,
    /// How many partitions have this broker as their preferred leader.
    pub preferred: u32,
}

impl Image {
    pub fn topic_named(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.get(self.names.get(name)?)
    }

    pub fn partition(&self, id: PartitionId) -> Option<(&Arc<Topic>, &Arc<Partition>)> {
        let topic = self.topics.get(&id.topic)?;
        Some((topic, topic.partition(id.index)?))
    }

    /// Whether brokers serve requests of transactions v2 (KIP-890). As in Kafka, that does not depend
    /// on `transaction.version`, so lowering the feature breaks no transaction in progress.
    pub fn serves_transactions_v2(&self) -> bool {
        self.level >= FeatureLevel::V2
    }

    /// The level of `transaction.version`, by which clients choose their transaction protocol.
    pub fn transaction_version(&self) -> u8 {
        let default = if self.serves_transactions_v2() { TRANSACTION_V2 } else { 0 };
        self.chosen_transaction_version.unwrap_or(default)
    }

    /// Whether the broker is registered and not fenced.
    pub fn is_active(&self, broker: NodeId) -> bool {
        self.brokers.get(&broker).is_some_and(|broker| !broker.fenced)
    }

    /// The ISR size below which the high watermark does not advance. The value comes from the
    /// metadata log alone, so that the controller and the leader agree on it.
    pub fn min_isr(&self, topic: &Topic, partition: &Partition) -> usize {
        self.uncapped_min_isr(topic, partition.replication_factor()).min(partition.replicas.len())
    }

    /// The `min.insync.replicas` of the topic's partitions that have this replication factor.
    pub fn uncapped_min_isr(&self, topic: &Topic, replication_factor: usize) -> usize {
        self.configured_min_isr(&topic.overrides).unwrap_or(default_min_isr(replication_factor))
    }

    /// The `min.insync.replicas` of a topic with these settings, or `None` if the default applies.
    /// Level 1 always has a value, since a leader of release 0.1.0 would count differently.
    pub fn configured_min_isr(&self, topic: &Overrides) -> Option<usize> {
        let layers = [topic, &self.cluster_overrides, &self.file_settings];
        let set = layers.iter().find_map(|layer| layer.get(MIN_ISR));
        let at_level_1 = (self.level == FeatureLevel::V1).then_some(self.default_min_isr);
        let count = set.and_then(|text| text.trim().parse().ok()).or(at_level_1)?;
        Some(count.max(1) as usize)
    }

    /// The topics created, changed or deleted since `older`, skipping what the images share.
    pub fn topics_changed_since<'a>(
        &'a self,
        older: &'a Self,
    ) -> impl Iterator<Item = TopicChange<'a>> {
        older.topics.diff(&self.topics).map(|item| match item {
            DiffItem::Add(_, new) => (None, Some(new)),
            DiffItem::Update { old, new } => (Some(old.1), Some(new.1)),
            DiffItem::Remove(_, old) => (Some(old), None),
        })
    }
}

impl Broker {
    /// The address at which other brokers fetch from this broker.
    pub fn inter_broker_endpoint(&self) -> Option<&Endpoint> {
        self.endpoints.get(&self.inter_broker_listener)
    }
}

impl Topic {
    pub fn partition(&self, index: i32) -> Option<&Arc<Partition>> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    /// Each partition with its id.
    pub fn iter(&self) -> impl Iterator<Item = (PartitionId, &Arc<Partition>)> {
        (0..).map(|index| PartitionId { topic: self.id, index }).zip(&self.partitions)
    }
}

impl Partition {
    /// The partition's link, unless the partition has been promoted and takes writes.
    #[inline]
    pub fn active_link(&self) -> Option<&PartitionLink> {
        self.link.as_deref().filter(|link| link.promoted_in.is_none())
    }

    pub fn is_reassigning(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }

    /// Whether a reassignment is still copying the partition to this broker.
    pub fn is_copying_to(&self, broker: NodeId) -> bool {
        self.adding.contains(&broker) && !self.isr.contains(&broker)
    }

    /// The number of replicas, excluding any that a reassignment is still adding.
    pub fn replication_factor(&self) -> usize {
        self.replicas.len().saturating_sub(self.adding.len())
    }

    pub fn assignment(&self, broker: NodeId) -> Assignment {
        self.assignments.get(&broker).copied().unwrap_or_default()
    }
}
