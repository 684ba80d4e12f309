//! Partition directories, `<topic>-<index>`: which topic id each belongs to, and their removal.

use std::path::{Path, PathBuf};

use penstock_core::{TopicId, Uuid};

use crate::disk::{Access, Disk, parent};
use crate::{AtPath, Result, StorageError, segment};

pub(crate) const METADATA_FILE: &str = "partition.metadata";
const DELETED: &str = "-delete";
const SET_ASIDE: &str = "-stray";

/// A partition directory found at start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    pub path: PathBuf,
    pub topic_name: String,
    pub index: i32,
    /// `None` if `partition.metadata` is missing or unreadable.
    pub topic: Option<TopicId>,
}

#[derive(Debug, Default)]
pub struct Survey {
    pub partitions: Vec<Found>,
    /// Directories of deleted partitions that the last run did not get to remove.
    pub trash: Vec<PathBuf>,
}

pub fn survey(disk: &dyn Disk, log_dirs: &[PathBuf]) -> Result<Survey> {
    let mut survey = Survey::default();
    for log_dir in log_dirs {
        for name in disk.list(log_dir)? {
            let path = log_dir.join(&name);
            let Some((topic_name, index)) = name.rsplit_once('-') else { continue };
            if name.ends_with(DELETED) {
                survey.trash.push(path);
            } else if let Ok(index) = index.parse() {
                match topic_id(disk, &path) {
                    Err(StorageError::Io { cause, .. })
                        if cause.kind() == std::io::ErrorKind::NotADirectory => {}
                    topic => {
                        let (topic_name, topic) = (topic_name.into(), topic?);
                        survey.partitions.push(Found { path, topic_name, index, topic });
                    }
                }
            }
        }
    }
    Ok(survey)
}

pub(crate) fn topic_id(disk: &dyn Disk, dir: &Path) -> Result<Option<TopicId>> {
    let contents = disk.read(&dir.join(METADATA_FILE))?.unwrap_or_default();
    let id = str::from_utf8(&contents).ok().and_then(|text| {
        text.strip_prefix("version: 0\ntopic_id: ")?.trim_end().parse().ok().map(TopicId)
    });
    Ok(id)
}

/// Makes the directory for `topic`, or checks that the one there is that topic's.
pub(crate) fn claim(disk: &dyn Disk, dir: &Path, topic: TopicId) -> Result<()> {
    match topic_id(disk, dir)? {
        Some(found) if found == topic => Ok(()),
        Some(found) => Err(StorageError::damaged(dir, format!("it belongs to topic id {found}"))),
        None => {
            disk.create_dir(dir)?;
            if holds_records(disk, dir)? {
                return Err(StorageError::damaged(dir, format!("it has no {METADATA_FILE}")));
            }
            let contents = format!("version: 0\ntopic_id: {topic}");
            disk.write(&dir.join(METADATA_FILE), contents.as_bytes()).map(drop)
        }
    }
}

/// Makes the directory itself, its topic id and the names of its files durable.
pub(crate) fn sync_names(disk: &dyn Disk, dir: &Path, is_new: bool) -> Result<()> {
    if is_new {
        let path = dir.join(METADATA_FILE);
        disk.open(&path, Access::Read)?.sync().synced(&path)?;
        disk.sync_dir(parent(dir))?;
    }
    disk.sync_dir(dir)
}

fn holds_records(disk: &dyn Disk, dir: &Path) -> Result<bool> {
    for name in disk.list(dir)? {
        if let Some((_, segment::LOG)) = segment::parse_name(&name) {
            let path = dir.join(name);
            if disk.open(&path, Access::Read)?.size().at("read", &path)? > 0 {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Frees a deleted partition's name. Returns the new path, which the caller removes in time.
pub fn retire(disk: &dyn Disk, dir: &Path, tag: Uuid) -> Result<Option<PathBuf>> {
    rename(disk, dir, tag, DELETED)
}

/// Frees the name of a directory that is damaged or cannot be told whose it is. Any records in it
/// are kept for the operator, at the returned path.
pub fn set_aside(disk: &dyn Disk, dir: &Path, tag: Uuid) -> Result<Option<PathBuf>> {
    match holds_records(disk, dir) {
        Ok(false) => disk.remove(dir).map(|()| None),
        _ => rename(disk, dir, tag, SET_ASIDE),
    }
}

/// Names the directory as Kafka would, within the 255 bytes that a name may have.
fn rename(disk: &dyn Disk, dir: &Path, tag: Uuid, suffix: &str) -> Result<Option<PathBuf>> {
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let name = &name[name.ceil_char_boundary(name.len().saturating_sub(200))..];
    let target = dir.with_file_name(format!("{name}.{:032x}{suffix}", u128::from_be_bytes(tag.0)));
    match disk.rename(dir, &target) {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(|()| Some(target)),
    }
}
