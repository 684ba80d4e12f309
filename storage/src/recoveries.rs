//! Records in each log directory which recoveries of the quorum its broker has followed.
//!
//! The voters from before a recovery may come back and elect a controller of their own. A broker that
//! followed that controller would lead in old epochs, and truncate what was written since.

use std::path::{Path, PathBuf};

use penstock_core::Uuid;

use crate::disk::Disk;
use crate::{Result, envelope};

const FILE_NAME: &str = "penstock.recoveries";
const VERSION: u32 = 1;

fn read(disk: &dyn Disk, path: &Path) -> Result<Vec<Uuid>> {
    disk.read(path)?.map_or(Ok(Vec::new()), |bytes| envelope::decode(VERSION, &bytes, path))
}

/// Stores the metadata's `recoveries` in each directory, unless one of them records a recovery that
/// the metadata lacks. In that case nothing is written, and that directory's file is returned.
pub fn bind(disk: &dyn Disk, log_dirs: &[PathBuf], recoveries: &[Uuid]) -> Result<Option<PathBuf>> {
    let mut outdated = Vec::new();
    for path in log_dirs.iter().map(|dir| dir.join(FILE_NAME)) {
        match read(disk, &path)? {
            stored if stored == recoveries => {}
            stored if recoveries.starts_with(&stored) => outdated.push(path),
            _ => return Ok(Some(path)),
        }
    }
    let contents = envelope::encode(VERSION, &recoveries);
    outdated.iter().try_for_each(|path| disk.replace(path, &contents)).map(|()| None)
}
