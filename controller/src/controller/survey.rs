//! Elections for partitions that have no replica known to be complete. The replicas are asked
//! where their logs end, and only an unclean election goes ahead without an answer from each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use penstock_core::metadata::{Image, Partition, Record};
use penstock_core::{BrokerEpoch, LeaderEpoch, Millis, NodeId, PartitionId};
use tracing::{info, warn};

use super::draft::Draft;
use super::edit::Edit;
use super::policy::Policy;
use crate::LogEnd;

const RETRY_MS: Millis = 100;
/// How long an unclean election waits for the replicas that are up.
const UNCLEAN_PATIENCE_MS: Millis = 1000;

pub(super) type Queries = BTreeMap<NodeId, Vec<PartitionId>>;

/// One survey for each partition without a leader.
#[derive(Default)]
pub(super) struct Surveys {
    open: BTreeMap<PartitionId, Survey>,
    ask_at: Option<Millis>,
}

#[derive(Default)]
struct Survey {
    leader_epoch: LeaderEpoch,
    /// From this entry on the logs stand still. An answer as of an earlier one is worthless.
    since_index: u64,
    first_answer_at: Option<Millis>,
    answers: Vec<(NodeId, BrokerEpoch, LogEnd)>,
}

impl Survey {
    /// Only an open log answers, so one reported as damaged that does has recovered since.
    fn can_lead(&self, edit: &Edit, node: NodeId) -> bool {
        let has_answered = self.answer(edit.image, node).is_some();
        edit.can_lead(node) || (has_answered && edit.image.is_active(node))
    }

    /// A restart may shorten a log, so an answer holds for one broker epoch.
    fn answer(&self, image: &Image, node: NodeId) -> Option<&LogEnd> {
        let epoch = image.brokers.get(&node)?.epoch;
        self.answers.iter().find(|it| (it.0, it.1) == (node, epoch)).map(|it| &it.2)
    }

    /// Orders the logs that have answered. A later epoch alone proves nothing: a leader that died
    /// with its writes uncopied has one, and lacks what its successor then committed from the epoch
    /// before. So first come the logs that hold all of the best one last known to be complete.
    fn rank(&self, edit: &Edit, node: NodeId) -> Option<(bool, &LogEnd)> {
        let known =
            edit.next.last_known_elr.iter().filter_map(|it| self.answer(edit.image, *it)).max();
        self.answer(edit.image, node).map(|end| (known.is_none_or(|it| end.contains(it)), end))
    }

    /// The best log that can lead. Ties and unknowns go to the earlier replica.
    fn best(&self, edit: &Edit) -> Option<(NodeId, Option<(bool, &LogEnd)>)> {
        let able = edit.next.replicas.iter().filter(|node| self.can_lead(edit, **node));
        able.map(|node| (*node, self.rank(edit, *node))).min_by_key(|it| Reverse(it.1))
    }

    fn conclude(&self, edit: &mut Edit, policy: &Policy, now: Millis) {
        let Some((winner, Some(best))) = self.best(edit) else { return };
        let Partition { replicas, elr, leader: None, .. } = &edit.next else { return };
        let answer = |node: &NodeId| self.answer(edit.image, *node);
        let is_no_better = |node: &NodeId| self.rank(edit, *node).is_some_and(|it| it <= best);
        if elr.is_empty() && replicas.iter().all(is_no_better) {
            let end = best.1.last();
            info!(
                "broker {winner} leads {edit}: no replica stopped cleanly, and its log is the best, \
                 ending at offset {} in epoch {}",
                end.1, end.0
            );
            return edit.start_over_from(winner);
        }
        let awaited = replicas.iter().any(|it| edit.can_lead(*it) && answer(it).is_none());
        let patient = self.first_answer_at.is_some_and(|at| now < at + UNCLEAN_PATIENCE_MS);
        if !(awaited && patient) && policy.allows_unclean(edit.image, edit.topic) {
            self.elect_unclean(edit);
        }
    }

    fn elect_unclean(&self, edit: &mut Edit) -> bool {
        let Some((winner, end)) = self.best(edit) else { return false };
        let others = edit.next.replicas.iter().filter(|node| **node != winner);
        let others = others.map(|node| match self.answer(edit.image, *node) {
            Some(end) => format!("broker {node} ends at {}", end.last().1),
            None => format!("broker {node} has not said where it ends"),
        });
        let from =
            end.map_or("the end of its log".into(), |end| format!("offset {}", end.1.last().1));
        warn!(
            "unclean election: broker {winner} leads {edit}, giving up any records from {from} on \
             ({})",
            others.collect::<Vec<_>>().join(", ")
        );
        edit.start_over_from(winner);
        edit.next.last_known_elr.clear();
        true
    }
}

impl Surveys {
    pub fn new(image: &Image, now: Millis) -> Self {
        let mut surveys = Self { open: BTreeMap::new(), ask_at: Some(now) };
        for (id, partition) in image.topics.values().flat_map(|topic| topic.iter()) {
            surveys.track(id, partition, image.index);
        }
        surveys
    }

    /// Takes note of records proposed as the entry at `index`.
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
        // A broker that returns or a setting that changes may unblock any survey.
        if !records.is_empty() && !self.open.is_empty() {
            self.ask_at.get_or_insert(now);
        }
    }

    fn track(&mut self, id: PartitionId, partition: &Partition, index: u64) {
        let leader_epoch = partition.leader_epoch;
        if partition.leader.is_some() || partition.replicas.len() == 1 {
            self.open.remove(&id);
        } else if self.open.get(&id).is_none_or(|survey| survey.leader_epoch != leader_epoch) {
            self.open.insert(id, Survey { leader_epoch, since_index: index, ..Survey::default() });
        }
    }

    /// Drops the answers so far. The partition's next record opens its survey anew.
    pub fn start_over(&mut self, id: PartitionId) {
        self.open.remove(&id);
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.ask_at
    }

    /// Holds the elections that can be held, and returns what to ask of each broker.
    pub fn tick(&mut self, draft: &mut Draft, policy: &Policy, now: Millis) -> Queries {
        let mut queries = Queries::new();
        if self.ask_at.is_none_or(|at| now < at) {
            return queries;
        }
        for (id, survey) in &self.open {
            Self::conclude(draft, policy, *id, survey, now);
            let image = draft.image();
            let Some((_, partition)) = image.partition(*id) else { continue };
            for node in partition.replicas.iter().filter(|_| partition.leader.is_none()) {
                if image.is_active(*node) && survey.answer(image, *node).is_none() {
                    queries.entry(*node).or_default().push(*id);
                }
            }
        }
        let pause_ms = RETRY_MS + self.open.len() as Millis / 100;
        self.ask_at = (!queries.is_empty()).then_some(now + pause_ms);
        queries
    }

    /// Takes a broker's answers, given as of the entry at `index`.
    pub fn hear(
        &mut self,
        draft: &mut Draft,
        policy: &Policy,
        (node, epoch, index): (NodeId, BrokerEpoch, u64),
        ends: &[(PartitionId, LogEnd)],
        now: Millis,
    ) {
        for (id, end) in ends {
            let Some(survey) = self.open.get_mut(id) else { continue };
            if index >= survey.since_index {
                survey.answers.retain(|it| it.0 != node);
                survey.answers.push((node, epoch, end.clone()));
                survey.first_answer_at.get_or_insert(now);
                Self::conclude(draft, policy, *id, survey, now);
            }
        }
    }

    fn conclude(draft: &mut Draft, policy: &Policy, id: PartitionId, survey: &Survey, now: Millis) {
        draft.edit(id, |edit| {
            // The draft may have had a leader and lost it since the survey was last brought up to date.
            if edit.next.leader_epoch == survey.leader_epoch {
                survey.conclude(edit, policy, now);
            }
        });
    }

    /// Elects the best log known, at an operator's word. False if no replica is up.
    pub fn elect_unclean(&self, id: PartitionId, edit: &mut Edit) -> bool {
        self.open.get(&id).unwrap_or(&Survey::default()).elect_unclean(edit)
    }
}
