//! Each segment's size, and samples of its offsets, positions and times, for monitoring.

use std::path::{Path, PathBuf};

use penstock_core::Offset;

use super::Log;
use crate::segment;

const MAX_SAMPLES: usize = 64;

/// The offset and time at which a segment reached a size, by this node's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub offset: Offset,
    pub position: u32,
    pub wall_ms: i64,
}

#[derive(Clone, Debug)]
pub struct SegmentStats {
    pub base: Offset,
    pub end: Offset,
    pub size: u32,
    pub created_ms: i64,
    /// Samples of what this process has written, in order. They are densest at the segment's end.
    pub samples: Vec<Sample>,
}

impl SegmentStats {
    /// The path of the segment's `.log` file in the partition directory `dir`.
    pub fn path(&self, dir: &Path) -> PathBuf {
        segment::path(dir, self.base, segment::LOG)
    }
}

#[derive(Debug, Default)]
pub(super) struct Samples(Vec<Sample>);

impl Samples {
    /// Adds a sample if the segment has grown enough. A nearly empty log keeps no samples.
    pub fn add(&mut self, next: Sample) {
        let (position, wall_ms) = self.0.last().map_or((0, 0), |it| (it.position, it.wall_ms));
        let grown = next.position.saturating_sub(position);
        if grown < (64 << 10) + position / 64 && (grown < 4 << 10 || next.wall_ms < wall_ms + 1000)
        {
            return;
        }
        if self.0.len() == MAX_SAMPLES {
            // Drop the sample whose neighbours are closest, for their distance from the end.
            let loss = |at: &usize| {
                let (before, after) = (self.0[at - 1].position, self.0[at + 1].position);
                (u64::from(after - before) << 32) / u64::from(next.position - before)
            };
            let least = (1..MAX_SAMPLES - 1).min_by_key(loss).expect("there are many");
            self.0.remove(least);
        }
        self.0.push(next);
    }
}

impl Log {
    pub fn segment_stats(&self) -> Vec<SegmentStats> {
        let stats = self.segments.iter().map(|segment| SegmentStats {
            base: segment.summary.base,
            end: segment.summary.end,
            size: segment.summary.size,
            created_ms: segment.summary.created_ms,
            samples: segment.samples.0.clone(),
        });
        stats.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_stay_few_and_no_gap_is_wide_for_its_distance_from_the_end() {
        let mut samples = Samples::default();
        for second in 1..=100_000 {
            let position = second as u32 * 10_000;
            samples.add(Sample { offset: Offset(second), position, wall_ms: second * 1000 });
        }
        assert_eq!(samples.0.len(), MAX_SAMPLES);
        for pair in samples.0.windows(2) {
            let (gap, behind) = (pair[1].offset - pair[0].offset, 100_000 - pair[0].offset.0);
            assert!(gap == 1 || gap * 2 <= behind, "{pair:?}");
        }
    }
}
