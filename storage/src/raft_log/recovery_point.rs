//! How much of the Raft log is known to be synced. The recovery point distinguishes a last frame
//! that was damaged later from one that a crash tore.
//!
//! The file is written only after the log is synced, so any version that survives a crash is valid.
//! Release 0.1.0 ignores the file, and its writes to the log leave the file valid.

use std::path::Path;

use super::{HEADER_BYTES, PREAMBLE_BYTES};
use crate::disk::{Disk, File};
use crate::{Result, StorageError, envelope};

pub(super) const FILE: &str = "recovery-point";
const VERSION: u32 = 1;

/// The header of a log's first frame, which changes whenever a snapshot replaces the file.
pub(super) type Generation = [u8; HEADER_BYTES];

pub(super) fn generation(log: &[u8]) -> Option<Generation> {
    log.get(PREAMBLE_BYTES..)?.first_chunk().copied()
}

/// Returns the synced size of the log with generation `of`, or zero if it is unknown.
pub(super) fn read(disk: &dyn Disk, folder: &Path, of: Option<Generation>) -> Result<usize> {
    let path = folder.join(FILE);
    let stored = disk.read(&path)?;
    match stored.map(|bytes| envelope::decode::<(Generation, [u8; 8])>(VERSION, &bytes, &path)) {
        Some(Ok((found, end))) if Some(found) == of => Ok(u64::from_be_bytes(end) as usize),
        Some(Err(error @ StorageError::FromTheFuture { .. })) => Err(error),
        _ => Ok(0),
    }
}

/// Overwrites the file in place, always with the same size, without syncing it.
pub(super) fn write(disk: &dyn Disk, folder: &Path, of: Generation, end: u64) -> Result<File> {
    disk.write(&folder.join(FILE), &envelope::encode(VERSION, &(of, end.to_be_bytes())))
}
