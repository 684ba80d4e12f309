//! Starting, changing and cancelling a partition's move. No replica is dropped while the partition
//! depends on it; the move ends by itself once the new replicas are in sync.

use penstock_core::metadata::{Image, Partition};
use penstock_core::{ErrorCode, NodeId};

use super::draft::Draft;
use super::edit::{Edit, without};
use super::policy::Policy;
use crate::{Outcome, Reassignment};

pub(super) fn alter(
    draft: &mut Draft,
    policy: &Policy,
    wanted: &Reassignment,
    allow_replication_factor_change: bool,
) -> Outcome {
    let id = draft.find(&wanted.partition)?;
    let outcome = draft.edit(id, |edit| match &wanted.target {
        Some(target) => start(edit, target, allow_replication_factor_change),
        None => cancel(edit, policy),
    });
    outcome.expect("the partition was just found")
}

/// Checks a list of replicas that a client chose.
pub(super) fn check_replicas(image: &Image, replicas: &[NodeId]) -> Outcome {
    let refuse = |why: String| Err(ErrorCode::InvalidReplicaAssignment.because(why));
    if replicas.is_empty() {
        return refuse("A partition needs at least one replica.".into());
    }
    for (position, node) in replicas.iter().enumerate() {
        if !image.brokers.contains_key(node) {
            return refuse(format!("The assignment names broker {node}, which is not registered."));
        }
        if replicas[..position].contains(node) {
            return refuse(format!("The assignment names broker {node} twice for one partition."));
        }
    }
    Ok(())
}

fn start(edit: &mut Edit, target: &[NodeId], allow_replication_factor_change: bool) -> Outcome {
    check_replicas(edit.image, target)?;
    let Partition { replicas, removing, .. } = &edit.next;
    let copies = without(replicas, removing).len();
    if !allow_replication_factor_change && target.len() != copies {
        return Err(ErrorCode::InvalidReplicationFactor.because(format!(
            "This would change the replication factor from {copies} to {}, which the request \
             does not allow.",
            target.len()
        )));
    }
    begin(edit, target);
    Ok(())
}

/// Starts a move to `target`, which must be distinct registered brokers.
pub(super) fn begin(edit: &mut Edit, target: &[NodeId]) {
    // A replica that an earlier move added may be leading by now, so it stays until the end as
    // both added and removed, and goes whether the move is completed or cancelled.
    let original = without(&edit.next.replicas, &edit.next.adding);
    let next = &mut edit.next;
    next.removing = without(&next.replicas, target);
    next.replicas = target.iter().chain(&next.removing).copied().collect();
    next.adding = without(&next.replicas, &original);
    tracing::info!("{edit} starts moving from brokers {original:?} to {target:?}");
}

fn cancel(edit: &mut Edit, policy: &Policy) -> Outcome {
    if !edit.next.is_reassigning() {
        let message = format!("{edit} is not being reassigned.");
        return Err(ErrorCode::NoReassignmentInProgress.because(message));
    }
    let Partition { isr, elr, last_known_elr, adding, .. } = &edit.next;
    let allows_unclean = policy.allows_unclean(edit.image, edit.topic);
    let complete = if isr.is_empty() { elr } else { isr };
    if without(complete, adding).is_empty() && !allows_unclean {
        return Err(ErrorCode::InvalidReplicaAssignment.because(format!(
            "None of the original replicas of {edit} is in sync, so cancelling could lose records."
        )));
    }
    // Records were acknowledged on the strength of the added copies.
    let holders = [&isr[..], elr, last_known_elr].concat();
    let factor = edit.next.replication_factor();
    let needed = edit.image.uncapped_min_isr(edit.topic, factor).min(factor);
    let kept = without(&holders, adding).len();
    if kept < needed.min(holders.len()) && !allows_unclean {
        return Err(ErrorCode::InvalidReplicaAssignment.because(format!(
            "Cancelling would leave {edit} with {kept} complete copies, and min.insync.replicas \
             asks {needed}. Wait for its original replicas to catch up, or move it elsewhere."
        )));
    }
    edit.end_reassignment(&adding.clone());
    tracing::info!("{edit} stays on brokers {:?}: its move is cancelled", edit.next.replicas);
    Ok(())
}
