//! Names and numbers that a broker and its clients must agree on.

/// The longest name that a topic may have.
pub const MAX_NAME_BYTES: usize = 249;

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";
/// The topics that store the coordinators' state.
pub const INTERNAL_TOPICS: [&str; 2] = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC];
/// The name that clients and tools reserve for the metadata log.
pub const METADATA_TOPIC: &str = "__cluster_metadata";

/// A Penstock tagged field, which Kafka ignores. In a request to describe groups it asks for the
/// cause of each group's last rebalance, which the response carries under the same tag as UTF-8.
pub const LAST_REBALANCE_TAG: i32 = 10_000;
/// A Penstock tagged field in DescribeProducers. It asks when each open transaction's first batch
/// arrived, which the response carries under the same tag, as 8 bytes of milliseconds since 1970.
pub const OPEN_SINCE_TAG: i32 = 10_000;
/// A Penstock tagged field in DescribeCluster. It asks which feature levels the nodes read. The
/// response carries under the same tag the cluster's level in a byte, then for each node its id in
/// 4 bytes, a byte of [`node_flags`], and the highest level that it reads, or 0 if unknown.
pub const FEATURE_LEVELS_TAG: i32 = 10_000;

/// The bits that describe a node under [`FEATURE_LEVELS_TAG`].
pub mod node_flags {
    pub const BROKER: u8 = 1;
    pub const CONTROLLER: u8 = 2;
    pub const UP: u8 = 4;
}

/// The broker setting that lists the log directories which take no new replicas.
pub const CORDONED_LOG_DIRS: &str = "cordoned.log.dirs";
/// The value of [`CORDONED_LOG_DIRS`] that cordons a whole broker.
pub const ALL_LOG_DIRS: &str = "*";
/// A Penstock tagged field on a broker in DescribeCluster. It has the broker's
/// [`CORDONED_LOG_DIRS`] as UTF-8, and is [`ALL_LOG_DIRS`] if every directory is cordoned.
pub const CORDONED_TAG: i32 = 10_000;
/// A Penstock tagged field in AlterPartitionReassignments and AlterReplicaLogDirs. It throttles the
/// request's moves until they end, to a rate in 8 bytes, and the response repeats it. A throttled
/// partition has it in ListPartitionReassignments too.
pub const THROTTLE_TAG: i32 = 10_000;

/// A Penstock tagged field in the response to a follower's Fetch, a few times a second from feature
/// level 2 on. It has how many produces the leader has lately served and their total time in
/// microseconds, in 8 bytes each.
pub const PRODUCE_TIMES_TAG: i32 = 10_000;

/// The name of the cluster's feature level in ApiVersions and UpdateFeatures.
pub const LEVEL_FEATURE: &str = "penstock.version";
/// The feature that tells clients which transaction protocol to use (KIP-890).
pub const TRANSACTION_FEATURE: &str = "transaction.version";
/// The level of [`TRANSACTION_FEATURE`] from which clients use transactions v2, and the highest.
pub const TRANSACTION_V2: u8 = 2;
/// A Penstock tagged field on a damaged replica in DescribeLogDirs. It has 16 bytes for each
/// damaged range: the first offset, and the offset after the last.
pub const DAMAGE_TAG: i32 = 10_000;
/// A Penstock tagged field on a follower in DescribeLogDirs. It says, in UTF-8, why the follower keeps
/// failing to fetch from its leader.
pub const FETCH_FAILURE_TAG: i32 = 10_001;
/// A Penstock tagged field on the leader of a tiered partition in DescribeLogDirs, with a
/// `RemoteLogReport`.
pub const REMOTE_LOG_TAG: i32 = 10_002;
/// A Penstock tagged field on the leader of a linked or promoted partition in DescribeLogDirs, with a
/// `LinkedLogReport`.
pub const LINKED_LOG_TAG: i32 = 10_003;
/// A Penstock tagged field with a `LinkQuery` in DescribeCluster, or a `LinkChange` in
/// IncrementalAlterConfigs. The response has a `LinkAnswer` or an error under the same tag.
pub const LINK_TAG: i32 = 10_001;
/// A Penstock tagged field in DescribeLogDirs, which asks for the broker's page cache report. The
/// request and the response both carry JSON under this tag, and the report has a `format_version`.
pub const CACHE_REPORT_TAG: i32 = 10_000;
/// A Penstock tagged field in DescribeLogDirs, by which a console asks a broker for its state and its
/// recent traffic. The request and the response carry JSON with a `format_version` under this tag.
pub const NODE_REPORT_TAG: i32 = 10_001;
/// A Penstock tagged field in DescribeLogDirs, which asks for the partitions that the metadata does
/// not know, in place of the replicas. Each topic of the response carries its id under this tag.
pub const UNKNOWN_PARTITIONS_TAG: i32 = 10_010;
/// A Penstock tagged field on a topic in CreateTopics. It holds the id of a topic that the metadata
/// has lost, whose assigned replicas are to take their logs from the directories that they have.
pub const ADOPT_TAG: i32 = 10_000;
/// A Penstock tagged field on a topic in CreateTopics, with a `Restoration`.
pub const RESTORE_TAG: i32 = 10_001;
/// A Penstock tagged field in OffsetFetch. It asks how long ago each offset was committed, which each
/// partition of the response carries under the same tag, as 8 bytes of milliseconds.
pub const COMMIT_AGE_TAG: i32 = 10_000;
/// A Penstock tagged field in DescribeUserScramCredentials, by which a super user asks for the
/// credentials' keys. The response has the tag too, and each credential carries its salt and keys
/// under it. An upsertion of AlterUserScramCredentials may carry them in place of a salted password.
pub const SCRAM_KEYS_TAG: i32 = 10_000;

/// The types of config resources, as Kafka's requests number them.
pub mod config_resource {
    pub const TOPIC: i8 = 2;
    pub const BROKER: i8 = 4;
    pub const BROKER_LOGGER: i8 = 8;
    pub const CLIENT_METRICS: i8 = 16;
    pub const GROUP: i8 = 32;
}
