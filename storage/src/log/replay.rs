//! Learning again what follows from a log's batches: indexes, epochs, producers and transactions.
//! It is needed once damage that hid some of them has been repaired, and after a deep truncation.

use std::ops::Range;

use penstock_core::Offset;
use penstock_core::batch::Header;

use super::Log;
use crate::disk::Access;
use crate::index::Indexes;
use crate::producers::Producers;
use crate::segment::Summary;
use crate::transactions::Transactions;
use crate::verify::Verifier;
use crate::{AtPath, Result};

impl Log {
    /// Whether [`rebuild`](Self::rebuild) has something to do.
    pub fn needs_rebuild(&self) -> bool {
        self.faults.as_ref().is_some_and(|faults| {
            let is_whole = |base: &_| self.damage_in(*base).is_empty();
            faults.suspects.is_empty()
                && self.swapping.is_none()
                && (faults.partly_indexed.iter().any(is_whole) || self.can_learn_more())
        })
    }

    /// Whether damage that hid batches has gone.
    fn can_learn_more(&self) -> bool {
        let is_whole = |range: &Range<Offset>| {
            !self.damage().any(|it| it.offsets.start < range.end && range.start < it.offsets.end)
        };
        let needs_replay = self.faults.as_ref().is_some_and(|faults| faults.needs_replay);
        (needs_replay && self.damage().next().is_none()) || self.undecided().iter().any(is_whole)
    }

    /// Derives again what was derived over damage that is now repaired. This blocks, and no other
    /// work on the log may be out. After an error the log must be opened again.
    pub fn rebuild(mut self, interval_bytes: u32, wall_ms: i64) -> Result<Self> {
        if self.can_learn_more() {
            self.replay_all(wall_ms)?;
        }
        for base in self.faults_mut().partly_indexed.clone() {
            if self.damage_in(base).is_empty() {
                self.faults_mut().partly_indexed.remove(&base);
                self.reindex(self.segment_at(base), interval_bytes)?;
            }
        }
        self.forget_faults(|_| false);
        self.layout += 1;
        self.checkpointed(self.checkpoint(self.start).run()?);
        Ok(self)
    }

    fn reindex(&mut self, at: usize, interval_bytes: u32) -> Result<()> {
        let (view, is_closed) = (self.view(at), at + 1 < self.segments.len());
        let file = self.disk.open(&view.path(), Access::Read)?;
        let built = Indexes::build(&*file, &view.expected, is_closed, interval_bytes);
        let (indexes, summary, is_partial) = built.at("read", &view.path())?;
        indexes.store(&*self.disk, &self.dir, summary.base);
        let segment = &mut self.segments[at];
        segment.summary = Summary { created_ms: segment.summary.created_ms, ..summary };
        segment.stored = indexes.fingerprint();
        segment.indexes = segment.indexes.is_some().then(|| Box::new(indexes));
        segment.distrust(0..u32::MAX);
        if is_partial {
            self.faults_mut().partly_indexed.insert(summary.base);
            self.faults_mut().suspects.insert(summary.base);
        }
        Ok(())
    }

    /// Keeps what was known from batches that have been deleted.
    pub(super) fn replay_all(&mut self, wall_ms: i64) -> Result<()> {
        let (earlier, mut producers) = (self.transactions.clone(), Producers::default());
        self.faults_mut().needs_replay = false;
        self.replay_transactions(wall_ms, |header| _ = producers.add(header, wall_ms))?;
        self.producers.merge(producers);
        self.transactions.merge_earlier(&earlier, self.first_copyable());
        self.segments.iter_mut().for_each(|segment| segment.txn_indexed = None);
        Ok(())
    }

    /// Learns the transactions and epochs from every intact batch of the log, and shows each to `each`. Damage
    /// leaves the log in need of another replay. This blocks.
    pub(super) fn replay_transactions(
        &mut self,
        wall_ms: i64,
        mut each: impl FnMut(&Header),
    ) -> Result<()> {
        let views: Vec<_> = (0..self.segments.len()).map(|at| self.view(at)).collect();
        (self.transactions, self.epoch_file_is_stale) = (Transactions::default(), true);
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
                                damage.into_iter().for_each(|it| self.step_over(at, it.offsets));
                            }
                        }
                    }
                }
                Err(error) if error.unreadable_file().is_none() => return Err(error),
                Err(_) if expected.size == 0 => {}
                Err(_) => self.step_over(at, expected.base..self.segments[at].summary.end),
            }
            self.segments[at].distrust(0..u32::MAX);
        }
        Ok(())
    }

    fn step_over(&mut self, at: usize, damaged: Range<Offset>) {
        if damaged.end <= self.start {
            self.transactions.forget_open();
            return;
        }
        let base = self.segments[at].summary.base;
        self.faults_mut().suspects.insert(base);
        self.pass_over(damaged);
    }
}
