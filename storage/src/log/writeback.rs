//! Schedules background I/O for a growing segment: preallocation ahead of its end, and writeback
//! behind it.

use std::ops::Range;

/// Writeback starts after this many bytes, which bounds the work left for a later fdatasync.
const WRITEBACK_BYTES: u32 = 64 << 20;
/// Each preallocation step is half the segment's size, between this and `LARGEST_STEP`.
pub(super) const SMALLEST_STEP: u32 = 1 << 20;
const LARGEST_STEP: u32 = 16 << 20;
/// A log that takes longer to fill one step gains too little from preallocation to get any.
const MAX_STEP_MS: u64 = 5000;

#[derive(Debug, Default)]
pub(super) struct Writeback {
    written_back: u32,
    /// Where the last step ends, whether or not it was allocated. `step_ms` is when it was taken.
    step_end: u32,
    step_ms: Option<i64>,
}

impl Writeback {
    /// Starts the schedule for a segment that already has `size` bytes.
    pub fn from(size: u32) -> Self {
        Self { written_back: size, ..Self::default() }
    }

    /// The bytes below `end` that are due for writeback.
    pub fn take_due(&mut self, end: u32) -> Option<Range<u64>> {
        (end - self.written_back >= WRITEBACK_BYTES)
            .then(|| std::mem::replace(&mut self.written_back, end).into()..end.into())
    }

    /// The bytes past `end` that are due to be allocated, in a segment that may grow to `limit`.
    pub fn allocation(&mut self, end: u32, limit: u32, wall_ms: i64) -> Option<Range<u64>> {
        let step = (end / 2).clamp(SMALLEST_STEP, LARGEST_STEP);
        if end + step / 4 < self.step_end {
            return None;
        }
        let start = self.step_end.max(end);
        self.step_end = start + step;
        let is_fast = self.step_ms.replace(wall_ms)?.abs_diff(wall_ms) <= MAX_STEP_MS;
        (is_fast && start < limit).then(|| start.into()..self.step_end.min(limit).into())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::sync::Arc;

    use penstock_config::TopicConfig;
    use penstock_core::batch::BatchBuilder;
    use penstock_core::{Codec, LeaderEpoch, Offset, TopicId, Uuid};

    use super::*;
    use crate::disk::RealDisk;
    use crate::log::Log;
    use crate::segment;

    const LIMIT: u32 = 200 << 20;

    /// Each allocation of a segment that is filled, with the segment's size at the time.
    fn allocations(bytes_per_ms: u32, limit: u32) -> Vec<(u64, Range<u64>)> {
        let mut writeback = Writeback::default();
        let allocate = |end: u32| {
            Some((end.into(), writeback.allocation(end, limit, (end / bytes_per_ms).into())?))
        };
        (1..=limit).step_by(10_000).filter_map(allocate).collect()
    }

    #[test]
    fn a_busy_segment_is_allocated_without_gaps_a_bounded_way_ahead() {
        let all = allocations(100_000, LIMIT);
        assert!(all.windows(2).all(|pair| pair[0].1.end == pair[1].1.start));
        assert_eq!(all.last().unwrap().1.end, u64::from(LIMIT));
        for (size, range) in all {
            assert!(size >= u64::from(SMALLEST_STEP / 2) && size < range.start);
            assert!(range.end - size <= (size * 5 / 8).clamp(5 << 18, 20 << 20));
        }
    }

    #[test]
    fn a_slow_or_small_segment_gets_no_allocation() {
        assert_eq!(allocations(100, LIMIT), []);
        assert_eq!(allocations(100_000, SMALLEST_STEP), []);
    }

    #[test]
    fn allocation_adds_nothing_to_a_files_size_and_a_roll_gives_its_blocks_back() {
        let root = tempfile::tempdir().unwrap();
        let (dir, config) = (root.path().join("events-0"), TopicConfig::default());
        let mut log = Log::open(
            Arc::new(RealDisk),
            &dir,
            TopicId(Uuid([7; 16])),
            &config,
            Default::default(),
        )
        .unwrap();
        let value = vec![7; 600_000];
        let batch = BatchBuilder::default().record(1, None, Some(&value)).build(Codec::None);
        let mut append = |wall_ms| {
            let mut batch = batch.clone();
            batch.header.assign(log.end(), LeaderEpoch(0));
            while let Some(work) = log.prepare(Some(&batch.header), &config, false, wall_ms) {
                log.prepared(work.run().unwrap());
            }
            log.stage(batch, &config, wall_ms);
            let mut write = log.begin_write(&config, false).unwrap();
            let has_allocated = write.take_allocation().map(|allocate| allocate()).is_some();
            let outcome = write.run();
            log.end_write(write, outcome).unwrap();
            has_allocated
        };
        let first = || segment::path(&dir, Offset(0), segment::LOG).metadata().unwrap();
        assert_eq!([0, 1, 2].map(&mut append), [false, false, true]);
        assert_eq!(first().size(), 3 * batch.size() as u64);
        append(2 * config.segment_ms);
        assert_eq!(first().size(), 3 * batch.size() as u64);
        assert!(first().blocks() * 512 < first().size() + u64::from(SMALLEST_STEP / 2));
    }
}
