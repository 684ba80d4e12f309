//! The directory of a future replica: the copy of a replica that is moving to another log directory.
//!
//! The copy is made in `<topic>-<index>.<tag>-future`. Once it is complete and durable, the old
//! directory is renamed to `<topic>-<index>.<tag>-delete`, which commits the move, and then the copy
//! takes the partition's name. So at most one directory ever has that name, and a start can tell a
//! complete copy by its tag.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use penstock_core::{PartitionId, Uuid};
use serde::{Deserialize, Serialize};

use crate::disk::{Disk, parent};
use crate::partition_dir::{DELETED, tagged_path, without_suffix};
use crate::{Result, StorageError, envelope};

const SUFFIX: &str = "-future";
pub(crate) const FILE_NAME: &str = "penstock.future";
const VERSION: u32 = 1;

/// What a future replica's directory records about its move.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    pub partition: PartitionId,
    /// The name that the directory is to have, which its present name may have had to shorten.
    pub name: String,
    /// The move's own throttle, in bytes a second.
    pub throttle: Option<NonZeroU64>,
}

/// An incomplete copy that an earlier run left.
#[derive(Debug)]
pub struct Unfinished {
    pub path: PathBuf,
    /// `None` if the run ended before anything was copied.
    pub intent: Option<Intent>,
}

/// Where the replica in `source` is copied to, on its way into `log_dir`.
pub fn path(source: &Path, log_dir: &Path, tag: Uuid) -> PathBuf {
    tagged_path(&log_dir.join(source.file_name().unwrap_or_default()), tag, SUFFIX)
}

/// Creates the directory if need be, and records the move in it durably.
pub(crate) fn create(disk: &dyn Disk, dir: &Path, intent: &Intent) -> Result<()> {
    disk.create_dir(dir)?;
    disk.replace(&dir.join(FILE_NAME), &envelope::encode(VERSION, intent))?;
    disk.sync_dir(parent(dir))
}

/// Gives a committed copy the partition's name, durably, and returns its new path.
pub(crate) fn promote(disk: &dyn Disk, dir: &Path, intent: &Intent) -> Result<PathBuf> {
    let promoted = dir.with_file_name(&intent.name);
    disk.rename(dir, &promoted)?;
    disk.sync_dir(parent(dir))?;
    // The file means nothing under the partition's name, so it does no harm if it stays.
    _ = disk.remove(&promoted.join(FILE_NAME));
    Ok(promoted)
}

/// Completes each move that the last run committed, and returns the other copies. Call this before
/// [`scan`](crate::partition_dir::scan), whose trash is the proof of a commit.
pub fn recover(disk: &dyn Disk, log_dirs: &[PathBuf]) -> Result<Vec<Unfinished>> {
    let (mut copies, mut trash) = (Vec::new(), Vec::new());
    for log_dir in log_dirs {
        for name in disk.list(log_dir)? {
            if without_suffix(&name, SUFFIX).is_some() {
                copies.push((
                    log_dir.join(&name),
                    [&name[..name.len() - SUFFIX.len()], DELETED].concat(),
                ));
            } else if without_suffix(&name, DELETED).is_some() {
                trash.push(name);
            }
        }
    }
    // The last run may have ended between either rename and its sync.
    if !trash.is_empty() && log_dirs.len() > 1 {
        log_dirs.iter().try_for_each(|log_dir| disk.sync_dir(log_dir))?;
    }
    let mut unfinished = Vec::new();
    for (path, proof) in copies {
        match (read_intent(disk, &path), trash.contains(&proof)) {
            (Ok(Some(intent)), true) => {
                let promoted = promote(disk, &path, &intent)?;
                tracing::info!("completed the interrupted move to {}", promoted.display());
            }
            (Ok(None), true) => {
                return Err(StorageError::damaged(&path, format!("it has no {FILE_NAME}")));
            }
            (Err(error), true) | (Err(error @ StorageError::FromTheFuture { .. }), _) => {
                return Err(error);
            }
            (intent, false) => unfinished.push(Unfinished { path, intent: intent.ok().flatten() }),
        }
    }
    Ok(unfinished)
}

fn read_intent(disk: &dyn Disk, dir: &Path) -> Result<Option<Intent>> {
    let path = dir.join(FILE_NAME);
    disk.read(&path)?.map(|bytes| envelope::decode(VERSION, &bytes, &path)).transpose()
}
