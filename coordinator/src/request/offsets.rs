//! A committed offset, and the offsets that an OffsetFetch returns.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::OrdMap;
use penstock_core::LeaderEpoch;
use penstock_core::TopicId;
use penstock_core::metadata::Image;
use serde::{Deserialize, Serialize};

use super::{NamedPartition, OffsetAndMetadata};

/// The memory of a group's map of offsets, and of each offset apart from its strings.
pub(crate) const MAP_BYTES: usize = 2048;
const OFFSET_BYTES: usize = 320;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Committed {
    pub position: OffsetAndMetadata,
    pub topic: TopicId,
    pub wall_ms: i64,
    /// The retention that the commit asked for, which overrides the broker's.
    pub retention_ms: Option<i64>,
}

impl OffsetAndMetadata {
    /// The size of the strings in this offset's record.
    pub(crate) fn stored_bytes(&self, group: &str, (topic, _): &NamedPartition) -> usize {
        group.len() + topic.len() + self.metadata.len()
    }
}

impl Committed {
    /// The memory that the offset counts as. That includes the group's name, which the offset's
    /// tombstone will have.
    pub fn bytes(&self, group: &str, at: &NamedPartition) -> usize {
        OFFSET_BYTES + self.position.stored_bytes(group, at)
    }
}

/// A group's offsets as an OffsetFetch found them. The value shares the group's map, so it is made
/// in constant time, and any thread can do the look-ups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FetchedOffsets {
    pub(crate) committed: OrdMap<NamedPartition, Committed>,
    pub(crate) image: Arc<Image>,
    /// The partitions that were asked for, or `None` for all.
    pub asked: Option<Vec<NamedPartition>>,
    /// The partitions with an offset pending in a transaction, if stable offsets were required.
    pub unstable: BTreeSet<NamedPartition>,
}

impl FetchedOffsets {
    /// The most entries that [`Self::positions`] returns.
    pub fn count(&self) -> usize {
        self.asked.as_ref().map_or(self.committed.len(), Vec::len)
    }

    /// Each partition that was asked for, once and in order, with its offset if it has one.
    pub fn positions(&self) -> Vec<(&NamedPartition, Option<Cow<'_, OffsetAndMetadata>>)> {
        let is_current = |at, one: &Committed| Some(one.topic) == topic_id(&self.image, at);
        let Some(asked) = &self.asked else {
            let current = self.committed.iter().filter(|(at, one)| is_current(at, one));
            return current.map(|(at, one)| (at, Some(self.position(at, one)))).collect();
        };
        let found = BTreeSet::from_iter(asked).into_iter().map(|at| {
            (
                at,
                self.committed
                    .get(at)
                    .filter(|one| is_current(at, one))
                    .map(|one| self.position(at, one)),
            )
        });
        found.collect()
    }

    /// An offset from before a link was reversed points no further than the records that were kept.
    fn position<'a>(&self, at: &NamedPartition, one: &'a Committed) -> Cow<'a, OffsetAndMetadata> {
        let link = self.image.topic_links.get(&one.topic).filter(|it| one.wall_ms < it.since_ms);
        let reversed = link
            .and_then(|_| self.image.topics[&one.topic].partition(at.1)?.link.as_ref()?.reversed);
        match reversed.map(|it| it.1).filter(|kept| *kept < one.position.offset) {
            Some(offset) => Cow::Owned(OffsetAndMetadata {
                offset,
                leader_epoch: LeaderEpoch::NONE,
                ..one.position.clone()
            }),
            None => Cow::Borrowed(&one.position),
        }
    }

    /// The id of the topic that [`Self::positions`] means by this name.
    pub fn topic_id(&self, name: &str) -> Option<TopicId> {
        self.image.names.get(name).copied()
    }

    /// When a partition's offset was committed, in milliseconds since 1970.
    pub fn commit_time_ms(&self, at: &NamedPartition) -> Option<i64> {
        self.committed.get(at).map(|one| one.wall_ms)
    }
}

pub(crate) fn topic_id(image: &Image, (name, index): &NamedPartition) -> Option<TopicId> {
    image.topic_named(name).filter(|topic| topic.partition(*index).is_some()).map(|topic| topic.id)
}
