//! What operators' tools and brokers say to each other about cluster links, in Penstock's own tagged
//! fields. Postcard encodes these types by position.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::metadata::{LinkOptions, LinkSource, LinkState, LinkStop, TopicLink};
use crate::tag_values::TagValue;
use crate::{ApiError, Endpoint, Millis, NodeId, Offset, ProducerId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkChange {
    pub name: String,
    pub action: LinkAction,
}

/// The broker fills in the brokers and the cluster id of a [`LinkSource`], by connecting to that source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkAction {
    Create(LinkSource, LinkOptions),
    Alter(Option<LinkSource>, LinkOptions),
    Pause,
    /// Ends a pause, and tries the stopped partitions again.
    Resume {
        skips_deleted: bool,
    },
    /// Makes topics writable. With `ends_link`, a link that has no other topic stops reading its source.
    Promote {
        topics: Vec<String>,
        ends_link: bool,
    },
    /// Promotes the link's topics, and forgets the link.
    Delete,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkQuery {
    /// Answered by [`LinkAnswer::Described`].
    Describe,
    /// Reads the source's committed records of a linked topic, answered by [`LinkAnswer::Read`].
    ReadSource { topic: String, partition: i32, offset: Offset },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkAnswer {
    Changed,
    Described(Links),
    Read(SourceRead),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Links {
    /// The broker that surveys the sources, and alone has their reports.
    pub coordinator: Option<NodeId>,
    pub links: BTreeMap<String, DescribedLink>,
    /// The topics that are linked, or were until their promotion.
    pub topics: BTreeMap<String, DescribedTopic>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DescribedLink {
    pub bootstrap: Vec<Endpoint>,
    pub source_cluster: String,
    pub options: LinkOptions,
    pub state: LinkState,
    /// The last survey, with how long ago it began.
    pub survey: Option<(Millis, Arc<SurveyReport>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DescribedTopic {
    pub link: Arc<TopicLink>,
    /// For each partition, why it has stopped, if it has.
    pub stops: Vec<Option<LinkStop>>,
}

/// What one look at the source's topics, settings, groups and ACLs has found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SurveyReport {
    /// A random number that tells one survey from the next.
    pub id: u64,
    pub topics: BTreeMap<String, SurveyedTopic>,
    /// How many groups have offsets in those topics.
    pub groups: usize,
    /// What has failed, and is tried again.
    pub problems: Vec<String>,
    /// What the link leaves out, and why.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SurveyedTopic {
    /// The source's high watermark of each partition, where it is known.
    pub ends: Vec<Option<Offset>>,
    /// A checksum of the groups' offsets on the source.
    pub offsets_checksum: u32,
    /// Whether the topic's partitions, settings and groups' offsets are all in place here.
    pub is_in_sync: bool,
}

/// How far the leader of a linked or promoted partition has got.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkedLogReport {
    /// The offset below which the source's records are committed here.
    pub copied: Offset,
    /// Whether the partition has been promoted, and `copied` is where that happened.
    pub is_final: bool,
    /// The source's high watermark, as the leader last saw it.
    pub source_end: Option<Offset>,
    /// How long ago the copy last had all that the source had.
    pub lag_ms: Millis,
    pub open_transactions: usize,
    /// Why the copy makes no progress, if it has stopped or keeps failing.
    pub problem: Option<String>,
}

/// A part of a fetch response from a link's source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceRead {
    pub log_start: Offset,
    pub high_watermark: Offset,
    pub last_stable: Offset,
    pub records: Bytes,
    /// The aborted transactions, each with its first offset, if only committed records were asked for.
    pub aborted: Vec<(ProducerId, Offset)>,
}

impl LinkedLogReport {
    pub fn lag_records(&self) -> Option<i64> {
        self.source_end.map(|end| (end - self.copied).max(0))
    }
}

impl TagValue for LinkChange {}
impl TagValue for LinkQuery {}
impl TagValue for Result<LinkAnswer, ApiError> {}
impl TagValue for LinkedLogReport {}
