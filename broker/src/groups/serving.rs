//! A loaded coordinator at work. Its records go to the log one batch at a time, under `acks=all`,
//! and no reply leaves before every record made ahead of it has committed.

use std::collections::{BTreeMap, VecDeque};

use penstock_coordinator::{Coordinator, Record, Reply, Token};
use penstock_core::batch::BatchBuilder;
use penstock_core::{ApiError, Millis};

use super::seat::Line;
use super::{Question, answer};
use crate::message::{Append, Ask, Ticket};
use crate::shard::Env;

/// A batch takes no further record once it has this much.
const BATCH_BYTES: usize = 4 << 20;

pub(super) struct Serving {
    coordinator: Coordinator,
    /// Every request that has not been answered.
    tickets: BTreeMap<Token, Ticket>,
    last_token: Token,
    unsent: VecDeque<Record>,
    /// Counts of records since the load.
    sent: usize,
    committed: usize,
    /// Each with the count that must have committed first.
    replies: VecDeque<(usize, Token, Reply)>,
}

impl Serving {
    pub fn new(mut coordinator: Coordinator, env: &Env) -> Self {
        coordinator.start(env.now, &env.view.image);
        let (tickets, unsent, replies) = Default::default();
        Self { coordinator, tickets, last_token: 0, unsent, sent: 0, committed: 0, replies }
    }

    pub fn ask(&mut self, ticket: Ticket, question: Question, env: &Env) {
        self.last_token += 1;
        self.tickets.insert(self.last_token, ticket);
        self.coordinator.handle(
            self.last_token,
            &question.group,
            question.request,
            env.now,
            &env.view.image,
        );
        self.collect();
    }

    fn collect(&mut self) {
        let effects = self.coordinator.take_effects();
        self.unsent.extend(effects.records);
        let made = self.sent + self.unsent.len();
        self.replies.extend(effects.replies.into_iter().map(|(token, reply)| (made, token, reply)));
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
            self.coordinator.tick(env.now, &env.view.image);
            self.collect();
        }
        while let Some((_, token, reply)) =
            self.replies.pop_front_if(|reply| reply.0 <= self.committed)
        {
            answer(self.tickets.remove(&token).expect("a request is answered once"), reply, env);
        }
        if self.sent == self.committed && !self.unsent.is_empty() {
            self.append(line, env);
        }
        self.coordinator.next_deadline()
    }

    fn append(&mut self, line: Line, env: &mut Env) {
        let (mut builder, mut size) = (BatchBuilder::default(), 0);
        while let Some(Record { key, value }) = self.unsent.pop_front_if(|_| size < BATCH_BYTES) {
            size += key.len() + value.as_ref().map_or(0, Vec::len);
            builder = builder.record(env.now.wall_ms, Some(&key), value.as_deref());
            self.sent += 1;
        }
        let config = &env.node.config.groups;
        let (batch, deadline_ms) =
            (builder.build(config.codec), env.now.steady_ms + config.commit_timeout_ms);
        line.ask(
            Ask::Append(Append { batch, waits_for_isr: true, deadline_ms, behind_refusal: None }),
            env,
        );
    }
}
