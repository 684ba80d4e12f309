//! One partition's log.
//!
//! A shard calls only methods that never wait for the device. Work that might block is returned as
//! a job with a `run` method, for a worker thread or the ring, and the job's result is passed back
//! to the log. One write is in flight at a time. Readers see only completed writes, and a failed
//! write is rolled back.

mod append;
mod cache_hints;
mod checkpoint;
mod checkpoint_format;
mod compaction;
mod copy;
#[cfg(test)]
mod copy_tests;
mod damage;
#[cfg(test)]
mod damage_rig;
#[cfg(test)]
mod damage_tests;
mod epoch_file;
mod excerpt;
mod export;
mod history;
mod kept_files;
mod lost;
mod prepare;
mod read;
mod read_ahead;
mod recovery;
#[cfg(test)]
mod recovery_tests;
mod repair;
mod replay;
mod retention;
mod scrub;
mod stats;
mod tail;
#[cfg(test)]
mod tests;
mod time_lookup;
#[cfg(test)]
mod transaction_tests;
mod truncate;
mod txn_index;
mod unreplicated;
mod verified_read;
mod whole_batches;
mod writeback;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_core::Offset;
use penstock_core::metadata::FeatureLevel;
use rangemap::RangeSet;

use crate::disk::{Access, File, SharedDisk};
use crate::epochs::{EpochBounds, Epochs};
use crate::index::{IndexChecksums, Indexes};
use crate::producers::Producers;
use crate::segment::{self, Summary};
use crate::transactions::Transactions;
pub use crate::verify::Damage;
use crate::verify::{Expected, build_indexes};
use crate::{AtPath, Result};
pub use append::{Write, WriteError};
use cache_hints::CacheHints;
pub use checkpoint::{Checkpoint, Checkpointed};
pub(crate) use checkpoint_format::{FILE_NAME as CHECKPOINT_FILE, StoredCheckpoint};
pub use compaction::{Compacted, Compaction, CompactionLimits, Expiry};
pub use copy::{CopyStep, LogCopy, Switched};
pub use excerpt::{Excerpt, ExcerptRead};
pub use export::SegmentExport;
pub use history::History;
pub use lost::LostRange;
pub use prepare::{Prepare, Prepared};
pub use read::{Read, ReadRequest, Records, Slice};
pub use read_ahead::{CacheFill, ReadAhead};
pub use recovery::OpenContext;
pub use repair::{Mismatch, Patch, Recheck, Repair};
pub use scrub::{Scrub, Scrubbed};
pub use stats::{Sample, SegmentStats};
pub use time_lookup::{LookupResult, TimeLookup, TimestampAndOffset};
pub(crate) use txn_index::txn_entry;
pub use verified_read::VerifiedRead;
pub use whole_batches::{BatchLimits, WholeBatches};
use writeback::Writeback;

/// How many closed segments of one log stay open for their readers.
const OPEN_CLOSED_SEGMENTS: usize = 4;

#[derive(Debug)]
pub struct Log {
    disk: SharedDisk,
    dir: Arc<Path>,
    /// The log start offset, below which no record is served. It may lie inside the first segment.
    start: Offset,
    /// The segments, never empty, each starting where the previous one ends. The last is active.
    segments: Vec<Segment>,
    /// The base offsets of the segments that have an open file or loaded indexes, oldest first.
    held: Vec<Offset>,
    epochs: Epochs,
    epoch_file: epoch_file::EpochFile,
    producers: Producers,
    transactions: Transactions,
    /// The previous log end and the position of each of the active segment's last batches, so that
    /// readers at the tail need no index lookup.
    recent: VecDeque<(Offset, u32)>,
    unreplicated: unreplicated::Unreplicated,
    in_flight: Option<append::InFlight>,
    /// Whether a failed write may have left bytes past the active segment's end.
    needs_trim: bool,
    writeback: Writeback,
    synced_end: Offset,
    /// The base offset of the newest segment whose directory entry is durable.
    dir_synced_to: Option<Offset>,
    checkpointed: checkpoint::CheckpointState,
    /// Whether the active segment should be rolled, so that retention or compaction can process it.
    wants_roll: bool,
    epoch_bounds: EpochBounds,
    compaction: compaction::Progress,
    /// A cleaned segment that still has its temporary file name, and so must stay open.
    swapping: Option<Offset>,
    /// Segments whose files the next checkpoint removes.
    obsolete: Vec<Offset>,
    lagging: Option<Box<read_ahead::LaggingReaders>>,
    generation: u64,
    /// The cluster's feature level, which decides the checkpoint's format.
    level: FeatureLevel,
    gaps_below: Offset,
    faults: Option<Box<damage::Faults>>,
    /// The number of finished scrubs. A change makes a checkpoint due.
    scrubs: u64,
    /// The log's [`kept_files`], each with its offset.
    kept: Vec<(Offset, PathBuf)>,
}

#[derive(Debug, Default)]
struct Segment {
    summary: Summary,
    /// The sizes and checksums of the index files on disk.
    stored: IndexChecksums,
    file: Option<File>,
    /// The indexes, loaded on first use and kept at least until the files have every entry.
    indexes: Option<Box<Indexes>>,
    used: bool,
    cache_hints: CacheHints,
    pages: Option<Box<read_ahead::PageState>>,
    samples: stats::Samples,
    /// How many entries the segment's `.txnindex` has, if known.
    txn_indexed: Option<usize>,
    /// Bytes that this process has neither written nor verified since they last left the page
    /// cache. A worker thread must verify these bytes before they are served.
    unverified: RangeSet<u32>,
    /// When the segment was last scrubbed, or else created.
    scrubbed_ms: i64,
}

impl Segment {
    fn new(summary: Summary, stored: IndexChecksums) -> Self {
        let scrubbed_ms = summary.created_ms;
        Self { summary, stored, txn_indexed: Some(0), scrubbed_ms, ..Self::default() }
    }

    fn has_unstored_entries(&self) -> bool {
        self.indexes.as_ref().is_some_and(|indexes| indexes.has_grown_since(self.stored))
    }

    /// Closes the file and drops indexes that can be reloaded. Returns whether the indexes remain.
    fn release(&mut self) -> bool {
        (self.file, self.cache_hints, self.pages) = Default::default();
        if !self.has_unstored_entries() {
            self.indexes = None;
        }
        self.indexes.is_some()
    }
}

/// A job for a worker thread, which opens a segment and loads its indexes.
#[derive(Debug)]
pub struct Opener {
    disk: SharedDisk,
    dir: Arc<Path>,
    summary: Summary,
    expected: Expected,
    stored: IndexChecksums,
    is_closed: bool,
    interval_bytes: u32,
    file: Option<File>,
    needs_indexes: bool,
}

/// A segment's file, and its indexes if they had to be loaded, for [`Log::adopt`].
#[derive(Debug)]
pub struct Opened {
    summary: Summary,
    file: File,
    indexes: Option<Box<Indexes>>,
    /// Whether the indexes were built while the segment was damaged.
    is_partly_indexed: bool,
    /// Bytes that the job may have loaded into the page cache without verifying them.
    touched: Range<u32>,
}

impl Opened {
    fn new(summary: Summary, file: File, indexes: Option<Box<Indexes>>) -> Self {
        Self { summary, file, indexes, is_partly_indexed: false, touched: 0..0 }
    }
}

impl Opener {
    fn path(&self) -> PathBuf {
        segment::path(&self.dir, self.summary.base, segment::LOG)
    }

    /// Opens the segment, and rebuilds its indexes if they are missing or corrupt. Blocks.
    pub fn run(&self) -> Result<Opened> {
        let (disk, path, base) = (&*self.disk, self.path(), self.summary.base);
        let access = if self.is_closed { Access::Read } else { Access::Write };
        let file = self.file.clone().map_or_else(|| disk.open(&path, access), Ok)?;
        if !self.needs_indexes {
            return Ok(Opened::new(self.summary, file, None));
        }
        if let Some(indexes) = Indexes::read(disk, &self.dir, base, self.stored)? {
            return Ok(Opened::new(self.summary, file, Some(Box::new(indexes))));
        }
        let built = build_indexes(&*file, &self.expected, self.is_closed, self.interval_bytes);
        let (indexes, _, is_partly_indexed) = built.at("read", &path)?;
        tracing::info!("rebuilt the missing or corrupt indexes of {}", path.display());
        indexes.store(disk, &self.dir, base);
        let opened = Opened::new(self.summary, file, Some(Box::new(indexes)));
        let touched = if is_partly_indexed { 0..u32::MAX } else { 0..0 };
        Ok(Opened { is_partly_indexed, touched, ..opened })
    }
}

impl Log {
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn set_level(&mut self, level: FeatureLevel) {
        self.level = level;
    }

    pub fn start(&self) -> Offset {
        self.start
    }

    /// A counter that changes when segments are dropped or replaced. The result of a job from an
    /// earlier generation must be discarded, even if it is an error.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The offset after the last batch whose write has completed.
    pub fn end(&self) -> Offset {
        self.active().summary.end
    }

    /// Every record below this offset survives a power loss.
    pub fn synced_end(&self) -> Offset {
        self.synced_end
    }

    /// The high watermark at the last checkpoint.
    pub fn stored_high_watermark(&self) -> Offset {
        self.checkpointed.high_watermark
    }

    pub fn epochs(&self) -> &Epochs {
        &self.epochs
    }

    /// The state of idempotent producers, including the batches of a write in flight.
    pub fn producers(&self) -> &Producers {
        &self.producers
    }

    /// How many entries the log has for producers: their sequences, and their last markers.
    pub fn producer_entries(&self) -> usize {
        self.producers.count() + self.transactions.last_marker_count()
    }

    /// Forgets the quarter of the producers that has been idle longest, however briefly.
    pub fn expire_longest_idle_producers(&mut self) {
        self.producers.expire_longest_idle();
    }

    pub fn expire_producers(&mut self, idle_since_ms: i64) {
        self.producers.expire(idle_since_ms);
        self.transactions.expire(idle_since_ms);
    }

    /// The state of transactions, including the batches of a write in flight.
    pub fn transactions(&self) -> &Transactions {
        &self.transactions
    }

    /// The last stable offset, where `read_committed` consumers stop. An open transaction whose
    /// first record has been deleted holds this offset at the log start.
    pub fn last_stable(&self, high_watermark: Offset) -> Offset {
        self.transactions.last_stable(high_watermark).max(self.start.min(high_watermark))
    }

    /// Drops the transaction state that only a truncation below the high watermark would need.
    pub fn on_high_watermark(&mut self, high_watermark: Offset) {
        self.transactions.on_high_watermark(high_watermark);
    }

    /// Keeps the batches from this offset on in memory too, for followers. `None` keeps none.
    pub fn keep_in_memory_from(&mut self, offset: Option<Offset>) {
        self.unreplicated.keep_from(offset);
    }

    fn active(&self) -> &Segment {
        self.segments.last().expect("a log has a segment")
    }

    fn active_mut(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("a log has a segment")
    }

    fn find_segment(&self, base: Offset) -> Option<usize> {
        self.segments.binary_search_by_key(&base, |segment| segment.summary.base).ok()
    }

    /// The index of the first segment that ends above `offset`.
    fn segment_holding(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.summary.end <= offset)
    }

    fn segment_at(&self, base: Offset) -> usize {
        self.find_segment(base).expect("work done under an earlier generation is discarded")
    }

    fn opener(&self, at: usize, interval_bytes: u32) -> Opener {
        let segment = &self.segments[at];
        Opener {
            disk: self.disk.clone(),
            dir: self.dir.clone(),
            summary: segment.summary,
            expected: self.expected(at),
            stored: segment.stored,
            is_closed: at + 1 < self.segments.len(),
            interval_bytes,
            file: segment.file.clone(),
            needs_indexes: segment.indexes.is_none(),
        }
    }

    /// Keeps the file and indexes that a job opened, for the next reader or writer.
    pub fn adopt(&mut self, opened: Opened) {
        let base = opened.summary.base;
        let at = self.segment_at(base);
        let segment = &mut self.segments[at];
        segment.used = true;
        segment.file.get_or_insert(opened.file);
        let is_current = segment.indexes.is_none() && segment.summary == opened.summary;
        if let Some(indexes) = opened.indexes.filter(|_| is_current) {
            segment.stored = indexes.checksums();
            segment.indexes = Some(indexes);
        }
        segment.mark_unverified(opened.touched);
        if opened.is_partly_indexed {
            self.mark_partly_indexed(base);
        }
        self.held.retain(|held| *held != base);
        self.held.push(base);
        let active = self.active().summary.base;
        let mut excess = self.held.len().saturating_sub(OPEN_CLOSED_SEGMENTS + 1);
        self.release_where(|segment| {
            let goes = excess > 0 && segment.summary.base != active;
            excess -= usize::from(goes);
            goes
        });
    }

    fn release_where(&mut self, mut goes: impl FnMut(&mut Segment) -> bool) {
        let mut held = std::mem::take(&mut self.held);
        held.retain(|base| {
            let at = self.segment_at(*base);
            self.swapping == Some(*base)
                || !goes(&mut self.segments[at])
                || self.segments[at].release()
        });
        self.held = held;
        if self.active().file.is_none() {
            self.recent = VecDeque::new();
            self.unreplicated.clear();
        }
    }

    /// How many segments hold a descriptor or indexes.
    pub fn held_segments(&self) -> usize {
        self.held.len()
    }

    pub fn open_files(&self) -> usize {
        let is_open = |base: &&Offset| self.segments[self.segment_at(**base)].file.is_some();
        self.held.iter().filter(is_open).count()
    }

    /// Closes the segments that have been unused since the last call, or every segment if `all` is
    /// true. No write or [`Prepare`] may be in flight.
    pub fn release(&mut self, all: bool) {
        assert!(self.in_flight.is_none(), "a write needs its segment's indexes");
        self.release_where(|segment| !std::mem::take(&mut segment.used) || all);
    }
}
