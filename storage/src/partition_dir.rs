//! Partition directories, `<topic>-<index>`: their topic ids, their assignments and their removal.

use std::io::ErrorKind::NotADirectory;
use std::path::{Path, PathBuf};

use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{TopicId, Uuid};

use crate::disk::{Access, Disk, parent};
use crate::{AtPath, Result, StorageError, envelope, epochs, segment};

pub(crate) const METADATA_FILE: &str = "partition.metadata";
/// The file that holds the partition epoch in which a reassignment added this replica. Written from
/// feature level 2 on.
const ASSIGNMENT_FILE: &str = "penstock.assignment";
const ASSIGNMENT_VERSION: u32 = 1;
pub(crate) const DELETED: &str = "-delete";
pub(crate) const STRAY: &str = "-stray";

/// A partition directory found at start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoundDir {
    pub path: PathBuf,
    pub topic_name: String,
    pub index: i32,
    /// The topic id, or `None` if `partition.metadata` is missing or unreadable.
    pub topic: Option<TopicId>,
    /// The epoch that [`mark_assignment`] stored: zero if there is none, `None` if unreadable.
    pub added_in: Option<i32>,
}

#[derive(Debug, Default)]
pub struct DirScan {
    pub partitions: Vec<FoundDir>,
    /// Directories of deleted partitions that the last run did not finish removing.
    pub trash: Vec<PathBuf>,
}

pub fn scan(disk: &dyn Disk, log_dirs: &[PathBuf]) -> Result<DirScan> {
    let mut scan = DirScan::default();
    for log_dir in log_dirs {
        for name in disk.list(log_dir)? {
            let path = log_dir.join(&name);
            if without_suffix(&name, DELETED).is_some()
                || (is_removed(Rule::OwnTrashOnly) && name.ends_with(DELETED))
            {
                scan.trash.push(path);
            } else if let Some((topic_name, index)) = parse_name(&name) {
                let topic = match topic_id(disk, &path) {
                    Err(StorageError::Io { cause, .. }) if cause.kind() == NotADirectory => {
                        continue;
                    }
                    topic => topic?,
                };
                let (topic_name, added_in) = (topic_name.into(), assignment(disk, &path));
                // A directory with neither a topic id nor records is not a partition's.
                if topic.is_some() || holds_records(disk, &path).unwrap_or(true) {
                    scan.partitions.push(FoundDir { path, topic_name, index, topic, added_in });
                }
            }
        }
    }
    Ok(scan)
}

/// Parses `<topic>-<index>` only as Penstock writes it, so `events-01` is not a partition.
pub(crate) fn parse_name(name: &str) -> Option<(&str, i32)> {
    let (topic, text) = name.rsplit_once('-')?;
    Some((topic, text.parse().ok().filter(|index: &i32| index.to_string() == text)?))
}

/// The former name, if [`tagged_path`] could have made this one: `<topic>-<index>.<32 hex digits><suffix>`.
pub(crate) fn without_suffix<'a>(name: &'a str, suffix: &str) -> Option<&'a str> {
    let (partition, tag) = name.strip_suffix(suffix)?.rsplit_once('.')?;
    let is_tag = tag.len() == 32 && tag.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
    (is_tag && parse_name(partition).is_some()).then_some(partition)
}

fn assignment(disk: &dyn Disk, dir: &Path) -> Option<i32> {
    let path = dir.join(ASSIGNMENT_FILE);
    let stored = disk.read(&path).ok()?;
    stored.map_or(Some(0), |bytes| envelope::decode(ASSIGNMENT_VERSION, &bytes, &path).ok())
}

/// Durably ties the directory to the assignment that began in partition epoch `added_in`. Call
/// before the first append. A partition's original replicas have epoch zero and need no file.
pub fn mark_assignment(disk: &dyn Disk, dir: &Path, added_in: i32) -> Result<()> {
    if added_in == 0 {
        return Ok(());
    }
    if assignment(disk, dir) != Some(added_in) {
        disk.create_dir(dir)?;
        let contents = envelope::encode(ASSIGNMENT_VERSION, &added_in);
        return disk.replace(&dir.join(ASSIGNMENT_FILE), &contents);
    }
    // An earlier run may have ended between renaming the file and syncing its name.
    disk.sync_dir(dir)
}

pub(crate) fn topic_id(disk: &dyn Disk, dir: &Path) -> Result<Option<TopicId>> {
    let contents = disk.read(&dir.join(METADATA_FILE))?.unwrap_or_default();
    let text = str::from_utf8(&contents).unwrap_or_default();
    let id = text.strip_prefix("version: 0\ntopic_id: ");
    Ok(id.and_then(|id| id.trim_end().parse().ok()).map(TopicId))
}

/// Creates the directory for `topic`, or checks that the existing directory belongs to `topic`.
pub(crate) fn create_or_check(disk: &dyn Disk, dir: &Path, topic: TopicId) -> Result<()> {
    match topic_id(disk, dir)? {
        Some(found) if found == topic => Ok(()),
        Some(found) => Err(StorageError::damaged(dir, format!("it belongs to topic id {found}"))),
        None => {
            disk.create_dir(dir)?;
            if holds_records(disk, dir)? {
                return Err(StorageError::damaged(dir, format!("it has no {METADATA_FILE}")));
            }
            disk.write(&dir.join(METADATA_FILE), metadata(topic).as_bytes()).map(drop)
        }
    }
}

/// Rewrites the topic id in place, in case an earlier run failed to sync it.
pub(crate) fn rewrite_topic_id(disk: &dyn Disk, dir: &Path, topic: TopicId) -> Result<()> {
    let path = dir.join(METADATA_FILE);
    disk.open(&path, Access::Write)?.write_at(metadata(topic).as_bytes(), 0).at("write", &path)
}

pub(crate) fn replace_topic_id(disk: &dyn Disk, dir: &Path, topic: TopicId) -> Result<()> {
    disk.replace(&dir.join(METADATA_FILE), metadata(topic).as_bytes())
}

/// Fails if the next start would not recognize the directory as belonging to `topic`.
pub fn confirm(disk: &dyn Disk, dir: &Path, topic: TopicId) -> Result<()> {
    if topic_id(disk, dir)? == Some(topic) {
        return Ok(());
    }
    Err(StorageError::damaged(dir, format!("its {METADATA_FILE} has lost the topic id")))
}

fn metadata(topic: TopicId) -> String {
    format!("version: 0\ntopic_id: {topic}")
}

/// Makes the directory itself, its topic id and the names of its files durable.
pub(crate) fn sync_names(disk: &dyn Disk, dir: &Path, is_new: bool) -> Result<()> {
    if is_new {
        let path = dir.join(METADATA_FILE);
        disk.open(&path, Access::Write)?.sync().synced(&path)?;
        disk.sync_dir(parent(dir))?;
    }
    disk.sync_dir(dir)
}

fn holds_records(disk: &dyn Disk, dir: &Path) -> Result<bool> {
    segment_sizes(disk, dir)?.find(|size| !matches!(size, Ok(0))).transpose().map(|it| it.is_some())
}

pub(crate) fn record_bytes(disk: &dyn Disk, dir: &Path) -> Result<u64> {
    segment_sizes(disk, dir)?.sum()
}

fn segment_sizes(disk: &dyn Disk, dir: &Path) -> Result<impl Iterator<Item = Result<u64>>> {
    let is_segment = |name: &String| matches!(segment::parse_name(name), Some((_, segment::LOG)));
    let paths = disk.list(dir)?.into_iter().filter(is_segment).map(|name| dir.join(name));
    Ok(paths.map(|path| disk.open(&path, Access::Read)?.size().at("read", &path)))
}

/// Renames a deleted partition's directory, and returns the new path for the caller to remove.
pub fn rename_deleted(disk: &dyn Disk, dir: &Path, tag: Uuid) -> Result<Option<PathBuf>> {
    rename(disk, dir, tag, DELETED)
}

/// Moves aside a directory that is damaged or has no known owner, under a `-stray` name that is
/// returned. A directory with no records and no foreign files is removed instead.
pub fn set_aside(disk: &dyn Disk, dir: &Path, tag: Uuid) -> Result<Option<PathBuf>> {
    let is_own = |name: &String| {
        segment::parse_name(name).is_some()
            || [METADATA_FILE, epochs::FILE_NAME].contains(&name.as_str())
            || name.starts_with("penstock.")
    };
    match holds_records(disk, dir) {
        Ok(false) if disk.list(dir)?.iter().all(is_own) => disk.remove(dir).map(|()| None),
        _ => rename(disk, dir, tag, STRAY),
    }
}

/// Moves aside whatever has the name of a new replica's directory. Also syncs `earlier_homes`, the
/// data directories that may have held the partition, so that a power loss cannot bring it back.
pub fn clear_for_new_replica(
    disk: &dyn Disk,
    dir: &Path,
    tag: Uuid,
    earlier_homes: &[PathBuf],
) -> Result<()> {
    if let Some(kept) = set_aside(disk, dir, tag)? {
        let (dir, kept) = (dir.display(), kept.display());
        tracing::warn!("a new replica needs {dir}; what was there is kept in {kept}");
    }
    earlier_homes.iter().try_for_each(|home| disk.sync_dir(home))
}

/// The directory's name with a tag and a suffix as in Kafka, within the 255 bytes that it may have.
pub(crate) fn tagged_path(dir: &Path, tag: Uuid, suffix: &str) -> PathBuf {
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let name = &name[name.ceil_char_boundary(name.len().saturating_sub(200))..];
    dir.with_file_name(format!("{name}.{:032x}{suffix}", u128::from_be_bytes(tag.0)))
}

fn rename(disk: &dyn Disk, dir: &Path, tag: Uuid, suffix: &str) -> Result<Option<PathBuf>> {
    let target = tagged_path(dir, tag, suffix);
    match disk.rename(dir, &target) {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(|()| Some(target)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::MemoryDisk;

    const TAG: Uuid = Uuid([7; 16]);

    #[test]
    fn only_names_that_penstock_makes_are_taken_for_partitions_or_trash() {
        let (disk, long) = (MemoryDisk::default(), format!("/{}-12", "t".repeat(249)));
        for name in ["/do-not-delete", "/a-0.old-delete", "/a-01", "/a-0", &long] {
            create_or_check(&disk, name.as_ref(), TopicId(TAG)).unwrap();
        }
        disk.create_dir("/backup-2024".as_ref()).unwrap();
        let renamed = rename_deleted(&disk, long.as_ref(), TAG).unwrap();
        let found = scan(&disk, &["/".into()]).unwrap();
        assert_eq!(found.trash, Vec::from_iter(renamed));
        assert_eq!(Vec::from_iter(found.partitions.iter().map(|it| &it.path)), ["/a-0"]);
    }

    #[test]
    fn setting_aside_removes_only_a_directory_with_nothing_but_our_own_empty_files() {
        let (disk, dir) = (MemoryDisk::default(), Path::new("/a-0"));
        create_or_check(&disk, dir, TopicId(TAG)).unwrap();
        mark_assignment(&disk, dir, 3).unwrap();
        assert_eq!(set_aside(&disk.fork(), dir, TAG).unwrap(), None);
        disk.write(&dir.join("notes.txt"), b"mine").unwrap();
        let kept = set_aside(&disk, dir, TAG).unwrap().unwrap();
        assert_eq!(disk.read(&kept.join("notes.txt")).unwrap().unwrap(), b"mine");
    }
}
