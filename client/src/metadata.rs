//! The cluster's brokers, topics and partitions, as one broker sees them.

use std::collections::BTreeSet;
use std::fmt;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, MetadataRequest, MetadataResponse};
use kafka_protocol::protocol::StrBytes;
use penstock_core::{Endpoint, NodeId, TopicId};
use serde::Serialize;

use crate::{Error, Result, check, ignore_code, text};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct TopicPartition {
    pub topic: String,
    #[serde(rename = "partition")]
    pub index: i32,
}

impl TopicPartition {
    pub fn new(topic: &str, index: i32) -> Self {
        Self { topic: topic.into(), index }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.index)
    }
}

/// A Metadata response. Brokers are sorted by id, topics by name, and partitions by index.
#[derive(Clone, Debug)]
pub struct Metadata {
    pub cluster_id: Option<String>,
    /// The live brokers.
    pub brokers: Vec<Broker>,
    pub topics: Vec<Topic>,
}

#[derive(Clone, Debug)]
pub struct Broker {
    pub id: NodeId,
    pub address: Endpoint,
    pub rack: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: String,
    /// The topic id, or `None` if the broker is too old to have topic ids.
    pub id: Option<TopicId>,
    pub is_internal: bool,
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Partition {
    #[serde(flatten)]
    pub id: TopicPartition,
    pub leader: Option<NodeId>,
    /// The replicas. The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
}

impl Metadata {
    pub fn topic(&self, name: &str) -> Option<&Topic> {
        let found = self.topics.binary_search_by(|topic| topic.name.as_str().cmp(name));
        self.topics.get(found.ok()?)
    }

    pub fn partition(&self, id: &TopicPartition) -> Option<&Partition> {
        self.topic(&id.topic)?.partitions.get(usize::try_from(id.index).ok()?)
    }

    pub fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.topics.iter().flat_map(|topic| &topic.partitions)
    }

    pub fn is_live(&self, broker: NodeId) -> bool {
        self.brokers.iter().any(|live| live.id == broker)
    }

    /// Fails unless all these topics exist.
    pub fn require(&self, names: &[&str]) -> Result<()> {
        let missing = names.iter().find(|name| self.topic(name).is_none());
        missing.map_or(Ok(()), |name| Err(Error::NoSuchTopic((*name).into())))
    }

    pub(crate) fn read(response: &MetadataResponse) -> Result<Self> {
        let brokers = response.brokers.iter().map(|broker| {
            Broker::new(broker.node_id, &broker.host, broker.port, broker.rack.as_ref())
        });
        let mut brokers: Vec<_> = brokers.collect();
        brokers.sort_by_key(|broker| broker.id);
        let topics = response.topics.iter().filter_map(|topic| Topic::read(topic).transpose());
        let mut topics = topics.collect::<Result<Vec<_>>>()?;
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        let cluster_id = response.cluster_id.as_deref().map(String::from);
        Ok(Self { cluster_id, brokers, topics })
    }
}

impl Broker {
    pub(crate) fn new(id: BrokerId, host: &str, port: i32, rack: Option<&StrBytes>) -> Self {
        let address = Endpoint { host: host.into(), port: port.try_into().unwrap_or(0) };
        Self { id: NodeId(id.0), address, rack: rack.map(|rack| rack.to_string()) }
    }
}

impl Topic {
    /// The fewest replicas that any partition has, so that a reassignment in progress does not
    /// inflate the count.
    pub fn replication_factor(&self) -> usize {
        self.partitions.iter().map(|partition| partition.replicas.len()).min().unwrap_or(0)
    }

    /// Finds a partition. The error for a missing partition names the topic's last index.
    pub fn partition(&self, index: i32) -> Result<&Partition> {
        usize::try_from(index).ok().and_then(|at| self.partitions.get(at)).ok_or_else(|| {
            let (name, last) = (&self.name, self.partitions.len().saturating_sub(1));
            Error::Invalid(format!("topic {name} has no partition {index}: its last is {last}"))
        })
    }

    /// The partitions with these indexes, or all partitions if `indexes` is empty.
    pub fn select(&self, indexes: &[i32]) -> Result<Vec<TopicPartition>> {
        indexes.iter().try_for_each(|index| self.partition(*index).map(drop))?;
        let ids = self.partitions.iter().map(|partition| partition.id.clone());
        Ok(ids.filter(|id| indexes.is_empty() || indexes.contains(&id.index)).collect())
    }

    /// Returns `None` if the broker does not know the topic.
    fn read(topic: &MetadataResponseTopic) -> Result<Option<Self>> {
        let name = topic.name.as_ref().map_or("", |name| name.as_str());
        let outcome = check(topic.error_code, None, format_args!("topic {name}"));
        ignore_code(outcome, ResponseError::UnknownTopicOrPartition)?;
        let mut partitions: Vec<_> =
            topic.partitions.iter().map(|partition| Partition::read(name, partition)).collect();
        partitions.sort_by_key(|partition| partition.id.index);
        Ok((!partitions.is_empty()).then(|| Self {
            name: name.into(),
            id: (!topic.topic_id.is_nil()).then(|| TopicId(topic.topic_id.into())),
            is_internal: topic.is_internal,
            partitions,
        }))
    }
}

impl Partition {
    /// Whether the partition has a leader and some replica is out of sync.
    pub fn is_under_replicated(&self) -> bool {
        self.leader.is_some() && self.isr.len() < self.replicas.len()
    }

    fn read(topic: &str, partition: &MetadataResponsePartition) -> Self {
        Self {
            id: TopicPartition::new(topic, partition.partition_index),
            leader: known(partition.leader_id),
            replicas: node_ids(&partition.replica_nodes),
            isr: node_ids(&partition.isr_nodes),
        }
    }
}

pub(crate) fn known(id: BrokerId) -> Option<NodeId> {
    (id.0 >= 0).then_some(NodeId(id.0))
}

pub(crate) fn node_ids(ids: &[BrokerId]) -> Vec<NodeId> {
    ids.iter().map(|id| NodeId(id.0)).collect()
}

pub(crate) fn topics_of<'a>(partitions: impl Iterator<Item = &'a TopicPartition>) -> Vec<&'a str> {
    let names: BTreeSet<_> = partitions.map(|id| id.topic.as_str()).collect();
    names.into_iter().collect()
}

/// A Metadata request for these topics, or for all. It does not auto-create topics.
pub(crate) fn request(topics: Option<&[&str]>) -> MetadataRequest {
    let named = |name: &&str| MetadataRequestTopic::default().with_name(Some(text(name)));
    MetadataRequest::default()
        .with_topics(topics.map(|names| names.iter().map(named).collect()))
        .with_allow_auto_topic_creation(false)
}
