//! One change to one partition. Every change ends in [`PartitionChange::finish`], which keeps three
//! invariants: the ISR holds the leader and no fenced broker, every replica in the ELR holds every
//! committed record, and every new leadership has a new epoch.

use std::fmt;
use std::sync::Arc;

use penstock_core::metadata::{FeatureLevel, Image, Nodes, Partition, Topic};
use penstock_core::{LeaderEpoch, NodeId};

pub(super) struct PartitionChange<'a> {
    pub image: &'a Image,
    pub topic: &'a Topic,
    index: i32,
    before: &'a Partition,
    pub next: Partition,
    new_leader_epoch: bool,
    new_partition_epoch: bool,
}

pub(super) fn without(nodes: &[NodeId], unwanted: &[NodeId]) -> Nodes {
    nodes.iter().copied().filter(|node| !unwanted.contains(node)).collect()
}

impl<'a> PartitionChange<'a> {
    pub fn new(image: &'a Image, topic: &'a Topic, index: i32, before: &'a Partition) -> Self {
        let (next, new_leader_epoch, new_partition_epoch) = (before.clone(), false, false);
        Self { image, topic, index, before, next, new_leader_epoch, new_partition_epoch }
    }

    /// Bumps the partition epoch even if nothing else changes, to fence ISR proposals in flight.
    pub fn bump_partition_epoch(&mut self) {
        self.new_partition_epoch = true;
    }

    /// Bumps the leader epoch, so that the leader counts no earlier fetch.
    pub fn bump_leader_epoch(&mut self) {
        self.new_leader_epoch = true;
    }

    /// Sets the ISR. Replicas that leave it join the ELR, which `finish` clears unless the ISR is
    /// below `min.insync.replicas`.
    pub fn set_isr(&mut self, isr: Nodes) {
        let next = &mut self.next;
        next.elr.extend_from_slice(&next.isr);
        next.elr = without(&next.elr, &isr);
        next.last_known_elr = without(&next.last_known_elr, &isr);
        next.damaged = without(&next.damaged, &isr);
        if next.leader.is_some_and(|leader| !isr.contains(&leader)) {
            next.leader = None;
            self.new_leader_epoch = true;
        }
        next.isr = isr;
    }

    pub fn leave_isr(&mut self, nodes: &[NodeId]) {
        self.set_isr(without(&self.next.isr, nodes));
    }

    /// Removes replicas that may have lost records from the ISR and the ELR. Any that were in
    /// either join the last known ELR.
    pub fn remove_from_elr(&mut self, nodes: &[NodeId]) {
        self.leave_isr(nodes);
        let Partition { elr, last_known_elr, .. } = &mut self.next;
        last_known_elr.extend(elr.iter().copied().filter(|node| nodes.contains(node)));
        *elr = without(elr, nodes);
    }

    /// Removes replicas from the assignment, and ends the reassignment.
    pub fn end_reassignment(&mut self, leaving: &[NodeId]) {
        self.remove_from_elr(leaving);
        let next = &mut self.next;
        next.replicas = without(&next.replicas, leaving);
        next.last_known_elr = without(&next.last_known_elr, leaving);
        next.damaged = without(&next.damaged, leaving);
        next.adding.clear();
        next.removing.clear();
        // The new epoch fences fetches from the replicas that left.
        self.new_leader_epoch |= !leaving.is_empty();
    }

    pub fn can_lead(&self, node: NodeId) -> bool {
        self.image.is_active(node) && !self.next.damaged.contains(&node)
    }

    /// Makes `node` the leader and the only in-sync replica, whatever the other replicas hold.
    pub fn elect_sole_leader(&mut self, node: NodeId) {
        self.next.damaged = without(&self.next.damaged, &[node]);
        self.next.isr = Nodes::from_slice(&[node]);
        self.next.elr.clear();
        self.next.last_known_elr = without(&self.next.last_known_elr, &[node]);
        self.next.leader = Some(node);
        self.next.adopts = None;
    }

    /// The partition's new state, if it has changed.
    pub fn finish(mut self) -> Option<Arc<Partition>> {
        self.elect();
        if self.reassignment_is_complete() {
            self.end_reassignment(&self.next.removing.clone());
            self.elect();
            let replicas = &self.next.replicas;
            tracing::info!("{self} has completed its reassignment to brokers {replicas:?}");
        }
        if !self.next.is_reassigning() {
            self.next.throttle = None;
        }
        if self.next.isr.len() >= self.image.min_isr(self.topic, &self.next) {
            self.next.elr.clear();
            self.next.last_known_elr.clear();
        }
        if self.new_leader_epoch || self.next.leader != self.before.leader {
            self.next.leader_epoch = LeaderEpoch(self.before.leader_epoch.0 + 1);
        }
        if self.next == *self.before && !self.new_partition_epoch {
            return None;
        }
        self.next.partition_epoch += 1;
        self.record_assignments();
        let Partition { leader, leader_epoch, isr, elr, .. } = &self.next;
        tracing::debug!(
            "{self} has leader {leader:?} in epoch {leader_epoch}, ISR {isr:?}, ELR {elr:?}"
        );
        Some(Arc::new(self.next))
    }

    /// Records added and removed replicas, so that a broker that missed this change can tell later
    /// what became of its replica.
    fn record_assignments(&mut self) {
        if self.image.level < FeatureLevel::V2 {
            return;
        }
        let Partition { replicas, assignments, partition_epoch, .. } = &mut self.next;
        for added in without(replicas, &self.before.replicas) {
            assignments.entry(added).or_default().added_in = *partition_epoch;
        }
        for removed in without(&self.before.replicas, replicas) {
            assignments.entry(removed).or_default().removed_in = *partition_epoch;
        }
    }

    /// Elects a leader from the ISR or else the ELR, if the partition has none. A cordoned broker
    /// comes last in each.
    fn elect(&mut self) {
        if self.next.leader.is_some() {
            return;
        }
        let Partition { replicas, isr, elr, .. } = &self.next;
        // A sole replica has the best log by default.
        let sole =
            if replicas.len() == 1 && self.next.adopts.is_none() { &replicas[..] } else { &[] };
        let winner = [&isr[..], elr, sole].into_iter().find_map(|pool| {
            let able = replicas.iter().filter(|node| pool.contains(node) && self.can_lead(**node));
            able.copied().min_by_key(|node| self.image.is_cordoned(*node))
        });
        let Some(winner) = winner else { return };
        if !isr.contains(&winner) {
            self.set_isr(Nodes::from_slice(&[winner]));
        }
        self.next.leader = Some(winner);
    }

    /// Whether the new replicas are in sync, with enough target replicas in sync to take writes.
    fn reassignment_is_complete(&self) -> bool {
        let Partition { replicas, isr, adding, removing, .. } = &self.next;
        if !self.next.is_reassigning() {
            return false;
        }
        let target = without(replicas, removing);
        let needed = self.image.uncapped_min_isr(self.topic, target.len()).min(target.len());
        without(adding, removing).iter().all(|node| isr.contains(node))
            && without(isr, removing).len() >= needed
    }
}

impl fmt::Display for PartitionChange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic.name, self.index)
    }
}
