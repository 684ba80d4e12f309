//! What a log knows of damage to its segments.
//!
//! A failed read makes its segment suspect. A [scrub](super::scrub) then finds the exact ranges,
//! and reads of those ranges fail until a [repair](super::repair) has rewritten them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_core::Offset;

use super::{Log, Segment};
use crate::disk::SharedDisk;
use crate::epochs::EpochBounds;
use crate::index::{IndexChecksums, Indexes, OffsetEntry};
use crate::verify::{Damage, Expected};
use crate::{StorageError, segment};

/// A log's damage and the work that it requires. Segments are identified by base offset.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Faults {
    /// The damaged ranges, in offset order.
    pub damage: Vec<Damage>,
    /// Segments to scrub at once.
    pub suspects: BTreeSet<Offset>,
    /// Segments whose indexes were built while they were damaged, and so lack entries.
    pub partly_indexed: BTreeSet<Offset>,
    /// Whether epochs, producers and transactions were rebuilt without some damaged batches.
    pub needs_replay: bool,
    /// See [`Log::undecided`].
    pub undecided: Vec<Range<Offset>>,
}

/// What a worker thread needs to verify a segment without opening it for the log.
#[derive(Clone, Debug)]
pub(super) struct SegmentView {
    pub disk: SharedDisk,
    pub dir: Arc<Path>,
    pub expected: Expected,
    stored: IndexChecksums,
    /// The offset index's entries, or `None` until they are read from the file.
    entries: Option<Vec<OffsetEntry>>,
}

impl SegmentView {
    pub fn path(&self) -> PathBuf {
        segment::path(&self.dir, self.expected.base, segment::LOG)
    }

    /// Reads the offset index if the log did not have it loaded. A corrupt index counts as empty.
    pub fn load_entries(&mut self) {
        self.entries.get_or_insert_with(|| {
            Indexes::read_offsets(&*self.disk, &self.dir, self.expected.base, self.stored)
        });
    }

    pub fn entries(&self) -> &[OffsetEntry] {
        self.entries.as_deref().unwrap_or_default()
    }
}

impl Segment {
    /// Requires `bytes` to be verified before they are next served.
    pub(super) fn mark_unverified(&mut self, bytes: Range<u32>) {
        let bytes = bytes.start..bytes.end.min(self.summary.size);
        self.unverified.extend((!bytes.is_empty()).then_some(bytes));
    }
}

impl Log {
    /// Whether there is damage, or work that follows from damage.
    #[inline]
    pub fn has_faults(&self) -> bool {
        self.faults.is_some()
    }

    pub(super) fn faults_mut(&mut self) -> &mut Faults {
        self.faults.get_or_insert_default()
    }

    /// The damaged ranges above the log start offset, in order.
    pub fn damage(&self) -> impl Iterator<Item = &Damage> {
        self.all_damage().iter().filter(|damage| damage.offsets.end > self.start)
    }

    pub(super) fn all_damage(&self) -> &[Damage] {
        self.faults.as_ref().map_or(&[], |faults| &faults.damage)
    }

    pub(super) fn damage_in(&self, base: Offset) -> &[Damage] {
        let all = self.all_damage();
        let from = all.partition_point(|damage| damage.segment < base);
        &all[from..all.partition_point(|damage| damage.segment <= base)]
    }

    /// The offsets that `read_committed` consumers may not read, in order. Each range ends with
    /// batches that were damaged when the log rebuilt its transaction state. The range starts with
    /// the first transaction that was open there, whose marker may be in the damaged batches.
    #[inline]
    pub fn undecided(&self) -> &[Range<Offset>] {
        self.faults.as_ref().map_or(&[], |faults| &faults.undecided)
    }

    /// Records that the log's state was built without the batches at `hidden`.
    pub(super) fn mark_undecided(&mut self, hidden: Range<Offset>) {
        let range = self.transactions.forget_open().unwrap_or(hidden.start)..hidden.end;
        let is_readable = range.end > self.start.max(range.start);
        let faults = self.faults_mut();
        faults.needs_replay = true;
        faults.undecided.extend(is_readable.then_some(range));
    }

    /// Records that a segment was indexed while it was damaged, and schedules a scrub of it.
    pub(super) fn mark_partly_indexed(&mut self, base: Offset) {
        self.faults_mut().partly_indexed.insert(base);
        self.faults_mut().suspects.insert(base);
    }

    pub fn has_suspects(&self) -> bool {
        self.faults.as_ref().is_some_and(|faults| !faults.suspects.is_empty())
    }

    /// Whether nothing is known or suspected to be damaged.
    pub fn is_intact(&self) -> bool {
        self.damage().next().is_none() && !self.has_suspects()
    }

    /// The segments that a restart must scrub first.
    pub(super) fn segments_to_scrub(&self) -> BTreeSet<Offset> {
        let suspects = self.faults.iter().flat_map(|faults| faults.suspects.iter().copied());
        suspects.chain(self.all_damage().iter().map(|damage| damage.segment)).collect()
    }

    /// Schedules an immediate scrub of the segment that `error` reports as unreadable, if any.
    pub fn suspect(&mut self, error: &StorageError) {
        let name = error.unreadable_file().and_then(|path| path.file_name()?.to_str());
        if let Some((base, segment::LOG)) = name.and_then(segment::parse_name)
            && let Some(at) = self.find_segment(base)
        {
            self.segments[at].mark_unverified(0..u32::MAX);
            self.faults_mut().suspects.insert(base);
        }
    }

    /// Requires the segment that holds `offset` to be verified on its next read, cached or not.
    pub fn mark_unverified(&mut self, offset: Offset) {
        let at = self.segment_holding(offset);
        self.segments.get_mut(at).into_iter().for_each(|it| it.mark_unverified(0..u32::MAX));
    }

    /// Forgets the faults of the segments for which `has_gone` holds.
    pub(super) fn forget_faults(&mut self, has_gone: impl Fn(Offset) -> bool) {
        let Some(faults) = &mut self.faults else { return };
        faults.damage.retain(|damage| !has_gone(damage.segment));
        faults.suspects.retain(|base| !has_gone(*base));
        faults.partly_indexed.retain(|base| !has_gone(*base));
        self.faults.take_if(|faults| **faults == Faults::default());
    }

    /// The lowest offset from which a follower can replicate. The offset is a batch boundary.
    pub fn first_replicable(&self) -> Offset {
        let deleted = self.all_damage().iter().take_while(|it| it.offsets.end <= self.start);
        deleted.last().map_or(self.first_offset(), |damage| damage.offsets.end)
    }

    /// Offset gaps may occur only before batches that start at or below this offset. The bound
    /// stays once compaction has run here or on a leader, even if the cleanup policy changes.
    pub fn gaps_below(&self) -> Offset {
        self.gaps_below
    }

    /// The value of [`gaps_below`](Self::gaps_below) in the last checkpoint.
    pub fn stored_gaps_below(&self) -> Offset {
        self.checkpointed.gaps_below
    }

    pub fn allow_gaps_below(&mut self, offset: Offset) {
        self.gaps_below = self.gaps_below.max(offset);
    }

    pub(super) fn expected(&self, at: usize) -> Expected {
        let summary = &self.segments[at].summary;
        // The epochs of batches that were damaged when the log rebuilt its epochs are guesses.
        let has_guesses =
            self.undecided().iter().any(|it| it.start < summary.end && summary.base < it.end);
        Expected {
            base: summary.base,
            size: summary.size,
            end: Some(summary.end),
            gaps_below: self.gaps_below,
            epochs: (!has_guesses).then(|| self.epochs.between(summary.base, summary.end)),
            bounds: EpochBounds {
                latest: self.epoch_bounds.latest.max(self.epochs.latest()),
                ..self.epoch_bounds.clone()
            },
        }
    }

    pub(super) fn view(&self, at: usize) -> SegmentView {
        let segment = &self.segments[at];
        SegmentView {
            disk: self.disk.clone(),
            dir: self.dir.clone(),
            expected: self.expected(at),
            stored: segment.stored,
            entries: segment.indexes.as_ref().map(|indexes| indexes.offsets().into()),
        }
    }
}
