//! What is known of which bytes of a segment are in the page cache.
//!
//! The kernel reads and evicts in runs, so a cold page rarely hides between warm ones, and one that
//! was just seen rarely goes at once. A wrong guess costs the shard one wait for the device.

use std::io;
use std::ops::Range;

use crate::disk::DiskFile;

/// How closely a range is probed.
const STRIDE: u32 = 512 << 10;
/// How long a page that was probed or written is taken to stay.
const TRUSTED_MS: u64 = 50;

#[derive(Debug, Default)]
pub(super) struct Warmth {
    probed: Sighting,
    written: Sighting,
    /// The stride that starts where a read last stayed off the device.
    read: Sighting,
    is_advised: bool,
}

#[derive(Debug, Default)]
struct Sighting {
    bytes: Range<u32>,
    wall_ms: i64,
}

impl Sighting {
    /// Where the warm bytes from `position` on end, if any are known of.
    fn reach(&self, position: u32, wall_ms: i64) -> Option<u32> {
        let is_fresh = self.wall_ms.abs_diff(wall_ms) <= TRUSTED_MS;
        let Range { start, end } = self.bytes;
        (is_fresh && start < end && (start..=end).contains(&position)).then_some(end)
    }
}

/// Runs reads that must not wait, and fails with `WouldBlock` if any of them went to the device.
/// Bytes from the device must be verified before they are served, however soon they came.
fn without_device<T>(file: &dyn DiskFile, read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let before = file.device_reads();
    let result = read();
    if file.device_reads() == before { result } else { Err(io::ErrorKind::WouldBlock.into()) }
}

impl Warmth {
    /// Runs `read`, which starts at `position` and must not wait. Checking that it stayed off the
    /// device costs two system calls, so a reader pays for that once in a stride.
    pub fn read_cached<T>(
        &mut self,
        file: &dyn DiskFile,
        position: u32,
        wall_ms: i64,
        read: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        let is_near =
            |seen: &Sighting| seen.reach(position, wall_ms).is_some_and(|it| it > position);
        if [&self.written, &self.probed, &self.read].into_iter().any(is_near) {
            return read(self);
        }
        let result = without_device(file, || read(self))?;
        self.read = Sighting { bytes: position..position.saturating_add(STRIDE), wall_ms };
        Ok(result)
    }

    pub fn wrote(&mut self, bytes: Range<u32>, wall_ms: i64) {
        match self.written.reach(bytes.start, wall_ms) {
            Some(_) => self.written.bytes.end = bytes.end,
            None => self.written = Sighting { bytes, wall_ms },
        }
    }

    pub fn forget(&mut self, bytes: &Range<u32>) {
        for seen in [&mut self.probed.bytes, &mut self.written.bytes, &mut self.read.bytes] {
            if seen.start < bytes.end && bytes.start < seen.end {
                seen.start = bytes.end.min(seen.end);
            }
        }
    }

    /// Call before any read. A probe that misses must not have the shard read ahead.
    pub fn prepare(&mut self, file: &dyn DiskFile) {
        if !std::mem::replace(&mut self.is_advised, true) {
            file.stop_read_ahead();
        }
    }

    /// Fails with `WouldBlock` if part of `bytes` is not cached. It looks ahead as far as `limit`,
    /// so that a reader who goes on in small steps costs one probe for many.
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
        self.probed = Sighting { bytes: bytes.start..reach, wall_ms };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::{Disk, MemoryDisk};

    const SIZE: u32 = 4 * STRIDE;

    /// Tells whether the range is taken for warm while every probe would say that it is cold.
    fn is_trusted(warmth: &mut Warmth, bytes: Range<u32>, wall_ms: i64) -> bool {
        let disk = MemoryDisk::default();
        let file = disk.write("log".as_ref(), &[]).unwrap();
        disk.set_cold(true);
        warmth.check(&*file, bytes, SIZE, wall_ms).is_ok()
    }

    #[test]
    fn a_probe_vouches_for_one_stride_and_only_for_a_moment() {
        let file = MemoryDisk::default().write("log".as_ref(), &vec![0; SIZE as usize]).unwrap();
        let mut warmth = Warmth::default();
        assert!(!is_trusted(&mut warmth, 0..10, 0));
        warmth.check(&*file, 100..200, SIZE, 1000).unwrap();
        assert!(is_trusted(&mut warmth, 200..STRIDE, 1050));
        assert!(!is_trusted(&mut warmth, 200..STRIDE + 200, 1050));
        assert!(!is_trusted(&mut warmth, 50..200, 1050));
        assert!(!is_trusted(&mut warmth, 200..300, 1051));
    }

    #[test]
    fn later_writes_do_not_keep_earlier_ones_trusted() {
        let mut warmth = Warmth::default();
        warmth.wrote(0..100, 1000);
        warmth.wrote(100..200, 1040);
        assert!(is_trusted(&mut warmth, 0..200, 1045));
        warmth.wrote(200..300, 1080);
        assert!(is_trusted(&mut warmth, 200..300, 1080));
        assert!(!is_trusted(&mut warmth, 0..300, 1080));
    }

    #[test]
    fn a_warm_range_is_served_though_what_lies_ahead_is_not_there() {
        let file = MemoryDisk::default().write("log".as_ref(), &[0; 500]).unwrap();
        assert!(Warmth::default().check(&*file, 0..500, SIZE, 0).is_ok());
        assert!(Warmth::default().check(&*file, 0..501, SIZE, 0).is_err());
    }
}
