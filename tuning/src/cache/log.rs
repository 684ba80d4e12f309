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
    pub size: u64,
    pub(super) resident: Vec<Range<u64>>,
    pub(super) anchors: Vec<Anchor>,
}

impl ScannedLog {
    /// Scans the segments' residency. Segments that have been deleted meanwhile are left out.
    pub fn scan(id: TopicPartition, is_leader: Option<bool>, segments: &[Segment]) -> Result<Self> {
        let mut log = Self { id, is_leader, size: 0, resident: Vec::new(), anchors: Vec::new() };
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

    /// The first offset and the end offset of the log's files, where they are known.
    pub(crate) fn offsets(&self) -> (Option<i64>, Option<i64>) {
        let offset = |anchor: Option<&Anchor>| anchor?.offset;
        (offset(self.anchors.first()), offset(self.anchors.last()))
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
            let runs = &self.resident[self.resident.partition_point(|run| run.end <= start)..];
            let runs = runs.iter().take_while(|run| run.start < end);
            let cached: u64 = runs.map(|run| run.end.min(end) - run.start.max(start)).sum();
            // Rounding never makes a partly cached cell look wholly cached or wholly uncached.
            match (cached * 100 + (end - start) / 2) / (end - start) {
                _ if cached == 0 || cached == end - start => cached.min(1) as f64,
                percent => percent.clamp(1, 99) as f64 / 100.0,
            }
        };
        (0..cells).filter(|_| self.size > 0).map(cell).collect()
    }

    pub(super) fn written_ms(&self, position: u64) -> Option<i64> {
        let points = self.anchors.iter().map(|it| (it.position as f64, it.wall_ms as f64));
        Some(interpolate(points, position as f64)? as i64)
    }

    pub(super) fn position_of(&self, offset: i64) -> u64 {
        let points =
            self.anchors.iter().filter_map(|it| Some((it.offset? as f64, it.position as f64)));
        interpolate(points, offset as f64).map_or(self.size, |position| position as u64)
    }
}

/// Interpolates linearly between points sorted by x. Outside their range the nearest point applies,
/// and among points with the same x the last applies.
fn interpolate(points: impl Iterator<Item = (f64, f64)>, x: f64) -> Option<f64> {
    let mut before = None;
    for (next_x, next_y) in points {
        if next_x > x {
            let (last_x, last_y) = before.unwrap_or((x, next_y));
            return Some(last_y + (next_y - last_y) * (x - last_x) / (next_x - last_x));
        }
        before = Some((next_x, next_y));
    }
    before.map(|(_, y)| y)
}

#[cfg(test)]
impl ScannedLog {
    /// A log with one byte for each offset, written at one byte a millisecond.
    pub(super) fn example(size: u64, resident: &[Range<u64>]) -> Self {
        let anchor = |at: u64| Anchor { position: at, offset: Some(at as i64), wall_ms: at as i64 };
        let (id, anchors) = (TopicPartition::new("logs", 0), vec![anchor(0), anchor(size)]);
        Self { id, is_leader: Some(true), size, resident: resident.into(), anchors }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_spans_small_holes_and_ends_at_a_large_one() {
        let log = ScannedLog::example(10_000, &[0..1000, 4000..6000, 6020..10_000]);
        assert_eq!(log.tail_start(), 4000);
        assert_eq!(ScannedLog::example(10_000, &[0..9900, 9950..10_000]).tail_start(), 0);
        assert_eq!(log.strip(5), [0.5, 0.0, 1.0, 0.99, 1.0]);
        assert_eq!(ScannedLog::example(10_000, &[0..10, 20..9000]).tail_start(), 10_000);
    }
}
