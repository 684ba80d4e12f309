//! A producer to one partition. An idempotent one does as librdkafka does: up to five batches in
//! flight with `acks=all`, sent again in order until each is acknowledged. The other kind sends
//! each batch once, with `acks=1`, which leaves tails that the logs must later agree on.

use std::collections::VecDeque;

use bytes::Bytes;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use penstock_core::batch::{BatchBuilder, Header};
use penstock_core::{Codec, ErrorCode, LeaderEpoch, Millis, Offset, ProducerId};

use super::line::Reply;
use super::{Link, Role, topic_name};
use crate::check::{Checker, Verdict};
use crate::plan::pick;
use crate::stage::Stage;

const MAX_IN_FLIGHT: usize = 5;
const LARGE_BYTES: usize = 1200;

pub struct Producer {
    partition: usize,
    is_idempotent: bool,
    version: i16,
    broker_timeout_ms: i32,
    gap_ms: Millis,
    /// With the next sequence.
    id: Option<(ProducerId, i32)>,
    /// Until it takes a new id, as when an application restarts. A log knows least of a new one.
    batches_left: u32,
    /// From the oldest batch that is not acknowledged.
    window: VecDeque<Pending>,
    next_at: Millis,
    has_written_in_calm: bool,
}

struct Pending {
    header: Header,
    bytes: Bytes,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unsent,
    InFlight,
    Refused,
    Done,
}

impl Producer {
    pub fn new(partition: usize, is_idempotent: bool, stage: &mut Stage) -> Self {
        let rng = &mut stage.rng;
        Self {
            partition,
            is_idempotent,
            version: pick(rng, &[7, 10]),
            broker_timeout_ms: pick(rng, &[100, 5000]),
            gap_ms: pick(rng, &[80, 200, 500]) * stage.plan.partitions as Millis,
            id: None,
            batches_left: 0,
            window: VecDeque::new(),
            next_at: 0,
            has_written_in_calm: false,
        }
    }

    fn write_batch(&mut self, stage: &mut Stage) {
        let records = stage.rng.i32(1..4);
        let mut builder = BatchBuilder::default();
        if let Some((id, sequence)) = &mut self.id {
            builder = BatchBuilder::idempotent(*id, 0, *sequence);
            *sequence += records;
            self.batches_left -= 1;
        }
        // Now and then one is large enough to be sent as a file range.
        let is_large = stage.plan.segment_bytes > 4 * LARGE_BYTES && stage.rng.u8(..20) == 0;
        let mut value = vec![1; if is_large { LARGE_BYTES } else { 8 }];
        value[..8].copy_from_slice(&stage.rng.u64(..).to_be_bytes());
        for _ in 0..records {
            let key = if self.is_idempotent { stage.rng.u64(..) } else { 1 << 60 }.to_be_bytes();
            let key = stage.plan.compacts.then_some(&key[..]);
            builder = builder.record(stage.wall_ms(), key, Some(&value));
        }
        let batch = builder.build(Codec::None);
        let (header, bytes) = (batch.header, batch.to_vec().into());
        self.window.push_back(Pending { header, bytes, state: State::Unsent });
    }

    fn write_burst(&mut self, stage: &mut Stage) {
        for _ in 0..pick(&mut stage.rng, &[1, 1, 1, 2, 5]) {
            if self.window.len() < MAX_IN_FLIGHT && (self.batches_left > 0 || !self.is_idempotent) {
                self.write_batch(stage);
                self.has_written_in_calm = stage.is_calm();
            }
        }
        self.next_at = stage.agenda.now + stage.rng.u64(1..self.gap_ms);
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

    fn take_id(&mut self, reply: Reply, link: &mut Link, stage: &mut Stage) {
        let response = reply.decode::<InitProducerIdRequest>();
        if response.error_code != 0 {
            return link.back_off(stage);
        }
        self.id = Some((ProducerId(response.producer_id.0), 0));
        self.batches_left = pick(&mut stage.rng, &[5, 20, 1000]);
    }

    fn refused(&mut self, place: usize, code: ErrorCode, stage: &mut Stage) -> Verdict {
        stage.totals.add("produces refused", 1);
        self.window[place].state = if self.is_idempotent { State::Refused } else { State::Done };
        match code {
            ErrorCode::OutOfOrderSequenceNumber if place == 0 => {
                stage.checks.out_of_order(self.partition, &self.window[0].header)?;
                // Where records may be lost, all it can do is drop these and take a new id.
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
    fn act(&mut self, link: &mut Link, stage: &mut Stage) -> Millis {
        let Some(leader) = link.leader(self.partition, stage) else { return Millis::MAX };
        if self.is_idempotent && self.batches_left == 0 && self.window.is_empty() {
            if link.line.is_idle() && !self.has_written_in_calm {
                let request = InitProducerIdRequest::default().with_transactional_id(None);
                link.line.send(leader, &request, 4, stage);
            }
            return Millis::MAX;
        }
        if self.next_at <= stage.agenda.now && !self.has_written_in_calm {
            self.write_burst(stage);
        }
        for place in 0..self.window.len() {
            if self.window[place].state == State::Unsent {
                self.window[place].state = State::InFlight;
                let request = self.request(self.window[place].bytes.clone());
                link.line.send(leader, &request, self.version, stage);
            }
        }
        if self.has_written_in_calm { Millis::MAX } else { self.next_at }
    }

    fn hear(&mut self, reply: Reply, link: &mut Link, stage: &mut Stage) -> Verdict {
        if reply.is::<InitProducerIdRequest>() {
            self.take_id(reply, link, stage);
            return Ok(());
        }
        let (node, response) = (reply.from.node, reply.decode::<ProduceRequest>());
        let answer = &response.responses[0].partition_responses[0];
        let place = self.window.iter().position(|pending| pending.state == State::InFlight);
        let place = place.expect("a response has a request");
        let (header, offset) = (self.window[place].header, Offset(answer.base_offset));
        let code = (answer.error_code != 0).then(|| ErrorCode::from(answer.error_code));
        let (partition, batch) = (self.partition, header.sequenced());
        tracing::info!("node {node} answers {batch:?} for {partition}: offset {offset}, {code:?}");
        if let Some(code) = code {
            self.refused(place, code, stage)?;
            link.back_off(stage);
            let (hint, known) = (&answer.current_leader, &mut link.leaders[partition]);
            if hint.leader_epoch > known.1.0 {
                *known = (Some(hint.leader_id.0 as usize), LeaderEpoch(hint.leader_epoch));
            }
        } else {
            self.window[place].state = State::Done;
            let mut total = "records acknowledged with acks=1";
            if self.is_idempotent {
                stage.checks.committed(partition, offset, &header, "acknowledged")?;
                total = "records acknowledged with acks=all";
            }
            stage.totals.add(total, header.record_count() as u64);
        }
        while self.window.pop_front_if(|first| first.state == State::Done).is_some() {}
        Ok(())
    }

    fn start_over(&mut self, _: &mut Stage) {
        self.window.retain(|_| self.is_idempotent);
        let unanswered = self.window.iter_mut().filter(|pending| pending.state != State::Done);
        unanswered.for_each(|pending| pending.state = State::Unsent);
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        let is_done = self.has_written_in_calm && self.window.is_empty();
        (!is_done).then(|| format!("a producer to partition {} is not done", self.partition))
    }
}
