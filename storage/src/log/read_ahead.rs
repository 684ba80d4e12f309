//! Read-ahead for lagging readers, whose data is no longer in the page cache. The pages loaded for
//! such a reader are evicted behind it, so that it takes no cache from readers at the tail.

use std::collections::VecDeque;
use std::ops::Range;

use penstock_core::Offset;
use rangemap::RangeSet;

use super::verified_read::RangeCheck;
use super::{Log, Segment, Slice};
use crate::disk::{File, Warmed};

/// Pages stay cached for another reader that is at most this far behind.
const NEAR_BYTES: u64 = 64 << 20;
/// The unit of eviction: the size of the largest folio, since the kernel evicts whole folios.
const EVICTION_STEP: u32 = 2 << 20;
/// A reader that has been idle for this long is forgotten.
const READER_EXPIRY_MS: u64 = 30_000;
/// How many loaded ranges are remembered: more than worker threads load into a segment at once.
const REMEMBERED_LOADS: usize = 64;
const MAX_READERS: usize = 64;
/// How many segments behind a reader are checked for pages that a slow job has loaded too late.
const PASSED_SEGMENTS: usize = 4;
/// The read-ahead is four times the reader's fetch size, between this and `MAX_AHEAD`.
const MIN_AHEAD: u32 = 512 << 10;
const MAX_AHEAD: u32 = 8 << 20;

/// What cold reads have found out about one segment's pages.
#[derive(Debug, Default)]
pub(super) struct PageState {
    /// Bytes that are not in the page cache, or are still being loaded.
    pub missing: RangeSet<u32>,
    /// Bytes that are cached only for a lagging reader.
    prefetched: RangeSet<u32>,
    /// Bytes that were loaded from the disk and have not been served yet.
    unread: RangeSet<u32>,
    /// How many ranges have been loaded. `latest` holds the most recent ones.
    loads: usize,
    latest: VecDeque<Range<u32>>,
}

/// The readers that a log serves from the disk. A log without such readers has no such value.
#[derive(Debug)]
pub(super) struct LaggingReaders {
    readers: Vec<Reader>,
    last_cold_ms: i64,
}

#[derive(Clone, Debug)]
struct Reader {
    id: u64,
    segment: Offset,
    /// The bytes that the reader was served last. `was_cold` is true if any came from the disk.
    last: Range<u32>,
    was_cold: bool,
    /// The bytes that the reader has passed in each of its latest segments, up to its last slice but
    /// one. The kernel cannot evict a page that a socket holds, as it may until the next send.
    passed: VecDeque<(Offset, Range<u32>)>,
    /// Read-ahead has been started up to this position.
    ahead: u32,
    seen_ms: i64,
}

/// A background job for a worker thread, which reads ahead of a reader and evicts behind it.
#[derive(Debug)]
pub struct ReadAhead {
    segment: Offset,
    loads: usize,
    /// The range to load, and the position of a batch at or before it, where verification starts.
    read_ahead: Option<(File, Range<u32>, u32, Box<RangeCheck>)>,
    drops: Vec<(File, Range<u32>)>,
}

/// What a worker thread loaded into the page cache, for [`Log::apply_cache_fill`].
#[derive(Debug)]
pub struct CacheFill {
    pub(super) segment: Offset,
    /// The segment's count of loaded ranges when the job began.
    pub(super) loads: usize,
    pub(super) warmed: Vec<Warmed>,
    /// A slice that waited for the device, and so counts as read from the disk in full.
    pub(super) awaited: Range<u32>,
    pub(super) verified: Range<u32>,
}

fn narrow(range: &Range<u64>) -> Range<u32> {
    range.start as u32..range.end as u32
}

fn within(set: &RangeSet<u32>, range: &Range<u32>) -> Vec<Range<u32>> {
    let overlapping = (!range.is_empty()).then(|| set.overlapping(range)).into_iter().flatten();
    overlapping.map(|run| run.start.max(range.start)..run.end.min(range.end)).collect()
}

/// Removes `range` from the set, and returns the parts that were in the set.
fn take(set: &mut RangeSet<u32>, range: &Range<u32>) -> Vec<Range<u32>> {
    let taken = within(set, range);
    taken.iter().for_each(|run| set.remove(run.clone()));
    taken
}

impl PageState {
    /// The ranges loaded since the count was `loads`. A range that two concurrent jobs report
    /// counts once. A range loaded before the job began has since been evicted, and counts again.
    fn loaded_since(&self, loads: usize) -> RangeSet<u32> {
        self.latest.iter().rev().take(self.loads.saturating_sub(loads)).cloned().collect()
    }

    fn add_prefetched(&mut self, run: Range<u32>, counted: &RangeSet<u32>) {
        self.prefetched.insert(run.clone());
        self.add_loaded(run, counted);
    }

    fn add_loaded(&mut self, run: Range<u32>, counted: &RangeSet<u32>) {
        self.unread.extend(counted.gaps(&run));
        self.latest.drain(..self.latest.len().saturating_sub(REMEMBERED_LOADS));
        self.latest.push_back(run);
        self.loads += 1;
    }
}

impl Reader {
    /// What the reader has passed once it asks for the slice after `last`.
    fn into_passed(mut self) -> VecDeque<(Offset, Range<u32>)> {
        let end = self.last.start / EVICTION_STEP * EVICTION_STEP;
        match self.passed.back_mut() {
            Some((segment, passed)) if *segment == self.segment => passed.end = end,
            earlier => {
                earlier.into_iter().for_each(|(_, passed)| passed.end = u32::MAX);
                self.passed.push_back((self.segment, end..end));
                self.passed.drain(..self.passed.len().saturating_sub(PASSED_SEGMENTS));
            }
        }
        self.passed
    }
}

impl Segment {
    pub(super) fn loads(&self) -> usize {
        self.pages.as_ref().map_or(0, |pages| pages.loads)
    }
}

impl ReadAhead {
    /// Runs the job. A failed read-ahead is ignored, since the read itself will report the error.
    pub fn run(self) -> CacheFill {
        for (file, range) in self.drops {
            file.evict(range.start.into()..range.end.into());
        }
        let (mut warmed, mut verified) = (Vec::new(), 0..0);
        if let Some((file, range, from, check)) = self.read_ahead
            && let Ok(loaded_ranges) = file.warm(range.start.into(), range.len())
        {
            warmed.push(loaded_ranges);
            verified = from..check.run(&*file, from, from, range.end).0;
        }
        CacheFill { segment: self.segment, loads: self.loads, warmed, awaited: 0..0, verified }
    }
}

impl Log {
    /// Records what a job loaded. The log's generation must not have changed since the job began.
    pub fn apply_cache_fill(&mut self, loaded: CacheFill, wall_ms: i64) {
        let at = self.segment_at(loaded.segment);
        let segment = &mut self.segments[at];
        let runs = loaded.warmed.iter().flat_map(|it| it.missing.iter().chain(&it.loaded_ranges));
        runs.for_each(|run| segment.mark_unverified(narrow(run)));
        take(&mut segment.unverified, &loaded.verified);
        let has_loaded = |warmed: &Warmed| !warmed.loaded_ranges.is_empty();
        if !loaded.awaited.is_empty() || loaded.warmed.iter().any(has_loaded) {
            self.segments[at].pages.get_or_insert_default();
            let fresh = || Box::new(LaggingReaders { readers: Vec::new(), last_cold_ms: wall_ms });
            self.lagging.get_or_insert_with(fresh).last_cold_ms = wall_ms;
        }
        let Some(pages) = &mut self.segments[at].pages else { return };
        for Warmed { checked, missing, loaded_ranges } in &loaded.warmed {
            let counted = pages.loaded_since(loaded.loads);
            let were_missing = take(&mut pages.missing, &narrow(checked));
            missing.iter().for_each(|run| pages.missing.extend(counted.gaps(&narrow(run))));
            loaded_ranges.iter().for_each(|run| pages.add_prefetched(narrow(run), &counted));
            // The kernel may have read ahead for a job that has not finished verifying yet.
            let mut came = RangeSet::from_iter(were_missing);
            missing.iter().for_each(|run| _ = take(&mut came, &narrow(run)));
            let came: Vec<_> = came.iter().flat_map(|run| pages.prefetched.gaps(run)).collect();
            came.into_iter().for_each(|run| pages.add_loaded(run, &counted));
        }
        pages.unread.extend(Some(loaded.awaited).filter(|awaited| !awaited.is_empty()));
    }

    /// Records that reader `id` was served `slice`, and sets how much of the slice came from the
    /// disk. Returns any read-ahead to start, which evicts what the reader has passed if it `drops_behind`.
    #[inline]
    pub fn record_read(
        &mut self,
        id: u64,
        slice: &mut Slice,
        drops_behind: bool,
        wall_ms: i64,
    ) -> Option<ReadAhead> {
        let lagging = self.lagging.as_ref().filter(|_| slice.records.size() > 0)?;
        if lagging.last_cold_ms.abs_diff(wall_ms) > READER_EXPIRY_MS {
            self.segments.iter_mut().for_each(|segment| segment.pages = None);
            self.lagging = None;
            return None;
        }
        self.follow_reader(id, slice, drops_behind, wall_ms)
    }

    fn follow_reader(
        &mut self,
        id: u64,
        slice: &mut Slice,
        drops_behind: bool,
        wall_ms: i64,
    ) -> Option<ReadAhead> {
        let mut lagging = self.lagging.take()?;
        let readers = &mut lagging.readers;
        readers.retain(|reader| reader.seen_ms.abs_diff(wall_ms) <= READER_EXPIRY_MS);
        let before = readers.iter().position(|reader| reader.id == id).map(|at| readers.remove(at));
        let (segment, position) = slice.place;
        let at = self.segment_at(segment);
        let last = position..position + slice.records.size() as u32;
        let passed = VecDeque::new();
        let mut reader =
            Reader { id, segment, last, was_cold: false, passed, ahead: 0, seen_ms: wall_ms };
        let previous = at.checked_sub(1).map(|at| self.segments[at].summary.base);
        match before {
            Some(before) if before.segment == segment && before.last.start <= position => {
                // The reader's last slice ended in a partial batch, which this slice repeats.
                if before.was_cold && before.last.start < position {
                    slice.disk_bytes =
                        before.last.end.min(reader.last.end).saturating_sub(position);
                }
                (reader.ahead, reader.passed) = (before.ahead, before.into_passed());
            }
            Some(before) if Some(before.segment) == previous => {
                reader.passed = before.into_passed()
            }
            _ => {}
        }
        if !drops_behind {
            reader.passed.clear();
        }
        let drops = self.take_passed(&reader, readers);
        let read_ahead = self.segments[at].serve(&mut reader, slice).map(|(file, range)| {
            let indexes = self.segments[at].indexes.as_ref();
            let indexed = indexes.map_or(0, |indexes| indexes.indexed_at_or_before(range.start));
            let from = indexed.max(position);
            (file, range.clone(), from, Box::new(self.check(at, from..range.end)))
        });
        if reader.was_cold {
            lagging.last_cold_ms = wall_ms;
        }
        readers.drain(..readers.len().saturating_sub(MAX_READERS - 1));
        readers.push(reader);
        self.lagging = Some(lagging);
        let loads = self.segments[at].loads();
        let has_work = read_ahead.is_some() || !drops.is_empty();
        has_work.then_some(ReadAhead { segment, loads, read_ahead, drops })
    }

    /// A job that evicts what another job has loaded only after its reader had passed.
    pub fn evict_passed(&mut self) -> Option<ReadAhead> {
        let (mut lagging, mut drops) = (self.lagging.take()?, Vec::new());
        for at in 0..lagging.readers.len() {
            let reader = lagging.readers.remove(at);
            drops.extend(self.take_passed(&reader, &lagging.readers));
            lagging.readers.insert(at, reader);
        }
        self.lagging = Some(lagging);
        let segment = self.segments.last().filter(|_| !drops.is_empty())?.summary.base;
        Some(ReadAhead { segment, loads: 0, read_ahead: None, drops })
    }

    fn take_passed(&mut self, reader: &Reader, others: &[Reader]) -> Vec<(File, Range<u32>)> {
        let take = |(segment, passed): &(Offset, Range<u32>)| {
            Some(self.take_evictable(self.find_segment(*segment)?, passed, others))
        };
        reader.passed.iter().filter(|it| !it.1.is_empty()).filter_map(take).flatten().collect()
    }

    /// Takes the prefetched pages that a reader has passed and no other reader is about to need.
    fn take_evictable(
        &mut self,
        at: usize,
        passed: &Range<u32>,
        others: &[Reader],
    ) -> Vec<(File, Range<u32>)> {
        // `distance` runs from the start of each earlier segment to the start of the one at `at`.
        let (mut kept, mut distance) = (RangeSet::new(), 0);
        for (steps, segment) in self.segments[..=at].iter().rev().enumerate() {
            distance += if steps > 0 { u64::from(segment.summary.size) } else { 0 };
            for other in others.iter().filter(|other| other.segment == segment.summary.base) {
                let from = other.last.start / EVICTION_STEP * EVICTION_STEP;
                let to = (u64::from(from) + NEAR_BYTES).saturating_sub(distance) as u32;
                let near = if steps > 0 { 0 } else { from }..to.next_multiple_of(EVICTION_STEP);
                kept.extend(Some(near).filter(|near| !near.is_empty()));
            }
            if distance > NEAR_BYTES {
                break;
            }
        }
        let Segment { file: Some(file), pages: Some(pages), cache_hints, unverified, .. } =
            &mut self.segments[at]
        else {
            return Vec::new();
        };
        let runs = kept.gaps(passed).flat_map(|range| take(&mut pages.prefetched, &range));
        let runs: Vec<_> = runs.collect();
        for run in &runs {
            pages.unread.remove(run.clone());
            pages.missing.insert(run.clone());
            cache_hints.forget(run);
        }
        unverified.extend(runs.iter().cloned());
        runs.into_iter().map(|run| (file.clone(), run)).collect()
    }
}

impl Segment {
    /// Counts the slice's bytes that came from the disk, and returns the range to read ahead.
    fn serve(&mut self, reader: &mut Reader, slice: &mut Slice) -> Option<(File, Range<u32>)> {
        let pages = self.pages.as_mut()?;
        let (end, size) = (reader.last.end, reader.last.len() as u32);
        let fresh: usize = take(&mut pages.unread, &reader.last).iter().map(Range::len).sum();
        slice.disk_bytes = size.min(slice.disk_bytes + fresh as u32);
        reader.was_cold = slice.disk_bytes > 0;
        let window = size.saturating_mul(4).clamp(MIN_AHEAD, MAX_AHEAD);
        if reader.ahead >= end + window / 2 {
            return None;
        }
        let wanted = reader.ahead.max(end)..(end + window).min(self.summary.size);
        let missing = within(&pages.missing, &wanted);
        let range = missing.first()?.start..missing.last()?.end;
        missing.into_iter().for_each(|run| pages.add_prefetched(run, &RangeSet::new()));
        reader.ahead = wanted.end;
        Some((self.file.clone()?, range))
    }
}
