//! The timed loop of one job.

use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::job::{Access, Job, Mode, Pattern};
use super::order::shuffled;
use super::scratch::Scratch;

/// The buffer alignment that `O_DIRECT` needs on any common device.
const ALIGNMENT: usize = 4096;

#[derive(Clone, Debug)]
pub struct Measurement {
    pub operations: u64,
    pub bytes: u64,
    /// The total time, including the syncs of buffered writes.
    pub elapsed: Duration,
    pub p50: Duration,
    pub p99: Duration,
    pub max: Duration,
}

impl Measurement {
    pub fn bytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.elapsed.as_secs_f64()
    }

    pub fn operations_per_second(&self) -> f64 {
        self.operations as f64 / self.elapsed.as_secs_f64()
    }
}

/// The offsets of one pass over the file. A warm pass is too quick to time, so it repeats.
fn offsets(job: &Job, span_bytes: u64) -> impl Iterator<Item = u64> {
    let (count, passes) =
        (span_bytes / job.block_bytes(), if job.mode == Mode::Warm { u64::MAX } else { 1 });
    let blocks = (0..passes).flat_map(move |_| -> Box<dyn Iterator<Item = u64>> {
        match job.pattern {
            Pattern::Sequential => Box::new(0..count),
            Pattern::Random => Box::new(shuffled(count, fastrand::u64(..))),
        }
    });
    blocks.map(|block| block * job.block_bytes())
}

/// Runs a job until its pass or its time ends, but for at least one operation.
pub fn run(
    scratch: &Scratch,
    job: &Job,
    span_bytes: u64,
    time: Duration,
) -> io::Result<Measurement> {
    let (file, block_bytes) = (&scratch.file, job.block_bytes() as usize);
    let mut memory = vec![0; block_bytes + ALIGNMENT];
    fastrand::fill(&mut memory);
    let skip = memory.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    let block = &mut memory[skip..][..block_bytes];
    let mut latencies = Histogram::<u64>::new(3).expect("three digits are within its range");
    let (mut operations, sync_interval) = (0u64, job.sync_interval());
    scratch.expect(job.pattern)?;

    let start = Instant::now();
    for offset in offsets(job, span_bytes) {
        if job.access != Access::Read {
            // Every page is made unique, so that no storage layer can deduplicate the writes.
            block.chunks_mut(ALIGNMENT).for_each(|page| fastrand::fill(&mut page[..8]));
        }
        if job.access == Access::Sync {
            file.write_all_at(block, offset)?;
        }
        let before = Instant::now();
        match job.access {
            Access::Read => file.read_exact_at(block, offset)?,
            Access::Write => file.write_all_at(block, offset)?,
            Access::Sync => file.sync_data()?,
        }
        let mut now = Instant::now();
        latencies.record((now - before).as_nanos() as u64).map_err(io::Error::other)?;
        operations += 1;
        if job.access == Access::Write && sync_interval.is_some_and(|n| operations % n == 0) {
            file.sync_data()?;
            now = Instant::now();
        }
        if now - start >= time {
            break;
        }
    }
    if sync_interval.is_some() {
        file.sync_data()?;
    }
    let elapsed = start.elapsed();

    let [p50, p99, max] =
        [0.5, 0.99, 1.0].map(|share| Duration::from_nanos(latencies.value_at_quantile(share)));
    Ok(Measurement { operations, bytes: operations * job.block_bytes(), elapsed, p50, p99, max })
}
