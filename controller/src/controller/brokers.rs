//! Registration, fencing and controlled shutdown of brokers. A fenced broker leads nothing and is
//! in no ISR. A new registration keeps its place in an ELR only after a clean shutdown.

use std::sync::Arc;

use penstock_core::metadata::{Broker, Partition, Record, Topic};
use penstock_core::sabotage::{self, Rule};
use penstock_core::{BrokerEpoch, ErrorCode, NodeId};
use tracing::{info, warn};

use super::cordon;
use super::delta::MetadataDelta;
use super::partition_change::without;
use crate::Outcome;

fn on(node: NodeId) -> impl Fn(&Topic, &Partition) -> bool {
    move |_, partition| partition.replicas.contains(&node)
}

/// Registers a broker. `clean_epoch` is the epoch of its last run, if that run shut down cleanly.
pub(super) fn register(
    delta: &mut MetadataDelta,
    mut broker: Broker,
    clean_epoch: Option<BrokerEpoch>,
) {
    let node = broker.id;
    let last_epoch = delta.image().brokers.get(&node).map(|last| last.epoch);
    let clean = last_epoch.is_some() && last_epoch == clean_epoch;
    broker.epoch = BrokerEpoch(delta.image().last_broker_epoch.0 + 1);
    let how = match last_epoch {
        None => "for the first time",
        Some(_) if clean => "after a clean shutdown",
        Some(_) => "after an unclean shutdown, so it leaves every ISR and ELR",
    };
    info!("broker {node} registers in epoch {} {how}", broker.epoch);
    delta.push(Record::Broker(Arc::new(broker)));
    let trusted = clean || sabotage::is_removed(Rule::UncleanRestart);
    delta.edit_all(on(node), |edit| {
        edit.next.damaged = without(&edit.next.damaged, &[node]);
        if trusted { edit.leave_isr(&[node]) } else { edit.remove_from_elr(&[node]) }
    });
}

pub(super) fn fence(delta: &mut MetadataDelta, node: NodeId, reason: &str) {
    if delta.image().is_active(node) {
        let changed = set_state(delta, node, true, false);
        warn!("fencing broker {node}, which changes {changed} partitions: {reason}");
    }
}

pub(super) fn begin_controlled_shutdown(delta: &mut MetadataDelta, node: NodeId) {
    let changed = set_state(delta, node, true, true);
    info!("broker {node} is shutting down: controlled shutdown changes {changed} partitions");
}

pub(super) fn unfence(delta: &mut MetadataDelta, node: NodeId) {
    let changed = set_state(delta, node, false, false);
    info!("unfencing broker {node}, which now leads {changed} partitions that had no leader");
}

fn set_state(delta: &mut MetadataDelta, node: NodeId, fenced: bool, shutting_down: bool) -> usize {
    let broker = Broker { fenced, shutting_down, ..Broker::clone(&delta.image().brokers[&node]) };
    delta.push(Record::Broker(Arc::new(broker)));
    delta.edit_all(on(node), |edit| edit.leave_isr(&[node]))
}

pub(super) fn unregister(delta: &mut MetadataDelta, node: NodeId) -> Outcome {
    if !delta.image().brokers.contains_key(&node) {
        let message = format!("Broker {node} is not registered.");
        return Err(ErrorCode::BrokerIdNotRegistered.because(message));
    }
    if delta.image().is_active(node) {
        let message = format!("Broker {node} is running. Stop it before unregistering it.");
        return Err(ErrorCode::InvalidRequest.because(message));
    }
    delta.push(Record::RemoveBroker(node));
    cordon::forget(delta, node);
    let changed = delta.edit_all(on(node), |edit| edit.remove_from_elr(&[node]));
    info!("broker {node} is unregistered on request, which changes {changed} partitions");
    Ok(())
}
