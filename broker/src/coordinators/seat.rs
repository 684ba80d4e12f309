//! One led partition of an internal topic, for one leader epoch: it is loaded, then served. When a
//! write fails, memory may be ahead of the log, so it is thrown away and loaded again.

use std::collections::VecDeque;

use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, PartitionId};

use super::late_requests::LateRequests;
use super::load::{Load, Progress, Replayed};
use super::serving::Serving;
use super::{CONNECTION, Kind, Question, answer, elsewhere, seat_number};
use crate::message::{Answer, Ask, Caller, Content, Ticket};
use crate::node::ConnectionSerial;
use crate::shard::{Env, backoff_ms};

/// How long a request waits for the load. Most loads take far less than a client's back-off.
const LOAD_PATIENCE_MS: Millis = 2000;

pub(super) struct Seat {
    pub kind: Kind,
    pub partition: PartitionId,
    pub epoch: LeaderEpoch,
    pub attempt: u64,
    state: State,
    /// Since the last write that committed.
    failures: u32,
    /// Requests that came before it was loaded, each with when it gives up.
    early: VecDeque<(Millis, Ticket, Question)>,
    late_requests: LateRequests,
}

enum State {
    Resting { until_ms: Millis },
    Loading(Load),
    Serving(Box<Serving>),
}

/// The way to a seat's partition.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub ticket: Ticket,
    pub kind: Kind,
    partition: PartitionId,
    pub epoch: LeaderEpoch,
}

impl Line {
    pub fn ask(self, ask: Ask, env: &mut Env) {
        env.out.post(self.ticket.caller.shard, Content::Ask(self.ticket, self.partition, ask));
    }
}

/// What a client is told when the partition refuses a write with `code`.
fn unwritable(code: ErrorCode) -> ApiError {
    match code {
        ErrorCode::NotLeaderOrFollower => elsewhere(),
        code => ErrorCode::CoordinatorNotAvailable
            .because(format!("the coordinator's partition takes no writes: {code:?}")),
    }
}

impl Seat {
    pub fn new(kind: Kind, partition: PartitionId, epoch: LeaderEpoch, env: &Env) -> Self {
        let state = State::Resting { until_ms: 0 };
        let (early, late_requests) = (VecDeque::new(), LateRequests::new(epoch, &env.node));
        Self { kind, partition, epoch, attempt: 0, state, failures: 0, early, late_requests }
    }

    fn line(&self, env: &Env) -> Line {
        let caller = Caller { shard: env.out.shard, connection: CONNECTION };
        let ticket = Ticket {
            caller,
            request: self.attempt,
            part: seat_number(self.kind, self.partition.index),
        };
        Line { ticket, kind: self.kind, partition: self.partition, epoch: self.epoch }
    }

    pub fn ask(
        &mut self,
        ticket: Ticket,
        (question, connection): (Question, ConnectionSerial),
        standing: Result<(), ErrorCode>,
        env: &mut Env,
    ) {
        if self.late_requests.is_late(&question, connection, &env.node) {
            let cause = "its transactional request may be a delayed one, since the connection is \
                         older than its producer's latest request or than its coordinator";
            return answer(ticket, Err(ErrorCode::NetworkException.because(cause)), env);
        }
        match (&mut self.state, standing) {
            (State::Serving(serving), Ok(())) => serving.ask(ticket, question, env),
            (State::Serving(_), Err(code)) => answer(ticket, Err(unwritable(code)), env),
            _ => self.early.push_back((env.now.steady_ms + LOAD_PATIENCE_MS, ticket, question)),
        }
    }

    pub fn answer(&mut self, answer: Answer, env: &mut Env) {
        let line = self.line(env);
        match (&mut self.state, answer) {
            (State::Serving(serving), Answer::Appended(Ok(_))) => {
                serving.committed();
                self.failures = 0;
            }
            (State::Serving(_), Answer::Appended(Err(error))) => self.fail(&error, env),
            (State::Loading(load), answer) => {
                let progress = load.answer(answer, line, env);
                self.progressed(progress, env);
            }
            _ => unreachable!("a seat waits for the answer to all that it asks"),
        }
    }

    pub fn replayed(&mut self, replayed: Replayed, env: &mut Env) {
        let line = self.line(env);
        let State::Loading(load) = &mut self.state else { unreachable!("only a load replays") };
        let progress = load.replayed(replayed, line, env);
        self.progressed(progress, env);
    }

    pub fn relayed(&mut self, errand: u64, outcome: Result<u64, ErrorCode>, env: &mut Env) {
        // After a failed write, the next load sends its markers anew.
        if let State::Serving(serving) = &mut self.state {
            serving.relayed(errand, outcome, env);
        }
    }

    fn progressed(&mut self, progress: Progress, env: &mut Env) {
        match progress {
            Ok(None) => {}
            Ok(Some(coordinator)) => {
                let mut serving = Box::new(Serving::new(coordinator, env));
                self.early
                    .drain(..)
                    .for_each(|(_, ticket, question)| serving.ask(ticket, question, env));
                self.state = State::Serving(serving);
            }
            Err(error) => self.fail(&error, env),
        }
    }

    fn fail(&mut self, error: &ApiError, env: &mut Env) {
        if error.code != ErrorCode::NotLeaderOrFollower {
            let (topic, index) = (self.kind.topic(), self.partition.index);
            env.complain(
                |log| &mut log.coordinators,
                format_args!("the coordinator of {topic}-{index} must be loaded again: {error}"),
            );
        }
        self.give_up(&unwritable(error.code), env);
        self.state = State::Resting {
            until_ms: env.now.steady_ms + backoff_ms(&mut self.failures, &env.node.config),
        };
    }

    /// Refuses every request that it holds.
    pub fn give_up(&mut self, error: &ApiError, env: &mut Env) {
        if let State::Serving(serving) = &mut self.state {
            serving.refuse_all(error, env);
        }
        self.early.drain(..).for_each(|(_, ticket, _)| answer(ticket, Err(error.clone()), env));
    }

    /// Says when time alone will next give it something to do.
    pub fn advance(&mut self, attempts: &mut u64, env: &mut Env) -> Option<Millis> {
        while let Some((_, ticket, _)) =
            self.early.pop_front_if(|early| early.0 <= env.now.steady_ms)
        {
            let error = ErrorCode::CoordinatorLoadInProgress
                .because("the coordinator is loading its partition");
            answer(ticket, Err(error), env);
        }
        if matches!(self.state, State::Resting { until_ms } if until_ms <= env.now.steady_ms) {
            *attempts += 1;
            self.attempt = *attempts;
            self.state = State::Loading(Load::start(self.line(env), env));
        }
        let line = self.line(env);
        let due = match &mut self.state {
            State::Resting { until_ms } => Some(*until_ms),
            State::Loading(load) => load.advance(line, env),
            State::Serving(serving) => Some(serving.advance(line, env)),
        };
        due.into_iter().chain(self.early.front().map(|early| early.0)).min()
    }
}
