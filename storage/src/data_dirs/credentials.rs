//! The credentials that a new cluster starts with, so that its nodes can authenticate each other.

use std::path::Path;

use penstock_core::access::Change;

use super::Result;
use crate::disk::Disk;
use crate::envelope;

pub(super) const FILE: &str = "initial-credentials";
const VERSION: u32 = 1;

pub(super) fn store(disk: &dyn Disk, dir: &Path, changes: &[Change]) -> Result<()> {
    match changes {
        // An interrupted format may have left the file behind.
        [] => Ok(disk.remove(&dir.join(FILE))?),
        _ => Ok(disk.replace(&dir.join(FILE), &envelope::encode(VERSION, &changes))?),
    }
}

pub(super) fn read(disk: &dyn Disk, dir: &Path) -> Result<Vec<Change>> {
    let path = dir.join(FILE);
    let Some(bytes) = disk.read(&path)? else { return Ok(Vec::new()) };
    Ok(envelope::decode(VERSION, &bytes, &path)?)
}
