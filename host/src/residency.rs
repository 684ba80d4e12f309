//! Finds which bytes of a file are in the page cache, without reading any of them in.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// Files are examined in pieces of this size. A piece that is wholly cached or wholly uncached
/// costs one `cachestat`, and any other piece is examined page by page.
const PIECE_BYTES: u64 = 8 << 20;
/// The number of `cachestat`, which came with Linux 6.5 and is the same on every architecture.
const SYS_CACHESTAT: libc::c_long = 451;

fn page_bytes() -> u64 {
    let size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
    size.ok().flatten().unwrap_or(4096) as u64
}

/// How many bytes of `range` are cached, in whole pages and including pages still being read.
/// `None` if `cachestat` fails.
pub fn cached_bytes(file: &File, range: Range<u64>) -> Option<u64> {
    if range.is_empty() {
        return Some(0);
    }
    let (span, mut counts) = ([range.start, range.end - range.start], [0u64; 5]);
    // SAFETY: the two arrays have the layouts of `cachestat_range` and `cachestat`, and outlive
    // the call.
    let result = unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), span.as_ptr(), counts.as_mut_ptr(), 0)
    };
    (result == 0).then(|| counts[0] * page_bytes())
}

/// The cached runs of `range`, in order. The kernel reports residency only to a file's owner and to
/// users who may write it. To other users every page looks cached.
pub fn resident(file: &File, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let (page, mut runs) = (page_bytes(), Vec::<Range<u64>>::new());
    let mut add = |run: Range<u64>| {
        let run = run.start.max(range.start)..run.end.min(range.end);
        match runs.last_mut() {
            _ if run.is_empty() => {}
            Some(last) if last.end == run.start => last.end = run.end,
            _ => runs.push(run),
        }
    };
    for start in (range.start / page * page..range.end).step_by(PIECE_BYTES as usize) {
        let end = (start + PIECE_BYTES).min(range.end.next_multiple_of(page));
        match cached_bytes(file, start..end) {
            Some(0) => {}
            Some(bytes) if bytes == end - start => add(start..end),
            _ => {
                let pages = pages(file, start..end)?.into_iter().zip((start..).step_by(page as _));
                pages.filter(|(flags, _)| flags & 1 == 1).for_each(|(_, at)| add(at..at + page));
            }
        }
    }
    Ok(runs)
}

/// One `mincore` byte for each page of a page-aligned range. The lowest bit is set if the page is
/// cached.
fn pages(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let size = NonZeroUsize::new((range.end - range.start) as usize).expect("a piece has a page");
    let mut flags = vec![0; size.get() / page_bytes() as usize];
    let (protection, sharing) = (ProtFlags::PROT_NONE, MapFlags::MAP_SHARED);
    // SAFETY: the mapping is new, is never read, and ends here. `flags` has a byte for each of its
    // pages.
    unsafe {
        let map = mmap(None, size, protection, sharing, file, range.start as i64)?;
        let result =
            nix::Error::result(libc::mincore(map.as_ptr(), size.get(), flags.as_mut_ptr()));
        munmap(map, size.get())?;
        result?;
    }
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn only_the_written_pages_of_a_sparse_file_are_resident_however_often_one_looks() {
        const MIB: u64 = 1 << 20;
        let file = tempfile::tempfile().unwrap();
        file.set_len(40 * MIB).unwrap();
        let written = [2 * MIB..4 * MIB, 6 * MIB..26 * MIB];
        for range in &written {
            let bytes = vec![1; (range.end - range.start) as usize];
            file.write_all_at(&bytes, range.start).unwrap();
        }
        for _ in 0..2 {
            assert_eq!(resident(&file, 0..40 * MIB).unwrap(), written);
        }
        assert_eq!(
            resident(&file, 3 * MIB + 5..7 * MIB + 9).unwrap(),
            [3 * MIB + 5..4 * MIB, 6 * MIB..7 * MIB + 9]
        );
        assert_eq!(resident(&file, 3 * MIB + 5..3 * MIB + 5).unwrap(), []);
    }
}
