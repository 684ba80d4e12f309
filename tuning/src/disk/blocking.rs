//! The timed loop of a job that makes one blocking call at a time.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use super::block::Block;
use super::job::{Access, Job};
use super::measurement::{Measurement, Recorder};
use super::order::offsets;

/// Runs a job until its pass or its time ends, but for at least one operation. Of an append and
/// its fdatasync, only the fdatasync is timed.
pub fn run(file: &File, job: Job, span_bytes: u64, time: Duration) -> io::Result<Measurement> {
    let (mut block, sync_interval) = (Block::random(job.block_bytes()), job.sync_interval());
    let mut recorder = Recorder::start(time)?;
    for offset in offsets(job, span_bytes) {
        if job.access != Access::Read {
            block.make_unique();
        }
        let bytes = block.bytes();
        if job.access == Access::Sync {
            file.write_all_at(bytes, offset)?;
        }
        let before = Instant::now();
        match job.access {
            Access::Read => file.read_exact_at(bytes, offset)?,
            Access::Write => file.write_all_at(bytes, offset)?,
            Access::Sync => file.sync_data()?,
        }
        let mut now = Instant::now();
        recorder.record(now - before)?;
        let is_due = |writes| recorder.operations().is_multiple_of(writes);
        if job.access == Access::Write && sync_interval.is_some_and(is_due) {
            file.sync_data()?;
            now = Instant::now();
        }
        if recorder.is_over(now) {
            break;
        }
    }
    if sync_interval.is_some() {
        file.sync_data()?;
    }
    recorder.finish(job.block_bytes())
}
