//! The consumer group protocol (KIP-848). The coordinator computes each member's target assignment,
//! and heartbeats reconcile it. A partition is assigned only once its last owner has revoked it.

pub(crate) mod assign;
mod assignment_epochs;
mod classic_members;
pub(crate) mod embedded;
mod migration;
mod subscription;
mod target;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use penstock_core::ErrorCode::{FencedInstanceId, UnknownMemberId};
use penstock_core::metadata::{FeatureLevel, Image};
use penstock_core::{ApiError, ErrorCode, Millis, PartitionId};
use serde::{Deserialize, Serialize};

use crate::context::LastRebalance;
use crate::pattern::Pattern;
use crate::record::{self, Unreadable};
use crate::request::offsets::topic_id;
use crate::work;
use crate::{
    ClientInfo, ConsumerGroupHeartbeat, Context, DescribedMember, MemberIdentity, NamedPartition,
    OffsetAndMetadata, Partitions, Record, Response, User, api_error,
};
use assign::ASSIGNORS;
use assignment_epochs::AssignmentEpochs;
use embedded::MAX_SUBSCRIPTION_BYTES;
use subscription::{RegexMatches, Subscription, Topics};
pub use target::{Job, Priority};
use target::{JobState, LARGE_GROUP, PartitionCounts};

const LEAVING: i32 = -1;
/// The epoch of a static member that has left but will return. The member keeps its partitions
/// until its session times out.
const STATIC_LEAVING: i32 = -2;
/// The heartbeat interval for a member that waits for other members to revoke its partitions.
const EAGER_INTERVAL_MS: Millis = 250;
/// The memory of a group's maps of members, of each member apart from its strings and partitions,
/// and of each subscribed name apart from its text.
const MAPS_BYTES: usize = 3072;
const MEMBER_BYTES: usize = 1536;
const NAME_BYTES: usize = 64;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ConsumerGroup {
    pub last_rebalance: LastRebalance,
    epoch: i32,
    assignor: String,
    /// The partition counts that the target assignment was computed for.
    topics: Arc<PartitionCounts>,
    /// The members, each of which is stored in its own record.
    #[serde(skip)]
    members: BTreeMap<String, Member>,
    /// The topics version that `topics` was last checked against.
    #[serde(skip)]
    version: Option<u64>,
    /// Each member's topics when subscriptions were last resolved, in the order of `members`.
    #[serde(skip)]
    resolved: Arc<Vec<Topics>>,
    /// Whether subscriptions must be resolved again although no member has joined, left or changed
    /// its subscription, as when a member with a regex has changed its user.
    #[serde(skip)]
    must_resolve: bool,
    /// Why a new target assignment is needed, while it waits for `next_assignment_ms`.
    #[serde(skip)]
    waiting_cause: Option<String>,
    #[serde(skip)]
    next_assignment_ms: Millis,
    #[serde(skip)]
    job: JobState,
    /// Whether the last job began with a cause for a new group epoch.
    #[serde(skip)]
    job_has_cause: bool,
    #[serde(skip)]
    matches: RegexMatches,
    /// The sum of the members' `bytes`.
    #[serde(skip)]
    member_bytes: usize,
    /// The memory of the assignment, and of the matches and resolved subscriptions behind it.
    #[serde(skip)]
    assignment_bytes: usize,
    /// Every partition that a member is assigned or has yet to revoke.
    #[serde(skip)]
    held: Partitions,
    /// The member id of each static member, by its instance id.
    #[serde(skip)]
    instances: BTreeMap<String, String>,
    /// How many of the members are classic.
    #[serde(skip)]
    classic_count: usize,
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
    assigned: Arc<Partitions>,
    /// The partitions that the member was told to revoke, and has not yet confirmed revoking.
    revoking: Arc<Partitions>,
    target: Arc<Partitions>,
    /// This field and `classic` follow the others in the record, from feature level 2 on.
    #[serde(skip)]
    assignment_epochs: AssignmentEpochs,
    #[serde(skip)]
    classic: Option<Arc<ClassicMetadata>>,
    #[serde(skip)]
    user: Option<Arc<User>>,
    /// The member's memory apart from its partitions, as of when the member was last counted.
    #[serde(skip)]
    bytes: usize,
    #[serde(skip)]
    expires_ms: Millis,
    /// When the member must have revoked its partitions or, if it is classic, joined or synced.
    #[serde(skip)]
    revoke_by: Option<Millis>,
    /// Whether the member is classic, and has joined without syncing.
    #[serde(skip)]
    needs_sync: bool,
}

/// What a member on the classic protocol joined with.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct ClassicMetadata {
    session_timeout_ms: Millis,
    /// At least one protocol, each with its metadata, in order of preference.
    protocols: Vec<(String, Bytes)>,
}

/// The memory of a member that has these strings and subscribes to these names.
fn member_bytes(strings: [Option<&str>; 5], names: &BTreeSet<String>) -> usize {
    // A member's id and its instance id are each kept in several places.
    let strings = strings.into_iter().flatten().map(|string| 3 * string.len());
    MEMBER_BYTES + strings.chain(names.iter().map(|name| NAME_BYTES + name.len())).sum::<usize>()
}

impl Member {
    fn count_bytes(&self, id: &str) -> usize {
        let Self { instance, client, rack, subscription: Subscription { topics, regex }, .. } =
            self;
        let (instance, rack, regex) = (instance.as_deref(), rack.as_deref(), regex.as_deref());
        let protocols = self.classic.iter().flat_map(|classic| &classic.protocols);
        let classic: usize = protocols.map(|(name, it)| NAME_BYTES + name.len() + it.len()).sum();
        classic + member_bytes([Some(id), instance, Some(&client.id), rack, regex], topics)
    }

    fn record(&self, id: &str, ctx: &Context) -> Record {
        match ctx.image.level {
            FeatureLevel::V1 => Record::member(ctx.group, id, Some(self)),
            _ => Record::member_v2(ctx.group, id, &(self, &self.assignment_epochs, &self.classic)),
        }
    }

    pub fn decode(value: Option<&[u8]>) -> Result<Option<Self>, Unreadable> {
        if let Some((member, assignment_epochs, classic)) = record::decode_v2(value)? {
            let member = Self { assignment_epochs, classic, ..member };
            let has_protocol = member.classic.as_ref().is_none_or(|it| !it.protocols.is_empty());
            return if has_protocol { Ok(Some(member)) } else { Err(Unreadable) };
        }
        let with_epochs =
            |it: Self| Self { assignment_epochs: AssignmentEpochs::all_in(it.epoch), ..it };
        Ok(record::decode_state(value)?.map(with_epochs))
    }

    /// Whether the member's regex cannot be resolved yet. A member's user is not stored, so a new
    /// coordinator learns the user from the next heartbeat.
    fn lacks_user(&self, ctx: &Context) -> bool {
        ctx.authorizer.is_some() && self.subscription.regex.is_some() && self.user.is_none()
    }

    fn held(&self) -> impl Iterator<Item = &PartitionId> {
        self.assigned.iter().chain(self.revoking.iter())
    }

    fn timeout_ms(&self) -> Millis {
        self.revoke_by.map_or(self.expires_ms, |due| due.min(self.expires_ms))
    }
}

impl ConsumerGroup {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn bytes(&self) -> usize {
        let maps = if self.is_empty() { 0 } else { MAPS_BYTES };
        maps + self.member_bytes + self.assignment_bytes
    }

    /// The memory that a heartbeat would add, apart from any partitions that it leads to.
    pub fn growth(&self, heartbeat: &ConsumerGroupHeartbeat) -> usize {
        let ConsumerGroupHeartbeat { identity, client, rack, topics, regex, .. } = heartbeat;
        let is_unchanged = rack.is_none() && topics.is_none() && regex.is_none();
        let instance = identity.instance.as_deref();
        let id =
            instance.and_then(|it| self.instances.get(it)).filter(|_| identity.generation == 0);
        let old = self.members.get(id.unwrap_or(&identity.member));
        if identity.generation != 0 && (identity.generation < 0 || is_unchanged || old.is_none()) {
            return 0;
        }
        let (none, kept) = (BTreeSet::new(), old.filter(|_| identity.generation != 0));
        let rack = rack.as_deref().or(kept.and_then(|it| it.rack.as_deref()));
        let regex = regex.as_deref().or(kept.and_then(|it| it.subscription.regex.as_deref()));
        let names = topics.as_ref().or(kept.map(|it| &*it.subscription.topics)).unwrap_or(&none);
        let strings = [Some(&*identity.member), instance, Some(&client.id), rack, regex];
        let maps = if self.is_empty() { MAPS_BYTES } else { 0 };
        maps + member_bytes(strings, names).saturating_sub(old.map_or(0, |old| old.bytes))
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
        let session_ms = ctx.settings().consumer_session_timeout_ms;
        for (id, mut member) in std::mem::take(&mut self.members) {
            let own_ms = member.classic.as_ref().map(|classic| classic.session_timeout_ms);
            member.expires_ms = ctx.now.steady_ms + own_ms.unwrap_or(session_ms);
            member.revoke_by = (!member.revoking.is_empty())
                .then_some(ctx.now.steady_ms + member.rebalance_timeout_ms);
            if member.assigned == member.target {
                member.assigned = member.target.clone();
            }
            self.insert_member(id, member);
        }
        self.assignment_bytes = target::assignment_bytes(&self.topics, 0);
    }

    /// Adds a member to the group and its indexes. To change a member's instance id, first call
    /// [`take_member`](Self::take_member).
    fn insert_member(&mut self, id: String, mut member: Member) {
        member.bytes = member.count_bytes(&id);
        self.member_bytes += member.bytes;
        self.classic_count += usize::from(member.classic.is_some());
        self.held.extend(member.held());
        self.instances.extend(member.instance.clone().map(|instance| (instance, id.clone())));
        self.next_timeout_ms = self.next_timeout_ms.into_iter().chain([member.timeout_ms()]).min();
        self.members.insert(id, member);
    }

    fn take_member(&mut self, id: &str) -> Option<Member> {
        let member = self.members.remove(id)?;
        self.member_bytes -= member.bytes;
        self.classic_count -= usize::from(member.classic.is_some());
        member.held().for_each(|partition| _ = self.held.remove(partition));
        member.instance.iter().for_each(|instance| _ = self.instances.remove(instance));
        Some(member)
    }

    /// Validates the parts of a heartbeat that do not depend on the group.
    pub fn check(heartbeat: &ConsumerGroupHeartbeat, ctx: &mut Context) -> Result<(), ApiError> {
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
        let Some(regex) = heartbeat.regex.as_deref().filter(|it| !it.is_empty()) else {
            return Ok(());
        };
        let pattern = Pattern::compile(regex);
        // A regex that is refused may have been compiled up to the size limit.
        let large = pattern.as_ref().map_or(work::PIECE, Pattern::first_match_work);
        ctx.effects.work += Pattern::compile_work(regex) + large;
        pattern.map(drop)
    }

    fn unknown_member(&self, identity: &MemberIdentity) -> ApiError {
        let owner = identity.instance.as_ref().and_then(|it| self.instances.get(it));
        let is_replaced = owner.is_some_and(|owner| *owner != identity.member);
        api_error(if is_replaced { FencedInstanceId } else { UnknownMemberId })
    }

    /// Checks the member epoch of an OffsetFetch, or of a commit of `committed`. A commit may have
    /// an older epoch, if the member has held each of its partitions since then (KIP-1251).
    pub fn check_epoch(
        &self,
        identity: &MemberIdentity,
        committed: Option<&[(NamedPartition, OffsetAndMetadata)]>,
        image: &Image,
    ) -> Result<(), ApiError> {
        let member =
            self.members.get(&identity.member).ok_or_else(|| self.unknown_member(identity))?;
        let is_still_held = |at: &NamedPartition| {
            topic_id(image, at).map(|topic| PartitionId { topic, index: at.1 }).is_some_and(|id| {
                (member.assigned.contains(&id) || member.revoking.contains(&id))
                    && member.assignment_epochs.of(&id) <= identity.generation
            })
        };
        let is_valid = identity.generation == member.epoch
            || (identity.generation < member.epoch
                && committed.is_some_and(|all| all.iter().all(|(at, _)| is_still_held(at))));
        match &member.classic {
            _ if is_valid => Ok(()),
            Some(_) => Err(api_error(ErrorCode::IllegalGeneration)),
            None => Err(api_error(ErrorCode::StaleMemberEpoch)),
        }
    }

    pub fn heartbeat(
        &mut self,
        heartbeat: ConsumerGroupHeartbeat,
        ctx: &mut Context,
    ) -> Result<Response, ApiError> {
        Self::check(&heartbeat, ctx)?;
        let epoch = heartbeat.identity.generation;
        let interval_ms = ctx.settings().consumer_heartbeat_interval_ms;
        let (id, is_new) = if epoch == 0 {
            self.add_member(&heartbeat, ctx)?
        } else {
            (self.find_member(&heartbeat)?, false)
        };
        let member = self.members.get_mut(&id).expect("it has been admitted or recognized");
        member.expires_ms = ctx.now.steady_ms + ctx.settings().consumer_session_timeout_ms;
        if epoch < 0 {
            if epoch == STATIC_LEAVING {
                let mut member = self.take_member(&id).expect("it is a member");
                (member.epoch, member.revoking, member.revoke_by) =
                    (STATIC_LEAVING, Arc::default(), None);
                self.insert_member(id.clone(), member);
                self.store_member(&id, ctx);
            } else {
                self.remove([(id.clone(), "left")], ctx);
            }
            let (member, assignment) = (id, None);
            return Ok(Response::ConsumerGroupHeartbeat { member, epoch, interval_ms, assignment });
        }
        if member.user.as_deref() != heartbeat.user.as_ref() {
            self.must_resolve |= member.subscription.regex.is_some();
            member.user = heartbeat.user.map(Arc::new);
        }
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
        if *member != before {
            self.member_bytes -= member.bytes;
            member.bytes = member.count_bytes(&id);
            self.member_bytes += member.bytes;
        }
        let has_started_job = self.update_target(why.map(|why| format!("member {id} {why}")), ctx);
        // A joining member owns no partitions, whatever it owned before.
        let owned = if epoch == 0 { Some(Partitions::new()) } else { heartbeat.owned };
        self.reconcile(&id, owned.as_ref(), ctx);

        let member = &self.members[&id];
        if *member != before || epoch == 0 {
            self.store_member(&id, ctx);
        }
        let has_new_assignment = epoch != member.epoch
            || owned
                .as_ref()
                .map_or_else(|| member.assigned != before.assigned, |it| *it != *member.assigned);
        let assignment = (has_new_assignment
            || !member.revoking.is_empty()
            || heartbeat.rebalance_timeout_ms.is_some())
        .then(|| member.assigned.clone());
        let expects_target = match epoch {
            0 => self.is_assigning() || self.is_target_stale(),
            _ => self.is_assigning() && member.assigned.is_empty(),
        };
        let is_waiting = member.assigned != member.target || expects_target || has_started_job;
        let interval_ms = match self.members.len() {
            _ if !is_waiting => interval_ms,
            ..LARGE_GROUP => interval_ms.min(EAGER_INTERVAL_MS),
            // A large group's members would otherwise keep arriving all at once.
            count => interval_ms.min(EAGER_INTERVAL_MS + ctx.rng.u64(..count as Millis / 2)),
        };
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
        // A static classic member does not announce that it stops, so its instance id is always free.
        let has_left = |member: &Member| member.epoch == STATIC_LEAVING || member.classic.is_some();
        let member = match owner.map(|id| (id.clone(), has_left(&self.members[id]))) {
            Some((other, has_left))
                if other != id && (!has_left || self.members.contains_key(&id)) =>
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
            classic: None,
            revoke_by: None,
            needs_sync: false,
            expires_ms: ctx.now.steady_ms + ctx.settings().consumer_session_timeout_ms,
            ..member.unwrap_or_default()
        };
        self.insert_member(id.clone(), member);
        Ok((id, is_new))
    }

    fn find_member(&self, heartbeat: &ConsumerGroupHeartbeat) -> Result<String, ApiError> {
        let identity = &heartbeat.identity;
        let member = self.members.get(&identity.member).filter(|it| it.classic.is_none());
        let member = member.ok_or_else(|| self.unknown_member(identity))?;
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

    /// Removes members for LeaveGroup. An operator may name a member by its instance id alone.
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
                    let has_left = self.members[id].classic.is_some() && identity.member == *id;
                    gone.insert(
                        id.clone(),
                        if has_left { "left" } else { "was removed by an operator" },
                    );
                    None
                }
            }
        };
        let codes = all.map(outcome).collect();
        self.remove(gone, ctx);
        codes
    }

    fn store_member(&self, id: &str, ctx: &mut Context) {
        let record = self.members.get(id).map(|member| member.record(id, ctx));
        ctx.effects
            .records
            .push(record.unwrap_or_else(|| Record::member::<()>(ctx.group, id, None)));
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

    /// Moves a member one step towards its target assignment.
    fn reconcile(&mut self, id: &str, owned: Option<&Partitions>, ctx: &mut Context) {
        let (member, held) = (self.members.get_mut(id).expect("it is a member"), &mut self.held);
        ctx.effects.work += work::for_scan(owned.map_or(0, Partitions::len));
        let mut release = |partitions: &Partitions| {
            ctx.effects.work += partitions.len() / 8;
            for partition in partitions {
                held.remove(partition);
                member.assignment_epochs.remove(partition);
            }
        };
        if !member.revoking.is_empty() {
            if owned.is_none_or(|owned| !owned.is_disjoint(&member.revoking)) {
                return;
            }
            release(&member.revoking);
            (member.revoking, member.revoke_by) = (Arc::default(), None);
        }
        if member.assigned != member.target {
            let surplus = &*member.assigned - &member.target;
            if !surplus.is_empty() {
                member.assigned = Arc::new(&*member.assigned - &surplus);
                // A member that reports never owning these partitions has no revocation to
                // acknowledge.
                if owned.is_none_or(|owned| !owned.is_disjoint(&surplus)) {
                    let due = ctx.now.steady_ms + member.rebalance_timeout_ms;
                    (member.revoking, member.revoke_by) = (Arc::new(surplus), Some(due));
                    self.next_timeout_ms = self.next_timeout_ms.into_iter().chain([due]).min();
                    return;
                }
                release(&surplus);
            }
            ctx.effects.work += member.target.len() / 8;
            let missing = member.target.difference(&member.assigned).copied();
            let free = Vec::from_iter(missing.filter(|partition| held.insert(*partition)));
            match member.assigned.is_empty() {
                true => member.assignment_epochs = AssignmentEpochs::all_in(self.epoch),
                false => member.assignment_epochs.add(&free, self.epoch),
            }
            if member.assigned.len() + free.len() == member.target.len() {
                member.assigned = member.target.clone();
            } else if !free.is_empty() {
                Arc::make_mut(&mut member.assigned).extend(free);
            }
        }
        // What a joining member inherits from its predecessor counts as assigned now.
        if member.epoch == 0 {
            member.assignment_epochs = AssignmentEpochs::all_in(self.epoch);
        }
        if member.epoch != self.epoch {
            member.previous_epoch = std::mem::replace(&mut member.epoch, self.epoch);
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        let is_due = self.is_target_stale() && !self.has_job();
        let assignment = is_due.then_some(self.next_assignment_ms);
        self.next_timeout_ms.into_iter().chain(assignment).min().filter(|_| !self.is_empty())
    }

    pub fn tick(&mut self, ctx: &mut Context) {
        ctx.effects.work += work::for_scan(2 * self.members.len());
        let now_ms = ctx.now.steady_ms;
        let gone = self.members.iter().filter_map(|(id, member)| match member.revoke_by {
            _ if member.expires_ms <= now_ms => {
                Some((id.clone(), "sent no heartbeat within the session timeout"))
            }
            Some(due) if due <= now_ms && member.classic.is_some() => Some((
                id.clone(),
                if member.needs_sync {
                    "joined and never synced"
                } else {
                    "did not rejoin in time"
                },
            )),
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

    /// The topics that the members subscribe to, or `None` while a regex has yet to be matched.
    pub fn subscribed(&self, image: &Image) -> Option<BTreeSet<String>> {
        let subscriptions = || self.members.values().map(|member| &member.subscription);
        let is_unsettled = self.has_job() || self.is_target_stale();
        if is_unsettled && subscriptions().any(|it| it.regex.is_some()) {
            return None;
        }
        let mut lists = Vec::from_iter(subscriptions().map(|it| &it.topics));
        lists.dedup();
        let matched =
            self.topics.keys().filter_map(|id| Some(image.topics.get(id)?.name.to_string()));
        Some(matched.chain(lists.into_iter().flat_map(|names| names.iter().cloned())).collect())
    }

    pub fn state_name(&self) -> &'static str {
        let has_arrived =
            |member: &Member| member.epoch == self.epoch && member.assigned == member.target;
        match self.members.values().all(has_arrived) {
            _ if self.is_empty() => "Empty",
            _ if self.is_assigning() => "Assigning",
            true => "Stable",
            false => "Reconciling",
        }
    }

    pub fn describe(&self) -> (i32, String, Vec<DescribedMember>) {
        let blank = DescribedMember::default();
        let members = self.members.iter().map(|(id, member)| DescribedMember {
            id: id.clone(),
            instance: member.instance.clone(),
            client: member.client.clone(),
            epoch: member.epoch,
            is_classic: member.classic.is_some(),
            rack: member.rack.clone(),
            topics: member.subscription.topics.clone(),
            regex: member.subscription.regex.clone(),
            assigned: member.assigned.clone(),
            target: member.target.clone(),
            ..blank.clone()
        });
        (self.epoch, self.assignor.clone(), members.collect())
    }
}
