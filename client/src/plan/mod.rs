//! Plans partition reassignments, without I/O.
//!
//! The aims, in order, are rack-aware placement on as many racks as possible, an even number of
//! replicas on each broker, few replicas copied, and an even spread of each topic.

mod balance;
mod placement;
#[cfg(test)]
mod tests;

use penstock_core::NodeId;
use serde::Serialize;

use crate::{Error, Metadata, Partition, Result, TopicPartition};
use placement::{Placement, Role};

/// A partition's replicas before and after a reassignment. The first of each list is the preferred
/// leader.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Reassignment {
    #[serde(flatten)]
    pub id: TopicPartition,
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
}

impl Reassignment {
    /// The brokers that must copy the partition.
    pub fn added(&self) -> impl Iterator<Item = NodeId> {
        self.to.iter().copied().filter(|broker| !self.from.contains(broker))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Goal<'a> {
    /// Even out replicas and preferred leaders over the live brokers.
    Rebalance,
    /// Move every replica off these brokers, to decommission them, and move no other replica.
    Drain(&'a [NodeId]),
    /// Set a topic's replication factor, by only adding or only removing replicas.
    ReplicationFactor(&'a str, usize),
}

pub fn reassignments(cluster: &Metadata, goal: Goal) -> Result<Vec<Reassignment>> {
    let reassignments = match goal {
        Goal::Rebalance => rebalance(cluster)?,
        Goal::Drain(leaving) => drain(cluster, leaving)?,
        Goal::ReplicationFactor(topic, count) => set_replication_factor(cluster, topic, count)?,
    };
    let is_offline =
        |one: &&Reassignment| cluster.partition(&one.id).is_some_and(|p| p.leader.is_none());
    match reassignments.iter().find(is_offline) {
        Some(Reassignment { id, from, .. }) => Err(Error::Invalid(format!(
            "{id} is offline, so it cannot be reassigned. Start one of its brokers, {from:?}, first"
        ))),
        None => Ok(reassignments),
    }
}

fn rebalance(cluster: &Metadata) -> Result<Vec<Reassignment>> {
    let mut holders = cluster.partitions().flat_map(|partition| &partition.replicas);
    if let Some(down) = holders.find(|broker| !cluster.is_live(**broker)) {
        return Err(Error::Invalid(format!(
            "broker {down} holds replicas and is down. Start it or drain it first"
        )));
    }
    let mut placement = Placement::new(cluster, &cluster.topics, &[]);
    for slot in 0..placement.slots.len() {
        while placement.misses_a_rack(slot)
            && let Some(spare) =
                placement.least_needed(slot, |broker| placement.has_rack_mate(slot, broker))
        {
            placement.replace(slot, spare);
        }
    }
    placement.balance(Role::Replica, |slot, from, to| Some(slot.replicas_copied(from, to)));
    placement.balance(Role::Leader, |slot, from, to| Some(slot.leader_changes(from, to)));
    Ok(placement.reassignments())
}

fn drain(cluster: &Metadata, leaving: &[NodeId]) -> Result<Vec<Reassignment>> {
    let mut placement = Placement::new(cluster, &cluster.topics, leaving);
    for index in 0..placement.slots.len() {
        for broker in placement.slots[index].before.clone() {
            if leaving.contains(&placement.brokers[broker].id) && !placement.replace(index, broker)
            {
                let Partition { id, replicas, .. } = placement.slots[index].partition;
                let (count, topic) = (replicas.len(), &id.topic);
                return Err(Error::Invalid(format!(
                    "{id} has {count} replicas, and too few live brokers would remain to hold them. \
                     Add a broker, or lower the replication factor of topic {topic}"
                )));
            }
        }
    }
    placement.balance(Role::Replica, |slot, from, to| {
        (slot.replicas_copied(from, to) <= 0).then_some(0)
    });
    placement
        .balance(Role::Leader, |slot, from, to| (slot.leader_changes(from, to) <= 0).then_some(0));
    Ok(placement.reassignments())
}

fn set_replication_factor(
    cluster: &Metadata,
    name: &str,
    count: usize,
) -> Result<Vec<Reassignment>> {
    let topic = cluster.topic(name).ok_or_else(|| Error::NoSuchTopic(name.into()))?;
    if count == 0 {
        return Err(Error::Invalid("a topic needs at least one replica".into()));
    }
    let mut placement = Placement::new(cluster, std::slice::from_ref(topic), &[]);
    for slot in 0..placement.slots.len() {
        while placement.slots[slot].now.len() > count
            && let Some(spare) = placement.least_needed(slot, |_| true)
        {
            placement.remove(slot, spare);
        }
        while placement.slots[slot].now.len() < count {
            if !placement.add(slot) {
                return Err(Error::Invalid(format!(
                    "{count} replicas need {count} brokers, and the cluster has {} live",
                    cluster.brokers.len()
                )));
            }
        }
    }
    placement.balance(Role::Replica, |slot, from, to| {
        let is_free = !slot.before.contains(&from) || slot.in_sync.contains(&to);
        (is_free && slot.leader != Some(from)).then_some(0)
    });
    Ok(placement.reassignments())
}
