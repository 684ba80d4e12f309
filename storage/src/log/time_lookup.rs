//! Finding the first record at or after a time.

use std::io;

use penstock_core::batch::{Header, Records, decompress};
use penstock_core::{LeaderEpoch, Offset};

use super::{Log, Opened, Opener};
use crate::segment::{self, Cursor, Wait};
use crate::{AtPath, Result};

const READ_AHEAD_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct TimeLookup {
    opener: Opener,
    timestamp: i64,
    start: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timed {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: LeaderEpoch,
}

impl Log {
    /// The greatest timestamp in the log, or -1.
    pub fn max_timestamp(&self) -> i64 {
        self.segments.iter().map(|segment| segment.summary.newest.0).max().unwrap_or(-1)
    }

    /// `None` if no record is that late.
    pub fn find_time(&self, timestamp: i64, interval_bytes: u32) -> Option<TimeLookup> {
        let timestamp = timestamp.max(0);
        let at = self.segments.iter().position(|segment| segment.summary.newest.0 >= timestamp)?;
        let (base, indexes) = (self.segments[at].summary.base, &self.segments[at].indexes);
        let start = indexes.as_ref().map(|indexes| indexes.position_before_time(base, timestamp));
        Some(TimeLookup { opener: self.opener(at, interval_bytes), timestamp, start })
    }
}

impl TimeLookup {
    pub fn run(self) -> Result<(Timed, Opened)> {
        let opened = self.opener.run()?;
        let loaded = (opened.indexes.as_ref())
            .map(|indexes| indexes.position_before_time(opened.summary.base, self.timestamp));
        let start = self.start.or(loaded).expect("the log or the opener has the indexes");
        let found = self.scan(&opened, start).at("read", &self.opener.path())?;
        Ok((found, opened))
    }

    fn scan(&self, opened: &Opened, start: u32) -> io::Result<Timed> {
        let size = opened.summary.size;
        let mut cursor = Cursor::new(&*opened.file, size, READ_AHEAD_BYTES, Wait::Allowed);
        let (position, header) = cursor
            .find(start, |header| header.max_timestamp() >= self.timestamp)?
            .ok_or_else(|| segment::damage(start, "no batch leads to the time"))?;
        let records = cursor.records(position, &header)?;
        self.within(&header, records)
            .ok_or_else(|| segment::damage(position, "no record has its batch's max timestamp"))
    }

    fn within(&self, header: &Header, records: &[u8]) -> Option<Timed> {
        let mut scratch = Vec::new();
        // What the batch may decompress to was bounded when it was admitted.
        let plain = decompress(header.codec()?, records, i32::MAX as usize, &mut scratch).ok()?;
        let mut timed =
            Records::new(plain).map_while(std::result::Result::ok).map(|record| Timed {
                offset: header.base_offset() + record.offset_delta.into(),
                timestamp: header.timestamp_at(record.timestamp_delta),
                leader_epoch: header.leader_epoch(),
            });
        timed.find(|record| record.timestamp >= self.timestamp)
    }
}
