//! Small appends on the shard's own thread, while the device keeps up.
//!
//! On ext4, io_uring hands every buffered write to a kernel worker, which costs several times as
//! much as copying a small batch into the page cache. But a direct `pwrite` may block on the
//! journal or on writeback, and a shard must not block. So no write is inline while its own log
//! syncs. While another log syncs, a much shorter wait counts as a stall. After a stall the shard's
//! writes use the ring, or without one a writer thread, for long enough to bound the time lost.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::uio::{pwrite, pwritev};
use smallvec::SmallVec;

use crate::disk::is_syncing;
use crate::log::Write;

const MAX_BYTES: usize = 256 << 10;
/// Up to this size, copying the parts into one buffer costs less than a vectored write.
const JOINED_BYTES: usize = 4 << 10;
/// A write that takes longer may have stalled. The largest write takes about a twentieth of this.
const STALL: Duration = Duration::from_millis(1);
/// A sync commits the journal, which makes writes to other files wait briefly but often.
const STALL_BESIDE_SYNC: Duration = Duration::from_micros(100);
/// A write that takes longer has certainly stalled. A shorter delay may only mean that another
/// thread or the hypervisor had the core, so for `WATCH` afterwards writes are checked for sleeps.
const CERTAIN_STALL: Duration = Duration::from_millis(20);
const WATCH: Duration = Duration::from_millis(50);
/// After a stall, writes use the ring for this many times the stall's duration.
const BACKOFF_FACTOR: u32 = 1000;
const MAX_BACKOFF: Duration = Duration::from_secs(60);

pub struct InlineWrites {
    ring_only_until: Instant,
    watching_until: Instant,
    joined: Vec<u8>,
}

/// How often this thread has slept.
fn sleeps() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.voluntary_context_switches())
}

impl InlineWrites {
    pub fn new(now: Instant) -> Self {
        Self { ring_only_until: now, watching_until: now, joined: Vec::new() }
    }

    /// Tries the write inline, and returns the time when it completed. On `None` the caller gives
    /// the whole write to the ring or to a writer thread, which reports any error.
    pub fn try_write(&mut self, write: &Write) -> Option<Instant> {
        let size = write.size();
        if size > MAX_BYTES || write.sync || write.is_beside_sync {
            return None;
        }
        let started = Instant::now();
        if started < self.ring_only_until {
            return None;
        }
        let stall = if is_syncing() { STALL_BESIDE_SYNC } else { STALL };
        let before = (stall < STALL || started < self.watching_until).then(sleeps);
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
        let has_slept = || before.is_some_and(|before| sleeps() != before);
        self.record_duration((now - started, stall), now, has_slept);
        (written == Ok(size)).then_some(now)
    }

    fn record_duration(
        &mut self,
        (took, stall): (Duration, Duration),
        now: Instant,
        has_slept: impl FnOnce() -> bool,
    ) {
        if took > CERTAIN_STALL || (took > stall && has_slept()) {
            self.ring_only_until = now + (took * BACKOFF_FACTOR).min(MAX_BACKOFF);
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
            inline.record_duration((Duration::from_millis(took_ms), STALL), now, || has_slept);
            (inline.ring_only_until - now).as_secs()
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
            let write = Write {
                file,
                position: 0,
                batches,
                sync,
                is_beside_sync: false,
                writeback: None,
                allocation: None,
            };
            InlineWrites::new(Instant::now()).try_write(&write).is_some()
        };
        assert!(!is_taken(Access::Create, MAX_BYTES, false));
        assert!(!is_taken(Access::Write, 1, true));
        assert!(!is_taken(Access::Read, 1, false));
        assert_eq!(std::fs::read(&path).unwrap(), b"");
    }
}
