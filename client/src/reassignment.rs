//! Turns a goal into a plan, starts its reassignments and waits for them to finish.
//!
//! The cluster finishes a reassignment by itself. So a plan starts from where the reassignments in
//! progress will end, and an interrupted plan is resumed by making it again.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, ListPartitionReassignmentsRequest,
};
use penstock_core::NodeId;
use penstock_core::protocol::THROTTLE_TAG;

use crate::metadata::{node_ids, topics_of};
use crate::plan::log_dirs::{self, LogDirMove};
use crate::plan::{self, Goal, Reassignment, Usage};
use crate::{
    Client, Error, Metadata, Partition, Result, Sizes, TopicPartition, by_topic, check, ignore_code,
};

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A partition with its new replicas, or with `None` to cancel its reassignment.
type Target<'a> = (&'a TopicPartition, Option<&'a [NodeId]>);

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub reassignments: Vec<Reassignment>,
    /// Reassignments that were started earlier, and that the goal needs.
    pub in_progress: Vec<Reassignment>,
    /// The partitions that need a preferred leader election once the reassignments finish.
    pub elections: Vec<TopicPartition>,
    pub bytes_to_copy: u64,
    /// The most bytes a second that producers add to the replicas that one broker is to copy. A
    /// throttle must be higher, or the plan never ends.
    pub traffic_to_copy: u64,
    /// The log directories for the new replicas.
    log_dirs: Vec<LogDirMove>,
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
        usage: &Usage,
        goal: Goal,
    ) -> Result<Self> {
        complete(&mut cluster, &in_progress);
        let mut reassignments = plan::reassignments(&cluster, usage, goal)?;
        if let Goal::RebalanceLeaders | Goal::DrainLeaders(_) = goal {
            reassignments.retain(|one| !in_progress.contains_key(&one.id));
        }
        let log_dirs = log_dirs::for_new_replicas(&reassignments, usage)?;
        for one in &mut reassignments {
            if let Some(superseded) = in_progress.remove(&one.id) {
                one.from = superseded.from;
            }
        }
        let (in_progress, others): (_, Vec<_>) =
            in_progress.into_values().partition(|one| is_needed(one, goal));
        let mut plan = Self { reassignments, in_progress, log_dirs, ..Self::default() };
        let mut traffic = BTreeMap::<_, u64>::new();
        for (id, broker) in plan.all_reassignments().flat_map(|it| it.added().map(|b| (&it.id, b)))
        {
            *traffic.entry(broker).or_default() += usage.weight(id).traffic;
        }
        plan.traffic_to_copy = traffic.into_values().max().unwrap_or(0);
        let moving: BTreeMap<_, _> = plan.all_reassignments().map(|one| (&one.id, one)).collect();
        let needs_election = |partition: &&Partition| {
            let moved = moving.get(&partition.id);
            let preferred = moved.map_or(&partition.replicas, |one| &one.to).first().copied();
            let is_ready = preferred.is_some_and(|it| partition.isr.contains(&it))
                && others.binary_search_by(|one| one.id.cmp(&partition.id)).is_err();
            let is_wanted = match goal {
                Goal::Rebalance => true,
                _ if moved.is_some_and(|one| one.from.first() != one.to.first()) => true,
                Goal::RebalanceLeaders => is_ready,
                Goal::DrainLeaders(leaving) => {
                    is_ready && partition.leader.is_some_and(|it| leaving.contains(&it))
                }
                _ => false,
            };
            // The controller itself keeps leaderships away from a cordoned broker.
            is_wanted
                && partition.leader != preferred
                && !preferred.is_some_and(|it| usage.cordoned.contains(&it))
        };
        plan.elections =
            cluster.partitions().filter(needs_election).map(|p| p.id.clone()).collect();
        Ok(plan)
    }
}

/// Gives each partition that is being reassigned the replicas that it will end with.
fn complete(cluster: &mut Metadata, in_progress: &BTreeMap<TopicPartition, Reassignment>) {
    for partition in cluster.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
        if let Some(one) = in_progress.get(&partition.id) {
            partition.replicas = one.to.clone();
        }
    }
}

/// Whether a reassignment in progress is one that the goal would wait for.
fn is_needed(one: &Reassignment, goal: Goal) -> bool {
    match goal {
        Goal::Rebalance => true,
        Goal::Drain(leaving) => one.from.iter().any(|broker| leaving.contains(broker)),
        Goal::ReplicationFactor(topic, _) => one.id.topic == topic,
        Goal::RebalanceLeaders | Goal::DrainLeaders(_) => false,
    }
}

pub(crate) fn throttle_fields(throttle: Option<NonZeroU64>) -> BTreeMap<i32, Bytes> {
    let field =
        |rate: NonZeroU64| (THROTTLE_TAG, Bytes::copy_from_slice(&rate.get().to_be_bytes()));
    throttle.map(field).into_iter().collect()
}

/// Fails unless a response's tagged fields repeat the throttle, which other brokers would ignore.
pub(crate) fn require_throttle(fields: &BTreeMap<i32, Bytes>) -> Result<()> {
    if fields.contains_key(&THROTTLE_TAG) {
        return Ok(());
    }
    let cause = "this cluster cannot lift a throttle by itself, which takes Penstock at feature \
                 level 2. Set Kafka's throttles with `cluster alter` instead";
    Err(Error::Invalid(cause.into()))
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
                let throttle = one.unknown_tagged_fields.get(&THROTTLE_TAG);
                let throttle =
                    throttle.and_then(|it| it[..].try_into().ok()).map(u64::from_be_bytes);
                reassignments.insert(id.clone(), Reassignment { id, from, to, throttle });
            }
        }
        Ok(reassignments)
    }

    /// Every topic's metadata, with the replicas that the reassignments in progress will end with.
    /// A user who may not list reassignments gets the present replicas.
    pub fn metadata_after_reassignments(&mut self) -> Result<Metadata> {
        let list = |client: &mut Self| match client.retry(Self::list_reassignments) {
            Err(error) if error.is_acl_refusal() => Ok(BTreeMap::new()),
            listed => listed,
        };
        // A reassignment may end or begin while the metadata is being fetched.
        let (mut in_progress, mut cluster) = (list(self)?, self.metadata(None)?);
        in_progress.extend(list(self)?);
        complete(&mut cluster, &in_progress);
        Ok(cluster)
    }

    /// Makes a plan for a goal, without changing anything.
    pub fn plan(&mut self, goal: Goal) -> Result<Plan> {
        let (in_progress, cluster) = (self.retry(Self::list_reassignments)?, self.metadata(None)?);
        if let Goal::Drain(leaving) | Goal::DrainLeaders(leaving) = goal {
            self.require_brokers(&cluster, leaving)?;
        }
        let usage = self.usage(&cluster, in_progress.values());
        let mut plan = Plan::new(cluster.clone(), in_progress, &usage, goal)?;
        let sizes = self.sizes(plan.all_reassignments().map(|one| &one.id));
        let mut progress = Progress::default();
        plan.all_reassignments().for_each(|one| progress.count(one, &cluster, &sizes, false));
        plan.bytes_to_copy = progress.bytes - progress.bytes_done;
        Ok(plan)
    }

    /// Runs a plan for as long as replication takes. Fails once a reassignment has been blocked for
    /// the client's timeout. The cluster applies a `throttle` until each reassignment ends.
    pub fn execute(
        &mut self,
        plan: &Plan,
        throttle: Option<NonZeroU64>,
        mut report: impl FnMut(Progress),
    ) -> Result<()> {
        self.check_throttle(throttle)?;
        self.prefer_log_dirs(&plan.log_dirs);
        let throttled = plan.in_progress.iter().filter(|_| throttle.is_some());
        let targets =
            plan.reassignments.iter().chain(throttled).map(|it| (&it.id, Some(&it.to[..])));
        self.alter_reassignments(&Vec::from_iter(targets), throttle)?;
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

    /// Fails if there is a throttle, and the cluster would not apply it.
    pub fn check_throttle(&mut self, throttle: Option<NonZeroU64>) -> Result<()> {
        throttle.map_or(Ok(()), |_| self.alter_some_reassignments(&[], throttle))
    }

    /// The reassignments in progress that a plan for this goal would wait for.
    pub fn unfinished(&mut self, goal: Goal) -> Result<Vec<Reassignment>> {
        let listed = self.retry(Self::list_reassignments)?.into_values();
        Ok(listed.filter(|one| is_needed(one, goal)).collect())
    }

    /// Returns partitions to the replicas that they had, unless they have finished meanwhile.
    pub fn cancel(&mut self, reassignments: &[Reassignment]) -> Result<()> {
        let targets = Vec::from_iter(reassignments.iter().map(|one| (&one.id, None)));
        self.alter_reassignments(&targets, None)?;
        let topics = topics_of(reassignments.iter().map(|one| &one.id));
        self.await_propagation(|client, broker| {
            let request = ListPartitionReassignmentsRequest::default().with_topics(None);
            let listed = client.call(broker, &request)?.topics;
            Ok(!listed.iter().any(|topic| {
                let mut ids = topic
                    .partitions
                    .iter()
                    .map(|it| TopicPartition::new(&topic.name, it.partition_index));
                ids.any(|id| reassignments.binary_search_by(|one| one.id.cmp(&id)).is_ok())
            }))
        });
        // A reassignment puts the departing replicas last, and a cancellation leaves them there. The
        // leader goes first again, or the next preferred leader election would move it.
        let (cluster, cordons) = (self.metadata(Some(&topics))?, self.cordons());
        let reordered = reassignments.iter().filter_map(|one| {
            let Partition { replicas, leader, .. } = cluster.partition(&one.id)?;
            let is_cordoned = |it: &NodeId| cordons.get(it).is_some_and(crate::Cordon::is_whole);
            let mut wanted = replicas.clone();
            wanted.sort_by_key(|broker| Some(*broker) != *leader);
            let is_needed = *replicas == one.from && !replicas.iter().any(is_cordoned);
            (is_needed && wanted != *replicas).then_some((&one.id, wanted))
        });
        let reordered = Vec::from_iter(reordered);
        self.alter_reassignments(
            &Vec::from_iter(reordered.iter().map(|it| (it.0, Some(&it.1[..])))),
            None,
        )
    }

    fn alter_reassignments(
        &mut self,
        targets: &[Target],
        throttle: Option<NonZeroU64>,
    ) -> Result<()> {
        // Controllers bound how many partitions one request may change.
        targets.chunks(1000).try_for_each(|some| self.alter_some_reassignments(some, throttle))
    }

    fn alter_some_reassignments(
        &mut self,
        targets: &[Target],
        throttle: Option<NonZeroU64>,
    ) -> Result<()> {
        let targets: BTreeMap<_, _> = targets.iter().copied().collect();
        let topics = by_topic(
            targets.keys().copied(),
            |id| {
                let replicas = targets[id].map(|all| all.iter().map(|it| BrokerId(it.0)).collect());
                ReassignablePartition::default()
                    .with_partition_index(id.index)
                    .with_replicas(replicas)
            },
            |name, all| ReassignableTopic::default().with_name(name).with_partitions(all),
        );
        let request = AlterPartitionReassignmentsRequest::default()
            .with_timeout_ms(self.broker_timeout_ms())
            .with_topics(topics)
            .with_unknown_tagged_fields(throttle_fields(throttle));
        self.retry(|client| {
            let response = client.call_controller(&request)?;
            let subject =
                if throttle.is_some() { "cannot throttle" } else { "cannot reassign partitions" };
            check(response.error_code, response.error_message.as_ref(), subject)?;
            throttle.map_or(Ok(()), |_| require_throttle(&response.unknown_tagged_fields))?;
            for topic in &response.responses {
                for result in &topic.partitions {
                    let id = TopicPartition::new(&topic.name, result.partition_index);
                    let subject = format_args!("cannot reassign {id}");
                    let outcome = check(result.error_code, result.error_message.as_ref(), subject);
                    ignore_code(outcome, ResponseError::NoReassignmentInProgress)?;
                }
            }
            Ok(())
        })
    }
}
