//! DescribeLogDirs: the size of each replica on disk, and the free space.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use kafka_protocol::messages::DescribeLogDirsRequest;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_log_dirs_response::DescribeLogDirsResult;
use penstock_core::NodeId;
use penstock_core::link_messages::LinkedLogReport;
use penstock_core::protocol::{DAMAGE_TAG, FETCH_FAILURE_TAG, LINKED_LOG_TAG, REMOTE_LOG_TAG};
use penstock_core::tag_values::{RemoteLogReport, TagValue};

use crate::{Client, Partition, Result, TopicPartition, by_topic, check};

/// For each live broker, the size of each of its replicas, or the error that it returned.
pub struct Sizes(pub BTreeMap<NodeId, Result<HashMap<TopicPartition, u64>>>);

impl Sizes {
    pub fn on(&self, broker: NodeId, id: &TopicPartition) -> Option<u64> {
        self.0.get(&broker)?.as_ref().ok()?.get(id).copied()
    }

    /// The size of the leader's replica.
    pub fn of(&self, partition: &Partition) -> Option<u64> {
        self.on(partition.leader?, &partition.id)
    }
}

#[derive(Clone, Debug, Default)]
pub struct LogDir {
    pub path: String,
    /// The directory has failed or hangs.
    pub is_offline: bool,
    /// Why followers in the directory cannot fetch from their leaders. Only Penstock reports this.
    pub fetch_failures: BTreeSet<String>,
    /// `None` if the broker is too old to report space, or if the directory has failed.
    pub space: Option<Space>,
    pub replicas: HashMap<TopicPartition, u64>,
    /// How much has been copied of each replica that is moving here from another directory.
    pub futures: HashMap<TopicPartition, u64>,
    /// The offsets that the directory's replicas cannot serve. Only Penstock reports these.
    pub damage: Vec<(TopicPartition, Range<i64>)>,
    /// The tiered partitions that the directory's replicas lead. Only Penstock reports these.
    pub remote_logs: BTreeMap<TopicPartition, RemoteLogReport>,
    /// The linked and promoted partitions that they lead. Only Penstock reports these.
    pub linked_logs: BTreeMap<TopicPartition, LinkedLogReport>,
}

/// The size and free space of the filesystem that holds a log directory.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total_bytes: u64,
    /// The usable space. Penstock does not count its reserve.
    pub free_bytes: u64,
}

impl Space {
    /// The free space below which a directory counts as full. A batch is rejected whole, so
    /// produces fail before the last byte is used.
    pub fn min_free_bytes(self) -> u64 {
        (self.total_bytes / 100).clamp(2 << 20, 64 << 20)
    }

    pub fn is_full(self) -> bool {
        self.free_bytes < self.min_free_bytes()
    }
}

impl LogDir {
    fn read(dir: &DescribeLogDirsResult) -> Self {
        let (mut replicas, mut damage) = (HashMap::new(), Vec::new());
        let (mut fetch_failures, mut futures) = (BTreeSet::new(), HashMap::new());
        let (mut remote_logs, mut linked_logs) = (BTreeMap::new(), BTreeMap::new());
        for topic in &dir.topics {
            for replica in &topic.partitions {
                let id = TopicPartition::new(&topic.name, replica.partition_index);
                let size = replica.partition_size.max(0) as u64;
                if replica.is_future_key {
                    futures.insert(id, size);
                    continue;
                }
                let ranges = replica.unknown_tagged_fields.get(&DAMAGE_TAG);
                for ends in ranges.map_or(&[][..], |it| it.as_chunks().0).as_chunks().0 {
                    let [start, end] = ends.map(i64::from_be_bytes);
                    damage.push((id.clone(), start..end));
                }
                let failure = replica.unknown_tagged_fields.get(&FETCH_FAILURE_TAG);
                fetch_failures.extend(failure.map(|text| String::from_utf8_lossy(text).into()));
                let remote = replica.unknown_tagged_fields.get(&REMOTE_LOG_TAG);
                remote_logs
                    .extend(remote.and_then(|it| Some((id.clone(), RemoteLogReport::decode(it)?))));
                let linked = replica.unknown_tagged_fields.get(&LINKED_LOG_TAG);
                linked_logs
                    .extend(linked.and_then(|it| Some((id.clone(), LinkedLogReport::decode(it)?))));
                replicas.insert(id, size);
            }
        }
        let space = dir.total_bytes.try_into().ok().zip(dir.usable_bytes.try_into().ok());
        let space = space.map(|(total_bytes, free_bytes)| Space { total_bytes, free_bytes });
        Self {
            path: dir.log_dir.to_string(),
            is_offline: dir.error_code != 0,
            fetch_failures,
            space,
            replicas,
            futures,
            damage,
            remote_logs,
            linked_logs,
        }
    }
}

impl Client {
    /// Asks each broker once for these partitions' sizes. Sizes are informational, so a failure is
    /// not an error.
    pub fn sizes<'a>(&mut self, partitions: impl IntoIterator<Item = &'a TopicPartition>) -> Sizes {
        let replicas = |dirs: Vec<LogDir>| dirs.into_iter().flat_map(|dir| dir.replicas).collect();
        let described = self.log_dirs_with(partitions).into_iter();
        Sizes(described.map(|(broker, dirs)| (broker, dirs.map(replicas))).collect())
    }

    /// What the leaders of those of these partitions that are tiered have in the bucket.
    pub fn remote_logs<'a>(
        &mut self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> BTreeMap<TopicPartition, RemoteLogReport> {
        let dirs = self.log_dirs_with(partitions).into_values().flatten().flatten();
        dirs.flat_map(|dir| dir.remote_logs).collect()
    }

    /// Describes each live broker's log directories, limited to these partitions, without retries.
    pub(crate) fn log_dirs_with<'a>(
        &mut self,
        partitions: impl IntoIterator<Item = &'a TopicPartition>,
    ) -> BTreeMap<NodeId, Result<Vec<LogDir>>> {
        let topics = by_topic(
            partitions,
            |id| id.index,
            |name, all| DescribableLogDirTopic::default().with_topic(name).with_partitions(all),
        );
        let request = DescribeLogDirsRequest::default().with_topics(Some(topics));
        let brokers: Vec<_> = self.brokers.keys().copied().collect();
        brokers.into_iter().map(|id| (id, self.describe_log_dirs(id, &request))).collect()
    }

    /// Describes one broker's log directories with all their replicas, without retries.
    pub fn log_dirs(&mut self, broker: NodeId) -> Result<Vec<LogDir>> {
        self.describe_log_dirs(broker, &DescribeLogDirsRequest::default().with_topics(None))
    }

    fn describe_log_dirs(
        &mut self,
        broker: NodeId,
        request: &DescribeLogDirsRequest,
    ) -> Result<Vec<LogDir>> {
        let response = self.call(broker, request)?;
        check(response.error_code, None, format_args!("broker {broker}"))?;
        Ok(response.results.iter().map(LogDir::read).collect())
    }
}
