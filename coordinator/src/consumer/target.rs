//! Computes a group's target assignment, from a copy of what it depends on. A small computation
//! ends at once. Any other becomes a job for a worker thread, while the group goes on serving
//! its members with their old targets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use penstock_core::access::Authorizer;
use penstock_core::metadata::Image;
use penstock_core::{ErrorCode, Millis, TopicId};

use super::ConsumerGroup;
use super::assign::{self, ASSIGNORS, MemberSpec};
use super::subscription::{Resolver, Subscriber, Topics, set_bytes};
use crate::work::{self, Budget, Work};
use crate::{Context, Partitions};

/// A group waits a millisecond for this many members between two target assignments, so that the
/// members of a large group share rebalances as they join and leave.
const MEMBERS_PER_MS: usize = 5;
/// A group smaller than this starts each target assignment at once.
pub(super) const LARGE_GROUP: usize = 100;
/// How long a group waits after there was no memory for its target assignment.
const MEMORY_RETRY_MS: Millis = 5000;
/// The memory of a subscribed topic, and of a partition in the sets of targets, assignments and
/// held partitions.
const TOPIC_BYTES: usize = 48;
const PARTITION_BYTES: usize = 128;
const TOPICS_CHANGED: &str = "its topics or their partitions changed";

pub(super) type PartitionCounts = BTreeMap<TopicId, i32>;

/// The computation of one target assignment.
pub struct Job {
    image: Arc<Image>,
    authorizer: Option<Arc<Authorizer>>,
    members: Vec<Subscriber>,
    assignor: &'static str,
    /// Why there is a new group epoch. Without a cause, the job looks for one.
    cause: Option<String>,
    /// Whether this is the group's first computation since it was loaded.
    is_first: bool,
    /// Whether the log held only part of the last rebalance, judging by the epochs.
    has_partial_epoch: bool,
    /// The work of storing every member, which a computation that ends at once must allow for.
    store_work: Work,
    last_topics: Arc<PartitionCounts>,
    last_resolved: Arc<Vec<Topics>>,
    resolver: Resolver,
    topics: Option<Arc<PartitionCounts>>,
    /// Whether the job has ended. Then each member has its new target, if there is a `cause`.
    is_done: bool,
}

/// Which waiting job runs first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Assignment,
    /// Matching a regex for a member that has joined or changed its subscription.
    RequestedMatch,
    /// Matching a regex after a load or a change of topics, while the group keeps its assignment.
    BackgroundMatch,
}

#[derive(Default)]
pub(super) enum JobState {
    #[default]
    None,
    Waiting(Box<Job>),
    Running,
    /// There was no memory for the last job's result, so the next job waits for its time.
    Refused,
}

impl Job {
    /// Does the next piece of the job. Call this on a worker thread.
    pub fn run(&mut self) {
        self.advance(&mut Budget::on_worker());
    }

    /// Returns `None` for a pause.
    fn advance(&mut self, budget: &mut Budget) -> Option<()> {
        let image = &self.image;
        self.resolver.advance(&self.members, image, self.authorizer.as_deref(), budget)?;
        let topics = self.topics.get_or_insert_with(|| {
            let count = |id: &TopicId| (*id, image.topics[id].partitions.len() as i32);
            Arc::new(self.resolver.distinct.iter().flat_map(|it| it.iter().map(count)).collect())
        });
        let topics = topics.clone();
        if self.cause.is_none() && topics != self.last_topics {
            self.cause = Some(TOPICS_CHANGED.into());
        }
        // After a load, always check the targets, since the log may hold only part of a rebalance.
        if self.cause.is_some() || self.is_first || !self.has_same_topics() {
            let held: usize = self.members.iter().map(|member| member.target.len()).sum();
            let classes = self.resolver.distinct.len();
            let items = self.partition_count().max(held) + self.members.len();
            budget.spend(self.store_work + items + work::for_scan(items * classes))?;
            self.assign(&topics);
        }
        self.is_done = true;
        Some(())
    }

    /// Whether each member resolves to the same topics as last time.
    fn has_same_topics(&self) -> bool {
        let mut compared = BTreeSet::new();
        let mut pairs = self.resolver.resolved.iter().zip(self.last_resolved.iter());
        self.members.len() == self.last_resolved.len()
            && pairs.all(|(new, old)| {
                !compared.insert((Arc::as_ptr(new), Arc::as_ptr(old))) || new == old
            })
    }

    fn assign(&mut self, topics: &PartitionCounts) {
        let specs = self.members.iter().zip(&self.resolver.resolved);
        let specs = specs.map(|(member, topics)| MemberSpec { topics, held: &member.target });
        let targets: Vec<Partitions> =
            assign::assign(self.assignor, &Vec::from_iter(specs), topics);
        let mut needs_epoch = self.has_partial_epoch;
        for (member, target) in self.members.iter_mut().zip(targets) {
            if *member.target != target {
                (member.target, needs_epoch) = (Arc::new(target), true);
            }
        }
        let why = match self.is_first {
            true => "its coordinator changed during a rebalance",
            false => "the topics that its members may describe changed",
        };
        self.cause = self.cause.take().or_else(|| needs_epoch.then(|| why.into()));
    }

    fn partition_count(&self) -> usize {
        self.topics.iter().flat_map(|topics| topics.values()).map(|count| *count as usize).sum()
    }

    /// The memory of the job's results so far.
    fn bytes(&self) -> usize {
        let (resolved, none) = (self.resolver.bytes(), PartitionCounts::new());
        assignment_bytes(self.topics.as_deref().unwrap_or(&none), resolved)
    }
}

/// The memory of a group's assignment, once its members have all of these partitions. One regex and
/// one subscription are always allowed for, so that the usual group does not grow after a load.
pub(super) fn assignment_bytes(topics: &PartitionCounts, resolver_bytes: usize) -> usize {
    let usual = if topics.is_empty() { 0 } else { 2 * set_bytes(topics.len()) };
    let sizes = topics.values().map(|count| TOPIC_BYTES + *count as usize * PARTITION_BYTES);
    sizes.sum::<usize>() + resolver_bytes.max(usual)
}

impl ConsumerGroup {
    /// Starts a new target assignment, if there is a `cause` or the subscribed topics may have
    /// changed. A large group may leave that to a later tick. Returns whether a job was started.
    pub(super) fn update_target(&mut self, cause: Option<String>, ctx: &mut Context) -> bool {
        self.waiting_cause = self.waiting_cause.take().or(cause);
        let is_early = ctx.now.steady_ms < self.next_assignment_ms;
        let may_wait = is_early && self.members.len() >= LARGE_GROUP;
        match self.job {
            // The last member's leaving takes effect at once, since offsets expire from then.
            _ if self.is_empty() => {}
            JobState::Waiting(_) | JobState::Running => return false,
            JobState::Refused if is_early => return false,
            _ if self.version == Some(ctx.version) && (may_wait || !self.is_target_stale()) => {
                return false;
            }
            _ => {}
        }
        ctx.effects.work += work::for_scan(self.members.len());
        let has_partial_epoch =
            self.epoch == 0 || self.members.values().any(|it| it.epoch > self.epoch);
        // After a load, wait until every user is known, to spare a consistent group a rebalance.
        let is_loaded = self.waiting_cause.is_none() && self.version.is_none();
        if is_loaded && !has_partial_epoch && self.members.values().any(|it| it.lacks_user(ctx)) {
            return false;
        }
        let mut job = self.new_job(has_partial_epoch, ctx);
        let allowed = if self.is_empty() { Work::MAX } else { ctx.inline_work };
        let mut budget = Budget::on_shard(allowed);
        job.advance(&mut budget);
        ctx.effects.work += self.members.len() / 4 + (allowed - budget.left());
        // A member cannot stay at epoch 0, which means joining, so its first assignment is empty.
        if !job.is_done && self.epoch == 0 {
            self.next_epoch(job.cause.clone().unwrap_or_else(|| TOPICS_CHANGED.into()), &job, ctx);
        }
        // An inline result is small, so even a group that has just been admitted may have it.
        self.take_result(job, true, true, ctx);
        self.has_job()
    }

    fn new_job(&mut self, has_partial_epoch: bool, ctx: &Context) -> Box<Job> {
        let votes = |name: &&str| {
            self.members.values().filter(|member| member.assignor.as_deref() == Some(name)).count()
        };
        let assignor = ASSIGNORS.into_iter().rev().max_by_key(votes).expect("there is an assignor");
        let members = self.members.iter().map(|(id, member)| Subscriber {
            id: id.clone(),
            instance: member.instance.clone(),
            subscription: member.subscription.clone(),
            user: member.user.clone(),
            target: member.target.clone(),
        });
        self.next_assignment_ms = ctx.now.steady_ms + (self.members.len() / MEMBERS_PER_MS) as u64;
        (self.must_resolve, self.job_has_cause) = (false, self.waiting_cause.is_some());
        Box::new(Job {
            image: ctx.image.clone(),
            authorizer: ctx.authorizer.cloned(),
            members: members.collect(),
            assignor,
            cause: self.waiting_cause.take(),
            is_first: self.version.replace(ctx.version).is_none(),
            has_partial_epoch,
            store_work: work::for_bytes(self.member_bytes),
            last_topics: self.topics.clone(),
            last_resolved: self.resolved.clone(),
            resolver: Resolver::new(std::mem::take(&mut self.matches)),
            topics: None,
            is_done: false,
        })
    }

    pub(super) fn has_job(&self) -> bool {
        matches!(self.job, JobState::Waiting(_) | JobState::Running)
    }

    /// Whether a new group epoch is certain to come. A job without a cause may find no change.
    pub(super) fn is_assigning(&self) -> bool {
        self.waiting_cause.is_some() || (self.has_job() && self.job_has_cause)
    }

    pub(super) fn is_target_stale(&self) -> bool {
        self.waiting_cause.is_some() || (self.must_resolve && self.version.is_some())
    }

    /// The priority of the job that waits for a worker thread, if there is one.
    pub fn job_priority(&self) -> Option<Priority> {
        let JobState::Waiting(job) = &self.job else { return None };
        Some(match (job.resolver.is_matching, job.cause.as_ref().or(self.waiting_cause.as_ref())) {
            (false, _) => Priority::Assignment,
            (true, Some(_)) => Priority::RequestedMatch,
            (true, None) => Priority::BackgroundMatch,
        })
    }

    pub fn take_job(&mut self) -> Box<Job> {
        match std::mem::replace(&mut self.job, JobState::Running) {
            JobState::Waiting(job) => job,
            _ => unreachable!("only a group with a waiting job is in the queue"),
        }
    }

    /// Takes a job back from a worker thread. The group may have given up on the job meanwhile.
    pub fn job_returned(&mut self, job: Box<Job>, has_offsets: bool, ctx: &mut Context) {
        if let JobState::Running = self.job {
            self.take_result(job, false, has_offsets || !self.topics.is_empty(), ctx);
        }
    }

    /// Applies a job that has ended, or has it wait for its next piece. The result counts as a new
    /// group's, unless it `may_use_headroom`.
    fn take_result(
        &mut self,
        job: Box<Job>,
        is_inline: bool,
        may_use_headroom: bool,
        ctx: &mut Context,
    ) {
        let bytes = job.bytes();
        let held = may_use_headroom.then(|| self.bytes());
        let growth = bytes.saturating_sub(self.assignment_bytes);
        if ctx.group_memory.admit(growth, held, ErrorCode::GroupMaxSizeReached).is_err() {
            self.waiting_cause = job.cause.or(self.waiting_cause.take());
            (self.job, self.must_resolve) = (JobState::Refused, true);
            self.next_assignment_ms = ctx.now.steady_ms + MEMORY_RETRY_MS;
            self.assignment_bytes = assignment_bytes(&self.topics, 0);
            self.resolved = Arc::default();
            if self.epoch == 0 {
                (self.epoch, self.last_rebalance.must_store) = (1, true);
            }
        } else if job.is_done {
            (self.job, self.assignment_bytes) = (JobState::None, bytes);
            self.apply(*job, is_inline, ctx);
        } else {
            self.assignment_bytes += growth;
            self.job = JobState::Waiting(job);
        }
    }

    /// Gives the members their new targets. The result of a worker thread may be large, so each
    /// member's record is then left to its next heartbeat, which changes the member anyway.
    fn apply(&mut self, mut job: Job, stores_members: bool, ctx: &mut Context) {
        ctx.effects.work += job.members.len() / 2;
        if let Some(cause) = job.cause.take() {
            self.next_epoch(cause, &job, ctx);
            self.topics = job.topics.expect("a job that has ended has its topics");
            for Subscriber { id, instance, target, .. } in job.members {
                // A static member may have returned under a new member id since the job began.
                let id = instance.and_then(|it| self.instances.get(&it)).unwrap_or(&id);
                let Some(member) = self.members.get_mut(id) else { continue };
                if !Arc::ptr_eq(&std::mem::replace(&mut member.target, target), &member.target) {
                    let record = stores_members.then(|| member.record(id, ctx));
                    ctx.effects.records.extend(record);
                }
            }
        }
        (self.matches, self.resolved) = (job.resolver.matches, Arc::new(job.resolver.resolved));
    }

    fn next_epoch(&mut self, cause: String, job: &Job, ctx: &Context) {
        self.last_rebalance.record(cause, ctx);
        self.assignor = job.assignor.into();
        (self.epoch, self.last_rebalance.must_store) = (self.epoch % i32::MAX + 1, true);
    }
}
