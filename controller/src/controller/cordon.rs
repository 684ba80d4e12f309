//! Cordoned brokers. Such a broker gets no new replica, and leads a partition only while no other
//! in-sync replica can.

use std::sync::Arc;

use penstock_config::items;
use penstock_core::metadata::cordon::{check_cordoned, is_listed};
use penstock_core::metadata::{FeatureLevel, Image, Overrides, Partition, Record};
use penstock_core::protocol::{ALL_LOG_DIRS, CORDONED_LOG_DIRS};
use penstock_core::{ErrorCode, NodeId};
use tracing::info;

use super::delta::MetadataDelta;
use super::elections;
use super::partition_change::PartitionChange;
use crate::Outcome;

/// Checks the cordon in a broker's new dynamic configuration. A directory that was cordoned before
/// may stay in the list after it has left `log.dirs`.
pub(super) fn check_setting(image: &Image, node: NodeId, overrides: &Overrides) -> Outcome {
    let Some(cordoned) = overrides.get(CORDONED_LOG_DIRS) else { return Ok(()) };
    if image.level < FeatureLevel::V2 {
        return Err(ErrorCode::InvalidConfig.because(format!(
            "{CORDONED_LOG_DIRS} needs feature level 2. Upgrade every node, then run `penstock \
             cluster upgrade`."
        )));
    }
    let (before, log_dirs) = (image.cordoned_log_dirs(node), image.log_dirs(node).unwrap_or(""));
    let kept = items(before).filter(|it| *it != ALL_LOG_DIRS && !is_listed(log_dirs, it.as_ref()));
    let allowed = Vec::from_iter(items(log_dirs).chain(kept)).join(",");
    check_cordoned(cordoned, &allowed).map_err(|cause| ErrorCode::InvalidConfig.because(cause))
}

/// Fails if one of these brokers, which are to gain a replica, is cordoned.
pub(super) fn check_added(image: &Image, added: &[NodeId]) -> Outcome {
    added.iter().find(|node| image.is_cordoned(**node)).map_or(Ok(()), |node| {
        let message = format!("The assignment adds a replica to broker {node}, which is cordoned.");
        Err(ErrorCode::InvalidReplicaAssignment.because(message))
    })
}

/// Moves leaderships off each broker that has been cordoned since `before`, and back to each that
/// has been uncordoned.
pub(super) fn move_leaders(delta: &mut MetadataDelta, before: &Image) {
    let now = delta.image().clone();
    let has_changed = |node: &&NodeId| now.is_cordoned(**node) != before.is_cordoned(**node);
    for &node in now.brokers.keys().filter(has_changed) {
        if now.is_cordoned(node) {
            let moved = delta.edit_all(|_, it| it.leader == Some(node), relieve_leader);
            info!("broker {node} is cordoned, and hands over {moved} leaderships");
        } else {
            let is_wanted = |_: &_, it: &Partition| {
                now.preferred_leader(it) == Some(node)
                    || (it.isr.contains(&node) && it.leader.is_some_and(|it| now.is_cordoned(it)))
            };
            let moved = delta.edit_all(is_wanted, |edit| {
                elections::prefer(edit);
                relieve_leader(edit);
            });
            info!("broker {node} is uncordoned, and takes over {moved} leaderships");
        }
    }
}

/// Replaces a cordoned leader with an in-sync replica that is not cordoned, if there is one.
pub(super) fn relieve_leader(edit: &mut PartitionChange) {
    let Partition { replicas, isr, leader, .. } = &edit.next;
    if leader.is_some_and(|leader| edit.image.is_cordoned(leader)) {
        let may_lead = |node: &NodeId| {
            isr.contains(node) && edit.can_lead(*node) && !edit.image.is_cordoned(*node)
        };
        edit.next.leader = replicas.iter().copied().find(may_lead).or(*leader);
    }
}

/// Drops the cordon of an unregistered broker, so that a new broker with its id takes replicas.
pub(super) fn forget(delta: &mut MetadataDelta, node: NodeId) {
    let mut overrides = delta.image().broker_overrides.get(&node).cloned().unwrap_or_default();
    if Arc::make_mut(&mut overrides).remove(CORDONED_LOG_DIRS).is_some() {
        delta.push(Record::BrokerOverrides(node, overrides));
    }
}
