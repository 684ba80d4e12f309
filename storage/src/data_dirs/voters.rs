//! The controllers that a cluster starts with, when its settings do not list them.

use std::path::Path;

use penstock_config::{NodeConfig, parse_voters};
use penstock_core::{Endpoint, NodeId, Uuid};

use super::identity::VersionedFile;
use super::{DataDirError, Result};
use crate::disk::Disk;

pub(super) const FILE: &str = "initial-voters.properties";

pub type Voters = Vec<(NodeId, Endpoint)>;

/// Where formatting takes the initial voters from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InitialVoters {
    /// The voters are those of `controller.quorum.voters`.
    FromSettings,
    /// This node is the only voter.
    Standalone,
    /// The voters are listed as `ID@HOST:PORT:DIRECTORY_ID,...`. The directory ids are optional.
    Listed(String),
    /// No voters are recorded, and the node discovers a quorum that is already running.
    None,
}

/// What formatting records about the quorum.
#[derive(Default)]
pub(super) struct Quorum {
    pub voters: Voters,
    pub own_directory_id: Option<Uuid>,
}

fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(DataDirError::BadQuorum(message.into()))
}

impl InitialVoters {
    pub(super) fn resolve(&self, config: &NodeConfig) -> Result<Quorum> {
        let lacks_voters = config.is_controller && config.voters.is_empty();
        let quorum = match self {
            Self::FromSettings if lacks_voters && !config.is_alone_by_default() => {
                return refuse(
                    "this controller does not know who else votes. Set controller.quorum.voters, \
                     or run `penstock storage format` with --standalone, --initial-controllers \
                     or --no-initial-controllers",
                );
            }
            Self::FromSettings | Self::None => return Ok(Quorum::default()),
            Self::Standalone => Quorum { voters: alone(config), own_directory_id: None },
            Self::Listed(text) => parse_listed(text, config.node_id)?,
        };
        let ids = |voters: &Voters| voters.iter().map(|(id, _)| *id).collect::<Vec<_>>();
        let (own, given, set) = (config.node_id, ids(&quorum.voters), ids(&config.voters));
        match (given.contains(&own), config.is_controller) {
            (true, false) => refuse(format!(
                "node {own} cannot be an initial controller: its process.roles lacks controller"
            )),
            (false, true) => refuse(format!(
                "--initial-controllers must include this controller, node {own}; \
                 to join later, use --no-initial-controllers"
            )),
            _ if !set.is_empty() && set != given => refuse(format!(
                "the initial controllers would be {given:?}, but controller.quorum.voters \
                 has {set:?}. Leave out the flag or the setting"
            )),
            _ => Ok(quorum),
        }
    }
}

/// Returns this node as the only voter. A node without a controller listener gets no connections
/// from other nodes, so any of its addresses will do.
fn alone(config: &NodeConfig) -> Voters {
    let listener = config.listeners.iter().min_by_key(|listener| !listener.is_controller);
    listener.map(|listener| (config.node_id, listener.advertised.clone())).into_iter().collect()
}

fn parse_listed(text: &str, own: NodeId) -> Result<Quorum> {
    let mut own_directory_id = None;
    let mut plain = Vec::new();
    for item in text.split(',').map(str::trim) {
        let split = item.rsplit_once(':').and_then(|(voter, id)| Some((voter, id.parse().ok()?)));
        if item.starts_with(&format!("{own}@")) {
            own_directory_id = split.map(|(_, id)| id);
        }
        plain.push(split.map_or(item, |(voter, _)| voter));
    }
    match parse_voters(&plain.join(",")) {
        Some(voters) if !voters.is_empty() => Ok(Quorum { voters, own_directory_id }),
        _ => refuse(format!(
            "--initial-controllers cannot be {text:?}: it must be a list of \
             ID@HOST:PORT:DIRECTORY_ID with distinct ids"
        )),
    }
}

pub(super) fn store(disk: &dyn Disk, dir: &Path, voters: &Voters) -> Result<()> {
    let path = dir.join(FILE);
    if voters.is_empty() {
        // An interrupted format may have left the file behind.
        return Ok(disk.remove(&path)?);
    }
    let list: Vec<_> = voters.iter().map(|(id, endpoint)| format!("{id}@{endpoint}")).collect();
    Ok(disk.replace(&path, format!("version=1\nvoters={}\n", list.join(",")).as_bytes())?)
}

/// Returns the voters from the settings, or else from formatting, or else this node by default.
pub(super) fn effective(disk: &dyn Disk, config: &NodeConfig) -> Result<Voters> {
    if !config.voters.is_empty() {
        return Ok(config.voters.clone());
    }
    match VersionedFile::read(disk, config.metadata_log_dir.join(FILE))? {
        Some(file) => file.get_with("voters", parse_voters),
        None if config.is_alone_by_default() => Ok(alone(config)),
        None if config.bootstrap_controllers.is_empty() => refuse(
            "this node has no way to find the controllers. Set controller.quorum.voters or \
             controller.quorum.bootstrap.servers",
        ),
        None => Ok(Vec::new()),
    }
}
