//! Unclean recovery (KIP-966): elections for partitions with an empty ISR and no usable ELR. The
//! controller asks the replicas where their logs end, and only an unclean election proceeds without
//! a response from each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use penstock_core::metadata::{Image, Partition, Record};
use penstock_core::{BrokerEpoch, LeaderEpoch, Millis, NodeId, PartitionId};
use tracing::{info, warn};

use super::cluster_settings::ClusterSettings;
use super::delta::MetadataDelta;
use super::partition_change::PartitionChange;
use crate::LogEnd;

const RETRY_MS: Millis = 100;
/// How long an unclean election waits for the replicas that are up.
const UNCLEAN_WAIT_MS: Millis = 1000;

pub(super) type Queries = BTreeMap<NodeId, Vec<PartitionId>>;

/// One recovery for each partition without a leader.
#[derive(Default)]
pub(super) struct UncleanRecoveries {
    open: BTreeMap<PartitionId, UncleanRecovery>,
    ask_at: Option<Millis>,
}

#[derive(Default)]
struct UncleanRecovery {
    leader_epoch: LeaderEpoch,
    /// The entry from which the logs no longer change. A log end as of an earlier entry is stale.
    since_index: u64,
    first_answer_at: Option<Millis>,
    answers: Vec<(NodeId, BrokerEpoch, LogEnd)>,
}

impl UncleanRecovery {
    /// Whether `node` can lead. Only an open log responds, so a response shows that damage is gone.
    fn can_lead(&self, edit: &PartitionChange, node: NodeId) -> bool {
        let has_answered = self.answer(edit.image, node).is_some();
        edit.can_lead(node) || (has_answered && edit.image.is_active(node))
    }

    /// The log end that `node` reported in its current broker epoch. A restart may shorten a log.
    fn answer(&self, image: &Image, node: NodeId) -> Option<&LogEnd> {
        let epoch = image.brokers.get(&node)?.epoch;
        self.answers.iter().find(|it| (it.0, it.1) == (node, epoch)).map(|it| &it.2)
    }

    /// Ranks a reported log. A later epoch alone proves nothing: a leader that died with
    /// unreplicated writes has one, yet lacks what its successor committed from the previous epoch.
    /// So the logs that contain the best log in the last known ELR rank first.
    fn rank(&self, edit: &PartitionChange, node: NodeId) -> Option<(bool, &LogEnd)> {
        let known =
            edit.next.last_known_elr.iter().filter_map(|it| self.answer(edit.image, *it)).max();
        self.answer(edit.image, node).map(|end| (known.is_none_or(|it| end.contains(it)), end))
    }

    /// The replica with the best log that can lead. Ties and unknown logs go to the earlier one.
    fn best(&self, edit: &PartitionChange) -> Option<(NodeId, Option<(bool, &LogEnd)>)> {
        let able = edit.next.replicas.iter().filter(|node| self.can_lead(edit, **node));
        able.map(|node| (*node, self.rank(edit, *node))).min_by_key(|it| Reverse(it.1))
    }

    fn try_elect(&self, edit: &mut PartitionChange, settings: &ClusterSettings, now: Millis) {
        let Some((winner, Some(best))) = self.best(edit) else { return };
        let Partition { replicas, elr, leader: None, .. } = &edit.next else { return };
        let answer = |node: &NodeId| self.answer(edit.image, *node);
        let is_no_better = |node: &NodeId| self.rank(edit, *node).is_some_and(|it| it <= best);
        if elr.is_empty() && replicas.iter().all(is_no_better) {
            let end = best.1.last();
            info!(
                "broker {winner} leads {edit}: no replica shut down cleanly, and its log is the best, \
                 ending at offset {} in epoch {}",
                end.1, end.0
            );
            return edit.elect_sole_leader(winner);
        }
        let awaited = replicas.iter().any(|it| edit.can_lead(*it) && answer(it).is_none());
        let may_wait = self.first_answer_at.is_some_and(|at| now < at + UNCLEAN_WAIT_MS);
        if !(awaited && may_wait) && settings.allows_unclean(edit.image, edit.topic) {
            self.elect_unclean(edit);
        }
    }

    fn elect_unclean(&self, edit: &mut PartitionChange) -> bool {
        let Some((winner, end)) = self.best(edit) else { return false };
        let others = edit.next.replicas.iter().filter(|node| **node != winner);
        let others = others.map(|node| match self.answer(edit.image, *node) {
            Some(end) => format!("broker {node} ends at {}", end.last().1),
            None => format!("broker {node} has not reported its log end"),
        });
        let from =
            end.map_or("the end of its log".into(), |end| format!("offset {}", end.1.last().1));
        warn!(
            "unclean election: broker {winner} leads {edit}, giving up any records from {from} on \
             ({})",
            others.collect::<Vec<_>>().join(", ")
        );
        edit.elect_sole_leader(winner);
        edit.next.last_known_elr.clear();
        true
    }
}

impl UncleanRecoveries {
    pub fn new(image: &Image, now: Millis) -> Self {
        let mut recoveries = Self { open: BTreeMap::new(), ask_at: Some(now) };
        for (id, partition) in image.topics.values().flat_map(|topic| topic.iter()) {
            recoveries.track(id, partition, image.index);
        }
        recoveries
    }

    /// Opens and closes recoveries for the records proposed as the entry at `index`.
    pub fn observe(&mut self, records: &[Record], index: u64, now: Millis) {
        for record in records {
            match record {
                Record::Partitions { topic, changed } => changed.iter().for_each(|(at, state)| {
                    self.track(PartitionId { topic: *topic, index: *at }, state, index);
                }),
                Record::DeleteTopic(topic) => self.open.retain(|id, _| id.topic != *topic),
                _ => {}
            }
        }
        // A broker that returns or a setting that changes may unblock any recovery.
        if !records.is_empty() && !self.open.is_empty() {
            self.ask_at.get_or_insert(now);
        }
    }

    fn track(&mut self, id: PartitionId, partition: &Partition, index: u64) {
        let leader_epoch = partition.leader_epoch;
        if partition.leader.is_some()
            || (partition.replicas.len() == 1 && partition.adopts.is_none())
        {
            self.open.remove(&id);
        } else if self.open.get(&id).is_none_or(|recovery| recovery.leader_epoch != leader_epoch) {
            let recovery =
                UncleanRecovery { leader_epoch, since_index: index, ..Default::default() };
            self.open.insert(id, recovery);
        }
    }

    /// Drops the log ends reported so far. The partition's next record starts a new recovery.
    pub fn restart(&mut self, id: PartitionId) {
        self.open.remove(&id);
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.ask_at
    }

    /// Holds the elections that are possible, and returns the logs to query on each broker.
    pub fn tick(
        &mut self,
        delta: &mut MetadataDelta,
        settings: &ClusterSettings,
        now: Millis,
    ) -> Queries {
        let mut queries = Queries::new();
        if self.ask_at.is_none_or(|at| now < at) {
            return queries;
        }
        for (id, recovery) in &self.open {
            Self::try_elect(delta, settings, *id, recovery, now);
            let image = delta.image();
            let Some((_, partition)) = image.partition(*id) else { continue };
            for node in partition.replicas.iter().filter(|_| partition.leader.is_none()) {
                if image.is_active(*node) && recovery.answer(image, *node).is_none() {
                    queries.entry(*node).or_default().push(*id);
                }
            }
        }
        let pause_ms = RETRY_MS + self.open.len() as Millis / 100;
        self.ask_at = (!queries.is_empty()).then_some(now + pause_ms);
        queries
    }

    /// Records a broker's log ends, which are as of the entry at `index`.
    pub fn on_log_ends(
        &mut self,
        delta: &mut MetadataDelta,
        settings: &ClusterSettings,
        (node, epoch, index): (NodeId, BrokerEpoch, u64),
        ends: &[(PartitionId, LogEnd)],
        now: Millis,
    ) {
        for (id, end) in ends {
            let Some(recovery) = self.open.get_mut(id) else { continue };
            if index >= recovery.since_index {
                recovery.answers.retain(|it| it.0 != node);
                recovery.answers.push((node, epoch, end.clone()));
                recovery.first_answer_at.get_or_insert(now);
                Self::try_elect(delta, settings, *id, recovery, now);
            }
        }
    }

    fn try_elect(
        delta: &mut MetadataDelta,
        settings: &ClusterSettings,
        id: PartitionId,
        recovery: &UncleanRecovery,
        now: Millis,
    ) {
        delta.edit(id, |edit| {
            // The partition may have gained and lost a leader since this recovery was last updated.
            if edit.next.leader_epoch == recovery.leader_epoch {
                recovery.try_elect(edit, settings, now);
            }
        });
    }

    /// Elects the best known log at an operator's request. Returns false if no replica is up.
    pub fn elect_unclean(&self, id: PartitionId, edit: &mut PartitionChange) -> bool {
        self.open.get(&id).unwrap_or(&UncleanRecovery::default()).elect_unclean(edit)
    }
}
