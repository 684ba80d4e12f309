//! What a controller keeps on disk, as it passes between Raft and the file that holds it.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{FeatureLevel, Image};
use crate::NodeId;

/// Identifies one incarnation of a node's metadata log. A node that loses its log returns under a
/// new id, so that it cannot contradict votes and acknowledgements that it has forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RaftId(pub u64);

impl RaftId {
    const INITIAL: u32 = 1;

    /// The id of an initial voter, which bootstraps a cluster.
    pub fn initial(node: NodeId) -> Self {
        Self::new(node, Self::INITIAL)
    }

    /// An id for joining a cluster that is already running.
    pub fn fresh(node: NodeId, rng: &mut fastrand::Rng) -> Self {
        Self::new(node, rng.u32(Self::INITIAL + 1..))
    }

    fn new(node: NodeId, incarnation: u32) -> Self {
        Self(u64::from(incarnation) << 32 | u64::from(node.0 as u32))
    }

    pub fn node(self) -> NodeId {
        NodeId(self.0 as i32)
    }
}

impl fmt::Display for RaftId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:x}", self.node(), self.0 >> 32)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub index: u64,
    pub term: u64,
    pub changes_quorum: bool,
    /// An encoded `Vec<Record>`, or empty.
    pub records: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// The term of the entry at the image's index.
    pub term: u64,
    pub image: Arc<Image>,
}

/// The whole state of a Raft log, or one atomic write to the log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RaftState {
    /// The feature level to encode the state at, which is at least the snapshot's level.
    pub level: FeatureLevel,
    /// The node's Raft id, which is `None` only in an empty log.
    pub id: Option<RaftId>,
    pub term: u64,
    pub vote: Option<RaftId>,
    pub commit: u64,
    /// The latest snapshot. In a write, a snapshot replaces the earlier snapshot and all entries.
    pub snapshot: Option<Snapshot>,
    /// Consecutive entries. In a write, they replace all entries from the first one's index on.
    pub entries: Vec<Entry>,
}

impl RaftState {
    /// Applies a later write.
    pub fn merge(&mut self, write: Self) {
        (self.id, self.term, self.vote) = (write.id, write.term, write.vote);
        (self.level, self.commit) = (self.level.max(write.level), write.commit);
        if write.snapshot.is_some() {
            self.snapshot = write.snapshot;
            self.entries.clear();
        }
        if let Some(first) = write.entries.first() {
            self.entries.truncate(self.entries.partition_point(|entry| entry.index < first.index));
        }
        self.entries.extend(write.entries);
    }
}
