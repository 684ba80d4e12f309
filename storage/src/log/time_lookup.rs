//! Finding the first record at or after a time, and the record with the greatest timestamp.

use std::io;

use penstock_core::batch::{Header, Records, decompress};
use penstock_core::{LeaderEpoch, Offset};

use super::{Log, Opened, Opener};
use crate::disk::DiskFile;
use crate::index::{Indexes, OffsetEntry, entries_within};
use crate::segment::{Cursor, Summary, Wait};
use crate::verify::{Boundary, Damage, Verifier};
use crate::{AtPath, Result};

const READ_AHEAD_BYTES: usize = 16 << 10;
/// How far a lookup usually reads at most. A lookup copies the index entries for this many bytes.
const USUAL_SCAN_BYTES: u32 = 2 << 20;

#[derive(Debug)]
pub struct TimeLookup {
    opener: Opener,
    timestamp: i64,
    from: Offset,
    /// Where to start, and the index entries from there on, if the log had its indexes loaded.
    start: Option<(u32, Vec<OffsetEntry>)>,
    known: Vec<Damage>,
    /// In a search for the max timestamp, the greatest timestamp in the later segments.
    greatest_later: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimestampAndOffset {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: LeaderEpoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupResult {
    Found(TimestampAndOffset),
    /// The segment's matching records all lie below the log start, so the search continues here.
    TryFrom(Offset),
    /// The record may be in a damaged range.
    Damaged,
}

impl Log {
    /// The greatest timestamp in the log, or -1.
    pub fn max_timestamp(&self) -> i64 {
        self.segments.iter().map(|segment| segment.summary.newest.0).max().unwrap_or(-1)
    }

    /// Prepares a lookup in the first segment that may have a record at or after both `timestamp`
    /// and `from`. Returns `None` if no segment may.
    pub fn find_time(
        &mut self,
        timestamp: i64,
        from: Offset,
        interval_bytes: u32,
    ) -> Option<TimeLookup> {
        let (timestamp, from) = (timestamp.max(0), from.max(self.start));
        let may_have = |summary: &Summary| summary.newest.0 >= timestamp && summary.end > from;
        let at = self.segments.iter().position(|segment| may_have(&segment.summary))?;
        let mut lookup = TimeLookup {
            opener: self.opener(at, interval_bytes),
            timestamp,
            from,
            start: None,
            known: self.damage_in(self.segments[at].summary.base).into(),
            greatest_later: None,
        };
        let segment = &mut self.segments[at];
        lookup.start = segment.indexes.as_ref().map(|indexes| lookup.start_in(indexes));
        // A fetch could find the pages that the lookup loads before they are verified.
        if let Some((start, _)) = lookup.start {
            segment.mark_unverified(start..start.saturating_add(USUAL_SCAN_BYTES));
        }
        Some(lookup)
    }

    /// Looks for the first record with the greatest timestamp among those at or after `from`.
    pub fn find_greatest_time(&mut self, from: Offset, interval_bytes: u32) -> Option<TimeLookup> {
        let left = self.segments.iter().filter(|it| it.summary.end > from.max(self.start));
        let newest = left.map(|segment| segment.summary.newest.0);
        let (greatest, later) = (newest.clone().max()?, newest.skip(1).fold(0, i64::max));
        let lookup = self.find_time(greatest, from, interval_bytes)?;
        let is_trimmed = lookup.opener.summary.base < lookup.from;
        let greatest_later = is_trimmed.then_some(later);
        Some(TimeLookup { greatest_later, ..lookup })
    }
}

impl TimeLookup {
    fn start_in(&self, indexes: &Indexes) -> (u32, Vec<OffsetEntry>) {
        let base = self.opener.summary.base;
        let start = indexes.position_before_time(base, self.timestamp);
        let start = start.max(indexes.position_before(base, self.from));
        let scanned = start..start.saturating_add(USUAL_SCAN_BYTES);
        (start, entries_within(indexes.offsets(), scanned).into())
    }

    pub fn run(mut self) -> Result<(LookupResult, Opened)> {
        let mut opened = self.opener.run()?;
        opened.file.stop_read_ahead();
        let loaded = opened.indexes.as_ref().map(|indexes| self.start_in(indexes));
        let start = self.start.take().or(loaded).expect("the log or the opener has the indexes");
        let (path, file) = (self.opener.path(), &*opened.file);
        let (mut result, mut end) = self.first_late(file, &start).at("read", &path)?;
        // The segment's newest record was deleted, so the index cannot locate the next newest.
        if let (LookupResult::TryFrom(_), Some(later)) = (result, self.greatest_later) {
            let (whole, mut greatest) = ((0, Vec::new()), later);
            let raise_greatest = |header: &Header, records: &[u8]| {
                if header.base_offset() >= self.from && header.record_count() > 0 {
                    greatest = greatest.max(header.max_timestamp());
                } else {
                    let left = self.records(header, records)?;
                    greatest = left.iter().map(|record| record.timestamp).fold(greatest, i64::max);
                }
                Ok(None)
            };
            (result, end) = self.scan(file, &whole, raise_greatest).at("read", &path)?;
            if result != LookupResult::Damaged {
                self.timestamp = greatest;
                result = self.first_late(file, &whole).at("read", &path)?.0;
            }
        }
        if opened.touched.is_empty() {
            opened.touched = end..end.saturating_add(READ_AHEAD_BYTES as u32);
        }
        Ok((result, opened))
    }

    fn first_late(
        &self,
        file: &dyn DiskFile,
        start: &(u32, Vec<OffsetEntry>),
    ) -> io::Result<(LookupResult, u32)> {
        self.scan(file, start, |header, records| {
            if header.max_timestamp() < self.timestamp {
                return Ok(None);
            }
            Ok(self.records(header, records)?.into_iter().find(|it| it.timestamp >= self.timestamp))
        })
    }

    /// Calls `each` with the intact batches that end at or after `from`, until `each` finds a
    /// record. Also returns the position where the scan stopped.
    fn scan(
        &self,
        file: &dyn DiskFile,
        (start, entries): &(u32, Vec<OffsetEntry>),
        mut each: impl FnMut(&Header, &[u8]) -> io::Result<Option<TimestampAndOffset>>,
    ) -> io::Result<(LookupResult, u32)> {
        let expected = &self.opener.expected;
        let cursor = Cursor::new(file, expected.size, READ_AHEAD_BYTES, Wait::Allowed);
        let mut verifier =
            Verifier::new(cursor, expected, entries, Boundary::at(expected.base, *start));
        let result = loop {
            if !verifier.pass_known(&self.known, self.from) {
                break LookupResult::Damaged;
            }
            match verifier.next_batch()? {
                Some((header, _)) if header.last_offset() < self.from => {}
                Some((header, records)) => {
                    if let Some(found) = each(&header, records)? {
                        break LookupResult::Found(found);
                    }
                }
                None => break LookupResult::TryFrom(self.opener.summary.end),
            }
        };
        Ok((result, verifier.boundary().position))
    }

    /// The batch's records at or after `from`.
    fn records(&self, header: &Header, records: &[u8]) -> io::Result<Vec<TimestampAndOffset>> {
        let (codec, mut scratch) = (header.codec().ok_or(io::ErrorKind::Unsupported)?, Vec::new());
        // The batch's decompressed size was bounded when the batch was validated.
        let plain = decompress(codec, records, i32::MAX as usize, &mut scratch)
            .map_err(io::Error::other)?;
        let timed = Records::new(plain).map_while(|it| it.ok()).map(|record| TimestampAndOffset {
            offset: header.base_offset() + record.offset_delta.into(),
            timestamp: header.timestamp_at(record.timestamp_delta),
            leader_epoch: header.leader_epoch(),
        });
        Ok(timed.filter(|record| record.offset >= self.from).collect())
    }
}
