//! How much of the Raft log is known to have been synced. Without it, a last frame that was
//! damaged later could not be told from one that a crash tore.
//!
//! It is written only after the log is synced, so whichever version of it a crash leaves is true.
//! Release 0.1.0 ignores the file, and what it appends or replaces leaves the file true as well.

use std::path::Path;

use super::{HEADER_BYTES, PREAMBLE_BYTES};
use crate::disk::{Disk, File};
use crate::{Result, StorageError, sealed};

pub(super) const FILE: &str = "recovery-point";
const VERSION: u32 = 1;

/// The header of a log's first frame, which changes whenever a snapshot starts the file afresh.
pub(super) type Generation = [u8; HEADER_BYTES];

pub(super) fn generation(log: &[u8]) -> Option<Generation> {
    log.get(PREAMBLE_BYTES..)?.first_chunk().copied()
}

/// Zero if nothing is known of this generation.
pub(super) fn read(disk: &dyn Disk, folder: &Path, of: Option<Generation>) -> Result<usize> {
    let path = folder.join(FILE);
    let stored = disk.read(&path)?;
    match stored.map(|bytes| sealed::decode::<(Generation, [u8; 8])>(VERSION, &bytes, &path)) {
        Some(Ok((found, end))) if Some(found) == of => Ok(u64::from_be_bytes(end) as usize),
        Some(Err(error @ StorageError::FromTheFuture { .. })) => Err(error),
        _ => Ok(0),
    }
}

/// Overwrites the file in place, always with as many bytes, and does not sync it.
pub(super) fn write(disk: &dyn Disk, folder: &Path, of: Generation, end: u64) -> Result<File> {
    disk.write(&folder.join(FILE), &sealed::encode(VERSION, &(of, end.to_be_bytes())))
}
