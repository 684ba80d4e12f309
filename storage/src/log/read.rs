//! Turns an offset into a range of a file that is in the page cache and known to be intact.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use penstock_core::batch::{HEADER_BYTES, Header};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{Offset, ProducerId};

use super::cache_hints::CacheHints;
use super::read_ahead::PageState;
use super::unreplicated::Unreplicated;
use super::verified_read::{KERNEL_AHEAD_BYTES, VerifiedRead, warm};
use super::{Log, Opener, Segment};
use crate::disk::{File, Warmed};
use crate::index::Indexes;
use crate::segment::{self, Cursor, Summary, Wait};

/// Up to this size a copy costs no more than `sendfile`, and lets several ranges share one send.
const COPIED_BYTES: usize = 2 << 10;
/// How much a lookup reads: the default index interval plus a copied range, so that one read serves
/// a small fetch.
pub(super) const LOOKUP_BYTES: usize = 6 << 10;

#[derive(Clone, Copy, Debug)]
pub struct ReadRequest {
    pub offset: Offset,
    /// The read stops at this offset, which must be a batch boundary above `offset` within the log.
    pub below: Offset,
    pub max_bytes: usize,
    /// Whether the first batch is read even if it exceeds `max_bytes`.
    pub at_least_one: bool,
}

/// Batches as they are stored in the log. The last may be partial, as Kafka's clients expect.
#[derive(Clone, Debug)]
pub enum Records {
    /// Bytes in memory, for a range too small to send from its file.
    Copied(Bytes),
    /// A file range for zero-copy sending. The file stays open, so the segment may be unlinked.
    Range {
        file: File,
        position: u64,
        size: usize,
        /// At least the same bytes, if they are still in memory as well.
        in_memory: Box<[Bytes]>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Slice {
    pub records: Records,
    pub first_batch_bytes: usize,
    /// Whether more could be read at once, past `max_bytes` or in a later segment.
    pub has_more: bool,
    /// How many of the bytes were read from the disk for this reader. Set by [`Log::record_read`].
    pub disk_bytes: u32,
    /// The base offset of the slice's segment, and the slice's position in that segment.
    pub(super) place: (Offset, u32),
    /// The position of the first header that was read to find the slice.
    pub(super) scanned_from: u32,
}

impl Slice {
    /// The end of the bytes that determine the slice, which must be verified. An empty slice
    /// without `has_more` depends on its first header.
    pub(super) fn decided_by(&self) -> u32 {
        self.place.1 + (self.records.size() as u32).max((!self.has_more).into())
    }

    /// Batches that are not in the log, and that more follow.
    pub fn in_memory(batches: Bytes, first_batch_bytes: usize) -> Self {
        Self { records: Records::Copied(batches), first_batch_bytes, ..Self::left_out() }
    }

    /// An empty slice for a partition that did not fit in the response.
    pub fn left_out() -> Self {
        Self { has_more: true, ..Self::default() }
    }
}

pub enum Read {
    Ready(Slice),
    /// The segment must be opened, and the read then retried.
    Closed(Box<Opener>),
    /// The range must be brought into the page cache, or verified there.
    Unverified(Box<VerifiedRead>),
    /// The offset lies in damage that has not been repaired.
    Damaged,
}

/// Positions at or before the batches at the two ends of a read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Start {
    offset: u32,
    below: u32,
    first: First,
}

/// What the index says about a read's first batch.
#[derive(Clone, Copy, Debug)]
enum First {
    /// The batch lies exactly at the read's start, and has this size.
    Known(u32),
    /// The batch is at or before this indexed position, if there is one.
    Before(Option<u32>),
}

/// How a read ensures that its bytes are in the page cache.
pub(super) enum Cache<'a> {
    /// Fail with `WouldBlock` instead of waiting. The last field is the wall-clock time.
    Check(&'a mut CacheHints, Option<&'a PageState>, i64),
    /// Load the missing pages. The fields are the loads so far and the range that they cover.
    Fill(&'a mut Vec<Warmed>, Range<u64>),
}

impl Cache<'_> {
    fn wait(&self) -> Wait {
        if let Self::Fill(..) = self { Wait::Allowed } else { Wait::Never }
    }
}

impl Default for Records {
    fn default() -> Self {
        Self::Copied(Bytes::new())
    }
}

impl Records {
    pub fn size(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::Range { size, .. } => *size,
        }
    }

    pub fn truncate(&mut self, max_bytes: usize) {
        match self {
            Self::Copied(bytes) => bytes.truncate(max_bytes),
            Self::Range { size, .. } => *size = max_bytes.min(*size),
        }
    }

    /// Reads the bytes into memory, for callers that cannot use `sendfile`. Blocks.
    pub fn load(&self) -> io::Result<Bytes> {
        match self {
            Self::Copied(bytes) => Ok(bytes.clone()),
            Self::Range { size, in_memory, .. } if !in_memory.is_empty() => {
                Ok(Bytes::from(in_memory.concat()).slice(..*size))
            }
            Self::Range { file, position, size, .. } => {
                let mut bytes = vec![0; *size];
                file.read_at(&mut bytes, *position)?;
                Ok(bytes.into())
            }
        }
    }
}

impl Log {
    /// Where a consumer's read starts: past the segments that compaction has left with only an empty
    /// batch, while anything follows them below `below`. librdkafka takes responses without records
    /// for a fetch size that is too small, and reports an error after about ten.
    pub fn past_emptied_segments(&self, offset: Offset, below: Offset) -> Offset {
        let summaries = self.segments[self.segment_holding(offset)..].iter().map(|it| &it.summary);
        let emptied = summaries.take_while(|it| it.size as usize <= HEADER_BYTES && it.end < below);
        emptied.last().filter(|_| !self.has_faults()).map_or(offset, |last| last.end)
    }

    /// Reads from the first batch that ends at or after the offset, within that batch's segment.
    pub fn read(&mut self, wanted: ReadRequest, interval_bytes: u32, wall_ms: i64) -> Read {
        assert!(wanted.offset < wanted.below && wanted.below <= self.end());
        let at = self.segment_holding(wanted.offset);
        let Some((floor, summary)) = self.intact_stretch(at, wanted.offset) else {
            return Read::Damaged;
        };
        let is_at_tail = at + 1 == self.segments.len() && !self.has_faults();
        let recent = is_at_tail.then(|| self.among_recent(&wanted)).flatten();
        let segment = &mut self.segments[at];
        segment.used = true;
        let Segment { file, indexes, cache_hints, pages, unverified, .. } = segment;
        let (Some(file), Some(indexes)) = (file, indexes) else {
            return Read::Closed(Box::new(self.opener(at, interval_bytes)));
        };
        cache_hints.prepare(&**file);
        let start = || Start::of(indexes, (floor, &summary), &wanted);
        let known = pages.as_deref();
        if let Some(slice) = recent.and_then(|it| it.in_memory(file, &self.unreplicated, &wanted)) {
            return Read::Ready(slice);
        }
        let cached = match recent {
            Some(span) => cache_hints.read_cached(&**file, span.position, wall_ms, |cache_hints| {
                span.read(file, None, &wanted, Cache::Check(cache_hints, known, wall_ms))
            }),
            None => {
                let start = start();
                cache_hints.read_cached(&**file, start.offset, wall_ms, |cache_hints| {
                    start.read(file, &summary, &wanted, Cache::Check(cache_hints, known, wall_ms))
                })
            }
        };
        let is_verified = |slice: &Slice| {
            let bytes = slice.scanned_from..slice.decided_by();
            is_removed(Rule::VerifiedReads)
                || unverified.is_empty()
                || bytes.is_empty()
                || !unverified.overlaps(&bytes)
        };
        // After any error but `WouldBlock`, a worker thread finds out what is wrong.
        let is_cold = match cached {
            Ok(slice) if is_verified(&slice) => return Read::Ready(slice),
            other => other.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock),
        };
        let (start, file, is_known) = (start(), file.clone(), pages.is_some());
        let end = start.likely_position().saturating_add(wanted.max_bytes.min(1 << 30) as u32);
        if is_cold && !is_known {
            // Another reader may find the pages cached before the worker thread has reported them.
            segment.mark_unverified(start.offset..end.saturating_add(KERNEL_AHEAD_BYTES));
        } else if is_cold {
            segment.mark_unverified(start.offset..end.saturating_add(2 * LOOKUP_BYTES as u32));
        }
        Read::Unverified(Box::new(VerifiedRead {
            path: segment::path(&self.dir, summary.base, segment::LOG),
            file,
            summary,
            check: self.check(at, start.offset..end),
            wanted,
            start,
            is_cold,
            has_missed: is_cold && !is_known,
            loads: self.segments[at].loads(),
        }))
    }

    /// The part of a segment around `offset` that has no known damage: its first position, and
    /// the segment's summary as if it ended with that part. `None` if the offset is damaged.
    #[inline]
    fn intact_stretch(&self, at: usize, offset: Offset) -> Option<(u32, Summary)> {
        let summary = self.segments[at].summary;
        if !self.has_faults() {
            return Some((0, summary));
        }
        let damage = self.damage_in(summary.base);
        let (behind, ahead) =
            damage.split_at(damage.partition_point(|it| it.offsets.end <= offset));
        let floor = behind.last().map_or(0, |damage| damage.bytes.end);
        let Some(next) = ahead.first() else { return Some((floor, summary)) };
        let (size, end) = (next.bytes.start, next.offsets.start);
        (offset < end).then_some((floor, Summary { size, end, ..summary }))
    }

    /// The producer and the first offset of each aborted transaction that may have a record in a
    /// slice just read from `offset`.
    pub fn aborted_in_slice(
        &self,
        slice: &Slice,
        offset: Offset,
        below: Offset,
    ) -> Vec<(ProducerId, Offset)> {
        let size = slice.records.size() as u32;
        if size == 0 {
            return Vec::new();
        }
        let (base, position) = slice.place;
        let Segment { summary, indexes, .. } = &self.segments[self.segment_at(base)];
        let past = indexes.as_ref().and_then(|indexes| indexes.offset_past(base, position + size));
        let aborted =
            self.transactions.aborted_between(offset, past.unwrap_or(summary.end).min(below));
        aborted.map(|one| (one.producer, one.first)).collect()
    }

    fn among_recent(&self, wanted: &ReadRequest) -> Option<Span> {
        let size = self.active().summary.size;
        let position = |at: usize| self.recent.get(at).map_or(size, |batch| batch.1);
        let first = self.recent.partition_point(|batch| batch.0 <= wanted.offset).checked_sub(1)?;
        Some(Span {
            segment: self.active().summary.base,
            position: position(first),
            first_batch_bytes: (position(first + 1) - position(first)) as usize,
            end: position(self.recent.partition_point(|batch| batch.0 < wanted.below)),
            goes_on: false,
        })
    }
}

impl Start {
    /// Finds the positions for a read within the bytes from `floor` to the summary's end.
    fn of(indexes: &Indexes, (floor, summary): (u32, &Summary), wanted: &ReadRequest) -> Self {
        let before = |offset| indexes.position_before(summary.base, offset).max(floor);
        let below = if wanted.below < summary.end { before(wanted.below) } else { summary.size };
        let after = indexes.batch_after(summary.base, wanted.offset);
        let (offset, first) = match after.filter(|(position, _)| *position < summary.size) {
            Some((position, Some(size))) => (position, First::Known(size)),
            ahead => (before(wanted.offset), First::Before(ahead.map(|ahead| ahead.0))),
        };
        Self { offset, below, first }
    }

    /// The approximate position of the read's first batch.
    pub fn likely_position(&self) -> u32 {
        match self.first {
            First::Before(Some(at)) => self.offset.max(at.saturating_sub(LOOKUP_BYTES as u32)),
            _ => self.offset,
        }
    }

    /// Returns the cursor that found the first batch, the bytes scanned up to it, and its size.
    /// Index entries far apart most likely have no batch between them, so one header may do.
    fn find_first<'a>(
        self,
        file: &'a File,
        segment: &Summary,
        offset: Offset,
        wait: Wait,
    ) -> io::Result<(Cursor<'a>, Range<u32>, usize)> {
        let cursor = |read_ahead| Cursor::new(&**file, segment.size, read_ahead, wait);
        let (mut cursor, from) = match self.first {
            First::Known(size) => return Ok((cursor(0), self.offset..self.offset, size as usize)),
            First::Before(Some(ahead))
                if ahead.saturating_sub(self.offset) as usize > LOOKUP_BYTES =>
            {
                let mut close = cursor(0);
                match close.header(ahead)?.base_offset() <= offset {
                    true => (close, ahead),
                    false => (cursor(LOOKUP_BYTES), self.offset),
                }
            }
            First::Before(_) => (cursor(LOOKUP_BYTES), self.offset),
        };
        let (position, first) = cursor
            .find(from, |header| header.last_offset() >= offset)?
            .filter(|(_, header)| header.last_offset() < segment.end)
            .ok_or_else(|| segment::damage(self.offset, "no batch leads to the offset"))?;
        Ok((cursor, from..position, first.size()))
    }

    pub fn read(
        self,
        file: &File,
        segment: &Summary,
        wanted: &ReadRequest,
        cache: Cache,
    ) -> io::Result<Slice> {
        let (mut cursor, Range { start: scanned_from, end: position }, first_batch_bytes) =
            self.find_first(file, segment, wanted.offset, cache.wait())?;
        let is_far =
            self.below as usize > position as usize + wanted.max_bytes.max(first_batch_bytes);
        let is_wanted = |header: &Header| header.last_offset() < wanted.below;
        let end = if is_far {
            self.below
        } else {
            cursor.run_end(self.below.max(position), is_wanted)?
        };
        let goes_on = wanted.below > segment.end;
        let span = Span { segment: segment.base, position, first_batch_bytes, end, goes_on };
        Ok(Slice { scanned_from, ..span.read(file, Some(&cursor), wanted, cache)? })
    }
}

/// The batches that a read may take from one file.
#[derive(Clone, Copy)]
struct Span {
    segment: Offset,
    position: u32,
    first_batch_bytes: usize,
    end: u32,
    goes_on: bool,
}

impl Span {
    fn available(self) -> usize {
        self.end.saturating_sub(self.position) as usize
    }

    fn size(self, wanted: &ReadRequest) -> usize {
        match wanted.max_bytes {
            max_bytes if max_bytes >= self.first_batch_bytes => self.available().min(max_bytes),
            _ if wanted.at_least_one => self.available().min(self.first_batch_bytes),
            _ => 0,
        }
    }

    fn slice(self, records: Records) -> Slice {
        let has_more = self.goes_on || records.size() < self.available();
        let (first_batch_bytes, place) = (self.first_batch_bytes, (self.segment, self.position));
        let scanned_from = self.position;
        Slice { records, first_batch_bytes, has_more, disk_bytes: 0, place, scanned_from }
    }

    /// Batches that are still in memory were written a moment ago, so they count as cached.
    fn in_memory(self, file: &File, kept: &Unreplicated, wanted: &ReadRequest) -> Option<Slice> {
        let size = self.size(wanted);
        let in_memory = Some(kept.parts(self.position, size)).filter(|it| !it.is_empty())?;
        if size <= COPIED_BYTES {
            return Some(
                self.slice(Records::Copied(Bytes::from(in_memory.concat()).slice(..size))),
            );
        }
        let (file, position) = (file.clone(), self.position.into());
        Some(self.slice(Records::Range { file, position, size, in_memory: in_memory.into() }))
    }

    fn read(
        self,
        file: &File,
        seen: Option<&Cursor>,
        wanted: &ReadRequest,
        cache: Cache,
    ) -> io::Result<Slice> {
        let (size, position) = (self.size(wanted), u64::from(self.position));
        let records = if size > COPIED_BYTES {
            match cache {
                Cache::Check(cache_hints, pages, wall_ms) => {
                    let bytes = self.position..self.position + size as u32;
                    let rest = self.position..self.end;
                    let missing = pages.and_then(|pages| pages.missing.overlapping(&rest).next());
                    match missing.map_or(self.end, |missing| missing.start) {
                        limit if limit < bytes.end => return Err(io::ErrorKind::WouldBlock.into()),
                        limit => cache_hints.check(&**file, bytes, limit, wall_ms)?,
                    }
                }
                Cache::Fill(_, warm)
                    if warm.start <= position && position + size as u64 <= warm.end => {}
                Cache::Fill(warmed, _) => warmed.push(warm(&**file, position, size)),
            }
            Records::Range { file: file.clone(), position, size, in_memory: Box::default() }
        } else if let Some(held) = seen.and_then(|seen| seen.held(self.position, size)) {
            Records::Copied(Bytes::copy_from_slice(held))
        } else {
            let mut bytes = vec![0; size];
            match cache.wait() {
                _ if size == 0 => {}
                Wait::Never => file.read_cached(&mut bytes, position)?,
                _ => file.read_at(&mut bytes, position)?,
            }
            Records::Copied(bytes.into())
        };
        Ok(self.slice(records))
    }
}
