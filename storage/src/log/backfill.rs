//! Readers that have fallen out of the page cache. Each is read ahead of, and the pages that were
//! brought in for it are dropped behind it, so that it takes no memory from those at the tail.

use std::collections::VecDeque;
use std::ops::Range;

use penstock_core::Offset;
use rangemap::RangeSet;

use super::verified_read::Check;
use super::{Log, Segment, Slice};
use crate::disk::{File, Warmed};

/// Pages stay for another reader that is at most this far behind.
const NEAR_BYTES: u64 = 64 << 20;
/// The kernel drops no part of a folio, and this is the size of the largest.
const DROP_STEP: u32 = 2 << 20;
/// A reader that has been away for this long is forgotten.
const MEMORY_MS: u64 = 30_000;
/// More than the runs that the helpers can bring into one segment at once.
const REMEMBERED_ARRIVALS: usize = 64;
const MAX_READERS: usize = 64;
/// The read-ahead is four of the reader's fetches, within these bounds.
const LEAST_AHEAD: u32 = 512 << 10;
const MOST_AHEAD: u32 = 8 << 20;

/// What cold reads have learnt of one segment's bytes.
#[derive(Debug, Default)]
pub(super) struct Pages {
    /// Not in the cache, or still on their way.
    pub missing: RangeSet<u32>,
    /// In the cache only because a lagging reader wanted them.
    borrowed: RangeSet<u32>,
    /// From the disk, and not yet given to anyone.
    unread: RangeSet<u32>,
    /// How many runs have been brought in, and the latest of them.
    arrivals: usize,
    latest: VecDeque<Range<u32>>,
}

/// A log has this only while somebody reads it from the disk.
#[derive(Debug)]
pub(super) struct Backfill {
    readers: Vec<Reader>,
    last_cold_ms: i64,
}

#[derive(Clone, Debug)]
struct Reader {
    id: u64,
    segment: Offset,
    /// What it was given last, and whether any of that came from the disk.
    last: Range<u32>,
    was_cold: bool,
    /// It has dealt with the pages before here.
    trail: u32,
    /// Read-ahead has been started up to here.
    ahead: u32,
    seen_ms: i64,
}

/// Work for a helper, which nobody waits for.
#[derive(Debug)]
pub struct ReadAhead {
    segment: Offset,
    arrivals: usize,
    /// With the position of a batch at or before the range, from which to verify it.
    read_ahead: Option<(File, Range<u32>, u32, Box<Check>)>,
    drops: Vec<(File, Range<u32>)>,
}

/// What a helper brought into the cache, for [`Log::loaded`].
#[derive(Debug)]
pub struct CacheFill {
    pub(super) segment: Offset,
    /// The segment's, when the work began.
    pub(super) arrivals: usize,
    pub(super) warmed: Vec<Warmed>,
    /// A slice that had to wait for the device, whichever of its pages it was for.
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

/// Gives the parts of `range` that were in the set.
fn take(set: &mut RangeSet<u32>, range: &Range<u32>) -> Vec<Range<u32>> {
    let taken = within(set, range);
    taken.iter().for_each(|run| set.remove(run.clone()));
    taken
}

impl Pages {
    /// Two helpers at work together may both report a run, which counts once. One that came before the
    /// work began has been evicted since, and counts again.
    fn arrived_since(&self, arrivals: usize) -> RangeSet<u32> {
        self.latest.iter().rev().take(self.arrivals.saturating_sub(arrivals)).cloned().collect()
    }

    fn borrow(&mut self, run: Range<u32>, counted: &RangeSet<u32>) {
        self.borrowed.insert(run.clone());
        self.arrive(run, counted);
    }

    fn arrive(&mut self, run: Range<u32>, counted: &RangeSet<u32>) {
        self.unread.extend(counted.gaps(&run));
        self.latest.drain(..self.latest.len().saturating_sub(REMEMBERED_ARRIVALS));
        self.latest.push_back(run);
        self.arrivals += 1;
    }
}

impl Segment {
    pub(super) fn arrivals(&self) -> usize {
        self.pages.as_ref().map_or(0, |pages| pages.arrivals)
    }
}

impl ReadAhead {
    /// A read-ahead that fails is left for the read itself to report.
    pub fn run(self) -> CacheFill {
        for (file, range) in self.drops {
            file.evict(range.start.into()..range.end.into());
        }
        let (mut warmed, mut verified) = (Vec::new(), 0..0);
        if let Some((file, range, from, check)) = self.read_ahead
            && let Ok(brought) = file.warm(range.start.into(), range.len())
        {
            warmed.push(brought);
            verified = from..check.run(&*file, from, from, range.end).0;
        }
        CacheFill {
            segment: self.segment,
            arrivals: self.arrivals,
            warmed,
            awaited: 0..0,
            verified,
        }
    }
}

impl Log {
    /// The layout must be the one that the work started under.
    pub fn loaded(&mut self, loaded: CacheFill, wall_ms: i64) {
        let at = self.segment_at(loaded.segment);
        let segment = &mut self.segments[at];
        let runs = loaded.warmed.iter().flat_map(|it| it.missing.iter().chain(&it.brought));
        runs.for_each(|run| segment.distrust(narrow(run)));
        take(&mut segment.unverified, &loaded.verified);
        let is_news = |warmed: &Warmed| !warmed.brought.is_empty();
        if !loaded.awaited.is_empty() || loaded.warmed.iter().any(is_news) {
            self.segments[at].pages.get_or_insert_default();
            let fresh = || Box::new(Backfill { readers: Vec::new(), last_cold_ms: wall_ms });
            self.backfill.get_or_insert_with(fresh).last_cold_ms = wall_ms;
        }
        let Some(pages) = &mut self.segments[at].pages else { return };
        for Warmed { surveyed, missing, brought } in &loaded.warmed {
            let counted = pages.arrived_since(loaded.arrivals);
            let were_missing = take(&mut pages.missing, &narrow(surveyed));
            missing.iter().for_each(|run| pages.missing.extend(counted.gaps(&narrow(run))));
            brought.iter().for_each(|run| pages.borrow(narrow(run), &counted));
            // The kernel may have read ahead for a helper that is still verifying, and yet to report.
            let mut came = RangeSet::from_iter(were_missing);
            missing.iter().for_each(|run| _ = take(&mut came, &narrow(run)));
            let came: Vec<_> = came.iter().flat_map(|run| pages.borrowed.gaps(run)).collect();
            came.into_iter().for_each(|run| pages.arrive(run, &counted));
        }
        pages.unread.extend(Some(loaded.awaited).filter(|awaited| !awaited.is_empty()));
    }

    /// Notes that the reader `id` is given a slice just read, and sets how much of that came from
    /// the disk.
    #[inline]
    pub fn served(&mut self, id: u64, slice: &mut Slice, wall_ms: i64) -> Option<ReadAhead> {
        let backfill = self.backfill.as_ref().filter(|_| slice.records.size() > 0)?;
        if backfill.last_cold_ms.abs_diff(wall_ms) > MEMORY_MS {
            self.segments.iter_mut().for_each(|segment| segment.pages = None);
            self.backfill = None;
            return None;
        }
        self.follow_reader(id, slice, wall_ms)
    }

    fn follow_reader(&mut self, id: u64, slice: &mut Slice, wall_ms: i64) -> Option<ReadAhead> {
        let mut backfill = self.backfill.take()?;
        let readers = &mut backfill.readers;
        readers.retain(|reader| reader.seen_ms.abs_diff(wall_ms) <= MEMORY_MS);
        let before = readers.iter().position(|reader| reader.id == id).map(|at| readers.remove(at));
        let (segment, position) = slice.place;
        let (at, last) =
            (self.segment_at(segment), position..position + slice.records.size() as u32);
        let trail = position / DROP_STEP * DROP_STEP;
        let mut reader =
            Reader { id, segment, last, was_cold: false, trail, ahead: 0, seen_ms: wall_ms };
        let mut drops = Vec::new();
        match before {
            Some(before) if before.segment == segment && before.last.start <= position => {
                // The end of its last slice was cut off, and comes again.
                if before.was_cold && before.last.start < position {
                    slice.disk_bytes =
                        before.last.end.min(reader.last.end).saturating_sub(position);
                }
                reader.ahead = before.ahead;
                drops = self.give_back(at, before.trail..trail, readers);
            }
            Some(before) if at > 0 && before.segment == self.segments[at - 1].summary.base => {
                let rest = before.trail..self.segments[at - 1].summary.size;
                drops = self.give_back(at - 1, rest, readers);
            }
            _ => {}
        }
        let read_ahead = self.segments[at].serve(&mut reader, slice).map(|(file, range)| {
            let indexes = self.segments[at].indexes.as_ref();
            let indexed = indexes.map_or(0, |indexes| indexes.indexed_at_or_before(range.start));
            let from = indexed.max(position);
            (file, range.clone(), from, Box::new(self.check(at, from..range.end)))
        });
        if reader.was_cold {
            backfill.last_cold_ms = wall_ms;
        }
        readers.drain(..readers.len().saturating_sub(MAX_READERS - 1));
        readers.push(reader);
        self.backfill = Some(backfill);
        (read_ahead.is_some() || !drops.is_empty()).then_some(ReadAhead {
            segment,
            arrivals: self.segments[at].arrivals(),
            read_ahead,
            drops,
        })
    }

    /// The borrowed pages that a reader has passed, and that no other is about to need.
    fn give_back(
        &mut self,
        at: usize,
        mut passed: Range<u32>,
        others: &[Reader],
    ) -> Vec<(File, Range<u32>)> {
        if passed.is_empty() {
            return Vec::new();
        }
        let (mut distance, start) = (u64::from(passed.start), passed.start);
        for (steps, segment) in self.segments[..=at].iter().rev().enumerate() {
            distance += if steps > 0 { segment.summary.size.into() } else { 0 };
            for other in others.iter().filter(|other| other.segment == segment.summary.base) {
                let position = other.last.start;
                if distance.saturating_sub(position.into()) <= NEAR_BYTES {
                    let kept_from =
                        if steps > 0 { start } else { position / DROP_STEP * DROP_STEP };
                    passed.end = passed.end.min(kept_from);
                }
            }
            if distance > NEAR_BYTES {
                break;
            }
        }
        let Segment { file: Some(file), pages: Some(pages), warmth, unverified, .. } =
            &mut self.segments[at]
        else {
            return Vec::new();
        };
        let runs = take(&mut pages.borrowed, &passed);
        for run in &runs {
            pages.unread.remove(run.clone());
            pages.missing.insert(run.clone());
            warmth.forget(run);
        }
        unverified.extend(runs.iter().cloned());
        runs.into_iter().map(|run| (file.clone(), run)).collect()
    }
}

impl Segment {
    /// Counts what is from the disk, and says what to read ahead.
    fn serve(&mut self, reader: &mut Reader, slice: &mut Slice) -> Option<(File, Range<u32>)> {
        let pages = self.pages.as_mut()?;
        let (end, size) = (reader.last.end, reader.last.len() as u32);
        let fresh: usize = take(&mut pages.unread, &reader.last).iter().map(Range::len).sum();
        slice.disk_bytes = size.min(slice.disk_bytes + fresh as u32);
        reader.was_cold = slice.disk_bytes > 0;
        let window = size.saturating_mul(4).clamp(LEAST_AHEAD, MOST_AHEAD);
        if reader.ahead >= end + window / 2 {
            return None;
        }
        let wanted = reader.ahead.max(end)..(end + window).min(self.summary.size);
        let missing = within(&pages.missing, &wanted);
        let range = missing.first()?.start..missing.last()?.end;
        missing.into_iter().for_each(|run| pages.borrow(run, &RangeSet::new()));
        reader.ahead = wanted.end;
        Some((self.file.clone()?, range))
    }
}
