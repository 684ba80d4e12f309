//! Treats one partition's segments as a single range of bytes, and finds which parts are cached.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat, geteuid};
use penstock_client::TopicPartition;
use penstock_host::residency::resident;

/// The kernel leaves small holes as it reclaims memory. One byte in this many may be uncached
/// within a cached tail.
const HOLE_SHARE: u64 = 100;
/// Rates are measured over this long.
pub(super) const RATE_WINDOW_MS: i64 = 60_000;
/// The window for a log that has had no write in the usual one, and so may be written in bursts.
const BURST_WINDOW_MS: i64 = 600_000;
/// An anchor that is this near a log's start was made by the log's first write.
const FIRST_WRITE_BYTES: u64 = 2 << 20;

/// How far, how much and how lately consumers have read a replica.
#[derive(Clone, Copy, Debug)]
pub struct Consumed {
    /// The highest offset from which a consumer was sent records.
    pub offset: i64,
    pub bytes: u64,
    /// When a consumer was last sent records.
    pub wall_ms: i64,
}

/// A position in a segment, with the offset there and the time when it was written.
#[derive(Clone, Copy, Debug)]
pub struct Anchor {
    pub position: u64,
    pub offset: Option<i64>,
    pub wall_ms: i64,
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub path: PathBuf,
    pub size: u64,
    /// Anchors in order of position, starting at position 0. The scan adds one for the segment's
    /// end, from the file's modification time.
    pub anchors: Vec<Anchor>,
    pub end_offset: Option<i64>,
}

/// A log's page cache residency. Positions count from the start of the first segment, and offsets
/// and times between anchors are estimates.
#[derive(Clone, Debug)]
pub struct ScannedLog {
    pub id: TopicPartition,
    /// Whether this replica is the leader. Only a running node knows.
    pub is_leader: Option<bool>,
    pub consumed: Option<Consumed>,
    pub size: u64,
    pub(super) resident: Vec<Range<u64>>,
    pub(super) anchors: Vec<Anchor>,
}

impl ScannedLog {
    /// Scans the segments' residency. Segments that have been deleted meanwhile are left out.
    pub fn scan(
        id: TopicPartition,
        is_leader: Option<bool>,
        consumed: Option<Consumed>,
        segments: &[Segment],
    ) -> Result<Self> {
        let mut log =
            Self { id, is_leader, consumed, size: 0, resident: Vec::new(), anchors: Vec::new() };
        for segment in segments.iter().filter(|segment| segment.size > 0) {
            let name = || format!("cannot look at {}", segment.path.display());
            match File::open(&segment.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => log.add(segment, &file.with_context(name)?).with_context(name)?,
            }
        }
        Ok(log)
    }

    fn add(&mut self, segment: &Segment, file: &File) -> Result<()> {
        let (metadata, user, start) = (file.metadata()?, geteuid(), self.size);
        ensure!(
            user.is_root()
                || metadata.uid() == user.as_raw()
                || faccessat(AT_FDCWD, &segment.path, AccessFlags::W_OK, AtFlags::AT_EACCESS)
                    .is_ok(),
            "the kernel tells what is cached only to those who own a file or may write it. Run this \
             as the broker's user, or as root"
        );
        for run in resident(file, 0..segment.size)? {
            match self.resident.last_mut() {
                Some(last) if last.end == start + run.start => last.end = start + run.end,
                _ => self.resident.push(start + run.start..start + run.end),
            }
        }
        let wall_ms =
            metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000);
        let end = Anchor { position: segment.size, offset: segment.end_offset, wall_ms };
        for anchor in segment.anchors.iter().chain([&end]) {
            let earliest = self.anchors.last().map_or(i64::MIN, |last| last.wall_ms);
            let (position, wall_ms) = (start + anchor.position, anchor.wall_ms.max(earliest));
            self.anchors.push(Anchor { position, wall_ms, ..*anchor });
        }
        self.size += segment.size;
        Ok(())
    }

    pub fn resident_bytes(&self) -> u64 {
        self.resident.iter().map(|run| run.end - run.start).sum()
    }

    pub(super) fn cached_bytes(&self, Range { start, end }: Range<u64>) -> u64 {
        let runs = &self.resident[self.resident.partition_point(|run| run.end <= start)..];
        let runs = runs.iter().take_while(|run| run.start < end);
        runs.map(|run| run.end.min(end).saturating_sub(run.start.max(start))).sum()
    }

    /// Whether consumers read this replica: a leader, or a follower that has lately served one.
    pub(super) fn serves_consumers(&self, now_ms: i64) -> bool {
        self.is_leader == Some(true)
            || self.consumed.is_some_and(|consumed| now_ms - consumed.wall_ms <= RATE_WINDOW_MS)
    }

    /// How many offsets the log has from `offset` on.
    pub(super) fn lag_records(&self, offset: i64) -> u64 {
        let end = self.anchors.last().and_then(|anchor| anchor.offset);
        end.map_or(0, |end| end.saturating_sub(offset).max(0) as u64)
    }

    /// The mean size of the records from `offset` on, or of all records if there are none such.
    pub(super) fn record_bytes_from(&self, offset: i64) -> f64 {
        let start = self.anchors.first().and_then(|anchor| anchor.offset).unwrap_or(0);
        let from = if self.lag_records(offset) > 0 { offset.max(start) } else { start };
        (self.size - self.position_of(from)) as f64 / self.lag_records(from).max(1) as f64
    }

    /// The bytes written each second lately.
    pub(super) fn write_rate(&self, now_ms: i64) -> f64 {
        let began_ms = match self.anchors[..] {
            [_, first, _, ..] if first.position <= FIRST_WRITE_BYTES => first.wall_ms,
            [created, ..] => created.wall_ms,
            [] => return 0.0,
        };
        let mut rates = [RATE_WINDOW_MS, BURST_WINDOW_MS].into_iter().map(|window_ms| {
            let since_ms = began_ms.max(now_ms - window_ms);
            (self.size - self.position_at(since_ms)) as f64 * 1e3
                / (now_ms - since_ms).max(1000) as f64
        });
        rates.find(|rate| *rate > 0.0).unwrap_or(0.0)
    }

    /// The position where the cached tail begins. A consumer past this position reads almost
    /// nothing from the disk.
    pub(super) fn tail_start(&self) -> u64 {
        let (mut tail_start, mut cached) = (self.size, 0);
        for run in self.resident.iter().rev() {
            let tail = self.size - run.start;
            cached += run.end - run.start;
            if (tail - cached) * HOLE_SHARE <= tail {
                tail_start = run.start;
            }
        }
        tail_start
    }

    /// Divides the log into `cells` equal parts, and returns the cached fraction of each.
    pub(super) fn strip(&self, cells: u64) -> Vec<f64> {
        let cell = |index: u64| {
            let (start, end) = (self.size * index / cells, self.size * (index + 1) / cells);
            let end = end.max(start + 1);
            let cached = self.cached_bytes(start..end);
            // Rounding never makes a partly cached cell look wholly cached or wholly uncached.
            match (cached * 100 + (end - start) / 2) / (end - start) {
                _ if cached == 0 || cached == end - start => cached.min(1) as f64,
                percent => percent.clamp(1, 99) as f64 / 100.0,
            }
        };
        (0..cells).filter(|_| self.size > 0).map(cell).collect()
    }

    pub(super) fn written_ms(&self, position: u64) -> Option<i64> {
        self.interpolate(position as i64, |it| it.position as i64, |it| it.wall_ms)
    }

    /// A time by which the record at `offset` had certainly been written, if it has been.
    pub(super) fn written_by_ms(&self, offset: i64) -> Option<i64> {
        let next = self.anchors.partition_point(|anchor| anchor.offset <= Some(offset));
        Some(self.anchors.get(next)?.wall_ms)
    }

    /// The log's size at a time.
    pub(super) fn position_at(&self, wall_ms: i64) -> u64 {
        self.interpolate(wall_ms, |it| it.wall_ms, |it| it.position as i64).unwrap_or(0) as u64
    }

    /// The position of an offset, in a log that a running node has scanned.
    pub(super) fn position_of(&self, offset: i64) -> u64 {
        let offset_of = |anchor: &Anchor| anchor.offset.unwrap_or(0);
        self.interpolate(offset, offset_of, |it| it.position as i64).unwrap_or(0) as u64
    }

    /// Interpolates linearly between the anchors, whose `x` must not fall. Outside their range the
    /// nearest anchor applies, and among anchors with the same `x` the last applies.
    fn interpolate(&self, at: i64, x: fn(&Anchor) -> i64, y: fn(&Anchor) -> i64) -> Option<i64> {
        let (before, after) = self.anchors.split_at(self.anchors.partition_point(|it| x(it) <= at));
        let Some((last, next)) = before.last().zip(after.first()) else {
            return before.last().or(after.first()).map(y);
        };
        let span = |of: fn(&Anchor) -> i64| i128::from(of(next)) - i128::from(of(last));
        let along = span(y) * (i128::from(at) - i128::from(x(last))) / span(x).max(1);
        Some(y(last).saturating_add(along as i64))
    }
}

#[cfg(test)]
impl ScannedLog {
    /// A log with one byte for each offset, written at one byte a millisecond, with an anchor
    /// every second.
    pub(super) fn example(size: u64, resident: &[Range<u64>]) -> Self {
        let anchor = |at: u64| Anchor { position: at, offset: Some(at as i64), wall_ms: at as i64 };
        let (id, anchors) = (
            TopicPartition::new("logs", 0),
            (0..size).step_by(1000).chain([size]).map(anchor).collect(),
        );
        Self { id, is_leader: Some(true), consumed: None, size, resident: resident.into(), anchors }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_write_rate_is_that_of_the_last_minute_or_else_of_the_last_ten() {
        let log = ScannedLog::example(300_000, &[]);
        let rates =
            [300_000, 330_000, 600_000, 900_000].map(|now_ms| log.write_rate(now_ms).round());
        assert_eq!(rates, [1000.0, 500.0, 499.0, 0.0]);
        assert_eq!(ScannedLog::example(20_000, &[]).write_rate(20_000), 1000.0);
    }

    #[test]
    fn the_tail_spans_small_holes_and_ends_at_a_large_one() {
        let log = ScannedLog::example(10_000, &[0..1000, 4000..6000, 6020..10_000]);
        assert_eq!(log.tail_start(), 4000);
        assert_eq!(ScannedLog::example(10_000, &[0..9900, 9950..10_000]).tail_start(), 0);
        assert_eq!(log.strip(5), [0.5, 0.0, 1.0, 0.99, 1.0]);
        assert_eq!(ScannedLog::example(10_000, &[0..10, 20..9000]).tail_start(), 10_000);
    }
}
