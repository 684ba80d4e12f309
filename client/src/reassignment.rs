//! Turns a goal into a plan, starts its reassignments and waits for them to finish.
//!
//! The cluster finishes a reassignment by itself. So a plan starts from where the reassignments in
//! progress will end, and an interrupted plan is resumed by making it again.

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

use crate::metadata::{node_ids, topics_of};
use crate::plan::{self, Goal, Reassignment};
use crate::{Client, Error, Metadata, Partition, Result, Sizes, TopicPartition, by_topic, check};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub reassignments: Vec<Reassignment>,
    /// Reassignments that were started earlier, and that the goal needs.
    pub in_progress: Vec<Reassignment>,
    /// The partitions that need a preferred leader election once the reassignments finish.
    pub elections: Vec<TopicPartition>,
    pub bytes_to_copy: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub reassignments: usize,
    pub reassignments_done: usize,
    pub bytes: u64,
    pub bytes_done: u64,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.reassignments.is_empty() && self.in_progress.is_empty() && self.elections.is_empty()
    }

    pub fn all_reassignments(&self) -> impl Iterator<Item = &Reassignment> {
        self.reassignments.iter().chain(&self.in_progress)
    }

    fn new(
        mut cluster: Metadata,
        mut in_progress: BTreeMap<TopicPartition, Reassignment>,
        goal: Goal,
    ) -> Result<Self> {
        for partition in cluster.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            if let Some(one) = in_progress.get(&partition.id) {
                partition.replicas = one.to.clone();
            }
        }
        let mut reassignments = plan::reassignments(&cluster, goal)?;
        for one in &mut reassignments {
            if let Some(superseded) = in_progress.remove(&one.id) {
                one.from = superseded.from;
            }
        }
        let in_progress = in_progress.into_values().filter(|one| match goal {
            Goal::Rebalance => true,
            Goal::Drain(leaving) => one.from.iter().any(|broker| leaving.contains(broker)),
            Goal::ReplicationFactor(topic, _) => one.id.topic == topic,
        });
        let mut plan =
            Self { reassignments, in_progress: in_progress.collect(), ..Self::default() };
        let moving: BTreeMap<_, _> = plan.all_reassignments().map(|one| (&one.id, one)).collect();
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
    fn count(&mut self, one: &Reassignment, cluster: &Metadata, sizes: &Sizes, is_done: bool) {
        let size =
            cluster.partition(&one.id).and_then(|partition| sizes.of(partition)).unwrap_or(0);
        self.reassignments += 1;
        self.reassignments_done += usize::from(is_done);
        for broker in one.added() {
            self.bytes += size;
            self.bytes_done +=
                if is_done { size } else { sizes.on(broker, &one.id).unwrap_or(0).min(size) };
        }
    }
}

/// Why an unfinished reassignment cannot make progress, if it cannot.
fn blocker(one: &Reassignment, cluster: &Metadata, is_listed: bool) -> Option<String> {
    let id = &one.id;
    if !is_listed {
        return Some(format!("the reassignment of {id} was cancelled or changed by someone else"));
    }
    let cause = match one.added().find(|broker| !cluster.is_live(*broker)) {
        Some(broker) => format!("broker {broker} is down"),
        None if cluster.partition(id)?.leader.is_none() => "it has no leader".into(),
        None => return None,
    };
    Some(format!(
        "{id} cannot be copied, as {cause}. Its reassignment stays in place and resumes by itself"
    ))
}

impl Client {
    /// Lists the reassignments in progress, without retries.
    pub(crate) fn list_reassignments(&mut self) -> Result<BTreeMap<TopicPartition, Reassignment>> {
        let request = ListPartitionReassignmentsRequest::default()
            .with_topics(None)
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.call_controller(&request)?;
        check(response.error_code, response.error_message.as_ref(), "cannot list reassignments")?;
        let mut reassignments = BTreeMap::new();
        for topic in &response.topics {
            for one in &topic.partitions {
                let without = |others: &[BrokerId]| -> Vec<NodeId> {
                    let (all, others) = (node_ids(&one.replicas), node_ids(others));
                    all.into_iter().filter(|broker| !others.contains(broker)).collect()
                };
                let id = TopicPartition::new(&topic.name, one.partition_index);
                let (from, to) = (without(&one.adding_replicas), without(&one.removing_replicas));
                reassignments.insert(id.clone(), Reassignment { id, from, to });
            }
        }
        Ok(reassignments)
    }

    /// Makes a plan for a goal, without changing anything.
    pub fn plan(&mut self, goal: Goal) -> Result<Plan> {
        let (in_progress, cluster) = (self.retry(Self::list_reassignments)?, self.metadata(None)?);
        if let Goal::Drain(leaving) = goal {
            let known = self.known_brokers(&cluster);
            if let Some(unknown) = leaving.iter().find(|id| !known.contains_key(id)) {
                let known: Vec<_> = known.keys().collect();
                let cause = format!("there is no broker {unknown}, only {known:?}");
                return Err(Error::Invalid(cause));
            }
        }
        let mut plan = Plan::new(cluster.clone(), in_progress, goal)?;
        let sizes = self.sizes(plan.all_reassignments().map(|one| &one.id));
        let mut progress = Progress::default();
        plan.all_reassignments().for_each(|one| progress.count(one, &cluster, &sizes, false));
        plan.bytes_to_copy = progress.bytes - progress.bytes_done;
        Ok(plan)
    }

    /// Runs a plan for as long as replication takes. Fails once a reassignment has been blocked for
    /// the client's timeout.
    pub fn execute(&mut self, plan: &Plan, mut report: impl FnMut(Progress)) -> Result<()> {
        self.start_reassignments(&plan.reassignments)?;
        let topics = topics_of(plan.all_reassignments().map(|one| &one.id));
        // A partition whose topic has been deleted counts as finished.
        let has_arrived = |one: &Reassignment, cluster: &Metadata| {
            cluster.partition(&one.id).is_none_or(|partition| partition.replicas == one.to)
        };
        let mut unblocked_at = Instant::now();
        loop {
            let listed = self.retry(Self::list_reassignments)?;
            let cluster = self.metadata(Some(&topics))?;
            let sizes = self.sizes(plan.all_reassignments().map(|one| &one.id));
            let (mut progress, mut blocked) = (Progress::default(), None);
            for one in plan.all_reassignments() {
                let is_listed = listed.contains_key(&one.id);
                let is_done = !is_listed && has_arrived(one, &cluster);
                progress.count(one, &cluster, &sizes, is_done);
                if !is_done && blocked.is_none() {
                    blocked = blocker(one, &cluster, is_listed);
                }
            }
            report(progress);
            match blocked {
                None if progress.reassignments_done == progress.reassignments => break,
                None => unblocked_at = Instant::now(),
                Some(cause) if unblocked_at.elapsed() > self.timeout() => {
                    return Err(Error::Unavailable(cause));
                }
                Some(_) => {}
            }
            sleep(POLL_INTERVAL);
        }
        self.await_metadata(&topics, |seen| {
            plan.all_reassignments().all(|one| has_arrived(one, seen))
        });
        // Skip the election where the preferred leader is down or the topic is deleted.
        let cluster = self.metadata(None)?;
        let mut elections = plan.elections.clone();
        elections.retain(|id| {
            let preferred = cluster.partition(id).and_then(|partition| partition.replicas.first());
            preferred.is_some_and(|broker| cluster.is_live(*broker))
        });
        self.elect_preferred_leaders(&elections)
    }

    /// Fails if one of these brokers has a replica, as when a topic was created during a drain.
    pub fn require_empty(&mut self, brokers: &[NodeId]) -> Result<()> {
        let cluster = self.metadata(None)?;
        let held = cluster.partitions().find(|p| p.replicas.iter().any(|id| brokers.contains(id)));
        held.map_or(Ok(()), |Partition { id, replicas, .. }| {
            let cause = format!("{id} was put on brokers {replicas:?} meanwhile. Drain again");
            Err(Error::Invalid(cause))
        })
    }

    fn start_reassignments(&mut self, reassignments: &[Reassignment]) -> Result<()> {
        // Controllers bound how many partitions one request may change.
        for reassignments in reassignments.chunks(1000) {
            let targets: BTreeMap<_, _> =
                reassignments.iter().map(|one| (&one.id, &one.to)).collect();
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
                let response = client.call_controller(&request)?;
                let subject = "cannot reassign partitions";
                check(response.error_code, response.error_message.as_ref(), subject)?;
                for topic in &response.responses {
                    for result in &topic.partitions {
                        let id = TopicPartition::new(&topic.name, result.partition_index);
                        let subject = format_args!("cannot reassign {id}");
                        check(result.error_code, result.error_message.as_ref(), subject)?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
