//! Sends a source's batches to their leaders, and again until they are acknowledged.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};

use super::batch::{Identity, Sealed};
use super::link::{Link, Outcome};
use super::produce_request::Produce;
use super::routes::Routes;
use super::source::Source;
use super::worker::Turn;
use super::{BACKOFF, MS, Shared};
use crate::Acks;
use crate::check::Written;

/// A request's batches, with their partitions.
type Parcel = Vec<(usize, Sealed)>;

pub(super) struct Producer {
    pub topic: usize,
    pub id: u16,
    source: Source,
    pub links: Vec<Link<Parcel>>,
    leaders: BTreeSet<i32>,
    /// All its records are settled, and the closing ones are on their way.
    is_closing: bool,
}

impl Producer {
    pub fn new(topic: usize, id: u16, identity: Option<Identity>, shared: &Shared) -> Self {
        let source = Source::new(topic, id, identity, shared);
        Self { topic, id, source, links: Vec::new(), leaders: BTreeSet::new(), is_closing: false }
    }

    pub fn made(&self) -> u64 {
        self.source.made
    }

    pub fn is_finished(&self) -> bool {
        self.is_closing && self.source.buffered == 0
    }

    /// For each partition.
    pub fn into_written(self) -> Vec<Written> {
        self.source.streams.into_iter().map(|stream| stream.written).collect()
    }

    pub fn follow(&mut self, routes: &Routes) {
        self.leaders = routes.leaders[self.topic].iter().copied().collect();
        for &node in &self.leaders {
            if self.links.iter().all(|link| link.node() != node) {
                self.links.push(Link::closed(node));
            }
        }
    }

    pub fn step(&mut self, turn: &mut Turn) -> Result<()> {
        for at in 0..self.links.len() {
            while let Some((parcel, outcome)) = self.links[at].next::<ProduceRequest>(turn) {
                if let Outcome::Answered(response) = &outcome {
                    self.links[at].throttle(response.throttle_time_ms, turn.now);
                }
                self.settle(parcel, &outcome, turn)?;
            }
        }
        self.links.retain(|link| link.in_flight() > 0 || self.leaders.contains(&link.node()));
        self.links.iter_mut().try_for_each(|link| link.reopen(turn).map(drop))?;

        self.source.make(self.outlets(turn), turn);
        if self.source.is_exhausted && self.source.buffered == 0 && !self.is_closing {
            self.is_closing = true;
            self.source.close(turn.shared.origin_unix_ms + (turn.now / MS) as i64);
        }
        for at in 0..self.links.len() {
            while self.send(at, turn) {}
            self.links[at].flush(turn);
        }
        self.source.plan(self.outlets(turn), turn);
        Ok(())
    }

    fn has_room(link: &Link<Parcel>, turn: &Turn) -> bool {
        link.is_ready(turn.now) && link.in_flight() < turn.shared.settings.in_flight
    }

    /// How many brokers could be sent a request now.
    fn outlets(&self, turn: &Turn) -> usize {
        self.links.iter().filter(|link| Self::has_room(link, turn)).count()
    }

    /// Returns whether a request left.
    fn send(&mut self, at: usize, turn: &mut Turn) -> bool {
        if !Self::has_room(&self.links[at], turn) {
            return false;
        }
        let parcel = self.gather(self.links[at].node(), turn);
        let link = &mut self.links[at];
        let Some(socket) = link.socket().filter(|_| !parcel.is_empty()) else { return false };
        // Once the closing record is committed, so is all that came before it under any `acks`.
        let acks = match turn.shared.settings.acks {
            _ if self.is_closing => Acks::All,
            Acks::None if link.is_renewing() => Acks::Leader,
            acks => acks,
        };
        let request = Produce {
            version: socket.produce_version,
            acks: acks as i16,
            timeout_ms: (turn.shared.request_timeout / MS) as i32,
            topic: &turn.shared.topics[self.topic],
        };
        let body = request.encode(parcel.iter().map(|(at, batch)| (*at as i32, &batch.bytes)));
        link.send::<ProduceRequest>(request.version, body, acks != Acks::None, parcel, turn);
        true
    }

    /// One batch from each of the node's partitions. When one has lingered, all that are open go.
    fn gather(&mut self, node: i32, turn: &mut Turn) -> Parcel {
        let (source, settings) = (&mut self.source, &turn.shared.settings);
        let (leaders, now) = (&turn.routes.leaders[self.topic], turn.now);
        let may_send = |source: &Source, at: usize| {
            leaders[at] == node && source.streams[at].may_send_to(node, now)
        };
        let takes_open = source.listed.iter().filter(|at| may_send(source, **at)).any(|at| {
            let open = source.streams[*at].open.as_ref();
            open.is_some_and(|open| open.first_due() + source.linger <= now)
        });
        let (mut parcel, mut bytes) = (Parcel::new(), 0);
        for _ in 0..source.listed.len() {
            let at = source.listed.pop_front().expect("that many are listed");
            let is_wanted = bytes < settings.request_bytes && may_send(source, at);
            if is_wanted && takes_open && source.streams[at].sealed.is_empty() {
                source.seal(at, turn.packer);
            }
            match is_wanted.then(|| source.streams[at].take_for(node)).flatten() {
                Some(batch) => {
                    bytes += batch.bytes.len();
                    parcel.push((at, batch));
                }
                None => source.listed.push_back(at),
            }
        }
        // Those served go to the back.
        for (at, _) in &parcel {
            let stream = &mut source.streams[*at];
            stream.is_listed = stream.has_unsent();
            source.listed.extend(stream.is_listed.then_some(*at));
        }
        parcel
    }

    fn settle(
        &mut self,
        parcel: Parcel,
        outcome: &Outcome<ProduceResponse>,
        turn: &mut Turn,
    ) -> Result<()> {
        let mut answers = Vec::new();
        if let Outcome::Answered(response) = outcome {
            answers.extend(response.responses.iter().flat_map(|topic| &topic.partition_responses));
            answers.sort_unstable_by_key(|answer| answer.index);
        }
        for (at, batch) in parcel {
            let found = answers.binary_search_by_key(&(at as i32), |answer| answer.index);
            let answer = match (outcome, found) {
                (Outcome::Written, _) => None,
                (_, Ok(found)) => Some(answers[found]),
                (_, Err(_)) => {
                    self.retry(at, batch, false, turn);
                    continue;
                }
            };
            let Some(error) = answer
                .and_then(|it| ResponseError::try_from_code(it.error_code))
                .filter(|error| *error != ResponseError::DuplicateSequenceNumber)
            else {
                self.acknowledge(at, batch, turn);
                continue;
            };
            let is_out_of_sequence = matches!(
                error,
                ResponseError::OutOfOrderSequenceNumber | ResponseError::UnknownProducerId
            );
            if !error.is_retriable() && !is_out_of_sequence {
                let words = answer.and_then(|answer| answer.error_message.as_deref());
                let words = words.map(|words| format!(": {words}")).unwrap_or_default();
                bail!("a broker refused a batch with {error}{words}{}", advice(error));
            }
            turn.shared.board.note_error(&error.to_string());
            turn.shared.router.doubt();
            self.retry(at, batch, is_out_of_sequence, turn);
        }
        Ok(())
    }

    fn acknowledge(&mut self, at: usize, batch: Sealed, turn: &mut Turn) {
        self.source.streams[at].acknowledged();
        if !self.is_closing {
            turn.meter.acknowledged(turn.now, &batch.dues, batch.bytes.len());
        }
        self.source.release(batch);
    }

    fn retry(&mut self, at: usize, mut batch: Sealed, is_out_of_sequence: bool, turn: &Turn) {
        let stream = &mut self.source.streams[at];
        batch.failures = batch.failures.saturating_add(1);
        if !self.is_closing && turn.shared.settings.retries.is_some_and(|n| batch.failures > n) {
            stream.give_up(&batch);
            return self.source.release(batch);
        }
        stream.retry(batch, turn.now + BACKOFF, is_out_of_sequence);
        if !std::mem::replace(&mut stream.is_listed, true) {
            self.source.listed.push_back(at);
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
