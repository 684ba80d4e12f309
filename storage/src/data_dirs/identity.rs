//! `meta.properties`, in Kafka's format: the cluster and node that a directory belongs to.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use penstock_config::{Property, parse_properties};
use penstock_core::{NodeId, Uuid};

use super::{DataDirError, Result, lock, voters};
use crate::StorageError;
use crate::disk::Disk;

const FILE: &str = "meta.properties";

/// File names that only Apache Kafka creates in a data directory.
const KAFKA_ONLY_NAMES: [&str; 2] = ["__cluster_metadata-0", "bootstrap.checkpoint"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    pub cluster_id: String,
    pub node_id: NodeId,
    pub directory_id: Uuid,
}

impl Identity {
    pub fn store(&self, disk: &dyn Disk, dir: &Path) -> Result<()> {
        let Self { cluster_id, node_id, directory_id } = self;
        let cluster_id = cluster_id.replace('\\', "\\\\");
        let text = format!(
            "version=1\ncluster.id={cluster_id}\nnode.id={node_id}\ndirectory.id={directory_id}\n"
        );
        Ok(disk.replace(&dir.join(FILE), text.as_bytes())?)
    }
}

/// Accepts any printable id, since Kafka does and many deployments use a name instead of a UUID.
pub(super) fn check_cluster_id(id: &str) -> Result<()> {
    let is_plain = (1..=255).contains(&id.len()) && id.bytes().all(|b| b.is_ascii_graphic());
    if is_plain { Ok(()) } else { Err(DataDirError::BadClusterId(id.into())) }
}

/// Reads the identity of `dir`, or returns `None` if `dir` is missing or empty. Any of `all_dirs`
/// may be nested inside `dir`.
pub(super) fn inspect(
    disk: &dyn Disk,
    dir: &Path,
    all_dirs: &[&PathBuf],
) -> Result<Option<Identity>> {
    let names = match disk.list(dir) {
        Err(error) if error.is_not_found() => return Ok(None),
        other => other?,
    };
    let written_by_kafka = || Err(DataDirError::WrittenByKafka { path: dir.into() });
    if names.iter().any(|name| KAFKA_ONLY_NAMES.contains(&name.as_str())) {
        return written_by_kafka();
    }
    let Some(file) = VersionedFile::read(disk, dir.join(FILE))? else {
        let is_expected = |name: &String| {
            let stem = name.strip_suffix(".tmp").unwrap_or(name);
            ["lost+found", lock::FILE, voters::FILE, super::credentials::FILE, FILE].contains(&stem)
                || all_dirs.iter().any(|other| other.starts_with(dir.join(name)))
        };
        return match names.into_iter().find(|name| !is_expected(name)) {
            Some(example) => Err(DataDirError::NotEmpty { path: dir.into(), example }),
            None => Ok(None),
        };
    };
    // Kafka writes version 0 when it runs with ZooKeeper.
    if file.get::<u32>("version")? == 0 {
        return written_by_kafka();
    }
    Ok(Some(Identity {
        cluster_id: file.get("cluster.id")?,
        node_id: NodeId(file.get("node.id")?),
        directory_id: file.get("directory.id")?,
    }))
}

/// A properties file whose `version` is at most 1.
pub(super) struct VersionedFile {
    path: PathBuf,
    properties: Vec<Property>,
}

impl VersionedFile {
    pub fn read(disk: &dyn Disk, path: PathBuf) -> Result<Option<Self>> {
        let Some(bytes) = disk.read(&path)? else { return Ok(None) };
        let properties = parse_properties(&bytes)
            .map_err(|error| StorageError::damaged(&path, error.to_string()))?;
        let file = Self { path, properties };
        match file.get("version")? {
            0 | 1 => Ok(Some(file)),
            version => Err(DataDirError::FromTheFuture { path: file.path, version }),
        }
    }

    pub fn get<T: FromStr>(&self, key: &str) -> Result<T> {
        self.get_with(key, |value| value.parse().ok())
    }

    pub fn get_with<T>(&self, key: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        let found = self.properties.iter().rfind(|property| property.key == key);
        found.and_then(|property| parse(&property.value)).ok_or_else(|| {
            let what = format!("it has no valid {key}. Restore it, or empty the directory");
            StorageError::damaged(&self.path, what).into()
        })
    }
}
