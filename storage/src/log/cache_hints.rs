//! Hints about which bytes of a segment are in the page cache.
//!
//! The kernel reads and evicts in runs, so a cold page rarely lies between cached ones, and a page
//! just seen is rarely evicted at once. A wrong hint costs the shard one wait for the device.

use std::io;
use std::ops::Range;

use crate::disk::DiskFile;

/// The distance between probes of a range.
const STRIDE: u32 = 512 << 10;
/// How long a page that was probed or written is assumed to stay cached.
const TRUSTED_MS: u64 = 50;

#[derive(Debug, Default)]
pub(super) struct CacheHints {
    probed: CachedRange,
    written: CachedRange,
    /// The stride that starts at the last read that was served from the page cache.
    read: CachedRange,
    has_disabled_read_ahead: bool,
}

#[derive(Debug, Default)]
struct CachedRange {
    bytes: Range<u32>,
    wall_ms: i64,
}

impl CachedRange {
    /// Where the cached bytes from `position` on end, if any are known.
    fn reach(&self, position: u32, wall_ms: i64) -> Option<u32> {
        let is_fresh = self.wall_ms.abs_diff(wall_ms) <= TRUSTED_MS;
        let Range { start, end } = self.bytes;
        (is_fresh && start < end && (start..=end).contains(&position)).then_some(end)
    }
}

/// Runs non-blocking reads, and fails with `WouldBlock` if any of them reached the device. Bytes
/// from the device must be verified before they are served, however quickly they came.
fn without_device<T>(file: &dyn DiskFile, read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let before = file.device_reads();
    let result = read();
    if file.device_reads() == before { result } else { Err(io::ErrorKind::WouldBlock.into()) }
}

impl CacheHints {
    /// Runs `read`, which starts at `position` and must not block. Checking that a read did not
    /// reach the device costs two system calls, so the check runs once per stride.
    pub fn read_cached<T>(
        &mut self,
        file: &dyn DiskFile,
        position: u32,
        wall_ms: i64,
        read: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        let is_near =
            |seen: &CachedRange| seen.reach(position, wall_ms).is_some_and(|it| it > position);
        if [&self.written, &self.probed, &self.read].into_iter().any(is_near) {
            return read(self);
        }
        let result = without_device(file, || read(self))?;
        self.read = CachedRange { bytes: position..position.saturating_add(STRIDE), wall_ms };
        Ok(result)
    }

    pub fn wrote(&mut self, bytes: Range<u32>, wall_ms: i64) {
        match self.written.reach(bytes.start, wall_ms) {
            Some(_) => self.written.bytes.end = bytes.end,
            None => self.written = CachedRange { bytes, wall_ms },
        }
    }

    pub fn forget(&mut self, bytes: &Range<u32>) {
        for seen in [&mut self.probed.bytes, &mut self.written.bytes, &mut self.read.bytes] {
            if seen.start < bytes.end && bytes.start < seen.end {
                seen.start = bytes.end.min(seen.end);
            }
        }
    }

    /// Disables kernel read-ahead, so that a probe that misses starts none. Call before any read.
    pub fn prepare(&mut self, file: &dyn DiskFile) {
        if !std::mem::replace(&mut self.has_disabled_read_ahead, true) {
            file.stop_read_ahead();
        }
    }

    /// Fails with `WouldBlock` if part of `bytes` is not cached. Probes ahead as far as `limit`, so
    /// that one probe serves many small reads.
    pub fn check(
        &mut self,
        file: &dyn DiskFile,
        bytes: Range<u32>,
        limit: u32,
        wall_ms: i64,
    ) -> io::Result<()> {
        let probe = |end: u32| {
            without_device(file, || file.read_cached(&mut [0], u64::from(end) - 1)).map(|()| end)
        };
        let known = [&self.written, &self.probed].map(|seen| seen.reach(bytes.start, wall_ms));
        let mut reach = match known[0].max(known[1]) {
            Some(reach) if reach >= bytes.end => return Ok(()),
            Some(reach) => reach,
            None => probe(bytes.start + 1)?,
        };
        while reach < bytes.end {
            let ahead = reach.saturating_add(STRIDE).min(limit);
            reach = match probe(ahead) {
                Err(_) if ahead > bytes.end => probe(bytes.end)?,
                other => other?,
            };
        }
        self.probed = CachedRange { bytes: bytes.start..reach, wall_ms };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::{Disk, MemoryDisk};

    const SIZE: u32 = 4 * STRIDE;

    /// Whether the hints report the range as cached while every probe would find it cold.
    fn is_trusted(cache_hints: &mut CacheHints, bytes: Range<u32>, wall_ms: i64) -> bool {
        let disk = MemoryDisk::default();
        let file = disk.write("log".as_ref(), &[]).unwrap();
        disk.set_cold(true);
        cache_hints.check(&*file, bytes, SIZE, wall_ms).is_ok()
    }

    #[test]
    fn a_probe_vouches_for_one_stride_and_only_for_a_moment() {
        let file = MemoryDisk::default().write("log".as_ref(), &vec![0; SIZE as usize]).unwrap();
        let mut cache_hints = CacheHints::default();
        assert!(!is_trusted(&mut cache_hints, 0..10, 0));
        cache_hints.check(&*file, 100..200, SIZE, 1000).unwrap();
        assert!(is_trusted(&mut cache_hints, 200..STRIDE, 1050));
        assert!(!is_trusted(&mut cache_hints, 200..STRIDE + 200, 1050));
        assert!(!is_trusted(&mut cache_hints, 50..200, 1050));
        assert!(!is_trusted(&mut cache_hints, 200..300, 1051));
    }

    #[test]
    fn later_writes_do_not_keep_earlier_ones_trusted() {
        let mut cache_hints = CacheHints::default();
        cache_hints.wrote(0..100, 1000);
        cache_hints.wrote(100..200, 1040);
        assert!(is_trusted(&mut cache_hints, 0..200, 1045));
        cache_hints.wrote(200..300, 1080);
        assert!(is_trusted(&mut cache_hints, 200..300, 1080));
        assert!(!is_trusted(&mut cache_hints, 0..300, 1080));
    }

    #[test]
    fn a_warm_range_is_served_though_what_lies_ahead_is_not_there() {
        let file = MemoryDisk::default().write("log".as_ref(), &[0; 500]).unwrap();
        assert!(CacheHints::default().check(&*file, 0..500, SIZE, 0).is_ok());
        assert!(CacheHints::default().check(&*file, 0..501, SIZE, 0).is_err());
    }
}
