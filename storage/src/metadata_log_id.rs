//! Ties a data directory to one metadata log.
//!
//! A controller that has lost its log starts a new one under the same cluster id, in which no topic
//! exists. A broker that trusted the new log would delete all of its partitions.

use std::path::{Path, PathBuf};

use penstock_core::Uuid;

use crate::disk::Disk;
use crate::partition_dir::{DirScan, scan};
use crate::{Result, StorageError, envelope};

const FILE_NAME: &str = "penstock.history";
const VERSION: u32 = 1;

fn read(disk: &dyn Disk, dir: &Path) -> Result<Option<Uuid>> {
    let path = dir.join(FILE_NAME);
    disk.read(&path)?.map(|bytes| envelope::decode(VERSION, &bytes, &path)).transpose()
}

/// Fails if any directory has a metadata log id that cannot be read.
pub fn check(disk: &dyn Disk, log_dirs: &[PathBuf]) -> Result<()> {
    log_dirs.iter().try_for_each(|dir| read(disk, dir).map(drop))
}

/// Stores `metadata_log_id` in each directory. Stops at the first directory that holds partitions
/// of another metadata log, and returns that directory.
pub fn bind(
    disk: &dyn Disk,
    log_dirs: &[PathBuf],
    metadata_log_id: Uuid,
) -> Result<Option<PathBuf>> {
    let contents = envelope::encode(VERSION, &metadata_log_id);
    for dir in log_dirs {
        let holds_partitions = |found: DirScan| !found.partitions.is_empty();
        match read(disk, dir)? {
            Some(found) if found == metadata_log_id => {}
            Some(_) if holds_partitions(scan(disk, std::slice::from_ref(dir))?) => {
                return Ok(Some(dir.clone()));
            }
            _ => match disk.replace(&dir.join(FILE_NAME), &contents) {
                Err(error @ StorageError::Io { .. }) => {
                    tracing::warn!("{error}; the next start tries again")
                }
                other => other?,
            },
        }
    }
    Ok(None)
}
