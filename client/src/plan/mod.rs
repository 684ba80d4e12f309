//! Plans partition reassignments, without I/O.
//!
//! The aims, in order, are no full disk, rack-aware placement on as many racks as possible, an even
//! number of replicas on each broker, even bytes and traffic, few replicas copied, and an even spread
//! of each topic.

mod balance;
pub mod log_dirs;
mod placement;
#[cfg(test)]
mod tests;
mod usage;
mod weights;

use penstock_core::NodeId;
use serde::Serialize;

use crate::units::show_size;
use crate::{Error, Metadata, Partition, Result, TopicPartition};
use placement::{Placement, Role, Shortage};
pub use usage::{Usage, Weight};

/// A partition's replicas before and after a reassignment. The first of each list is the preferred
/// leader.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Reassignment {
    #[serde(flatten)]
    pub id: TopicPartition,
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
    /// The throttle of a reassignment in progress, in bytes a second. Only Penstock reports this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttle: Option<u64>,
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
    /// Even out preferred leaders among each partition's in-sync replicas, and move no data.
    RebalanceLeaders,
    /// Move every replica off these brokers, to decommission them, and move no other replica.
    Drain(&'a [NodeId]),
    /// Make other in-sync replicas the preferred leaders in place of these brokers, and move no data.
    DrainLeaders(&'a [NodeId]),
    /// Set a topic's replication factor, by only adding or only removing replicas.
    ReplicationFactor(&'a str, usize),
}

pub fn reassignments(cluster: &Metadata, usage: &Usage, goal: Goal) -> Result<Vec<Reassignment>> {
    let reassignments = match goal {
        Goal::Rebalance => rebalance(cluster, usage)?,
        Goal::RebalanceLeaders => rebalance_leaders(cluster, usage),
        Goal::Drain(leaving) => drain(cluster, usage, leaving)?,
        Goal::DrainLeaders(leaving) => drain_leaders(cluster, usage, leaving),
        Goal::ReplicationFactor(name, count) => {
            set_replication_factor(cluster, usage, name, count)?
        }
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

fn rebalance(cluster: &Metadata, usage: &Usage) -> Result<Vec<Reassignment>> {
    let mut holders = cluster.partitions().flat_map(|partition| &partition.replicas);
    if let Some(down) = holders.find(|broker| !cluster.is_live(**broker)) {
        return Err(Error::Invalid(format!(
            "broker {down} holds replicas and is down. Start it or drain it first"
        )));
    }
    let mut placement = Placement::new(cluster, usage, &cluster.topics, &[]);
    for slot in 0..placement.slots.len() {
        let is_new_rack = |it: &Placement, to| !it.shares_rack(to, &it.slots[slot].now, None);
        while let Some(spare) =
            placement.least_needed(slot, |broker| placement.has_rack_mate(slot, broker))
            && placement.move_if_possible(slot, spare, is_new_rack)
        {}
    }
    placement.relieve_full_disks();
    placement.even_out(Role::Replica, |slot, from, to| Some(slot.replicas_copied(from, to)));
    placement.even_out(Role::Leader, |slot, from, to| Some(slot.leader_changes(from, to)));
    Ok(placement.reassignments())
}

fn rebalance_leaders(cluster: &Metadata, usage: &Usage) -> Vec<Reassignment> {
    let mut placement = Placement::new(cluster, usage, &cluster.topics, &[]);
    placement.even_out(Role::Leader, |slot, from, to| {
        slot.in_sync.contains(&to).then(|| slot.leader_changes(from, to))
    });
    placement.reassignments()
}

fn drain(cluster: &Metadata, usage: &Usage, leaving: &[NodeId]) -> Result<Vec<Reassignment>> {
    let mut placement = Placement::new(cluster, usage, &cluster.topics, leaving);
    for index in placement.largest_first() {
        for broker in placement.slots[index].before.clone() {
            if leaving.contains(&placement.brokers[broker].id) {
                let Partition { id, replicas, .. } = placement.slots[index].partition;
                let (count, topic) = (replicas.len(), &id.topic);
                placement.replace(index, broker).map_err(|shortage| match shortage {
                    Shortage::Space => no_room(id, usage),
                    Shortage::Brokers => Error::Invalid(format!(
                        "{id} has {count} replicas, and too few live, uncordoned brokers would \
                         remain to hold them. Add a broker, or lower the replication factor of \
                         topic {topic}"
                    )),
                })?;
            }
        }
    }
    placement.even_out(Role::Replica, |slot, from, to| {
        (slot.replicas_copied(from, to) <= 0).then_some(0)
    });
    placement
        .even_out(Role::Leader, |slot, from, to| (slot.leader_changes(from, to) <= 0).then_some(0));
    Ok(placement.reassignments())
}

/// A partition that has no other in-sync replica keeps its leader.
fn drain_leaders(cluster: &Metadata, usage: &Usage, leaving: &[NodeId]) -> Vec<Reassignment> {
    let mut placement = Placement::new(cluster, usage, &cluster.topics, leaving);
    for index in 0..placement.slots.len() {
        let slot = &placement.slots[index];
        let first = slot.now.first().filter(|it| leaving.contains(&placement.brokers[**it].id));
        let able = slot.in_sync.iter().filter(|broker| placement.brokers[**broker].is_open);
        let next = able.min_by_key(|broker| placement.count(Role::Leader, **broker));
        if let Some((&from, &to)) = first.zip(next.filter(|it| slot.now.contains(it))) {
            placement.pass_role(Role::Leader, index, from, to);
        }
    }
    placement.even_out(Role::Leader, |slot, from, to| {
        (slot.in_sync.contains(&to) && slot.leader_changes(from, to) <= 0).then_some(0)
    });
    placement.reassignments()
}

fn no_room(id: &TopicPartition, usage: &Usage) -> Error {
    Error::Invalid(format!(
        "{id} takes {}, and no broker that could hold it would have that much room. Add a broker \
         or a disk, or free some space",
        show_size(usage.weight(id).bytes)
    ))
}

fn set_replication_factor(
    cluster: &Metadata,
    usage: &Usage,
    name: &str,
    count: usize,
) -> Result<Vec<Reassignment>> {
    let topic = cluster.topic(name).ok_or_else(|| Error::NoSuchTopic(name.into()))?;
    if count == 0 {
        return Err(Error::Invalid("a topic needs at least one replica".into()));
    }
    let mut placement = Placement::new(cluster, usage, std::slice::from_ref(topic), &[]);
    for slot in placement.largest_first() {
        while placement.slots[slot].now.len() > count
            && let Some(spare) = placement.least_needed(slot, |_| true)
        {
            placement.remove(slot, spare);
        }
        while placement.slots[slot].now.len() < count {
            placement.add(slot).map_err(|shortage| match shortage {
                Shortage::Space => no_room(&topic.partitions[slot].id, usage),
                Shortage::Brokers => Error::Invalid(format!(
                    "{count} replicas need {count} brokers, and the cluster has {} live and \
                     uncordoned",
                    placement.open_brokers().len()
                )),
            })?;
        }
    }
    placement.even_out(Role::Replica, |slot, from, to| {
        let is_free = !slot.before.contains(&from) || slot.in_sync.contains(&to);
        (is_free && slot.leader != Some(from)).then_some(0)
    });
    Ok(placement.reassignments())
}
