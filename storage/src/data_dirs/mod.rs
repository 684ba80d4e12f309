//! Formats, checks and locks a node's data directories.
//!
//! Every directory is looked at before any is written to, so one that is refused stays untouched.

mod error;
mod identity;
mod lock;
mod seed;
#[cfg(test)]
mod tests;
mod voters;

use std::path::{Path, PathBuf};

use penstock_config::NodeConfig;
use penstock_core::Uuid;
use penstock_core::access::Change;

pub use error::DataDirError;
use identity::Identity;
pub use voters::{InitialVoters, Voters};

use crate::disk::{Disk, File, parent};

type Result<T> = std::result::Result<T, DataDirError>;

/// The directories of a starting node. They stay locked until this is dropped.
#[derive(Debug)]
pub struct DataDirs {
    pub cluster_id: String,
    /// In the order of `log.dirs`.
    pub log_dirs: Vec<DataDir>,
    /// It may also be one of `log_dirs`.
    pub metadata_dir: DataDir,
    /// In order of id. Empty when only `controller.quorum.bootstrap.servers` leads to them.
    pub voters: Voters,
    /// The credentials that a new cluster starts with.
    pub seed: Vec<Change>,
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
    /// Pass over directories that are already this node's, rather than fail.
    pub ignore_formatted: bool,
    pub initial_voters: InitialVoters,
    pub seed: Vec<Change>,
}

/// Formats the node's directories, and returns those that it wrote to.
pub fn format(
    disk: &dyn Disk,
    config: &NodeConfig,
    options: &FormatOptions,
    rng: &mut fastrand::Rng,
) -> Result<Vec<PathBuf>> {
    let quorum = options.initial_voters.resolve(config)?;
    let (mut survey, _locks) = Survey::locked(disk, config, Some(&options.cluster_id), |survey| {
        match survey.dirs.iter().find(|(_, identity)| identity.is_some()) {
            Some((path, _)) if !options.ignore_formatted => {
                Err(DataDirError::AlreadyFormatted { path: path.clone() })
            }
            _ => Ok(()),
        }
    })?;
    survey.format_empty(disk, config, &options.cluster_id, (&quorum, &options.seed), rng)
}

/// Checks and locks the directories for a starting node.
///
/// Empty ones are formatted if `cluster_id` is given, or if the node has no settings file and is a
/// cluster by itself, so that an id made up here cannot disagree with another node's.
pub fn open(
    disk: &dyn Disk,
    config: &NodeConfig,
    cluster_id: Option<&str>,
    rng: &mut fastrand::Rng,
) -> Result<DataDirs> {
    let only_voter = matches!(config.voters[..], [(id, _)] if id == config.node_id);
    let may_invent_id = config.is_alone_by_default() || !config.has_file && only_voter;
    let (mut survey, locks) = Survey::locked(disk, config, cluster_id, |survey| {
        match survey.dirs.iter().find(|(_, identity)| identity.is_none()) {
            Some((path, _)) if cluster_id.is_none() && !may_invent_id => {
                Err(survey.unformatted(path, config))
            }
            Some((path, _)) if *path == config.metadata_log_dir => {
                InitialVoters::FromSettings.resolve(config).map(drop)
            }
            _ => Ok(()),
        }
    })?;
    let cluster_id = survey.cluster_id.clone().unwrap_or_else(|| Uuid::random(rng).to_string());
    let formatted =
        survey.format_empty(disk, config, &cluster_id, (&Default::default(), &[]), rng)?;
    Ok(DataDirs {
        cluster_id,
        log_dirs: config.log_dirs.iter().map(|path| survey.formatted(path)).collect(),
        metadata_dir: survey.formatted(&config.metadata_log_dir),
        voters: voters::in_force(disk, config)?,
        seed: seed::read(disk, &config.metadata_log_dir)?,
        formatted,
        _locks: locks,
    })
}

/// What a node's directories hold, all of it known to be this node's.
struct Survey {
    /// The metadata directory first. An empty one has no identity.
    dirs: Vec<(PathBuf, Option<Identity>)>,
    cluster_id: Option<String>,
}

impl Survey {
    /// Locking writes a file, so `vet` judges the directories before it, and again after it in
    /// case another process got in between.
    fn locked(
        disk: &dyn Disk,
        config: &NodeConfig,
        cluster_id: Option<&str>,
        vet: impl Fn(&Self) -> Result<()>,
    ) -> Result<(Self, Vec<File>)> {
        cluster_id.map_or(Ok(()), identity::check_cluster_id)?;
        let before = Self::take(disk, config, cluster_id)?;
        vet(&before)?;
        let locks = before.dirs.iter().map(|(path, _)| lock::acquire(disk, path));
        let locks = locks.collect::<Result<_>>()?;
        let survey = Self::take(disk, config, cluster_id)?;
        vet(&survey)?;
        Ok((survey, locks))
    }

    fn take(disk: &dyn Disk, config: &NodeConfig, cluster_id: Option<&str>) -> Result<Self> {
        let mut paths = vec![&config.metadata_log_dir];
        paths.extend(config.log_dirs.iter().filter(|&dir| *dir != config.metadata_log_dir));
        let mut survey = Self { dirs: Vec::new(), cluster_id: cluster_id.map(String::from) };
        for &path in &paths {
            let identity = identity::inspect(disk, path, &paths)?;
            if let Some(identity) = &identity {
                survey.admit(path, identity, config)?;
            }
            survey.dirs.push((path.clone(), identity));
        }
        Ok(survey)
    }

    fn admit(&mut self, path: &Path, found: &Identity, config: &NodeConfig) -> Result<()> {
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

    /// A directory's identity is written last, so a crash leaves it either formatted or empty.
    fn format_empty(
        &mut self,
        disk: &dyn Disk,
        config: &NodeConfig,
        cluster_id: &str,
        (quorum, seed): (&voters::Quorum, &[Change]),
        rng: &mut fastrand::Rng,
    ) -> Result<Vec<PathBuf>> {
        let mut formatted = Vec::new();
        for (path, slot) in self.dirs.iter_mut().filter(|(_, identity)| identity.is_none()) {
            let mut directory_id = Uuid::random(rng);
            if *path == config.metadata_log_dir {
                voters::store(disk, path, &quorum.voters)?;
                seed::store(disk, path, seed)?;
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

/// Makes the names that lead to a new directory durable.
fn sync_ancestors(disk: &dyn Disk, dir: &Path) -> Result<()> {
    for name in dir.ancestors().filter(|path| path.file_name().is_some()) {
        match disk.sync_dir(parent(name)).map_err(DataDirError::from) {
            // One that this user may not read was not made by this user.
            Err(DataDirError::NoAccess { .. }) => break,
            other => other?,
        }
    }
    Ok(())
}
