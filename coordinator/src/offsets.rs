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
    pub fn new(
        partition: &NamedPartition,
        position: OffsetAndMetadata,
        retention_ms: Option<i64>,
        ctx: &Context,
    ) -> Result<Self, ErrorCode> {
        let topic = topic_id(ctx.image, partition).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        if position.metadata.len() > ctx.config.max_metadata_bytes {
            return Err(ErrorCode::OffsetMetadataTooLarge);
        }
        Ok(Self { position, topic, wall_ms: ctx.now.wall_ms, retention_ms })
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
        let (mut errors, mut taken) = (Vec::new(), Vec::new());
        for (partition, position) in offsets {
            let committed = Committed::new(&partition, position, retention_ms, ctx);
            errors.push(committed.as_ref().err().copied());
            taken.extend(committed.map(|committed| (partition, committed)));
        }
        if ctx.pending.unstable(ctx.group).next().is_some() {
            let replaced: BTreeSet<_> = taken.iter().map(|one| &one.0).collect();
            ctx.pending.drop_where(
                ctx.group,
                |at, _| replaced.contains(at),
                &mut ctx.effects.records,
            );
        }
        for (partition, committed) in taken {
            ctx.effects.records.push(Record::offset(
                ctx.group,
                &partition,
                &committed,
                ctx.image.level,
            ));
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

    /// Deletes the offsets that `should_delete` picks, and the offsets of deleted topics.
    pub fn delete_where(
        &mut self,
        ctx: &mut Context,
        should_delete: impl Fn(&str, &Committed) -> bool,
    ) {
        self.0.retain(|partition, committed| {
            let stays = ctx.image.topics.contains_key(&committed.topic)
                && !should_delete(&partition.0, committed);
            ctx.effects
                .records
                .extend((!stays).then(|| Record::offset_tombstone(ctx.group, partition)));
            stays
        });
    }
}
