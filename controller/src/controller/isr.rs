//! ISR changes that brokers ask for. One is applied only against the very state that its leader
//! saw, and admits only the run of a broker that did the fetching (KIP-841, KIP-903).

use penstock_core::metadata::Nodes;
use penstock_core::{BrokerEpoch, ErrorCode, NodeId, PartitionId};

use super::draft::Draft;
use super::edit::{Edit, without};
use crate::{IsrChange, IsrOutcome, Outcome};

/// Of one request's changes, this many get a line of their own.
const LOGGED_CHANGES: usize = 10;

fn is_current(draft: &Draft, node: NodeId, epoch: BrokerEpoch) -> bool {
    draft.image().brokers.get(&node).is_some_and(|broker| broker.epoch == epoch)
}

pub(super) fn alter(
    draft: &mut Draft,
    leader: NodeId,
    epoch: BrokerEpoch,
    changes: &[IsrChange],
) -> Vec<IsrOutcome> {
    if !is_current(draft, leader, epoch) {
        return vec![IsrOutcome::Refused(ErrorCode::StaleBrokerEpoch); changes.len()];
    }
    let mut applied = 0;
    let outcomes = changes.iter().map(|change| {
        let alter = |edit: &mut Edit| {
            let before = edit.next.isr.clone();
            alter_one(edit, leader, change)?;
            applied += 1;
            if applied <= LOGGED_CHANGES {
                explain(edit, leader, &before);
            }
            Ok(())
        };
        match draft.edit(change.partition, alter) {
            Some(Ok(())) => IsrOutcome::Applied,
            Some(Err(code)) => IsrOutcome::Refused(code),
            None => IsrOutcome::Refused(ErrorCode::UnknownTopicId),
        }
    });
    let outcomes = outcomes.collect();
    if applied > LOGGED_CHANGES {
        tracing::info!(
            "leader {leader} changes the ISR of {} more partitions",
            applied - LOGGED_CHANGES
        );
    }
    outcomes
}

fn explain(edit: &Edit, leader: NodeId, before: &[NodeId]) {
    let isr = &edit.next.isr;
    match &without(before, isr)[..] {
        [] => tracing::info!("the ISR of {edit} grows from {before:?} to {isr:?}"),
        left => tracing::warn!(
            "the ISR of {edit} shrinks to {isr:?}: {left:?} did not catch up with leader {leader} \
             within replica.lag.time.max.ms"
        ),
    }
}

fn alter_one(edit: &mut Edit, leader: NodeId, change: &IsrChange) -> Result<(), ErrorCode> {
    if change.leader_epoch != edit.next.leader_epoch {
        return Err(ErrorCode::FencedLeaderEpoch);
    }
    if edit.next.leader != Some(leader) {
        return Err(ErrorCode::InvalidRequest);
    }
    if change.partition_epoch != edit.next.partition_epoch {
        return Err(ErrorCode::InvalidUpdateVersion);
    }
    edit.void_proposals();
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
    Ok(())
}

pub(super) fn replica_failed(
    draft: &mut Draft,
    node: NodeId,
    epoch: BrokerEpoch,
    partitions: &[PartitionId],
) -> Outcome {
    if !is_current(draft, node, epoch) {
        let message = format!("Epoch {epoch} is not the current one of broker {node}.");
        return Err(ErrorCode::StaleBrokerEpoch.because(message));
    }
    for partition in partitions {
        draft.edit(*partition, |edit| {
            if !edit.next.replicas.contains(&node) {
                return;
            }
            tracing::warn!("broker {node} gives up its part in {edit}: its log cannot be used");
            // Its log is about to be set aside, so its earlier fetches must not admit it again.
            edit.void_fetches();
            edit.distrust(&[node]);
            if !edit.next.damaged.contains(&node) {
                edit.next.damaged.push(node);
            }
        });
    }
    Ok(())
}

/// A damaged leader hands over to the next replica in the ISR, and stays in the ISR itself. Going
/// round in order brings the lead to an intact replica in the end.
pub(super) fn replica_damaged(
    draft: &mut Draft,
    node: NodeId,
    epoch: BrokerEpoch,
    partitions: &[PartitionId],
) {
    if !is_current(draft, node, epoch) {
        return;
    }
    for partition in partitions {
        draft.edit(*partition, |edit| {
            let (isr, is_leader) = (&edit.next.isr, edit.next.leader == Some(node));
            let mut later = isr.iter().chain(isr).skip_while(|member| **member != node);
            let next = later.find(|member| **member != node && edit.can_lead(**member)).copied();
            if let Some(next) = next.filter(|_| is_leader) {
                tracing::warn!(
                    "broker {next} takes over {edit}: broker {node} has damaged records"
                );
                edit.next.leader = Some(next);
            }
        });
    }
}

/// The replica leaves the ISR, and the lead, where that lets the others go on taking writes.
pub(super) fn replica_unwritable(
    draft: &mut Draft,
    node: NodeId,
    epoch: BrokerEpoch,
    partitions: &[PartitionId],
) {
    if !is_current(draft, node, epoch) {
        return;
    }
    for partition in partitions {
        draft.edit(*partition, |edit| {
            let isr = &edit.next.isr;
            if isr.contains(&node) && isr.len() > edit.image.min_isr(edit.topic, &edit.next) {
                tracing::warn!(
                    "broker {node} leaves the ISR of {edit}: it cannot write or read its log"
                );
                edit.leave_isr(&[node]);
            }
        });
    }
}
