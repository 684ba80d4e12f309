//! The report of `profile cache`. The field names here are `--json` keys, and never change.

use std::collections::{BTreeMap, HashMap};

use penstock_client::TopicPartition;
use serde::{Deserialize, Serialize};

use super::ScannedLog;

pub(crate) const FORMAT_VERSION: u32 = 1;
const STRIP_CELLS: u64 = 64;

/// A page cache report of a node, of several nodes or of a directory. For a directory, the fields
/// that only a running node knows are `null` or empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub format_version: u32,
    /// The node, unless the report covers several.
    pub node_id: Option<i32>,
    #[serde(default)]
    pub nodes: Vec<NodeSummary>,
    /// How long ago the oldest of the nodes' scans began.
    #[serde(default)]
    pub age_seconds: f64,
    pub size_bytes: u64,
    pub resident_bytes: u64,
    /// What the leaders of tiered partitions have in the bucket.
    #[serde(default)]
    pub bucket_bytes: u64,
    /// The memory that the cache may still grow into, on the node that has the least.
    pub headroom_bytes: Option<u64>,
    /// The shortest cached history among the partly cached partitions. If everything is cached, the
    /// longest history.
    pub history_seconds: Option<f64>,
    pub holds_everything: bool,
    /// The period over which recent hit rates were measured.
    pub measured_seconds: Option<f64>,
    pub hits: Option<Hits>,
    pub topics: Vec<TopicHits>,
    pub clients: Vec<ClientHits>,
    pub groups: Vec<GroupOutlook>,
    #[serde(default)]
    pub topic_totals: Vec<TopicTotal>,
    /// The number of replicas, including any left out of `partitions`.
    pub partition_count: usize,
    pub partitions: Vec<PartitionReport>,
    pub notes: Vec<String>,
}

/// One node's figures, which mean what those of a [`Report`] do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeSummary {
    pub node_id: i32,
    /// Why the node gave no report. Its figures are then unknown.
    pub error: Option<String>,
    pub size_bytes: Option<u64>,
    pub resident_bytes: Option<u64>,
    pub headroom_bytes: Option<u64>,
    pub history_seconds: Option<f64>,
    pub holds_everything: Option<bool>,
    pub hits: Option<Hits>,
}

/// The sum of a topic's replicas.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopicTotal {
    pub topic: String,
    pub replicas: u64,
    pub size_bytes: u64,
    pub resident_bytes: u64,
    /// The part of `size_bytes` that is in leaders. A directory's replicas all count as leaders.
    pub leader_size_bytes: u64,
    pub leader_resident_bytes: u64,
    #[serde(default)]
    pub bucket_bytes: u64,
    /// The shortest history among the partly cached leaders. If the leaders are wholly cached, the
    /// longest history.
    pub history_seconds: Option<f64>,
    /// Whether the leaders are wholly cached.
    pub holds_everything: bool,
}

/// The bytes fetched from the page cache and from the disk since the node started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Hits {
    pub cache_bytes: u64,
    pub disk_bytes: u64,
    pub hit_rate: Option<f64>,
    pub recent_hit_rate: Option<f64>,
    /// The bytes from which `recent_hit_rate` comes.
    #[serde(default)]
    pub recent_cache_bytes: u64,
    #[serde(default)]
    pub recent_disk_bytes: u64,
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
    pub node_id: Option<i32>,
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
    /// Empty on a follower from which no consumer fetches.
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
    /// The group has records to read, and has lost its members or no longer commits.
    #[serde(default)]
    pub is_stopped: bool,
    pub outlook: Outlook,
    pub falls_out_in_seconds: Option<f64>,
}

/// A group's total lag on the leaders, and its worst outlook on any replica that consumers read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupOutlook {
    pub group: String,
    pub lag_records: u64,
    /// Whether the group has stopped on any partition.
    #[serde(default)]
    pub is_stopped: bool,
    pub outlook: Outlook,
    pub falls_out_in_seconds: Option<f64>,
}

/// Whether a group will keep reading from the page cache, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outlook {
    Safe,
    /// The group's rate has not been measured, or the group has stopped and nothing is evicting its
    /// records.
    Unknown,
    Falling,
    Out,
}

impl Hits {
    /// Computes hit rates from the current and earlier counts. Each pair is bytes from the cache
    /// and bytes from the disk.
    pub fn new([cache_bytes, disk_bytes]: [u64; 2], before: Option<[u64; 2]>) -> Self {
        let rate = |cache: u64, disk: u64| {
            let all = cache as f64 + disk as f64;
            (all > 0.0).then(|| (cache as f64 / all * 1e6).floor() / 1e6)
        };
        let [cache_before, disk_before] = before.unwrap_or([cache_bytes, disk_bytes]);
        let recent_cache_bytes = cache_bytes.saturating_sub(cache_before);
        let recent_disk_bytes = disk_bytes.saturating_sub(disk_before);
        Self {
            cache_bytes,
            disk_bytes,
            hit_rate: rate(cache_bytes, disk_bytes),
            recent_hit_rate: rate(recent_cache_bytes, recent_disk_bytes),
            recent_cache_bytes,
            recent_disk_bytes,
        }
    }
}

impl NodeSummary {
    pub(super) fn missing(node_id: i32, why: String) -> Self {
        Self { node_id, error: Some(why), ..Self::default() }
    }
}

impl Report {
    /// `groups` has the groups on each partition.
    pub fn new(
        logs: &[ScannedLog],
        mut groups: HashMap<TopicPartition, Vec<GroupPosition>>,
        now_ms: i64,
    ) -> Self {
        let report =
            |log: &ScannedLog| partition(log, groups.remove(&log.id).unwrap_or_default(), now_ms);
        let partitions: Vec<_> = logs.iter().map(report).collect();
        let partial = || partitions.iter().filter(|one| one.tail_bytes < one.size_bytes);
        let holds_everything = partial().next().is_none();
        let history_seconds = match holds_everything {
            true => partitions.iter().filter_map(|one| one.history_seconds).reduce(f64::max),
            false => least(partial().map(|one| one.history_seconds)).or(Some(0.0)),
        };
        let mut report = Self {
            format_version: FORMAT_VERSION,
            size_bytes: partitions.iter().map(|one| one.size_bytes).sum(),
            resident_bytes: partitions.iter().map(|one| one.resident_bytes).sum(),
            history_seconds,
            holds_everything,
            groups: outlooks(&partitions),
            topic_totals: sum_topics(partitions.iter().map(topic_total)),
            partition_count: partitions.len(),
            partitions,
            ..Self::default()
        };
        report.sort_partitions();
        report
    }

    /// Counts what one of a topic's partitions has in the bucket.
    pub fn add_bucket_bytes(&mut self, topic: &str, bytes: u64) {
        self.bucket_bytes += bytes;
        if let Ok(at) = self.topic_totals.binary_search_by_key(&topic, |it| &it.topic) {
            self.topic_totals[at].bucket_bytes += bytes;
        }
    }

    /// Marks a finished report as that of one node.
    pub fn of_node(mut self, node_id: i32) -> Self {
        self.node_id = Some(node_id);
        self.partitions.iter_mut().for_each(|one| one.node_id = Some(node_id));
        self.nodes = vec![NodeSummary {
            node_id,
            error: None,
            size_bytes: Some(self.size_bytes),
            resident_bytes: Some(self.resident_bytes),
            headroom_bytes: self.headroom_bytes,
            history_seconds: self.history_seconds,
            holds_everything: Some(self.holds_everything),
            hits: self.hits,
        }];
        self
    }

    /// Keeps a group on a topic's partitions only if `may_see` accepts the two names.
    pub fn hide_groups(&mut self, may_see: impl Fn(&str, &str) -> bool) {
        let mut has_hidden = false;
        for PartitionReport { topic, groups, .. } in &mut self.partitions {
            has_hidden |= groups.extract_if(.., |it| !may_see(&it.group, topic)).count() > 0;
        }
        if has_hidden {
            self.groups = outlooks(&self.partitions);
            let note =
                "Some groups are left out, as this user lacks Describe on them or their topics";
            self.notes.push(note.into());
        }
    }

    /// Keeps only one topic's partitions and total, and at most `limit` partitions. The other totals
    /// still cover everything.
    pub fn narrow(&mut self, topic: Option<&str>, limit: usize) {
        self.partitions.retain(|one| topic.is_none_or(|topic| one.topic == topic));
        self.topic_totals.retain(|one| topic.is_none_or(|topic| one.topic == topic));
        self.partition_count = self.partitions.len();
        self.truncate(limit);
    }

    /// Keeps at most `limit` partitions: first those where a group is falling out of the cache, then
    /// the largest.
    pub(super) fn truncate(&mut self, limit: usize) {
        if self.partitions.len() > limit {
            let is_troubled = |reader: &GroupPosition| reader.outlook >= Outlook::Falling;
            self.partitions.sort_by_key(|one| {
                std::cmp::Reverse((one.groups.iter().any(is_troubled), one.size_bytes))
            });
            self.partitions.truncate(limit);
            self.sort_partitions();
        }
    }

    pub(super) fn sort_partitions(&mut self) {
        self.partitions.sort_by(|a, b| {
            (&a.topic, a.partition, a.node_id).cmp(&(&b.topic, b.partition, b.node_id))
        });
    }
}

fn partition(log: &ScannedLog, groups: Vec<GroupPosition>, now_ms: i64) -> PartitionReport {
    let tail_start = log.tail_start();
    let written_ms = log.written_ms(tail_start).filter(|_| tail_start < log.size);
    PartitionReport {
        topic: log.id.topic.clone(),
        partition: log.id.index,
        node_id: None,
        is_leader: log.is_leader,
        size_bytes: log.size,
        resident_bytes: log.resident_bytes(),
        tail_bytes: log.size - tail_start,
        history_seconds: written_ms.map(|ms| now_ms.saturating_sub(ms).max(0) as f64 / 1e3),
        // A directory's file times are too coarse for a rate.
        write_bytes_per_second: log.is_leader.map(|_| log.write_rate(now_ms).round()),
        strip: log.strip(STRIP_CELLS),
        groups,
    }
}

/// The least of the known values.
pub(super) fn least(values: impl IntoIterator<Item = Option<f64>>) -> Option<f64> {
    values.into_iter().flatten().reduce(f64::min)
}

fn outlooks(partitions: &[PartitionReport]) -> Vec<GroupOutlook> {
    sum_groups(partitions.iter().flat_map(|one| {
        one.groups.iter().map(|reader| GroupOutlook {
            group: reader.group.clone(),
            lag_records: if one.is_leader == Some(true) { reader.lag_records } else { 0 },
            is_stopped: reader.is_stopped,
            outlook: reader.outlook,
            falls_out_in_seconds: reader.falls_out_in_seconds,
        })
    }))
}

/// Folds the parts that have the same name into one, in order of name.
fn sum_by_name<T>(
    parts: impl Iterator<Item = T>,
    name: fn(&T) -> &String,
    add: fn(&mut T, T),
) -> Vec<T> {
    let mut sums = BTreeMap::new();
    for part in parts {
        match sums.get_mut(name(&part)) {
            Some(sum) => add(sum, part),
            None => _ = sums.insert(name(&part).clone(), part),
        }
    }
    sums.into_values().collect()
}

pub(super) fn sum_groups(parts: impl Iterator<Item = GroupOutlook>) -> Vec<GroupOutlook> {
    let add = |sum: &mut GroupOutlook, part: GroupOutlook| {
        sum.lag_records = sum.lag_records.saturating_add(part.lag_records);
        sum.is_stopped |= part.is_stopped;
        sum.outlook = sum.outlook.max(part.outlook);
        sum.falls_out_in_seconds = least([sum.falls_out_in_seconds, part.falls_out_in_seconds]);
    };
    sum_by_name(parts, |part| &part.group, add)
}

fn topic_total(one: &PartitionReport) -> TopicTotal {
    let (is_leader, is_whole) = (one.is_leader != Some(false), one.tail_bytes == one.size_bytes);
    TopicTotal {
        topic: one.topic.clone(),
        replicas: 1,
        size_bytes: one.size_bytes,
        resident_bytes: one.resident_bytes,
        leader_size_bytes: if is_leader { one.size_bytes } else { 0 },
        leader_resident_bytes: if is_leader { one.resident_bytes } else { 0 },
        bucket_bytes: 0,
        history_seconds: one.history_seconds.or((!is_whole).then_some(0.0)).filter(|_| is_leader),
        holds_everything: is_whole || !is_leader,
    }
}

pub(super) fn sum_topics(parts: impl Iterator<Item = TopicTotal>) -> Vec<TopicTotal> {
    let add = |sum: &mut TopicTotal, part: TopicTotal| {
        for (sum, part) in [
            (&mut sum.replicas, part.replicas),
            (&mut sum.size_bytes, part.size_bytes),
            (&mut sum.resident_bytes, part.resident_bytes),
            (&mut sum.leader_size_bytes, part.leader_size_bytes),
            (&mut sum.leader_resident_bytes, part.leader_resident_bytes),
            (&mut sum.bucket_bytes, part.bucket_bytes),
        ] {
            *sum = sum.saturating_add(part);
        }
        let histories = [sum.history_seconds, part.history_seconds];
        sum.history_seconds = match (sum.holds_everything, part.holds_everything) {
            (true, true) => histories.into_iter().flatten().reduce(f64::max),
            (false, false) => least(histories),
            (false, true) => sum.history_seconds,
            (true, false) => part.history_seconds,
        };
        sum.holds_everything &= part.holds_everything;
    };
    sum_by_name(parts, |part| &part.topic, add)
}
