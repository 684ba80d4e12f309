//! Formats, checks and locks a node's data directories.
//!
//! All directories are checked before any is written to, so a rejected directory stays untouched.

mod credentials;
mod error;
mod identity;
mod lock;
#[cfg(test)]
mod tests;
mod voters;

use std::path::{Path, PathBuf};

use penstock_config::NodeConfig;
use penstock_core::Uuid;
use penstock_core::access::Change;

use crate::disk::{Disk, File, parent};
pub use error::DataDirError;
use identity::Identity;
pub use voters::{InitialVoters, Voters};

type Result<T> = std::result::Result<T, DataDirError>;

/// The directories of a starting node, which stay locked until this value is dropped.
#[derive(Debug)]
pub struct DataDirs {
    pub cluster_id: String,
    /// The log directories, in the order of `log.dirs`.
    pub log_dirs: Vec<DataDir>,
    /// The metadata directory, which may also be one of `log_dirs`.
    pub metadata_dir: DataDir,
    /// The voters in order of id. Empty if only `controller.quorum.bootstrap.servers` is set.
    pub voters: Voters,
    /// The credentials that a new cluster starts with.
    pub credentials: Vec<Change>,
    /// The directories that this start formatted.
    pub formatted: Vec<PathBuf>,
    _locks: Vec<File>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataDir {
    pub path: PathBuf,
    pub id: Uuid,
}

#[derive(Clone, Debug)]
pub struct FormatOptions {
    pub cluster_id: String,
    /// Whether to skip directories that are already formatted for this node, instead of failing.
    pub ignore_formatted: bool,
    pub initial_voters: InitialVoters,
    pub credentials: Vec<Change>,
}

/// Formats the node's directories, and returns the paths of the newly formatted ones.
pub fn format(
    disk: &dyn Disk,
    config: &NodeConfig,
    options: &FormatOptions,
    rng: &mut fastrand::Rng,
) -> Result<Vec<PathBuf>> {
    let quorum = options.initial_voters.resolve(config)?;
    let (mut scan, _locks) = FormatScan::locked(disk, config, Some(&options.cluster_id), |scan| {
        match scan.dirs.iter().find(|(_, identity)| identity.is_some()) {
            Some((path, _)) if !options.ignore_formatted => {
                Err(DataDirError::AlreadyFormatted { path: path.clone() })
            }
            _ => Ok(()),
        }
    })?;
    scan.format_empty(disk, config, &options.cluster_id, (&quorum, &options.credentials), rng)
}

/// Checks and locks the directories for a starting node.
///
/// Empty directories are formatted if `cluster_id` is given, or if the node is a cluster by itself
/// and has no settings file, since a generated id then cannot conflict with another node's.
pub fn open(
    disk: &dyn Disk,
    config: &NodeConfig,
    cluster_id: Option<&str>,
    rng: &mut fastrand::Rng,
) -> Result<DataDirs> {
    let only_voter = matches!(config.voters[..], [(id, _)] if id == config.node_id);
    let may_invent_id = config.is_alone_by_default() || !config.has_file && only_voter;
    let (mut scan, locks) = FormatScan::locked(disk, config, cluster_id, |scan| {
        match scan.dirs.iter().find(|(_, identity)| identity.is_none()) {
            Some((path, _)) if cluster_id.is_none() && !may_invent_id => {
                Err(scan.unformatted(path, config))
            }
            Some((path, _)) if *path == config.metadata_log_dir => {
                InitialVoters::FromSettings.resolve(config).map(drop)
            }
            _ => Ok(()),
        }
    })?;
    let cluster_id = scan.cluster_id.clone().unwrap_or_else(|| Uuid::random(rng).to_string());
    let formatted =
        scan.format_empty(disk, config, &cluster_id, (&Default::default(), &[]), rng)?;
    Ok(DataDirs {
        cluster_id,
        log_dirs: config.log_dirs.iter().map(|path| scan.formatted(path)).collect(),
        metadata_dir: scan.formatted(&config.metadata_log_dir),
        voters: voters::effective(disk, config)?,
        credentials: credentials::read(disk, &config.metadata_log_dir)?,
        formatted,
        _locks: locks,
    })
}

/// The identities found in a node's directories, each checked to belong to this node.
struct FormatScan {
    /// Each directory with its identity, or `None` if it is empty. The metadata directory is first.
    dirs: Vec<(PathBuf, Option<Identity>)>,
    cluster_id: Option<String>,
}

impl FormatScan {
    /// Scans and locks the directories. Locking writes a file, so `validate` runs before locking.
    /// It runs again afterwards, in case another process changed a directory in between.
    fn locked(
        disk: &dyn Disk,
        config: &NodeConfig,
        cluster_id: Option<&str>,
        validate: impl Fn(&Self) -> Result<()>,
    ) -> Result<(Self, Vec<File>)> {
        cluster_id.map_or(Ok(()), identity::check_cluster_id)?;
        let before = Self::take(disk, config, cluster_id)?;
        validate(&before)?;
        let locks = before.dirs.iter().map(|(path, _)| lock::acquire(disk, path));
        let locks = locks.collect::<Result<_>>()?;
        let scan = Self::take(disk, config, cluster_id)?;
        validate(&scan)?;
        Ok((scan, locks))
    }

    fn take(disk: &dyn Disk, config: &NodeConfig, cluster_id: Option<&str>) -> Result<Self> {
        let mut paths = vec![&config.metadata_log_dir];
        paths.extend(config.log_dirs.iter().filter(|&dir| *dir != config.metadata_log_dir));
        let mut scan = Self { dirs: Vec::new(), cluster_id: cluster_id.map(String::from) };
        for &path in &paths {
            let identity = identity::inspect(disk, path, &paths)?;
            if let Some(identity) = &identity {
                scan.check_identity(path, identity, config)?;
            }
            scan.dirs.push((path.clone(), identity));
        }
        Ok(scan)
    }

    fn check_identity(&mut self, path: &Path, found: &Identity, config: &NodeConfig) -> Result<()> {
        let path = path.to_path_buf();
        let expected = self.cluster_id.get_or_insert_with(|| found.cluster_id.clone());
        if found.cluster_id != *expected {
            let (found, expected) = (found.cluster_id.clone(), expected.clone());
            return Err(DataDirError::OtherCluster { path, found, expected });
        }
        if found.node_id != config.node_id {
            let (found, expected) = (found.node_id, config.node_id);
            return Err(DataDirError::OtherNode { path, found, expected });
        }
        match self.dirs.iter().find(|(_, other)| other.as_ref() == Some(found)) {
            Some((other, _)) => Err(DataDirError::Duplicate { path, other: other.clone() }),
            None => Ok(()),
        }
    }

    fn unformatted(&self, path: &Path, config: &NodeConfig) -> DataDirError {
        let mut arguments = match &self.cluster_id {
            Some(id) => format!("--cluster-id {id} --ignore-formatted"),
            None => "--cluster-id ID".into(),
        };
        if config.is_controller && config.voters.is_empty() && self.cluster_id.is_none() {
            arguments.push_str(" --standalone");
        }
        DataDirError::Unformatted { path: path.into(), arguments }
    }

    /// Formats the empty directories. Each identity is written last, so a crash leaves a directory
    /// either formatted or empty.
    fn format_empty(
        &mut self,
        disk: &dyn Disk,
        config: &NodeConfig,
        cluster_id: &str,
        (quorum, credentials): (&voters::Quorum, &[Change]),
        rng: &mut fastrand::Rng,
    ) -> Result<Vec<PathBuf>> {
        let mut formatted = Vec::new();
        for (path, slot) in self.dirs.iter_mut().filter(|(_, identity)| identity.is_none()) {
            let mut directory_id = Uuid::random(rng);
            if *path == config.metadata_log_dir {
                voters::store(disk, path, &quorum.voters)?;
                credentials::store(disk, path, credentials)?;
                directory_id = quorum.own_directory_id.unwrap_or(directory_id);
            }
            sync_ancestors(disk, path)?;
            let identity =
                Identity { cluster_id: cluster_id.into(), node_id: config.node_id, directory_id };
            identity.store(disk, path)?;
            *slot = Some(identity);
            formatted.push(path.clone());
        }
        Ok(formatted)
    }

    fn formatted(&self, path: &Path) -> DataDir {
        let found = self.dirs.iter().find(|(other, _)| other == path);
        let identity = found.and_then(|(_, identity)| identity.as_ref());
        DataDir { path: path.into(), id: identity.expect("all are formatted by now").directory_id }
    }
}

/// Syncs the ancestors of a new directory, so that its path survives a power loss.
fn sync_ancestors(disk: &dyn Disk, dir: &Path) -> Result<()> {
    for name in dir.ancestors().filter(|path| path.file_name().is_some()) {
        match disk.sync_dir(parent(name)).map_err(DataDirError::from) {
            // This user did not create an ancestor that it cannot read, so no sync is needed.
            Err(DataDirError::NoAccess { .. }) => break,
            other => other?,
        }
    }
    Ok(())
}
