//! The coordinator of one partition of an internal topic, for one leader epoch. It loads the
//! partition and then serves. When a write does not reach the log, the coordinator's memory is
//! ahead of the log, so it is discarded and loaded again.

use std::collections::VecDeque;

use penstock_coordinator::Priority;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, PartitionId};

use super::late_requests::LateRequests;
use super::load::{Load, Progress};
use super::serving::{RequestQueue, Serving};
use super::turn_budget::TurnBudget;
use super::{discard, respond, shard_number};
use crate::context::{Context, Warning};
use crate::message::Pool;
use crate::message::{
    CoordinatorRequest, PartitionRequest, Recipient, ReplyTo, ShardMessage, ShardResponse,
};
use crate::node::ConnectionNumber;
use crate::view::{CoordinatorType, not_coordinator};

/// How long a request waits for the load, or for its turn. Most loads take far less than a client's
/// backoff.
const QUEUE_TIMEOUT_MS: Millis = 2000;

pub(super) struct CoordinatorShard {
    pub kind: CoordinatorType,
    pub partition: PartitionId,
    pub epoch: LeaderEpoch,
    pub attempt: u64,
    state: State,
    /// How many loads or writes have failed since the last write that committed.
    failures: u32,
    /// The requests that wait for the load or for the shard's budget.
    queue: RequestQueue,
    late_requests: LateRequests,
}

enum State {
    BackingOff { until_ms: Millis },
    Loading(Load),
    Serving(Box<Serving>),
}

/// Sends a coordinator's requests to its partition.
#[derive(Clone, Copy)]
pub(super) struct PartitionHandle {
    pub reply_to: ReplyTo,
    pub kind: CoordinatorType,
    partition: PartitionId,
    pub epoch: LeaderEpoch,
}

impl PartitionHandle {
    pub fn send(self, request: PartitionRequest, ctx: &mut Context) {
        let message = ShardMessage::Partition(self.reply_to, self.partition, request);
        ctx.out.post(self.reply_to.address.shard, message);
    }
}

/// What a client is told when the partition refuses a write with `code`.
fn unwritable(code: ErrorCode) -> ApiError {
    match code {
        ErrorCode::NotLeaderOrFollower => not_coordinator(),
        code => ErrorCode::CoordinatorNotAvailable
            .because(format!("the coordinator's partition takes no writes: {code:?}")),
    }
}

impl CoordinatorShard {
    pub fn new(
        kind: CoordinatorType,
        partition: PartitionId,
        epoch: LeaderEpoch,
        ctx: &Context,
    ) -> Self {
        let state = State::BackingOff { until_ms: 0 };
        let (queue, late_requests) = (VecDeque::new(), LateRequests::new(epoch, &ctx.node));
        Self { kind, partition, epoch, attempt: 0, state, failures: 0, queue, late_requests }
    }

    fn partition_handle(&self, ctx: &Context) -> PartitionHandle {
        let reply_to = ctx.out.reply_to(Recipient::Coordinator, self.attempt);
        let reply_to = ReplyTo { part: shard_number(self.kind, self.partition.index), ..reply_to };
        PartitionHandle { reply_to, kind: self.kind, partition: self.partition, epoch: self.epoch }
    }

    pub fn handle(
        &mut self,
        reply_to: ReplyTo,
        (request, connection): (CoordinatorRequest, ConnectionNumber),
        writable: Result<(), ErrorCode>,
        ctx: &mut Context,
    ) {
        if self.late_requests.is_late(&request, connection, &ctx.node)
            && !is_removed(Rule::LateRequests)
        {
            let cause = "its transactional request may be a delayed one, since the connection is \
                         older than its producer's latest request or than its coordinator";
            return respond(reply_to, Err(ErrorCode::NetworkException.because(cause)), ctx);
        }
        match (&mut self.state, writable) {
            (State::Serving(serving), _) if serving.is_overloaded() => {
                respond(reply_to, Err(unwritable(ErrorCode::RequestTimedOut)), ctx)
            }
            (State::Serving(_), Err(code)) => respond(reply_to, Err(unwritable(code)), ctx),
            _ => self.queue.push_back((ctx.now.steady_ms + QUEUE_TIMEOUT_MS, reply_to, request)),
        }
    }

    pub fn handle_response(&mut self, response: ShardResponse, ctx: &mut Context) {
        let handle = self.partition_handle(ctx);
        match (&mut self.state, response) {
            (State::Serving(serving), ShardResponse::Appended(Ok(_))) => {
                serving.committed();
                self.failures = 0;
            }
            (State::Serving(_), ShardResponse::Appended(Err(error))) => self.fail(&error, ctx),
            (State::Serving(serving), ShardResponse::Rpc(number, outcome)) => {
                serving.marker_answered(number, outcome.map(drop), ctx)
            }
            // A write has failed since the marker was sent. The next load sends the marker again.
            (_, ShardResponse::Rpc(..)) => {}
            (State::Serving(serving), ShardResponse::Job(job)) => {
                serving.job_returned(job.downcast().expect("the job is the coordinator's"), ctx)
            }
            // A write has failed since the job started.
            (State::BackingOff { .. }, ShardResponse::Job(job)) => discard(job, ctx),
            (State::Loading(load), response) => {
                let progress = load.handle_response(response, handle, ctx);
                self.progressed(progress, ctx);
            }
            _ => unreachable!("a coordinator waits for every response from its partition"),
        }
    }

    fn progressed(&mut self, progress: Progress, ctx: &mut Context) {
        match progress {
            Ok(None) => {}
            Ok(Some(coordinator)) => {
                self.state = State::Serving(Box::new(Serving::new(coordinator, ctx)))
            }
            Err(error) => self.fail(&error, ctx),
        }
    }

    fn fail(&mut self, error: &ApiError, ctx: &mut Context) {
        if error.code != ErrorCode::NotLeaderOrFollower {
            let (topic, index) = (self.kind.topic(), self.partition.index);
            let text =
                format_args!("the coordinator of {topic}-{index} must be loaded again: {error}");
            ctx.warn_throttled(Warning::Coordinator, text);
        }
        let until_ms = ctx.retry_at(&mut self.failures);
        self.unload(&unwritable(error.code), until_ms, ctx);
    }

    /// Rejects every request that the coordinator holds, and discards its state. The next load
    /// starts at `until_ms`.
    pub fn unload(&mut self, error: &ApiError, until_ms: Millis, ctx: &mut Context) {
        match std::mem::replace(&mut self.state, State::BackingOff { until_ms }) {
            State::Serving(mut serving) => {
                serving.reject_all(error, ctx);
                discard(serving, ctx);
            }
            State::Loading(load) => discard(load, ctx),
            State::BackingOff { .. } => {}
        }
        self.queue
            .drain(..)
            .for_each(|(_, reply_to, _)| respond(reply_to, Err(error.clone()), ctx));
    }

    pub fn next_job(&self) -> Option<Priority> {
        if let State::Serving(serving) = &self.state {
            serving.coordinator.next_job()
        } else {
            None
        }
    }

    /// Has a worker thread do a piece of the job that [`Self::next_job`] told of.
    pub fn start_job(&mut self, ctx: &mut Context) {
        let reply_to = self.partition_handle(ctx).reply_to;
        let State::Serving(serving) = &mut self.state else { unreachable!("there is a job") };
        let mut job = serving.coordinator.take_job().expect("there is a job");
        ctx.offload(Pool::Compute, reply_to, move || {
            job.run();
            job
        });
    }

    /// Does what is due, as far as `budget` allows. Returns when the coordinator next has something
    /// to do.
    pub fn advance(
        &mut self,
        attempts: &mut u64,
        budget: &mut TurnBudget,
        ctx: &mut Context,
    ) -> Option<Millis> {
        if matches!(self.state, State::BackingOff { until_ms } if until_ms <= ctx.now.steady_ms) {
            *attempts += 1;
            self.attempt = *attempts;
            self.state = State::Loading(Load::start(self.partition_handle(ctx), ctx));
        }
        let handle = self.partition_handle(ctx);
        let due = match &mut self.state {
            State::BackingOff { until_ms } => Some(*until_ms),
            State::Loading(load) => load.advance(handle, ctx),
            State::Serving(serving) => {
                let due = serving.advance(&mut self.queue, handle, budget, ctx);
                Some(if self.queue.is_empty() { due } else { ctx.now.steady_ms })
            }
        };
        while let Some((_, reply_to, _)) = self.queue.pop_front_if(|it| it.0 <= ctx.now.steady_ms) {
            let error = ErrorCode::CoordinatorLoadInProgress
                .because("the coordinator is loading its partition, or is overloaded");
            respond(reply_to, Err(error), ctx);
        }
        due.into_iter().chain(self.queue.front().map(|first| first.0)).min()
    }
}
