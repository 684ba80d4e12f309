//! Measures the disk under a directory in unnamed files: with one blocking call at a time, and
//! through io_uring at each of several queue depths.

mod block;
mod blocking;
mod estimate;
mod fio;
mod job;
mod measurement;
mod order;
mod ring;
mod scratch;

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::statvfs::statvfs;
use penstock_client::units::show_size;
use penstock_host::check_interrupt;
use penstock_net::check_io_uring;

pub use estimate::Estimate;
use job::{APPEND, COLD_READ};
pub use job::{Access, Job, Mode, Pattern};
pub use measurement::Measurement;
use scratch::Scratch;

const MIB: u64 = 1 << 20;
const LONGEST_TIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub struct Plan {
    /// The most space that the files take.
    pub size_bytes: u64,
    /// The time limit of each job.
    pub time: Duration,
    /// The queue depths to sweep. None may be zero.
    pub queue_depths: Vec<u32>,
    /// Whether fio runs each job too, in alternation with this process.
    pub with_fio: bool,
}

impl Plan {
    pub fn jobs(&self) -> Vec<Job> {
        job::jobs(&self.queue_depths)
    }
}

/// A job's measurement, or why the job cannot run here.
pub type Outcome = Result<Measurement, String>;

#[derive(Debug)]
pub struct Profile {
    /// The file's size, which is below the limit if the disk could not write that much in time.
    pub file_bytes: u64,
    pub is_in_memory: bool,
    pub outcomes: Vec<(Job, Outcome)>,
    /// The interrupt or the failure that ended the profile early.
    pub error: Option<anyhow::Error>,
}

impl Profile {
    pub fn measurements(&self) -> impl Iterator<Item = (Job, &Measurement)> {
        self.outcomes.iter().filter_map(|(job, outcome)| Some((*job, outcome.as_ref().ok()?)))
    }

    /// How many bytes a job covers. The warm jobs use only what the cold read covered, since
    /// warming more would exceed the time limit.
    pub fn span_bytes(&self, job: Job) -> u64 {
        let warmed = self.measurement(COLD_READ).filter(|_| job.mode == Mode::Warm);
        warmed.map_or(self.file_bytes, |read| read.bytes)
    }

    fn measurement(&self, job: Job) -> Option<&Measurement> {
        self.measurements().find(|(other, _)| *other == job).map(|(_, measurement)| measurement)
    }
}

/// Runs every job, calling `starting` before each. Fails only if nothing was measured.
pub fn profile(dir: &Path, plan: &Plan, mut starting: impl FnMut(Job)) -> Result<Profile> {
    let file_bytes = check(dir, plan)?;
    if plan.with_fio {
        fio::check()?;
    }
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // A job that still lacks file descriptors is skipped, with that reason.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    let scratch = tempfile::tempfile_in(dir).map(|file| Scratch { file });
    let scratch = scratch.with_context(|| format!("cannot make a file in {}", dir.display()))?;
    let is_in_memory = scratch.is_in_memory()?;
    let mut profile = Profile { file_bytes, is_in_memory, outcomes: Vec::new(), error: None };
    let ended = plan.jobs().into_iter().try_for_each(|job| {
        starting(job);
        let outcome = match measure(dir, &scratch, job, profile.span_bytes(job), plan) {
            Ok(outcome) => outcome,
            Err(error) => {
                check_interrupt()?;
                return Err(error.context(format!("{job} failed in {}", dir.display())));
            }
        };
        if let (APPEND, Ok(written)) = (job, &outcome) {
            profile.file_bytes = written.bytes;
        }
        profile.outcomes.push((job, outcome));
        check_interrupt()
    });
    match ended {
        Err(error) if profile.outcomes.is_empty() => Err(error),
        ended => Ok(Profile { error: ended.err(), ..profile }),
    }
}

/// Checks the plan's limits, and returns the file size to use, rounded down to whole MiB.
fn check(dir: &Path, &Plan { size_bytes, time, .. }: &Plan) -> Result<u64> {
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

/// Runs a job on the first `span_bytes` of the scratch file or, for a sync, on new files.
fn measure(
    dir: &Path,
    scratch: &Scratch,
    job: Job,
    span_bytes: u64,
    plan: &Plan,
) -> Result<Outcome> {
    if let Some(depth) = job.queue_depth {
        if span_bytes / job.block_bytes() < depth.into() {
            return Ok(Err("the file has fewer blocks than the queue depth".into()));
        }
        if let Err(refusal) = check_io_uring() {
            return Ok(Err(refusal.to_string()));
        }
    }
    let files = match job.access {
        Access::Sync => (0..job.files()).map(|_| tempfile::tempfile_in(dir)).collect(),
        _ => scratch.file.try_clone().map(|file| vec![file]),
    };
    let files: Vec<File> = match files {
        Err(error) if error.raw_os_error() == Some(Errno::EMFILE as i32) => {
            return Ok(Err("it needs more files than ulimit -n allows".into()));
        }
        files => files?,
    };
    let span_bytes = span_bytes / files.len() as u64;
    let prepare = || {
        if job.access == Access::Sync || job == APPEND {
            files.iter().try_for_each(|file| file.set_len(0))?;
        }
        scratch.prepare(job, span_bytes)
    };
    let mut fio_bytes_per_second = None;
    if plan.with_fio && job != APPEND && prepare()?.is_ok() {
        fio_bytes_per_second = Some(fio::run(&files, job, span_bytes, plan.time)?);
    }
    if let Err(reason) = prepare()? {
        return Ok(Err(reason.into()));
    }
    let measurement = match job.queue_depth {
        None => blocking::run(&files[0], job, span_bytes, plan.time)?,
        Some(depth) => ring::run(&files, job, depth, span_bytes, plan.time)?,
    };
    // On a virtual machine, a second append can be twice as fast as the first, whose memory it
    // reuses. So fio appends second, which leaves the ingest estimate as it is without fio, and
    // writes the same amount, which later jobs need.
    if plan.with_fio && job == APPEND && prepare()?.is_ok() {
        match fio::run(&files, job, measurement.bytes, LONGEST_TIME) {
            Err(_) if check_interrupt().is_err() => {}
            rate => fio_bytes_per_second = Some(rate?),
        }
    }
    Ok(Ok(Measurement { fio_bytes_per_second, ..measurement }))
}
