//! Writes a log's checkpoint: all of its state at the recovery point, in one file. The file is
//! replaced atomically, and only after everything below the recovery point is durable.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_core::metadata::FeatureLevel;
use penstock_core::{LeaderEpoch, Offset};

use super::Log;
use super::checkpoint_format::{FILE_NAME, Integrity, StoredCheckpoint};
use super::compaction::{Progress, cleaned_path};
use super::prepare::sync_segments;
use super::txn_index::TxnIndex;
use crate::disk::{Access, Disk, SharedDisk, parent};
use crate::index::{IndexChecksums, IndexTails};
use crate::{AtPath, Result, partition_dir, segment};

const TEMPORARY_NAME: &str = "penstock.checkpoint.tmp";
/// From this many logs on, syncing their whole filesystem twice is quicker than syncing each log.
const SYNC_TOGETHER: usize = 32;

#[derive(Debug)]
pub struct Checkpoint {
    disk: SharedDisk,
    dir: Arc<Path>,
    contents: StoredCheckpoint,
    level: FeatureLevel,
    tails: Vec<(Offset, IndexTails)>,
    unsynced_segments: Vec<Offset>,
    is_first: bool,
    /// The cleaned segment to rename once the checkpoint is durable. The `obsolete` segments are
    /// removed at the same point.
    swap: Option<Offset>,
    obsolete: Vec<Offset>,
    /// The `.kept` files that lie below the log start offset.
    expired: Vec<PathBuf>,
    outcome: Checkpointed,
}

/// The offsets and counters that a checkpoint covers. A change to any calls for a new checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct CheckpointState {
    pub start: Offset,
    pub recovery_point: Offset,
    pub high_watermark: Offset,
    pub compaction: Progress,
    pub gaps_below: Offset,
    pub scrubs: u64,
}

#[derive(Debug)]
pub struct Checkpointed {
    state: CheckpointState,
    generation: u64,
    removed: usize,
    dir_synced_to: Offset,
    index_checksums: Vec<(Offset, IndexChecksums)>,
    txn_indexes: Vec<TxnIndex>,
}

impl Log {
    /// Reads each epoch's end offset from a log's checkpoint, even if the log cannot be opened.
    pub fn stored_ends(disk: &dyn Disk, dir: &Path) -> Option<Vec<(LeaderEpoch, Offset)>> {
        let stored = StoredCheckpoint::read(disk, dir).ok()??;
        Some(stored.epochs.ends(stored.recovery_point).collect())
    }

    pub fn needs_checkpoint(&self, high_watermark: Offset) -> bool {
        let unstored = |base: &Offset| self.segments[self.segment_at(*base)].has_unstored_entries();
        self.checkpointed != self.state(high_watermark)
            || !self.obsolete.is_empty()
            || self.held.iter().any(unstored)
    }

    /// Whether a deletion, a segment swap or a change to `gaps_below` is waiting for a checkpoint.
    pub fn needs_checkpoint_soon(&self) -> bool {
        self.checkpointed.start != self.start
            || self.checkpointed.gaps_below != self.gaps_below
            || self.swapping.is_some()
            || !self.obsolete.is_empty()
    }

    fn state(&self, high_watermark: Offset) -> CheckpointState {
        let high_watermark = high_watermark.max(self.checkpointed.high_watermark).max(self.start);
        CheckpointState {
            start: self.start,
            recovery_point: self.end(),
            high_watermark: high_watermark.min(self.end()),
            compaction: self.compaction,
            gaps_below: self.gaps_below,
            scrubs: self.scrubs,
        }
    }

    /// Starts a checkpoint at the log end offset. No append and no other checkpoint may be in
    /// flight now, but appends may continue while the checkpoint runs.
    pub fn checkpoint(&self, high_watermark: Offset) -> Checkpoint {
        assert!(self.in_flight.is_none(), "producer state is at the written end");
        let (mut segments, mut tails, mut index_checksums) = (Vec::new(), Vec::new(), Vec::new());
        let mut scrubbed_ms = Vec::new();
        for segment in self.segments.iter().filter(|segment| segment.summary.size > 0) {
            scrubbed_ms.push(segment.scrubbed_ms);
            let (base, mut stored) = (segment.summary.base, segment.stored);
            if let Some(indexes) = &segment.indexes
                // A compacted segment's indexes replace the old files even if they are empty.
                && (indexes.has_grown_since(stored) || self.swapping == Some(base))
            {
                tails.push((base, indexes.tails(stored)));
                stored = indexes.checksums();
                index_checksums.push((base, stored));
            }
            segments.push((segment.summary, stored));
        }
        let state = self.state(high_watermark);
        let CheckpointState { start, recovery_point, high_watermark, compaction, .. } = state;
        let faults = self.faults.as_deref();
        if let Some(faults) = faults.filter(|it| it.needs_replay && self.level < FeatureLevel::V2) {
            let partial = segments.iter().position(|it| faults.partly_indexed.contains(&it.0.base));
            let at = partial.unwrap_or(segments.len().saturating_sub(1));
            segments.get_mut(at).into_iter().for_each(|it| it.1 = IndexChecksums::INVALID);
        }
        let stored = StoredCheckpoint {
            log_start: start,
            compaction,
            recovery_point,
            high_watermark,
            segments,
            epochs: self.epochs.clone(),
            producers: self.producers.clone(),
            transactions: self.transactions.clone(),
            integrity: Some(Integrity {
                gaps_below: state.gaps_below,
                scrubbed_ms,
                suspects: self.segments_to_scrub(),
                partly_indexed: faults.map(|it| it.partly_indexed.clone()).unwrap_or_default(),
                needs_replay: faults.is_some_and(|faults| faults.needs_replay),
                undecided: self.undecided().into(),
            }),
        };
        Checkpoint {
            disk: self.disk.clone(),
            dir: self.dir.clone(),
            contents: stored,
            level: self.level,
            tails,
            unsynced_segments: self.unsynced_segments(recovery_point),
            is_first: self.dir_synced_to.is_none(),
            swap: self.swapping,
            obsolete: self.obsolete.clone(),
            expired: self.kept.iter().filter(|it| it.0 < start).map(|it| it.1.clone()).collect(),
            outcome: Checkpointed {
                state,
                generation: self.generation,
                removed: self.obsolete.len(),
                dir_synced_to: self.active().summary.base,
                index_checksums,
                txn_indexes: self.stale_txn_indexes(),
            },
        }
    }

    pub fn checkpointed(&mut self, done: Checkpointed) {
        self.checkpointed = done.state;
        self.synced_end = self.synced_end.max(done.state.recovery_point);
        self.obsolete.drain(..done.removed);
        self.kept.retain(|kept| kept.0 >= done.state.start);
        self.swapping.take_if(|_| done.state.compaction.serial == self.compaction.serial);
        self.dir_synced_to = self.dir_synced_to.max(Some(done.dir_synced_to));
        // If the generation has changed, the next checkpoint writes the same index entries again.
        let is_current = done.generation == self.generation;
        for (base, checksums) in done.index_checksums.into_iter().filter(|_| is_current) {
            let at = self.segment_at(base);
            self.segments[at].stored = checksums;
        }
        for TxnIndex { base, entries } in done.txn_indexes {
            if let Some(at) = self.find_segment(base) {
                self.segments[at].txn_indexed = is_current.then_some(entries.len());
            }
        }
    }
}

impl Checkpoint {
    /// Whether the checkpoint syncs segments. No other sync of this log may then overlap it: Linux
    /// reports a failed write to the descriptors that were open at the time, so the later of two
    /// syncs could succeed over bytes that the earlier one has lost.
    pub fn syncs_segments(&self) -> bool {
        !self.unsynced_segments.is_empty()
    }

    pub fn run(self) -> Result<Checkpointed> {
        let disk = &*self.disk;
        self.write_indexes()?;
        self.sync_gap_indexes()?;
        sync_segments(disk, &self.dir, &self.unsynced_segments)?;
        partition_dir::sync_names(disk, &self.dir, self.is_first)?;
        disk.replace(&self.dir.join(FILE_NAME), &self.contents.encode(self.level))?;
        self.finish()
    }

    /// Renames the cleaned segment and removes obsolete files. After a crash, recovery does so.
    fn finish(self) -> Result<Checkpointed> {
        if let Some(base) = self.swap {
            let cleaned = cleaned_path(&self.dir, base, self.outcome.state.compaction.serial);
            match self.disk.rename(&cleaned, &segment::path(&self.dir, base, segment::LOG)) {
                // An earlier attempt already renamed the file.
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
            disk.write(&one.dir.join(TEMPORARY_NAME), &one.contents.encode(one.level))?;
        }
        sync()?;
        for one in &all {
            disk.rename(&one.dir.join(TEMPORARY_NAME), &one.dir.join(FILE_NAME))?;
        }
        sync()?;
        all.into_iter().map(Self::finish).collect()
    }

    fn write_indexes(&self) -> Result<()> {
        let (disk, dir) = (&*self.disk, &*self.dir);
        self.outcome.txn_indexes.iter().try_for_each(|index| index.write(disk, dir))?;
        self.tails.iter().try_for_each(|(base, tails)| tails.write(disk, dir, *base))
    }

    /// Syncs the offset indexes of the segments that may have gaps. Any other index can be rebuilt,
    /// but only its index entry shows that the base offset of a batch beside a gap is intact.
    fn sync_gap_indexes(&self) -> Result<()> {
        for (base, _) in self.tails.iter().filter(|it| it.0 < self.outcome.state.gaps_below) {
            let path = segment::path(&self.dir, *base, segment::OFFSET_INDEX);
            self.disk.open(&path, Access::Write)?.sync().synced(&path)?;
        }
        Ok(())
    }
}
