//! The control thread's part in moving replicas between shards: it collects load reports, starts one
//! round of moves at a time, and keeps the placement in step. [`MoveMessage`] describes a move.

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_core::{Millis, PartitionId};

use super::balancer;
use super::placement::Placement;
use crate::load::LoadReport;
use crate::message::{Move, MoveMessage};
use crate::node::Node;
use crate::view::ShardId;

/// How many of the shards' load windows one round lasts.
const WINDOWS_PER_ROUND: Millis = 8;

#[derive(Default)]
pub(super) struct Moves {
    /// When the shards are next asked for their loads.
    pub next_round_ms: Millis,
    earlier: Vec<LoadReport>,
    /// The reports of this round that have come, while any shard has yet to answer.
    latest: Option<BTreeMap<ShardId, LoadReport>>,
    /// Each move that has not ended, and whether the placement has it yet.
    running: BTreeMap<PartitionId, (Arc<Move>, bool)>,
    /// The moves whose replicas have arrived, and whose requests no view reroutes yet.
    pub arrived: Vec<Arc<Move>>,
    /// Messages for the shards, which must be sent before the next view.
    pub messages: Vec<(ShardId, MoveMessage)>,
    /// Set by the simulator, whose few partitions would seldom move by their load.
    pub shuffle: Option<fastrand::Rng>,
}

impl Moves {
    pub fn new(node: &Node) -> Self {
        let is_on = node.config.balances_shards && node.capacity.shards > 1;
        Self { next_round_ms: if is_on { 0 } else { Millis::MAX }, ..Self::default() }
    }

    /// Asks for the shards' loads if that is due.
    pub fn tick(&mut self, node: &Node, placement: &mut Placement, now_ms: Millis) {
        if now_ms < self.next_round_ms {
            return;
        }
        self.next_round_ms = now_ms + node.capacity.load_window_ms * WINDOWS_PER_ROUND;
        self.settle(placement);
        if self.latest.is_none() {
            self.latest = Some(BTreeMap::new());
            let shards = 0..node.capacity.shards as ShardId;
            self.messages.extend(shards.map(|shard| (shard, MoveMessage::ReportLoad)));
        }
    }

    /// Takes a shard's report, and starts moves after the last one. `have_one_view` says that every
    /// shard has applied the last view.
    pub fn reported(
        &mut self,
        (shard, report): (ShardId, LoadReport),
        node: &Node,
        placement: &Placement,
        have_one_view: bool,
    ) {
        self.latest.as_mut().expect("a shard reports when it is asked").insert(shard, report);
        let Some(all) = self.latest.take_if(|it| it.len() == node.capacity.shards) else { return };
        let earlier = std::mem::replace(&mut self.earlier, all.into_values().collect());
        if earlier.is_empty() || !have_one_view || !self.running.is_empty() {
            return;
        }
        let planned = match &mut self.shuffle {
            Some(rng) => balancer::shuffle(&self.earlier, rng),
            None => balancer::plan(&earlier, &self.earlier, &node.numa_nodes),
        };
        for one in planned {
            if placement.owner(one.id) == Some(one.from) {
                let one = Arc::new(one);
                self.messages.push((one.from, MoveMessage::Depart(one.clone())));
                self.running.insert(one.id, (one, false));
            }
        }
    }

    /// Cancels each move that can still be cancelled, and gives the other replicas to their new
    /// owners. Call this before the shards are told of any change to their replicas.
    pub fn settle(&mut self, placement: &mut Placement) {
        self.running.retain(|&id, (one, is_placed)| {
            let is_committed = !one.cancel();
            if is_committed && !std::mem::replace(is_placed, true) {
                placement.transfer(id, one.to);
                self.messages.push((one.to, MoveMessage::Await(id)));
            }
            is_committed
        });
    }

    pub fn replica_arrived(&mut self, id: PartitionId, placement: &mut Placement) {
        let (one, is_placed) = self.running.get_mut(&id).expect("a committed move stays");
        if !std::mem::replace(is_placed, true) {
            placement.transfer(id, one.to);
        }
        placement.reroute(id);
        self.arrived.push(one.clone());
    }

    pub fn ended(&mut self, id: PartitionId) {
        self.running.remove(&id);
    }
}
