//! ListOffsets: where partitions start and end, and the offset for a timestamp.

use std::collections::BTreeMap;

use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, ListOffsetsRequest};
use penstock_core::Offset;

use crate::{Client, Partition, Result, TopicPartition, by_topic, check};

/// Kafka's `isolation.level`, numbered as in requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// `read_uncommitted`: every record up to the high watermark.
    Uncommitted = 0,
    /// `read_committed`: the records up to the last stable offset, without aborted records.
    Committed = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// The log start offset.
    Earliest,
    /// The high watermark.
    Latest,
    /// The first record at or after this Unix time in milliseconds, or else the high watermark.
    Time(i64),
}

/// A partition's log start offset and high watermark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub start: Offset,
    pub end: Offset,
}

/// An offset for each of several partitions.
pub(crate) type Offsets = BTreeMap<TopicPartition, Offset>;

impl Bounds {
    pub fn nearest(self, offset: Offset) -> Offset {
        offset.max(self.start).min(self.end)
    }

    /// A group's next offset: its committed offset, or the log start offset if the commit is
    /// missing or earlier.
    pub fn first_unread(self, committed: Option<Offset>) -> Offset {
        self.nearest(committed.unwrap_or(self.start))
    }

    /// The consumer lag in records, for a committed offset.
    pub fn lag(self, committed: Option<Offset>) -> u64 {
        (self.end - self.first_unread(committed)) as u64
    }
}

impl Client {
    pub fn bounds(
        &mut self,
        partitions: &[TopicPartition],
    ) -> Result<BTreeMap<TopicPartition, Bounds>> {
        let starts = self.list_offsets(partitions, Position::Earliest)?;
        let ends = self.list_offsets(partitions, Position::Latest)?;
        let both = ends.into_iter().zip(starts.into_values());
        Ok(both.map(|((id, end), start)| (id, Bounds { start, end })).collect())
    }

    /// Like [`bounds`](Self::bounds), but skips leaderless partitions instead of waiting for a
    /// leader.
    pub fn online_bounds<'a>(
        &mut self,
        partitions: impl IntoIterator<Item = &'a Partition>,
    ) -> Result<BTreeMap<TopicPartition, Bounds>> {
        let online = partitions.into_iter().filter(|partition| partition.leader.is_some());
        self.bounds(&online.map(|partition| partition.id.clone()).collect::<Vec<_>>())
    }

    pub fn list_offsets(
        &mut self,
        partitions: &[TopicPartition],
        position: Position,
    ) -> Result<Offsets> {
        match position {
            Position::Earliest => self.look_up(partitions, -2, Isolation::Uncommitted),
            Position::Latest => self.look_up(partitions, -1, Isolation::Uncommitted),
            Position::Time(time) => {
                // The ends are read first, so that a record which arrives between the two requests
                // is not skipped.
                let mut offsets = self.look_up(partitions, -1, Isolation::Uncommitted)?;
                let found = self.look_up(partitions, time.max(0), Isolation::Uncommitted)?;
                offsets.extend(found.into_iter().filter(|(_, offset)| *offset != Offset::NONE));
                Ok(offsets)
            }
        }
    }

    /// The last stable offsets, below which every transaction has ended.
    pub(crate) fn stable_ends(&mut self, partitions: &[TopicPartition]) -> Result<Offsets> {
        self.look_up(partitions, -1, Isolation::Committed)
    }

    fn look_up(
        &mut self,
        partitions: &[TopicPartition],
        timestamp: i64,
        isolation: Isolation,
    ) -> Result<Offsets> {
        let wanted = ListOffsetsPartition::default().with_timestamp(timestamp);
        self.call_leaders(partitions, |client, leader, led| {
            let topics = by_topic(
                led.iter().copied(),
                |id| wanted.clone().with_partition_index(id.index),
                |name, all| ListOffsetsTopic::default().with_name(name).with_partitions(all),
            );
            let request = ListOffsetsRequest::default()
                .with_replica_id(BrokerId(-1))
                .with_isolation_level(isolation as i8)
                .with_timeout_ms(client.broker_timeout_ms())
                .with_topics(topics);
            let mut offsets = BTreeMap::new();
            for topic in client.call(leader, &request)?.topics {
                for found in topic.partitions {
                    let id = TopicPartition::new(&topic.name, found.partition_index);
                    let outcome = check(found.error_code, None, &id);
                    offsets.insert(id, outcome.map(|()| Offset(found.offset)));
                }
            }
            Ok(offsets)
        })
    }
}
