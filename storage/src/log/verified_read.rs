//! Reads on a worker thread, which loads a range into the page cache and verifies it there before
//! any of the range is served.

use std::io;
use std::ops::Range;
use std::path::PathBuf;

use penstock_core::batch::{HEADER_BYTES, Header};

use super::Log;
use super::read::{Cache, LOOKUP_BYTES, Read, ReadRequest, Slice, Start};
use super::read_ahead::CacheFill;
use crate::disk::{DiskFile, File, Warmed};
use crate::index::{OffsetEntry, entries_within};
use crate::segment::{self, Cursor, SCAN_BYTES, Summary, Wait};
use crate::verify::{Boundary, Expected, Verifier};
use crate::{AtPath, Result};

/// Cached bytes are verified this far past a read, so that one job serves many small reads.
const VERIFIED_AHEAD_BYTES: u32 = 1 << 20;
/// How far the kernel may read ahead of a reader that missed the cache.
pub(super) const KERNEL_AHEAD_BYTES: u32 = 32 << 20;

/// The data needed to verify part of a segment.
#[derive(Debug)]
pub(super) struct RangeCheck {
    expected: Expected,
    entries: Vec<OffsetEntry>,
}

#[derive(Debug)]
pub struct VerifiedRead {
    pub(super) path: PathBuf,
    pub(super) file: File,
    /// The segment's summary, ending before any known damage that lies ahead.
    pub(super) summary: Summary,
    pub(super) check: RangeCheck,
    pub(super) wanted: ReadRequest,
    pub(super) start: Start,
    /// Whether part of the range was not in the page cache.
    pub(super) is_cold: bool,
    /// Whether a probe found a missing page that no earlier read knew of.
    pub(super) has_missed: bool,
    pub(super) loads: usize,
}

impl Log {
    /// Reads on the calling thread, running any jobs inline. Returns `None` for known damage.
    pub fn read_blocking(
        &mut self,
        wanted: ReadRequest,
        interval_bytes: u32,
        wall_ms: i64,
    ) -> Result<Option<Slice>> {
        loop {
            match self.read(wanted, interval_bytes, wall_ms) {
                Read::Ready(slice) => return Ok(Some(slice)),
                Read::Closed(opener) => self.adopt(opener.run()?),
                Read::Unverified(work) => {
                    let (slice, loaded) = work.run()?;
                    self.apply_cache_fill(loaded, wall_ms);
                    return Ok(Some(slice));
                }
                Read::Damaged => return Ok(None),
            }
        }
    }

    /// Prepares to verify `bytes` of the segment at `at`, whose indexes must be loaded.
    pub(super) fn check(&self, at: usize, bytes: Range<u32>) -> RangeCheck {
        let entries = self.segments[at].indexes.as_ref().map_or(&[][..], |it| it.offsets());
        let bytes = bytes.start..bytes.end.saturating_add(VERIFIED_AHEAD_BYTES);
        RangeCheck { expected: self.expected(at), entries: entries_within(entries, bytes).into() }
    }
}

impl RangeCheck {
    /// Verifies the batches from position `from` on: all that start below `needed`, then all that
    /// end by `limit`. Returns the end of the intact batches, and any fault found there.
    pub fn run(
        &self,
        file: &dyn DiskFile,
        from: u32,
        needed: u32,
        limit: u32,
    ) -> (u32, Option<io::Error>) {
        let Self { expected, entries } = self;
        let mut cursor = Cursor::new(file, expected.size, SCAN_BYTES, Wait::Allowed);
        cursor.limit_read_ahead(limit.max(needed));
        let mut verifier =
            Verifier::new(cursor, expected, entries, Boundary::at(expected.base, from));
        loop {
            let position = verifier.boundary().position;
            let overruns = |verifier: &mut Verifier| {
                let has_header = position as usize + HEADER_BYTES <= limit as usize;
                let is_longer = |header: Header| header.size() > (limit - position) as usize;
                !has_header || verifier.cursor().header(position).is_ok_and(is_longer)
            };
            if position >= needed && overruns(&mut verifier) {
                return (position, None);
            }
            match verifier.next_batch() {
                Ok(Some(_)) => {}
                other => return (position, other.err()),
            }
        }
    }
}

/// Loads a range into the page cache. A failure is left for the range's verification to report.
pub(super) fn warm(file: &dyn DiskFile, position: u64, size: usize) -> Warmed {
    file.warm(position, size).unwrap_or_default()
}

impl VerifiedRead {
    /// Whether the read must wait for the device.
    pub fn is_cold(&self) -> bool {
        self.is_cold
    }

    /// Returns whole batches, which are in the page cache and intact. A fault after the first batch
    /// is left for the read that starts there.
    pub fn run(self) -> Result<(Slice, CacheFill)> {
        let Self { path, file, summary, wanted, start, .. } = &self;
        // Load the range before reading any header, so that the headers' pages are counted too.
        let position = start.likely_position();
        let size = (summary.size.saturating_sub(position) as usize)
            .min(wanted.max_bytes + 2 * LOOKUP_BYTES);
        let mut warmed = vec![warm(&**file, position.into(), size)];
        let cache =
            Cache::Fill(&mut warmed, u64::from(position)..u64::from(position) + size as u64);
        let mut slice = start.read(file, summary, wanted, cache).at("read", path)?;
        let (segment, from) = slice.place;
        let end = from + slice.records.size() as u32;
        let missing = warmed.iter().flat_map(|warmed| &warmed.missing);
        let cached_to = missing.map(|run| run.start as u32).filter(|start| *start >= end).min();
        let limit = end.saturating_add(VERIFIED_AHEAD_BYTES).min(summary.size);
        let needed = (from + 1).min(slice.decided_by());
        let limit = cached_to.unwrap_or(limit).min(limit);
        let (intact_to, fault) = self.check.run(&**file, slice.scanned_from, needed, limit);
        if intact_to < needed {
            let fault = fault.unwrap_or_else(|| segment::damage(intact_to, "a batch is missing"));
            return Err(fault).at("read", path);
        }
        if intact_to < end {
            slice.records.truncate((intact_to - from) as usize);
            slice.has_more = true;
        }
        let awaited = from..from + if self.has_missed { slice.records.size() as u32 } else { 0 };
        let verified = slice.scanned_from..intact_to;
        Ok((slice, CacheFill { segment, loads: self.loads, warmed, awaited, verified }))
    }
}
