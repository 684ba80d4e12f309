//! Loads part of a file into the page cache, and reports which pages had to be read.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use penstock_host::residency::{cached_bytes, resident};
use rangemap::RangeSet;

use super::Warmed;

/// How far past the range residency is checked, which is further than the kernel reads ahead.
const HORIZON_BYTES: u64 = 32 << 20;
/// How far the kernel is assumed to have read ahead, if that cannot be measured.
const USUAL_OVERSHOOT_BYTES: u64 = 2 << 20;

pub(super) fn warm(file: &File, range: Range<u64>) -> io::Result<Warmed> {
    if range.is_empty() {
        return Ok(Warmed::default());
    }
    let beyond = range.end..(range.end + HORIZON_BYTES).min(file.metadata()?.len()).max(range.end);
    let checked = range.start..beyond.end;
    // If the filesystem cannot map files, the range is read as if nothing were cached.
    let cached = RangeSet::from_iter(resident(file, checked.clone()).unwrap_or_default());
    let mut loaded_ranges: Vec<_> = cached.gaps(&range).collect();
    let before = cached_bytes(file, beyond.clone());
    read(file, &range)?;
    let grown = cached_bytes(file, beyond.clone()).zip(before).map(|(a, b)| a.saturating_sub(b));
    let mut overshoot =
        grown.unwrap_or(if loaded_ranges.is_empty() { 0 } else { USUAL_OVERSHOOT_BYTES });
    let missing: Vec<_> = cached.gaps(&beyond).collect();
    for run in &missing {
        // The count of cached bytes includes the page in which the range ends.
        let size = (run.end - run.start).min(overshoot);
        loaded_ranges.extend((size > 0).then_some(run.start..run.start + size));
        overshoot -= size;
    }
    Ok(Warmed { checked, missing, loaded_ranges })
}

/// Reads a range into the page cache. Sending to `/dev/null` waits for the pages without copying
/// them. A separate descriptor keeps kernel read-ahead enabled, because only read-ahead uses large
/// folios, at a third of the cost.
fn read(file: &File, range: &Range<u64>) -> io::Result<()> {
    let sink = File::options().write(true).open("/dev/null")?;
    let own = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok();
    if let Some(own) = &own {
        // The call is only a hint, so its failure is harmless.
        let _ = posix_fadvise(own, 0, 0, PosixFadviseAdvice::POSIX_FADV_SEQUENTIAL);
    }
    let (source, mut at) = (own.as_ref().unwrap_or(file), range.start as i64);
    while let left @ 1.. = range.end - at as u64 {
        if nix::sys::sendfile::sendfile(&sink, source, Some(&mut at), left as usize)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}
