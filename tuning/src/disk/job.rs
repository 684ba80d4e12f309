//! The disk measurements, and the equivalent fio options for each.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// An append followed by an fdatasync. Only the fdatasync is timed.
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

#[derive(Debug)]
pub struct Job {
    pub access: Access,
    pub pattern: Pattern,
    pub mode: Mode,
}

/// The jobs, in the order that they run: the first write creates the file, and the cold read warms
/// the cache.
pub static JOBS: [Job; 11] = {
    use Access::*;
    use Mode::*;
    use Pattern::*;
    const fn job(access: Access, pattern: Pattern, mode: Mode) -> Job {
        Job { access, pattern, mode }
    }
    [
        job(Sync, Sequential, Buffered),
        job(Write, Sequential, Buffered),
        job(Write, Sequential, Direct),
        job(Read, Sequential, Cold),
        job(Read, Sequential, Warm),
        job(Read, Random, Warm),
        job(Read, Random, Cold),
        job(Read, Sequential, Direct),
        job(Read, Random, Direct),
        job(Write, Random, Buffered),
        job(Write, Random, Direct),
    ]
};

impl Job {
    /// The job's name, such as `read-random-cold`.
    pub fn id(&self) -> String {
        match self.access {
            Access::Sync => "fdatasync".into(),
            access => format!("{access:?}-{:?}-{:?}", self.pattern, self.mode).to_lowercase(),
        }
    }

    pub fn block_bytes(&self) -> u64 {
        let is_large = self.pattern == Pattern::Sequential && self.access != Access::Sync;
        if is_large { 1 << 20 } else { 4096 }
    }

    /// How many writes share an fdatasync. Without syncs, a buffered write would measure only
    /// memory, and leave dirty pages that take an unbounded time to write back.
    pub(super) fn sync_interval(&self) -> Option<u64> {
        (self.mode == Mode::Buffered).then_some(match (self.access, self.pattern) {
            (Access::Sync, _) => 1,
            (_, Pattern::Sequential) => 64,
            (_, Pattern::Random) => 256,
        })
    }

    /// The options that make fio do the same, apart from the file, its size and the time.
    pub fn fio_options(&self) -> String {
        let is_random = self.pattern == Pattern::Random;
        let order = if is_random { "rand" } else { "" };
        let verb = if self.access == Access::Read { "read" } else { "write" };
        let mode = match (self.mode, self.sync_interval()) {
            (_, Some(writes)) => format!("--fdatasync={writes} --end_fsync=1"),
            (Mode::Direct, _) => "--direct=1".into(),
            (Mode::Warm, _) => "--invalidate=0 --time_based".into(),
            _ => "--invalidate=1".into(),
        };
        let (kib, hint) = (self.block_bytes() >> 10, if is_random { "random" } else { "0" });
        format!("--rw={order}{verb} --bs={kib}k --fadvise_hint={hint} {mode}")
    }
}
