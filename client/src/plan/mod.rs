//! Decides where replicas should go. Nothing here does I/O.
//!
//! The aims, in order: each partition on as many racks as it can be, an even count of replicas on
//! each broker, few copies made, and each topic spread out.

mod layout;
mod level;
#[cfg(test)]
mod tests;

use penstock_core::NodeId;

use crate::{Error, Metadata, Result, TopicPartition};
use layout::{Layout, Role};

/// A partition's replicas before and after. The first of each is the preferred leader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    pub id: TopicPartition,
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
}

impl Move {
    /// The brokers that must copy the partition.
    pub fn added(&self) -> impl Iterator<Item = NodeId> {
        self.to.iter().copied().filter(|broker| !self.from.contains(broker))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Goal<'a> {
    /// Even out replicas and preferred leaders over the live brokers.
    Rebalance,
    /// Leave no replica on these brokers, and move no other.
    Drain(&'a [NodeId]),
    /// Give each partition of a topic this many replicas, only adding or only removing.
    Replicas(&'a str, usize),
}

pub fn moves(cluster: &Metadata, goal: Goal) -> Result<Vec<Move>> {
    let moves = match goal {
        Goal::Rebalance => rebalance(cluster)?,
        Goal::Drain(leaving) => drain(cluster, leaving)?,
        Goal::Replicas(topic, count) => resize(cluster, topic, count)?,
    };
    let is_offline = |one: &&Move| cluster.partition(&one.id).is_some_and(|p| p.leader.is_none());
    match moves.iter().find(is_offline) {
        Some(Move { id, from, .. }) => Err(Error::Invalid(format!(
            "{id} is offline, so it cannot move. Start one of its brokers, {from:?}, first"
        ))),
        None => Ok(moves),
    }
}

fn rebalance(cluster: &Metadata) -> Result<Vec<Move>> {
    let holders = cluster.partitions().flat_map(|partition| &partition.replicas);
    if let Some(down) = holders.into_iter().find(|broker| !cluster.is_live(**broker)) {
        return Err(Error::Invalid(format!(
            "broker {down} holds replicas and is down. Start it or drain it first"
        )));
    }
    let mut layout = Layout::new(cluster, &cluster.topics, &[]);
    for slot in 0..layout.slots.len() {
        while layout.misses_a_rack(slot)
            && let Some(spare) = layout.most_spare(slot, |broker| layout.is_doubled(slot, broker))
        {
            layout.replace(slot, spare);
        }
    }
    layout.level(Role::Replica, |slot, from, to| Some(slot.copies(from, to)));
    layout.level(Role::Leader, |slot, from, to| Some(slot.handovers(from, to)));
    Ok(layout.moves())
}

fn drain(cluster: &Metadata, leaving: &[NodeId]) -> Result<Vec<Move>> {
    let mut layout = Layout::new(cluster, &cluster.topics, leaving);
    for index in 0..layout.slots.len() {
        for broker in layout.slots[index].before.clone() {
            if leaving.contains(&layout.brokers[broker].id) && !layout.replace(index, broker) {
                let partition = layout.slots[index].partition;
                return Err(Error::Invalid(format!(
                    "{} has {} replicas, and too few live brokers would remain to hold them. Add \
                     a broker, or lower the replicas of topic {}",
                    partition.id,
                    partition.replicas.len(),
                    partition.id.topic
                )));
            }
        }
    }
    layout.level(Role::Replica, |slot, from, to| (slot.copies(from, to) <= 0).then_some(0));
    layout.level(Role::Leader, |slot, from, to| (slot.handovers(from, to) <= 0).then_some(0));
    Ok(layout.moves())
}

fn resize(cluster: &Metadata, name: &str, count: usize) -> Result<Vec<Move>> {
    let topic = cluster.topic(name).ok_or_else(|| Error::NoSuchTopic(name.into()))?;
    if count == 0 {
        return Err(Error::Invalid("a topic needs at least one replica".into()));
    }
    let mut layout = Layout::new(cluster, std::slice::from_ref(topic), &[]);
    for slot in 0..layout.slots.len() {
        while layout.slots[slot].now.len() > count
            && let Some(spare) = layout.most_spare(slot, |_| true)
        {
            layout.remove(slot, spare);
        }
        while layout.slots[slot].now.len() < count {
            if !layout.add(slot) {
                return Err(Error::Invalid(format!(
                    "{count} replicas need {count} brokers, and the cluster has {} live",
                    cluster.brokers.len()
                )));
            }
        }
    }
    layout.level(Role::Replica, |slot, from, to| {
        let is_free = !slot.before.contains(&from) || slot.in_sync.contains(&to);
        (is_free && slot.leader != Some(from)).then_some(0)
    });
    Ok(layout.moves())
}
