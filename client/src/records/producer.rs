//! A producer for one topic. It uses `acks=all` and idempotence, so a retry writes no duplicate.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use penstock_core::{NodeId, ProducerId};

use super::Record;
use super::batch::{BatchIdentity, encode};
use crate::{Client, Error, Result, Topic, TopicPartition, by_topic, check, metadata, sole_result};

const BATCH_BYTES: usize = 512 << 10;
/// How long to wait for an auto-created topic. Kafka reports an unknown topic both while it creates
/// the topic and when it will not.
const CREATION_WAIT: Duration = Duration::from_secs(2);

pub struct Producer {
    client: Client,
    /// A queue for each partition that may be written to.
    queues: Vec<Queue>,
    /// The index of the queue that took the last record without a key.
    turn: usize,
    acknowledged: u64,
}

struct Queue {
    id: TopicPartition,
    records: Vec<Record>,
    /// The producer id, epoch and sequence of the first queued record.
    identity: BatchIdentity,
    /// The batch size limit, which is lowered when the broker rejects a batch as too large.
    batch_bytes: usize,
}

/// Where Java's default partitioner puts a key.
fn partition_for(key: &[u8], partitions: usize) -> usize {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) as usize % partitions
}

/// Finds a topic. Like any producer, this has the broker auto-create a missing topic if its
/// settings allow.
fn find_or_create(client: &mut Client, name: &str) -> Result<Topic> {
    match client.topic(name) {
        Err(Error::NoSuchTopic(_)) => {}
        found => return found,
    }
    let request = metadata::request(Some(&[name])).with_allow_auto_topic_creation(true);
    let created = client.retry_for(CREATION_WAIT, |client| {
        let topic = sole_result(client.call_any(&request)?.topics, name)?;
        check(topic.error_code, None, format_args!("topic {name}"))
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
    /// Creates a producer. If `partition` is given, every record goes to that partition.
    pub fn new(mut client: Client, topic: &str, partition: Option<i32>) -> Result<Self> {
        let topic = find_or_create(&mut client, topic)?;
        let ids = topic.select(partition.as_slice())?;
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let identity = client.retry(|client| {
            let response = client.call_any(&request)?;
            check(response.error_code, None, "cannot get a producer id")?;
            let producer = ProducerId(response.producer_id.0);
            Ok(BatchIdentity { producer, epoch: response.producer_epoch, sequence: 0 })
        })?;
        let queue = |id| Queue { id, records: Vec::new(), identity, batch_bytes: BATCH_BYTES };
        let queues: Vec<_> = ids.into_iter().map(queue).collect();
        // Start at a random partition, or short runs would all write to the first one.
        Ok(Self { client, turn: fastrand::usize(..queues.len()), queues, acknowledged: 0 })
    }

    /// Queues a record until the next flush.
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

    /// Queues a record for a given partition. Returns `None` if there is no such partition.
    pub fn push_to(&mut self, partition: i32, record: Record) -> Option<()> {
        let at = self.queues.binary_search_by_key(&partition, |queue| queue.id.index).ok()?;
        self.queues[at].records.push(record);
        Some(())
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Sends the queued records, and returns once all are acknowledged.
    pub fn flush(&mut self) -> Result<()> {
        loop {
            let waiting = self.queues.iter_mut().filter(|queue| !queue.records.is_empty());
            let mut waiting: BTreeMap<_, _> =
                waiting.map(|queue| (queue.id.clone(), queue)).collect();
            if waiting.is_empty() {
                return Ok(());
            }
            let ids: Vec<_> = waiting.keys().cloned().collect();
            self.client.call_leaders(&ids, |client, leader, led| {
                let mut outcomes = BTreeMap::new();
                for (id, sent, outcome) in send(client, leader, led, &waiting)? {
                    let Some(queue) = waiting.get_mut(&id) else { continue };
                    let written = queue.complete(sent, outcome);
                    outcomes.insert(id, written.map(|count| self.acknowledged += count as u64));
                }
                Ok(outcomes)
            })?;
        }
    }
}

/// The size of a batch, in bytes and in records.
type Sent = (usize, usize);

/// Sends a batch from the front of each queue. A retry sends the same batch, until
/// `Queue::complete` has accepted a result.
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
            let (batch, count) = encode(&queue.records, queue.identity, queue.batch_bytes);
            sent.insert(id.index, (id, (batch.len(), count)));
            PartitionProduceData::default().with_index(id.index).with_records(Some(batch))
        },
        |name, all| TopicProduceData::default().with_name(name).with_partition_data(all),
    );
    let request = ProduceRequest::default()
        .with_acks(-1)
        .with_timeout_ms(client.broker_timeout_ms())
        .with_topic_data(topics);
    let response = client.call(leader, &request)?;
    let results = response.responses.iter().flat_map(|topic| &topic.partition_responses);
    let outcomes = results.filter_map(|result| {
        let (id, sent) = sent.remove(&result.index)?;
        let subject = format_args!("cannot write to {id}");
        Some((id.clone(), sent, check(result.error_code, result.error_message.as_ref(), subject)))
    });
    Ok(outcomes.collect())
}

impl Queue {
    /// Handles the broker's response to a batch, and returns how many records were written.
    fn complete(&mut self, (bytes, count): Sent, outcome: Result<()>) -> Result<usize> {
        use ResponseError::{MessageTooLarge, RecordListTooLarge};
        match outcome {
            Ok(()) => {
                self.records.drain(..count);
                self.identity.sequence =
                    self.identity.sequence.wrapping_add(count as i32) & i32::MAX;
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
