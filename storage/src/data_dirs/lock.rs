//! Keeps a second process out of a directory. The kernel releases the lock when the process dies.

use std::io::{self, ErrorKind};
use std::path::Path;

use super::{DataDirError, Result};
use crate::AtPath;
use crate::disk::{Access, Disk, File};

pub(super) const FILE: &str = ".lock";

/// Creates the directory if needed, and locks it until the returned file is closed.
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

/// Checks that files can be created in `dir`, since an existing lock file opens even if they
/// cannot. A full disk passes, because it must not prevent a start.
fn check_writable(disk: &dyn Disk, dir: &Path) -> Result<()> {
    let probe = dir.join(FILE).with_added_extension("tmp");
    let outcome = disk.open(&probe, Access::Create).and_then(|_| disk.remove(&probe));
    match outcome.map_err(DataDirError::from) {
        Err(error @ DataDirError::NoAccess { .. }) => Err(error),
        _ => Ok(()),
    }
}
