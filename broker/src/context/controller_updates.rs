//! Gathers what a turn's replicas have to tell the controller, and sends it at the end of the turn.

use penstock_controller::{IsrChange, LinkCommit, RemoteCommit, Request};
use penstock_core::{LeaderEpoch, Millis, PartitionId};

use super::Context;
use crate::message::{ControlMessage, ControllerReplyTo};

/// The controller takes this many ISR changes in one request.
const ISR_CHANGES_PER_REQUEST: usize = 2000;

#[derive(Default)]
pub(crate) struct ControllerUpdates {
    pub isr_changes: Vec<IsrChange>,
    pub failed: Vec<PartitionId>,
    pub unwritable: Vec<PartitionId>,
    pub damaged: Vec<PartitionId>,
    /// Partitions whose logs have a later leader epoch than the metadata, with that epoch.
    pub later_epochs: Vec<(PartitionId, LeaderEpoch)>,
    pub remote_commits: Vec<RemoteCommit>,
    pub link_commits: Vec<LinkCommit>,
}

impl Context {
    pub fn tell_controller(&mut self) {
        let Self { view, out, for_controller: updates, .. } = self;
        let Some(broker_epoch) = view.status.broker_epoch else { return };
        let mut send = |reply_to, request| {
            out.tell_control(ControlMessage::Request {
                reply_to,
                request,
                timeout_ms: Millis::MAX,
            });
        };
        for changes in std::mem::take(&mut updates.isr_changes).chunks(ISR_CHANGES_PER_REQUEST) {
            let epochs = changes.iter().map(|change| (change.partition, change.partition_epoch));
            let request = Request::AlterPartition { broker_epoch, changes: changes.into() };
            send(ControllerReplyTo::Leaders(epochs.collect()), request);
        }
        let mut report = |request| send(ControllerReplyTo::Nobody, request);
        if let Some(partitions) = take_any(&mut updates.unwritable) {
            report(Request::ReplicaUnwritable { broker_epoch, partitions });
        }
        if let Some(epochs) = take_any(&mut updates.later_epochs) {
            report(Request::RaiseLeaderEpochs(epochs));
        }
        if let Some(commits) = take_any(&mut updates.remote_commits) {
            report(Request::CommitRemoteLogs(commits));
        }
        if let Some(commits) = take_any(&mut updates.link_commits) {
            report(Request::CommitLinkedLogs(commits));
        }
        if let Some(partitions) = take_any(&mut updates.damaged) {
            report(Request::ReplicaDamaged { broker_epoch, partitions });
        }
        if let Some(partitions) = take_any(&mut updates.failed) {
            report(Request::ReplicaFailed { broker_epoch, partitions });
        }
    }
}

fn take_any<T>(items: &mut Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then(|| std::mem::take(items))
}
