//! Turns a goal into a plan, starts its moves and follows them to their end.
//!
//! The cluster finishes a move by itself. So a plan builds on where the moves under way will end,
//! and one that was interrupted is resumed by making it again.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, ListPartitionReassignmentsRequest,
};
use penstock_core::NodeId;

use crate::client::by_topic;
use crate::error::check;
use crate::metadata::{node_ids, topics_of};
use crate::plan::{self, Goal, Move};
use crate::{Client, Error, Metadata, Partition, Result, Sizes, TopicPartition};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub moves: Vec<Move>,
    /// Started earlier, and needed for the goal.
    pub under_way: Vec<Move>,
    /// Those that pass to their preferred leader once the moves have ended.
    pub elections: Vec<TopicPartition>,
    pub bytes_to_copy: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub moves: usize,
    pub moves_done: usize,
    pub bytes: u64,
    pub bytes_done: u64,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.moves.is_empty() && self.under_way.is_empty() && self.elections.is_empty()
    }

    pub fn all_moves(&self) -> impl Iterator<Item = &Move> {
        self.moves.iter().chain(&self.under_way)
    }

    fn new(
        mut cluster: Metadata,
        mut under_way: BTreeMap<TopicPartition, Move>,
        goal: Goal,
    ) -> Result<Self> {
        for partition in cluster.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            if let Some(one) = under_way.get(&partition.id) {
                partition.replicas = one.to.clone();
            }
        }
        let mut moves = plan::moves(&cluster, goal)?;
        for one in &mut moves {
            if let Some(superseded) = under_way.remove(&one.id) {
                one.from = superseded.from;
            }
        }
        let under_way = under_way.into_values().filter(|one| match goal {
            Goal::Rebalance => true,
            Goal::Drain(leaving) => one.from.iter().any(|broker| leaving.contains(broker)),
            Goal::Replicas(topic, _) => one.id.topic == topic,
        });
        let mut plan = Self { moves, under_way: under_way.collect(), ..Self::default() };
        let moving: BTreeMap<_, _> = plan.all_moves().map(|one| (&one.id, one)).collect();
        let needs_election = |partition: &&Partition| {
            let moved = moving.get(&partition.id);
            let preferred = moved.map_or(&partition.replicas, |one| &one.to).first().copied();
            let is_wanted = matches!(goal, Goal::Rebalance)
                || moved.is_some_and(|one| one.from.first() != one.to.first());
            is_wanted && partition.leader != preferred
        };
        plan.elections =
            cluster.partitions().filter(needs_election).map(|p| p.id.clone()).collect();
        Ok(plan)
    }
}

impl Progress {
    fn count(&mut self, one: &Move, cluster: &Metadata, sizes: &Sizes, is_done: bool) {
        let size =
            cluster.partition(&one.id).and_then(|partition| sizes.of(partition)).unwrap_or(0);
        self.moves += 1;
        self.moves_done += usize::from(is_done);
        for broker in one.added() {
            self.bytes += size;
            self.bytes_done +=
                if is_done { size } else { sizes.on(broker, &one.id).unwrap_or(0).min(size) };
        }
    }
}

/// Why a move that has not ended cannot go on.
fn obstacle(one: &Move, cluster: &Metadata, is_listed: bool) -> Option<String> {
    let id = &one.id;
    if !is_listed {
        return Some(format!("the move of {id} was cancelled or changed by someone else"));
    }
    let cause = match one.added().find(|broker| !cluster.is_live(*broker)) {
        Some(broker) => format!("broker {broker} is down"),
        None if cluster.partition(id)?.leader.is_none() => "it has no leader".into(),
        None => return None,
    };
    Some(format!(
        "{id} cannot be copied, as {cause}. Its move stays in place and resumes by itself"
    ))
}

impl Client {
    /// The moves under way.
    fn reassignments(&mut self) -> Result<BTreeMap<TopicPartition, Move>> {
        self.retry(Self::list_reassignments)
    }

    pub(crate) fn list_reassignments(&mut self) -> Result<BTreeMap<TopicPartition, Move>> {
        let request = ListPartitionReassignmentsRequest::default()
            .with_topics(None)
            .with_timeout_ms(self.broker_timeout_ms());
        let reply = self.call_controller(&request)?;
        check(reply.error_code, reply.error_message.as_ref(), "cannot list reassignments")?;
        let mut moves = BTreeMap::new();
        for topic in &reply.topics {
            for one in &topic.partitions {
                let without = |others: &[BrokerId]| -> Vec<NodeId> {
                    let (all, others) = (node_ids(&one.replicas), node_ids(others));
                    all.into_iter().filter(|broker| !others.contains(broker)).collect()
                };
                let id = TopicPartition::new(&topic.name, one.partition_index);
                let (from, to) = (without(&one.adding_replicas), without(&one.removing_replicas));
                moves.insert(id.clone(), Move { id, from, to });
            }
        }
        Ok(moves)
    }

    /// Changes nothing.
    pub fn plan(&mut self, goal: Goal) -> Result<Plan> {
        let (under_way, cluster) = (self.reassignments()?, self.metadata(None)?);
        if let Goal::Drain(leaving) = goal {
            let known = self.known_brokers(&cluster);
            if let Some(stranger) = leaving.iter().find(|id| !known.contains_key(id)) {
                let known: Vec<_> = known.keys().collect();
                return Err(Error::Invalid(format!(
                    "there is no broker {stranger}, only {known:?}"
                )));
            }
        }
        let mut plan = Plan::new(cluster.clone(), under_way, goal)?;
        let sizes = self.sizes(plan.all_moves().map(|one| &one.id));
        let mut progress = Progress::default();
        plan.all_moves().for_each(|one| progress.count(one, &cluster, &sizes, false));
        plan.bytes_to_copy = progress.bytes - progress.bytes_done;
        Ok(plan)
    }

    /// Takes as long as the copying does, but fails once a move has been blocked for the time-out.
    pub fn carry_out(&mut self, plan: &Plan, mut report: impl FnMut(Progress)) -> Result<()> {
        self.start_moves(&plan.moves)?;
        let topics = topics_of(plan.all_moves().map(|one| &one.id));
        // A partition whose topic has been deleted has nowhere left to go.
        let has_arrived = |one: &Move, cluster: &Metadata| {
            cluster.partition(&one.id).is_none_or(|partition| partition.replicas == one.to)
        };
        let mut unblocked_at = Instant::now();
        loop {
            let (listed, cluster) = (self.reassignments()?, self.metadata(Some(&topics))?);
            let sizes = self.sizes(plan.all_moves().map(|one| &one.id));
            let (mut progress, mut blocked) = (Progress::default(), None);
            for one in plan.all_moves() {
                let is_listed = listed.contains_key(&one.id);
                let is_done = !is_listed && has_arrived(one, &cluster);
                progress.count(one, &cluster, &sizes, is_done);
                if !is_done && blocked.is_none() {
                    blocked = obstacle(one, &cluster, is_listed);
                }
            }
            report(progress);
            match blocked {
                None if progress.moves_done == progress.moves => break,
                None => unblocked_at = Instant::now(),
                Some(cause) if unblocked_at.elapsed() > self.timeout() => {
                    return Err(Error::Unavailable(cause));
                }
                Some(_) => {}
            }
            sleep(POLL_INTERVAL);
        }
        self.settle_metadata(&topics, |seen| plan.all_moves().all(|one| has_arrived(one, seen)));
        // An election is refused, and needless, where the preferred leader is down or deleted.
        let cluster = self.metadata(None)?;
        let mut elections = plan.elections.clone();
        elections.retain(|id| {
            let preferred = cluster.partition(id).and_then(|partition| partition.replicas.first());
            preferred.is_some_and(|broker| cluster.is_live(*broker))
        });
        self.elect_preferred_leaders(&elections)
    }

    /// Fails if one of these brokers holds a replica, as when a topic was created during its drain.
    pub fn require_empty(&mut self, brokers: &[NodeId]) -> Result<()> {
        let cluster = self.metadata(None)?;
        let held = cluster.partitions().find(|p| p.replicas.iter().any(|id| brokers.contains(id)));
        held.map_or(Ok(()), |Partition { id, replicas, .. }| {
            Err(Error::Invalid(format!(
                "{id} was put on brokers {replicas:?} meanwhile. Drain again"
            )))
        })
    }

    fn start_moves(&mut self, moves: &[Move]) -> Result<()> {
        // Controllers bound how many partitions one request may change.
        for moves in moves.chunks(1000) {
            let targets: BTreeMap<_, _> = moves.iter().map(|one| (&one.id, &one.to)).collect();
            let topics = by_topic(
                targets.keys().copied(),
                |id| {
                    let replicas = targets[id].iter().map(|broker| BrokerId(broker.0));
                    ReassignablePartition::default()
                        .with_partition_index(id.index)
                        .with_replicas(Some(replicas.collect()))
                },
                |name, all| ReassignableTopic::default().with_name(name).with_partitions(all),
            );
            let request = AlterPartitionReassignmentsRequest::default()
                .with_timeout_ms(self.broker_timeout_ms())
                .with_topics(topics);
            self.retry(|client| {
                let reply = client.call_controller(&request)?;
                check(reply.error_code, reply.error_message.as_ref(), "cannot move replicas")?;
                for topic in &reply.responses {
                    for result in &topic.partitions {
                        let id = TopicPartition::new(&topic.name, result.partition_index);
                        let subject = format_args!("cannot move {id}");
                        check(result.error_code, result.error_message.as_ref(), subject)?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
