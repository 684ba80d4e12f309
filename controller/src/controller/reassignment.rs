//! Starting, changing and cancelling a partition reassignment. No replica is dropped while the
//! partition depends on it. A reassignment completes by itself once the new replicas are in sync.

use std::num::NonZeroU64;

use penstock_core::metadata::{Image, Partition};
use penstock_core::{ErrorCode, NodeId};

use super::cluster_settings::ClusterSettings;
use super::cordon;
use super::delta::MetadataDelta;
use super::partition_change::{PartitionChange, without};
use crate::{Outcome, Reassignment};

/// Without a `throttle`, a reassignment that replaces another keeps that one's throttle.
pub(super) fn alter(
    delta: &mut MetadataDelta,
    settings: &ClusterSettings,
    reassignments: &[Reassignment],
    (may_change_factor, throttle): (bool, Option<NonZeroU64>),
) -> Vec<Outcome> {
    let alter_one = |wanted: &Reassignment| {
        let id = delta.find(&wanted.partition)?;
        let outcome = delta.edit(id, |edit| {
            let Some(target) = &wanted.target else { return cancel(edit, settings) };
            start(edit, target, may_change_factor)?;
            edit.next.throttle = throttle.or(edit.next.throttle);
            Ok(())
        });
        outcome.expect("the partition was just found")
    };
    reassignments.iter().map(alter_one).collect()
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

fn start(edit: &mut PartitionChange, target: &[NodeId], may_change_factor: bool) -> Outcome {
    check_replicas(edit.image, target)?;
    let Partition { replicas, removing, .. } = &edit.next;
    cordon::check_added(edit.image, &without(target, replicas))?;
    let replication_factor = without(replicas, removing).len();
    if !may_change_factor && target.len() != replication_factor {
        return Err(ErrorCode::InvalidReplicationFactor.because(format!(
            "This would change the replication factor from {replication_factor} to {}, which the request \
             does not allow.",
            target.len()
        )));
    }
    begin(edit, target);
    Ok(())
}

/// Starts a reassignment to `target`, which must be distinct registered brokers.
pub(super) fn begin(edit: &mut PartitionChange, target: &[NodeId]) {
    // A replica that an earlier reassignment added may be the leader by now. It stays until the end
    // as both adding and removing, and is dropped on completion or cancellation.
    let original = without(&edit.next.replicas, &edit.next.adding);
    let next = &mut edit.next;
    next.removing = without(&next.replicas, target);
    next.replicas = target.iter().chain(&next.removing).copied().collect();
    next.adding = without(&next.replicas, &original);
    tracing::info!("{edit} starts a reassignment from brokers {original:?} to {target:?}");
}

fn cancel(edit: &mut PartitionChange, settings: &ClusterSettings) -> Outcome {
    if !edit.next.is_reassigning() {
        let message = format!("{edit} is not being reassigned.");
        return Err(ErrorCode::NoReassignmentInProgress.because(message));
    }
    let Partition { isr, elr, last_known_elr, adding, .. } = &edit.next;
    let allows_unclean = settings.allows_unclean(edit.image, edit.topic);
    let complete = if isr.is_empty() { elr } else { isr };
    if without(complete, adding).is_empty() && !allows_unclean {
        return Err(ErrorCode::InvalidReplicaAssignment.because(format!(
            "None of the original replicas of {edit} is in sync, so cancelling could lose records."
        )));
    }
    // Records may have been acknowledged because the added replicas had them.
    let complete_replicas = [&isr[..], elr, last_known_elr].concat();
    let factor = edit.next.replication_factor();
    let needed = edit.image.uncapped_min_isr(edit.topic, factor).min(factor);
    let kept = without(&complete_replicas, adding).len();
    if kept < needed.min(complete_replicas.len()) && !allows_unclean {
        return Err(ErrorCode::InvalidReplicaAssignment.because(format!(
            "Cancelling would leave {edit} with {kept} complete replicas, and min.insync.replicas \
             asks {needed}. Wait for its original replicas to catch up, or reassign it."
        )));
    }
    edit.end_reassignment(&adding.clone());
    let replicas = &edit.next.replicas;
    tracing::info!("{edit} stays on brokers {replicas:?}: its reassignment is cancelled");
    Ok(())
}
