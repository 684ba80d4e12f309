//! A shard's part in moving a replica to another shard. [`MoveMessage`] describes the steps.

use std::any::Any;
use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use penstock_core::PartitionId;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_protocol::TopicKey;
use penstock_replication::Fetchers;

use super::super::storage::{CheckpointState, Storage};
use super::{Entry, Replica, Replicas, Role, Slot};
use crate::context::{Context, RejectedSequences};
use crate::load::{self, LoadReport, Work};
use crate::message::{ControlMessage, Move, MoveMessage, PartitionRequest, ReplyTo, ShardMessage};
use crate::view::ShardId;

/// The most replicas that one load report lists.
const MAX_REPORTED: usize = 128;

#[derive(Default)]
pub(super) struct Moves {
    /// The partitions whose requests are on their way from one owner to another.
    detours: HashMap<PartitionId, Detour>,
    /// The replicas that must arrive before the shard takes another view.
    awaited: Vec<PartitionId>,
    /// The replicas that have done work since the last load report.
    busy: Vec<Slot>,
}

struct Detour {
    /// For each shard, whether its requests may still come by way of the old owner.
    is_unrouted: Vec<bool>,
    end: End,
}

enum End {
    /// This shard is the old owner, and forwards requests to the new one.
    Old(ShardId),
    /// This shard is the new owner, and holds these direct requests.
    New(Vec<(ReplyTo, PartitionRequest)>),
}

struct InTransit {
    replica: Replica,
    rejections: RejectedSequences,
}

impl Replica {
    /// Whether nothing that this shard has started will come back to the replica. A coordinator reads
    /// and writes its partition on its own shard, so such a partition never moves. Nor does any after a
    /// failed sync, which the new shard would repeat and take for a success.
    fn may_move(&self, ctx: &Context) -> bool {
        let is_role_idle = match &self.role {
            Role::Leader(leader) => leader.verifying.is_empty(),
            Role::Follower(follower) => !follower.is_rechecking(),
            Role::None => false,
        };
        is_role_idle
            && self.is_idle()
            && !ctx.has_failed_sync
            && matches!(self.storage, Storage::Open(_))
            && !(self.stores_coordinators || self.is_leaving || self.has_overdue_io(ctx))
            && (self.repairs.is_none() && self.compacting.is_none() && self.future.is_none())
            && self.shares.as_ref().is_none_or(|shares| shares.is_idle())
            && self.tiering.as_ref().is_none_or(|tiering| tiering.is_idle())
            && (self.early_requests.is_empty() && self.are_reads_checked())
    }
}

impl Replicas {
    /// Whether a replica must arrive before the shard may take another view.
    pub fn awaits_arrival(&self) -> bool {
        !self.moves.awaited.is_empty()
    }

    /// Takes a request from the shard that made it, and forwards or holds the request if its
    /// partition is moving.
    #[inline]
    pub fn route(
        &mut self,
        reply_to: ReplyTo,
        id: PartitionId,
        request: PartitionRequest,
        ctx: &mut Context,
    ) {
        let detours = Some(&mut self.moves.detours).filter(|detours| !detours.is_empty());
        let detour = detours.and_then(|detours| detours.get_mut(&id));
        match detour.filter(|it| it.is_unrouted[usize::from(reply_to.address.shard)]) {
            Some(Detour { end: End::Old(to), .. }) => {
                ctx.out.post(*to, ShardMessage::Forwarded(reply_to, id, request))
            }
            Some(Detour { end: End::New(held), .. }) if !is_removed(Rule::OrderedMoves) => {
                held.push((reply_to, request))
            }
            _ => self.handle(reply_to, id, request, ctx),
        }
    }

    pub fn handle_move(&mut self, message: MoveMessage, ctx: &mut Context) {
        match message {
            MoveMessage::ReportLoad => {
                let report = self.load_report(ctx);
                ctx.out.tell_control(ControlMessage::Load(report));
            }
            MoveMessage::Depart(departure) => {
                if let Some(&slot) = self.slots.get(&departure.id) {
                    self.entries[slot].departure = Some(departure);
                    self.wake(slot);
                }
            }
            MoveMessage::Arrive(replica) => self.arrive(replica, ctx),
            MoveMessage::Await(id) => {
                self.moves.awaited.extend(self.get(id).is_none().then_some(id))
            }
            MoveMessage::Reroute(moves) => {
                for one in moves.iter() {
                    let rerouted = MoveMessage::Rerouted(one.id, ctx.out.shard);
                    ctx.out.post(one.from, ShardMessage::Move(rerouted));
                }
            }
            MoveMessage::Rerouted(id, sender) => self.rerouted(id, sender, ctx),
        }
    }

    /// Adds to the work of the replica in `slot`.
    #[inline]
    pub(super) fn count_work(&mut self, slot: Slot, work: Work, ctx: &mut Context) {
        ctx.load.add(work);
        let Entry { replica, work: total, .. } = &mut self.entries[slot];
        let work = work + std::mem::take(&mut replica.read_bytes) as Work / 2;
        if *total == 0 && ctx.node.config.balances_shards && ctx.node.capacity.shards > 1 {
            self.moves.busy.push(slot);
        }
        *total = total.saturating_add(work);
    }

    fn load_report(&mut self, ctx: &mut Context) -> LoadReport {
        let (load, mut total) = ctx.load.end_period();
        let mut movable = Vec::new();
        for slot in self.moves.busy.drain(..) {
            let Some(Entry { replica, work, .. }) = self.entries.get_mut(slot) else { continue };
            let work = std::mem::take(work);
            total += work;
            movable.extend((!replica.stores_coordinators).then_some((Reverse(work), replica.id)));
        }
        if movable.len() > MAX_REPORTED {
            movable.select_nth_unstable(MAX_REPORTED);
            movable.truncate(MAX_REPORTED);
        }
        movable.sort_unstable();
        let with_load = |(Reverse(work), id)| (id, load::share(load, work, total));
        LoadReport { load, replicas: movable.into_iter().map(with_load).collect() }
    }

    /// Sends a replica to the shard that it is to move to. Returns false if it cannot go now.
    #[cold]
    pub(super) fn depart(
        &mut self,
        slot: Slot,
        fetchers: &mut Fetchers<Slot>,
        ctx: &mut Context,
    ) -> bool {
        let Entry { replica, departure, .. } = &mut self.entries[slot];
        let departure: Option<Arc<Move>> = departure.take_if(|_| replica.may_move(ctx));
        let Some(&Move { id, to, .. }) = departure.as_deref().filter(|it| it.commit()) else {
            return false;
        };
        let Entry { mut replica, timer, open_files, follows, .. } =
            self.entries.remove(slot).expect("it is here");
        self.slots.remove(&id);
        self.open_files -= open_files;
        self.checkpointing.take_if(|current| *current == slot);
        self.compacting.take_if(|current| current.0 == slot);
        timer.map(|due| self.timers.remove(&(due, slot)));
        follows.into_iter().for_each(|source| fetchers.remove(source, id, slot));
        replica.set_producer_entries(0, ctx);
        replica.have_readers_ask_again(ctx);
        let rejections = ctx.partition_rejections.split_off(&TopicKey::Id(id.topic), id.index);
        let in_transit = Box::new(InTransit { replica, rejections });
        ctx.out.post(to, ShardMessage::Move(MoveMessage::Arrive(in_transit)));
        self.begin_detour(id, End::Old(to), ctx);
        true
    }

    fn arrive(&mut self, in_transit: Box<dyn Any + Send>, ctx: &mut Context) {
        let InTransit { mut replica, rejections } = *in_transit.downcast().expect("it departed");
        let id = replica.id;
        ctx.partition_rejections.merge(rejections);
        // The old owner gets the answers to an inquiry and to an ISR change, so both are made anew.
        replica.inquiry = None;
        replica.withdraw_from_link();
        replica.isr_answered(replica.state.partition_epoch, ctx);
        if replica.checkpoint != CheckpointState::Idle {
            replica.checkpoint = CheckpointState::Wanted;
        }
        let slot = self.insert(|slot| Replica { slot, ..replica });
        self.count_files(slot);
        self.begin_detour(id, End::New(Vec::new()), ctx);
        self.moves.awaited.retain(|awaited| *awaited != id);
        ctx.counts.events.replicas_moved += 1;
        ctx.out.tell_control(ControlMessage::Arrived(id));
    }

    fn begin_detour(&mut self, id: PartitionId, end: End, ctx: &Context) {
        let is_unrouted = vec![true; ctx.node.capacity.shards];
        self.moves.detours.insert(id, Detour { is_unrouted, end });
    }

    fn rerouted(&mut self, id: PartitionId, sender: ShardId, ctx: &mut Context) {
        let detour = self.moves.detours.get_mut(&id).expect("each shard is rerouted once");
        detour.is_unrouted[usize::from(sender)] = false;
        let is_last = !detour.is_unrouted.contains(&true);
        match &mut detour.end {
            End::Old(to) => {
                ctx.out.post(*to, ShardMessage::Move(MoveMessage::Rerouted(id, sender)))
            }
            End::New(held) => {
                let released = held.extract_if(.., |it| it.0.address.shard == sender);
                for (reply_to, request) in released.collect::<Vec<_>>() {
                    self.handle(reply_to, id, request, ctx);
                }
                if is_last {
                    ctx.out.tell_control(ControlMessage::Moved(id));
                }
            }
        }
        if is_last {
            self.moves.detours.remove(&id);
        }
    }
}
