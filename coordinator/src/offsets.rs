//! A group's committed offsets. Each names its topic's id, so none reaches a new topic of that name.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::metadata::Image;
use penstock_core::{ErrorCode, TopicId};

use serde::{Deserialize, Serialize};

use crate::{NamedPartition, Position, Record, Turn};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Committed {
    pub position: Position,
    pub topic: TopicId,
    pub wall_ms: i64,
    /// The committer's own, in place of the broker's.
    pub retention_ms: Option<i64>,
}

#[derive(Default)]
pub(crate) struct Offsets(pub BTreeMap<NamedPartition, Committed>);

fn topic_id(image: &Image, (name, index): &NamedPartition) -> Option<TopicId> {
    image.topic_named(name).filter(|topic| topic.partition(*index).is_some()).map(|topic| topic.id)
}

impl Position {
    /// Of the texts in its record.
    pub(crate) fn stored_bytes(&self, group: &str, (topic, _): &NamedPartition) -> usize {
        group.len() + topic.len() + self.metadata.len()
    }
}

impl Committed {
    pub fn new(
        partition: &NamedPartition,
        position: Position,
        retention_ms: Option<i64>,
        turn: &Turn,
    ) -> Result<Self, ErrorCode> {
        let topic = topic_id(turn.image, partition).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        if position.metadata.len() > turn.config.max_metadata_bytes {
            return Err(ErrorCode::OffsetMetadataTooLarge);
        }
        Ok(Self { position, topic, wall_ms: turn.now.wall_ms, retention_ms })
    }
}

impl Offsets {
    /// Gives each one's refusal, if any. They replace those pending in transactions too.
    pub fn commit(
        &mut self,
        positions: Vec<(NamedPartition, Position)>,
        retention_ms: Option<i64>,
        turn: &mut Turn,
    ) -> Vec<Option<ErrorCode>> {
        let (mut refusals, mut taken) = (Vec::new(), Vec::new());
        for (partition, position) in positions {
            let committed = Committed::new(&partition, position, retention_ms, turn);
            refusals.push(committed.as_ref().err().copied());
            taken.extend(committed.map(|committed| (partition, committed)));
        }
        if turn.pending.unstable(turn.group).next().is_some() {
            let replaced: BTreeSet<_> = taken.iter().map(|one| &one.0).collect();
            turn.pending.drop_where(
                turn.group,
                |at, _| replaced.contains(at),
                &mut turn.effects.records,
            );
        }
        for (partition, committed) in taken {
            turn.effects.records.push(Record::offset(
                turn.group,
                &partition,
                &committed,
                turn.image.level,
            ));
            self.0.insert(partition, committed);
        }
        refusals
    }

    pub fn fetch(
        &self,
        asked: Option<Vec<NamedPartition>>,
        image: &Image,
    ) -> Vec<(NamedPartition, Option<Position>)> {
        let lists_all = asked.is_none();
        let mut asked = asked.unwrap_or_else(|| self.0.keys().cloned().collect());
        asked.sort();
        asked.dedup();
        let found = asked.into_iter().map(|partition| {
            let committed =
                self.0.get(&partition).filter(|one| Some(one.topic) == topic_id(image, &partition));
            (partition, committed.map(|committed| committed.position.clone()))
        });
        found.filter(|(_, position)| position.is_some() || !lists_all).collect()
    }

    pub fn delete(&mut self, partition: &NamedPartition, turn: &mut Turn) -> Option<ErrorCode> {
        turn.pending.drop_where(turn.group, |at, _| at == partition, &mut turn.effects.records);
        if self.0.remove(partition).is_some() {
            turn.effects.records.push(Record::offset_tombstone(turn.group, partition));
        }
        topic_id(turn.image, partition).is_none().then_some(ErrorCode::UnknownTopicOrPartition)
    }

    /// Deletes those that `goes` picks, and those of deleted topics.
    pub fn delete_where(&mut self, turn: &mut Turn, goes: impl Fn(&str, &Committed) -> bool) {
        self.0.retain(|partition, committed| {
            let stays =
                turn.image.topics.contains_key(&committed.topic) && !goes(&partition.0, committed);
            turn.effects
                .records
                .extend((!stays).then(|| Record::offset_tombstone(turn.group, partition)));
            stays
        });
    }
}
