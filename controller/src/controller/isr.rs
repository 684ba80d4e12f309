//! ISR changes that brokers request. A change applies only to the exact partition state that its
//! leader saw, and admits a broker only in the epoch in which it fetched (KIP-841, KIP-903).

use penstock_core::metadata::Nodes;
use penstock_core::{BrokerEpoch, ErrorCode, NodeId, PartitionId};
use tracing::{info, warn};

use super::cordon;
use super::delta::MetadataDelta;
use super::partition_change::{PartitionChange, without};
use crate::{IsrChange, IsrOutcome, Outcome};

/// How many of one request's changes are logged individually.
const LOGGED_CHANGES: usize = 10;

fn is_current(delta: &MetadataDelta, node: NodeId, epoch: BrokerEpoch) -> bool {
    delta.image().brokers.get(&node).is_some_and(|broker| broker.epoch == epoch)
}

pub(super) fn alter(
    delta: &mut MetadataDelta,
    leader: NodeId,
    epoch: BrokerEpoch,
    changes: &[IsrChange],
) -> Vec<IsrOutcome> {
    if !is_current(delta, leader, epoch) {
        return vec![IsrOutcome::Refused(ErrorCode::StaleBrokerEpoch); changes.len()];
    }
    let mut applied = 0;
    let outcomes = changes.iter().map(|change| {
        let alter = |edit: &mut PartitionChange| {
            let before = edit.next.isr.clone();
            alter_one(edit, leader, change)?;
            applied += 1;
            if applied <= LOGGED_CHANGES {
                explain(edit, leader, &before);
            }
            Ok(())
        };
        match delta.edit(change.partition, alter) {
            Some(Ok(())) => IsrOutcome::Applied,
            Some(Err(code)) => IsrOutcome::Refused(code),
            None => IsrOutcome::Refused(ErrorCode::UnknownTopicId),
        }
    });
    let outcomes = outcomes.collect();
    if applied > LOGGED_CHANGES {
        info!("leader {leader} changes the ISR of {} more partitions", applied - LOGGED_CHANGES);
    }
    outcomes
}

fn explain(edit: &PartitionChange, leader: NodeId, before: &[NodeId]) {
    let isr = &edit.next.isr;
    match &without(before, isr)[..] {
        [] => info!("the ISR of {edit} grows from {before:?} to {isr:?}"),
        left => warn!(
            "the ISR of {edit} shrinks to {isr:?}: {left:?} did not catch up with leader {leader} \
             within replica.lag.time.max.ms"
        ),
    }
}

fn alter_one(
    edit: &mut PartitionChange,
    leader: NodeId,
    change: &IsrChange,
) -> Result<(), ErrorCode> {
    if change.leader_epoch != edit.next.leader_epoch {
        return Err(ErrorCode::FencedLeaderEpoch);
    }
    if edit.next.leader != Some(leader) {
        return Err(ErrorCode::InvalidRequest);
    }
    if change.partition_epoch != edit.next.partition_epoch {
        return Err(ErrorCode::InvalidUpdateVersion);
    }
    edit.bump_partition_epoch();
    let proposed = |node: &NodeId| change.isr.iter().any(|(member, _)| member == node);
    let isr: Nodes = edit.next.replicas.iter().copied().filter(proposed).collect();
    if isr.len() != change.isr.len() || !isr.contains(&leader) {
        return Err(ErrorCode::InvalidRequest);
    }
    let may_join = |(node, epoch): &(NodeId, BrokerEpoch)| {
        edit.next.isr.contains(node)
            || edit.image.brokers.get(node).is_some_and(|it| !it.fenced && it.epoch == *epoch)
    };
    if !change.isr.iter().all(may_join) {
        return Err(ErrorCode::IneligibleReplica);
    }
    edit.set_isr(isr);
    cordon::relieve_leader(edit);
    Ok(())
}

pub(super) fn replica_failed(
    delta: &mut MetadataDelta,
    node: NodeId,
    epoch: BrokerEpoch,
    partitions: &[PartitionId],
) -> Outcome {
    if !is_current(delta, node, epoch) {
        let message = format!("Epoch {epoch} is not the current one of broker {node}.");
        return Err(ErrorCode::StaleBrokerEpoch.because(message));
    }
    for partition in partitions {
        delta.edit(*partition, |edit| {
            if !edit.next.replicas.contains(&node) {
                return;
            }
            warn!("broker {node} leaves the ISR and the ELR of {edit}: its log cannot be used");
            // The log is about to be set aside, so earlier fetches must not readmit the replica.
            edit.bump_leader_epoch();
            edit.remove_from_elr(&[node]);
            if !edit.next.damaged.contains(&node) {
                edit.next.damaged.push(node);
            }
        });
    }
    Ok(())
}

/// Applies `react` to each partition that a broker reports, unless the broker's epoch is stale.
pub(super) fn on_report(
    delta: &mut MetadataDelta,
    (node, epoch): (NodeId, BrokerEpoch),
    partitions: &[PartitionId],
    react: fn(&mut PartitionChange, NodeId),
) {
    if is_current(delta, node, epoch) {
        partitions.iter().for_each(|id| _ = delta.edit(*id, |edit| react(edit, node)));
    }
}

/// Moves leadership from a leader with damage or overdue I/O to the next replica in the ISR, where
/// the old leader stays. Rotating in order eventually reaches a healthy replica.
pub(super) fn replica_damaged(edit: &mut PartitionChange, node: NodeId) {
    let (isr, is_leader) = (&edit.next.isr, edit.next.leader == Some(node));
    let mut later = isr.iter().chain(isr).skip_while(|member| **member != node);
    let next = later.find(|member| **member != node && edit.can_lead(**member)).copied();
    if let Some(next) = next.filter(|_| is_leader) {
        warn!("broker {next} takes over {edit}: broker {node} cannot serve all of its log");
        edit.next.leader = Some(next);
    }
}

/// Removes an unwritable replica from the ISR and from leadership, if the other replicas still
/// satisfy `min.insync.replicas`.
pub(super) fn replica_unwritable(edit: &mut PartitionChange, node: NodeId) {
    let isr = &edit.next.isr;
    if isr.contains(&node) && isr.len() > edit.image.min_isr(edit.topic, &edit.next) {
        warn!("broker {node} leaves the ISR of {edit}: it cannot write or read its log");
        edit.leave_isr(&[node]);
    }
}
