//! A placement being edited, with counts kept for each broker. Brokers are named by position.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use penstock_core::NodeId;

use super::Move;
use crate::{Metadata, Partition, Topic};

pub(super) struct Layout<'a> {
    /// The emptiest first, so that it wins ties.
    pub brokers: Vec<Host>,
    pub slots: Vec<Slot<'a>>,
    tallies: [Tally; 2],
}

pub(super) struct Host {
    pub id: NodeId,
    /// A broker that names no rack is a rack by itself.
    rack: usize,
    /// Whether it may be given replicas.
    pub is_open: bool,
}

/// One partition.
pub(super) struct Slot<'a> {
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
pub(super) struct Tally {
    /// For each broker, the slots in which it has the role.
    pub slots: Vec<BTreeSet<usize>>,
    /// How many of those are in each topic, by topic and then by broker.
    pub of_topic: Vec<Vec<i32>>,
}

impl Slot<'_> {
    /// How many more copies the plan makes if the replica on `from` goes to `to`.
    pub fn copies(&self, from: usize, to: usize) -> i32 {
        i32::from(self.before.contains(&from)) - i32::from(self.before.contains(&to))
    }

    /// How many more preferred leaders the plan changes if `to` takes over from `from`.
    pub fn handovers(&self, from: usize, to: usize) -> i32 {
        i32::from(self.before.first() == Some(&from)) - i32::from(self.before.first() == Some(&to))
    }

    pub fn swapped(&self, from: usize, to: usize) -> Vec<usize> {
        self.now.iter().map(|&broker| if broker == from { to } else { broker }).collect()
    }
}

fn hosts(cluster: &Metadata, closed: &[NodeId]) -> Vec<Host> {
    let mut loads: BTreeMap<_, usize> = cluster.brokers.iter().map(|b| (b.id, 0)).collect();
    for broker in cluster.partitions().flat_map(|partition| &partition.replicas) {
        *loads.entry(*broker).or_default() += 1;
    }
    let mut ids: Vec<_> = loads.keys().copied().collect();
    ids.sort_by_key(|id| loads[id]);
    let rack = |id| cluster.brokers.iter().find(|broker| broker.id == id)?.rack.as_deref();
    let racks: Vec<_> = ids.iter().map(|id| rack(*id)).collect();
    let host = |(at, &id): (usize, &NodeId)| Host {
        id,
        rack: racks.iter().position(|rack| rack.is_some() && *rack == racks[at]).unwrap_or(at),
        is_open: cluster.is_live(id) && !closed.contains(&id),
    };
    ids.iter().enumerate().map(host).collect()
}

impl<'a> Layout<'a> {
    /// Of these topics alone.
    pub fn new(cluster: &Metadata, topics: &'a [Topic], closed: &[NodeId]) -> Self {
        let brokers = hosts(cluster, closed);
        let place = |id: &NodeId| brokers.iter().position(|host| host.id == *id);
        let places = |ids: &[NodeId]| ids.iter().filter_map(place).collect::<Vec<_>>();
        let mut slots = Vec::new();
        for (topic, Topic { partitions, .. }) in topics.iter().enumerate() {
            slots.extend(partitions.iter().map(|partition| Slot {
                partition,
                topic,
                leader: partition.leader.as_ref().and_then(place),
                in_sync: places(&partition.isr),
                before: places(&partition.replicas),
                now: Vec::new(),
            }));
        }
        let tally = Tally {
            slots: vec![BTreeSet::new(); brokers.len()],
            of_topic: vec![vec![0; brokers.len()]; topics.len()],
        };
        let mut layout = Self { brokers, slots, tallies: [tally.clone(), tally] };
        for slot in 0..layout.slots.len() {
            layout.set(slot, layout.slots[slot].before.clone());
        }
        layout
    }

    pub fn tally(&self, role: Role) -> &Tally {
        &self.tallies[role as usize]
    }

    pub fn set(&mut self, index: usize, replicas: Vec<usize>) {
        let slot = &mut self.slots[index];
        for (tally, holders) in self.tallies.iter_mut().zip([usize::MAX, 1]) {
            for &broker in slot.now.iter().take(holders) {
                tally.slots[broker].remove(&index);
                tally.of_topic[slot.topic][broker] -= 1;
            }
            for &broker in replicas.iter().take(holders) {
                tally.slots[broker].insert(index);
                tally.of_topic[slot.topic][broker] += 1;
            }
        }
        slot.now = replicas;
    }

    /// Whether one of `replicas`, other than `except`, is in the rack of `broker`.
    pub fn shares_rack(&self, broker: usize, replicas: &[usize], except: Option<usize>) -> bool {
        let rack = self.brokers[broker].rack;
        replicas.iter().any(|&other| Some(other) != except && self.brokers[other].rack == rack)
    }

    /// Whether the partition has another replica in this one's rack.
    pub fn is_doubled(&self, slot: usize, broker: usize) -> bool {
        self.shares_rack(broker, &self.slots[slot].now, Some(broker))
    }

    /// Whether some rack has no replica of the partition.
    pub fn misses_a_rack(&self, slot: usize) -> bool {
        (0..self.brokers.len()).any(|broker| !self.shares_rack(broker, &self.slots[slot].now, None))
    }

    fn load(&self, slot: usize, broker: usize) -> (i32, usize) {
        let tally = self.tally(Role::Replica);
        (tally.of_topic[self.slots[slot].topic][broker], tally.slots[broker].len())
    }

    /// Of the replicas that pass `filter`, the one that the partition would miss least.
    pub fn most_spare(&self, index: usize, filter: impl Fn(usize) -> bool) -> Option<usize> {
        let slot = &self.slots[index];
        slot.now.iter().copied().filter(|broker| filter(*broker)).min_by_key(|&broker| {
            let is_needed = (slot.leader == Some(broker), slot.in_sync.contains(&broker));
            (is_needed, !self.is_doubled(index, broker), Reverse(self.load(index, broker)))
        })
    }

    /// The best place for one more replica, or for the one on `replaced`.
    fn vacancy(&self, slot: usize, replaced: Option<usize>) -> Option<usize> {
        let now = &self.slots[slot].now;
        (0..self.brokers.len())
            .filter(|broker| self.brokers[*broker].is_open && !now.contains(broker))
            .min_by_key(|&broker| {
                (self.shares_rack(broker, now, replaced), self.load(slot, broker))
            })
    }

    /// False if no broker can take it.
    pub fn add(&mut self, slot: usize) -> bool {
        let Some(broker) = self.vacancy(slot, None) else { return false };
        self.set(slot, [&self.slots[slot].now[..], &[broker]].concat());
        true
    }

    /// False if no broker can take it.
    pub fn replace(&mut self, slot: usize, from: usize) -> bool {
        let Some(to) = self.vacancy(slot, Some(from)) else { return false };
        self.set(slot, self.slots[slot].swapped(from, to));
        true
    }

    pub fn remove(&mut self, slot: usize, broker: usize) {
        let kept = self.slots[slot].now.iter().copied().filter(|other| *other != broker);
        self.set(slot, kept.collect());
    }

    pub fn moves(&self) -> Vec<Move> {
        let changed = self.slots.iter().filter(|slot| slot.now != slot.before);
        let moves = changed.map(|slot| Move {
            id: slot.partition.id.clone(),
            from: slot.partition.replicas.clone(),
            to: slot.now.iter().map(|&broker| self.brokers[broker].id).collect(),
        });
        moves.collect()
    }
}
