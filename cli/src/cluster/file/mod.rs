//! The file that `cluster export` writes and `cluster apply` reads. Whatever the cluster might
//! refuse keeps its line, so that the error can name that line.

mod access;
mod read;
mod tree;
mod write;

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Error, anyhow};
use penstock_client::{Config, Resource, TopicPartition};
use penstock_core::access::{Acl, Credential, Entity, EntityType, Scram};
use penstock_core::protocol::CORDONED_LOG_DIRS;
use penstock_core::{NodeId, Offset};

use crate::output::printable;
pub use read::read;
pub use write::to_yaml;

pub const VERSION: u32 = 1;

/// A value, and the line of the file on which it is named.
#[derive(Clone, Debug)]
pub struct Located<T> {
    pub line: usize,
    pub value: T,
}

pub type Configs = BTreeMap<String, Located<String>>;
pub type NamedConfigs = BTreeMap<String, Located<Configs>>;
/// Makes a group or a subscription from its name.
pub type Named = fn(&str) -> Resource<'_>;
pub type Quotas = BTreeMap<String, Located<f64>>;
pub type Offsets = BTreeMap<TopicPartition, Located<Offset>>;
pub type Users = BTreeMap<String, BTreeMap<Scram, Credential>>;

/// A section that the file lacks is `None`, and says nothing about the cluster.
#[derive(Default)]
pub struct ClusterFile {
    pub configs: Option<Located<Configs>>,
    pub brokers: Option<BTreeMap<NodeId, Located<Configs>>>,
    pub topics: Option<BTreeMap<String, Located<Topic>>>,
    pub users: Option<Located<Users>>,
    /// Each ACL, with its line.
    pub acls: Option<BTreeMap<Acl, usize>>,
    pub quotas: Option<BTreeMap<Entity, Located<Quotas>>>,
    pub client_metrics: Option<NamedConfigs>,
    pub group_configs: Option<NamedConfigs>,
    pub groups: Option<BTreeMap<String, Located<Offsets>>>,
}

#[derive(Default)]
pub struct Topic {
    pub partitions: Option<Located<i32>>,
    pub replication_factor: Option<Located<i16>>,
    pub configs: Configs,
}

/// Whether a file should list this setting. A cordon belongs to one cluster's maintenance, so a file
/// neither carries it to another cluster nor ends it by leaving it out.
pub fn is_exported(config: &Config) -> bool {
    config.is_override && config.name != CORDONED_LOG_DIRS
}

/// The keys of a quota's entry that name an entity of this type, and its default.
pub fn entity_keys(kind: EntityType) -> [&'static str; 2] {
    match kind {
        EntityType::User => ["user", "default_user"],
        EntityType::ClientId => ["client_id", "default_client_id"],
        EntityType::Address => ["ip", "default_ip"],
    }
}

/// An error that names a line of the file.
pub fn at_line(line: usize, cause: impl Display) -> Error {
    anyhow!("line {line}: {}", printable(&format!("{cause:.2000}", cause = cause.to_string())))
}
