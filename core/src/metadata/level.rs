//! Feature levels, which let two releases share a cluster.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The stored and sent formats that a cluster's nodes may write. The metadata log holds the level,
/// which only rises. No node writes a format above the cluster's level, so a node can be downgraded
/// until the level is raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FeatureLevel(pub u8);

impl FeatureLevel {
    /// The formats of release 0.1.0.
    pub const V1: Self = Self(1);
    /// Metadata has tagged fields, and records deleted topics, reassigned replicas and the
    /// cluster-wide settings of every node.
    pub const V2: Self = Self(2);

    /// The lowest level that this release reads.
    pub const OLDEST: Self = Self::V1;
    /// The highest level that this release reads.
    pub const NEWEST: Self = Self::V2;
}

/// A log that records no level was created by release 0.1.0.
impl Default for FeatureLevel {
    fn default() -> Self {
        Self::V1
    }
}

impl fmt::Display for FeatureLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
