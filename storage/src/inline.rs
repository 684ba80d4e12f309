//! Small appends on the shard's own thread, while the device keeps up.
//!
//! On ext4 the ring hands every buffered write to a kernel worker, which costs several times as
//! much as copying a small batch into the page cache. But a write may wait for the journal or for
//! writeback, and a shard must not. So none is made here while this process syncs, and a write
//! that did wait sends the rest to the ring for long enough to bound the time that is lost.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::uio::{pwrite, pwritev};
use smallvec::SmallVec;

use crate::disk::is_syncing;
use crate::log::Write;

const MAX_BYTES: usize = 256 << 10;
/// Up to this size, joining the parts costs less than the kernel's walk over them.
const JOINED_BYTES: usize = 4 << 10;
/// Some twenty times what the largest takes.
const STALL: Duration = Duration::from_millis(1);
/// A shorter one may only mean that another thread, or the hypervisor, had the core. For a while
/// after one, each write is checked for whether it slept.
const CERTAIN_STALL: Duration = Duration::from_millis(20);
const WATCH: Duration = Duration::from_millis(50);
/// The ring is used for this many times as long as a stall lasted.
const REST_FACTOR: u32 = 1000;
const LONGEST_REST: Duration = Duration::from_secs(60);

pub struct InlineWrites {
    resting_until: Instant,
    watching_until: Instant,
    joined: Vec<u8>,
}

/// How often this thread has slept.
fn sleeps() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.voluntary_context_switches())
}

impl InlineWrites {
    pub fn new(now: Instant) -> Self {
        Self { resting_until: now, watching_until: now, joined: Vec::new() }
    }

    /// Tells when the write was done. If it was not, the ring starts it afresh and meets any error.
    pub fn try_write(&mut self, write: &Write) -> Option<Instant> {
        let size = write.size();
        if size > MAX_BYTES || write.sync || is_syncing() {
            return None;
        }
        let started = Instant::now();
        if started < self.resting_until {
            return None;
        }
        let before = (started < self.watching_until).then(sleeps);
        // SAFETY: `write` holds the file open.
        let file = unsafe { BorrowedFd::borrow_raw(write.descriptor()) };
        let written = if size <= JOINED_BYTES {
            self.joined.clear();
            write.parts().for_each(|part| self.joined.extend_from_slice(part));
            pwrite(file, &self.joined, write.position as i64)
        } else {
            let parts: SmallVec<[_; 16]> = write.parts().map(IoSlice::new).collect();
            pwritev(file, &parts, write.position as i64)
        };
        let now = Instant::now();
        self.judge(now - started, now, || before.is_some_and(|before| sleeps() != before));
        (written == Ok(size)).then_some(now)
    }

    fn judge(&mut self, took: Duration, now: Instant, has_slept: impl FnOnce() -> bool) {
        if took > CERTAIN_STALL || (took > STALL && has_slept()) {
            self.resting_until = now + (took * REST_FACTOR).min(LONGEST_REST);
        } else if took > STALL {
            self.watching_until = now + WATCH;
        }
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::Codec;
    use penstock_core::batch::BatchBuilder;

    use super::*;
    use crate::disk::{Access, Disk, RealDisk};

    #[test]
    fn a_stall_that_was_the_devices_doing_sends_writes_to_the_ring() {
        let rest = |took_ms, has_slept| {
            let now = Instant::now();
            let mut inline = InlineWrites::new(now);
            inline.judge(Duration::from_millis(took_ms), now, || has_slept);
            (inline.resting_until - now).as_secs()
        };
        assert_eq!([rest(0, true), rest(3, false), rest(3, true)], [0, 0, 3]);
        assert_eq!([rest(30, false), rest(5000, true)], [30, 60]);
    }

    #[test]
    fn a_write_that_is_large_syncs_or_fails_is_left_to_the_ring() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        let is_taken = |access, size, sync| {
            let batch = BatchBuilder::default().record(1, None, Some(&vec![7; size]));
            let (file, batches) =
                (RealDisk.open(&path, access).unwrap(), vec![batch.build(Codec::None)]);
            let write =
                Write { file, position: 0, batches, sync, writeback: None, allocation: None };
            InlineWrites::new(Instant::now()).try_write(&write).is_some()
        };
        assert!(!is_taken(Access::Create, MAX_BYTES, false));
        assert!(!is_taken(Access::Write, 1, true));
        assert!(!is_taken(Access::Read, 1, false));
        assert_eq!(std::fs::read(&path).unwrap(), b"");
    }
}
