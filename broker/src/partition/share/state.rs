//! Reads a share partition's state from its group's coordinator, and writes it back.
//!
//! An acknowledgement is answered, and an acquisition is sent, only after a write that holds it. The
//! coordinator takes writes from the state's latest reader alone. So a leader that has been replaced
//! delivers nothing, even if it has yet to hear of that. One write is in flight at a time, and it
//! covers all that has happened since the last.

use std::collections::VecDeque;
use std::sync::Arc;

use penstock_config::OffsetReset;
use penstock_controller::Request;
use penstock_coordinator::share::{
    AcquiredRecords, ShareMember, SharePartition, ShareState, StateEpoch, StateRequest,
};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, Offset, PartitionId};

use super::super::offsets::end_of_epoch;
use super::{Phase, Replica, ShareLeader, respond};
use crate::context::{Context, Warning};
use crate::message::{
    ControlMessage, ControllerReplyTo, OffsetQuery, OffsetSpec, PartitionRequest, QueryOutcome,
    QueryResult, ReplyTo, Rpc, RpcOutcome, RpcResponse, ShareResponse,
};
use crate::view::CoordinatorType;

/// How long a response waits for its write, which is long enough for a coordinator's failover.
const WRITE_TIMEOUT_MS: Millis = 5000;
/// How long a coordinator's refusal stands before it is asked again.
const REFUSAL_MS: Millis = 500;
/// How long a new share partition waits to hear of the group's latest settings.
const CONTROLLER_TIMEOUT_MS: Millis = 2000;
/// How soon the offset to start from is looked up again, on a leader that cannot tell it yet.
const LOOK_UP_RETRY_MS: Millis = 50;
/// After this long without a write, a share partition that nobody uses is dropped. Any other is
/// written, to find out whether an operator has changed its offsets.
const IDLE_MS: Millis = 60_000;
/// A coordinator that has just died is replaced within this many tries, which needs no warning.
const QUIET_FAILURES: u32 = 10;

/// A member, and the records that it is to be sent.
type Acquisition = (Arc<ShareMember>, AcquiredRecords);

#[derive(Default)]
pub(super) struct Store {
    /// Whether the state has changed since the last write began.
    pub is_dirty: bool,
    /// Whether a read or a write is in flight.
    pub is_asking: bool,
    /// The version of the last write that began.
    version: u64,
    awaiting: VecDeque<Awaiting>,
    /// How many RPCs in a row have failed.
    failures: u32,
    /// When a failed RPC is tried again, or else when the share partition counts as idle.
    due_ms: Millis,
}

/// A response that waits for a write.
struct Awaiting {
    version: u64,
    deadline_ms: Millis,
    reply_to: ReplyTo,
    /// `None` for an acknowledgement.
    acquisition: Option<Acquisition>,
}

impl Awaiting {
    fn respond(&self, outcome: Result<(), ApiError>, id: PartitionId, ctx: &mut Context) {
        let response = match self.acquisition {
            Some(_) => ShareResponse::Stored(outcome.is_ok()),
            None => ShareResponse::Acknowledged(outcome),
        };
        respond(self.reply_to, id, response, ctx);
    }
}

impl Store {
    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }

    pub fn await_write(
        &mut self,
        reply_to: ReplyTo,
        acquisition: Option<Acquisition>,
        ctx: &Context,
    ) {
        let (version, deadline_ms) = (self.version + 1, ctx.now.steady_ms + WRITE_TIMEOUT_MS);
        self.awaiting.push_back(Awaiting { version, deadline_ms, reply_to, acquisition });
        self.is_dirty = true;
    }

    /// When the oldest acquisition was made that has yet to be sent.
    pub fn unsent_since(&self) -> Option<Millis> {
        let first = self.awaiting.iter().find(|it| it.acquisition.is_some())?;
        Some(first.deadline_ms - WRITE_TIMEOUT_MS)
    }

    pub fn unsent_to(&self, member: &Arc<ShareMember>) -> Vec<AcquiredRecords> {
        let acquisitions = self.awaiting.iter().filter_map(|it| it.acquisition.as_ref());
        acquisitions.filter(|it| it.0 == *member).map(|it| it.1.clone()).collect()
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        let own = (!self.is_asking && self.due_ms > 0).then_some(self.due_ms);
        own.into_iter().chain(self.awaiting.front().map(|first| first.deadline_ms)).min()
    }

    fn succeed_up_to(&mut self, version: u64, id: PartitionId, ctx: &mut Context) {
        while let Some(awaiting) = self.awaiting.pop_front_if(|it| it.version <= version) {
            awaiting.respond(Ok(()), id, ctx);
        }
    }
}

impl ShareLeader {
    /// Fails the responses that are due by `due_ms`, and undoes their acquisitions.
    pub(super) fn fail_awaiting(
        &mut self,
        due_ms: Millis,
        error: &ApiError,
        id: PartitionId,
        ctx: &mut Context,
    ) {
        while let Some(awaiting) = self.store.awaiting.pop_front_if(|it| it.deadline_ms <= due_ms) {
            awaiting.respond(Err(error.clone()), id, ctx);
            if let (Some((member, acquired)), Phase::Active(_, partition)) =
                (&awaiting.acquisition, &mut self.phase)
            {
                partition.give_back(acquired, member);
                self.store.is_dirty = true;
            }
        }
    }

    /// Starts the read or the write that is due. Returns false if the share partition is to be dropped.
    pub(super) fn advance_store(&mut self, replica: &Replica, ctx: &mut Context) -> bool {
        let now_ms = ctx.now.steady_ms;
        if is_removed(Rule::StoredShareState) {
            self.store.succeed_up_to(u64::MAX, replica.id, ctx);
        }
        if self.store.awaiting.front().is_some_and(|first| first.deadline_ms <= now_ms) {
            let cause =
                "the group's coordinator has not stored the share partition's state in time";
            self.fail_awaiting(now_ms, &ErrorCode::RequestTimedOut.because(cause), replica.id, ctx);
        }
        let (store, leader_epoch) = (&mut self.store, replica.state.leader_epoch);
        let is_due = store.due_ms <= now_ms;
        let request = match &self.phase {
            Phase::Refused(_, until_ms) => return now_ms < *until_ms,
            Phase::Resetting(_) => return true,
            _ if store.is_asking || (store.is_failing() && !is_due) => return true,
            Phase::Loading if self.queue.is_empty() => return false,
            // The state is of no use without the log, and each read is a write for the coordinator.
            Phase::Loading if replica.log().is_none() => return true,
            Phase::Loading => StateRequest::Read(leader_epoch),
            Phase::Active(..) if !(store.is_dirty || is_due) => return true,
            Phase::Active(_, partition)
                if !store.is_dirty
                    && self.queue.is_empty()
                    && partition.next_expiry_ms().is_none() =>
            {
                return false;
            }
            Phase::Active(state_epoch, partition) => {
                (store.version, store.is_dirty) = (store.version + 1, false);
                let state = partition.state(leader_epoch);
                StateRequest::Write { state_epoch: *state_epoch, version: store.version, state }
            }
        };
        match CoordinatorType::Group.partition(&self.group, &ctx.view) {
            Some(coordinator) => {
                let rpc = Rpc::ShareState(self.group.to_string(), replica.id, request);
                ctx.send_rpc(self.reply_to(replica, ctx), coordinator, rpc);
                self.store.is_asking = true;
            }
            None => self.failed(ErrorCode::GroupIdNotFound, replica, ctx),
        }
        true
    }

    /// Takes the outcome of the read or the write.
    pub(super) fn answered(
        &mut self,
        outcome: RpcOutcome,
        replica: &mut Replica,
        ctx: &mut Context,
    ) {
        self.store.is_asking = false;
        let response = match outcome {
            Ok(response) => response,
            Err(code) => return self.failed(code, replica, ctx),
        };
        (self.store.failures, self.store.due_ms) = (0, ctx.now.steady_ms + IDLE_MS);
        match (&self.phase, response) {
            (Phase::Loading, RpcResponse::ShareState(state_epoch, Some(state))) => {
                self.activate(state_epoch, state, replica)
            }
            (Phase::Loading, RpcResponse::ShareState(state_epoch, None)) => {
                self.phase = Phase::Resetting(state_epoch);
                // The group may have got its settings a moment ago, through another broker. The
                // controller's response comes once this node's metadata has caught up.
                let request = Request::AlterConfigs { changes: Vec::new(), validate_only: true };
                let reply_to = ControllerReplyTo::Client(self.reply_to(replica, ctx));
                ctx.out.tell_control(ControlMessage::Request {
                    reply_to,
                    request,
                    timeout_ms: CONTROLLER_TIMEOUT_MS,
                });
            }
            _ => self.store.succeed_up_to(self.store.version, replica.id, ctx),
        }
    }

    /// Looks up the offset that `share.auto.offset.reset` leads to.
    pub(super) fn begin_reset(&mut self, replica: &mut Replica, ctx: &mut Context) {
        self.refresh(replica, ctx);
        let spec = match self.settings.offset_reset {
            OffsetReset::Earliest => OffsetSpec::Earliest,
            OffsetReset::Latest => OffsetSpec::Latest,
            OffsetReset::ByDuration(ms) => {
                OffsetSpec::Timestamp(ctx.now.wall_ms.saturating_sub(ms as i64).max(0), Offset(0))
            }
        };
        self.look_up(spec, replica, ctx);
    }

    fn look_up(&mut self, spec: OffsetSpec, replica: &mut Replica, ctx: &mut Context) {
        let query = OffsetQuery::uncommitted(LeaderEpoch::NONE, spec);
        replica.handle(self.reply_to(replica, ctx), PartitionRequest::Offset(query), ctx);
    }

    /// Takes the offset to start from.
    pub(super) fn reset(
        &mut self,
        outcome: QueryOutcome,
        replica: &mut Replica,
        ctx: &mut Context,
    ) {
        let Phase::Resetting(state_epoch) = self.phase else {
            unreachable!("it awaits the offset")
        };
        match outcome {
            Ok(QueryResult::Offset(found)) => {
                self.activate(state_epoch, ShareState::starting_at(found.offset), replica);
                self.store.is_dirty = true;
            }
            Ok(_) => self.look_up(OffsetSpec::Latest, replica, ctx),
            Err(_) => {
                self.phase = Phase::Loading;
                (self.store.failures, self.store.due_ms) =
                    (1, ctx.now.steady_ms + LOOK_UP_RETRY_MS);
            }
        }
    }

    fn activate(&mut self, state_epoch: StateEpoch, state: ShareState, replica: &Replica) {
        let Some(log) = replica.log() else { return self.phase = Phase::Loading };
        // After an unclean election, the offsets past the writer's epoch hold other records.
        let (_, end) = end_of_epoch(log, state.leader_epoch, replica.state.leader_epoch);
        let is_known =
            state.leader_epoch > LeaderEpoch::NONE && !replica.is_epoch_end_guessed(end, None);
        let end = if is_known { end } else { log.end() };
        self.store.is_dirty = state.end > end;
        self.phase = Phase::Active(state_epoch, SharePartition::new(state, end, &self.settings));
    }

    fn failed(&mut self, code: ErrorCode, replica: &Replica, ctx: &mut Context) {
        let is_loading = matches!(self.phase, Phase::Loading);
        let group = self.group.escape_debug().to_string();
        let refusal = match code {
            ErrorCode::FencedStateEpoch | ErrorCode::GroupIdNotFound if !is_loading => {
                let cause = "another leader or an operator has taken over the share partition";
                self.fail_awaiting(
                    Millis::MAX,
                    &ErrorCode::NotLeaderOrFollower.because(cause),
                    replica.id,
                    ctx,
                );
                return (self.phase, self.store) = (Phase::Loading, Store::default());
            }
            ErrorCode::GroupIdNotFound | ErrorCode::UnknownTopicOrPartition if is_loading => {
                let cause =
                    format!("no member of a share group {group:.255} subscribes to the topic");
                ErrorCode::UnknownTopicOrPartition.because(cause)
            }
            ErrorCode::FencedLeaderEpoch if is_loading => {
                code.because("the partition has a later leader")
            }
            // Java's share consumer logs this code and fetches again. It would throw on the other.
            ErrorCode::InvalidCommitOffsetSize if is_loading => {
                let cause = "the group's coordinator has reached offsets.memory.max.bytes";
                ErrorCode::UnknownServerError.because(cause)
            }
            _ => {
                self.store.is_dirty = !is_loading;
                self.store.due_ms = ctx.retry_at(&mut self.store.failures);
                if self.store.failures > QUIET_FAILURES {
                    let name = replica.name();
                    let text = format_args!(
                        "share group {group:.255} gets no records of {name}, since its coordinator \
                         fails with {code:?}"
                    );
                    ctx.warn_throttled(Warning::Coordinator, text);
                }
                return;
            }
        };
        self.phase = Phase::Refused(refusal, ctx.now.steady_ms + REFUSAL_MS);
        self.store = Store::default();
        self.queue.offer_to_all(replica.id, ctx);
    }
}
