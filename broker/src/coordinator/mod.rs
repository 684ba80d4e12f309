//! The groups and transactions that a shard coordinates: those stored in the partitions of the two
//! internal topics that the shard owns and leads. A coordinator reads and writes its partition with
//! the same requests as a client's connection does.
//!
//! The coordinators share a budget of work for each turn, and take turns at one worker thread.

mod late_requests;
mod load;
mod markers;
mod serving;
mod shard;
mod state_machine;
mod turn_budget;

use std::collections::BTreeMap;

use penstock_coordinator::{Job, Reply, Request};
use penstock_core::{ErrorCode, Millis, PartitionId};

use crate::context::Context;
use crate::message::{CoordinatorRequest, JobResult, Pool, ReplyTo, ShardResponse};
use crate::node::ConnectionNumber;
use crate::view::{CoordinatorType, not_coordinator};
use shard::CoordinatorShard;
use turn_budget::TurnBudget;

#[derive(Default)]
pub(crate) struct Coordinators {
    /// Each coordinator, by the part number in its return address.
    shards: BTreeMap<u32, CoordinatorShard>,
    /// Numbers every attempt to load, so that a response to an abandoned attempt is recognised.
    attempts: u64,
    /// When a coordinator next has something to do.
    due_ms: Option<Millis>,
    budget: TurnBudget,
    /// The coordinator that last used up the budget, and so goes last in the next turn.
    last_served: u32,
    /// The coordinator whose job last went to a worker thread.
    last_job: u32,
    /// Whether a worker thread has a job. With only one out, other users of the pool wait little.
    is_job_running: bool,
}

/// Whether a request is rejected at once while its partition is below the minimum ISR.
fn needs_min_isr(request: &CoordinatorRequest) -> bool {
    use CoordinatorRequest::{Group, Transaction};
    use Request::{Commit, CommitLinked, TxnOffsetCommit, WriteTxnMarker};
    match request {
        Group(_, Request::Share(it)) => {
            matches!(it, penstock_coordinator::share::Request::State(..))
        }
        Group(_, it) => matches!(
            it,
            Commit { .. } | CommitLinked(_) | TxnOffsetCommit { .. } | WriteTxnMarker(_)
        ),
        Transaction(_, it) => it.is_change(),
    }
}

fn shard_number(kind: CoordinatorType, index: i32) -> u32 {
    (index as u32) << 1 | kind as u32
}

fn respond(reply_to: ReplyTo, reply: Reply, ctx: &mut Context) {
    ctx.out.respond(reply_to, ShardResponse::Coordinator(Box::new(reply)));
}

/// Frees a coordinator's state on a worker thread, since that takes time in proportion to its size.
fn discard(state: impl Send + 'static, ctx: &mut Context) {
    ctx.run_apart(Pool::Compute, move || {
        drop(state);
        JobResult::Nothing
    });
}

impl Coordinators {
    /// Starts and stops coordinators, to match the partitions that the present view has this shard
    /// lead.
    pub fn follow_view(&mut self, ctx: &mut Context) {
        let mut led = BTreeMap::new();
        for kind in CoordinatorType::ALL {
            for route in
                kind.routes_here(&ctx.view, ctx.me()).filter(|route| route.shard == ctx.out.shard)
            {
                let (_, state) = ctx.view.image.partition(route.partition).expect("it is led here");
                led.insert(route.partition, (kind, state.leader_epoch));
            }
        }
        let is_over = |_: &_, shard: &mut CoordinatorShard| {
            let goes_on = led.get(&shard.partition) == Some(&(shard.kind, shard.epoch));
            !(goes_on && led.remove(&shard.partition).is_some())
        };
        for (_, mut shard) in self.shards.extract_if(.., is_over) {
            shard.unload(&not_coordinator(), 0, ctx);
        }
        for (partition, (kind, epoch)) in led {
            let shard = CoordinatorShard::new(kind, partition, epoch, ctx);
            self.shards.insert(shard_number(kind, partition.index), shard);
            self.due_ms = Some(0);
        }
    }

    fn wake(&mut self, number: u32) -> Option<&mut CoordinatorShard> {
        self.due_ms = Some(0);
        self.shards.get_mut(&number)
    }

    /// `check_writable` says whether the partition would accept an append now, under `acks=all` if
    /// its first argument is true.
    pub fn handle(
        &mut self,
        reply_to: ReplyTo,
        partition: PartitionId,
        (request, connection): (CoordinatorRequest, ConnectionNumber),
        check_writable: impl FnOnce(bool, &Context) -> Result<(), ErrorCode>,
        ctx: &mut Context,
    ) {
        let kind = match request {
            CoordinatorRequest::Group(..) => CoordinatorType::Group,
            CoordinatorRequest::Transaction(..) => CoordinatorType::Transaction,
        };
        let writable = check_writable(needs_min_isr(&request), ctx);
        match self.wake(shard_number(kind, partition.index)).filter(|it| it.partition == partition)
        {
            Some(shard) => shard.handle(reply_to, (request, connection), writable, ctx),
            None => respond(reply_to, Err(not_coordinator()), ctx),
        }
    }

    pub fn handle_response(
        &mut self,
        reply_to: ReplyTo,
        response: ShardResponse,
        ctx: &mut Context,
    ) {
        self.is_job_running &= !matches!(&response, ShardResponse::Job(it) if it.is::<Job>());
        match (self.wake(reply_to.part).filter(|it| it.attempt == reply_to.request), response) {
            (Some(shard), response) => shard.handle_response(response, ctx),
            (None, ShardResponse::Job(result)) => discard(result, ctx),
            (None, _) => {}
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.due_ms
    }

    /// Does what is due, as far as the budget allows, and returns true if anything was due.
    pub fn advance(&mut self, ctx: &mut Context) -> bool {
        if self.due_ms.is_none_or(|due| due > ctx.now.steady_ms) {
            return false;
        }
        self.budget.renew(ctx.now.steady_ms);
        let (first, mut due_ms) = (self.last_served + 1, Millis::MAX);
        for numbers in [first..u32::MAX, 0..first] {
            for (number, shard) in self.shards.range_mut(numbers) {
                let had_room = self.budget.has_room();
                let due = shard.advance(&mut self.attempts, &mut self.budget, ctx);
                due_ms = due.map_or(due_ms, |due| due.min(due_ms));
                if had_room && !self.budget.has_room() {
                    self.last_served = *number;
                }
            }
        }
        self.due_ms = (due_ms < Millis::MAX).then(|| due_ms.max(ctx.now.steady_ms + 1));
        self.start_job(ctx);
        true
    }

    /// Sends the most urgent job to a worker thread. Coordinators of equal urgency take turns.
    fn start_job(&mut self, ctx: &mut Context) {
        if self.is_job_running {
            return;
        }
        let waiting = self.shards.iter_mut().filter_map(|(&number, shard)| {
            Some(((shard.next_job()?, number <= self.last_job), number, shard))
        });
        if let Some((_, number, shard)) = waiting.min_by_key(|it| it.0) {
            shard.start_job(ctx);
            (self.last_job, self.is_job_running) = (number, true);
        }
    }
}
