//! Rebuilds the state that derives from a log's batches: indexes, epochs, producers and
//! transactions. A rebuild follows the repair of damage that hid batches, or a deep truncation.

use std::ops::Range;

use penstock_core::Offset;
use penstock_core::batch::Header;

use super::Log;
use crate::disk::Access;
use crate::producers::Producers;
use crate::segment::Summary;
use crate::transactions::Transactions;
use crate::verify::{Verifier, build_indexes};
use crate::{AtPath, Result};

impl Log {
    /// Whether [`rebuild`](Self::rebuild) has something to do.
    pub fn needs_rebuild(&self) -> bool {
        self.faults.as_ref().is_some_and(|faults| {
            let is_whole = |base: &_| self.damage_in(*base).is_empty();
            faults.suspects.is_empty()
                && self.swapping.is_none()
                && (faults.partly_indexed.iter().any(is_whole) || self.is_replay_due())
        })
    }

    /// Whether damage that hid batches has been repaired or deleted.
    fn is_replay_due(&self) -> bool {
        let is_whole = |range: &Range<Offset>| {
            !self.damage().any(|it| it.offsets.start < range.end && range.start < it.offsets.end)
        };
        let needs_replay = self.faults.as_ref().is_some_and(|faults| faults.needs_replay);
        (needs_replay && self.damage().next().is_none()) || self.undecided().iter().any(is_whole)
    }

    /// Rebuilds the state that was derived while the log had damage that is now repaired. Blocks,
    /// and no other job on the log may be in flight. After an error the log must be reopened.
    pub fn rebuild(mut self, interval_bytes: u32, wall_ms: i64) -> Result<Self> {
        if self.is_replay_due() {
            self.replay_all(wall_ms)?;
        }
        for base in self.faults_mut().partly_indexed.clone() {
            if self.damage_in(base).is_empty() {
                self.faults_mut().partly_indexed.remove(&base);
                self.reindex(self.segment_at(base), interval_bytes)?;
            }
        }
        self.forget_faults(|_| false);
        self.generation += 1;
        self.checkpointed(self.checkpoint(self.start).run()?);
        Ok(self)
    }

    fn reindex(&mut self, at: usize, interval_bytes: u32) -> Result<()> {
        let (view, is_closed) = (self.view(at), at + 1 < self.segments.len());
        let file = self.disk.open(&view.path(), Access::Read)?;
        let built = build_indexes(&*file, &view.expected, is_closed, interval_bytes);
        let (indexes, summary, is_partial) = built.at("read", &view.path())?;
        indexes.store(&*self.disk, &self.dir, summary.base);
        let segment = &mut self.segments[at];
        segment.summary = Summary { created_ms: segment.summary.created_ms, ..summary };
        segment.stored = indexes.checksums();
        segment.indexes = segment.indexes.is_some().then(|| Box::new(indexes));
        segment.mark_unverified(0..u32::MAX);
        if is_partial {
            self.mark_partly_indexed(summary.base);
        }
        Ok(())
    }

    /// Rebuilds epochs, producers and transactions, keeping what was known from deleted batches.
    pub(super) fn replay_all(&mut self, wall_ms: i64) -> Result<()> {
        let (earlier, mut producers) = (self.transactions.clone(), Producers::default());
        self.faults_mut().needs_replay = false;
        self.replay_batches(wall_ms, |header| _ = producers.add(header, wall_ms))?;
        self.producers.merge(producers);
        self.transactions.merge_earlier(&earlier, self.first_replicable());
        self.segments.iter_mut().for_each(|segment| segment.txn_indexed = None);
        Ok(())
    }

    /// Rebuilds the transactions and epochs from every intact batch of the log, and calls `each`
    /// with each header. If there is damage, the log will need another replay. Blocks.
    pub(super) fn replay_batches(
        &mut self,
        wall_ms: i64,
        mut each: impl FnMut(&Header),
    ) -> Result<()> {
        let views: Vec<_> = (0..self.segments.len()).map(|at| self.view(at)).collect();
        (self.transactions, self.epoch_file.is_stale) = (Transactions::default(), true);
        self.faults.iter_mut().for_each(|faults| faults.undecided.clear());
        for (at, mut view) in views.into_iter().enumerate() {
            view.load_entries();
            let (path, expected) = (view.path(), &view.expected);
            match self.disk.open(&path, Access::Read) {
                Ok(file) => {
                    let mut verifier = Verifier::whole(&*file, expected, view.entries());
                    loop {
                        match verifier.next_batch() {
                            Ok(Some((header, records))) => {
                                self.transactions.add(&header, records, wall_ms);
                                let offsets = header.base_offset()..header.next_offset();
                                self.epochs.correct(header.leader_epoch(), offsets);
                                each(&header);
                            }
                            Ok(None) => break,
                            Err(fault) => {
                                let damage = verifier.skip_damage(fault).at("read", &path)?;
                                damage.into_iter().for_each(|it| self.skip_damaged(at, it.offsets));
                            }
                        }
                    }
                }
                Err(error) if error.unreadable_file().is_none() => return Err(error),
                Err(_) if expected.size == 0 => {}
                Err(_) => self.skip_damaged(at, expected.base..self.segments[at].summary.end),
            }
            self.segments[at].mark_unverified(0..u32::MAX);
        }
        Ok(())
    }

    fn skip_damaged(&mut self, at: usize, damaged: Range<Offset>) {
        if damaged.end <= self.start {
            self.transactions.forget_open();
            return;
        }
        let base = self.segments[at].summary.base;
        self.faults_mut().suspects.insert(base);
        self.mark_undecided(damaged);
    }
}
