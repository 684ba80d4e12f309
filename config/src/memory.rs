//! Lowers the defaults that a small machine or a container's memory limit could not hold.

use super::NodeConfig;

/// The share of the memory that each default may take.
const SHARE: usize = 8;
/// About how much memory a producer's state takes in one partition.
const PRODUCER_ENTRY_BYTES: usize = 256;

impl NodeConfig {
    /// Fits the settings that are not set to `memory_bytes`, and returns each that it lowered.
    pub fn fit_to_memory(&mut self, memory_bytes: usize, shards: usize) -> Vec<String> {
        let bytes = memory_bytes / SHARE;
        let entries = bytes / PRODUCER_ENTRY_BYTES / shards.max(1);
        let mut lowered = Vec::new();
        for (key, value, limit) in [
            ("socket.request.max.bytes", &mut self.socket_request_max_bytes, bytes),
            ("log.cleaner.dedupe.buffer.size", &mut self.compaction_memory_bytes, bytes),
            ("group.memory.max.bytes", &mut self.groups.group_memory_bytes, bytes),
            ("offsets.memory.max.bytes", &mut self.groups.offset_memory_bytes, bytes),
            ("transaction.memory.max.bytes", &mut self.transactions.memory_bytes, bytes),
            (
                "producer.state.max.entries.per.shard",
                &mut self.max_producer_entries_per_shard,
                entries,
            ),
        ] {
            if *value > limit && !self.values.contains_key(key) {
                *value = limit;
                self.values.insert(key.into(), limit.to_string());
                lowered.push(format!("{key}={limit}"));
            }
        }
        lowered
    }
}
