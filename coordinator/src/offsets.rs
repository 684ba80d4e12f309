//! A group's committed offsets. Each offset carries its topic's id, so it never applies to a new
//! topic of the same name.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::metadata::Image;
use penstock_core::{ErrorCode, TopicId};

use crate::record::Committed;
use crate::{Context, NamedPartition, OffsetAndMetadata, Record};

#[derive(Default)]
pub(crate) struct Offsets(pub BTreeMap<NamedPartition, Committed>);

fn topic_id(image: &Image, (name, index): &NamedPartition) -> Option<TopicId> {
    image.topic_named(name).filter(|topic| topic.partition(*index).is_some()).map(|topic| topic.id)
}

impl Committed {
    /// Returns each offset's error, if any, and the offsets that are valid.
    pub fn check_all(
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
        retention_ms: Option<i64>,
        ctx: &Context,
    ) -> (Vec<Option<ErrorCode>>, Vec<(NamedPartition, Self)>) {
        let (mut valid, wall_ms) = (Vec::new(), ctx.now.wall_ms);
        let check = |(partition, position): (_, OffsetAndMetadata)| {
            let Some(topic) = topic_id(ctx.image, &partition) else {
                return Some(ErrorCode::UnknownTopicOrPartition);
            };
            if position.metadata.len() > ctx.config.max_metadata_bytes {
                return Some(ErrorCode::OffsetMetadataTooLarge);
            }
            valid.push((partition, Self { position, topic, wall_ms, retention_ms }));
            None
        };
        (offsets.into_iter().map(check).collect(), valid)
    }
}

impl Offsets {
    /// Commits offsets, and returns each one's error, if any. The offsets also supersede any that
    /// are pending in transactions.
    pub fn commit(
        &mut self,
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
        retention_ms: Option<i64>,
        ctx: &mut Context,
    ) -> Vec<Option<ErrorCode>> {
        let (errors, taken) = Committed::check_all(offsets, retention_ms, ctx);
        let records = &mut ctx.effects.records;
        if ctx.pending.unstable(ctx.group).next().is_some() {
            let replaced: BTreeSet<_> = taken.iter().map(|one| &one.0).collect();
            ctx.pending.drop_where(ctx.group, |at, _| replaced.contains(at), records);
        }
        for (partition, committed) in taken {
            records.push(Record::offset(ctx.group, &partition, &committed, ctx.image.level));
            self.0.insert(partition, committed);
        }
        errors
    }

    pub fn fetch(
        &self,
        asked: Option<Vec<NamedPartition>>,
        image: &Image,
    ) -> Vec<(NamedPartition, Option<OffsetAndMetadata>)> {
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

    pub fn delete(&mut self, partition: &NamedPartition, ctx: &mut Context) -> Option<ErrorCode> {
        ctx.pending.drop_where(ctx.group, |at, _| at == partition, &mut ctx.effects.records);
        if self.0.remove(partition).is_some() {
            ctx.effects.records.push(Record::offset_tombstone(ctx.group, partition));
        }
        topic_id(ctx.image, partition).is_none().then_some(ErrorCode::UnknownTopicOrPartition)
    }

    /// Deletes the offsets that `picks` accepts, and the offsets of deleted topics.
    pub fn delete_where(&mut self, ctx: &mut Context, picks: impl Fn(&str, &Committed) -> bool) {
        let gone = self.0.extract_if(.., |(name, _), committed| {
            !ctx.image.topics.contains_key(&committed.topic) || picks(name, committed)
        });
        ctx.effects.records.extend(gone.map(|(at, _)| Record::offset_tombstone(ctx.group, &at)));
    }
}
