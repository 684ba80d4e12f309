//! A producer that sends batches to their leaders, and retries them until they are acknowledged.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};

use super::accumulator::Accumulator;
use super::batch::{ProducerIdentity, SealedBatch};
use super::connection::{Connection, Outcome};
use super::produce_request::Produce;
use super::routes::Routes;
use super::transaction::Transactions;
use super::worker::StepContext;
use super::{BACKOFF, MS, Shared};
use crate::Acks;

/// A request's batches, with their partitions.
type RequestBatches = Vec<(usize, SealedBatch)>;

#[derive(Default)]
pub(super) struct Producer {
    pub topic: usize,
    pub id: u16,
    pub accumulator: Accumulator,
    pub connections: Vec<Connection<RequestBatches>>,
    pub transactions: Option<Transactions>,
    leaders: BTreeSet<i32>,
    /// Whether every record is acknowledged or has failed, so that only the closing records remain.
    is_closing: bool,
}

impl Producer {
    pub fn new(topic: usize, id: u16, identity: Option<ProducerIdentity>, shared: &Shared) -> Self {
        let accumulator = Accumulator::new(topic, id, identity, shared);
        Self { topic, id, accumulator, ..Self::default() }
    }

    pub fn is_finished(&self) -> bool {
        self.is_closing && self.accumulator.buffered == 0
    }

    pub fn update_routes(&mut self, routes: &Routes) {
        self.leaders = routes.leaders[self.topic].iter().copied().collect();
        for &node in &self.leaders {
            if self.connections.iter().all(|connection| connection.node != node) {
                self.connections.push(Connection::closed(node));
            }
        }
    }

    pub fn step(&mut self, context: &mut StepContext) -> Result<()> {
        for at in 0..self.connections.len() {
            while let Some((batches, outcome)) =
                self.connections[at].next::<ProduceRequest>(context)
            {
                if let Outcome::Response(response) = &outcome {
                    self.connections[at].throttle(response.throttle_time_ms, context.now);
                    context.meter.produce_throttle.add(response.throttle_time_ms);
                }
                self.complete(batches, &outcome, context)?;
            }
        }
        self.connections.retain(|connection| {
            connection.in_flight() > 0 || self.leaders.contains(&connection.node)
        });
        for connection in &mut self.connections {
            connection.reopen(context)?;
        }

        if self.takes_records() {
            self.accumulator.generate(self.ready_brokers(context), context);
        }
        if let Some(transactions) = &mut self.transactions {
            transactions.step(self.topic, &mut self.accumulator, context)?;
        }
        let is_committed = !self.transactions.as_ref().is_some_and(Transactions::is_open);
        let is_over = self.accumulator.is_exhausted && self.accumulator.buffered == 0;
        if is_over && is_committed && !self.is_closing {
            // The closing records are outside any transaction.
            (self.is_closing, self.transactions) = (true, None);
            let origin_unix_ms = context.shared.control.origin_unix_ms();
            self.accumulator.close(origin_unix_ms + (context.now / MS) as i64);
        }
        for at in 0..self.connections.len() {
            while self.send(at, context) {}
            self.connections[at].flush(context);
        }
        let ready_brokers = if self.takes_records() { self.ready_brokers(context) } else { 0 };
        self.accumulator.schedule_wakeup(ready_brokers, context);
        Ok(())
    }

    fn takes_records(&self) -> bool {
        self.transactions.as_ref().is_none_or(Transactions::takes_records)
    }

    fn has_room(connection: &Connection<RequestBatches>, context: &StepContext) -> bool {
        connection.is_ready(context.now)
            && connection.in_flight() < context.shared.settings.in_flight
    }

    /// How many brokers could be sent a request now.
    fn ready_brokers(&self, context: &StepContext) -> usize {
        self.connections.iter().filter(|connection| Self::has_room(connection, context)).count()
    }

    /// Sends one request on a connection if it can, and returns whether it did.
    fn send(&mut self, at: usize, context: &mut StepContext) -> bool {
        if !Self::has_room(&self.connections[at], context) {
            return false;
        }
        let batches = self.drain(self.connections[at].node, context);
        let connection = &mut self.connections[at];
        let Some(socket) = connection.socket().filter(|_| !batches.is_empty()) else {
            return false;
        };
        // The closing record uses `acks=all`, so its acknowledgement means that all earlier records
        // are committed.
        let acks = match context.shared.settings.acks {
            _ if self.is_closing => Acks::All,
            Acks::None if connection.is_renewing() => Acks::Leader,
            acks => acks,
        };
        let transactional_id = self.transactions.as_ref().map(|it| it.coordinator.key.as_str());
        let newest =
            self.transactions.as_ref().map_or(i16::MAX, Transactions::newest_produce_version);
        let request = Produce {
            version: socket.produce_version.min(newest),
            transactional_id,
            acks: acks as i16,
            timeout_ms: (context.shared.request_timeout / MS) as i32,
            topic: &context.shared.topics[self.topic],
        };
        let body = request.encode(batches.iter().map(|(at, batch)| (*at as i32, &batch.bytes)));
        let version = request.version;
        connection.send::<ProduceRequest>(version, body, acks != Acks::None, batches, context);
        true
    }

    /// Takes one batch from each partition that `node` leads. Once one open batch has lingered, all
    /// the open batches are sent.
    fn drain(&mut self, node: i32, context: &mut StepContext) -> RequestBatches {
        let (accumulator, settings) = (&mut self.accumulator, &context.shared.settings);
        let (leaders, now) = (&context.routes.leaders[self.topic], context.now);
        let may_send = |accumulator: &Accumulator, at: usize| {
            leaders[at] == node
                && accumulator.queues[at].may_send_to(node, now)
                && self.transactions.as_ref().is_none_or(|it| it.includes(at))
        };
        let takes_open =
            accumulator.listed.iter().filter(|at| may_send(accumulator, **at)).any(|at| {
                let open = accumulator.queues[*at].open.as_ref();
                open.is_some_and(|open| open.first_due() + accumulator.linger <= now)
            });
        let (mut batches, mut bytes) = (RequestBatches::new(), 0);
        for _ in 0..accumulator.listed.len() {
            let at = accumulator.listed.pop_front().expect("that many are listed");
            let is_wanted = bytes < settings.request_bytes && may_send(accumulator, at);
            if is_wanted && takes_open && accumulator.queues[at].sealed.is_empty() {
                accumulator.seal(at, context.compressor);
            }
            match is_wanted.then(|| accumulator.queues[at].take_for(node)).flatten() {
                Some(batch) => {
                    bytes += batch.bytes.len();
                    batches.push((at, batch));
                }
                None => accumulator.listed.push_back(at),
            }
        }
        // The partitions that were just served go to the back of the queue.
        for (at, _) in &batches {
            let queue = &mut accumulator.queues[*at];
            queue.is_listed = queue.has_unsent();
            accumulator.listed.extend(queue.is_listed.then_some(*at));
        }
        batches
    }

    fn complete(
        &mut self,
        batches: RequestBatches,
        outcome: &Outcome<ProduceResponse>,
        context: &mut StepContext,
    ) -> Result<()> {
        let mut results = Vec::new();
        if let Outcome::Response(response) = outcome {
            results.extend(response.responses.iter().flat_map(|topic| &topic.partition_responses));
            results.sort_unstable_by_key(|result| result.index);
        }
        for (at, batch) in batches {
            let found = results.binary_search_by_key(&(at as i32), |result| result.index);
            let result = match (outcome, found) {
                (Outcome::Written, _) => None,
                (_, Ok(found)) => Some(results[found]),
                (_, Err(_)) => {
                    self.retry(at, batch, false, context);
                    continue;
                }
            };
            let Some(error) = result
                .and_then(|it| ResponseError::try_from_code(it.error_code))
                .filter(|error| *error != ResponseError::DuplicateSequenceNumber)
            else {
                self.acknowledge(at, batch, context);
                continue;
            };
            let is_out_of_sequence = matches!(
                error,
                ResponseError::OutOfOrderSequenceNumber | ResponseError::UnknownProducerId
            );
            // In transactions v2, Kafka says so while it writes the last transaction's markers.
            let is_retriable =
                error.is_retriable() || error == ResponseError::ConcurrentTransactions;
            if !is_retriable && !is_out_of_sequence {
                let message = result.and_then(|result| result.error_message.as_deref());
                let message = message.map(|message| format!(": {message}")).unwrap_or_default();
                bail!("a broker refused a batch with {error}{message}{}", advice(error));
            }
            context.shared.control.note_error(&error.to_string());
            context.shared.router.request_refresh();
            self.retry(at, batch, is_out_of_sequence, context);
            ensure!(
                self.transactions.is_none() || !self.accumulator.queues[at].needs_new_epoch(),
                "a broker refused a batch with {error}: it has lost records that it acknowledged, \
                 so their transaction cannot be committed"
            );
        }
        Ok(())
    }

    fn acknowledge(&mut self, at: usize, batch: SealedBatch, context: &mut StepContext) {
        self.accumulator.queues[at].acknowledged();
        if !self.is_closing {
            context.meter.acknowledged(context.now, &batch.dues, batch.bytes.len());
        }
        self.accumulator.release(batch);
    }

    fn retry(
        &mut self,
        at: usize,
        mut batch: SealedBatch,
        is_out_of_sequence: bool,
        context: &StepContext,
    ) {
        let queue = &mut self.accumulator.queues[at];
        batch.failures = batch.failures.saturating_add(1);
        if !self.is_closing && context.shared.settings.retries.is_some_and(|n| batch.failures > n) {
            queue.give_up(&batch);
            return self.accumulator.release(batch);
        }
        queue.retry(batch, context.now + BACKOFF, is_out_of_sequence);
        if !std::mem::replace(&mut queue.is_listed, true) {
            self.accumulator.listed.push_back(at);
        }
    }
}

fn advice(error: ResponseError) -> &'static str {
    match error {
        ResponseError::MessageTooLarge => {
            ". Lower --batch-size and --record-size, or add --topic-config max.message.bytes=SIZE"
        }
        ResponseError::TopicAuthorizationFailed => {
            ". The user needs Write on the topics that begin with penstock-bench-"
        }
        _ => "",
    }
}
