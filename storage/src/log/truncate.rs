//! Truncates a follower's log to where it agrees with the leader's.
//!
//! The recovery point is lowered durably first. Appends then continue in a new file, so that a
//! range that is still being sent is never overwritten with different batches.

use penstock_config::TopicConfig;
use penstock_core::{LeaderEpoch, Offset};

use super::prepare::create_segment;
use super::{History, Log, Segment};
use crate::disk::Access;
use crate::index::IndexChecksums;
use crate::segment::{self, Summary};
use crate::transactions::Transactions;
use crate::verify::{Boundary, Expected, Verifier};
use crate::{AtPath, Result};

impl Log {
    /// Removes the batch that holds `offset` and all later batches. Blocks, and no other job on the
    /// log may be in flight. After an error the log must be reopened.
    pub fn truncate(mut self, offset: Offset, config: &TopicConfig, wall_ms: i64) -> Result<Self> {
        if offset >= self.end() {
            return Ok(self);
        }
        if offset < self.first_offset() {
            let last_epoch = self.epochs.at(offset + -1);
            return self.restart_at(offset, last_epoch, wall_ms);
        }
        if self.needs_checkpoint_soon() {
            self.checkpointed(self.checkpoint(self.start).run()?);
        }
        let at = self.segment_holding(offset);
        let base = self.segments[at].summary.base;
        let path = segment::path(&self.dir, base, segment::LOG);
        self.segments[at].file = Some(self.disk.open(&path, Access::Write)?);
        self.adopt(self.opener(at, config.index_interval_bytes).run()?);
        let later: Vec<_> = self.segments.drain(at + 1..).map(|later| later.summary.base).collect();
        self.held.retain(|held| *held <= base);
        let expected = self.expected(at);
        let ends_in_damage = self.active_mut().truncate(offset, &expected).at("read", &path)?;
        let Summary { end, size, .. } = self.active().summary;
        self.forget_faults(|gone| gone > base || (gone == base && size == 0));
        if ends_in_damage || !self.damage_in(base).is_empty() {
            self.faults_mut().damage.retain(|it| it.bytes.end <= size || it.segment < base);
            self.faults_mut().suspects.insert(base);
        }
        self.epochs.truncate(end);
        self.producers.truncate(end);
        match self.transactions.can_truncate_to(end) {
            true => self.transactions.truncate(end),
            false => self.replay_batches(wall_ms, |_| {})?,
        }
        self.synced_end = self.synced_end.min(end);
        self.start = self.start.min(end);
        self.compaction.compacted_to = self.compaction.compacted_to.min(end);
        self.dir_synced_to = self.dir_synced_to.min(Some(base));
        self.checkpointed(self.checkpoint(self.start()).run()?);

        later.iter().rev().try_for_each(|base| segment::remove(&*self.disk, &self.dir, *base))?;
        let file = self.active().file.clone().expect("the segment was opened");
        file.set_size(size.into()).at("truncate", &path)?;
        file.sync().synced(&path)?;
        if size == 0 {
            segment::remove(&*self.disk, &self.dir, base)?;
        }
        // The old segments' removal must be durable before a new segment can reach their offsets.
        self.disk.sync_dir(&self.dir)?;
        let next = create_segment(&*self.disk, &self.dir, Summary::empty(end, wall_ms))?;
        if size == 0 {
            *self.active_mut() = Segment::new(next.summary, IndexChecksums::default());
            self.recent.clear();
            self.unreplicated.clear();
            self.writeback = Default::default();
            self.adopt(next);
        } else {
            self.roll(next);
        }
        self.rewrite_epoch_file()?;
        self.disk.sync_dir(&self.dir)?;
        (self.dir_synced_to, self.needs_trim) = (Some(end), false);
        Ok(self)
    }

    /// Empties the log and restarts it at `offset`, which must lie outside the log. `last_epoch` is
    /// that of the record before the offset, if known, by which an election ranks the empty log.
    /// Blocks, with the same conditions as [`truncate`](Self::truncate).
    pub fn restart_at(self, offset: Offset, last_epoch: LeaderEpoch, wall_ms: i64) -> Result<Self> {
        self.restart_with(History::default(), offset, last_epoch, wall_ms)
    }

    /// Does as [`restart_at`](Self::restart_at), with what is known of the batches below `offset`.
    pub fn restart_with(
        mut self,
        history: History,
        offset: Offset,
        last_epoch: LeaderEpoch,
        wall_ms: i64,
    ) -> Result<Self> {
        assert!(!(self.first_offset()..=self.end()).contains(&offset), "no file has that name");
        let empty = Segment::new(Summary::empty(offset, wall_ms), IndexChecksums::default());
        let old = std::mem::replace(&mut self.segments, vec![empty]);
        // The next start removes any cleaned segment that still has its temporary name.
        self.obsolete.extend(old.into_iter().map(|segment| segment.summary.base));
        (self.held, self.recent, self.swapping, self.faults) = Default::default();
        self.unreplicated.clear();
        (self.epochs, self.producers) = (history.epochs, history.producers);
        self.transactions = Transactions::after(history.last_markers);
        self.epochs.add(last_epoch, offset + -1);
        (self.start, self.synced_end, self.needs_trim) = (offset, offset, false);
        self.writeback = Default::default();
        (self.compaction.compacted_to, self.compaction.tombstones_due_ms) = (offset, None);
        self.checkpointed(self.checkpoint(offset).run()?);
        self.disk.sync_dir(&self.dir)?;
        self.adopt(create_segment(&*self.disk, &self.dir, self.active().summary)?);
        self.rewrite_epoch_file()?;
        self.disk.sync_dir(&self.dir)?;
        self.dir_synced_to = Some(offset);
        Ok(self)
    }
}

impl Segment {
    /// Truncates the summary and the indexes before the batch that holds `offset`. Damage that
    /// spans the offset stays, for the records below it. Returns whether any damage was found.
    fn truncate(&mut self, offset: Offset, expected: &Expected) -> std::io::Result<bool> {
        let (Some(file), Some(indexes)) = (&self.file, &mut self.indexes) else {
            unreachable!("the segment was opened");
        };
        let (whole, entries) = (self.summary, indexes.offsets().to_vec());
        let (mut size, newest) = indexes.truncate(whole.base, offset);
        let mut verifier = Verifier::whole(&**file, expected, &entries);
        verifier.move_to(Boundary::at(whole.base, size));
        // Only a scan that starts at an intact batch can tell which offsets any damage covers.
        if verifier.next_batch().is_err() {
            size = 0;
        }
        verifier.move_to(Boundary::at(whole.base, size));
        let mut kept = Summary { size, newest, end: whole.base, ..whole };
        let mut met_damage = false;
        while kept.end < offset {
            match verifier.next_batch() {
                Ok(Some((header, _))) if header.last_offset() < offset => kept.add(&header),
                Ok(_) => break,
                Err(fault) => {
                    let damage = verifier.skip_damage(fault)?.expect("the segment's end is known");
                    (kept.size, kept.end) = (damage.bytes.end, damage.offsets.end.min(offset));
                    met_damage = true;
                }
            }
        }
        drop(verifier);
        indexes.note_newest(&kept);
        // The next checkpoint rewrites both index files whole.
        (self.summary, self.stored) = (kept, IndexChecksums::default());
        self.mark_unverified(0..u32::MAX);
        Ok(met_damage)
    }
}
