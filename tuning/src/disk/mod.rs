//! Measures the disk under a directory, with one request at a time, in one unnamed file.

mod job;
mod order;
mod run;
mod scratch;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statvfs::statvfs;
use penstock_client::units::show_size;

pub use job::{Access, JOBS, Job, Mode, Pattern};
pub use run::Measurement;
use scratch::Scratch;

const MIB: u64 = 1 << 20;
const LONGEST_TIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The file's maximum size.
    pub size_bytes: u64,
    /// The time limit of each job.
    pub time: Duration,
}

#[derive(Debug)]
pub struct Profile {
    /// The file's size, which is below the limit if the disk could not write that much in time.
    pub file_bytes: u64,
    /// Each job's measurement, or why the job cannot run on this filesystem.
    pub measurements: Vec<(&'static Job, Result<Measurement, String>)>,
}

/// Runs every job, calling `starting` before each.
pub fn profile(dir: &Path, limits: Limits, mut starting: impl FnMut(&Job)) -> Result<Profile> {
    let size_bytes = check(dir, limits)?;
    let scratch = tempfile::tempfile_in(dir).map(|file| Scratch { file });
    let scratch = scratch.with_context(|| format!("cannot make a file in {}", dir.display()))?;
    let (mut file_bytes, mut warm_bytes, mut measurements) = (size_bytes, size_bytes, Vec::new());
    for job in &JOBS {
        starting(job);
        let span_bytes = if job.mode == Mode::Warm { warm_bytes } else { file_bytes };
        let measurement = measure(&scratch, job, span_bytes, limits.time);
        let measurement =
            measurement.with_context(|| format!("{} failed in {}", job.id(), dir.display()))?;
        match (job.access, job.pattern, job.mode, &measurement) {
            (Access::Write, Pattern::Sequential, Mode::Buffered, Ok(written)) => {
                (file_bytes, warm_bytes) = (written.bytes, written.bytes);
            }
            // The warm jobs use only what the cold read covered, since warming more would exceed
            // the time limit.
            (Access::Read, Pattern::Sequential, Mode::Cold, Ok(read)) => warm_bytes = read.bytes,
            _ => {}
        }
        measurements.push((job, measurement));
    }
    Ok(Profile { file_bytes, measurements })
}

/// Checks the limits, and returns the file size to use, rounded down to whole MiB.
fn check(dir: &Path, Limits { size_bytes, time }: Limits) -> Result<u64> {
    ensure!(size_bytes >= MIB, "--size must be at least 1MiB");
    ensure!(!time.is_zero() && time <= LONGEST_TIME, "--duration must be above 0 and at most 1h");
    let space = statvfs(dir).map_err(std::io::Error::from);
    let space = space.with_context(|| format!("cannot examine {}", dir.display()))?;
    let free = space.blocks_available().saturating_mul(space.fragment_size());
    let size = show_size(size_bytes);
    // Leave half of the free space, since a node may be writing to the same disk.
    ensure!(
        size_bytes <= free / 2,
        "{size} is over half of the {} free in {}. Give a smaller --size",
        show_size(free),
        dir.display()
    );
    let (most, _) = getrlimit(Resource::RLIMIT_FSIZE).context("cannot read ulimit -f")?;
    ensure!(size_bytes <= most, "{size} is over the {} that ulimit -f allows", show_size(most));
    Ok(size_bytes / MIB * MIB)
}

/// Puts the file in the cache state that the job needs, verifies that state, and runs the job.
fn measure(
    scratch: &Scratch,
    job: &Job,
    span_bytes: u64,
    time: Duration,
) -> Result<Result<Measurement, String>> {
    let refuse = |reason: &str| Ok(Err(reason.into()));
    if let (Mode::Direct | Mode::Cold, Some(reason)) = (job.mode, scratch.own_cache()?) {
        return refuse(reason);
    }
    if !scratch.set_direct(job.mode == Mode::Direct)? {
        return refuse("the filesystem has no O_DIRECT");
    }
    if job.mode != Mode::Warm {
        scratch.evict()?;
    }
    match job.mode {
        Mode::Cold if scratch.cached_share(span_bytes)? > 0.01 => {
            return refuse("the file's pages cannot be evicted");
        }
        Mode::Warm
            if scratch.own_cache()?.is_none() && scratch.cached_share(span_bytes)? < 0.99 =>
        {
            return refuse("the file does not stay in the page cache. Give a smaller --size");
        }
        _ => {}
    }
    let measurement = run::run(scratch, job, span_bytes, time)?;
    if job.access == Access::Sync {
        scratch.file.set_len(0)?;
    }
    Ok(Ok(measurement))
}
