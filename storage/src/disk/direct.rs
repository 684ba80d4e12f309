//! Reading from the device with `O_DIRECT`, which neither uses nor fills the page cache.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

/// The largest device block. Positions, sizes and buffers must be multiples of the block.
const ALIGNMENT: usize = 4096;

pub(super) fn open(path: &Path) -> io::Result<File> {
    match OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(path) {
        // `EINVAL` means that the filesystem has no direct I/O, or that the path is a directory.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => File::open(path),
        other => other,
    }
}

/// Fills `buffer` from the device. The kernel first writes out any dirty pages in the range.
pub(super) fn read(file: &File, buffer: &mut [u8], position: u64) -> io::Result<()> {
    let skipped = position as usize % ALIGNMENT;
    let (start, needed) = (position - skipped as u64, skipped + buffer.len());
    let size = needed.next_multiple_of(ALIGNMENT);
    let mut memory = vec![0; size + ALIGNMENT];
    let aligned = memory.as_ptr().align_offset(ALIGNMENT);
    let (blocks, mut filled) = (&mut memory[aligned..aligned + size], 0);
    while filled < needed {
        match file.read_at(&mut blocks[filled..], start + filled as u64) {
            Ok(read) if read > 0 && (read % ALIGNMENT == 0 || filled + read >= needed) => {
                filled += read;
            }
            // A direct read stops within a block only at the end of the file.
            Ok(_) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    buffer.copy_from_slice(&blocks[skipped..needed]);
    Ok(())
}
