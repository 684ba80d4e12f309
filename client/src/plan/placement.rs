//! A replica placement being edited, with counts for each broker. Brokers are identified by their
//! index in `Placement::brokers`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use penstock_core::NodeId;

use super::Reassignment;
use crate::{Metadata, Partition, Topic};

pub(super) struct Placement<'a> {
    /// The brokers, with the least loaded first so that it wins ties.
    pub brokers: Vec<BrokerInfo>,
    pub slots: Vec<PartitionPlacement<'a>>,
    role_indexes: [RoleIndex; 2],
}

pub(super) struct BrokerInfo {
    pub id: NodeId,
    /// A number for the broker's rack. A broker without a rack counts as a rack of its own.
    rack: usize,
    /// Whether the broker may be given replicas.
    pub is_open: bool,
}

/// One partition's replicas, before the plan and as planned so far.
pub(super) struct PartitionPlacement<'a> {
    pub partition: &'a Partition,
    pub topic: usize,
    pub leader: Option<usize>,
    pub in_sync: Vec<usize>,
    pub before: Vec<usize>,
    pub now: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    Replica,
    /// The preferred leader.
    Leader,
}

#[derive(Clone)]
pub(super) struct RoleIndex {
    /// For each broker, the indexes of the partitions in which it has the role.
    pub slots: Vec<BTreeSet<usize>>,
    /// The number of partitions in which a broker has the role, by topic and then by broker.
    pub of_topic: Vec<Vec<i32>>,
}

impl PartitionPlacement<'_> {
    /// How many more replicas the plan must copy if the replica on `from` moves to `to`.
    pub fn replicas_copied(&self, from: usize, to: usize) -> i32 {
        i32::from(self.before.contains(&from)) - i32::from(self.before.contains(&to))
    }

    /// How many more preferred leaders the plan changes if `to` takes over from `from`.
    pub fn leader_changes(&self, from: usize, to: usize) -> i32 {
        i32::from(self.before.first() == Some(&from)) - i32::from(self.before.first() == Some(&to))
    }

    pub fn swapped(&self, from: usize, to: usize) -> Vec<usize> {
        self.now.iter().map(|&broker| if broker == from { to } else { broker }).collect()
    }
}

fn broker_infos(cluster: &Metadata, closed: &[NodeId]) -> Vec<BrokerInfo> {
    let mut loads: BTreeMap<_, usize> = cluster.brokers.iter().map(|b| (b.id, 0)).collect();
    for broker in cluster.partitions().flat_map(|partition| &partition.replicas) {
        *loads.entry(*broker).or_default() += 1;
    }
    let mut ids: Vec<_> = loads.keys().copied().collect();
    ids.sort_by_key(|id| loads[id]);
    let rack = |id| cluster.brokers.iter().find(|broker| broker.id == id)?.rack.as_deref();
    let racks: Vec<_> = ids.iter().map(|id| rack(*id)).collect();
    let host = |(at, &id): (usize, &NodeId)| BrokerInfo {
        id,
        rack: racks.iter().position(|rack| rack.is_some() && *rack == racks[at]).unwrap_or(at),
        is_open: cluster.is_live(id) && !closed.contains(&id),
    };
    ids.iter().enumerate().map(host).collect()
}

impl<'a> Placement<'a> {
    /// The current placement of these topics. The `closed` brokers may not be given replicas.
    pub fn new(cluster: &Metadata, topics: &'a [Topic], closed: &[NodeId]) -> Self {
        let brokers = broker_infos(cluster, closed);
        let place = |id: &NodeId| brokers.iter().position(|host| host.id == *id);
        let places = |ids: &[NodeId]| ids.iter().filter_map(place).collect::<Vec<_>>();
        let mut slots = Vec::new();
        for (topic, Topic { partitions, .. }) in topics.iter().enumerate() {
            slots.extend(partitions.iter().map(|partition| PartitionPlacement {
                partition,
                topic,
                leader: partition.leader.as_ref().and_then(place),
                in_sync: places(&partition.isr),
                before: places(&partition.replicas),
                now: Vec::new(),
            }));
        }
        let role_index = RoleIndex {
            slots: vec![BTreeSet::new(); brokers.len()],
            of_topic: vec![vec![0; brokers.len()]; topics.len()],
        };
        let mut placement = Self { brokers, slots, role_indexes: [role_index.clone(), role_index] };
        for slot in 0..placement.slots.len() {
            placement.set(slot, placement.slots[slot].before.clone());
        }
        placement
    }

    pub fn role_index(&self, role: Role) -> &RoleIndex {
        &self.role_indexes[role as usize]
    }

    pub fn set(&mut self, index: usize, replicas: Vec<usize>) {
        let slot = &mut self.slots[index];
        for (role_index, holders) in self.role_indexes.iter_mut().zip([usize::MAX, 1]) {
            for &broker in slot.now.iter().take(holders) {
                role_index.slots[broker].remove(&index);
                role_index.of_topic[slot.topic][broker] -= 1;
            }
            for &broker in replicas.iter().take(holders) {
                role_index.slots[broker].insert(index);
                role_index.of_topic[slot.topic][broker] += 1;
            }
        }
        slot.now = replicas;
    }

    /// Whether one of `replicas`, other than `except`, is in the rack of `broker`.
    pub fn shares_rack(&self, broker: usize, replicas: &[usize], except: Option<usize>) -> bool {
        let rack = self.brokers[broker].rack;
        replicas.iter().any(|&other| Some(other) != except && self.brokers[other].rack == rack)
    }

    /// Whether the partition has another replica in the rack of `broker`.
    pub fn has_rack_mate(&self, slot: usize, broker: usize) -> bool {
        self.shares_rack(broker, &self.slots[slot].now, Some(broker))
    }

    /// Whether some rack has no replica of the partition.
    pub fn misses_a_rack(&self, slot: usize) -> bool {
        (0..self.brokers.len()).any(|broker| !self.shares_rack(broker, &self.slots[slot].now, None))
    }

    fn load(&self, slot: usize, broker: usize) -> (i32, usize) {
        let role_index = self.role_index(Role::Replica);
        (role_index.of_topic[self.slots[slot].topic][broker], role_index.slots[broker].len())
    }

    /// Among the replicas that pass `filter`, the one that the partition needs least.
    pub fn least_needed(&self, index: usize, filter: impl Fn(usize) -> bool) -> Option<usize> {
        let slot = &self.slots[index];
        slot.now.iter().copied().filter(|broker| filter(*broker)).min_by_key(|&broker| {
            let is_needed = (slot.leader == Some(broker), slot.in_sync.contains(&broker));
            (is_needed, !self.has_rack_mate(index, broker), Reverse(self.load(index, broker)))
        })
    }

    /// The best broker for an additional replica, or for the replica now on `replaced`.
    fn best_target(&self, slot: usize, replaced: Option<usize>) -> Option<usize> {
        let now = &self.slots[slot].now;
        (0..self.brokers.len())
            .filter(|broker| self.brokers[*broker].is_open && !now.contains(broker))
            .min_by_key(|&broker| {
                (self.shares_rack(broker, now, replaced), self.load(slot, broker))
            })
    }

    /// Adds a replica. Returns false if no broker can take one.
    pub fn add(&mut self, slot: usize) -> bool {
        let Some(broker) = self.best_target(slot, None) else { return false };
        self.set(slot, [&self.slots[slot].now[..], &[broker]].concat());
        true
    }

    /// Moves the replica on `from` to another broker. Returns false if no broker can take it.
    pub fn replace(&mut self, slot: usize, from: usize) -> bool {
        let Some(to) = self.best_target(slot, Some(from)) else { return false };
        self.set(slot, self.slots[slot].swapped(from, to));
        true
    }

    pub fn remove(&mut self, slot: usize, broker: usize) {
        let kept = self.slots[slot].now.iter().copied().filter(|other| *other != broker);
        self.set(slot, kept.collect());
    }

    pub fn reassignments(&self) -> Vec<Reassignment> {
        let changed = self.slots.iter().filter(|slot| slot.now != slot.before);
        let reassignments = changed.map(|slot| Reassignment {
            id: slot.partition.id.clone(),
            from: slot.partition.replicas.clone(),
            to: slot.now.iter().map(|&broker| self.brokers[broker].id).collect(),
        });
        reassignments.collect()
    }
}
