//! Checks what nodes do to files that no client sees: they leave other programs' files alone, write
//! no format before its feature level, and destroy nothing on the word of damaged or old metadata.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_storage::disk::{Access, Disk, MemoryDisk};
use penstock_storage::dump::{Detail, dump};
use penstock_storage::log::Log;
use penstock_storage::raft_log::RaftLog;

use super::{CheckResult, Checker, logs};
use crate::plan::{LOG_DIRS, Plan, TOPIC};

/// An operator's directory, which every log directory has.
pub const FOREIGN_DIR: &str = "notes-to-delete";

pub fn has_foreign_dirs(disk: &MemoryDisk, plan: &Plan) -> CheckResult {
    let mut dirs = LOG_DIRS[..plan.log_dirs].iter().map(|dir| Path::new(dir).join(FOREIGN_DIR));
    match dirs.find(|dir| disk.list(dir).is_err()) {
        Some(dir) => Checker::Files.fails(format!("{dir:?} was removed")),
        None => Ok(()),
    }
}

/// Checks that a release which reads only feature level 1 could open the test topic's checkpoints.
pub fn is_at_level_1(disk: &MemoryDisk, plan: &Plan) -> CheckResult {
    for dir in (0..plan.partitions).filter_map(|index| logs::dir(disk, TOPIC, index)) {
        let path = dir.join("penstock.checkpoint");
        if disk.on_device(&path).is_some_and(|bytes| bytes.starts_with(&3u32.to_be_bytes())) {
            return Checker::Files.fails(format!("{path:?} has version 3 at feature level 1"));
        }
    }
    Ok(())
}

/// For a disk that has lost nothing, where recovery has had no cause to set records aside.
pub fn has_no_kept_files(disk: &MemoryDisk, plan: &Plan) -> CheckResult {
    let mut dirs = (0..plan.partitions).filter_map(|index| logs::dir(disk, TOPIC, index));
    match dirs.find(|dir| disk.list(dir).unwrap_or_default().iter().any(|it| it.ends_with(".kept")))
    {
        Some(dir) => Checker::Files.fails(format!("intact records were removed from {dir:?}")),
        None => Ok(()),
    }
}

/// For a disk that has lost and refused nothing: `storage dump` must find the indexes, the epochs
/// and the checkpoint in agreement with the segments.
pub fn has_consistent_files(disk: &MemoryDisk, plan: &Plan) -> CheckResult {
    for dir in (0..plan.partitions).filter_map(|index| logs::dir(disk, TOPIC, index)) {
        let mut text = Vec::new();
        if dump(disk, &dir, Detail::Records, &mut text).is_ok_and(|problems| problems > 0) {
            let text = String::from_utf8_lossy(&text);
            let problem = text.lines().find(|line| line.contains("PROBLEM")).unwrap_or_default();
            return Checker::Files.fails(format!("the dump of {dir:?} says {}", problem.trim()));
        }
    }
    Ok(())
}

/// For a disk that has had no damage but a failed sync: no checkpoint may vouch for the bytes that the
/// sync has lost.
pub fn has_what_was_checkpointed(disk: &MemoryDisk, plan: &Plan) -> CheckResult {
    for index in 0..plan.partitions {
        let ends = logs::dir(disk, TOPIC, index).and_then(|dir| Log::stored_ends(disk, &dir));
        if let Some(&(_, synced)) = ends.unwrap_or_default().first()
            && let Some(offset) =
                logs::read(disk, index, plan.compacts).first_fault.filter(|it| *it < synced)
        {
            return Checker::Durability.fails(format!(
                "partition {index} is checkpointed up to offset {synced}, and the device lacks {offset}"
            ));
        }
    }
    Ok(())
}

/// Flips a bit in the last write of a copy of a voter's Raft log, which must then refuse to open.
pub fn raft_log_notices_damage(disk: &MemoryDisk) -> CheckResult {
    let (disk, dir) = (disk.fork(), Path::new(LOG_DIRS[0]));
    // Opening the log records how much of it is synced, which a failing disk may have prevented.
    RaftLog::open(Arc::new(disk.clone()), dir).expect("the log is intact");
    let path = dir.join("metadata/raft.log");
    let size = disk.on_device(&path).expect("a voter has a Raft log").len();
    disk.flip(&path, size - 1, 1);
    disk.open(&path, Access::Read).expect("it was just read").evict(0..size as u64);
    match RaftLog::open(Arc::new(disk), dir) {
        Ok(_) => Checker::Files.fails("the Raft log opened without its last synced write"),
        Err(_) => Ok(()),
    }
}

/// The size of the test topic's segments and kept files, wherever they are not marked for deletion.
/// A move's unfinished copy does not count, since a start removes it.
pub fn kept_bytes(disk: &MemoryDisk, plan: &Plan) -> usize {
    let entries =
        |dir: PathBuf| disk.list(&dir).unwrap_or_default().into_iter().map(move |it| dir.join(it));
    let is_kept = |dir: &PathBuf| {
        let name = dir.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with(TOPIC) && !name.ends_with("-delete") && !name.ends_with("-future")
    };
    let dirs =
        LOG_DIRS[..plan.log_dirs].iter().map(PathBuf::from).flat_map(entries).filter(is_kept);
    let files = dirs
        .flat_map(entries)
        .filter(|it| it.extension().is_some_and(|it| it == "log" || it == "kept"));
    files.map(|path| disk.on_device(&path).map_or(0, |bytes| bytes.len())).sum()
}
