//! The groups and transactions that a shard coordinates: those stored in the partitions of the two
//! internal topics that the shard owns and leads. A coordinator reads and writes its partition with
//! the same requests as a client's connection does.

mod late_requests;
mod load;
mod markers;
mod serving;
mod shard;
mod state_machine;

use std::collections::BTreeMap;

use penstock_coordinator::{Reply, Request, transactions};
use penstock_core::{ErrorCode, Millis, PartitionId};

use crate::context::Context;
use crate::message::{CoordinatorRequest, ReplyTo, ShardResponse};
use crate::node::ConnectionNumber;
use crate::view::{CoordinatorType, not_coordinator};
use shard::CoordinatorShard;

#[derive(Default)]
pub(crate) struct Coordinators {
    /// Each coordinator, by the part number in its return address.
    shards: BTreeMap<u32, CoordinatorShard>,
    /// Numbers every attempt to load, so that a response to an abandoned attempt is recognised.
    attempts: u64,
    /// When a coordinator next has something to do.
    due_ms: Option<Millis>,
}

/// Whether a request is rejected at once while its partition is below the minimum ISR.
fn needs_min_isr(request: &CoordinatorRequest) -> bool {
    use CoordinatorRequest::{Group, Transaction};
    use Request::{Commit, TxnOffsetCommit, WriteTxnMarker};
    use transactions::Request::{Add, End, Init};
    match request {
        Group(_, it) => matches!(it, Commit { .. } | TxnOffsetCommit { .. } | WriteTxnMarker(_)),
        Transaction(_, it) => matches!(it, Init { .. } | Add(..) | End(..)),
    }
}

fn shard_number(kind: CoordinatorType, index: i32) -> u32 {
    (index as u32) << 1 | kind as u32
}

fn respond(reply_to: ReplyTo, reply: Reply, ctx: &mut Context) {
    ctx.out.respond(reply_to, ShardResponse::Coordinator(Box::new(reply)));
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
            shard.reject_all(&not_coordinator(), ctx);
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
        if let Some(shard) = self.wake(reply_to.part).filter(|it| it.attempt == reply_to.request) {
            shard.handle_response(response, ctx);
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.due_ms
    }

    /// Does what is due, and returns true if anything was.
    pub fn advance(&mut self, ctx: &mut Context) -> bool {
        if self.due_ms.is_none_or(|due| due > ctx.now.steady_ms) {
            return false;
        }
        let deadlines =
            self.shards.values_mut().filter_map(|shard| shard.advance(&mut self.attempts, ctx));
        self.due_ms = deadlines.min().map(|due| due.max(ctx.now.steady_ms + 1));
        true
    }
}
