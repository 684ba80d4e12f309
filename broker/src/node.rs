//! What a node's threads share: things fixed at start, and the throttles.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use penstock_config::NodeConfig;
use penstock_coordinator::Memory;
use penstock_storage::disk::SharedDisk;

use crate::throttle::{ClientQuotaManager, Throttle};

/// Numbers a node's client connections from 1, in the order that it accepted them.
pub type ConnectionNumber = u64;

#[derive(Debug)]
pub struct Node {
    pub config: NodeConfig,
    pub cluster_id: String,
    pub disk: SharedDisk,
    pub capacity: Capacity,
    pub coordinator_memory: Memory,
    pub(crate) leader_throttle: Throttle,
    pub(crate) follower_throttle: Throttle,
    pub(crate) quotas: ClientQuotaManager,
    /// For each log directory, how many shards have overdue I/O in it.
    pub(crate) overdue_shards: Vec<AtomicUsize>,
    last_connection: AtomicU64,
}

/// The settings' limits, lowered to fit this process's resource limits.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Zero on a node that is only a controller.
    pub shards: usize,
    pub open_files_per_shard: usize,
    pub connections: usize,
    /// The largest request, and also the most that a batch may decompress to.
    pub request_bytes: usize,
    pub request_memory_per_shard: usize,
    pub compaction_memory_per_shard: usize,
    /// How many array elements one request may have in all.
    pub request_elements: usize,
    /// How many replicas a turn visits for a new view, and for each periodic task.
    pub replicas_per_turn: usize,
}

impl Node {
    pub fn new(
        config: NodeConfig,
        cluster_id: String,
        disk: SharedDisk,
        capacity: Capacity,
    ) -> Self {
        let (leader_throttle, follower_throttle, quotas, last_connection) = Default::default();
        Self {
            coordinator_memory: Memory::default(),
            overdue_shards: config.log_dirs.iter().map(|_| AtomicUsize::new(0)).collect(),
            config,
            cluster_id,
            disk,
            capacity,
            leader_throttle,
            follower_throttle,
            quotas,
            last_connection,
        }
    }

    /// Whether the directory with this index into `log.dirs` hangs.
    pub fn is_hung(&self, log_dir: usize) -> bool {
        self.overdue_shards[log_dir].load(Relaxed) > 0
    }

    /// The index into `log.dirs` of the directory that holds a partition's directory.
    pub(crate) fn log_dir_of(&self, dir: &Path) -> usize {
        let found = self.config.log_dirs.iter().position(|one| Some(&**one) == dir.parent());
        found.expect("a replica is placed in a log directory")
    }

    /// Numbers a connection. Call this at accept, since the connection may then wait for its shard.
    pub fn next_connection(&self) -> ConnectionNumber {
        self.last_connection.fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn last_connection(&self) -> ConnectionNumber {
        self.last_connection.load(Relaxed)
    }
}

impl Capacity {
    pub fn new(config: &NodeConfig, shards: usize, descriptors: u64, address_space: u64) -> Self {
        const ELEMENTS: usize = 250_000;
        /// A generous size for one decoded element and its part of the response.
        const ELEMENT_BYTES: usize = 1 << 10;
        let (sharers, descriptors) = (shards.max(1), descriptors as usize);
        // Requests, responses, decompression and the allocator's own reserves all need their part.
        let affordable = address_space as usize / 32 / sharers;
        Self {
            shards,
            open_files_per_shard: (descriptors / 4 / sharers).max(1),
            connections: descriptors / 16 * 9 - (8 * sharers).min(descriptors / 8),
            request_bytes: config.socket_request_max_bytes.min(affordable),
            request_memory_per_shard: (config.queued_max_request_bytes / sharers).min(affordable),
            compaction_memory_per_shard: (config.compaction_memory_bytes / sharers).min(affordable),
            request_elements: ELEMENTS.min(affordable / ELEMENT_BYTES),
            replicas_per_turn: 500,
        }
    }
}
