//! A `read_committed` consumer of one partition. Like Java's, it drops aborted records using each
//! response's aborted transactions and the markers. Occasionally it seeks back, often into the
//! middle of a transaction.

use std::collections::BTreeSet;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use penstock_core::batch::{Batch, Marker};
use penstock_core::{ErrorCode, Millis, Offset};

use super::connection::Reply;
use super::transactional::read_label;
use super::{NetworkClient, Role, next_batch, topic_name};
use crate::check::{CheckResult, Checker};
use crate::environment::Environment;
use crate::plan::pick;

pub struct ReadCommittedConsumer {
    partition: usize,
    max_bytes: i32,
    offset: Offset,
    next_at: Millis,
    /// False if the plan allows data loss, since a hanging transaction may then block the consumer.
    must_finish: bool,
}

/// Builds a fetch, which is answered at once if `max_bytes` is zero.
pub fn fetch(partition: usize, offset: Offset, max_bytes: i32) -> FetchRequest {
    let partition = FetchPartition::default()
        .with_partition(partition as i32)
        .with_fetch_offset(offset.0)
        .with_partition_max_bytes(max_bytes);
    let topic = FetchTopic::default().with_topic(topic_name()).with_partitions(vec![partition]);
    FetchRequest::default()
        .with_isolation_level(1)
        .with_max_wait_ms(200)
        .with_min_bytes(max_bytes.min(1))
        .with_topics(vec![topic])
}

pub fn fetched(reply: Reply) -> PartitionData {
    reply.decode::<FetchRequest>().responses.remove(0).partitions.remove(0)
}

/// Shows the checkers which batches are kept and which are dropped, and advances `offset`.
pub fn filter(part: PartitionData, offset: &mut Offset, env: &mut Environment) -> CheckResult {
    let (index, mut records) = (part.partition_index as usize, part.records.unwrap_or_default());
    let mut listed = part.aborted_transactions.unwrap_or_default();
    let mut aborting = BTreeSet::new();
    while let Some(Batch { header, records }) = next_batch(&mut records)? {
        let (base, next) = (header.base_offset(), header.next_offset());
        if !(base..next).contains(offset) || (0..next.0).contains(&part.last_stable_offset) {
            return Checker::Protocol.fails(format!(
                "offsets {base} to {next} came for {offset}, under a last stable offset of {}",
                part.last_stable_offset
            ));
        }
        *offset = next;
        env.checks.committed(index, base, &header, "consumed")?;
        let begun = listed.extract_if(.., |one| one.first_offset < next.0);
        aborting.extend(begun.map(|one| one.producer_id.0));
        if let Some(marker) = Marker::read(&header, &records) {
            aborting.retain(|producer| marker.commits || *producer != marker.producer.0);
        } else if let Some((producer, _)) = header.producer().filter(|_| header.is_transactional())
        {
            let (number, position) = read_label(&records);
            let transactions = &mut env.checks.transactions;
            let (result, total) = match aborting.contains(&producer.0) {
                true => (
                    transactions.ended(number, false, "a batch was dropped"),
                    "aborted batches dropped",
                ),
                false => (transactions.visible(number, position, base), "committed batches kept"),
            };
            env.checks.if_durable(result)?;
            env.totals.add(total, 1);
        }
    }
    Ok(())
}

impl ReadCommittedConsumer {
    pub fn new(partition: usize, env: &mut Environment) -> Self {
        let (max_bytes, must_finish) =
            (pick(&mut env.rng, &[300, 1000, 1 << 20]), !env.plan.allows_data_loss);
        Self { partition, max_bytes, offset: Offset(0), next_at: 0, must_finish }
    }
}

impl Role for ReadCommittedConsumer {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() {
            return Millis::MAX;
        }
        if env.clock.now < self.next_at {
            return self.next_at;
        }
        let Some(leader) = network.leader(self.partition, env) else { return Millis::MAX };
        if !env.faults_are_over() && env.rng.u8(..10) == 0 {
            self.offset = Offset(env.rng.i64(0..=self.offset.0));
        }
        network.connection.send(
            leader,
            &fetch(self.partition, self.offset, self.max_bytes),
            10,
            env,
        );
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        self.next_at = env.clock.now + if env.faults_are_over() { 0 } else { env.rng.u64(..100) };
        let part = fetched(reply);
        match ErrorCode::from(part.error_code) {
            _ if part.error_code == 0 => return filter(part, &mut self.offset, env),
            // The fetch names no epoch, so this error may come from a leader that has been
            // replaced.
            ErrorCode::OffsetOutOfRange => self.offset = Offset(0),
            ErrorCode::NotLeaderOrFollower
            | ErrorCode::UnknownTopicOrPartition
            | ErrorCode::OffsetNotAvailable
            | ErrorCode::KafkaStorageError => {}
            code => return Checker::Protocol.fails(format!("a read was answered with {code:?}")),
        }
        network.back_off(env);
        Ok(())
    }

    fn unfinished(&self, ends: Option<&[Offset]>) -> Option<String> {
        let (index, offset, end) = (self.partition, self.offset, ends?[self.partition]);
        (self.must_finish && offset != end).then(|| {
            format!("a read_committed consumer of partition {index} is at {offset} of {end}")
        })
    }
}
