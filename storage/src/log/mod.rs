//! One partition's log.
//!
//! A shard calls only methods that never wait for the device. Whatever might comes back as a plain
//! value with a `run` method, for a helper or the ring, and its outcome is handed back to the log.
//! Readers see only the written end: one write is in flight at a time, and a failed one is undone.

mod append;
mod backfill;
mod checkpoint;
mod compaction;
mod damage;
#[cfg(test)]
mod damage_tests;
mod excerpt;
mod kept;
mod lost;
mod outline;
mod pace;
mod prepare;
mod read;
mod recovery;
mod repair;
mod replay;
mod retention;
mod scrub;
mod stored;
mod tail;
#[cfg(test)]
mod tests;
mod time_lookup;
#[cfg(test)]
mod transaction_tests;
mod truncate;
mod txn_index;
mod verified_read;
mod warmth;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_core::Offset;
use penstock_core::metadata::FeatureLevel;
use rangemap::RangeSet;

pub use append::{Write, WriteError};
pub use backfill::{CacheFill, ReadAhead};
pub use checkpoint::{Checkpoint, Checkpointed};
pub use compaction::{Compacted, Compaction, CompactionLimits};
pub use excerpt::{Excerpt, ExcerptRead};
pub use lost::Lost;
pub use outline::{Sample, SegmentOutline};
pub use prepare::{Prepare, Prepared};
pub use read::{Read, ReadRequest, Records, Slice};
pub use recovery::OpenContext;
pub use repair::{Mismatch, Patch, Recheck, Repair};
pub use scrub::{Scrub, Scrubbed};
pub(crate) use stored::{FILE_NAME as CHECKPOINT_FILE, Stored};
pub use time_lookup::{LookupResult, TimeLookup, TimestampAndOffset};
pub(crate) use txn_index::txn_entry;
pub use verified_read::VerifiedRead;

use crate::disk::{Access, File, SharedDisk};
use crate::epochs::{EpochBounds, Epochs};
use crate::index::{Fingerprint, Indexes};
use crate::producers::Producers;
use crate::segment::{self, Summary};
use crate::transactions::Transactions;
pub use crate::verify::Damage;
use crate::verify::Expected;
use crate::{AtPath, Result};
use pace::Pace;
use warmth::Warmth;

/// How many closed segments of one log stay open for their readers.
const OPEN_CLOSED_SEGMENTS: usize = 4;

#[derive(Debug)]
pub struct Log {
    disk: SharedDisk,
    dir: Arc<Path>,
    /// No record below it is served. It may lie inside the first segment.
    start: Offset,
    /// Never empty. Each starts where the one before ends. The last is the active one.
    segments: Vec<Segment>,
    /// The bases of those that hold a file or indexes, the longest held first.
    held: Vec<Offset>,
    epochs: Epochs,
    epoch_file_is_stale: bool,
    producers: Producers,
    transactions: Transactions,
    /// For the active segment's last batches, the log's end before each and its position, so that
    /// tail readers need no look-up.
    recent: VecDeque<(Offset, u32)>,
    in_flight: Option<append::InFlight>,
    /// A failed write may have left bytes past the active segment's end.
    needs_trim: bool,
    pace: Pace,
    synced_end: Offset,
    /// The newest segment whose name is durable.
    named: Option<Offset>,
    checkpointed: checkpoint::Marks,
    /// The active segment is to be closed, so that retention or compaction can get at it.
    wants_roll: bool,
    epoch_bounds: EpochBounds,
    compaction: compaction::Progress,
    /// A rewritten segment that is still under its draft name, and so must stay open.
    swapping: Option<Offset>,
    /// Segments whose files the next checkpoint removes.
    obsolete: Vec<Offset>,
    backfill: Option<Box<backfill::Backfill>>,
    layout: u64,
    /// The cluster's, which decides the checkpoint's format.
    level: FeatureLevel,
    gaps_below: Offset,
    faults: Option<Box<damage::Faults>>,
    /// Counts finished scrubs, so that a checkpoint follows them.
    scrubs: u64,
    /// The files of [`kept`] bytes, each with its offset.
    kept: Vec<(Offset, PathBuf)>,
}

#[derive(Debug)]
struct Segment {
    summary: Summary,
    /// What the index files hold.
    stored: Fingerprint,
    file: Option<File>,
    /// Loaded on first use, and kept at least until the files have every entry.
    indexes: Option<Box<Indexes>>,
    used: bool,
    warmth: Warmth,
    pages: Option<Box<backfill::Pages>>,
    milestones: outline::Milestones,
    /// How many entries its `.txnindex` has, if that is known.
    txn_indexed: Option<usize>,
    /// Bytes that this process has neither written nor verified since they were last on the device
    /// alone. They are not served before a helper has verified them.
    unverified: RangeSet<u32>,
    /// When it was last scrubbed, or else written.
    scrubbed_ms: i64,
}

impl Segment {
    fn new(summary: Summary, stored: Fingerprint) -> Self {
        let (file, indexes, used, warmth, pages, milestones) = Default::default();
        Self {
            summary,
            stored,
            file,
            indexes,
            used,
            warmth,
            pages,
            milestones,
            txn_indexed: Some(0),
            unverified: RangeSet::new(),
            scrubbed_ms: summary.created_ms,
        }
    }

    fn has_unstored_entries(&self) -> bool {
        self.indexes.as_ref().is_some_and(|indexes| indexes.has_grown_since(self.stored))
    }

    /// Lets go of what can be had again, and tells whether anything is still held.
    fn release(&mut self) -> bool {
        (self.file, self.warmth, self.pages) = Default::default();
        if !self.has_unstored_entries() {
            self.indexes = None;
        }
        self.indexes.is_some()
    }
}

/// What a helper needs to open a segment and load its indexes.
#[derive(Debug)]
pub struct Opener {
    disk: SharedDisk,
    dir: Arc<Path>,
    summary: Summary,
    expected: Expected,
    stored: Fingerprint,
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
    /// The indexes were built over damage.
    is_partly_indexed: bool,
    /// Bytes that the helper may have brought into the page cache without verifying them.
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

    /// This blocks.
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
        let built = Indexes::build(&*file, &self.expected, self.is_closed, self.interval_bytes);
        let (indexes, _, is_partly_indexed) = built.at("read", &path)?;
        tracing::info!("rebuilt the missing or wrong indexes of {}", path.display());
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

    /// Changes when segments are dropped or replaced. What a helper read under an earlier layout,
    /// an error included, means nothing.
    pub fn layout(&self) -> u64 {
        self.layout
    }

    /// The offset after the last batch whose write has completed.
    pub fn end(&self) -> Offset {
        self.active().summary.end
    }

    /// Everything below this survives a power cut.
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

    /// This includes the batches of a write in flight.
    pub fn producers(&self) -> &Producers {
        &self.producers
    }

    pub fn expire_producers(&mut self, idle_since_ms: i64) {
        self.producers.expire(idle_since_ms);
        self.transactions.expire(idle_since_ms);
    }

    /// This includes the batches of a write in flight.
    pub fn transactions(&self) -> &Transactions {
        &self.transactions
    }

    /// Readers of committed records stop here. A transaction whose start has been deleted holds
    /// them at the log's.
    pub fn last_stable(&self, high_watermark: Offset) -> Offset {
        self.transactions.last_stable(high_watermark).max(self.start.min(high_watermark))
    }

    /// Lets go of what only a truncation below the high watermark would need.
    pub fn settle(&mut self, high_watermark: Offset) {
        self.transactions.settle(high_watermark);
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

    fn segment_at(&self, base: Offset) -> usize {
        self.find_segment(base).expect("work done under an earlier layout is discarded")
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

    /// Keeps what a helper opened, for the next reader or writer.
    pub fn adopt(&mut self, opened: Opened) {
        let base = opened.summary.base;
        let at = self.segment_at(base);
        let segment = &mut self.segments[at];
        segment.used = true;
        segment.file.get_or_insert(opened.file);
        let is_current = segment.indexes.is_none() && segment.summary == opened.summary;
        if let Some(indexes) = opened.indexes.filter(|_| is_current) {
            segment.stored = indexes.fingerprint();
            segment.indexes = Some(indexes);
        }
        segment.distrust(opened.touched);
        if opened.is_partly_indexed {
            self.faults_mut().partly_indexed.insert(base);
            self.faults_mut().suspects.insert(base);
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

    /// Closes the segments that nobody has used since the last call, or with `all`, every one.
    /// No write or [`Prepare`] may be out.
    pub fn release(&mut self, all: bool) {
        assert!(self.in_flight.is_none(), "a write needs its segment's indexes");
        self.release_where(|segment| !std::mem::take(&mut segment.used) || all);
    }
}
