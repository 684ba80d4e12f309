//! The file that is measured. It has no name, so the kernel frees it however the process ends.

use std::fs::File;
use std::io;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};
use nix::sys::statfs::fstatfs;
use penstock_host::residency::resident;

use super::job::{Job, Mode, Pattern};

const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;
const ZFS: u32 = 0x2fc1_2fc1;

pub struct Scratch {
    pub file: File,
}

impl Scratch {
    /// Puts the file in the cache state that the job needs, and verifies that state. The inner
    /// error says why the job cannot run.
    pub fn prepare(&self, job: Job, span_bytes: u64) -> io::Result<Result<(), &'static str>> {
        let own_cache = self.own_cache()?;
        if let (Mode::Direct | Mode::Cold, Some(reason)) = (job.mode, own_cache) {
            return Ok(Err(reason));
        }
        if !self.set_direct(job.mode == Mode::Direct)? {
            return Ok(Err("the filesystem has no O_DIRECT"));
        }
        if job.mode != Mode::Warm {
            self.evict()?;
        }
        self.expect(job.pattern)?;
        Ok(match job.mode {
            Mode::Cold if self.cached_share(span_bytes)? > 0.01 => {
                Err("the file's pages cannot be evicted")
            }
            Mode::Warm if own_cache.is_none() && self.cached_share(span_bytes)? < 0.99 => {
                Err("the file does not stay in the page cache. Give a smaller --size")
            }
            _ => Ok(()),
        })
    }

    pub fn is_in_memory(&self) -> io::Result<bool> {
        Ok(matches!(self.filesystem()?, TMPFS | RAMFS))
    }

    fn filesystem(&self) -> io::Result<u32> {
        Ok(fstatfs(&self.file)?.filesystem_type().0 as u32)
    }

    /// Why reads would come from memory even without the page cache, if they would. Such a
    /// filesystem may still accept `O_DIRECT`.
    fn own_cache(&self) -> io::Result<Option<&'static str>> {
        Ok(match self.filesystem()? {
            TMPFS | RAMFS => Some("the filesystem is in memory"),
            ZFS => Some("ZFS has a cache of its own, from which one file cannot be evicted"),
            _ => None,
        })
    }

    /// Turns `O_DIRECT` on or off. Returns false if the filesystem does not support it.
    fn set_direct(&self, is_direct: bool) -> io::Result<bool> {
        let flags = if is_direct { OFlag::O_DIRECT } else { OFlag::empty() };
        match fcntl(&self.file, FcntlArg::F_SETFL(flags)) {
            Err(Errno::EINVAL) => Ok(false),
            set => Ok(set.map(|_| true)?),
        }
    }

    /// Leaves read-ahead as the device has it, or turns it off for random access.
    fn expect(&self, pattern: Pattern) -> io::Result<()> {
        let advice = match pattern {
            Pattern::Sequential => PosixFadviseAdvice::POSIX_FADV_NORMAL,
            Pattern::Random => PosixFadviseAdvice::POSIX_FADV_RANDOM,
        };
        Ok(posix_fadvise(&self.file, 0, 0, advice)?)
    }

    /// Drops only this file's pages from the page cache.
    fn evict(&self) -> io::Result<()> {
        self.file.sync_data()?;
        Ok(posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
    }

    /// The fraction of the file's first `bytes` that is in the page cache.
    fn cached_share(&self, bytes: u64) -> io::Result<f64> {
        let cached = resident(&self.file, 0..bytes)?.into_iter().map(|run| run.end - run.start);
        Ok(cached.sum::<u64>() as f64 / bytes as f64)
    }
}
