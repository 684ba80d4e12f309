//! Names and numbers that a broker and its clients must agree on.

/// The longest name that a topic may have.
pub const MAX_NAME_BYTES: usize = 249;

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";
/// Those that coordinators are stored in.
pub const INTERNAL_TOPICS: [&str; 2] = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC];
/// Clients and tools take this name for the metadata log itself.
pub const METADATA_TOPIC: &str = "__cluster_metadata";

/// Penstock's own tagged field, which Kafka ignores. In a request to describe groups it asks for
/// the cause of each one's last rebalance, which comes back under the same number as UTF-8.
pub const LAST_REBALANCE_TAG: i32 = 10_000;
/// Penstock's own too. In DescribeProducers it asks when each open transaction's first batch came,
/// which comes back under the same number, as 8 bytes of milliseconds since 1970.
pub const OPEN_SINCE_TAG: i32 = 10_000;
/// Penstock's own tagged field in DescribeCluster. It asks which feature levels the nodes read, and
/// the answer comes back under the same number: the cluster's level in a byte, then for each node
/// its id in 4 bytes, a byte of [`node_flags`], and the highest level that it reads, or 0 if unknown.
pub const FEATURE_LEVELS_TAG: i32 = 10_000;

/// The bits that describe a node under [`FEATURE_LEVELS_TAG`].
pub mod node_flags {
    pub const BROKER: u8 = 1;
    pub const CONTROLLER: u8 = 2;
    pub const UP: u8 = 4;
}

/// The name of the cluster's feature level in ApiVersions and UpdateFeatures.
pub const LEVEL_FEATURE: &str = "penstock.version";
/// Penstock's own too. In DescribeLogDirs a damaged replica has it, with 16 bytes for each damaged
/// range: its first offset and the offset after its last.
pub const DAMAGE_TAG: i32 = 10_000;
