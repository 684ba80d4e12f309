//! What a link needs of its source. Every call blocks and is for a worker thread, and none changes
//! anything on the source.

use std::collections::BTreeMap;

use penstock_core::access::Acl;
use penstock_core::link_messages::SourceRead;
use penstock_core::metadata::{LinkSource, TopicLink};
use penstock_core::{Endpoint, LeaderEpoch, Millis, NodeId, Offset, TopicId};

/// An error is a sentence for the operator.
pub type Result<T> = std::result::Result<T, String>;

/// A topic's name and a partition's index.
pub type NamedPartition = (String, i32);

pub trait Connector: Send + Sync {
    /// Connects to one of the bootstrap addresses, whatever cluster is there.
    fn connect(&self, source: &LinkSource) -> Result<Box<dyn Source>>;
}

pub trait Source: Send {
    /// Describes those of the named topics that exist, or every topic.
    fn metadata(&mut self, topics: Option<&[&str]>) -> Result<SourceMetadata>;
    /// Fetches from one broker. The results are in the order of the request's partitions.
    fn fetch(&mut self, broker: NodeId, fetch: &Fetch) -> Result<Vec<Result<Fetched>>>;
    /// The high watermarks of partitions that `broker` leads.
    fn ends(&mut self, broker: NodeId, of: &[NamedPartition]) -> Result<Vec<Result<Offset>>>;
    fn settings(&mut self, topics: &[&str]) -> Result<BTreeMap<String, Result<Vec<Setting>>>>;
    /// The groups that `broker` coordinates and `is_wanted` accepts.
    fn groups(&mut self, broker: NodeId, is_wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Group>>;
    /// Every ACL, and how many more are of a kind that Penstock lacks.
    fn acls(&mut self) -> Result<(Vec<Acl>, usize)>;
    /// The topics that a Penstock source has promoted, by name.
    fn promotions(&mut self) -> Result<BTreeMap<String, Promotion>>;
}

#[derive(Clone, Debug, Default)]
pub struct SourceMetadata {
    pub cluster_id: String,
    pub brokers: BTreeMap<NodeId, Endpoint>,
    pub topics: BTreeMap<String, Result<SourceTopic>>,
}

#[derive(Clone, Debug, Default)]
pub struct SourceTopic {
    pub id: Option<TopicId>,
    pub is_internal: bool,
    /// Each partition's leader and leader epoch.
    pub leaders: Vec<(Option<NodeId>, LeaderEpoch)>,
}

#[derive(Clone, Debug, Default)]
pub struct Fetch {
    pub partitions: Vec<FetchPartition>,
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub max_wait_ms: Millis,
    pub is_read_committed: bool,
}

#[derive(Clone, Debug)]
pub struct FetchPartition {
    pub topic: std::sync::Arc<str>,
    pub topic_id: Option<TopicId>,
    pub index: i32,
    /// The source's present leader epoch.
    pub leader_epoch: LeaderEpoch,
    pub offset: Offset,
    /// The source's leader epoch of the last batch that was read, if it is known.
    pub last_epoch: LeaderEpoch,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fetched {
    Records(SourceRead),
    /// The source has held the response back, to enforce a quota.
    Nothing,
    /// The offset is outside the source's log, which starts here.
    OutOfRange(Offset),
    /// The source's log no longer has the last batch that was read, and agrees up to here at most.
    Diverged(Offset),
}

#[derive(Clone, Debug)]
pub struct Setting {
    pub name: String,
    pub value: String,
    /// Whether the value is set on the topic, rather than inherited from the brokers.
    pub is_override: bool,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub id: String,
    /// Each committed offset with its metadata. `None` for a share group.
    pub offsets: Option<Result<Vec<(NamedPartition, Offset, String)>>>,
}

#[derive(Clone, Debug)]
pub struct Promotion {
    pub link: TopicLink,
    /// The offset at which each partition was promoted, or `None` if its leader has not said.
    pub offsets: Vec<Option<Offset>>,
}

impl SourceMetadata {
    /// Fails if the link's addresses have come to lead to another cluster.
    pub fn of(self, source: &LinkSource) -> Result<Self> {
        match self.cluster_id == source.cluster_id {
            true => Ok(self),
            false => Err(format!(
                "the source's address now leads to cluster {:.100}, and the link is to {:.100}",
                self.cluster_id, source.cluster_id
            )),
        }
    }

    /// The addresses that a link remembers.
    pub fn addresses(&self) -> Vec<Endpoint> {
        const MOST: usize = 8;
        self.brokers.values().take(MOST).cloned().collect()
    }

    pub fn topic(&self, name: &str) -> Result<&SourceTopic> {
        let found =
            self.topics.get(name).ok_or_else(|| format!("the source has no topic {name}"))?;
        found.as_ref().map_err(Clone::clone)
    }
}

impl SourceTopic {
    pub fn leader(&self, index: i32) -> Result<(NodeId, LeaderEpoch)> {
        match self.leaders.get(index as usize) {
            Some(&(Some(leader), epoch)) => Ok((leader, epoch)),
            Some(_) => Err("the partition has no leader on the source".into()),
            None => Err("the source's topic has no such partition".into()),
        }
    }

    /// Fails if this is not the topic that was linked, but a later one of its name.
    pub fn check_id(&self, link: &TopicLink) -> Result<()> {
        match self.id.zip(link.source_topic).filter(|(now, linked)| now != linked) {
            Some((now, linked)) => Err(format!(
                "the source has deleted the topic and created it again: its id was {linked}, and is {now}"
            )),
            None => Ok(()),
        }
    }
}
