//! The stored form of each metadata type. No positional field may ever change, here or in the
//! values that the fields hold (ids, endpoints, members, entries, ACLs, credentials and quotas).
//! The golden bytes in `tests.rs` pin them all. Postcard writes a map as a list of pairs.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Format, Nested, Tags, nested};
use crate::access::{
    Access, Acl, AclFilter, Change, Credential, Entity, Pattern, PatternType, QuotaType,
    ResourceType, Rule, Scram,
};
use crate::metadata::{
    Assignment, Broker, Entry, FeatureLevel, Image, Link, Load, Member, Nodes, Overrides,
    Partition, RaftId, RaftState, Record, Snapshot, Topic, TopicLink,
};
use crate::{BrokerEpoch, Endpoint, LeaderEpoch, NodeId, TopicId, Uuid};

/// The numbers of the tagged fields. Each structure counts from 0, and never reuses a number.
mod tag {
    pub const IMAGE_LEVEL: u32 = 0;
    pub const IMAGE_FILE_SETTINGS: u32 = 1;
    pub const IMAGE_DELETED_TOPICS: u32 = 2;
    pub const IMAGE_SHOULD_VOTE: u32 = 3;
    pub const IMAGE_RECOVERIES: u32 = 4;
    pub const IMAGE_GROUP_OVERRIDES: u32 = 5;
    pub const IMAGE_CLIENT_METRICS: u32 = 6;
    pub const IMAGE_TRANSACTION_VERSION: u32 = 7;
    pub const IMAGE_LINKS: u32 = 8;
    pub const IMAGE_TOPIC_LINKS: u32 = 9;
    pub const BROKER_FILE_SETTINGS: u32 = 0;
    pub const PARTITION_ASSIGNMENTS: u32 = 0;
    pub const PARTITION_ADOPTS: u32 = 1;
    pub const PARTITION_THROTTLE: u32 = 2;
    pub const PARTITION_REMOTE: u32 = 3;
    pub const PARTITION_LINK: u32 = 4;
    pub const RAFT_STATE_LEVEL: u32 = 0;
}

fn readable(level: FeatureLevel) -> Option<FeatureLevel> {
    (FeatureLevel::OLDEST..=FeatureLevel::NEWEST).contains(&level).then_some(level)
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Tags")]
pub struct StoredImage<T> {
    index: u64,
    metadata_log_id: Uuid,
    quorum: Vec<(Member, T)>,
    brokers: Vec<(NodeId, Nested<Arc<Broker>, T>)>,
    topics: Vec<(TopicId, Nested<Arc<Topic>, T>)>,
    names: Vec<(Arc<str>, TopicId)>,
    cluster_overrides: Arc<Overrides>,
    broker_overrides: Vec<(NodeId, Arc<Overrides>)>,
    default_min_isr: u32,
    last_broker_epoch: BrokerEpoch,
    next_producer_id: i64,
    /// Each broker's counts of replicas and of preferred leaderships.
    load: Vec<(NodeId, u32, u32)>,
    access: Nested<Arc<Access>, T>,
    tags: T,
}

fn stored_members<T: Tags>(members: &[Member]) -> Vec<(Member, T)> {
    members.iter().map(|member| (member.clone(), T::default())).collect()
}

fn loaded_members<T>(members: Vec<(Member, T)>) -> Vec<Member> {
    members.into_iter().map(|(member, _)| member).collect()
}

impl Format for Image {
    type Layout<T: Tags> = StoredImage<T>;

    fn to_layout<T: Tags>(&self) -> StoredImage<T> {
        StoredImage {
            index: self.index,
            metadata_log_id: self.metadata_log_id,
            quorum: stored_members(&self.quorum),
            brokers: self.brokers.iter().map(|(id, broker)| (*id, nested(broker))).collect(),
            topics: self.topics.iter().map(|(id, topic)| (*id, nested(topic))).collect(),
            names: self.names.clone().into_iter().collect(),
            cluster_overrides: self.cluster_overrides.clone(),
            broker_overrides: self.broker_overrides.clone().into_iter().collect(),
            default_min_isr: self.default_min_isr,
            last_broker_epoch: self.last_broker_epoch,
            next_producer_id: self.next_producer_id,
            load: self.load.iter().map(|(id, it)| (*id, it.replicas, it.preferred)).collect(),
            access: nested(&self.access),
            tags: T::default()
                .with(tag::IMAGE_LEVEL, &self.level)
                .with(tag::IMAGE_TRANSACTION_VERSION, &self.chosen_transaction_version)
                .with(tag::IMAGE_SHOULD_VOTE, &self.should_vote)
                .with(tag::IMAGE_RECOVERIES, &self.recoveries)
                .with(tag::IMAGE_FILE_SETTINGS, &self.file_settings)
                .with(tag::IMAGE_GROUP_OVERRIDES, &self.group_overrides)
                .with(tag::IMAGE_CLIENT_METRICS, &self.client_metrics)
                .with(tag::IMAGE_LINKS, &self.links)
                .with(tag::IMAGE_TOPIC_LINKS, &self.topic_links)
                .with(tag::IMAGE_DELETED_TOPICS, &Vec::from_iter(self.deleted_topics.iter())),
        }
    }

    fn from_layout<T: Tags>(stored: StoredImage<T>) -> Option<Self> {
        let load = |(id, replicas, preferred)| (id, Load { replicas, preferred });
        let deleted: Vec<(TopicId, Arc<str>)> = stored.tags.get(tag::IMAGE_DELETED_TOPICS)?;
        Some(Self {
            index: stored.index,
            metadata_log_id: stored.metadata_log_id,
            level: readable(stored.tags.get(tag::IMAGE_LEVEL)?)?,
            chosen_transaction_version: stored.tags.get(tag::IMAGE_TRANSACTION_VERSION)?,
            quorum: loaded_members(stored.quorum),
            should_vote: stored.tags.get(tag::IMAGE_SHOULD_VOTE)?,
            recoveries: stored.tags.get(tag::IMAGE_RECOVERIES)?,
            brokers: stored.brokers.into_iter().map(|(id, broker)| (id, broker.0)).collect(),
            topics: stored.topics.into_iter().map(|(id, topic)| (id, topic.0)).collect(),
            names: stored.names.into_iter().collect(),
            deleted_topics: deleted.into_iter().collect(),
            cluster_overrides: stored.cluster_overrides,
            broker_overrides: stored.broker_overrides.into_iter().collect(),
            group_overrides: stored.tags.get(tag::IMAGE_GROUP_OVERRIDES)?,
            client_metrics: stored.tags.get(tag::IMAGE_CLIENT_METRICS)?,
            links: stored.tags.get(tag::IMAGE_LINKS)?,
            topic_links: stored.tags.get(tag::IMAGE_TOPIC_LINKS)?,
            file_settings: stored.tags.get(tag::IMAGE_FILE_SETTINGS)?,
            default_min_isr: stored.default_min_isr,
            last_broker_epoch: stored.last_broker_epoch,
            next_producer_id: stored.next_producer_id,
            load: stored.load.into_iter().map(load).collect(),
            access: stored.access.0,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct StoredBroker<T> {
    id: NodeId,
    epoch: BrokerEpoch,
    incarnation: Uuid,
    endpoints: BTreeMap<String, Endpoint>,
    inter_broker_listener: String,
    rack: Option<String>,
    newest_level: FeatureLevel,
    fenced: bool,
    shutting_down: bool,
    tags: T,
}

impl Format for Broker {
    type Layout<T: Tags> = StoredBroker<T>;

    fn to_layout<T: Tags>(&self) -> StoredBroker<T> {
        StoredBroker {
            id: self.id,
            epoch: self.epoch,
            incarnation: self.incarnation,
            endpoints: self.endpoints.clone(),
            inter_broker_listener: self.inter_broker_listener.clone(),
            rack: self.rack.clone(),
            newest_level: self.newest_level,
            fenced: self.fenced,
            shutting_down: self.shutting_down,
            tags: T::default().with(tag::BROKER_FILE_SETTINGS, &self.file_settings),
        }
    }

    fn from_layout<T: Tags>(stored: StoredBroker<T>) -> Option<Self> {
        Some(Self {
            id: stored.id,
            epoch: stored.epoch,
            incarnation: stored.incarnation,
            endpoints: stored.endpoints,
            inter_broker_listener: stored.inter_broker_listener,
            rack: stored.rack,
            newest_level: stored.newest_level,
            file_settings: stored.tags.get(tag::BROKER_FILE_SETTINGS)?,
            fenced: stored.fenced,
            shutting_down: stored.shutting_down,
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Tags")]
pub struct StoredTopic<T> {
    id: TopicId,
    name: Arc<str>,
    overrides: Arc<Overrides>,
    partitions: Vec<Nested<Arc<Partition>, T>>,
    tags: T,
}

impl Format for Topic {
    type Layout<T: Tags> = StoredTopic<T>;

    fn to_layout<T: Tags>(&self) -> StoredTopic<T> {
        let Self { id, name, overrides, partitions } = self;
        let (name, overrides) = (name.clone(), overrides.clone());
        let partitions = partitions.iter().map(nested).collect();
        StoredTopic { id: *id, name, overrides, partitions, tags: T::default() }
    }

    fn from_layout<T: Tags>(stored: StoredTopic<T>) -> Option<Self> {
        let partitions = stored.partitions.into_iter().map(|partition| partition.0).collect();
        Some(Self { id: stored.id, name: stored.name, overrides: stored.overrides, partitions })
    }
}

#[derive(Serialize, Deserialize)]
pub struct StoredPartition<T> {
    replicas: Nodes,
    isr: Nodes,
    adding: Nodes,
    removing: Nodes,
    elr: Nodes,
    last_known_elr: Nodes,
    damaged: Nodes,
    leader: Option<NodeId>,
    leader_epoch: LeaderEpoch,
    partition_epoch: i32,
    tags: T,
}

impl Format for Partition {
    type Layout<T: Tags> = StoredPartition<T>;

    fn to_layout<T: Tags>(&self) -> StoredPartition<T> {
        let assignments = self.assignments.iter();
        let assignments = assignments.map(|(node, it)| (*node, it.added_in, it.removed_in));
        StoredPartition {
            replicas: self.replicas.clone(),
            isr: self.isr.clone(),
            adding: self.adding.clone(),
            removing: self.removing.clone(),
            elr: self.elr.clone(),
            last_known_elr: self.last_known_elr.clone(),
            damaged: self.damaged.clone(),
            leader: self.leader,
            leader_epoch: self.leader_epoch,
            partition_epoch: self.partition_epoch,
            tags: T::default()
                .with(tag::PARTITION_ASSIGNMENTS, &Vec::from_iter(assignments))
                .with(tag::PARTITION_ADOPTS, &self.adopts)
                .with(tag::PARTITION_THROTTLE, &self.throttle)
                .with(tag::PARTITION_REMOTE, &self.remote)
                .with(tag::PARTITION_LINK, &self.link),
        }
    }

    fn from_layout<T: Tags>(stored: StoredPartition<T>) -> Option<Self> {
        let assignments: Vec<(NodeId, i32, i32)> = stored.tags.get(tag::PARTITION_ASSIGNMENTS)?;
        let assignment = |(node, added_in, removed_in)| (node, Assignment { added_in, removed_in });
        Some(Self {
            replicas: stored.replicas,
            isr: stored.isr,
            adding: stored.adding,
            removing: stored.removing,
            elr: stored.elr,
            last_known_elr: stored.last_known_elr,
            damaged: stored.damaged,
            leader: stored.leader,
            leader_epoch: stored.leader_epoch,
            partition_epoch: stored.partition_epoch,
            assignments: assignments.into_iter().map(assignment).collect(),
            adopts: stored.tags.get(tag::PARTITION_ADOPTS)?,
            throttle: stored.tags.get(tag::PARTITION_THROTTLE)?,
            remote: stored.tags.get(tag::PARTITION_REMOTE)?,
            link: stored.tags.get(tag::PARTITION_LINK)?,
        })
    }
}

/// ACL rules by pattern name, then by principal.
type StoredRules = BTreeMap<String, BTreeMap<String, Vec<Rule>>>;

#[derive(Serialize, Deserialize)]
pub struct StoredAccess<T> {
    credentials: Vec<((String, Scram), Arc<Credential>)>,
    acls: BTreeMap<(ResourceType, PatternType), StoredRules>,
    quotas: Vec<(Entity, BTreeMap<QuotaType, u64>)>,
    tags: T,
}

impl Format for Access {
    type Layout<T: Tags> = StoredAccess<T>;

    fn to_layout<T: Tags>(&self) -> StoredAccess<T> {
        let mut acls = BTreeMap::<_, StoredRules>::new();
        for Acl { pattern, rule } in self.acls.matching(&AclFilter::default()) {
            let names = acls.entry((pattern.resource, pattern.kind)).or_default();
            let principals = names.entry(pattern.name).or_default();
            principals.entry(rule.principal.clone()).or_default().push(rule);
        }
        StoredAccess {
            credentials: self.credentials.clone().into_iter().collect(),
            acls,
            quotas: self.quotas.0.clone().into_iter().collect(),
            tags: T::default(),
        }
    }

    fn from_layout<T: Tags>(stored: StoredAccess<T>) -> Option<Self> {
        let mut access =
            Self { credentials: stored.credentials.into_iter().collect(), ..Self::default() };
        access.quotas.0.extend(stored.quotas);
        for ((resource, kind), names) in stored.acls {
            for (name, principals) in names {
                for rule in principals.into_values().flatten() {
                    let pattern = Pattern { resource, kind, name: name.clone() };
                    access.apply(&Change::AddAcl(Acl { pattern, rule }));
                }
            }
        }
        Some(access)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Tags")]
pub enum StoredRecord<T> {
    MetadataLogId(Uuid),
    Quorum(Vec<(Member, T)>),
    Broker(Nested<Arc<Broker>, T>),
    RemoveBroker(NodeId),
    CreateTopic(Nested<Arc<Topic>, T>),
    DeleteTopic(TopicId),
    Partitions(TopicId, Vec<(i32, Nested<Arc<Partition>, T>)>),
    TopicOverrides(TopicId, Arc<Overrides>),
    BrokerOverrides(NodeId, Arc<Overrides>),
    ClusterOverrides(Arc<Overrides>),
    DefaultMinIsr(u32),
    NextProducerId(i64),
    Access(Change),
    // This variant and the later ones need level 2.
    Level(FeatureLevel),
    FileSettings(Arc<Overrides>),
    ShouldVote(NodeId, bool),
    GroupOverrides(Arc<str>, Arc<Overrides>),
    ClientMetrics(Arc<str>, Arc<Overrides>),
    TransactionVersion(u8),
    Link(Arc<str>, Option<Arc<Link>>),
    TopicLink(TopicId, Arc<TopicLink>),
}

impl Format for Record {
    type Layout<T: Tags> = (StoredRecord<T>, T);

    fn to_layout<T: Tags>(&self) -> Self::Layout<T> {
        use StoredRecord as Stored;
        let stored = match self {
            Self::MetadataLogId(id) => Stored::MetadataLogId(*id),
            Self::Quorum(members) => Stored::Quorum(stored_members(members)),
            Self::Broker(broker) => Stored::Broker(nested(broker)),
            Self::RemoveBroker(id) => Stored::RemoveBroker(*id),
            Self::CreateTopic(topic) => Stored::CreateTopic(nested(topic)),
            Self::DeleteTopic(id) => Stored::DeleteTopic(*id),
            Self::Partitions { topic, changed } => {
                let changed = changed.iter().map(|(index, state)| (*index, nested(state)));
                Stored::Partitions(*topic, changed.collect())
            }
            Self::TopicOverrides(id, values) => Stored::TopicOverrides(*id, values.clone()),
            Self::BrokerOverrides(id, values) => Stored::BrokerOverrides(*id, values.clone()),
            Self::ClusterOverrides(values) => Stored::ClusterOverrides(values.clone()),
            Self::DefaultMinIsr(count) => Stored::DefaultMinIsr(*count),
            Self::NextProducerId(next) => Stored::NextProducerId(*next),
            Self::Access(change) => Stored::Access(change.clone()),
            Self::Level(level) => Stored::Level(*level),
            Self::FileSettings(values) => Stored::FileSettings(values.clone()),
            Self::ShouldVote(node, votes) => Stored::ShouldVote(*node, *votes),
            Self::TransactionVersion(version) => Stored::TransactionVersion(*version),
            Self::GroupOverrides(id, values) => Stored::GroupOverrides(id.clone(), values.clone()),
            Self::ClientMetrics(name, it) => Stored::ClientMetrics(name.clone(), it.clone()),
            Self::Link(name, link) => Stored::Link(name.clone(), link.clone()),
            Self::TopicLink(id, link) => Stored::TopicLink(*id, link.clone()),
        };
        (stored, T::default())
    }

    fn from_layout<T: Tags>((stored, _): Self::Layout<T>) -> Option<Self> {
        use StoredRecord as Stored;
        Some(match stored {
            Stored::MetadataLogId(id) => Self::MetadataLogId(id),
            Stored::Quorum(members) => Self::Quorum(loaded_members(members)),
            Stored::Broker(broker) => Self::Broker(broker.0),
            Stored::RemoveBroker(id) => Self::RemoveBroker(id),
            Stored::CreateTopic(topic) => Self::CreateTopic(topic.0),
            Stored::DeleteTopic(id) => Self::DeleteTopic(id),
            Stored::Partitions(topic, changed) => {
                let changed = changed.into_iter().map(|(index, state)| (index, state.0));
                Self::Partitions { topic, changed: changed.collect() }
            }
            Stored::TopicOverrides(id, values) => Self::TopicOverrides(id, values),
            Stored::BrokerOverrides(id, values) => Self::BrokerOverrides(id, values),
            Stored::ClusterOverrides(values) => Self::ClusterOverrides(values),
            Stored::DefaultMinIsr(count) => Self::DefaultMinIsr(count),
            Stored::NextProducerId(next) => Self::NextProducerId(next),
            Stored::Access(change) => Self::Access(change),
            Stored::Level(level) => Self::Level(readable(level)?),
            Stored::FileSettings(values) => Self::FileSettings(values),
            Stored::ShouldVote(node, votes) => Self::ShouldVote(node, votes),
            Stored::TransactionVersion(version) => Self::TransactionVersion(version),
            Stored::GroupOverrides(id, values) => Self::GroupOverrides(id, values),
            Stored::ClientMetrics(name, values) => Self::ClientMetrics(name, values),
            Stored::Link(name, link) => Self::Link(name, link),
            Stored::TopicLink(id, link) => Self::TopicLink(id, link),
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Tags")]
pub struct StoredRaftState<T> {
    id: Option<RaftId>,
    term: u64,
    vote: Option<RaftId>,
    commit: u64,
    /// The snapshot's term and image.
    snapshot: Option<(u64, Nested<Arc<Image>, T>)>,
    entries: Vec<Entry>,
    tags: T,
}

impl Format for RaftState {
    type Layout<T: Tags> = StoredRaftState<T>;

    fn to_layout<T: Tags>(&self) -> StoredRaftState<T> {
        StoredRaftState {
            id: self.id,
            term: self.term,
            vote: self.vote,
            commit: self.commit,
            snapshot: self.snapshot.as_ref().map(|it| (it.term, nested(&it.image))),
            entries: self.entries.clone(),
            tags: T::default().with(tag::RAFT_STATE_LEVEL, &self.level),
        }
    }

    fn from_layout<T: Tags>(stored: StoredRaftState<T>) -> Option<Self> {
        Some(Self {
            level: readable(stored.tags.get(tag::RAFT_STATE_LEVEL)?)?,
            id: stored.id,
            term: stored.term,
            vote: stored.vote,
            commit: stored.commit,
            snapshot: stored.snapshot.map(|(term, image)| Snapshot { term, image: image.0 }),
            entries: stored.entries,
        })
    }
}
