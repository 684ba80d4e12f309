//! Keeps a second process out of a directory. The kernel drops the lock when its holder dies.

use std::io::{self, ErrorKind};
use std::path::Path;

use super::{DataDirError, Result};
use crate::AtPath;
use crate::disk::{Access, Disk, File};

pub(super) const FILE: &str = ".lock";

/// Makes the directory if need be, and locks it until the returned file is closed.
pub(super) fn acquire(disk: &dyn Disk, dir: &Path) -> Result<File> {
    disk.create_dir(dir)?;
    let path = dir.join(FILE);
    let file = disk.open(&path, Access::Create)?;
    if let Some(descriptor) = file.descriptor() {
        // SAFETY: the call takes no pointer, and `file` keeps the descriptor open.
        if unsafe { libc::flock(descriptor, libc::LOCK_EX | libc::LOCK_NB) } != 0 {
            let cause = io::Error::last_os_error();
            if cause.kind() == ErrorKind::WouldBlock {
                return Err(DataDirError::Locked { path: dir.into() });
            }
            Err(cause).at("lock", &path)?
        }
    }
    check_writable(disk, dir)?;
    Ok(file)
}

/// An old lock file opens even where no new file can be made. A full disk must not stop a start.
fn check_writable(disk: &dyn Disk, dir: &Path) -> Result<()> {
    let probe = dir.join(FILE).with_added_extension("tmp");
    let outcome = disk.open(&probe, Access::Create).and_then(|_| disk.remove(&probe));
    match outcome.map_err(DataDirError::from) {
        Err(error @ DataDirError::NoAccess { .. }) => Err(error),
        _ => Ok(()),
    }
}
