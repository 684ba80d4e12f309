//! Finds the directories of partitions that the metadata has lost, whether they still have their
//! names or were set aside, and gives them to the replicas that adopt them.

use std::cmp::Reverse;
use std::io::ErrorKind::NotADirectory;
use std::path::{Path, PathBuf};

use penstock_core::{PartitionId, TopicId, Uuid};

use crate::disk::{Disk, parent};
use crate::partition_dir::{self, STRAY, parse_name, record_bytes, topic_id, without_suffix};
use crate::{Result, StorageError};

pub struct UnknownDir {
    pub path: PathBuf,
    pub id: PartitionId,
    pub topic_name: String,
    pub is_set_aside: bool,
    pub bytes: u64,
}

impl UnknownDir {
    /// Whether `topic`, which adopts the logs of the topic `lost`, may take this directory. If the
    /// two differ, `lost` still exists, and keeps every directory that is not set aside.
    pub fn serves(&self, topic: TopicId, lost: TopicId) -> bool {
        self.id.topic == topic || (self.id.topic == lost && self.is_set_aside)
    }
}

/// The directories in `log_dir` whose partition index passes `has_index` and that pass `is_wanted`,
/// which does not see their size yet. Those that were not set aside come first, and then the largest.
pub fn find(
    disk: &dyn Disk,
    log_dir: &Path,
    has_index: impl Fn(i32) -> bool,
    is_wanted: impl Fn(&UnknownDir) -> bool,
) -> Result<Vec<UnknownDir>> {
    let mut found = Vec::new();
    for name in disk.list(log_dir)? {
        let former = without_suffix(&name, STRAY);
        let parsed = parse_name(former.unwrap_or(&name)).filter(|(_, index)| has_index(*index));
        let (Some((topic_name, index)), path) = (parsed, log_dir.join(&name)) else { continue };
        let topic = match topic_id(disk, &path) {
            Err(StorageError::Io { cause, .. }) if cause.kind() == NotADirectory => None,
            topic => topic?,
        };
        let Some(id) = topic.map(|topic| PartitionId { topic, index }) else { continue };
        let dir = UnknownDir {
            path,
            id,
            topic_name: topic_name.into(),
            is_set_aside: former.is_some(),
            bytes: 0,
        };
        if is_wanted(&dir) {
            let bytes = record_bytes(disk, &dir.path)?;
            found.push(UnknownDir { bytes, ..dir });
        }
    }
    found.sort_by_key(|dir| (dir.is_set_aside, Reverse(dir.bytes)));
    Ok(found)
}

/// Durably makes `dir` of the directory beside it that [serves](UnknownDir::serves) the partition, if
/// there is one. Anything else of that name is set aside under `tag`.
pub fn claim(disk: &dyn Disk, dir: &Path, id: PartitionId, lost: TopicId, tag: Uuid) -> Result<()> {
    let found = find(disk, parent(dir), |index| index == id.index, |it| it.serves(id.topic, lost))?;
    if found.iter().all(|it| it.path != dir) {
        partition_dir::clear_for_new_replica(disk, dir, tag, &[])?;
        if let Some(best) = found.first() {
            tracing::info!("adopting {} as {}", best.path.display(), dir.display());
            partition_dir::replace_topic_id(disk, &best.path, id.topic)?;
            disk.rename(&best.path, dir)?;
        }
    }
    disk.sync_dir(parent(dir))
}
