//! The active controller. It turns requests and the passing of time into records, and lives for
//! one Raft term: all that must outlast it is in the log.

mod access;
mod brokers;
mod configs;
mod draft;
mod edit;
mod elections;
mod growth;
mod internal_topics;
mod isr;
mod placement;
mod policy;
mod reassignment;
mod survey;
#[cfg(test)]
mod tests;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_config::ClusterConfig;
use penstock_core::access::Change;
use penstock_core::metadata::Overrides;
use penstock_core::metadata::format::untagged;
use penstock_core::metadata::{Broker, FeatureLevel, Image, Record};
use penstock_core::protocol::INTERNAL_TOPICS;
use penstock_core::{BrokerEpoch, ErrorCode, Millis, NodeId, PartitionId, ProducerId, Uuid};
use serde::{Deserialize, Serialize};

use self::draft::Draft;
use self::policy::Policy;
use self::survey::{Queries, Surveys};
pub use self::topics::{MAX_PARTITIONS, check_topic_name};
use crate::contest::Contests;
use crate::{LogEnd, Outcome, Request, Response};

const PRODUCER_ID_BLOCK: u32 = 1000;
/// More producer ids than a cluster gives out between two copies of its metadata.
const LOST_PRODUCER_IDS: i64 = 1 << 32;
/// The least time that a predecessor gets to find the new controller.
const PREDECESSOR_GRACE_MS: Millis = 300;

/// One run of one node's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Process {
    pub node: NodeId,
    pub incarnation: Uuid,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Registration {
    /// Its epoch is the controller's to fill in, and its settings come from its greeting.
    #[serde(with = "untagged")]
    pub broker: Broker,
    /// The registration that the broker sees under its id. Naming it keeps a late message from a
    /// dead run from displacing a live one.
    pub replaces: Option<BrokerEpoch>,
    /// The epoch of its last run, if that ended cleanly.
    pub clean_epoch: Option<BrokerEpoch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pulse {
    pub healthy: bool,
    pub leaving: bool,
    /// It has seen its fencing, and so knows what it has lost.
    pub fenced: bool,
}

/// What the transport knows of the process that holds a registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    Linked,
    Unlinked,
    Gone,
}

pub(crate) struct Controller {
    policy: Policy,
    draft: Draft,
    rng: fastrand::Rng,
    /// When each unfenced broker last vouched for itself.
    heard_at: BTreeMap<NodeId, Millis>,
    contests: Contests<Uuid>,
    surveys: Surveys,
    rebalance_at: Option<Millis>,
}

impl Controller {
    /// `own_file` has the cluster-wide settings of this node. `predecessor` is the last active
    /// controller, and when Raft last heard from it.
    pub fn new(
        own_file: Overrides,
        image: &Image,
        predecessor: Option<(NodeId, Millis)>,
        mut rng: fastrand::Rng,
        now: Millis,
    ) -> Self {
        let (mut draft, mut policy) = (Draft::new(image.clone()), Policy::new(own_file));
        if image.metadata_log_id == Uuid::ZERO {
            draft.push(Record::MetadataLogId(Uuid::random(&mut rng)));
        }
        policy.record(&mut draft);
        configs::review_eligibility(&mut draft, image);
        let ClusterConfig { session_ms, rebalance_ms, .. } = policy.in_force;
        let earliest = (now + PREDECESSOR_GRACE_MS).saturating_sub(session_ms);
        let active = image.brokers.keys().filter(|node| image.is_active(**node));
        let heard_at = active.map(|node| match predecessor {
            Some((last, at)) if last == *node => (*node, at.max(earliest)),
            _ => (*node, now),
        });
        Self {
            policy,
            draft,
            rng,
            heard_at: heard_at.collect(),
            contests: Contests::new(session_ms),
            surveys: Surveys::new(image, now),
            rebalance_at: rebalance_ms.map(|interval| now.saturating_add(interval)),
        }
    }

    /// Puts what a new cluster starts with in its first entry.
    pub fn bootstrap(&mut self, seed: &[Change]) {
        seed.iter().for_each(|change| access::push(&mut self.draft, change.clone()));
    }

    /// Every node must read `level`. `settings_of` gives the cluster-wide settings in a broker's
    /// file, which level 1 has no room for.
    pub fn raise_level(
        &mut self,
        level: FeatureLevel,
        settings_of: impl Fn(&Broker) -> Option<Overrides>,
        now: Millis,
    ) {
        let before = self.draft.image().clone();
        if level <= before.level {
            return;
        }
        tracing::info!("the cluster's feature level is now {level}");
        self.draft.push(Record::Level(level));
        for broker in before.brokers.values() {
            if let Some(file_settings) = settings_of(broker) {
                let broker = Broker { file_settings, ..Broker::clone(broker) };
                self.draft.push(Record::Broker(Arc::new(broker)));
            }
        }
        self.review_settings(&before, now);
    }

    /// Acts on a change, since `before`, of the level or of the registered brokers.
    fn review_settings(&mut self, before: &Image, now: Millis) {
        let old = self.policy.in_force;
        self.policy.record(&mut self.draft);
        let (new, image) = (self.policy.in_force, self.draft.image());
        let is_raised = image.level > before.level;
        let has_grown = image.brokers.len() > before.brokers.len();
        if new.session_ms != old.session_ms {
            self.contests = Contests::new(new.session_ms);
        }
        if new.rebalance_ms != old.rebalance_ms {
            self.rebalance_at = new.rebalance_ms.map(|interval| now.saturating_add(interval));
        }
        if is_raised || new.min_isr != old.min_isr {
            configs::review_eligibility(&mut self.draft, before);
        }
        // Not on every restart, which would undo an operator's shrinking of these topics.
        let has_new_factor =
            |name: &&str| new.replication_factor(name) != old.replication_factor(name);
        if is_raised || has_grown || INTERNAL_TOPICS.iter().any(has_new_factor) {
            internal_topics::replicate(&mut self.draft, &self.policy);
        }
    }

    /// For when the log shows signs of being an older copy. The ids that it has yet to give out may
    /// be in partitions already, where a new producer's first batch would pass for a retry.
    pub fn skip_producer_ids(&mut self) {
        let next = self.draft.image().next_producer_id;
        self.draft.push(Record::NextProducerId(next + LOST_PRODUCER_IDS));
    }

    /// The metadata as it will be once everything decided has committed.
    pub fn image(&self) -> &Image {
        self.draft.image()
    }

    pub fn has_records(&self) -> bool {
        self.draft.has_records()
    }

    /// What was decided since the last call, to be proposed as the entry at `index`.
    pub fn take_records(&mut self, index: u64, now: Millis) -> Vec<Record> {
        let records = self.draft.take_records();
        self.surveys.observe(&records, index, now);
        records
    }

    /// The answer holds only once the records so far have committed.
    pub fn decide(&mut self, from: NodeId, request: Request, now: Millis) -> Outcome<Response> {
        let Self { draft, policy, rng, surveys, .. } = self;
        Ok(match request {
            Request::CreateTopics { topics, validate_only } => {
                Response::Created(topics::create(draft, policy, rng, &topics, validate_only))
            }
            Request::DeleteTopics(named) => {
                Response::Deleted(topics::delete(draft, policy, &named))
            }
            Request::CreatePartitions { topics, validate_only } => {
                Response::Each(growth::grow(draft, rng, &topics, validate_only))
            }
            Request::AllocateProducerIds => {
                let first = draft.image().next_producer_id;
                draft.push(Record::NextProducerId(first + i64::from(PRODUCER_ID_BLOCK)));
                Response::ProducerIds { first: ProducerId(first), count: PRODUCER_ID_BLOCK }
            }
            Request::AlterIsr { broker_epoch, changes } => {
                Response::Isr(isr::alter(draft, from, broker_epoch, &changes))
            }
            Request::ReplicaFailed { broker_epoch, partitions } => {
                isr::replica_failed(draft, from, broker_epoch, &partitions)?;
                let is_replica = |id: &&PartitionId| {
                    draft.image().partition(**id).is_some_and(|it| it.1.replicas.contains(&from))
                };
                partitions.iter().filter(is_replica).for_each(|id| surveys.start_over(*id));
                Response::Done
            }
            Request::ReplicaUnwritable { broker_epoch, partitions } => {
                isr::replica_unwritable(draft, from, broker_epoch, &partitions);
                Response::Done
            }
            Request::ReplicaDamaged { broker_epoch, partitions } => {
                isr::replica_damaged(draft, from, broker_epoch, &partitions);
                Response::Done
            }
            Request::AlterConfigs { changes, validate_only } => {
                Response::Each(configs::alter(draft, &changes, validate_only))
            }
            Request::AlterReassignments {
                reassignments,
                allow_replication_factor_change: allow,
            } => {
                let each =
                    reassignments.iter().map(|it| reassignment::alter(draft, policy, it, allow));
                Response::Each(each.collect())
            }
            Request::ElectLeaders { election, partitions } => {
                Response::Elected(elections::elect_leaders(draft, surveys, election, partitions))
            }
            Request::UnregisterBroker(node) => {
                let before = draft.image().clone();
                brokers::unregister(draft, node)?;
                self.heard_at.remove(&node);
                self.review_settings(&before, now);
                Response::Done
            }
            Request::RaiseLeaderEpochs(stored) => {
                let passes = |it: &(_, _)| elections::pass_epoch(draft, from, it.0, it.1);
                if stored.into_iter().filter(passes).count() > 0 {
                    self.skip_producer_ids();
                }
                Response::Done
            }
            Request::AlterAccess(sets) => {
                Response::Each(sets.into_iter().map(|set| access::alter(draft, set)).collect())
            }
            Request::DeleteAcls(filters) => {
                Response::DeletedAcls(access::delete_acls(draft, &filters))
            }
            Request::DescribeQuorum | Request::RaiseLevel { .. } | Request::DescribeLevels => {
                return Err(ErrorCode::InvalidRequest.because("The control plane answers this."));
            }
        })
    }

    /// Registers a broker unless its id may still be in use, in which case it will ask again.
    /// The error is the reason to turn it away.
    pub fn register(
        &mut self,
        offer: Registration,
        holder: Holder,
        now: Millis,
    ) -> Result<(), String> {
        let Registration { broker, replaces, clean_epoch } = offer;
        let node = broker.id;
        let last = self.draft.image().brokers.get(&node);
        if last.map(|last| last.epoch) != replaces
            || last.is_some_and(|last| last.incarnation == broker.incarnation)
        {
            return Ok(());
        }
        if let (Some(last), Some(heard_at)) = (last, self.heard_at.get(&node)) {
            // Two processes cannot listen at one address.
            let same_port = holder == Holder::Unlinked && last.endpoints == broker.endpoints;
            if !(holder == Holder::Gone || same_port || clean_epoch == replaces) {
                if self.contests.is_duplicate(broker.incarnation, *heard_at, now) {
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
        let before = self.draft.image().clone();
        brokers::register(&mut self.draft, broker, clean_epoch);
        self.heard_at.insert(node, now);
        self.review_settings(&before, now);
        Ok(())
    }

    fn registration(&self, process: Process) -> Option<&Broker> {
        let broker = self.draft.image().brokers.get(&process.node)?;
        (broker.incarnation == process.incarnation).then_some(broker)
    }

    /// Returns whether the process holds its node's registration.
    pub fn heartbeat(&mut self, from: Process, pulse: Pulse, now: Millis) -> bool {
        let Some(&Broker { fenced, shutting_down, .. }) = self.registration(from) else {
            return false;
        };
        if pulse.leaving && !shutting_down {
            brokers::let_leave(&mut self.draft, from.node);
            self.heard_at.remove(&from.node);
        } else if pulse.healthy && !shutting_down && (pulse.fenced || !fenced) {
            if fenced {
                brokers::unfence(&mut self.draft, from.node);
            }
            self.heard_at.insert(from.node, now);
        }
        true
    }

    pub fn port_refused(&mut self, process: Process) {
        if self.registration(process).is_some() {
            self.fence(process.node, "its connection is gone and its port refuses");
        }
    }

    fn fence(&mut self, node: NodeId, reason: &str) {
        self.heard_at.remove(&node);
        brokers::fence(&mut self.draft, node, reason);
    }

    /// Takes a broker's log ends, as of the entry at `index`.
    pub fn log_ends(
        &mut self,
        from: Process,
        index: u64,
        ends: &[(PartitionId, LogEnd)],
        now: Millis,
    ) {
        if let Some(epoch) = self.registration(from).map(|broker| broker.epoch) {
            self.surveys.hear(&mut self.draft, &self.policy, (from.node, epoch, index), ends, now);
        }
    }

    /// Does what is due, and returns the logs to ask each broker about.
    pub fn tick(&mut self, now: Millis) -> Queries {
        let session_ms = self.policy.in_force.session_ms;
        while let Some((&node, at)) = self.heard_at.iter().find(|it| now >= it.1 + session_ms) {
            let reason = format!("it has not reported itself healthy for {} ms", now - at);
            self.fence(node, &reason);
        }
        if self.rebalance_at.is_some_and(|at| now >= at) {
            elections::restore_preferred_leaders(&mut self.draft);
            self.rebalance_at =
                self.policy.in_force.rebalance_ms.map(|every| now.saturating_add(every));
        }
        self.surveys.tick(&mut self.draft, &self.policy, now)
    }

    pub fn deadline(&self) -> Option<Millis> {
        let expiry = self.heard_at.values().min().map(|at| at + self.policy.in_force.session_ms);
        [expiry, self.rebalance_at, self.surveys.deadline()].into_iter().flatten().min()
    }
}
