//! The active controller, which turns requests and timeouts into metadata records. It lives for one
//! Raft term, so all state that must last longer is in the log.

mod access;
mod adoption;
mod brokers;
mod cluster_settings;
mod configs;
mod cordon;
mod create_partitions;
mod delta;
mod elections;
mod internal_topics;
mod isr;
mod links;
mod partition_change;
mod placement;
mod reassignment;
#[cfg(test)]
mod tests;
mod tiering;
mod topics;
mod transaction_version;
mod unclean_recovery;

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_config::ClusterConfig;
use penstock_core::access::Change;
use penstock_core::metadata::format::untagged;
use penstock_core::metadata::{Broker, FeatureLevel, Image, Overrides, Record};
use penstock_core::protocol::INTERNAL_TOPICS;
use penstock_core::{BrokerEpoch, ErrorCode, Millis, NodeId, PartitionId, ProducerId, Uuid};
use serde::{Deserialize, Serialize};

use self::cluster_settings::ClusterSettings;
use self::delta::MetadataDelta;
pub use self::topics::{MAX_PARTITIONS, check_topic_name};
use self::unclean_recovery::{Queries, UncleanRecoveries};
use crate::duplicate_id::DuplicateIdDetector;
use crate::recovery::LOST_PRODUCER_IDS;
use crate::{LogEnd, Outcome, Request, Response};

const PRODUCER_ID_BLOCK: u32 = 1000;
/// The least time that the previous active controller's broker gets to find the new controller.
const PREDECESSOR_GRACE_MS: Millis = 300;

/// One incarnation of a node: one run of its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Process {
    pub node: NodeId,
    pub incarnation: Uuid,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Registration {
    /// The broker. The controller fills in its epoch, and takes its settings from its `Hello`.
    #[serde(with = "untagged")]
    pub broker: Broker,
    /// The epoch of the registration that the broker sees under its id. The epoch keeps a late
    /// message from a dead process from displacing a live one.
    pub replaces: Option<BrokerEpoch>,
    /// The epoch of the broker's last run, if that run shut down cleanly.
    pub clean_epoch: Option<BrokerEpoch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BrokerHeartbeat {
    pub healthy: bool,
    pub leaving: bool,
    /// Whether the broker has seen its own fencing, and so knows which partitions it has lost.
    pub fenced: bool,
}

/// What the transport knows of the process that holds the current registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RegisteredProcess {
    Linked,
    Unlinked,
    Gone,
}

pub(crate) struct Controller {
    settings: ClusterSettings,
    delta: MetadataDelta,
    rng: fastrand::Rng,
    /// When each unfenced broker last sent a healthy heartbeat.
    heard_at: BTreeMap<NodeId, Millis>,
    duplicate_ids: DuplicateIdDetector<Uuid>,
    recoveries: UncleanRecoveries,
    rebalance_at: Option<Millis>,
}

impl Controller {
    /// Creates the controller for a new term. `own_file` has this node's cluster-wide settings.
    /// `predecessor` is the previous active controller, and when Raft last heard from it.
    pub fn new(
        own_file: Overrides,
        image: &Image,
        predecessor: Option<(NodeId, Millis)>,
        mut rng: fastrand::Rng,
        now: Millis,
    ) -> Self {
        let mut delta = MetadataDelta::new(image.clone());
        let mut settings = ClusterSettings::new(own_file);
        if image.metadata_log_id == Uuid::ZERO {
            delta.push(Record::MetadataLogId(Uuid::random(&mut rng)));
        }
        settings.record(&mut delta);
        configs::clear_stale_elrs(&mut delta, image);
        let ClusterConfig { session_ms, rebalance_ms, .. } = settings.effective;
        let earliest = (now + PREDECESSOR_GRACE_MS).saturating_sub(session_ms);
        let active = image.brokers.keys().filter(|node| image.is_active(**node));
        let heard_at = active.map(|node| match predecessor {
            Some((last, at)) if last == *node => (*node, at.max(earliest)),
            _ => (*node, now),
        });
        Self {
            settings,
            delta,
            rng,
            heard_at: heard_at.collect(),
            duplicate_ids: DuplicateIdDetector::new(session_ms),
            recoveries: UncleanRecoveries::new(image, now),
            rebalance_at: rebalance_ms.map(|interval| now.saturating_add(interval)),
        }
    }

    /// Puts a new cluster's initial credentials in its first entry.
    pub fn bootstrap(&mut self, seed: &[Change]) {
        seed.iter().for_each(|change| access::push(&mut self.delta, change.clone()));
    }

    /// Raises the feature level to `level`, which every node must read. `settings_of` gives the
    /// cluster-wide settings in a broker's file, which level 1 does not store.
    pub fn raise_level(
        &mut self,
        level: FeatureLevel,
        settings_of: impl Fn(&Broker) -> Option<Overrides>,
        now: Millis,
    ) {
        let before = self.delta.image().clone();
        if level <= before.level {
            return;
        }
        tracing::info!("the cluster's feature level is now {level}");
        self.delta.push(Record::Level(level));
        for broker in before.brokers.values() {
            if let Some(file_settings) = settings_of(broker) {
                let broker = Broker { file_settings, ..Broker::clone(broker) };
                self.delta.push(Record::Broker(Arc::new(broker)));
            }
        }
        self.review_settings(&before, now);
    }

    /// Reacts to any change of the feature level or of the registered brokers since `before`.
    fn review_settings(&mut self, before: &Image, now: Millis) {
        let old = self.settings.effective;
        self.settings.record(&mut self.delta);
        let (new, image) = (self.settings.effective, self.delta.image());
        let is_raised = image.level > before.level;
        let has_grown = internal_topics::have_more_brokers(image, before);
        if new.session_ms != old.session_ms {
            self.duplicate_ids = DuplicateIdDetector::new(new.session_ms);
        }
        if new.rebalance_ms != old.rebalance_ms {
            self.rebalance_at = new.rebalance_ms.map(|interval| now.saturating_add(interval));
        }
        if is_raised || new.min_isr != old.min_isr {
            configs::clear_stale_elrs(&mut self.delta, before);
        }
        cordon::move_leaders(&mut self.delta, before);
        // Doing this on every restart would undo an operator's lowering of the replication factor.
        let has_new_factor = |it: &&str| new.replication_factor(it) != old.replication_factor(it);
        if is_raised || has_grown || INTERNAL_TOPICS.iter().any(has_new_factor) {
            internal_topics::replicate(&mut self.delta, &self.settings);
        }
    }

    /// Skips producer ids, for a log that seems restored from an older backup. The log's next ids
    /// may already be in partitions, where a new producer's first batch would pass for a retry.
    pub fn skip_producer_ids(&mut self) {
        let next = self.delta.image().next_producer_id;
        self.delta.push(Record::NextProducerId(next + LOST_PRODUCER_IDS));
    }

    /// The metadata as it will be once everything decided has committed.
    pub fn image(&self) -> &Image {
        self.delta.image()
    }

    pub fn has_records(&self) -> bool {
        self.delta.has_records()
    }

    /// Takes the records decided since the last call, to be proposed as the entry at `index`.
    pub fn take_records(&mut self, index: u64, now: Millis) -> Vec<Record> {
        let records = self.delta.take_records();
        self.recoveries.observe(&records, index, now);
        records
    }

    /// Handles a request. The response is valid only once all the records so far have committed.
    pub fn decide(&mut self, from: NodeId, request: Request, now: Millis) -> Outcome<Response> {
        let Self { delta, settings, rng, recoveries, .. } = self;
        Ok(match request {
            Request::CreateTopics { topics, validate_only } => {
                Response::Created(topics::create(delta, settings, rng, &topics, validate_only))
            }
            Request::DeleteTopics(all) => Response::Deleted(topics::delete(delta, settings, &all)),
            Request::CreatePartitions { topics, validate_only } => {
                Response::Each(create_partitions::grow(delta, rng, &topics, validate_only))
            }
            Request::AllocateProducerIds => {
                let first = delta.image().next_producer_id;
                delta.push(Record::NextProducerId(first + i64::from(PRODUCER_ID_BLOCK)));
                Response::ProducerIds { first: ProducerId(first), count: PRODUCER_ID_BLOCK }
            }
            Request::AlterPartition { broker_epoch, changes } => {
                Response::Isr(isr::alter(delta, from, broker_epoch, &changes))
            }
            Request::ReplicaFailed { broker_epoch, partitions } => {
                isr::replica_failed(delta, from, broker_epoch, &partitions)?;
                let is_replica = |id: &&PartitionId| {
                    delta.image().partition(**id).is_some_and(|it| it.1.replicas.contains(&from))
                };
                partitions.iter().filter(is_replica).for_each(|id| recoveries.restart(*id));
                Response::Done
            }
            Request::ReplicaUnwritable { broker_epoch, partitions } => {
                isr::on_report(delta, (from, broker_epoch), &partitions, isr::replica_unwritable);
                Response::Done
            }
            Request::ReplicaDamaged { broker_epoch, partitions } => {
                isr::on_report(delta, (from, broker_epoch), &partitions, isr::replica_damaged);
                Response::Done
            }
            Request::AlterConfigs { changes, validate_only } => {
                let before = delta.image().clone();
                let outcomes = configs::alter(delta, &changes, validate_only);
                if internal_topics::have_more_brokers(delta.image(), &before) {
                    internal_topics::replicate(delta, settings);
                }
                Response::Each(outcomes)
            }
            Request::AlterReassignments { reassignments, allow_replication_factor_change } => {
                let options = (allow_replication_factor_change, None);
                Response::Each(reassignment::alter(delta, settings, &reassignments, options))
            }
            Request::AlterThrottledReassignments {
                reassignments,
                allow_replication_factor_change,
                throttle,
            } => {
                let options = (allow_replication_factor_change, Some(throttle));
                Response::Each(reassignment::alter(delta, settings, &reassignments, options))
            }
            Request::ElectLeaders { election, partitions } => {
                Response::Elected(elections::elect_leaders(delta, recoveries, election, partitions))
            }
            Request::UnregisterBroker(node) => {
                let before = delta.image().clone();
                brokers::unregister(delta, node)?;
                self.heard_at.remove(&node);
                self.review_settings(&before, now);
                Response::Done
            }
            Request::RaiseLeaderEpochs(stored) => {
                let passes = |it: &(_, _)| elections::raise_leader_epoch(delta, from, it.0, it.1);
                if stored.into_iter().filter(passes).count() > 0 {
                    self.skip_producer_ids();
                }
                Response::Done
            }
            Request::AlterAccess(sets) => {
                Response::Each(sets.into_iter().map(|set| access::alter(delta, set)).collect())
            }
            Request::DeleteAcls(all) => Response::DeletedAcls(access::delete_acls(delta, &all)),
            Request::AdoptTopic { id, topic, wall_ms } => {
                Response::Created(vec![adoption::adopt(delta, rng, id, &topic, wall_ms)])
            }
            Request::SetTransactionVersion { version, allows_downgrade, validate_only } => {
                transaction_version::set(delta, version, allows_downgrade, validate_only)?;
                Response::Done
            }
            Request::RestoreTopic(topic, restoration) => {
                Response::Created(vec![topics::restore(delta, settings, rng, &topic, &restoration)])
            }
            Request::CommitRemoteLogs(commits) => {
                commits.into_iter().for_each(|commit| tiering::commit(delta, from, commit));
                Response::Done
            }
            Request::AlterLink(change) => links::alter(delta, *change).map(|()| Response::Done)?,
            Request::SyncLink(sync) => Response::Each(links::sync(delta, settings, rng, *sync)?),
            Request::CommitLinkedLogs(commits) => {
                commits.into_iter().for_each(|commit| links::commit(delta, from, commit));
                Response::Done
            }
            Request::DescribeQuorum
            | Request::RaiseLevel { .. }
            | Request::DescribeLevels
            | Request::ChangeVoters(_) => {
                return Err(ErrorCode::InvalidRequest.because("The control plane answers this."));
            }
        })
    }

    /// Registers a broker, unless its id may still be in use, in which case the broker retries. An
    /// error is the reason to reject the broker.
    pub fn register(
        &mut self,
        registration: Registration,
        registered: RegisteredProcess,
        now: Millis,
    ) -> Result<(), String> {
        let Registration { broker, replaces, clean_epoch } = registration;
        let node = broker.id;
        let last = self.delta.image().brokers.get(&node);
        if last.map(|last| last.epoch) != replaces
            || last.is_some_and(|last| last.incarnation == broker.incarnation)
        {
            return Ok(());
        }
        if let (Some(last), Some(heard_at)) = (last, self.heard_at.get(&node)) {
            // Two processes cannot listen at one address.
            let same_port =
                registered == RegisteredProcess::Unlinked && last.endpoints == broker.endpoints;
            if !(registered == RegisteredProcess::Gone || same_port || clean_epoch == replaces) {
                if self.duplicate_ids.is_duplicate(broker.incarnation, *heard_at, now) {
                    let at = last.inter_broker_endpoint().map(|it| format!(", at {it}"));
                    return Err(format!(
                        "another broker with node.id {node} is running{}; give each node its own id",
                        at.unwrap_or_default()
                    ));
                }
                return Ok(());
            }
        }
        let broker = Broker { fenced: false, shutting_down: false, ..broker };
        let before = self.delta.image().clone();
        brokers::register(&mut self.delta, broker, clean_epoch);
        self.heard_at.insert(node, now);
        self.review_settings(&before, now);
        Ok(())
    }

    fn registration(&self, process: Process) -> Option<&Broker> {
        let broker = self.delta.image().brokers.get(&process.node)?;
        (broker.incarnation == process.incarnation).then_some(broker)
    }

    /// Handles a heartbeat, and returns whether the process holds its node's registration.
    pub fn heartbeat(&mut self, from: Process, heartbeat: BrokerHeartbeat, now: Millis) -> bool {
        let Some(&Broker { fenced, shutting_down, .. }) = self.registration(from) else {
            return false;
        };
        if heartbeat.leaving && !shutting_down {
            brokers::begin_controlled_shutdown(&mut self.delta, from.node);
            self.heard_at.remove(&from.node);
        } else if heartbeat.healthy && !shutting_down && (heartbeat.fenced || !fenced) {
            if fenced {
                brokers::unfence(&mut self.delta, from.node);
            }
            self.heard_at.insert(from.node, now);
        }
        true
    }

    pub fn port_refused(&mut self, process: Process) {
        if self.registration(process).is_some() {
            self.fence(process.node, "its connection is gone and its port refuses connections");
        }
    }

    fn fence(&mut self, node: NodeId, reason: &str) {
        self.heard_at.remove(&node);
        brokers::fence(&mut self.delta, node, reason);
    }

    /// Handles a broker's log ends, which are as of the entry at `index`.
    pub fn log_ends(
        &mut self,
        from: Process,
        index: u64,
        ends: &[(PartitionId, LogEnd)],
        now: Millis,
    ) {
        if let Some(epoch) = self.registration(from).map(|broker| broker.epoch) {
            let source = (from.node, epoch, index);
            self.recoveries.on_log_ends(&mut self.delta, &self.settings, source, ends, now);
        }
    }

    /// Runs the timers that are due, and returns the logs to query on each broker.
    pub fn tick(&mut self, now: Millis) -> Queries {
        let ClusterConfig { session_ms, rebalance_ms, .. } = self.settings.effective;
        while let Some((&node, at)) = self.heard_at.iter().find(|it| now >= it.1 + session_ms) {
            let reason = format!("it has not reported itself healthy for {} ms", now - at);
            self.fence(node, &reason);
        }
        if self.rebalance_at.is_some_and(|at| now >= at) {
            elections::restore_preferred_leaders(&mut self.delta);
            self.rebalance_at = rebalance_ms.map(|every| now.saturating_add(every));
        }
        self.recoveries.tick(&mut self.delta, &self.settings, now)
    }

    pub fn deadline(&self) -> Option<Millis> {
        let expiry = self.heard_at.values().min().map(|at| at + self.settings.effective.session_ms);
        [expiry, self.rebalance_at, self.recoveries.deadline()].into_iter().flatten().min()
    }
}
