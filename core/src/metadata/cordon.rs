//! Cordoned log directories, which take no new replicas (KIP-1066). A broker is cordoned when all
//! of its log directories are.

use std::path::Path;

use super::{FeatureLevel, Image, Partition};
use crate::NodeId;
use crate::protocol::{ALL_LOG_DIRS, CORDONED_LOG_DIRS};

/// The key under which [`Broker::file_settings`](super::Broker::file_settings) lists a broker's log
/// directories, as absolute paths.
pub const LOG_DIRS: &str = "log.dirs";

fn paths(list: &str) -> impl Iterator<Item = &Path> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Path::new)
}

/// Whether a value of `cordoned.log.dirs` covers the log directory with this absolute path.
pub fn is_listed(cordoned: &str, dir: &Path) -> bool {
    paths(cordoned).any(|path| path == dir || path == ALL_LOG_DIRS)
}

/// Checks a value of `cordoned.log.dirs` against a list of the broker's log directories.
pub fn check_cordoned(cordoned: &str, log_dirs: &str) -> Result<(), String> {
    match paths(cordoned).find(|path| !paths(log_dirs).any(|dir| dir == *path)) {
        Some(path) if cordoned.trim() != ALL_LOG_DIRS => Err(format!(
            "{CORDONED_LOG_DIRS} cannot have {}: it must be {ALL_LOG_DIRS} alone, or some of \
             {log_dirs}",
            path.display()
        )),
        _ => Ok(()),
    }
}

impl Image {
    /// A broker's `cordoned.log.dirs`: its dynamic value, or else the one in its file. The setting
    /// takes effect from level 2 on.
    pub fn cordoned_log_dirs(&self, node: NodeId) -> &str {
        let dynamic = self.broker_overrides.get(&node).and_then(|it| it.get(CORDONED_LOG_DIRS));
        let set = dynamic.or_else(|| self.brokers.get(&node)?.file_settings.get(CORDONED_LOG_DIRS));
        set.filter(|_| self.level >= FeatureLevel::V2).map_or("", |list| list.trim())
    }

    /// A registered broker's log directories, as a list of absolute paths. Set from level 2 on.
    pub fn log_dirs(&self, node: NodeId) -> Option<&str> {
        self.brokers.get(&node)?.file_settings.get(LOG_DIRS).map(String::as_str)
    }

    pub fn is_cordoned(&self, node: NodeId) -> bool {
        match self.cordoned_log_dirs(node) {
            "" => false,
            ALL_LOG_DIRS => true,
            cordoned => {
                self.log_dirs(node).is_some_and(|all| paths(all).all(|it| is_listed(cordoned, it)))
            }
        }
    }

    /// The first replica that is not cordoned, or else the first replica.
    pub fn preferred_leader(&self, partition: &Partition) -> Option<NodeId> {
        partition.replicas.iter().copied().min_by_key(|node| self.is_cordoned(*node))
    }
}
