//! The consumer group protocol (KIP-848). The coordinator computes each member's target assignment,
//! and heartbeats reconcile it. A partition is assigned only once its last owner has revoked it.

pub(crate) mod assign;
mod subscription;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use penstock_core::ErrorCode::{FencedInstanceId, UnknownMemberId};
use penstock_core::metadata::Image;
use penstock_core::{ApiError, ErrorCode, Millis, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::context::LastRebalance;
use crate::pattern::compile;
use crate::{
    ClientInfo, ConsumerGroupHeartbeat, Context, DescribedMember, MemberIdentity, Partitions,
    Record, Response, User, api_error,
};
use assign::{ASSIGNORS, MemberSpec};
use subscription::{RegexMatches, Subscription};

const LEAVING: i32 = -1;
/// The epoch of a static member that has left but will return. The member keeps its partitions
/// until its session times out.
const STATIC_LEAVING: i32 = -2;
/// The heartbeat interval for a member that waits for other members to revoke its partitions.
const EAGER_INTERVAL_MS: Millis = 250;
const MAX_SUBSCRIPTION_BYTES: usize = 1 << 20;
/// A group waits a millisecond for this many members between two target assignments, so that the
/// members of a large group share rebalances as they join and leave.
const MEMBERS_PER_MS: usize = 5;
/// A group smaller than this computes each target assignment at once.
const LARGE_GROUP: usize = 100;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ConsumerGroup {
    pub last_rebalance: LastRebalance,
    epoch: i32,
    assignor: String,
    /// The partition counts that the target assignment was computed for.
    topics: BTreeMap<TopicId, i32>,
    /// The members, each of which is stored in its own record.
    #[serde(skip)]
    members: BTreeMap<String, Member>,
    /// The topics version that `topics` was last checked against.
    #[serde(skip)]
    version: Option<u64>,
    /// Each member's topics when subscriptions were last resolved, in the order of `members`.
    #[serde(skip)]
    resolved: Vec<Arc<BTreeSet<TopicId>>>,
    /// Whether a member with a regex has changed its user since subscriptions were last resolved.
    #[serde(skip)]
    has_new_user: bool,
    /// Why a new target assignment is needed, while it waits for `next_assignment_ms`.
    #[serde(skip)]
    waiting_cause: Option<String>,
    #[serde(skip)]
    next_assignment_ms: Millis,
    #[serde(skip)]
    matches: RegexMatches,
    /// Every partition that a member is assigned or has yet to revoke.
    #[serde(skip)]
    held: Partitions,
    /// The member id of each static member, by its instance id.
    #[serde(skip)]
    instances: BTreeMap<String, String>,
    /// No member times out before this.
    #[serde(skip)]
    next_timeout_ms: Option<Millis>,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    instance: Option<String>,
    client: ClientInfo,
    rack: Option<String>,
    rebalance_timeout_ms: Millis,
    subscription: Subscription,
    assignor: Option<String>,
    epoch: i32,
    previous_epoch: i32,
    assigned: Partitions,
    /// The partitions that the member was told to revoke, and has not yet confirmed revoking.
    revoking: Partitions,
    target: Partitions,
    #[serde(skip)]
    user: Option<User>,
    #[serde(skip)]
    expires_ms: Millis,
    #[serde(skip)]
    revoke_by: Option<Millis>,
}

impl Member {
    fn held(&self) -> impl Iterator<Item = &PartitionId> {
        self.assigned.iter().chain(&self.revoking)
    }

    fn timeout_ms(&self) -> Millis {
        self.revoke_by.map_or(self.expires_ms, |due| due.min(self.expires_ms))
    }
}

impl ConsumerGroup {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn replay(&mut self, new: Self) {
        *self = Self { members: std::mem::take(&mut self.members), ..new };
    }

    pub fn replay_member(&mut self, id: String, member: Option<Member>) {
        match member {
            Some(member) => self.members.insert(id, member),
            None => self.members.remove(&id),
        };
    }

    pub fn resume(&mut self, ctx: &Context) {
        for (id, mut member) in std::mem::take(&mut self.members) {
            member.expires_ms = ctx.now.steady_ms + ctx.config.consumer_session_timeout_ms;
            member.revoke_by = (!member.revoking.is_empty())
                .then_some(ctx.now.steady_ms + member.rebalance_timeout_ms);
            self.insert_member(id, member);
        }
    }

    /// Adds a member to the group and its indexes. To change a member's partitions or its instance
    /// id, or to shorten a timeout, first call [`take_member`](Self::take_member).
    fn insert_member(&mut self, id: String, member: Member) {
        self.held.extend(member.held());
        self.instances.extend(member.instance.clone().map(|instance| (instance, id.clone())));
        self.next_timeout_ms = self.next_timeout_ms.into_iter().chain([member.timeout_ms()]).min();
        self.members.insert(id, member);
    }

    fn take_member(&mut self, id: &str) -> Option<Member> {
        let member = self.members.remove(id)?;
        member.held().for_each(|partition| _ = self.held.remove(partition));
        member.instance.iter().for_each(|instance| _ = self.instances.remove(instance));
        Some(member)
    }

    /// Validates the parts of a heartbeat that do not depend on the group.
    pub fn check(heartbeat: &ConsumerGroupHeartbeat, ctx: &Context) -> Result<(), ApiError> {
        let invalid = |cause: &str| Err(ErrorCode::InvalidRequest.because(cause));
        let subscribes = heartbeat.topics.is_some() || heartbeat.regex.is_some();
        let name_bytes: usize = heartbeat.topics.iter().flatten().map(String::len).sum();
        match heartbeat.identity.generation {
            _ if !ctx.config.offers_consumer_protocol => {
                let cause = "group.coordinator.rebalance.protocols does not list consumer";
                return Err(ErrorCode::UnsupportedVersion.because(cause));
            }
            ..STATIC_LEAVING => return invalid("there is no such member epoch"),
            STATIC_LEAVING if heartbeat.identity.instance.is_none() => {
                return invalid("only a static member can leave with epoch -2");
            }
            0 if !subscribes || heartbeat.rebalance_timeout_ms.is_none() => {
                return invalid("a member joins with a subscription and a rebalance timeout");
            }
            _ if name_bytes > MAX_SUBSCRIPTION_BYTES => {
                return invalid("the subscription's names take more than 1 MiB");
            }
            _ => {}
        }
        if let Some(name) = heartbeat.assignor.as_deref().filter(|it| !ASSIGNORS.contains(it)) {
            let cause = format!("there is no assignor {name}, only {}", ASSIGNORS.join(" and "));
            return Err(ErrorCode::UnsupportedAssignor.because(cause));
        }
        heartbeat.regex.as_deref().map_or(Ok(()), |regex| compile(regex).map(drop))
    }

    pub fn check_epoch(&self, identity: &MemberIdentity) -> Result<(), ApiError> {
        match self.members.get(&identity.member) {
            Some(member) if member.epoch == identity.generation => Ok(()),
            Some(_) => Err(api_error(ErrorCode::StaleMemberEpoch)),
            None => Err(api_error(UnknownMemberId)),
        }
    }

    pub fn heartbeat(
        &mut self,
        heartbeat: ConsumerGroupHeartbeat,
        ctx: &mut Context,
    ) -> Result<Response, ApiError> {
        Self::check(&heartbeat, ctx)?;
        let epoch = heartbeat.identity.generation;
        let interval_ms = ctx.config.consumer_heartbeat_interval_ms;
        let (id, is_new) = if epoch == 0 {
            self.add_member(&heartbeat, ctx)?
        } else {
            (self.find_member(&heartbeat)?, false)
        };
        let member = self.members.get_mut(&id).expect("it has been admitted or recognized");
        member.expires_ms = ctx.now.steady_ms + ctx.config.consumer_session_timeout_ms;
        if epoch < 0 {
            if epoch == STATIC_LEAVING {
                let mut member = self.take_member(&id).expect("it is a member");
                (member.epoch, member.revoking, member.revoke_by) =
                    (STATIC_LEAVING, Partitions::new(), None);
                self.insert_member(id.clone(), member);
                self.store_member(&id, ctx);
            } else {
                self.remove([(id.clone(), "left")], ctx);
            }
            let (member, assignment) = (id, None);
            return Ok(Response::ConsumerGroupHeartbeat { member, epoch, interval_ms, assignment });
        }
        self.has_new_user |= member.subscription.regex.is_some() && member.user != heartbeat.user;
        member.user = heartbeat.user;
        let before = member.clone();
        if epoch == 0 {
            // A joining member inherits its predecessor's partitions, but not its subscription.
            (member.subscription, member.assignor, member.rack) = Default::default();
        }
        member.subscription.update(heartbeat.topics, heartbeat.regex);
        member.assignor = heartbeat.assignor.or(member.assignor.take());
        member.rack = heartbeat.rack.or(member.rack.take());
        member.rebalance_timeout_ms =
            heartbeat.rebalance_timeout_ms.unwrap_or(member.rebalance_timeout_ms);
        member.client = heartbeat.client;
        let has_changed =
            (&member.subscription, &member.assignor) != (&before.subscription, &before.assignor);
        let why =
            if is_new { Some("joined") } else { has_changed.then_some("changed its subscription") };
        self.update_target(why.map(|why| format!("member {id} {why}")), ctx);
        // A joining member owns no partitions, whatever it owned before.
        let owned = if epoch == 0 { Some(Partitions::new()) } else { heartbeat.owned };
        self.reconcile(&id, owned.as_ref(), ctx);

        let member = &self.members[&id];
        if *member != before || epoch == 0 {
            self.store_member(&id, ctx);
        }
        let has_new_assignment =
            epoch != member.epoch || member.assigned != *owned.as_ref().unwrap_or(&before.assigned);
        let assignment = (has_new_assignment
            || !member.revoking.is_empty()
            || heartbeat.rebalance_timeout_ms.is_some())
        .then(|| member.assigned.clone());
        let is_waiting = member.assigned != member.target || (epoch == 0 && self.is_target_stale());
        let interval_ms = if is_waiting { interval_ms.min(EAGER_INTERVAL_MS) } else { interval_ms };
        let epoch = member.epoch;
        Ok(Response::ConsumerGroupHeartbeat { member: id, epoch, interval_ms, assignment })
    }

    /// Adds a joining member. Returns the member's id, and whether the member is new to the group.
    fn add_member(
        &mut self,
        heartbeat: &ConsumerGroupHeartbeat,
        ctx: &mut Context,
    ) -> Result<(String, bool), ApiError> {
        let identity = &heartbeat.identity;
        let id = if identity.member.is_empty() {
            ctx.new_member_id(&heartbeat.client.id)
        } else {
            identity.member.clone()
        };
        let owner = identity.instance.as_ref().and_then(|instance| self.instances.get(instance));
        let member = match owner.map(|id| (id.clone(), self.members[id].epoch)) {
            Some((other, epoch))
                if other != id && (epoch != STATIC_LEAVING || self.members.contains_key(&id)) =>
            {
                return Err(ErrorCode::UnreleasedInstanceId
                    .because(format!("member {other} has that instance id")));
            }
            Some((other, _)) if other != id => {
                ctx.effects.records.push(Record::member::<Member>(ctx.group, &other, None));
                self.take_member(&other)
            }
            _ => self.take_member(&id),
        };
        let (is_new, count) = (member.is_none(), self.members.len());
        if is_new && count >= ctx.config.max_consumers {
            let cause = format!("the group has reached its limit of {count} members");
            return Err(ErrorCode::GroupMaxSizeReached.because(cause));
        }
        let member = Member {
            instance: identity.instance.clone(),
            epoch: 0,
            expires_ms: ctx.now.steady_ms + ctx.config.consumer_session_timeout_ms,
            ..member.unwrap_or_default()
        };
        self.insert_member(id.clone(), member);
        Ok((id, is_new))
    }

    fn find_member(&self, heartbeat: &ConsumerGroupHeartbeat) -> Result<String, ApiError> {
        let identity = &heartbeat.identity;
        let Some(member) = self.members.get(&identity.member) else {
            let is_replaced =
                identity.instance.as_ref().is_some_and(|it| self.instances.contains_key(it));
            return Err(api_error(if is_replaced { FencedInstanceId } else { UnknownMemberId }));
        };
        // The response that gave the member its current epoch may have been lost.
        let missed_one = identity.generation == member.previous_epoch
            && member.epoch != STATIC_LEAVING
            && heartbeat.owned.as_ref().is_some_and(|owned| owned.is_subset(&member.assigned));
        if identity.generation <= LEAVING || identity.generation == member.epoch || missed_one {
            return Ok(identity.member.clone());
        }
        let cause = format!("the member's epoch is {}, not {}", member.epoch, identity.generation);
        Err(ErrorCode::FencedMemberEpoch.because(cause))
    }

    /// Removes members for an operator, who names each by its id or by its instance id alone.
    pub fn remove_members<'a>(
        &mut self,
        all: impl Iterator<Item = &'a MemberIdentity>,
        ctx: &mut Context,
    ) -> Vec<Option<ErrorCode>> {
        let mut gone = BTreeMap::new();
        let outcome = |identity: &MemberIdentity| {
            let id = match &identity.instance {
                Some(instance) => self.instances.get(instance),
                None => self.members.get_key_value(&identity.member).map(|found| found.0),
            };
            match id.filter(|id| !gone.contains_key(*id)) {
                None => Some(UnknownMemberId),
                Some(id) if !identity.member.is_empty() && identity.member != *id => {
                    Some(FencedInstanceId)
                }
                Some(id) => {
                    gone.insert(id.clone(), "was removed by an operator");
                    None
                }
            }
        };
        let codes = all.map(outcome).collect();
        self.remove(gone, ctx);
        codes
    }

    fn store_member(&self, id: &str, ctx: &mut Context) {
        ctx.effects.records.push(Record::member(ctx.group, id, self.members.get(id)));
    }

    /// Removes members, and computes one new target assignment, with the first as its cause.
    fn remove(
        &mut self,
        gone: impl IntoIterator<Item = (String, &'static str)>,
        ctx: &mut Context,
    ) {
        let mut cause = None;
        for (id, why) in gone {
            self.take_member(&id);
            self.store_member(&id, ctx);
            cause.get_or_insert_with(|| format!("member {id} {why}"));
        }
        if cause.is_some() {
            self.update_target(cause, ctx);
        }
    }

    /// Computes a new target assignment, if there is a `cause` or the subscribed topics have
    /// changed. A large group may leave that to a later tick.
    fn update_target(&mut self, cause: Option<String>, ctx: &mut Context) {
        self.waiting_cause = self.waiting_cause.take().or(cause);
        let may_wait =
            self.members.len() >= LARGE_GROUP && ctx.now.steady_ms < self.next_assignment_ms;
        if self.version == Some(ctx.version) && (may_wait || !self.is_target_stale()) {
            return;
        }
        let cause = self.waiting_cause.take();
        // After a load, wait until every user is known, to spare a consistent group a rebalance.
        let is_consistent =
            self.epoch > 0 && self.members.values().all(|it| it.epoch <= self.epoch);
        let is_loaded = cause.is_none() && self.version.is_none();
        if is_loaded && is_consistent && self.members.values().any(|it| it.lacks_user(ctx)) {
            return;
        }
        let last_version = self.version.replace(ctx.version);
        self.next_assignment_ms = ctx.now.steady_ms + (self.members.len() / MEMBERS_PER_MS) as u64;
        let resolved = subscription::resolve(self.members.values(), &mut self.matches, ctx);
        let has_same_topics = resolved == self.resolved;
        (self.resolved, self.has_new_user) = (resolved.clone(), false);
        let count = |id: &TopicId| (*id, ctx.image.topics[id].partitions.len() as i32);
        let distinct: BTreeMap<_, _> = resolved.iter().map(|it| (Arc::as_ptr(it), it)).collect();
        let topics: BTreeMap<_, _> =
            distinct.values().flat_map(|topics| topics.iter().map(count)).collect();
        let cause = cause.or_else(|| {
            (topics != self.topics).then(|| "its topics or their partitions changed".into())
        });
        // After a load, always check the targets, since the log may hold only part of a rebalance.
        if cause.is_none() && last_version.is_some() && has_same_topics {
            return;
        }
        let votes = |name: &&str| {
            self.members.values().filter(|member| member.assignor.as_deref() == Some(name)).count()
        };
        let assignor = ASSIGNORS.into_iter().rev().max_by_key(votes).expect("there is an assignor");
        let specs = self.members.values().zip(&resolved);
        let specs = specs.map(|(member, topics)| MemberSpec { topics, held: &member.target });
        let targets = assign::assign(assignor, &specs.collect::<Vec<_>>(), &topics);
        let is_incomplete = || {
            let mut members = self.members.values().zip(&targets);
            self.epoch == 0 || members.any(|(it, new)| it.target != *new || it.epoch > self.epoch)
        };
        let why = match last_version {
            Some(_) => "the topics that its members may describe changed",
            None => "its coordinator changed during a rebalance",
        };
        let cause = cause.or_else(|| is_incomplete().then(|| why.into()));
        let Some(cause) = cause else { return };
        self.last_rebalance.record(cause, ctx);
        (self.assignor, self.topics) = (assignor.into(), topics);
        (self.epoch, self.last_rebalance.must_store) = (self.epoch % i32::MAX + 1, true);
        for ((id, member), target) in self.members.iter_mut().zip(targets) {
            if member.target != target {
                member.target = target;
                ctx.effects.records.push(Record::member(ctx.group, id, Some(member)));
            }
        }
    }

    fn is_target_stale(&self) -> bool {
        self.waiting_cause.is_some() || (self.has_new_user && self.version.is_some())
    }

    /// Moves a member one step towards its target assignment.
    fn reconcile(&mut self, id: &str, owned: Option<&Partitions>, ctx: &Context) {
        let mut member = self.take_member(id).expect("it is a member");
        if owned.is_some_and(|owned| owned.is_disjoint(&member.revoking)) {
            (member.revoking, member.revoke_by) = (Partitions::new(), None);
        }
        let surplus = &member.assigned - &member.target;
        if member.revoking.is_empty() && !surplus.is_empty() {
            member.assigned = &member.assigned - &surplus;
            // A member that reports never owning these partitions has no revocation to acknowledge.
            if owned.is_none_or(|owned| !owned.is_disjoint(&surplus)) {
                (member.revoking, member.revoke_by) =
                    (surplus, Some(ctx.now.steady_ms + member.rebalance_timeout_ms));
            }
        }
        if member.revoking.is_empty() {
            member.assigned.extend(member.target.iter().filter(|it| !self.held.contains(it)));
            if member.epoch != self.epoch {
                member.previous_epoch = std::mem::replace(&mut member.epoch, self.epoch);
            }
        }
        self.insert_member(id.into(), member);
    }

    pub fn deadline(&self) -> Option<Millis> {
        let assignment = self.is_target_stale().then_some(self.next_assignment_ms);
        self.next_timeout_ms.into_iter().chain(assignment).min().filter(|_| !self.is_empty())
    }

    pub fn tick(&mut self, ctx: &mut Context) {
        let now_ms = ctx.now.steady_ms;
        let gone = self.members.iter().filter_map(|(id, member)| match member.revoke_by {
            _ if member.expires_ms <= now_ms => {
                Some((id.clone(), "sent no heartbeat within the session timeout"))
            }
            Some(due) if due <= now_ms => {
                Some((id.clone(), "did not give up its partitions in time"))
            }
            _ => None,
        });
        self.remove(gone.collect::<Vec<_>>(), ctx);
        self.next_timeout_ms = self.members.values().map(Member::timeout_ms).min();
        if self.is_target_stale() {
            self.update_target(None, ctx);
        }
    }

    pub fn subscribed(&self, image: &Image) -> BTreeSet<String> {
        let matched =
            self.topics.keys().filter_map(|id| Some(image.topics.get(id)?.name.to_string()));
        let named = self.members.values().flat_map(|it| it.subscription.topics.iter().cloned());
        matched.chain(named).collect()
    }

    pub fn state_name(&self) -> &'static str {
        let has_arrived =
            |member: &Member| member.epoch == self.epoch && member.assigned == member.target;
        match self.members.values().all(has_arrived) {
            _ if self.is_empty() => "Empty",
            _ if self.waiting_cause.is_some() => "Assigning",
            true => "Stable",
            false => "Reconciling",
        }
    }

    pub fn describe(&self) -> (i32, String, Vec<DescribedMember>) {
        let members = self.members.iter().map(|(id, member)| DescribedMember {
            id: id.clone(),
            instance: member.instance.clone(),
            client: member.client.clone(),
            epoch: member.epoch,
            rack: member.rack.clone(),
            topics: member.subscription.topics.clone(),
            regex: member.subscription.regex.clone(),
            assigned: member.assigned.clone(),
            target: member.target.clone(),
            ..DescribedMember::default()
        });
        (self.epoch, self.assignor.clone(), members.collect())
    }
}
