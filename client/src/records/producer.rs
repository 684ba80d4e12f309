//! Writes to one topic, with `acks=all` and idempotence, so that a retry repeats nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use penstock_core::NodeId;

use super::Record;
use super::batch::{Stamp, encode};
use crate::client::by_topic;
use crate::error::check;
use crate::{Client, Error, Result, Topic, TopicPartition, metadata};

const BATCH_BYTES: usize = 512 << 10;
/// Kafka says that a topic is unknown both while it creates it and when it will not.
const CREATION_WAIT: Duration = Duration::from_secs(2);

pub struct Producer {
    client: Client,
    /// One for each partition that may be written to.
    queues: Vec<Queue>,
    /// Whose turn it is to take a record that has no key.
    turn: usize,
    acknowledged: u64,
}

struct Queue {
    id: TopicPartition,
    records: Vec<Record>,
    /// For the first of the records.
    stamp: Stamp,
    /// Lowered when the broker finds a batch too large.
    batch_bytes: usize,
}

/// Where Java's default partitioner puts a key.
fn partition_for(key: &[u8], partitions: usize) -> usize {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) as usize % partitions
}

/// As any producer does, has the broker create a missing topic if its settings allow.
fn find_or_create(client: &mut Client, name: &str) -> Result<Topic> {
    match client.topic(name) {
        Err(Error::NoSuchTopic(_)) => {}
        found => return found,
    }
    let request = metadata::request(Some(&[name])).with_allow_auto_topic_creation(true);
    let created = client.retry_for(CREATION_WAIT, |client| {
        let topic = client.call_any(&request)?.topics.pop();
        check(
            topic.ok_or_else(|| Error::omitted(name))?.error_code,
            None,
            format_args!("topic {name}"),
        )
    });
    match created {
        Err(Error::TimedOut { last, .. })
            if last.code() == Some(ResponseError::UnknownTopicOrPartition) =>
        {
            Err(Error::NoSuchTopic(name.into()))
        }
        Ok(()) | Err(Error::TimedOut { .. }) => client.await_partitions(name, 0),
        Err(error) => Err(error),
    }
}

impl Producer {
    /// With a `partition`, every record goes there.
    pub fn new(mut client: Client, topic: &str, partition: Option<i32>) -> Result<Self> {
        let topic = find_or_create(&mut client, topic)?;
        let ids = topic.select(partition.as_slice())?;
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let stamp = client.retry(|client| {
            let reply = client.call_any(&request)?;
            check(reply.error_code, None, "cannot get a producer id")?;
            Ok(Stamp { producer_id: reply.producer_id.0, epoch: reply.producer_epoch, sequence: 0 })
        })?;
        let queue = |id| Queue { id, records: Vec::new(), stamp, batch_bytes: BATCH_BYTES };
        let queues: Vec<_> = ids.into_iter().map(queue).collect();
        // Short runs would otherwise all write to the first partition.
        Ok(Self { client, turn: fastrand::usize(..queues.len()), queues, acknowledged: 0 })
    }

    /// Holds a record until the next flush.
    pub fn push(&mut self, record: Record) {
        let at = match &record.key {
            Some(key) => partition_for(key, self.queues.len()),
            None => {
                self.turn = (self.turn + 1) % self.queues.len();
                self.turn
            }
        };
        self.queues[at].records.push(record);
    }

    /// As [`push`](Self::push), for a record that has its partition. `None` if there is no such one.
    pub fn push_to(&mut self, partition: i32, record: Record) -> Option<()> {
        let at = self.queues.binary_search_by_key(&partition, |queue| queue.id.index).ok()?;
        self.queues[at].records.push(record);
        Some(())
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Returns once every record is acknowledged.
    pub fn flush(&mut self) -> Result<()> {
        loop {
            let waiting = self.queues.iter_mut().filter(|queue| !queue.records.is_empty());
            let mut waiting: BTreeMap<_, _> =
                waiting.map(|queue| (queue.id.clone(), queue)).collect();
            if waiting.is_empty() {
                return Ok(());
            }
            let ids: Vec<_> = waiting.keys().cloned().collect();
            self.client.ask_leaders(&ids, |client, leader, led| {
                let mut outcomes = BTreeMap::new();
                for (id, sent, outcome) in send(client, leader, led, &waiting)? {
                    let Some(queue) = waiting.get_mut(&id) else { continue };
                    let written = queue.conclude(sent, outcome);
                    outcomes.insert(id, written.map(|count| self.acknowledged += count as u64));
                }
                Ok(outcomes)
            })?;
        }
    }
}

/// The size of a batch, in bytes and in records.
type Sent = (usize, usize);

/// Sends the front of each queue. Until a queue has concluded, that is the same batch each time.
fn send(
    client: &mut Client,
    leader: NodeId,
    led: &[&TopicPartition],
    queues: &BTreeMap<TopicPartition, &mut Queue>,
) -> Result<Vec<(TopicPartition, Sent, Result<()>)>> {
    let mut sent = BTreeMap::new();
    let topics = by_topic(
        led.iter().copied(),
        |id| {
            let queue = &queues[id];
            let (batch, count) = encode(&queue.records, queue.stamp, queue.batch_bytes);
            sent.insert(id.index, (id, (batch.len(), count)));
            PartitionProduceData::default().with_index(id.index).with_records(Some(batch))
        },
        |name, all| TopicProduceData::default().with_name(name).with_partition_data(all),
    );
    let request = ProduceRequest::default()
        .with_acks(-1)
        .with_timeout_ms(client.broker_timeout_ms())
        .with_topic_data(topics);
    let reply = client.call(leader, &request)?;
    let results = reply.responses.iter().flat_map(|topic| &topic.partition_responses);
    let outcomes = results.filter_map(|result| {
        let (id, sent) = sent.remove(&result.index)?;
        let subject = format_args!("cannot write to {id}");
        Some((id.clone(), sent, check(result.error_code, result.error_message.as_ref(), subject)))
    });
    Ok(outcomes.collect())
}

impl Queue {
    /// Acts on the broker's answer to a batch, and gives how many records it wrote.
    fn conclude(&mut self, (bytes, count): Sent, outcome: Result<()>) -> Result<usize> {
        use ResponseError::{MessageTooLarge, RecordListTooLarge};
        match outcome {
            Ok(()) => {
                self.records.drain(..count);
                self.stamp.sequence = self.stamp.sequence.wrapping_add(count as i32) & i32::MAX;
                Ok(count)
            }
            Err(Error::Refused { code: MessageTooLarge | RecordListTooLarge, .. }) if count > 1 => {
                self.batch_bytes = bytes / 2;
                Ok(0)
            }
            Err(error) => Err(error),
        }
    }
}
