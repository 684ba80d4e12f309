//! What a disk's measurements mean for a broker.

use super::job::{APPEND, COLD_READ, DIRECT_WRITE, FDATASYNC};
use super::{Measurement, Profile};

/// A figure is `None` if the profile lacks its measurement.
#[derive(Debug)]
pub struct Estimate<'a> {
    /// The rate of appends that are synced as they go. The job copies and syncs in turn, where a
    /// broker does both at once.
    pub ingest_bytes_per_second: Option<f64>,
    /// The fastest sequential write of any kind, which is the most that writeback can reach.
    pub peak_ingest_bytes_per_second: Option<f64>,
    /// The rate at which a consumer reads what has left the page cache.
    pub cold_read_bytes_per_second: Option<f64>,
    /// What `flush.messages=1` adds to a produce, for each number of partitions that sync at once,
    /// in ascending order.
    pub flushes: Vec<(u32, &'a Measurement)>,
}

impl<'a> Estimate<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let rate = |job| profile.measurement(job).map(Measurement::bytes_per_second);
        let writes = profile.measurements().filter(|(job, _)| {
            [APPEND, DIRECT_WRITE].contains(job) || job.is_sweep_of(DIRECT_WRITE)
        });
        let syncs = profile.measurements().filter(|(job, _)| job.is_sweep_of(FDATASYNC));
        let mut flushes: Vec<_> = syncs.map(|(job, sync)| (job.files(), sync)).collect();
        if flushes.iter().all(|(partitions, _)| *partitions != 1) {
            flushes.extend(profile.measurement(FDATASYNC).map(|sync| (1, sync)));
        }
        flushes.sort_by_key(|(partitions, _)| *partitions);
        Self {
            ingest_bytes_per_second: rate(APPEND),
            peak_ingest_bytes_per_second: writes
                .map(|(_, write)| write.bytes_per_second())
                .reduce(f64::max),
            cold_read_bytes_per_second: rate(COLD_READ),
            flushes,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::disk::{Job, Pattern};

    fn at(job: Job, depth: u32) -> Job {
        Job { queue_depth: Some(depth), ..job }
    }

    /// A profile whose jobs each moved the given bytes in two seconds.
    fn profile(jobs: &[(Job, u64)]) -> Profile {
        let elapsed = Duration::from_secs(2);
        let outcomes = jobs
            .iter()
            .map(|&(job, bytes)| (job, Ok(Measurement { bytes, elapsed, ..Default::default() })));
        Profile { file_bytes: 0, is_in_memory: false, outcomes: outcomes.collect(), error: None }
    }

    fn flushes(profile: &Profile) -> Vec<(u32, u64)> {
        Estimate::of(profile).flushes.iter().map(|(count, sync)| (*count, sync.bytes)).collect()
    }

    #[test]
    fn the_peak_is_the_fastest_sequential_write() {
        let profile = profile(&[
            (APPEND, 200),
            (at(DIRECT_WRITE, 4), 600),
            (at(DIRECT_WRITE, 16), 500),
            (at(Job { pattern: Pattern::Random, ..DIRECT_WRITE }, 4), 900),
            (COLD_READ, 800),
        ]);
        let estimate = Estimate::of(&profile);
        assert_eq!(estimate.ingest_bytes_per_second, Some(100.0));
        assert_eq!(estimate.peak_ingest_bytes_per_second, Some(300.0));
        assert_eq!(estimate.cold_read_bytes_per_second, Some(400.0));
    }

    #[test]
    fn the_blocking_sync_stands_for_one_partition_only_if_the_sweep_has_none() {
        let (blocking, one, four) = ((FDATASYNC, 1), (at(FDATASYNC, 1), 2), (at(FDATASYNC, 4), 3));
        assert_eq!(flushes(&profile(&[blocking, one, four])), [(1, 2), (4, 3)]);
        assert_eq!(flushes(&profile(&[blocking, four])), [(1, 1), (4, 3)]);
        assert_eq!(flushes(&profile(&[])), []);
    }
}
