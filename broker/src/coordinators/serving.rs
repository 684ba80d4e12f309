//! A loaded coordinator at work. Its records go to the log one batch at a time, under `acks=all`,
//! and no reply or marker leaves before every record made ahead of it has committed.

use std::collections::{BTreeMap, VecDeque};

use penstock_coordinator::transactions::TxnMarker;
use penstock_coordinator::{Record, Reply, Token};
use penstock_core::batch::BatchBuilder;
use penstock_core::{ApiError, ErrorCode, Millis};

use super::machine::Machine;
use super::markers::Markers;
use super::seat::Line;
use super::{Question, answer};
use crate::message::{Append, Ask, Ticket};
use crate::shard::Env;

/// A batch takes no further record once it has this much.
const BATCH_BYTES: usize = 4 << 20;

pub(super) struct Serving {
    coordinator: Machine,
    /// Every request that has not been answered.
    tickets: BTreeMap<Token, Ticket>,
    last_token: Token,
    unsent: VecDeque<Record>,
    /// Counts of records since the load.
    sent: usize,
    committed: usize,
    /// Each with the count that must have committed first.
    replies: VecDeque<(usize, Token, Reply)>,
    decided: VecDeque<(usize, TxnMarker)>,
    markers: Markers,
}

impl Serving {
    pub fn new(mut coordinator: Machine, env: &Env) -> Self {
        coordinator.start(env);
        let (tickets, last_token, unsent, sent, committed, replies, decided, markers) =
            Default::default();
        let mut serving = Self {
            coordinator,
            tickets,
            last_token,
            unsent,
            sent,
            committed,
            replies,
            decided,
            markers,
        };
        serving.collect();
        serving
    }

    pub fn ask(&mut self, ticket: Ticket, question: Question, env: &Env) {
        self.last_token += 1;
        self.tickets.insert(self.last_token, ticket);
        self.coordinator.handle(self.last_token, question, env);
        self.collect();
    }

    pub fn relayed(&mut self, errand: u64, outcome: Result<u64, ErrorCode>, env: &mut Env) {
        if let Some(delivery) = self.markers.relayed(errand, outcome, env) {
            self.coordinator.delivered(&delivery, env);
            self.collect();
        }
    }

    fn collect(&mut self) {
        let effects = self.coordinator.take_effects();
        self.unsent.extend(effects.records);
        let made = self.sent + self.unsent.len();
        self.replies.extend(effects.replies.into_iter().map(|(token, reply)| (made, token, reply)));
        self.decided.extend(effects.markers.into_iter().map(|delivery| (made, delivery)));
    }

    pub fn committed(&mut self) {
        self.committed = self.sent;
    }

    pub fn refuse_all(&mut self, error: &ApiError, env: &mut Env) {
        std::mem::take(&mut self.tickets)
            .into_values()
            .for_each(|ticket| answer(ticket, Err(error.clone()), env));
    }

    pub fn advance(&mut self, line: Line, env: &mut Env) -> Millis {
        if self.coordinator.next_deadline() <= env.now.steady_ms {
            self.coordinator.tick(env);
            self.collect();
        }
        while let Some((_, token, reply)) =
            self.replies.pop_front_if(|reply| reply.0 <= self.committed)
        {
            answer(self.tickets.remove(&token).expect("a request is answered once"), reply, env);
        }
        while let Some((_, delivery)) = self.decided.pop_front_if(|first| first.0 <= self.committed)
        {
            self.markers.send(delivery, 0, line, env);
        }
        if self.sent == self.committed && !self.unsent.is_empty() {
            self.append(line, env);
        }
        self.markers.advance(line, env).unwrap_or(Millis::MAX).min(self.coordinator.next_deadline())
    }

    fn append(&mut self, line: Line, env: &mut Env) {
        let (mut builder, mut size) = (BatchBuilder::default(), 0);
        while let Some(Record { key, value }) = self.unsent.pop_front_if(|_| size < BATCH_BYTES) {
            size += key.len() + value.as_ref().map_or(0, Vec::len);
            builder = builder.record(env.now.wall_ms, Some(&key), value.as_deref());
            self.sent += 1;
        }
        let deadline_ms = env.now.steady_ms + env.node.config.groups.commit_timeout_ms;
        let batch = builder.build(self.coordinator.codec(env));
        line.ask(Ask::Append(Append::replicated(batch, deadline_ms)), env);
    }
}
