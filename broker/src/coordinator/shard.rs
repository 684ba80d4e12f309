//! The coordinator of one partition of an internal topic, for one leader epoch. It loads the
//! partition and then serves. When a write does not reach the log, the coordinator's memory is
//! ahead of the log, so it is discarded and loaded again.

use std::collections::VecDeque;

use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, PartitionId};

use super::late_requests::LateRequests;
use super::load::{Load, Progress};
use super::serving::Serving;
use super::{respond, shard_number};
use crate::context::{Context, Warning};
use crate::message::{
    CoordinatorRequest, PartitionRequest, Recipient, ReplyTo, ShardMessage, ShardResponse,
};
use crate::node::ConnectionNumber;
use crate::view::{CoordinatorType, not_coordinator};

/// How long a request waits for the load. Most loads take far less than a client's backoff.
const LOAD_TIMEOUT_MS: Millis = 2000;

pub(super) struct CoordinatorShard {
    pub kind: CoordinatorType,
    pub partition: PartitionId,
    pub epoch: LeaderEpoch,
    pub attempt: u64,
    state: State,
    /// How many loads or writes have failed since the last write that committed.
    failures: u32,
    /// Requests that came before the load had finished, each with its deadline.
    early: VecDeque<(Millis, ReplyTo, CoordinatorRequest)>,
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
        let (early, late_requests) = (VecDeque::new(), LateRequests::new(epoch, &ctx.node));
        Self { kind, partition, epoch, attempt: 0, state, failures: 0, early, late_requests }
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
        if self.late_requests.is_late(&request, connection, &ctx.node) {
            let cause = "its transactional request may be a delayed one, since the connection is \
                         older than its producer's latest request or than its coordinator";
            return respond(reply_to, Err(ErrorCode::NetworkException.because(cause)), ctx);
        }
        match (&mut self.state, writable) {
            (State::Serving(serving), _) if serving.is_overloaded() => {
                respond(reply_to, Err(unwritable(ErrorCode::RequestTimedOut)), ctx)
            }
            (State::Serving(serving), Ok(())) => serving.handle(reply_to, request, ctx),
            (State::Serving(_), Err(code)) => respond(reply_to, Err(unwritable(code)), ctx),
            _ => self.early.push_back((ctx.now.steady_ms + LOAD_TIMEOUT_MS, reply_to, request)),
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
                let mut serving = Box::new(Serving::new(coordinator, ctx));
                self.early
                    .drain(..)
                    .for_each(|(_, reply_to, request)| serving.handle(reply_to, request, ctx));
                self.state = State::Serving(serving);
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
        self.reject_all(&unwritable(error.code), ctx);
        self.state = State::BackingOff { until_ms: ctx.retry_at(&mut self.failures) };
    }

    /// Rejects every request that the coordinator holds.
    pub fn reject_all(&mut self, error: &ApiError, ctx: &mut Context) {
        if let State::Serving(serving) = &mut self.state {
            serving.reject_all(error, ctx);
        }
        self.early
            .drain(..)
            .for_each(|(_, reply_to, _)| respond(reply_to, Err(error.clone()), ctx));
    }

    /// Does what is due, and returns when the coordinator next has something to do.
    pub fn advance(&mut self, attempts: &mut u64, ctx: &mut Context) -> Option<Millis> {
        while let Some((_, reply_to, _)) =
            self.early.pop_front_if(|early| early.0 <= ctx.now.steady_ms)
        {
            let error = ErrorCode::CoordinatorLoadInProgress
                .because("the coordinator is loading its partition");
            respond(reply_to, Err(error), ctx);
        }
        if matches!(self.state, State::BackingOff { until_ms } if until_ms <= ctx.now.steady_ms) {
            *attempts += 1;
            self.attempt = *attempts;
            self.state = State::Loading(Load::start(self.partition_handle(ctx), ctx));
        }
        let handle = self.partition_handle(ctx);
        let due = match &mut self.state {
            State::BackingOff { until_ms } => Some(*until_ms),
            State::Loading(load) => load.advance(handle, ctx),
            State::Serving(serving) => Some(serving.advance(handle, ctx)),
        };
        due.into_iter().chain(self.early.front().map(|early| early.0)).min()
    }
}
