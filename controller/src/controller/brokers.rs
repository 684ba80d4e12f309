//! What a broker's coming and going does to the metadata. A fenced broker leads nothing and is in
//! no ISR, and a new registration inherits trust only from a run that stopped cleanly.

use std::sync::Arc;

use penstock_core::metadata::{Broker, Partition, Record, Topic};
use penstock_core::{BrokerEpoch, ErrorCode, NodeId};
use tracing::{info, warn};

use super::draft::Draft;
use super::edit::without;
use crate::Outcome;
use penstock_core::sabotage::{self, Rule};

fn on(node: NodeId) -> impl Fn(&Topic, &Partition) -> bool {
    move |_, partition| partition.replicas.contains(&node)
}

/// `clean_epoch` is the epoch of the broker's last run, if that ended cleanly.
pub(super) fn register(draft: &mut Draft, mut broker: Broker, clean_epoch: Option<BrokerEpoch>) {
    let node = broker.id;
    let last_epoch = draft.image().brokers.get(&node).map(|last| last.epoch);
    let clean = last_epoch.is_some() && last_epoch == clean_epoch;
    broker.epoch = BrokerEpoch(draft.image().last_broker_epoch.0 + 1);
    let how = match last_epoch {
        None => "for the first time",
        Some(_) if clean => "after a clean stop",
        Some(_) => "after an unclean stop, so its logs are not trusted until they are checked",
    };
    info!("broker {node} registers in epoch {} {how}", broker.epoch);
    draft.push(Record::Broker(Arc::new(broker)));
    let trusted = clean || sabotage::is_removed(Rule::UncleanRestart);
    draft.edit_all(on(node), |edit| {
        edit.next.damaged = without(&edit.next.damaged, &[node]);
        if trusted { edit.leave_isr(&[node]) } else { edit.distrust(&[node]) }
    });
}

pub(super) fn fence(draft: &mut Draft, node: NodeId, reason: &str) {
    if draft.image().is_active(node) {
        let changed = set_state(draft, node, true, false);
        warn!("fencing broker {node}, which changes {changed} partitions: {reason}");
    }
}

pub(super) fn let_leave(draft: &mut Draft, node: NodeId) {
    let changed = set_state(draft, node, true, true);
    info!("broker {node} is shutting down, and hands over its part in {changed} partitions");
}

pub(super) fn unfence(draft: &mut Draft, node: NodeId) {
    let changed = set_state(draft, node, false, false);
    info!("broker {node} is heard from again, and leads {changed} partitions that had no leader");
}

fn set_state(draft: &mut Draft, node: NodeId, fenced: bool, shutting_down: bool) -> usize {
    let broker = Broker { fenced, shutting_down, ..Broker::clone(&draft.image().brokers[&node]) };
    draft.push(Record::Broker(Arc::new(broker)));
    draft.edit_all(on(node), |edit| edit.leave_isr(&[node]))
}

pub(super) fn unregister(draft: &mut Draft, node: NodeId) -> Outcome {
    if !draft.image().brokers.contains_key(&node) {
        let message = format!("Broker {node} is not registered.");
        return Err(ErrorCode::BrokerIdNotRegistered.because(message));
    }
    if draft.image().is_active(node) {
        let message = format!("Broker {node} is running. Stop it before unregistering it.");
        return Err(ErrorCode::InvalidRequest.because(message));
    }
    draft.push(Record::RemoveBroker(node));
    let changed = draft.edit_all(on(node), |edit| edit.distrust(&[node]));
    info!("broker {node} is unregistered on request, which changes {changed} partitions");
    Ok(())
}
