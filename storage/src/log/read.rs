//! Turning an offset into a range of a file that is in the page cache.

use std::io;

use bytes::Bytes;
use penstock_core::Offset;

use super::{Log, Opened, Opener};
use crate::disk::File;
use crate::index::Indexes;
use crate::segment::{self, Cursor, Summary, Wait};
use crate::{AtPath, Result};

/// Up to this size, copying a range costs no more than `sendfile`, and several share one send.
const COPIED_BYTES: usize = 2 << 10;
/// Covers the default index interval and a copied range, so that one read serves a small fetch.
const LOOKUP_BYTES: usize = 6 << 10;
/// How closely a range is probed for pages that are not cached.
const PROBE_STRIDE: usize = 512 << 10;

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
}

/// Positions at or before the batches at the two ends of a read.
#[derive(Clone, Copy, Debug)]
struct Start {
    offset: u32,
    below: u32,
    /// An indexed batch at or after the first.
    ahead: Option<u32>,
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
    pub fn read(&mut self, wanted: Wanted, interval_bytes: u32) -> Result<Read> {
        assert!(wanted.offset < wanted.below && wanted.below <= self.end());
        let at = self.segments.partition_point(|segment| segment.summary.end <= wanted.offset);
        self.segments[at].used = true;
        let segment = &self.segments[at];
        let summary = &segment.summary;
        let recent = (at + 1 == self.segments.len()).then(|| self.among_recent(&wanted)).flatten();
        let start = segment.indexes.as_ref().map(|indexes| Start::of(indexes, summary, &wanted));
        let cached = match (&segment.file, recent, start) {
            (Some(file), Some(span), _) => {
                span.read(file, &Cursor::new(&**file, 0, 0, Wait::Never), &wanted, Wait::Never)
            }
            (Some(file), _, Some(start)) => start.read(file, summary, &wanted, Wait::Never),
            _ => Err(io::ErrorKind::WouldBlock.into()),
        };
        match cached {
            Ok(slice) => Ok(Read::Ready(slice)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let opener = self.opener(at, interval_bytes);
                Ok(Read::Cold(Box::new(ColdRead { opener, wanted, start })))
            }
            Err(error) => {
                Err(error).at("read", &segment::path(&self.dir, summary.base, segment::LOG))
            }
        }
    }

    fn among_recent(&self, wanted: &Wanted) -> Option<Span> {
        let size = self.active().summary.size;
        let position = |at: usize| self.recent.get(at).map_or(size, |batch| batch.1);
        let first = self.recent.partition_point(|batch| batch.0 <= wanted.offset).checked_sub(1)?;
        Some(Span {
            position: position(first),
            first_batch_bytes: (position(first + 1) - position(first)) as usize,
            end: position(self.recent.partition_point(|batch| batch.0 < wanted.below)),
            goes_on: false,
        })
    }
}

impl ColdRead {
    /// Returns once the range is in the page cache.
    pub fn run(self) -> Result<(Slice, Opened)> {
        let opened = self.opener.run()?;
        let (summary, wanted) = (&opened.summary, &self.wanted);
        let loaded = opened.indexes.as_ref().map(|indexes| Start::of(indexes, summary, wanted));
        let start = self.start.or(loaded).expect("the log or the opener has the indexes");
        let slice = start.read(&opened.file, summary, wanted, Wait::Allowed);
        Ok((slice.at("read", &self.opener.path())?, opened))
    }
}

impl Start {
    fn of(indexes: &Indexes, summary: &Summary, wanted: &Wanted) -> Self {
        let before = |offset| indexes.position_before(summary.base, offset);
        let below = if wanted.below < summary.end { before(wanted.below) } else { summary.size };
        Self {
            offset: before(wanted.offset),
            below,
            ahead: indexes.position_after(summary.base, wanted.offset),
        }
    }

    /// A cursor, and where to start looking with it. Index entries that lie far apart most likely
    /// have no batch between them, and then one header is all that need be read.
    fn approach<'a>(
        self,
        file: &'a File,
        segment: &Summary,
        offset: Offset,
        wait: Wait,
    ) -> io::Result<(Cursor<'a>, u32)> {
        let cursor = |read_ahead| Cursor::new(&**file, segment.size, read_ahead, wait);
        if let Some(ahead) =
            self.ahead.filter(|ahead| ahead.saturating_sub(self.offset) as usize > LOOKUP_BYTES)
        {
            let mut cursor = cursor(0);
            if cursor.header(ahead)?.base_offset() <= offset {
                return Ok((cursor, ahead));
            }
        }
        Ok((cursor(LOOKUP_BYTES), self.offset))
    }

    fn read(
        self,
        file: &File,
        segment: &Summary,
        wanted: &Wanted,
        wait: Wait,
    ) -> io::Result<Slice> {
        let (mut cursor, from) = self.approach(file, segment, wanted.offset, wait)?;
        let (position, first) = cursor
            .find(from, |header| header.last_offset() >= wanted.offset)?
            .filter(|(_, header)| header.last_offset() < segment.end)
            .ok_or_else(|| segment::damage(self.offset, "no batch leads to the offset"))?;
        let is_far = self.below as usize > position as usize + wanted.max_bytes.max(first.size());
        let end = if is_far {
            self.below
        } else {
            let limit = cursor.find(self.below, |header| header.last_offset() >= wanted.below)?;
            limit.map_or(segment.size, |(position, _)| position)
        };
        let goes_on = wanted.below > segment.end;
        let span = Span { position, first_batch_bytes: first.size(), end, goes_on };
        span.read(file, &cursor, wanted, wait)
    }
}

/// The batches that a read may take from one file.
#[derive(Clone, Copy)]
struct Span {
    position: u32,
    first_batch_bytes: usize,
    end: u32,
    goes_on: bool,
}

impl Span {
    fn read(self, file: &File, seen: &Cursor, wanted: &Wanted, wait: Wait) -> io::Result<Slice> {
        let available = self.end.saturating_sub(self.position) as usize;
        let size = match wanted.max_bytes {
            max_bytes if max_bytes >= self.first_batch_bytes => available.min(max_bytes),
            _ if wanted.at_least_one => available.min(self.first_batch_bytes),
            _ => 0,
        };
        let position = u64::from(self.position);
        let records = if size > COPIED_BYTES {
            match wait {
                Wait::Never => probe(file, position, size, seen.held(self.position, 1).is_some())?,
                Wait::Allowed => file.warm(position, size)?,
            }
            Records::Range { file: file.clone(), position, size }
        } else if let Some(held) = seen.held(self.position, size) {
            Records::Copied(Bytes::copy_from_slice(held))
        } else {
            let mut bytes = vec![0; size];
            match wait {
                _ if size == 0 => {}
                Wait::Never => file.read_cached(&mut bytes, position)?,
                Wait::Allowed => file.read_at(&mut bytes, position)?,
            }
            Records::Copied(bytes.into())
        };
        let has_more = self.goes_on || size < available;
        Ok(Slice { records, first_batch_bytes: self.first_batch_bytes, has_more })
    }
}

/// Samples the range's ends and middle. The kernel reads and evicts in runs, so a cold page rarely
/// hides between warm ones.
fn probe(file: &File, position: u64, size: usize, start_is_warm: bool) -> io::Result<()> {
    let inner = (0..size - 1).step_by(PROBE_STRIDE).skip(start_is_warm.into());
    inner.chain([size - 1]).try_for_each(|at| file.read_cached(&mut [0], position + at as u64))
}
