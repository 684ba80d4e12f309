//! A topic's settings, typed.

use penstock_core::batch::BatchConfig;
use penstock_core::{Codec, NodeId};

use super::TopicRemoteConfig;
use super::setting::{Values, items};

/// A topic's effective settings. A limit of `i64::MAX` means no limit.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    pub segment_bytes: u32,
    pub segment_ms: i64,
    pub segment_jitter_ms: i64,
    pub segment_index_bytes: u32,
    pub index_interval_bytes: u32,
    /// The settings that validate a batch, among them copies of `segment_bytes` and `compact`.
    pub batch: BatchConfig,
    pub flush_messages: i64,
    pub flush_ms: i64,
    pub compact: bool,
    pub delete: bool,
    pub file_delete_delay_ms: u64,
    /// The retention time, or `None` for no limit.
    pub retention_ms: Option<u64>,
    /// The retention size, or `None` for no limit.
    pub retention_bytes: Option<u64>,
    pub remote: TopicRemoteConfig,
    pub delete_retention_ms: i64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    pub min_cleanable_dirty_ratio: f64,
    pub leader_throttled_replicas: ThrottledReplicas,
    pub follower_throttled_replicas: ThrottledReplicas,
}

/// How much of a log is kept. `None` is no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    pub ms: Option<u64>,
    pub bytes: Option<u64>,
}

impl TopicConfig {
    pub fn retention(&self) -> Retention {
        Retention {
            ms: self.retention_ms.filter(|_| self.delete),
            bytes: self.retention_bytes.filter(|_| self.delete),
        }
    }

    /// How much of a tiered log is kept on the disk once it has been uploaded.
    pub fn local_retention(&self) -> Retention {
        Retention { ms: self.remote.local_retention_ms, bytes: self.remote.local_retention_bytes }
    }

    pub(super) fn read(values: &impl Values) -> Self {
        let (policy, remote) = (values.list("cleanup.policy"), TopicRemoteConfig::read(values));
        let timestamp_limit = |name| match values.get(name) {
            i64::MAX => values.get("message.timestamp.difference.max.ms"),
            limit => limit,
        };
        let throttled =
            |name| ThrottledReplicas::parse(&values.get::<String>(name)).unwrap_or_default();
        let batch = BatchConfig {
            max_message_bytes: values.get("max.message.bytes"),
            segment_bytes: values.get("segment.bytes"),
            compression: match values.get::<String>("compression.type").as_str() {
                "uncompressed" => Some(Codec::None),
                "gzip" => Some(Codec::Gzip),
                "snappy" => Some(Codec::Snappy),
                "lz4" => Some(Codec::Lz4),
                "zstd" => Some(Codec::Zstd),
                _ => None,
            },
            gzip_level: values.get("compression.gzip.level"),
            zstd_level: values.get("compression.zstd.level"),
            log_append_time: values.get::<String>("message.timestamp.type") == "LogAppendTime",
            timestamp_before_max_ms: timestamp_limit("message.timestamp.before.max.ms"),
            timestamp_after_max_ms: timestamp_limit("message.timestamp.after.max.ms"),
            // The brokers' default may have become `compact` since the topic was tiered.
            compact: !remote.is_enabled && policy.iter().any(|word| word == "compact"),
        };
        Self {
            segment_bytes: batch.segment_bytes,
            segment_ms: values.get("segment.ms"),
            segment_jitter_ms: values.get("segment.jitter.ms"),
            segment_index_bytes: values.get("segment.index.bytes"),
            index_interval_bytes: values.get("index.interval.bytes"),
            batch,
            flush_messages: values.get("flush.messages"),
            flush_ms: values.get("flush.ms"),
            compact: batch.compact,
            delete: policy.iter().any(|word| word == "delete" || remote.is_enabled),
            remote,
            file_delete_delay_ms: values.get("file.delete.delay.ms"),
            retention_ms: values.optional("retention.ms"),
            retention_bytes: values.optional("retention.bytes"),
            delete_retention_ms: values.get("delete.retention.ms"),
            min_compaction_lag_ms: values.get("min.compaction.lag.ms"),
            max_compaction_lag_ms: values.get("max.compaction.lag.ms"),
            min_cleanable_dirty_ratio: values.get("min.cleanable.dirty.ratio"),
            leader_throttled_replicas: throttled("leader.replication.throttled.replicas"),
            follower_throttled_replicas: throttled("follower.replication.throttled.replicas"),
        }
    }
}

/// The replicas of a topic that a replication throttle applies to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ThrottledReplicas {
    all: bool,
    /// The listed pairs of partition and broker, sorted.
    listed: Vec<(i32, NodeId)>,
}

impl ThrottledReplicas {
    pub fn contains(&self, partition: i32, node: NodeId) -> bool {
        self.all || self.listed.binary_search(&(partition, node)).is_ok()
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        if text.trim() == "*" {
            return Some(Self { all: true, listed: Vec::new() });
        }
        let number = |text: &str| text.parse().ok().filter(|&number: &i32| number >= 0);
        let pair = |item: &str| {
            let (partition, node) = item.split_once(':')?;
            Some((number(partition)?, NodeId(number(node)?)))
        };
        let mut listed = items(text).map(pair).collect::<Option<Vec<_>>>()?;
        listed.sort_unstable();
        Some(Self { all: false, listed })
    }
}
