//! Finding the first record at or after a time, and the record with the greatest timestamp.

use std::io;

use penstock_core::batch::{Header, Records, decompress};
use penstock_core::{LeaderEpoch, Offset};

use super::{Log, Opened, Opener};
use crate::index::Indexes;
use crate::segment::{Cursor, Summary, Wait};
use crate::{AtPath, Result};

const READ_AHEAD_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct TimeLookup {
    opener: Opener,
    timestamp: i64,
    from: Offset,
    start: Option<u32>,
    /// In a search for the greatest timestamp: the greatest in the segments after this one.
    greatest_later: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timed {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: LeaderEpoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sought {
    Found(Timed),
    /// The segment's late records all lie below the log's start, so the search goes on from here.
    TryFrom(Offset),
}

impl Log {
    /// The greatest timestamp in the log, or -1.
    pub fn max_timestamp(&self) -> i64 {
        self.segments.iter().map(|segment| segment.summary.newest.0).max().unwrap_or(-1)
    }

    /// Looks in the first segment that may have such a record at or after `from`, if one may.
    pub fn find_time(
        &self,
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
            greatest_later: None,
        };
        lookup.start = self.segments[at].indexes.as_ref().map(|indexes| lookup.start_in(indexes));
        Some(lookup)
    }

    /// Looks for the first record with the greatest timestamp among those at or after `from`.
    pub fn find_greatest_time(&self, from: Offset, interval_bytes: u32) -> Option<TimeLookup> {
        let left = self.segments.iter().filter(|it| it.summary.end > from.max(self.start));
        let newest = left.map(|segment| segment.summary.newest.0);
        let lookup = self.find_time(newest.clone().max()?, from, interval_bytes)?;
        let is_trimmed = lookup.opener.summary.base < lookup.from;
        let greatest_later = is_trimmed.then(|| newest.skip(1).fold(0, i64::max));
        Some(TimeLookup { greatest_later, ..lookup })
    }
}

impl TimeLookup {
    fn start_in(&self, indexes: &Indexes) -> u32 {
        let base = self.opener.summary.base;
        indexes
            .position_before_time(base, self.timestamp)
            .max(indexes.position_before(base, self.from))
    }

    pub fn run(mut self) -> Result<(Sought, Opened)> {
        let opened = self.opener.run()?;
        let loaded = opened.indexes.as_ref().map(|indexes| self.start_in(indexes));
        let start = self.start.or(loaded).expect("the log or the opener has the indexes");
        let path = self.opener.path();
        let mut found = self.scan(&opened, start).at("read", &path)?;
        // The segment's newest record was trimmed away, so the index is no guide to the next newest.
        if let (None, Some(later)) = (found, self.greatest_later) {
            self.timestamp = self.greatest_left(&opened).at("read", &path)?.max(later);
            found = self.scan(&opened, 0).at("read", &path)?;
        }
        Ok((found.map_or(Sought::TryFrom(opened.summary.end), Sought::Found), opened))
    }

    fn scan(&self, opened: &Opened, mut start: u32) -> io::Result<Option<Timed>> {
        let size = opened.summary.size;
        let mut cursor = Cursor::new(&*opened.file, size, READ_AHEAD_BYTES, Wait::Allowed);
        let may_have = |header: &Header| {
            header.max_timestamp() >= self.timestamp && header.last_offset() >= self.from
        };
        while let Some((position, header)) = cursor.find(start, may_have)? {
            if let found @ Some(_) = self.within(&header, cursor.records(position, &header)?)? {
                return Ok(found);
            }
            start = position + header.size() as u32;
        }
        Ok(None)
    }

    /// The greatest timestamp in the segment at or after `from`.
    fn greatest_left(&self, opened: &Opened) -> io::Result<i64> {
        let size = opened.summary.size;
        let mut cursor = Cursor::new(&*opened.file, size, READ_AHEAD_BYTES, Wait::Allowed);
        let (mut start, mut greatest) = (0, -1);
        while let Some((position, header)) =
            cursor.find(start, |it| it.last_offset() >= self.from)?
        {
            greatest = match header.base_offset() >= self.from && header.record_count() > 0 {
                true => greatest.max(header.max_timestamp()),
                false => {
                    let left = self.records(&header, cursor.records(position, &header)?)?;
                    left.iter().map(|record| record.timestamp).fold(greatest, i64::max)
                }
            };
            start = position + header.size() as u32;
        }
        Ok(greatest)
    }

    fn within(&self, header: &Header, records: &[u8]) -> io::Result<Option<Timed>> {
        Ok(self.records(header, records)?.into_iter().find(|it| it.timestamp >= self.timestamp))
    }

    /// The batch's records at or after `from`.
    fn records(&self, header: &Header, records: &[u8]) -> io::Result<Vec<Timed>> {
        let (codec, mut scratch) = (header.codec().ok_or(io::ErrorKind::Unsupported)?, Vec::new());
        // What the batch may decompress to was bounded when it was admitted.
        let plain = decompress(codec, records, i32::MAX as usize, &mut scratch)
            .map_err(io::Error::other)?;
        let timed = Records::new(plain).map_while(std::result::Result::ok).map(|record| Timed {
            offset: header.base_offset() + record.offset_delta.into(),
            timestamp: header.timestamp_at(record.timestamp_delta),
            leader_epoch: header.leader_epoch(),
        });
        Ok(timed.filter(|record| record.offset >= self.from).collect())
    }
}
