//! Fetches from the leaders of a set of partitions.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError::OffsetOutOfRange;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use penstock_core::Offset;

use super::Isolation;
use super::fetched::Fetched;
use crate::{Client, Offsets, Result, TopicPartition, by_topic, check, ignore_code};

const RESPONSE_BYTES: i32 = 16 << 20;

impl Client {
    /// Fetches each partition's batches from its offset on. A partition has `None` if its offset is
    /// out of range. The leaders are asked one at a time, and divide `wait` among them.
    pub(crate) fn fetch(
        &mut self,
        offsets: &Offsets,
        isolation: Isolation,
        partition_bytes: i32,
        wait: Duration,
    ) -> Result<BTreeMap<TopicPartition, Option<Fetched>>> {
        self.call_leaders(offsets.keys(), |client, leader, led| {
            let wanted = FetchPartition::default().with_partition_max_bytes(partition_bytes);
            // Only the first partition with records is sure to get a batch, so the order is
            // shuffled.
            let mut led = led.to_vec();
            fastrand::shuffle(&mut led);
            let topics = by_topic(
                led.iter().copied(),
                |id| wanted.clone().with_partition(id.index).with_fetch_offset(offsets[id].0),
                |name, all| FetchTopic::default().with_topic(name).with_partitions(all),
            );
            let wait_ms = (wait.as_millis() as usize * led.len() / offsets.len()) as i32;
            let request = FetchRequest::default()
                .with_max_wait_ms(wait_ms.min(client.broker_timeout_ms()))
                .with_isolation_level(isolation as i8)
                .with_min_bytes(1)
                .with_max_bytes(RESPONSE_BYTES)
                .with_topics(topics);
            let response = client.call(leader, &request)?;
            check(response.error_code, None, format_args!("cannot fetch from broker {leader}"))?;
            let mut fetched = BTreeMap::new();
            for topic in response.responses {
                for data in topic.partitions {
                    let id = TopicPartition::new(&topic.topic, data.partition_index);
                    let outcome = check(data.error_code, None, format_args!("cannot read {id}"));
                    let batches = outcome.is_ok().then(|| Fetched::new(data));
                    fetched.insert(id, ignore_code(outcome, OffsetOutOfRange).map(|()| batches));
                }
            }
            Ok(fetched)
        })
    }

    /// The timestamp of the first record from `offset` on that is not known to be aborted.
    pub fn timestamp_from(
        &mut self,
        id: &TopicPartition,
        mut offset: Offset,
    ) -> Result<Option<i64>> {
        // One byte fetches just the first batch, which is usually enough. The second pass reads
        // past the last stable offset, since those records count as unread too.
        let mut bytes = 1;
        for isolation in [Isolation::Committed, Isolation::Uncommitted] {
            loop {
                let (before, wanted) = (offset, BTreeMap::from([(id.clone(), offset)]));
                let fetched = self.fetch(&wanted, isolation, bytes, Duration::ZERO)?.remove(id);
                let mut fetched = fetched.flatten().unwrap_or_default();
                while let Some(records) = fetched.next_batch(id, &mut offset)? {
                    if let Some((_, first)) = records.first() {
                        return Ok(Some(first.timestamp_ms));
                    }
                }
                if offset == before {
                    break;
                }
                bytes = (bytes * 4).clamp(4 << 10, RESPONSE_BYTES);
            }
        }
        Ok(None)
    }
}
