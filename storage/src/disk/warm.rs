//! Brings part of a file into the page cache, and finds out which of its pages that took.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use rangemap::RangeSet;

use super::Warmed;
use penstock_host::residency::{cached_bytes, resident};

/// Further than the kernel reads ahead.
const HORIZON_BYTES: u64 = 32 << 20;
/// How far it is taken to have, where it cannot be asked.
const USUAL_OVERSHOOT_BYTES: u64 = 2 << 20;

pub(super) fn warm(file: &File, range: Range<u64>) -> io::Result<Warmed> {
    if range.is_empty() {
        return Ok(Warmed::default());
    }
    let beyond = range.end..(range.end + HORIZON_BYTES).min(file.metadata()?.len()).max(range.end);
    let surveyed = range.start..beyond.end;
    // A filesystem that cannot map files is read all the same.
    let cached = RangeSet::from_iter(resident(file, surveyed.clone()).unwrap_or_default());
    let mut brought: Vec<_> = cached.gaps(&range).collect();
    let before = cached_bytes(file, beyond.clone());
    read(file, &range)?;
    let grown = cached_bytes(file, beyond.clone()).zip(before).map(|(a, b)| a.saturating_sub(b));
    let mut overshoot = grown.unwrap_or(if brought.is_empty() { 0 } else { USUAL_OVERSHOOT_BYTES });
    let missing: Vec<_> = cached.gaps(&beyond).collect();
    for run in &missing {
        // The page that the range ends in is among those counted.
        let size = (run.end - run.start).min(overshoot);
        brought.extend((size > 0).then_some(run.start..run.start + size));
        overshoot -= size;
    }
    Ok(Warmed { surveyed, missing, brought })
}

/// Sending to `/dev/null` waits for the pages without copying them. It goes through a descriptor
/// of its own, since only the kernel's read-ahead uses large folios, at a third of the cost.
fn read(file: &File, range: &Range<u64>) -> io::Result<()> {
    let sink = File::options().write(true).open("/dev/null")?;
    let own = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok();
    if let Some(own) = &own {
        // It is only advice.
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
