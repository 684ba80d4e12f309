//! Finding the first record at or after a time.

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
        let mut lookup =
            TimeLookup { opener: self.opener(at, interval_bytes), timestamp, from, start: None };
        lookup.start = self.segments[at].indexes.as_ref().map(|indexes| lookup.start_in(indexes));
        Some(lookup)
    }
}

impl TimeLookup {
    fn start_in(&self, indexes: &Indexes) -> u32 {
        let base = self.opener.summary.base;
        indexes
            .position_before_time(base, self.timestamp)
            .max(indexes.position_before(base, self.from))
    }

    pub fn run(self) -> Result<(Sought, Opened)> {
        let opened = self.opener.run()?;
        let loaded = opened.indexes.as_ref().map(|indexes| self.start_in(indexes));
        let start = self.start.or(loaded).expect("the log or the opener has the indexes");
        let found = self.scan(&opened, start).at("read", &self.opener.path())?;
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

    fn within(&self, header: &Header, records: &[u8]) -> io::Result<Option<Timed>> {
        let (codec, mut scratch) = (header.codec().ok_or(io::ErrorKind::Unsupported)?, Vec::new());
        // What the batch may decompress to was bounded when it was admitted.
        let plain = decompress(codec, records, i32::MAX as usize, &mut scratch)
            .map_err(io::Error::other)?;
        let mut timed =
            Records::new(plain).map_while(std::result::Result::ok).map(|record| Timed {
                offset: header.base_offset() + record.offset_delta.into(),
                timestamp: header.timestamp_at(record.timestamp_delta),
                leader_epoch: header.leader_epoch(),
            });
        Ok(timed.find(|record| record.timestamp >= self.timestamp && record.offset >= self.from))
    }
}
