//! A replica placement being edited, with counts for each broker. Brokers are identified by their
//! index in `Placement::brokers`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use penstock_core::NodeId;

use super::Reassignment;
use super::usage::{Room, Usage, Weight};
use crate::{Metadata, Partition, Topic};

/// The cost of moving a partition from one broker to another, or `None` if that is not allowed.
pub(super) type Cost = fn(&PartitionPlacement, usize, usize) -> Option<i32>;

/// Why no broker can take a replica.
pub(super) enum Shortage {
    Brokers,
    Space,
}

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
    pub room: Room,
    /// How many bytes the plan copies to the broker.
    incoming: u64,
}

/// One partition's replicas, before the plan and as planned so far.
pub(super) struct PartitionPlacement<'a> {
    pub partition: &'a Partition,
    pub topic: usize,
    pub weight: Weight,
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
    /// For each broker, the weight of the partitions in which it has the role.
    pub weights: Vec<Weight>,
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

fn broker_infos(cluster: &Metadata, usage: &Usage, closed: &[NodeId]) -> Vec<BrokerInfo> {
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
        is_open: cluster.is_live(id) && !closed.contains(&id) && !usage.cordoned.contains(&id),
        room: usage.room(id),
        incoming: 0,
    };
    ids.iter().enumerate().map(host).collect()
}

impl<'a> Placement<'a> {
    /// The current placement of these topics. Neither the `closed` brokers nor the cordoned ones may
    /// be given replicas.
    pub fn new(cluster: &Metadata, usage: &Usage, topics: &'a [Topic], closed: &[NodeId]) -> Self {
        let brokers = broker_infos(cluster, usage, closed);
        let place = |id: &NodeId| brokers.iter().position(|host| host.id == *id);
        let places = |ids: &[NodeId]| ids.iter().filter_map(place).collect::<Vec<_>>();
        let mut slots = Vec::new();
        for (topic, Topic { partitions, .. }) in topics.iter().enumerate() {
            slots.extend(partitions.iter().map(|partition| PartitionPlacement {
                partition,
                topic,
                weight: usage.weight(&partition.id),
                leader: partition.leader.as_ref().and_then(place),
                in_sync: places(&partition.isr),
                before: places(&partition.replicas),
                now: Vec::new(),
            }));
        }
        let role_index = RoleIndex {
            slots: vec![BTreeSet::new(); brokers.len()],
            of_topic: vec![vec![0; brokers.len()]; topics.len()],
            weights: vec![Weight::default(); brokers.len()],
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
        let Weight { bytes, traffic } = slot.weight;
        let is_new = |broker: &&usize| !slot.before.contains(broker);
        slot.now.iter().filter(is_new).for_each(|it| self.brokers[*it].incoming -= bytes);
        replicas.iter().filter(is_new).for_each(|it| self.brokers[*it].incoming += bytes);
        for (role_index, holders) in self.role_indexes.iter_mut().zip([usize::MAX, 1]) {
            for &broker in slot.now.iter().take(holders) {
                role_index.slots[broker].remove(&index);
                role_index.of_topic[slot.topic][broker] -= 1;
                role_index.weights[broker].bytes -= bytes;
                role_index.weights[broker].traffic -= traffic;
            }
            for &broker in replicas.iter().take(holders) {
                role_index.slots[broker].insert(index);
                role_index.of_topic[slot.topic][broker] += 1;
                role_index.weights[broker].bytes += bytes;
                role_index.weights[broker].traffic += traffic;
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

    /// Whether the partition is on no fewer racks once its replica on `from` has moved to `to`.
    pub fn keeps_racks(&self, slot: usize, from: usize, to: usize) -> bool {
        self.has_rack_mate(slot, from) || !self.shares_rack(to, &self.slots[slot].now, Some(from))
    }

    pub fn open_brokers(&self) -> Vec<usize> {
        (0..self.brokers.len()).filter(|broker| self.brokers[*broker].is_open).collect()
    }

    pub fn count(&self, role: Role, broker: usize) -> usize {
        self.role_index(role).slots[broker].len()
    }

    /// Whether the replica lists and the racks let `to` take over the role of `from`.
    pub fn may_take_role(&self, role: Role, slot: usize, from: usize, to: usize) -> bool {
        match (role, self.slots[slot].now.contains(&to)) {
            (Role::Leader, is_replica) => is_replica,
            (Role::Replica, is_replica) => !is_replica && self.keeps_racks(slot, from, to),
        }
    }

    pub fn pass_role(&mut self, role: Role, slot: usize, from: usize, to: usize) {
        let mut replicas = self.slots[slot].swapped(from, to);
        if let Role::Leader = role {
            replicas[1..].iter_mut().filter(|b| **b == to).for_each(|b| *b = from);
        }
        self.set(slot, replicas);
    }

    pub fn held_bytes(&self, broker: usize) -> u64 {
        self.role_index(Role::Replica).weights[broker].bytes
    }

    /// Whether the broker's replicas, with these bytes more and less, fill at most 80% of its disks.
    pub fn is_within_limit(&self, broker: usize, gained: u64, lost: u64) -> bool {
        self.held_bytes(broker) + gained - lost <= self.brokers[broker].room.total_bytes / 5 * 4
    }

    /// Whether the plan can copy the partition to the broker too, if it may copy `limit` in all.
    fn can_copy(&self, slot: usize, broker: usize, limit: u64) -> bool {
        let (slot, info) = (&self.slots[slot], &self.brokers[broker]);
        let bytes = slot.weight.bytes;
        slot.before.contains(&broker)
            || (info.room.largest > 0
                && bytes <= info.room.largest
                && info.incoming + bytes <= limit)
    }

    /// Whether the broker has ample room for the partition, while it gives up the one in `exchange`.
    pub fn has_room(&self, slot: usize, broker: usize, exchange: Option<usize>) -> bool {
        let bytes = |slot: usize| self.slots[slot].weight.bytes;
        let (gained, lost) = (bytes(slot), exchange.map_or(0, bytes));
        self.can_copy(slot, broker, self.brokers[broker].room.ample)
            && (gained <= lost || self.is_within_limit(broker, gained, lost))
    }

    /// Moves the replica on `from` to the least loaded broker that has ample room and passes `filter`.
    /// Returns false if there is none.
    pub fn move_if_possible(
        &mut self,
        slot: usize,
        from: usize,
        filter: impl Fn(&Self, usize) -> bool,
    ) -> bool {
        let able =
            self.targets(slot).filter(|to| filter(self, *to) && self.has_room(slot, *to, None));
        let best = able.min_by_key(|to| self.load(slot, *to));
        best.map(|to| self.pass_role(Role::Replica, slot, from, to)).is_some()
    }

    fn targets(&self, slot: usize) -> impl Iterator<Item = usize> {
        let now = &self.slots[slot].now;
        (0..self.brokers.len()).filter(|it| self.brokers[*it].is_open && !now.contains(it))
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

    /// The best broker for an additional replica, or for the replica now on `replaced`. A rack is not
    /// given up for lack of space.
    fn best_target(&self, slot: usize, replaced: Option<usize>) -> Result<usize, Shortage> {
        let shares_rack = |broker| self.shares_rack(broker, &self.slots[slot].now, replaced);
        let must_share = self.targets(slot).map(shares_rack).min().ok_or(Shortage::Brokers)?;
        let able = self.targets(slot).filter(|&broker| {
            shares_rack(broker) == must_share
                && self.can_copy(slot, broker, self.brokers[broker].room.most)
        });
        able.min_by_key(|&it| (!self.has_room(slot, it, None), self.load(slot, it)))
            .ok_or(Shortage::Space)
    }

    pub fn add(&mut self, slot: usize) -> Result<(), Shortage> {
        let broker = self.best_target(slot, None)?;
        self.set(slot, [&self.slots[slot].now[..], &[broker]].concat());
        Ok(())
    }

    /// Moves the replica on `from` to another broker.
    pub fn replace(&mut self, slot: usize, from: usize) -> Result<(), Shortage> {
        self.best_target(slot, Some(from)).map(|to| self.pass_role(Role::Replica, slot, from, to))
    }

    /// The partitions' indexes with the largest first, which is the order in which they pack best.
    pub fn largest_first(&self) -> Vec<usize> {
        let mut slots = Vec::from_iter(0..self.slots.len());
        slots.sort_by_key(|slot| Reverse(self.slots[*slot].weight.bytes));
        slots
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
            throttle: None,
        });
        reassignments.collect()
    }
}
