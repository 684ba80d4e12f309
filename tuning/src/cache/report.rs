//! The report of `profile cache`. The field names here are `--json` keys, and never change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Groups, ScannedLog};

pub(crate) const FORMAT_VERSION: u32 = 1;
const STRIP_CELLS: u64 = 64;

/// A page cache report. For a directory, the fields that only a running node knows are `null` or
/// empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub format_version: u32,
    pub node_id: Option<i32>,
    pub size_bytes: u64,
    pub resident_bytes: u64,
    /// The memory that the cache may still grow into.
    pub headroom_bytes: Option<u64>,
    /// The shortest cached history among the partly cached partitions. If everything is cached, the
    /// longest history.
    pub history_seconds: Option<f64>,
    pub holds_everything: bool,
    /// The period over which rates and recent hit rates were measured.
    pub measured_seconds: Option<f64>,
    pub hits: Option<Hits>,
    pub topics: Vec<TopicHits>,
    pub clients: Vec<ClientHits>,
    pub groups: Vec<GroupOutlook>,
    /// The number of partitions, including any left out of `partitions`.
    pub partition_count: usize,
    pub partitions: Vec<PartitionReport>,
    pub notes: Vec<String>,
}

/// The bytes fetched from the page cache and from the disk since the node started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Hits {
    pub cache_bytes: u64,
    pub disk_bytes: u64,
    pub hit_rate: Option<f64>,
    pub recent_hit_rate: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopicHits {
    pub topic: String,
    #[serde(flatten)]
    pub hits: Hits,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientHits {
    pub client_id: String,
    #[serde(flatten)]
    pub hits: Hits,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartitionReport {
    pub topic: String,
    pub partition: i32,
    pub is_leader: Option<bool>,
    pub size_bytes: u64,
    pub resident_bytes: u64,
    /// The size of the cached tail: the newest part of the log that is cached without a gap.
    pub tail_bytes: u64,
    /// How long ago the oldest byte of the cached tail was written.
    pub history_seconds: Option<f64>,
    pub write_bytes_per_second: Option<f64>,
    /// The cached fraction of each 64th of the log, oldest first.
    pub strip: Vec<f64>,
    pub groups: Vec<GroupPosition>,
}

/// A group's position on one partition, by its committed offset.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupPosition {
    pub group: String,
    pub offset: i64,
    pub position_bytes: u64,
    pub lag_records: u64,
    pub read_bytes_per_second: Option<f64>,
    pub outlook: Outlook,
    pub falls_out_in_seconds: Option<f64>,
}

/// A group's total lag and worst outlook, over the partitions that this node leads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupOutlook {
    pub group: String,
    pub lag_records: u64,
    pub outlook: Outlook,
    pub falls_out_in_seconds: Option<f64>,
}

/// Whether a group will keep reading from the page cache, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outlook {
    Safe,
    /// The group is reading from the cache, and its rate has not been measured.
    Unknown,
    Falling,
    Out,
}

impl Hits {
    /// Computes hit rates from the current and earlier counts. Each pair is bytes from the cache
    /// and bytes from the disk.
    pub fn new([cache_bytes, disk_bytes]: [u64; 2], before: Option<[u64; 2]>) -> Self {
        let rate = |cache: u64, disk: u64| {
            (cache + disk > 0).then(|| (cache as f64 / (cache + disk) as f64 * 1e6).floor() / 1e6)
        };
        let since = |[cache, disk]: [u64; 2]| {
            rate(cache_bytes.saturating_sub(cache), disk_bytes.saturating_sub(disk))
        };
        let (hit_rate, recent_hit_rate) = (rate(cache_bytes, disk_bytes), before.and_then(since));
        Self { cache_bytes, disk_bytes, hit_rate, recent_hit_rate }
    }
}

impl Report {
    pub fn new(logs: &[ScannedLog], groups: Option<&Groups>, now_ms: i64) -> Self {
        let mut partitions: Vec<_> =
            logs.iter().map(|log| partition(log, groups, now_ms)).collect();
        partitions.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        let partial = || partitions.iter().filter(|one| one.tail_bytes < one.size_bytes);
        let holds_everything = partial().next().is_none();
        let history_seconds = match holds_everything {
            true => partitions.iter().filter_map(|one| one.history_seconds).reduce(f64::max),
            false => partial().filter_map(|one| one.history_seconds).reduce(f64::min).or(Some(0.0)),
        };
        Self {
            format_version: FORMAT_VERSION,
            size_bytes: partitions.iter().map(|one| one.size_bytes).sum(),
            resident_bytes: partitions.iter().map(|one| one.resident_bytes).sum(),
            history_seconds,
            holds_everything,
            measured_seconds: groups.and_then(Groups::measured_seconds),
            groups: outlooks(&partitions),
            partition_count: partitions.len(),
            partitions,
            ..Self::default()
        }
    }

    /// Keeps only one topic's partitions, and at most `limit`: first those where a group is falling
    /// out of the cache, then the largest. The totals still cover the whole node.
    pub fn narrow(&mut self, topic: Option<&str>, limit: usize) {
        let partitions = &mut self.partitions;
        partitions.retain(|one| topic.is_none_or(|topic| one.topic == topic));
        self.partition_count = partitions.len();
        if partitions.len() > limit {
            let is_troubled = |reader: &GroupPosition| reader.outlook >= Outlook::Falling;
            partitions.sort_by_key(|one| {
                std::cmp::Reverse((one.groups.iter().any(is_troubled), one.size_bytes))
            });
            partitions.truncate(limit);
            partitions.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        }
    }
}

fn partition(log: &ScannedLog, groups: Option<&Groups>, now_ms: i64) -> PartitionReport {
    let tail_start = log.tail_start();
    let written_ms = log.written_ms(tail_start).filter(|_| tail_start < log.size);
    PartitionReport {
        topic: log.id.topic.clone(),
        partition: log.id.index,
        is_leader: log.is_leader,
        size_bytes: log.size,
        resident_bytes: log.resident_bytes(),
        tail_bytes: log.size - tail_start,
        history_seconds: written_ms.map(|ms| now_ms.saturating_sub(ms).max(0) as f64 / 1e3),
        write_bytes_per_second: groups.and_then(|groups| groups.write_rate(log)).map(f64::round),
        strip: log.strip(STRIP_CELLS),
        groups: groups.map(|groups| groups.on(log)).unwrap_or_default(),
    }
}

fn outlooks(partitions: &[PartitionReport]) -> Vec<GroupOutlook> {
    let mut groups = BTreeMap::new();
    let led = partitions.iter().filter(|one| one.is_leader == Some(true));
    for reader in led.flat_map(|one| &one.groups) {
        let whole = groups.entry(&reader.group).or_insert_with(|| GroupOutlook {
            group: reader.group.clone(),
            lag_records: 0,
            outlook: Outlook::Safe,
            falls_out_in_seconds: None,
        });
        whole.lag_records = whole.lag_records.saturating_add(reader.lag_records);
        whole.outlook = whole.outlook.max(reader.outlook);
        let times = whole.falls_out_in_seconds.into_iter().chain(reader.falls_out_in_seconds);
        whole.falls_out_in_seconds = times.reduce(f64::min);
    }
    groups.into_values().collect()
}
