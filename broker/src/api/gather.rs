//! Scatter-gather for handlers. A request is split into parts for partitions, coordinators, other
//! brokers, the controller or a worker thread, and its handler goes on once every part is answered.

use std::any::Any;
use std::collections::BTreeMap;

use kafka_protocol::messages::ApiKey;
use penstock_controller::{Outcome, Request, Response};
use penstock_coordinator::Reply;
use penstock_core::{ApiError, ErrorCode, Millis, Offset, PartitionId};

use super::audit::{self, PendingChanges};
use super::{Call, Step};
use crate::context::Context;
use crate::message::{
    ControlMessage, ControllerReplyTo, CoordinatorRequest, OffsetQuery, OffsetSpec,
    PartitionRequest, Pool, QueryOutcome, ReplyTo, Rpc, RpcResponse, ShardMessage, ShardResponse,
};
use crate::metrics::{Stage, Stopwatch};
use crate::node::ConnectionNumber;
use crate::view::Route;

/// The timeout at the controller for a request that carries none of its own, or zero.
const CONTROLLER_TIMEOUT_MS: Millis = 20_000;
/// The most partitions or coordinators that one request asks in one turn.
const PARTS_PER_TURN: usize = 1000;

enum Part {
    Partition(Route, PartitionRequest),
    Coordinator(Route, CoordinatorRequest),
    Rpc(PartitionId, Rpc),
    Controller(Request, Millis),
    Job(Pool, Box<dyn FnOnce() -> Box<dyn Any + Send> + Send>),
}

impl Part {
    fn changes(&self, ctx: &Context) -> Vec<audit::Described> {
        let image = &ctx.view.image;
        match self {
            Self::Partition(route, request) => audit::of_partition(route.partition, request, ctx),
            Self::Coordinator(_, request) => audit::of_coordinator(request),
            Self::Rpc(partition, rpc) => audit::of_rpc(*partition, rpc, image),
            Self::Controller(request, _) => audit::of_controller(request, image),
            Self::Job(..) => Vec::new(),
        }
    }
}

type Continuation = Box<dyn FnOnce(&mut Call, Vec<Option<ShardResponse>>) -> Step>;

pub(crate) struct Gather {
    unsent: Vec<Part>,
    responses: Vec<Option<ShardResponse>>,
    missing: usize,
    /// The stage that the wait for the responses is counted as.
    stage: Stage,
    /// A coordinator may hold a request for as long as a rebalance lasts.
    pub awaits_coordinator: bool,
    then: Continuation,
    /// The changes that the audit log is to record, by the number of their part.
    audited: BTreeMap<u32, PendingChanges>,
}

impl Gather {
    /// `then` gets one result for each of `parts`, in order. A part that is an error is not sent,
    /// and that error is its result. `result` takes the others' results out of their responses.
    fn new<T: 'static, E: 'static>(
        parts: impl IntoIterator<Item = Result<Part, E>>,
        stage: Stage,
        result: fn(ShardResponse) -> Option<Result<T, E>>,
        then: impl FnOnce(&mut Call, Vec<Result<T, E>>) -> Step + 'static,
    ) -> Self {
        let mut unsent = Vec::new();
        let errors = Vec::from_iter(parts.into_iter().map(|it| it.map(|it| unsent.push(it)).err()));
        let then = Box::new(move |call: &mut Call, responses: Vec<Option<ShardResponse>>| {
            let mut results = responses.into_iter().flatten().filter_map(result);
            let mut next = || results.next().expect("each part has a response of its own kind");
            then(call, errors.into_iter().map(|error| error.map_or_else(&mut next, Err)).collect())
        });
        let (responses, missing) = (unsent.iter().map(|_| None).collect(), unsent.len());
        Self {
            unsent,
            responses,
            missing,
            stage,
            awaits_coordinator: false,
            then,
            audited: BTreeMap::new(),
        }
    }

    pub fn scatter(&mut self, connection: ConnectionNumber, call: &mut Call) {
        let ctx = &mut *call.ctx;
        for (number, part) in (0..).zip(std::mem::take(&mut self.unsent)) {
            if let Some(log) = &ctx.node.audit_log {
                let pending = PendingChanges::new(log, part.changes(ctx), &call.client);
                self.audited.extend(pending.map(|pending| (number, pending)));
            }
            let reply_to = ReplyTo { part: number, ..call.reply_to };
            match part {
                Part::Partition(route, request) => {
                    ctx.out.request(ctx.view.current(route), reply_to, request)
                }
                Part::Coordinator(Route { shard, partition }, request) => ctx.out.post(
                    shard,
                    ShardMessage::Coordinator(reply_to, partition, Box::new(request), connection),
                ),
                Part::Rpc(partition, rpc) => _ = ctx.send_rpc(reply_to, partition, rpc),
                Part::Controller(request, timeout_ms) => {
                    let reply_to = ControllerReplyTo::Client(reply_to);
                    ctx.out.tell_control(ControlMessage::Request { reply_to, request, timeout_ms });
                }
                Part::Job(pool, work) => ctx.offload(pool, reply_to, work),
            }
        }
    }

    pub fn put(&mut self, part: u32, response: ShardResponse) {
        if let Some(pending) = self.audited.remove(&part) {
            pending.conclude(&response);
        }
        self.responses[part as usize] = Some(response);
        self.missing -= 1;
    }

    pub fn is_complete(&self) -> bool {
        self.missing == 0
    }

    pub fn finish(self, stopwatch: &mut Stopwatch, call: &mut Call) -> Step {
        let is_rebalance =
            [ApiKey::JoinGroup as i16, ApiKey::SyncGroup as i16].contains(&stopwatch.api);
        stopwatch.lap(if is_rebalance { Stage::Wait } else { self.stage }, call.ctx.now_us);
        (self.then)(call, self.responses)
    }
}

fn count_errors(codes: impl IntoIterator<Item = ErrorCode>, call: &mut Call) {
    codes.into_iter().for_each(|code| call.ctx.counts.error(call.header.key, code));
}

fn codes<'a, T: 'a>(results: impl IntoIterator<Item = &'a Outcome<T>>) -> Vec<ErrorCode> {
    results.into_iter().filter_map(|result| Some(result.as_ref().err()?.code)).collect()
}

type Then<T> = Box<dyn FnOnce(&mut Call, Vec<T>) -> Step>;

/// Has `ask` send `requests` a piece at a time. `then` gets `results` with every piece's appended.
fn ask_in_pieces<R: 'static, T: 'static>(
    mut requests: std::vec::IntoIter<R>,
    mut results: Vec<T>,
    ask: fn(Vec<R>, Then<T>) -> Step,
    then: Then<T>,
) -> Step {
    let piece = requests.by_ref().take(PARTS_PER_TURN).collect();
    let go_on = move |call: &mut Call, more| {
        results.extend(more);
        if requests.len() == 0 {
            return then(call, results);
        }
        // A shard answers its own messages within the turn, so only a job makes the turn end.
        Step::offload(Pool::Urgent, || (), move |_, ()| ask_in_pieces(requests, results, ask, then))
    };
    ask(piece, Box::new(go_on))
}

/// Asks partitions on this node.
pub(super) fn ask_partitions(
    requests: Vec<Result<(Route, PartitionRequest), ErrorCode>>,
    then: impl FnOnce(&mut Call, Vec<QueryOutcome>) -> Step + 'static,
) -> Step {
    if requests.len() <= PARTS_PER_TURN {
        return ask_partitions_at_once(requests, then);
    }
    let results = Vec::with_capacity(requests.len());
    ask_in_pieces(requests.into_iter(), results, ask_partitions_at_once, Box::new(then))
}

fn ask_partitions_at_once(
    requests: Vec<Result<(Route, PartitionRequest), ErrorCode>>,
    then: impl FnOnce(&mut Call, Vec<QueryOutcome>) -> Step + 'static,
) -> Step {
    let stage = requests.iter().flatten().find_map(|(_, request)| match request {
        PartitionRequest::Offset(OffsetQuery {
            spec: OffsetSpec::Timestamp(..) | OffsetSpec::MaxTimestamp(_),
            ..
        }) => Some(Stage::ColdRead),
        PartitionRequest::DeleteRecords { .. } => Some(Stage::Replication),
        _ => None,
    });
    Step::Gather(Gather::new(
        requests.into_iter().map(|it| it.map(|(route, request)| Part::Partition(route, request))),
        stage.unwrap_or(Stage::CrossCore),
        |response| if let ShardResponse::Query(outcome) = response { Some(outcome) } else { None },
        |call, outcomes| {
            count_errors(outcomes.iter().filter_map(|it| it.as_ref().err().copied()), call);
            then(call, outcomes)
        },
    ))
}

/// Asks coordinators on this node.
pub(super) fn ask_coordinators(
    requests: Vec<Result<(Route, CoordinatorRequest), ApiError>>,
    then: impl FnOnce(&mut Call, Vec<Reply>) -> Step + 'static,
) -> Step {
    if requests.len() <= PARTS_PER_TURN {
        return ask_coordinators_at_once(requests, then);
    }
    let results = Vec::with_capacity(requests.len());
    ask_in_pieces(requests.into_iter(), results, ask_coordinators_at_once, Box::new(then))
}

fn ask_coordinators_at_once(
    requests: Vec<Result<(Route, CoordinatorRequest), ApiError>>,
    then: impl FnOnce(&mut Call, Vec<Reply>) -> Step + 'static,
) -> Step {
    let gather = Gather::new(
        requests.into_iter().map(|it| it.map(|(route, request)| Part::Coordinator(route, request))),
        Stage::Replication,
        |response| {
            if let ShardResponse::Coordinator(reply) = response { Some(*reply) } else { None }
        },
        |call, replies| {
            count_errors(codes(&replies), call);
            then(call, replies)
        },
    );
    Step::Gather(Gather { awaits_coordinator: true, ..gather })
}

/// Sends transaction RPCs to the leaders of partitions, on any node.
pub(super) fn ask_leaders(
    rpcs: Vec<Result<(PartitionId, Rpc), ErrorCode>>,
    then: impl FnOnce(&mut Call, Vec<Result<u64, ErrorCode>>) -> Step + 'static,
) -> Step {
    let serial = |response| match response {
        ShardResponse::Rpc(_, outcome) => Some(outcome.and_then(RpcResponse::serial)),
        _ => None,
    };
    let parts = rpcs.into_iter().map(|it| it.map(|(partition, rpc)| Part::Rpc(partition, rpc)));
    Step::Gather(Gather::new(parts, Stage::Replication, serial, then))
}

/// Asks the leaders of partitions, on any node, for their high watermarks.
pub(super) fn ask_high_watermarks(
    ids: Vec<PartitionId>,
    then: impl FnOnce(&mut Call, Vec<Result<Offset, ErrorCode>>) -> Step + 'static,
) -> Step {
    let ask = |ids: Vec<PartitionId>, then| {
        let offset = |response| match response {
            ShardResponse::Rpc(_, Ok(RpcResponse::HighWatermark(offset))) => Some(Ok(offset)),
            _ => Some(Err(ErrorCode::LeaderNotAvailable)),
        };
        let parts = ids.into_iter().map(|id| Ok(Part::Rpc(id, Rpc::HighWatermark)));
        Step::Gather(Gather::new(parts, Stage::CrossCore, offset, then))
    };
    ask_in_pieces(ids.into_iter(), Vec::new(), ask, Box::new(then))
}

/// Asks the active controller. `timeout_ms` is that of the client's request.
pub(super) fn ask_controller(
    request: Request,
    timeout_ms: i32,
    then: impl FnOnce(&mut Call, Outcome<Response>) -> Step + 'static,
) -> Step {
    let timeout_ms =
        u64::try_from(timeout_ms).ok().filter(|ms| *ms > 0).unwrap_or(CONTROLLER_TIMEOUT_MS);
    Step::Gather(Gather::new(
        [Ok(Part::Controller(request, timeout_ms))],
        Stage::Replication,
        |response| {
            if let ShardResponse::Controller(reply) = response { Some(*reply) } else { None }
        },
        |call, mut replies| {
            let reply = replies.remove(0);
            let errors = match &reply {
                Ok(Response::Each(all)) => codes(all),
                Ok(Response::Created(all)) => codes(all),
                Ok(Response::Deleted(all)) => codes(all),
                Ok(Response::Elected(all)) => codes(all.iter().map(|one| &one.1)),
                whole => codes([whole]),
            };
            count_errors(errors, call);
            then(call, reply)
        },
    ))
}

impl Step {
    /// Runs `work` on a worker thread, and goes on with its result.
    pub fn offload<T: Send + 'static>(
        pool: Pool,
        work: impl FnOnce() -> T + Send + 'static,
        then: impl FnOnce(&mut Call, T) -> Self + 'static,
    ) -> Self {
        let result = |response| match response {
            ShardResponse::Job(result) => Some(Ok(*result.downcast().ok()?)),
            _ => None,
        };
        let job = Ok::<_, std::convert::Infallible>(Part::Job(pool, Box::new(|| Box::new(work()))));
        Self::Gather(Gather::new([job], Stage::Queue, result, |call, mut results| {
            let Ok(result) = results.remove(0);
            then(call, result)
        }))
    }
}
