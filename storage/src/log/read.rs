//! Turning an offset into a range of a file that is in the page cache.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use penstock_core::{Offset, ProducerId};

use super::backfill::{Loaded, Pages};
use super::warmth::Warmth;
use super::{Log, Opened, Opener, Segment};
use crate::disk::{File, Warmed};
use crate::index::Indexes;
use crate::segment::{self, Cursor, Summary, Wait};
use crate::{AtPath, Result};

/// Up to this size, copying a range costs no more than `sendfile`, and several share one send.
const COPIED_BYTES: usize = 2 << 10;
/// Covers the default index interval and a copied range, so that one read serves a small fetch.
const LOOKUP_BYTES: usize = 6 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub offset: Offset,
    /// No batch from here on is read. It lies between batches, above `offset`, within the log.
    pub below: Offset,
    pub max_bytes: usize,
    /// Whether the first batch is read even if it exceeds `max_bytes`.
    pub at_least_one: bool,
}

/// Batches as they lie in the log. The last may be cut short, as Kafka's clients expect.
#[derive(Clone, Debug)]
pub enum Records {
    Copied(Bytes),
    /// It holds its file open, so the segment may be unlinked meanwhile.
    Range {
        file: File,
        position: u64,
        size: usize,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Slice {
    pub records: Records,
    pub first_batch_bytes: usize,
    /// Whether more could be read at once, past `max_bytes` or in a later segment.
    pub has_more: bool,
    /// How much of it was read from the disk for this reader. [`Log::served`] sets it.
    pub disk_bytes: u32,
    /// Its segment's base, and its position there.
    pub(super) place: (Offset, u32),
}

impl Slice {
    /// Nothing, for want of room.
    pub fn left_out() -> Self {
        Self { has_more: true, ..Self::default() }
    }
}

pub enum Read {
    Ready(Slice),
    Cold(Box<ColdRead>),
}

/// A read that must wait for the device.
#[derive(Debug)]
pub struct ColdRead {
    opener: Opener,
    wanted: Wanted,
    start: Option<Start>,
    /// A probe found a page missing that no earlier cold read knew of.
    has_missed: bool,
    arrivals: usize,
}

/// Positions at or before the batches at the two ends of a read.
#[derive(Clone, Copy, Debug)]
struct Start {
    offset: u32,
    below: u32,
    first: First,
}

/// What the index tells of a read's first batch.
#[derive(Clone, Copy, Debug)]
enum First {
    /// Its size. It lies exactly at the start.
    Known(u32),
    /// An indexed batch at or after it.
    Before(Option<u32>),
}

/// How a read makes sure of the page cache.
enum Cache<'a> {
    /// It fails with `WouldBlock` rather than wait. The time is the wall clock's.
    Check(&'a mut Warmth, Option<&'a Pages>, i64),
    /// With what has been warmed so far, and the range of that.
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

    /// The bytes themselves, for those that cannot use `sendfile`. This blocks.
    pub fn load(&self) -> io::Result<Bytes> {
        match self {
            Self::Copied(bytes) => Ok(bytes.clone()),
            Self::Range { file, position, size } => {
                let mut bytes = vec![0; *size];
                file.read_at(&mut bytes, *position)?;
                Ok(bytes.into())
            }
        }
    }
}

impl Log {
    /// Reads from the first batch that ends at or after the offset, within that batch's segment.
    pub fn read(&mut self, wanted: Wanted, interval_bytes: u32, wall_ms: i64) -> Result<Read> {
        assert!(wanted.offset < wanted.below && wanted.below <= self.end());
        let at = self.segments.partition_point(|segment| segment.summary.end <= wanted.offset);

        let recent = (at + 1 == self.segments.len()).then(|| self.among_recent(&wanted)).flatten();
        let Segment { summary, file, indexes, used, warmth, pages, .. } = &mut self.segments[at];
        *used = true;
        file.iter().for_each(|file| warmth.prepare(&**file));
        let start = || indexes.as_ref().map(|indexes| Start::of(indexes, summary, &wanted));
        let cache = Cache::Check(warmth, pages.as_deref(), wall_ms);
        let cached = match (&*file, recent) {
            (Some(file), Some(span)) => span.read(file, None, &wanted, cache),
            (Some(file), None) if let Some(start) = start() => {
                start.read(file, summary, &wanted, cache)
            }
            _ => Err(io::ErrorKind::WouldBlock.into()),
        };
        match cached {
            Ok(slice) => Ok(Read::Ready(slice)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let start = start();
                let has_missed = file.is_some() && start.is_some() && pages.is_none();
                let opener = self.opener(at, interval_bytes);
                Ok(Read::Cold(Box::new(ColdRead {
                    opener,
                    wanted,
                    start,
                    has_missed,
                    arrivals: self.segments[at].arrivals(),
                })))
            }
            Err(error) => {
                Err(error).at("read", &segment::path(&self.dir, summary.base, segment::LOG))
            }
        }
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

    fn among_recent(&self, wanted: &Wanted) -> Option<Span> {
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

impl ColdRead {
    /// Whether its segment is merely closed, and so may well be in the cache.
    pub fn is_opening(&self) -> bool {
        self.opener.file.is_none() || self.start.is_none()
    }

    /// Returns once the range is in the page cache.
    pub fn run(self) -> Result<((Slice, Loaded), Opened)> {
        let opened = self.opener.run()?;
        let (summary, wanted) = (&opened.summary, &self.wanted);
        let loaded = opened.indexes.as_ref().map(|indexes| Start::of(indexes, summary, wanted));
        let start = self.start.or(loaded).expect("the log or the opener has the indexes");
        let (file, path) = (&opened.file, self.opener.path());
        // Before any header is read, so that the pages which that takes are counted too.
        let position = match start.first {
            First::Before(Some(ahead)) => {
                start.offset.max(ahead.saturating_sub(LOOKUP_BYTES as u32))
            }
            _ => start.offset,
        };
        let size = (summary.size.saturating_sub(position) as usize)
            .min(wanted.max_bytes + 2 * LOOKUP_BYTES);
        let mut warmed = vec![file.warm(position.into(), size).at("read", &path)?];
        let cache =
            Cache::Fill(&mut warmed, u64::from(position)..u64::from(position) + size as u64);
        let slice = start.read(file, summary, wanted, cache).at("read", &path)?;
        let (segment, from) = slice.place;
        let awaited = from..from + if self.has_missed { slice.records.size() as u32 } else { 0 };
        Ok(((slice, Loaded { segment, arrivals: self.arrivals, warmed, awaited }), opened))
    }
}

impl Start {
    fn of(indexes: &Indexes, summary: &Summary, wanted: &Wanted) -> Self {
        let before = |offset| indexes.position_before(summary.base, offset);
        let below = if wanted.below < summary.end { before(wanted.below) } else { summary.size };
        let (offset, first) = match indexes.batch_after(summary.base, wanted.offset) {
            Some((position, Some(size))) => (position, First::Known(size)),
            ahead => (before(wanted.offset), First::Before(ahead.map(|ahead| ahead.0))),
        };
        Self { offset, below, first }
    }

    /// The first batch's position and size, and the cursor that found them. Index entries that lie
    /// far apart most likely have no batch between them, and then one header is all that is read.
    fn find_first<'a>(
        self,
        file: &'a File,
        segment: &Summary,
        offset: Offset,
        wait: Wait,
    ) -> io::Result<(Cursor<'a>, u32, usize)> {
        let cursor = |read_ahead| Cursor::new(&**file, segment.size, read_ahead, wait);
        let (mut cursor, from) = match self.first {
            First::Known(size) => return Ok((cursor(0), self.offset, size as usize)),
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
        Ok((cursor, position, first.size()))
    }

    fn read(
        self,
        file: &File,
        segment: &Summary,
        wanted: &Wanted,
        cache: Cache,
    ) -> io::Result<Slice> {
        let (mut cursor, position, first_batch_bytes) =
            self.find_first(file, segment, wanted.offset, cache.wait())?;
        let is_far =
            self.below as usize > position as usize + wanted.max_bytes.max(first_batch_bytes);
        let end = if is_far {
            self.below
        } else {
            let limit = cursor.find(self.below, |header| header.last_offset() >= wanted.below)?;
            limit.map_or(segment.size, |(position, _)| position)
        };
        let goes_on = wanted.below > segment.end;
        let span = Span { segment: segment.base, position, first_batch_bytes, end, goes_on };
        span.read(file, Some(&cursor), wanted, cache)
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
    fn read(
        self,
        file: &File,
        seen: Option<&Cursor>,
        wanted: &Wanted,
        cache: Cache,
    ) -> io::Result<Slice> {
        let available = self.end.saturating_sub(self.position) as usize;
        let size = match wanted.max_bytes {
            max_bytes if max_bytes >= self.first_batch_bytes => available.min(max_bytes),
            _ if wanted.at_least_one => available.min(self.first_batch_bytes),
            _ => 0,
        };
        let position = u64::from(self.position);
        let records = if size > COPIED_BYTES {
            match cache {
                Cache::Check(warmth, pages, wall_ms) => {
                    let (bytes, rest) =
                        (self.position..self.position + size as u32, self.position..self.end);
                    let missing = pages.and_then(|pages| pages.missing.overlapping(&rest).next());
                    match missing.map_or(self.end, |missing| missing.start) {
                        limit if limit < bytes.end => return Err(io::ErrorKind::WouldBlock.into()),
                        limit => warmth.check(&**file, bytes, limit, wall_ms)?,
                    }
                }
                Cache::Fill(_, warm)
                    if warm.start <= position && position + size as u64 <= warm.end => {}
                Cache::Fill(warmed, _) => warmed.push(file.warm(position, size)?),
            }
            Records::Range { file: file.clone(), position, size }
        } else if let Some(held) = seen.and_then(|seen| seen.held(self.position, size)) {
            Records::Copied(Bytes::copy_from_slice(held))
        } else {
            let mut bytes = vec![0; size];
            match cache.wait() {
                _ if size == 0 => {}
                Wait::Never => file.read_cached(&mut bytes, position)?,
                Wait::Allowed => file.read_at(&mut bytes, position)?,
            }
            Records::Copied(bytes.into())
        };
        let has_more = self.goes_on || size < available;
        let (first_batch_bytes, place) = (self.first_batch_bytes, (self.segment, self.position));
        Ok(Slice { records, first_batch_bytes, has_more, disk_bytes: 0, place })
    }
}
