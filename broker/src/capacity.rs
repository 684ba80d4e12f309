//! The sizes of a node's budgets and pools, which follow its settings and its machine.

use penstock_config::NodeConfig;
use penstock_core::Millis;

/// What the machine and the process's resource limits allow.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    pub descriptors: u64,
    pub address_space: u64,
    pub memory: u64,
}

/// The settings' limits, fitted to the [`Resources`].
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Zero on a node that is only a controller.
    pub shards: usize,
    pub open_files_per_shard: usize,
    pub connections: usize,
    /// The largest request, and also the most that a batch may decompress to.
    pub request_bytes: usize,
    /// The whole node's memory for requests.
    pub request_memory: usize,
    /// How much memory one pool of buffers keeps for reuse. A shard has two such pools.
    pub spare_buffer_bytes: usize,
    /// How many logs the node compacts at once, and the memory of each compaction.
    pub compactions: usize,
    pub compaction_memory: usize,
    /// How many reads from the disk may run at once in each log directory.
    pub cold_readers: usize,
    /// How many array elements one request may have in all.
    pub request_elements: usize,
    /// How many partitions all of the node's fetch sessions may list together.
    pub session_entries: usize,
    /// How many replicas a turn visits for a new view, and for each periodic task.
    pub replicas_per_turn: usize,
    /// How often a busy shard measures its load.
    pub load_window_ms: Millis,
    /// The most that one step of a move between log directories copies.
    pub copy_step_bytes: u64,
    /// Each shard's memory for records from the bucket.
    pub chunk_cache_bytes: usize,
    /// How often a leader sweeps its partition in the bucket, since a deposed leader's upload may end
    /// at any time.
    pub remote_sweep_ms: Millis,
}

impl Resources {
    /// A machine that limits nothing but descriptors.
    pub fn with_descriptors(descriptors: u64) -> Self {
        Self { descriptors, address_space: u64::MAX, memory: u64::MAX }
    }
}

impl Capacity {
    pub fn new(config: &NodeConfig, shards: usize, resources: Resources) -> Self {
        const ELEMENTS: usize = 250_000;
        /// A generous size for one decoded element and its part of the response.
        const ELEMENT_BYTES: usize = 1 << 10;
        let (sharers, descriptors, memory) =
            (shards.max(1), resources.descriptors as usize, resources.memory as usize);
        // Requests, responses, decompression and the allocator's own reserves all need their part.
        let affordable = resources.address_space as usize / 32 / sharers;
        let request_memory = config.queued_max_request_bytes.unwrap_or_else(|| {
            (sharers * (32 << 20)).min(memory / 16).max((256 << 20).min(memory / 8))
        });
        let (compactions, request_elements) =
            (sharers.min(8), ELEMENTS.min(affordable.min(memory / 4) / ELEMENT_BYTES));
        Self {
            shards,
            open_files_per_shard: (descriptors / 4 / sharers).max(1),
            connections: descriptors / 16 * 9 - (8 * sharers).min(descriptors / 8),
            request_bytes: config.socket_request_max_bytes.min(affordable),
            request_memory: request_memory.min(affordable * sharers),
            spare_buffer_bytes: (memory / 64 / sharers).min(48 << 20),
            compactions,
            compaction_memory: (config.compaction_memory_bytes / compactions).min(affordable),
            cold_readers: config.cold_readers.unwrap_or((shards / 2).clamp(4, 32)),
            request_elements,
            session_entries: request_elements * 2 * sharers.min(4),
            replicas_per_turn: 500,
            load_window_ms: 250,
            copy_step_bytes: 4 << 20,
            remote_sweep_ms: 24 * 3_600_000,
            chunk_cache_bytes: config
                .remote
                .cache_bytes
                .map_or((192 << 20).min(memory / 16 / sharers), |all| all / sharers),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capacity(shards: usize, memory_gib: u64, setting: (&str, &str)) -> Capacity {
        let config = NodeConfig::from_pairs(&[("node.id", "1"), ("log.dirs", "d"), setting]);
        let resources =
            Resources { memory: memory_gib << 30, ..Resources::with_descriptors(1 << 20) };
        Capacity::new(&config.unwrap(), shards, resources)
    }

    #[test]
    fn budgets_grow_with_the_cores_as_far_as_the_memory_allows() {
        let mib = |shards, memory_gib| {
            let it = capacity(shards, memory_gib, ("queued.max.request.bytes", "-1"));
            let spare = it.spare_buffer_bytes * 2 * shards;
            [it.request_memory, spare, it.compaction_memory].map(|bytes| bytes >> 20)
        };
        assert_eq!(mib(2, 1), [128, 32, 64]);
        assert_eq!(mib(2, 24), [256, 192, 64]);
        assert_eq!(mib(64, 16), [1024, 512, 16]);
        assert_eq!(mib(64, 64), [2048, 2048, 16]);
        assert_eq!(mib(128, 1024), [4096, 12_288, 16]);
    }

    #[test]
    fn a_setting_is_the_whole_nodes_whatever_the_machine() {
        assert_eq!(capacity(64, 512, ("queued.max.request.bytes", "1000")).request_memory, 1000);
        assert_eq!(capacity(64, 512, ("num.cold.readers", "3")).cold_readers, 3);
    }
}
