//! Measures a directory's disk, one request at a time, in one file that has no name.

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
pub use run::Figure;
use scratch::Scratch;

const MIB: u64 = 1 << 20;
const LONGEST_TIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most that the file holds at any moment.
    pub size_bytes: u64,
    /// For each job.
    pub time: Duration,
}

#[derive(Debug)]
pub struct Profile {
    /// Less than the limit if the disk could not write that much in time.
    pub file_bytes: u64,
    /// Each job's figure, or why this filesystem has none.
    pub figures: Vec<(&'static Job, Result<Figure, String>)>,
}

/// Runs every job, calling `starting` before each.
pub fn profile(dir: &Path, limits: Limits, mut starting: impl FnMut(&Job)) -> Result<Profile> {
    let size_bytes = check(dir, limits)?;
    let scratch = Scratch::create(dir);
    let scratch = scratch.with_context(|| format!("cannot make a file in {}", dir.display()))?;
    let (mut file_bytes, mut warm_bytes, mut figures) = (size_bytes, size_bytes, Vec::new());
    for job in &JOBS {
        starting(job);
        let span_bytes = if job.mode == Mode::Warm { warm_bytes } else { file_bytes };
        let figure = measure(&scratch, job, span_bytes, limits.time);
        let figure = figure.with_context(|| format!("{} failed in {}", job.id(), dir.display()))?;
        match (job.access, job.pattern, job.mode, &figure) {
            (Access::Write, Pattern::Sequential, Mode::Buffered, Ok(written)) => {
                (file_bytes, warm_bytes) = (written.bytes, written.bytes);
            }
            // Warming more than this would take more than the time allowed.
            (Access::Read, Pattern::Sequential, Mode::Cold, Ok(read)) => warm_bytes = read.bytes,
            _ => {}
        }
        figures.push((job, figure));
    }
    Ok(Profile { file_bytes, figures })
}

/// The size to use, in whole MiB.
fn check(dir: &Path, Limits { size_bytes, time }: Limits) -> Result<u64> {
    ensure!(size_bytes >= MIB, "--size must be at least 1MiB");
    ensure!(!time.is_zero() && time <= LONGEST_TIME, "--duration must be above 0 and at most 1h");
    let space = statvfs(dir).map_err(std::io::Error::from);
    let space = space.with_context(|| format!("cannot examine {}", dir.display()))?;
    let free = space.blocks_available().saturating_mul(space.fragment_size());
    let size = show_size(size_bytes);
    // A node may be writing to the same disk.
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

/// Puts the file in the state that the job's name claims, and checks that it is, before running it.
fn measure(
    scratch: &Scratch,
    job: &Job,
    span_bytes: u64,
    time: Duration,
) -> Result<Result<Figure, String>> {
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
    let figure = run::run(scratch, job, span_bytes, time)?;
    if job.access == Access::Sync {
        scratch.file.set_len(0)?;
    }
    Ok(Ok(figure))
}
