//! The disk measurements, and the equivalent fio options for each.

use std::fmt;

use Access::{Read, Sync, Write};
use Mode::{Buffered, Cold, Direct, Warm};
use Pattern::{Random, Sequential};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// An append followed by an fdatasync.
    Sync,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Sequential,
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Writes through the page cache.
    Buffered,
    /// Bypasses the page cache with `O_DIRECT`.
    Direct,
    /// Reads through a page cache that has none of the file.
    Cold,
    /// Reads from a page cache that has the whole file.
    Warm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    pub access: Access,
    pub pattern: Pattern,
    pub mode: Mode,
    /// How many requests io_uring keeps in flight. `None` means one blocking call at a time.
    pub queue_depth: Option<u32>,
}

const fn job(access: Access, pattern: Pattern, mode: Mode) -> Job {
    Job { access, pattern, mode, queue_depth: None }
}

pub const FDATASYNC: Job = job(Sync, Sequential, Buffered);
/// The buffered write that creates the file.
pub const APPEND: Job = job(Write, Sequential, Buffered);
pub const DIRECT_WRITE: Job = job(Write, Sequential, Direct);
pub const COLD_READ: Job = job(Read, Sequential, Cold);

/// The jobs, in the order that they run. The syncs have files of their own, which are gone before
/// `APPEND` takes its space. The cold read warms the cache for the warm reads.
pub fn jobs(queue_depths: &[u32]) -> Vec<Job> {
    let sweep = |job| queue_depths.iter().map(move |it| Job { queue_depth: Some(*it), ..job });
    let blocking = [
        APPEND,
        DIRECT_WRITE,
        COLD_READ,
        job(Read, Sequential, Warm),
        job(Read, Random, Warm),
        job(Read, Random, Cold),
        job(Read, Sequential, Direct),
        job(Read, Random, Direct),
        job(Write, Random, Buffered),
        job(Write, Random, Direct),
    ];
    let swept = [
        DIRECT_WRITE,
        job(Read, Sequential, Direct),
        job(Read, Random, Direct),
        job(Write, Random, Direct),
    ];
    let syncs = [FDATASYNC].into_iter().chain(sweep(FDATASYNC));
    syncs.chain(blocking).chain(swept.into_iter().flat_map(sweep)).collect()
}

impl Job {
    /// The job's name, such as `read-random-cold`. The steps of a sweep share one.
    pub fn id(&self) -> String {
        match (self.access, self.queue_depth) {
            (Sync, None) => "fdatasync".into(),
            (Sync, Some(_)) => "append-fdatasync".into(),
            (access, _) => format!("{access:?}-{:?}-{:?}", self.pattern, self.mode).to_lowercase(),
        }
    }

    /// Whether this job is `other`, at any queue depth through io_uring.
    pub fn is_sweep_of(&self, other: Job) -> bool {
        self.queue_depth.is_some() && Job { queue_depth: other.queue_depth, ..*self } == other
    }

    /// A sweep's sequential blocks are 128 KiB, as in drives' data sheets. The kernel splits a
    /// larger block into several requests, which would deepen the device's queue.
    pub fn block_bytes(&self) -> u64 {
        match (self.access, self.pattern, self.queue_depth) {
            (Sync, ..) | (_, Random, _) => 4096,
            (_, Sequential, Some(_)) => 128 << 10,
            (_, Sequential, None) => 1 << 20,
        }
    }

    /// How many files the job uses. Like a partition's log, a file has one sync in flight at most.
    pub fn files(&self) -> u32 {
        if self.access == Sync { self.queue_depth.unwrap_or(1) } else { 1 }
    }

    /// Whether the job starts again at the file's end, since one pass would be too quick to time.
    pub(super) fn repeats(&self) -> bool {
        self.mode == Warm || (self.mode == Direct && self.queue_depth.is_some())
    }

    /// How many writes share an fdatasync. Without syncs, a buffered write would measure only
    /// memory, and leave dirty pages that take an unbounded time to write back.
    pub(super) fn sync_interval(&self) -> Option<u64> {
        (self.mode == Buffered).then_some(match (self.access, self.pattern) {
            (Sync, _) => 1,
            (_, Sequential) => 64,
            (_, Random) => 256,
        })
    }

    /// The options that make fio do the same, apart from the files' place, their size and the time.
    pub fn fio_options(&self) -> String {
        match self.files() {
            1 => self.fio_options_per_file(),
            files => format!("{} --numjobs={files} --group_reporting", self.fio_options_per_file()),
        }
    }

    pub(super) fn fio_options_per_file(&self) -> String {
        let is_random = self.pattern == Random;
        let order = if is_random { "rand" } else { "" };
        let verb = if self.access == Read { "read" } else { "write" };
        let mode = match (self.mode, self.sync_interval(), self.queue_depth) {
            (_, Some(writes), _) => format!("--fdatasync={writes} --end_fsync=1"),
            (Direct, _, None) => "--direct=1".into(),
            (Direct, _, Some(depth)) => format!(
                "--direct=1 --time_based --ioengine=io_uring --iodepth={depth} \
                 --iodepth_batch_submit={depth} --iodepth_batch_complete_max={depth}"
            ),
            (Warm, ..) => "--invalidate=0 --time_based".into(),
            _ => "--invalidate=1".into(),
        };
        let (kib, hint) = (self.block_bytes() >> 10, if is_random { "random" } else { "0" });
        format!("--rw={order}{verb} --bs={kib}k --fadvise_hint={hint} {mode}")
    }
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.id())?;
        self.queue_depth.map_or(Ok(()), |depth| write!(formatter, " at queue depth {depth}"))
    }
}
