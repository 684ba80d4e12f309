//! A producer to one partition. An idempotent producer behaves like librdkafka: it has up to five
//! batches in flight with `acks=all`, and retries them in order until each is acknowledged. Any
//! other producer sends each batch once with `acks=1`, which leaves log tails that must later
//! converge.

use std::collections::VecDeque;

use bytes::Bytes;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use penstock_core::batch::{BatchBuilder, Header};
use penstock_core::{Codec, ErrorCode, LeaderEpoch, Millis, Offset, ProducerId};

use super::connection::Reply;
use super::{NetworkClient, Role, topic_name};
use crate::check::liveness::Subject;
use crate::check::{CheckResult, Checker};
use crate::environment::Environment;
use crate::plan::{Workload, pick};

const MAX_IN_FLIGHT: usize = 5;
const LARGE_BYTES: usize = 1200;

pub struct Producer {
    partition: usize,
    is_idempotent: bool,
    version: i16,
    broker_timeout_ms: i32,
    gap_ms: Millis,
    /// The producer id, and the next sequence.
    id: Option<(ProducerId, i32)>,
    /// The batches to send before taking a new producer id, as when an application restarts. A new
    /// id is the hardest case for a log.
    batches_left: u32,
    /// The batches from the oldest unacknowledged one on.
    window: VecDeque<Pending>,
    next_at: Millis,
    has_written_after_faults: bool,
    /// The last key that an `acks=1` producer has written to a compacted topic.
    last_key: u64,
}

struct Pending {
    header: Header,
    bytes: Bytes,
    state: State,
    /// The batch cannot be written below this offset.
    lowest: Offset,
    /// An earlier attempt has failed in a way that may have left the batch in a log.
    may_be_written: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unsent,
    InFlight,
    Rejected,
    Done,
}

impl Producer {
    pub fn new(partition: usize, is_idempotent: bool, env: &mut Environment) -> Self {
        let rng = &mut env.rng;
        Self {
            partition,
            is_idempotent,
            version: pick(rng, &[7, 10]),
            broker_timeout_ms: pick(rng, &[100, 5000]),
            gap_ms: match env.plan.workload {
                Workload::Liveness => 150,
                _ => pick(rng, &[80, 200, 500]) * env.plan.partitions as Millis,
            },
            id: None,
            batches_left: 0,
            window: VecDeque::new(),
            next_at: 0,
            has_written_after_faults: false,
            last_key: 0,
        }
    }

    fn write_batch(&mut self, env: &mut Environment) {
        let records = env.rng.i32(1..4);
        let mut builder = BatchBuilder::default();
        if let Some((id, sequence)) = &mut self.id {
            builder = BatchBuilder::idempotent(*id, 0, *sequence);
            *sequence += records;
            self.batches_left -= 1;
        }
        // Occasionally a batch is large enough to be fetched with zero-copy.
        let is_large = env.plan.segment_bytes > 4 * LARGE_BYTES && env.rng.u8(..20) == 0;
        let mut value = vec![1; if is_large { LARGE_BYTES } else { 8 }];
        value[..8].copy_from_slice(&env.rng.u64(..).to_be_bytes());
        for _ in 0..records {
            // The `acks=1` producer overwrites or deletes one of its recent keys, or takes a new one.
            let (key, value) = match env.rng.u8(..3) {
                _ if self.is_idempotent || !env.plan.compacts => {
                    (env.rng.u64(..), Some(&value[..]))
                }
                0 => (self.last_key.saturating_sub(env.rng.u64(..4)), None),
                step => {
                    self.last_key += u64::from(step - 1);
                    (self.last_key, Some(&value[..]))
                }
            };
            let key = key.to_be_bytes();
            builder = builder.record(env.wall_ms(), env.plan.compacts.then_some(&key[..]), value);
        }
        let (batch, lowest) =
            (builder.build(Codec::None), env.checks.committed_end(self.partition));
        env.checks.deletions.bytes_made[self.partition] += batch.size();
        let (header, bytes) = (batch.header, batch.to_vec().into());
        self.window.push_back(Pending {
            header,
            bytes,
            state: State::Unsent,
            lowest,
            may_be_written: false,
        });
    }

    fn write_burst(&mut self, env: &mut Environment) {
        for _ in 0..pick(&mut env.rng, &[1, 1, 1, 2, 5]) {
            if self.window.len() < MAX_IN_FLIGHT && (self.batches_left > 0 || !self.is_idempotent) {
                self.write_batch(env);
                self.has_written_after_faults = env.faults_are_over();
            }
        }
        self.next_at = env.clock.now + env.rng.u64(1..self.gap_ms);
    }

    fn request(&self, records: Bytes) -> ProduceRequest {
        let data = PartitionProduceData::default().with_index(self.partition as i32);
        let topic = TopicProduceData::default()
            .with_name(topic_name())
            .with_partition_data(vec![data.with_records(Some(records))]);
        ProduceRequest::default()
            .with_acks(if self.is_idempotent { -1 } else { 1 })
            .with_timeout_ms(self.broker_timeout_ms)
            .with_topic_data(vec![topic])
    }

    fn handle_producer_id(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) {
        let response = reply.decode::<InitProducerIdRequest>();
        if response.error_code != 0 {
            return network.back_off(env);
        }
        self.id = Some((ProducerId(response.producer_id.0), 0));
        self.batches_left = pick(&mut env.rng, &[5, 20, 1000]);
    }

    fn handle_error(
        &mut self,
        position: usize,
        code: ErrorCode,
        env: &mut Environment,
    ) -> CheckResult {
        env.totals.add("produces refused", 1);
        self.window[position].state =
            if self.is_idempotent { State::Rejected } else { State::Done };
        match code {
            ErrorCode::OutOfOrderSequenceNumber if position == 0 => {
                // As on Kafka, a replica that never had a deleted batch cannot tell its retry.
                let (Pending { header, lowest, .. }, deletions) =
                    (&self.window[0], &env.checks.deletions);
                if !(self.window[0].may_be_written
                    && deletions.may_have_removed(self.partition, *lowest, header, env.wall_ms()))
                {
                    env.checks.out_of_order(self.partition, header)?;
                }
                // After data loss, the producer can only drop its batches and take a new id.
                self.batches_left = 0;
                self.window[0].state = State::Done;
            }
            ErrorCode::OutOfOrderSequenceNumber
            | ErrorCode::NotLeaderOrFollower
            | ErrorCode::UnknownTopicOrPartition
            | ErrorCode::NotEnoughReplicas
            | ErrorCode::NotEnoughReplicasAfterAppend
            | ErrorCode::RequestTimedOut
            | ErrorCode::KafkaStorageError => {}
            _ => return Checker::Protocol.fails(format!("a produce was answered with {code:?}")),
        }
        Ok(())
    }
}

impl Role for Producer {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if let Some((_, until)) = env.checks.liveness.idle.filter(|it| it.0 == self.partition) {
            self.next_at = self.next_at.max(until);
        }
        let Some(leader) = network.leader(self.partition, env) else { return Millis::MAX };
        if self.is_idempotent && self.batches_left == 0 && self.window.is_empty() {
            if network.connection.is_idle() && !self.has_written_after_faults {
                let request = InitProducerIdRequest::default().with_transactional_id(None);
                network.connection.send(leader, &request, 4, env);
            }
            return Millis::MAX;
        }
        if self.next_at <= env.clock.now && !self.has_written_after_faults {
            self.write_burst(env);
        }
        for position in 0..self.window.len() {
            if self.window[position].state == State::Unsent {
                self.window[position].state = State::InFlight;
                let request = self.request(self.window[position].bytes.clone());
                network.connection.send(leader, &request, self.version, env);
            }
        }
        if self.has_written_after_faults { Millis::MAX } else { self.next_at }
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        if reply.is::<InitProducerIdRequest>() {
            self.handle_producer_id(reply, network, env);
            return Ok(());
        }
        let (node, response) = (reply.from.node, reply.decode::<ProduceRequest>());
        let answer = &response.responses[0].partition_responses[0];
        let position = self.window.iter().position(|pending| pending.state == State::InFlight);
        let position = position.expect("a response has a request");
        let (header, offset) = (self.window[position].header, Offset(answer.base_offset));
        let code = (answer.error_code != 0).then(|| ErrorCode::from(answer.error_code));
        let (partition, batch) = (self.partition, header.sequenced());
        tracing::info!("node {node} answers {batch:?} for {partition}: offset {offset}, {code:?}");
        if let Some(code) = code {
            self.handle_error(position, code, env)?;
            network.back_off(env);
            let (hint, known) = (&answer.current_leader, &mut network.leaders[partition]);
            if hint.leader_epoch > known.1.0 {
                *known = (Some(hint.leader_id.0 as usize), LeaderEpoch(hint.leader_epoch));
            }
        } else {
            self.window[position].state = State::Done;
            let mut total = "records acknowledged with acks=1";
            if self.is_idempotent {
                env.checks.committed(partition, offset, &header, "acknowledged")?;
                env.checks.liveness.served(Subject::Partition(partition), env.clock.now);
                total = "records acknowledged with acks=all";
            }
            env.totals.add(total, header.record_count() as u64);
        }
        while self.window.pop_front_if(|first| first.state == State::Done).is_some() {}
        Ok(())
    }

    fn forget_in_flight(&mut self, _: &mut Environment) {
        self.window.retain(|_| self.is_idempotent);
        let unanswered = self.window.iter_mut().filter(|pending| pending.state != State::Done);
        unanswered
            .for_each(|pending| (pending.state, pending.may_be_written) = (State::Unsent, true));
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        let is_done = self.has_written_after_faults && self.window.is_empty();
        (!is_done).then(|| format!("a producer to partition {} is not done", self.partition))
    }
}
