//! A group's committed offsets. Each offset carries its topic's id, so it never applies to a new
//! topic of the same name.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::OrdMap;
use penstock_core::metadata::Image;
use penstock_core::{ErrorCode, LeaderEpoch, TopicId};

use crate::request::offsets::{Committed, FetchedOffsets, MAP_BYTES, topic_id};
use crate::work::{self, PIECE};
use crate::{Context, LinkedOffset, NamedPartition, OffsetAndMetadata, Record};

/// The stored leader epoch of an offset that a link has committed. Clients see it as -1.
const LINKED: LeaderEpoch = LeaderEpoch(-2);
/// How often a link commits an unchanged offset again, so that the offset does not expire.
const LINKED_RENEWAL_MS: i64 = 3_600_000;

#[derive(Default)]
pub(crate) struct Offsets {
    by_partition: OrdMap<NamedPartition, Committed>,
    /// The sum of [`Committed::bytes`].
    bytes: usize,
}

impl Committed {
    /// Returns each offset's error, if any, and the offsets that are valid.
    pub fn check_all(
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
        retention_ms: Option<i64>,
        topic_ids: Option<&BTreeSet<TopicId>>,
        ctx: &Context,
    ) -> (Vec<Option<ErrorCode>>, Vec<(NamedPartition, Self)>) {
        let (mut valid, wall_ms) = (Vec::new(), ctx.now.wall_ms);
        let check = |(partition, position): (_, OffsetAndMetadata)| {
            let Some(topic) = topic_id(ctx.image, &partition) else {
                return Some(ErrorCode::UnknownTopicOrPartition);
            };
            // A topic may have been created again since the request's id was turned into its name.
            if topic_ids.is_some_and(|ids| !ids.contains(&topic)) {
                return Some(ErrorCode::UnknownTopicId);
            }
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
    pub fn is_empty(&self) -> bool {
        self.by_partition.is_empty()
    }

    pub fn bytes(&self) -> usize {
        if self.is_empty() { 0 } else { MAP_BYTES + self.bytes }
    }

    pub fn insert(&mut self, group: &str, at: NamedPartition, committed: Committed) {
        let fixed = committed.bytes(group, &at) - committed.position.metadata.len();
        self.bytes += committed.bytes(group, &at);
        let replaced = self.by_partition.insert(at, committed);
        self.bytes -= replaced.map_or(0, |old| fixed + old.position.metadata.len());
    }

    /// Returns whether the partition had an offset.
    pub fn remove(&mut self, group: &str, at: &NamedPartition) -> bool {
        let removed = self.by_partition.remove(at);
        self.bytes -= removed.as_ref().map_or(0, |old| old.bytes(group, at));
        removed.is_some()
    }

    /// Commits offsets, and returns each one's error, if any. The offsets also supersede any that
    /// are pending in transactions.
    pub fn commit(
        &mut self,
        offsets: Vec<(NamedPartition, OffsetAndMetadata)>,
        retention_ms: Option<i64>,
        topic_ids: Option<&BTreeSet<TopicId>>,
        ctx: &mut Context,
    ) -> Vec<Option<ErrorCode>> {
        let (mut errors, mut taken) = Committed::check_all(offsets, retention_ms, topic_ids, ctx);
        self.refuse_growth(&mut errors, &mut taken, ctx);
        let records = &mut ctx.effects.records;
        if ctx.pending.unstable(ctx.group).next().is_some() {
            let replaced: BTreeSet<_> = taken.iter().map(|one| &one.0).collect();
            ctx.pending.drop_where(ctx.group, |at, _| replaced.contains(at), records);
        }
        for (partition, committed) in taken {
            records.push(Record::offset(ctx.group, &partition, &committed, ctx.image.level));
            self.insert(ctx.group, partition, committed);
        }
        errors
    }

    /// Commits a link's offsets, and returns the errors of those that it refuses. An offset that a
    /// client has committed since the topic was linked is only ever raised. `subscribed` has the topics
    /// that the group's members read, if those are known.
    pub fn commit_linked(
        &mut self,
        offsets: Vec<LinkedOffset>,
        subscribed: Option<BTreeSet<String>>,
        ctx: &mut Context,
    ) -> Vec<Option<ErrorCode>> {
        let (mut errors, mut changed, image) = (Vec::new(), Vec::new(), ctx.image);
        let renewal_ms = LINKED_RENEWAL_MS.min(ctx.config.offsets_retention_ms / 2);
        ctx.effects.work += offsets.len() / 4;
        for (id, offset, metadata) in offsets {
            let (Some((topic, _)), Some(link)) = (image.partition(id), image.link_of(id.topic))
            else {
                errors.push(Some(ErrorCode::UnknownTopicOrPartition));
                continue;
            };
            let at = (topic.name.to_string(), id.index);
            let mut position = OffsetAndMetadata { offset, leader_epoch: LINKED, metadata };
            let is_due = match self.by_partition.get(&at).filter(|it| it.topic == id.topic) {
                // A commit from before a reversal is read as no more than the reversal's offset.
                Some(old) if old.wall_ms < link.since_ms => true,
                Some(old) if old.position == position => ctx.now.wall_ms - old.wall_ms > renewal_ms,
                Some(old) if old.position.leader_epoch != LINKED => {
                    position.leader_epoch = LeaderEpoch::NONE;
                    old.position.offset < offset
                }
                _ => true,
            };
            match subscribed.as_ref().is_none_or(|topics| topics.contains(&at.0)) {
                true => errors.push(Some(ErrorCode::GroupSubscribedToTopic)),
                false => changed.extend(is_due.then_some((at, position))),
            }
        }
        errors.extend(self.commit(changed, None, None, ctx));
        errors
    }

    /// Refuses the offsets that need more memory, unless there is room for all of them. `errors`
    /// has a `None` for each of `taken`.
    fn refuse_growth(
        &self,
        errors: &mut [Option<ErrorCode>],
        taken: &mut Vec<(NamedPartition, Committed)>,
        ctx: &mut Context,
    ) {
        let (group, code) = (ctx.group, ErrorCode::InvalidCommitOffsetSize);
        let held = (!self.is_empty()).then(|| self.bytes());
        let map = if held.is_none() && !taken.is_empty() { MAP_BYTES } else { 0 };
        let at_most: usize = taken.iter().map(|(at, one)| one.bytes(group, at)).sum();
        if ctx.offset_memory.has_room(map + at_most, held) {
            return;
        }
        let growth = |(at, one): &(NamedPartition, Committed)| {
            let old = self.by_partition.get(at).map_or(0, |old| old.bytes(group, at));
            one.bytes(group, at).saturating_sub(old)
        };
        let total: usize = taken.iter().map(growth).sum();
        if ctx.offset_memory.admit(map + total, held, code).is_err() {
            let open = errors.iter_mut().filter(|error| error.is_none());
            open.zip(&*taken).for_each(|(error, one)| *error = (growth(one) > 0).then_some(code));
            taken.retain(|one| growth(one) == 0);
        }
    }

    pub fn fetch(
        &self,
        asked: Option<Vec<NamedPartition>>,
        unstable: BTreeSet<NamedPartition>,
        image: &Arc<Image>,
    ) -> FetchedOffsets {
        let (committed, image) = (self.by_partition.clone(), image.clone());
        FetchedOffsets { committed, image, asked, unstable }
    }

    pub fn delete(&mut self, partition: &NamedPartition, ctx: &mut Context) -> Option<ErrorCode> {
        ctx.pending.drop_where(ctx.group, |at, _| at == partition, &mut ctx.effects.records);
        if self.remove(ctx.group, partition) {
            ctx.effects.records.push(Record::offset_tombstone(ctx.group, partition));
        }
        topic_id(ctx.image, partition).is_none().then_some(ErrorCode::UnknownTopicOrPartition)
    }

    pub fn delete_all(&mut self, ctx: &mut Context) {
        let all = std::mem::take(self).by_partition;
        ctx.effects.records.extend(all.keys().map(|at| Record::offset_tombstone(ctx.group, at)));
    }

    /// Checks a piece of the offsets, starting at `from`. Deletes those that `is_expired` accepts,
    /// and those of deleted topics. Returns where the next piece starts, if there is one.
    pub fn expire(
        &mut self,
        from: Option<NamedPartition>,
        ctx: &mut Context,
        is_expired: impl Fn(&str, &Committed) -> bool,
    ) -> Option<NamedPartition> {
        let mut rest = self.by_partition.range(from.unwrap_or((String::new(), i32::MIN))..);
        let mut gone = Vec::new();
        for (at, one) in rest.by_ref().take(PIECE / (1 + work::for_bytes(ctx.group.len()))) {
            ctx.effects.work += 1;
            if !ctx.image.topics.contains_key(&one.topic) || is_expired(&at.0, one) {
                gone.push(at.clone());
            }
        }
        let next = rest.next().map(|(at, _)| at.clone());
        for at in gone {
            self.remove(ctx.group, &at);
            ctx.effects.records.push(Record::offset_tombstone(ctx.group, &at));
        }
        next
    }
}
