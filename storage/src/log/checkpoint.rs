//! The checkpoint: all that a log knows at its recovery point, in one file that is replaced whole.
//! It takes its place only after everything below that point is durable.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_core::metadata::FeatureLevel;
use penstock_core::{LeaderEpoch, Offset};

use super::Log;
use super::compaction::{Progress, draft_path};
use super::prepare::sync_segments;
use super::stored::{FILE_NAME, Integrity, Stored};
use super::txn_index::TxnIndex;
use crate::disk::{Disk, SharedDisk, parent};
use crate::index::{Fingerprint, Tails};
use crate::{Result, partition_dir, segment};

const DRAFT_NAME: &str = "penstock.checkpoint.tmp";
/// From this many logs on, syncing their whole filesystem twice is quicker than syncing each.
const SYNC_TOGETHER: usize = 32;

#[derive(Debug)]
pub struct Checkpoint {
    disk: SharedDisk,
    dir: Arc<Path>,
    contents: Vec<u8>,
    tails: Vec<(Offset, Tails)>,
    unsynced_segments: Vec<Offset>,
    is_first: bool,
    /// What is to be done once it is in place: a draft to rename, and segments to remove.
    swap: Option<Offset>,
    obsolete: Vec<Offset>,
    /// Files of kept bytes that lie below the log's start.
    expired: Vec<PathBuf>,
    outcome: Checkpointed,
}

/// How far a checkpoint has the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Marks {
    pub start: Offset,
    pub recovery_point: Offset,
    pub high_watermark: Offset,
    pub compaction: Progress,
    pub gaps_below: Offset,
    pub scrubs: u64,
}

#[derive(Debug)]
pub struct Checkpointed {
    marks: Marks,
    layout: u64,
    removed: usize,
    named: Offset,
    fingerprints: Vec<(Offset, Fingerprint)>,
    txn_indexes: Vec<TxnIndex>,
}

impl Log {
    /// Where the epochs end in what a log had synced, which is known even if it will not open.
    pub fn stored_ends(disk: &dyn Disk, dir: &Path) -> Option<Vec<(LeaderEpoch, Offset)>> {
        Stored::read(disk, dir)
            .ok()?
            .map(|stored| stored.epochs.ends(stored.recovery_point).collect())
    }

    pub fn needs_checkpoint(&self, high_watermark: Offset) -> bool {
        let unstored = |base: &Offset| self.segments[self.segment_at(*base)].has_unstored_entries();
        self.checkpointed != self.marks(high_watermark)
            || !self.obsolete.is_empty()
            || self.held.iter().any(unstored)
    }

    /// Whether records or files wait for a checkpoint to be gone for good.
    pub fn needs_checkpoint_soon(&self) -> bool {
        self.checkpointed.start != self.start
            || self.checkpointed.gaps_below != self.gaps_below
            || self.swapping.is_some()
            || !self.obsolete.is_empty()
    }

    fn marks(&self, high_watermark: Offset) -> Marks {
        let high_watermark = high_watermark.max(self.checkpointed.high_watermark).max(self.start);
        Marks {
            start: self.start,
            recovery_point: self.end(),
            high_watermark: high_watermark.min(self.end()),
            compaction: self.compaction,
            gaps_below: self.gaps_below,
            scrubs: self.scrubs,
        }
    }

    /// A checkpoint at the written end. Appends may go on while it runs, but none may be in
    /// flight now, and no other checkpoint may be out.
    pub fn checkpoint(&self, high_watermark: Offset) -> Checkpoint {
        assert!(self.in_flight.is_none(), "producer state is at the written end");
        let (mut segments, mut tails, mut fingerprints) = (Vec::new(), Vec::new(), Vec::new());
        let mut scrubbed_ms = Vec::new();
        for segment in self.segments.iter().filter(|segment| segment.summary.size > 0) {
            scrubbed_ms.push(segment.scrubbed_ms);
            let (base, mut stored) = (segment.summary.base, segment.stored);
            if let Some(indexes) = &segment.indexes
                // A compacted segment's indexes replace the old files even if they are empty.
                && (indexes.has_grown_since(stored) || self.swapping == Some(base))
            {
                tails.push((base, indexes.tails(stored)));
                stored = indexes.fingerprint();
                fingerprints.push((base, stored));
            }
            segments.push((segment.summary, stored));
        }
        let marks = self.marks(high_watermark);
        let Marks { start, recovery_point, high_watermark, compaction, gaps_below, .. } = marks;
        let faults = self.faults.as_deref();
        if let Some(faults) = faults.filter(|it| it.needs_replay && self.level < FeatureLevel::V2) {
            let partial = segments.iter().position(|it| faults.partly_indexed.contains(&it.0.base));
            let at = partial.unwrap_or(segments.len().saturating_sub(1));
            segments.get_mut(at).into_iter().for_each(|segment| segment.1 = Fingerprint::VOID);
        }
        let stored = Stored {
            log_start: start,
            compaction,
            recovery_point,
            high_watermark,
            segments,
            epochs: self.epochs.clone(),
            producers: self.producers.clone(),
            transactions: self.transactions.clone(),
            integrity: Some(Integrity {
                gaps_below,
                scrubbed_ms,
                suspects: self.unsound_segments(),
                partly_indexed: faults.map(|it| it.partly_indexed.clone()).unwrap_or_default(),
                needs_replay: faults.is_some_and(|faults| faults.needs_replay),
                undecided: self.undecided().into(),
            }),
        };
        let named = self.active().summary.base;
        Checkpoint {
            disk: self.disk.clone(),
            dir: self.dir.clone(),
            contents: stored.encode(self.level),
            tails,
            unsynced_segments: self.unsynced_segments(recovery_point),
            is_first: self.named.is_none(),
            swap: self.swapping,
            obsolete: self.obsolete.clone(),
            expired: self.kept.iter().filter(|it| it.0 < start).map(|it| it.1.clone()).collect(),
            outcome: Checkpointed {
                marks,
                layout: self.layout,
                removed: self.obsolete.len(),
                named,
                fingerprints,
                txn_indexes: self.stale_txn_indexes(),
            },
        }
    }

    pub fn checkpointed(&mut self, done: Checkpointed) {
        self.checkpointed = done.marks;
        self.synced_end = self.synced_end.max(done.marks.recovery_point);
        self.obsolete.drain(..done.removed);
        self.kept.retain(|kept| kept.0 >= done.marks.start);
        self.swapping.take_if(|_| done.marks.compaction.serial == self.compaction.serial);
        self.named = self.named.max(Some(done.named));
        // Otherwise the next checkpoint writes the same entries again.
        let is_current = done.layout == self.layout;
        for (base, fingerprint) in done.fingerprints.into_iter().filter(|_| is_current) {
            let at = self.segment_at(base);
            self.segments[at].stored = fingerprint;
        }
        for TxnIndex { base, entries } in done.txn_indexes {
            if let Some(at) = self.find_segment(base) {
                self.segments[at].txn_indexed = is_current.then_some(entries.len());
            }
        }
    }
}

impl Checkpoint {
    pub fn run(self) -> Result<Checkpointed> {
        let disk = &*self.disk;
        self.write_indexes()?;
        sync_segments(disk, &self.dir, &self.unsynced_segments)?;
        partition_dir::sync_names(disk, &self.dir, self.is_first)?;
        disk.replace(&self.dir.join(FILE_NAME), &self.contents)?;
        self.finish()
    }

    /// Recovery does the same, if a crash comes first.
    fn finish(self) -> Result<Checkpointed> {
        if let Some(base) = self.swap {
            let draft = draft_path(&self.dir, base, self.outcome.marks.compaction.serial);
            match self.disk.rename(&draft, &segment::path(&self.dir, base, segment::LOG)) {
                // An earlier try got this far.
                Err(error) if error.is_not_found() => {}
                other => other?,
            }
        }
        self.obsolete.iter().try_for_each(|base| segment::remove(&*self.disk, &self.dir, *base))?;
        self.expired.iter().try_for_each(|path| self.disk.remove(path))?;
        Ok(self.outcome)
    }

    /// Runs the checkpoints of many logs, and returns their outcomes in the same order.
    pub fn run_all(all: Vec<Self>) -> Result<Vec<Checkpointed>> {
        if all.len() < SYNC_TOGETHER {
            return all.into_iter().map(Self::run).collect();
        }
        let disk = all[0].disk.clone();
        let log_dirs: BTreeSet<_> = all.iter().map(|one| parent(&one.dir).to_owned()).collect();
        let sync = || log_dirs.iter().try_for_each(|dir| disk.sync_filesystem(dir));
        for one in &all {
            one.write_indexes()?;
            disk.write(&one.dir.join(DRAFT_NAME), &one.contents)?;
        }
        sync()?;
        for one in &all {
            disk.rename(&one.dir.join(DRAFT_NAME), &one.dir.join(FILE_NAME))?;
        }
        sync()?;
        all.into_iter().map(Self::finish).collect()
    }

    fn write_indexes(&self) -> Result<()> {
        self.outcome
            .txn_indexes
            .iter()
            .try_for_each(|index| index.write(&*self.disk, &self.dir))?;
        self.tails.iter().try_for_each(|(base, tails)| tails.write(&*self.disk, &self.dir, *base))
    }
}
