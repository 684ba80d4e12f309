//! What the metadata says of cluster links and of their topics. Postcard encodes these types by position.

use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Image, Overrides, Topic};
use crate::access::Acl;
use crate::{Endpoint, LeaderEpoch, NodeId, Offset, TopicId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub source: LinkSource,
    pub options: LinkOptions,
    pub state: LinkState,
    /// The ACLs that the link has added, and removes again when the source does.
    pub acls: BTreeSet<Acl>,
}

/// The cluster that a link copies from.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkSource {
    pub bootstrap: Vec<Endpoint>,
    /// Some of the brokers that the source has listed, for when no bootstrap address answers.
    pub brokers: Vec<Endpoint>,
    /// The client properties for TLS and SASL, which `Debug` hides.
    pub security: Overrides,
    /// The source's cluster id. A link reads from no other cluster, wherever its addresses lead.
    pub cluster_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkOptions {
    /// The regexes of the topics to copy and of the groups whose offsets to copy.
    pub topics: String,
    pub groups: String,
    pub copies_acls: bool,
    /// Whether the link takes over this cluster's topics that the source once copied and promoted.
    pub reverses: bool,
    /// The most bytes a second, for all brokers together.
    pub throttle: Option<NonZeroU64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkState {
    Active,
    Paused,
    /// Every topic has been promoted, and the source is no longer read.
    Promoted,
}

/// A topic's link. It outlasts the topic's promotion and the link itself, for a reversal to go by.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicLink {
    /// Empty once the link has been deleted.
    pub link: Arc<str>,
    pub source_cluster: String,
    /// `None` if the source is too old to have topic ids.
    pub source_topic: Option<TopicId>,
    /// When the topic was linked, in milliseconds since 1970.
    pub since_ms: i64,
    /// How often the direction between the two topics has been reversed.
    pub reversals: u32,
    /// The settings as the link last took them from the source.
    pub settings: Overrides,
    pub is_promoted: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionLink {
    /// A leader whose log ends below this offset restarts its log there.
    pub start: Offset,
    pub phase: CopyPhase,
    /// The leader epoch in which a reversed link took over, and the offset at which the source was
    /// promoted. From that offset on, the records of earlier epochs are truncated.
    pub reversed: Option<(LeaderEpoch, Offset)>,
    pub stop: Option<LinkStop>,
    /// The first leader epoch in which the partition took writes.
    pub promoted_in: Option<LeaderEpoch>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CopyPhase {
    /// The partition has just been linked, or its link reversed.
    #[default]
    New,
    Begun,
    /// An operator has told the copy to begin again, without what the source has deleted.
    Skipping,
}

/// Why a partition is no longer copied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkStop {
    pub cause: String,
    /// Whether the source has only deleted records, so that the copy could go on without them.
    pub is_skippable: bool,
}

impl fmt::Debug for LinkSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = Vec::from_iter(self.bootstrap.iter().map(Endpoint::to_string));
        write!(f, "cluster {:?} at {:?}", self.cluster_id, addresses.join(","))
    }
}

impl PartitionLink {
    /// Whether `start` is settled. Until then it rises to wherever the source's log starts.
    pub fn has_begun(&self) -> bool {
        self.phase == CopyPhase::Begun
    }
}

impl TopicLink {
    /// Whether a link of this name and source has copied the topic, or still does.
    pub fn is_of(&self, name: &str, link: &Link) -> bool {
        *self.link == *name && self.source_cluster == link.source.cluster_id
    }
}

impl Image {
    /// The topic's link, unless the topic has been promoted.
    pub fn link_of(&self, topic: TopicId) -> Option<&Arc<TopicLink>> {
        self.topic_links.get(&topic).filter(|it| !it.is_promoted)
    }

    /// The topics that a link copies.
    pub fn linked_topics<'a>(&'a self, link: &'a str) -> impl Iterator<Item = &'a Arc<Topic>> {
        let own =
            self.topic_links.iter().filter(move |(_, it)| !it.is_promoted && *it.link == *link);
        own.map(|(id, _)| &self.topics[id])
    }

    /// The active broker with the lowest id, which does the work that belongs to no partition.
    pub fn first_active_broker(&self) -> Option<NodeId> {
        self.brokers.values().find(|broker| !broker.fenced).map(|broker| broker.id)
    }
}
