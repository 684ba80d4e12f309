//! The consumer group protocol (KIP-848). The coordinator computes each member's target assignment,
//! and heartbeats reconcile it. A partition is assigned only once its last owner has revoked it.

pub(crate) mod assign;
mod assignment_epochs;
mod classic_members;
pub(crate) mod embedded;
mod heartbeat;
mod member;
mod migration;
mod subscription;
mod target;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use penstock_core::ErrorCode::{FencedInstanceId, UnknownMemberId};
use penstock_core::metadata::Image;
use penstock_core::{ApiError, ErrorCode, Millis, PartitionId};
use serde::{Deserialize, Serialize};

use crate::context::LastRebalance;
use crate::request::offsets::topic_id;
use crate::work;
use crate::{
    Context, DescribedMember, MemberIdentity, NamedPartition, OffsetAndMetadata, Partitions,
    Record, api_error,
};
use assignment_epochs::AssignmentEpochs;
use member::ClassicMetadata;
pub(crate) use member::Member;
use subscription::{RegexMatches, Subscription, Topics};
pub use target::{Job, Priority};
use target::{JobState, PartitionCounts};

/// The memory of a group's maps of members.
const MAPS_BYTES: usize = 3072;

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
