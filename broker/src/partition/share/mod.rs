//! A leader's share partitions: one for each share group that reads the partition. This file takes
//! their sessions' requests, [`acquire`] reads their records, and [`state`] loads and stores them.

mod acquire;
mod queue;
mod state;

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_config::ShareSettings;
use penstock_coordinator::share::{Acknowledgements, ShareMember, SharePartition, StateEpoch};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, PartitionId};

use super::{Replica, Role};
use crate::context::Context;
use crate::message::{Recipient, ReplyTo, ShardResponse, ShareRequest, ShareResponse};
use queue::Queue;

/// The share partitions by group id. A replica that has none has no such value.
#[derive(Default)]
pub(super) struct SharePartitions {
    by_group: BTreeMap<Arc<str>, ShareLeader>,
    /// When a share partition next has something to do.
    pub due_ms: Option<Millis>,
}

/// A share partition on its leader.
struct ShareLeader {
    group: Arc<str>,
    /// A random number, by which responses find their way back.
    key: u32,
    phase: Phase,
    /// The group's settings, and the index of the image that they are from.
    settings: ShareSettings,
    image_index: u64,
    queue: Queue,
    cold_read: acquire::ColdRead,
    /// Whether the next records are being loaded from the bucket.
    awaits_chunk: bool,
    store: state::Store,
}

enum Phase {
    /// The state must be read from the group's coordinator.
    Loading,
    /// The group has no state here, and the offset to start from is being looked up.
    Resetting(StateEpoch),
    Active(StateEpoch, SharePartition),
    /// The coordinator has refused the read. Sessions get the error until this time.
    Refused(ApiError, Millis),
}

fn respond(reply_to: ReplyTo, id: PartitionId, response: ShareResponse, ctx: &mut Context) {
    ctx.out.respond(reply_to, ShardResponse::Share(id, response));
}

fn not_held() -> ApiError {
    let cause = "the member holds no records here, perhaps since the leader has changed";
    ErrorCode::InvalidRecordState.because(cause)
}

impl SharePartitions {
    /// Whether no RPC, read or look-up is to come back.
    pub fn is_idle(&self) -> bool {
        !self.by_group.values().any(|it| {
            it.store.is_asking
                || it.cold_read.is_running()
                || matches!(it.phase, Phase::Resetting(_))
        })
    }
}

impl Replica {
    /// Runs `act` with the share partitions taken out of the replica, so it must not end the role.
    fn with_shares(&mut self, act: impl FnOnce(&mut BTreeMap<Arc<str>, ShareLeader>, &mut Self)) {
        let mut shares = self.shares.take().unwrap_or_default();
        act(&mut shares.by_group, self);
        self.shares = (!shares.by_group.is_empty()).then_some(shares);
    }

    pub(super) fn share_request(
        &mut self,
        reply_to: ReplyTo,
        member: Arc<ShareMember>,
        request: ShareRequest,
        ctx: &mut Context,
    ) {
        // Java's share consumer stays with a broker whose log has failed until it gets this code.
        let served = match self.state.leader == Some(ctx.me()) {
            true => self.check_leader(LeaderEpoch::NONE, ctx.me()),
            false => Err(ErrorCode::NotLeaderOrFollower),
        };
        if let Err(code) = served {
            let refusal =
                request.refusal(|| code.because("this broker does not serve the partition"));
            return refusal.into_iter().for_each(|it| respond(reply_to, self.id, it, ctx));
        }
        self.with_shares(|all, replica| {
            if matches!(request, ShareRequest::Acquire(_)) && !all.contains_key(&member.group) {
                all.insert(member.group.clone(), ShareLeader::new(member.group.clone(), ctx));
            }
            match all.get_mut(&member.group) {
                Some(share) => share.handle(reply_to, &member, request, replica, ctx),
                None => request
                    .refusal(not_held)
                    .into_iter()
                    .for_each(|it| respond(reply_to, replica.id, it, ctx)),
            }
        });
    }

    /// Takes the response to a share partition's own request.
    pub fn share_response(&mut self, key: u32, response: ShardResponse, ctx: &mut Context) {
        self.with_shares(|all, replica| {
            let Some(share) = all.values_mut().find(|share| share.key == key) else { return };
            match response {
                ShardResponse::Fetched(fetched) => share.cold_read.finished(fetched),
                ShardResponse::Controller(_) => share.begin_reset(replica, ctx),
                ShardResponse::Query(outcome) => share.reset(outcome, replica, ctx),
                ShardResponse::Rpc(_, outcome) => share.answered(outcome, replica, ctx),
                _ => unreachable!("a share partition makes no other request"),
            }
            share.refresh(replica, ctx);
            share.offer(replica, ctx);
        });
    }

    /// Lets the share partitions that wait for the bucket look again.
    pub(super) fn resume_share_reads(&mut self) {
        let all = self.shares.iter_mut().flat_map(|shares| shares.by_group.values_mut());
        all.for_each(|share| share.awaits_chunk = false);
    }

    #[inline]
    pub(super) fn advance_shares(&mut self, ctx: &mut Context) {
        if self.shares.is_some() && matches!(self.role, Role::Leader(_)) {
            self.advance_each_share(ctx);
        }
    }

    fn advance_each_share(&mut self, ctx: &mut Context) {
        self.with_shares(|all, replica| all.retain(|_, share| share.advance(replica, ctx)));
        if let Some(shares) = &mut self.shares {
            let due_ms = shares.by_group.values().filter_map(ShareLeader::next_deadline).min();
            shares.due_ms = due_ms.map(|due| due.max(ctx.now.steady_ms + 1));
        }
    }

    /// Drops the share partitions with their locks. The next leader reads what was stored.
    pub(super) fn end_shares(&mut self, code: ErrorCode, ctx: &mut Context) {
        for mut share in self.shares.take().into_iter().flat_map(|it| it.by_group.into_values()) {
            let error = code.because("this broker has ceased to lead the partition");
            share.fail_awaiting(Millis::MAX, &error, self.id, ctx);
            share.queue.offer_to_all(self.id, ctx);
        }
    }
}

impl ShareLeader {
    fn new(group: Arc<str>, ctx: &mut Context) -> Self {
        let image = &ctx.view.image;
        Self {
            key: ctx.rng.u32(..),
            phase: Phase::Loading,
            settings: ctx.node.config.groups.of_group(image, &group).share,
            image_index: image.index,
            queue: Queue::default(),
            cold_read: Default::default(),
            awaits_chunk: false,
            store: Default::default(),
            group,
        }
    }

    fn reply_to(&self, replica: &Replica, ctx: &Context) -> ReplyTo {
        ctx.out.reply_to(Recipient::SharePartition(replica.slot, self.key), 0)
    }

    /// Catches up with the group's settings and with the log's start.
    fn refresh(&mut self, replica: &Replica, ctx: &Context) {
        let image = &ctx.view.image;
        if std::mem::replace(&mut self.image_index, image.index) != image.index {
            self.settings = ctx.node.config.groups.of_group(image, &self.group).share;
        }
        if let (Phase::Active(_, partition), Some(log)) = (&mut self.phase, replica.log()) {
            let start = replica.log_start(log);
            self.store.is_dirty |= partition.start() < start;
            partition.move_start(start);
        }
    }

    fn handle(
        &mut self,
        reply_to: ReplyTo,
        member: &Arc<ShareMember>,
        request: ShareRequest,
        replica: &mut Replica,
        ctx: &mut Context,
    ) {
        self.refresh(replica, ctx);
        match request {
            ShareRequest::Acquire(acquire) => {
                let response = self.acquire(reply_to, member, acquire, replica, ctx);
                respond(reply_to, replica.id, response, ctx);
            }
            ShareRequest::Acknowledge(all) => match self.acknowledge(&all, member, ctx) {
                Ok(()) => self.store.await_write(reply_to, None, ctx),
                Err(error) => {
                    respond(reply_to, replica.id, ShareResponse::Acknowledged(Err(error)), ctx)
                }
            },
            ShareRequest::Unwatch => self.queue.leave(reply_to),
            ShareRequest::Release => {
                self.queue.leave(reply_to);
                if let Phase::Active(_, partition) = &mut self.phase {
                    // Records that were never sent have had no delivery.
                    for acquired in self.store.unsent_to(member) {
                        partition.give_back(&acquired, member);
                        self.store.is_dirty = true;
                    }
                    self.store.is_dirty |=
                        partition.release(member, &self.settings, &mut ctx.counts.shares);
                }
            }
        }
        // An offer made now is taken within the turn on one shard, so that one write covers it too.
        self.offer(replica, ctx);
    }

    fn acknowledge(
        &mut self,
        all: &Acknowledgements,
        member: &Arc<ShareMember>,
        ctx: &mut Context,
    ) -> Result<(), ApiError> {
        let Phase::Active(_, partition) = &mut self.phase else { return Err(not_held()) };
        partition.acknowledge(
            all,
            member,
            ctx.now.steady_ms,
            &self.settings,
            &mut ctx.counts.shares,
        )
    }

    /// Returns false once the share partition is of no further use.
    fn advance(&mut self, replica: &mut Replica, ctx: &mut Context) -> bool {
        self.refresh(replica, ctx);
        let now_ms = ctx.now.steady_ms;
        let expired_ms = now_ms.min(self.last_expiry_ms());
        if let Phase::Active(_, partition) = &mut self.phase {
            self.store.is_dirty |=
                partition.expire(expired_ms, &self.settings, &mut ctx.counts.shares);
        }
        self.queue.expire_offer(now_ms);
        let is_kept = self.advance_store(replica, ctx);
        self.offer(replica, ctx);
        if self.queue.is_empty() {
            self.cold_read.drop_result();
        }
        is_kept
    }

    /// The latest locks that may expire. One whose records have yet to be sent may not, since a record
    /// could otherwise reach the delivery count limit without a delivery.
    fn last_expiry_ms(&self) -> Millis {
        let lock_ms = self.settings.record_lock_duration_ms;
        self.store.unsent_since().map_or(Millis::MAX, |since| since + lock_ms - 1)
    }

    fn next_deadline(&self) -> Option<Millis> {
        let phase = match &self.phase {
            Phase::Active(_, partition) => {
                partition.next_expiry_ms().filter(|due| *due <= self.last_expiry_ms())
            }
            Phase::Refused(_, until_ms) => Some(*until_ms),
            _ => None,
        };
        [phase, self.queue.next_deadline(), self.store.next_deadline()].into_iter().flatten().min()
    }
}
