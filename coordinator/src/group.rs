//! One group: its offsets and its members under either protocol, or else a share group. Members of
//! both protocols make it a group on the consumer protocol. No group becomes or ceases to be a share
//! group.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use penstock_core::metadata::Image;
use penstock_core::protocol::TRANSACTIONS_TOPIC;
use penstock_core::{ApiError, ErrorCode, Millis};
use serde::{Deserialize, Serialize};

use self::Membership::{Classic, Consumer, Share};
use crate::classic::ClassicGroup;
use crate::consumer::{self, ConsumerGroup, Job, Priority};
use crate::context::LastRebalance;
use crate::offsets::Offsets;
use crate::request::offsets::Committed;
use crate::share::{self, ShareGroup};
use crate::work::{self, Work};
use crate::{
    Context, Description, Listing, MAX_STORED_BYTES, MemberIdentity, NamedPartition,
    OffsetAndMetadata, Record, Request, Response, Token, api_error,
};

/// The memory of a group apart from its id, members and offsets.
const GROUP_BYTES: usize = 1024;

#[derive(Default)]
pub(crate) struct Group {
    membership: Membership,
    offsets: Offsets,
    /// During a load, the members' records beside a classic group that has members of its own. They
    /// count only once the record of an upgrade follows.
    staged: BTreeMap<String, consumer::Member>,
    pub timer: Option<Millis>,
    /// The group's key in the coordinator's queue of jobs.
    pub queued: Option<(Priority, u64)>,
    /// The bytes that the accounts of groups and of offsets have for this group.
    counted: (usize, usize),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Membership {
    Classic(ClassicGroup),
    Consumer(ConsumerGroup),
    /// A share group is stored under keys of its own.
    #[serde(skip)]
    Share(Box<ShareGroup>),
}

impl Membership {
    /// The topics that the members subscribe to, or `None` if that is not known.
    fn subscribed(&self, image: &Image) -> Option<BTreeSet<String>> {
        match self {
            Classic(group) => group.subscribed(),
            Consumer(group) => group.subscribed(image),
            Share(_) => None,
        }
    }
}

impl Default for Membership {
    fn default() -> Self {
        Self::Classic(ClassicGroup::default())
    }
}

/// A change to a group that is replayed from the log. `None` is a tombstone.
pub(crate) enum Change {
    Offset(NamedPartition, Option<Committed>),
    Group(Option<Membership>),
    Member(String, Option<consumer::Member>),
    Share(share::Change),
}

fn delete_members(members: BTreeMap<String, consumer::Member>, ctx: &mut Context) {
    ctx.effects.records.extend(members.keys().map(|id| Record::member::<()>(ctx.group, id, None)));
}

impl Group {
    /// Whether the group has no members, offsets or stored state, and so does not exist.
    pub fn is_dead(&self) -> bool {
        self.offsets.is_empty() && matches!(&self.membership, Classic(group) if group.is_unused())
    }

    fn is_empty(&self) -> bool {
        match &self.membership {
            Classic(group) => group.is_empty(),
            Consumer(group) => group.is_empty(),
            Share(group) => group.members.is_empty(),
        }
    }

    /// How many members there are, which is what a pass over the group costs.
    fn size(&self) -> usize {
        match &self.membership {
            Classic(group) => group.size(),
            Consumer(group) => group.size(),
            Share(group) => group.members.len(),
        }
    }

    /// Brings the accounts up to date with the group's memory.
    pub fn count_bytes(&mut self, ctx: &mut Context) {
        let members = match &self.membership {
            Classic(group) => {
                // A classic group's deadline takes a pass over its members after every request.
                ctx.effects.work += work::for_scan(group.size());
                group.bytes()
            }
            Consumer(group) => group.bytes(),
            Share(group) => group.members.bytes,
        };
        let states =
            if let Share(group) = &self.membership { group.states.bytes(ctx.group) } else { 0 };
        let own = GROUP_BYTES + ctx.group.len() + self.last_rebalance().cause.len();
        let bytes = (if self.is_dead() { 0 } else { own + members }, self.offsets.bytes() + states);
        let before = std::mem::replace(&mut self.counted, bytes);
        ctx.group_memory.resize(before.0, bytes.0);
        ctx.offset_memory.resize(before.1, bytes.1);
    }

    /// Fails if there is no memory for what a request would add to the group, offsets aside.
    fn admit(&self, request: &Request, ctx: &mut Context) -> Result<(), ApiError> {
        use ErrorCode::{GroupMaxSizeReached, InvalidCommitOffsetSize};
        let (growth, code) = match (request, &self.membership) {
            (Request::Join(join), Classic(group)) => (group.join_growth(join), GroupMaxSizeReached),
            (Request::Sync { assignments, .. }, Classic(group)) if !assignments.is_empty() => {
                (group.sync_growth(assignments), GroupMaxSizeReached)
            }
            (Request::ConsumerHeartbeat(heartbeat), Consumer(group)) => {
                (group.growth(heartbeat), GroupMaxSizeReached)
            }
            (Request::ConsumerHeartbeat(heartbeat), _) if heartbeat.identity.generation == 0 => {
                (ConsumerGroup::default().growth(heartbeat), GroupMaxSizeReached)
            }
            (Request::Share(share::Request::Heartbeat(_) | share::Request::AlterOffsets(_)), _) => {
                (0, GroupMaxSizeReached)
            }
            (
                Request::Commit { .. } | Request::CommitLinked(_) | Request::TxnOffsetCommit { .. },
                _,
            ) => (0, InvalidCommitOffsetSize),
            _ => return Ok(()),
        };
        match self.is_dead() {
            true => ctx.group_memory.admit(GROUP_BYTES + ctx.group.len() + growth, None, code),
            false => ctx.group_memory.admit(growth, Some(self.counted.0), code),
        }
    }

    pub fn job_priority(&self) -> Option<Priority> {
        if let Consumer(group) = &self.membership { group.job_priority() } else { None }
    }

    pub fn take_job(&mut self) -> Option<Box<Job>> {
        if let Consumer(group) = &mut self.membership { Some(group.take_job()) } else { None }
    }

    pub fn job_returned(&mut self, job: Box<Job>, ctx: &mut Context) {
        if let Consumer(group) = &mut self.membership {
            group.job_returned(job, !self.offsets.is_empty(), ctx);
        }
        self.store(ctx);
    }

    fn last_rebalance(&mut self) -> &mut LastRebalance {
        match &mut self.membership {
            Classic(group) => &mut group.last_rebalance,
            Consumer(group) => &mut group.last_rebalance,
            Share(group) => &mut group.members.stored.last_rebalance,
        }
    }

    pub fn replay(&mut self, id: &str, change: Change) {
        match (change, &mut self.membership) {
            (Change::Share(change), Share(group)) => {
                group.replay(change);
                self.forget_unused_share_group();
            }
            (Change::Share(change), _) if change.is_tombstone() => {}
            (Change::Share(change), membership) => {
                *membership = Share(Box::default());
                self.replay(id, Change::Share(change));
            }
            (Change::Offset(at, Some(committed)), _) => self.offsets.insert(id, at, committed),
            (Change::Offset(partition, None), _) => _ = self.offsets.remove(id, &partition),
            (Change::Group(Some(Consumer(new))), Consumer(old)) => old.replay(new),
            (Change::Group(Some(Consumer(mut new))), membership) => {
                for (id, member) in std::mem::take(&mut self.staged) {
                    new.replay_member(id, Some(member));
                }
                *membership = Consumer(new);
            }
            (Change::Group(new), membership) => {
                if let Consumer(mut old) = std::mem::replace(membership, new.unwrap_or_default()) {
                    self.staged = old.take_members();
                }
            }
            (Change::Member(id, member), Consumer(group)) => group.replay_member(id, member),
            (Change::Member(id, Some(member)), Classic(group)) if !group.is_empty() => {
                self.staged.insert(id, member);
            }
            // Compaction may have left a member's record ahead of its group's.
            (Change::Member(id, member @ Some(_)), membership) => {
                let mut group = ConsumerGroup::default();
                group.replay_member(id, member);
                *membership = Consumer(group);
            }
            (Change::Member(id, None), _) => _ = self.staged.remove(&id),
        }
    }

    pub fn resume(&mut self, ctx: &mut Context) {
        // The log ended in the middle of a change of protocol.
        delete_members(std::mem::take(&mut self.staged), ctx);
        match &mut self.membership {
            Classic(group) => group.resume(ctx),
            Consumer(group) => group.resume(ctx),
            Share(group) => group.members.resume(ctx),
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        match &self.membership {
            Classic(group) => group.deadline(),
            Consumer(group) => group.deadline(),
            Share(group) => group.members.deadline(),
        }
    }

    pub fn tick(&mut self, ctx: &mut Context) {
        match &mut self.membership {
            Classic(group) => group.tick(ctx),
            Consumer(group) => group.tick(ctx),
            Share(group) => group.members.tick(ctx),
        }
        self.store(ctx);
    }

    /// Downgrades the group if that is due, and writes its record if that is out of date.
    fn store(&mut self, ctx: &mut Context) {
        let mut former_members = BTreeMap::new();
        if let Consumer(group) = &mut self.membership
            && let Some(classic) = group.downgraded(ctx)
        {
            former_members = group.take_members();
            self.membership = Classic(classic);
        }
        if std::mem::take(&mut self.last_rebalance().must_store) {
            ctx.effects.records.push(Record::group(ctx.group, Some(&self.membership)));
        }
        delete_members(former_members, ctx);
    }

    /// Handles a request. Returns `None` if the reply is sent through `ctx`, now or later.
    pub fn handle(
        &mut self,
        token: Token,
        request: Request,
        ctx: &mut Context,
    ) -> Result<Option<Response>, ApiError> {
        self.admit(&request, ctx)?;
        let is_for_any = matches!(request, Request::Describe | Request::FetchOffsets { .. });
        if matches!(request, Request::Share(_))
            || (matches!(self.membership, Share(_)) && !is_for_any)
        {
            return self.handle_share(request, ctx).map(Some);
        }
        let may_resize =
            matches!(request, Request::Join(_) | Request::Sync { .. } | Request::Leave(_));
        let outcome = self.decide(token, request, ctx);
        if let (true, Classic(group)) = (may_resize, &mut self.membership) {
            ctx.effects.work += work::for_scan(4 * group.size());
            group.recount();
        }
        self.store(ctx);
        outcome
    }

    /// Handles a share group's request, or any request to a share group.
    fn handle_share(&mut self, request: Request, ctx: &mut Context) -> Result<Response, ApiError> {
        // Offsets that are pending in a transaction will make a consumer group.
        if self.is_dead() && ctx.pending.unstable(ctx.group).next().is_none() {
            self.membership = Share(Box::default());
        }
        let Share(group) = &mut self.membership else {
            let cause = format!("group {} is not a share group", ctx.group);
            return Err(ErrorCode::GroupIdNotFound.because(cause));
        };
        let outcome = group.handle(request, ctx);
        self.forget_unused_share_group();
        outcome
    }

    fn forget_unused_share_group(&mut self) {
        if matches!(&self.membership, Share(group) if group.is_unused()) {
            self.membership = Membership::default();
        }
    }

    fn decide(
        &mut self,
        token: Token,
        request: Request,
        ctx: &mut Context,
    ) -> Result<Option<Response>, ApiError> {
        let (is_dead, is_empty, id) = (self.is_dead(), self.is_empty(), ctx.group);
        let response = match (request, &mut self.membership) {
            (
                Request::Join(_)
                | Request::Sync { .. }
                | Request::Heartbeat(_)
                | Request::Leave(_)
                | Request::ConsumerHeartbeat(_),
                _,
            ) if id.is_empty() => {
                return Err(ErrorCode::InvalidGroupId.because("a group needs a name"));
            }
            (Request::Join(join), Classic(group)) => return group.join(token, *join, ctx),
            (Request::Join(join), _) if is_empty => {
                // The join may fail, and offsets expire from the time when the group became empty.
                // So keep that time, and keep the stored group until the new group replaces it.
                let mut fresh = ClassicGroup::default();
                let (growth, held) = (fresh.join_growth(&join), Some(self.counted.0));
                ctx.group_memory.admit(growth, held, ErrorCode::GroupMaxSizeReached)?;
                fresh.last_rebalance = std::mem::take(self.last_rebalance());
                self.membership = Classic(fresh);
                return self.decide(token, Request::Join(join), ctx);
            }
            (Request::Join(join), Consumer(group)) => group.classic_join(*join, ctx)?,
            (Request::Sync { identity, protocol_type, protocol, assignments }, Classic(group)) => {
                return group.sync(token, &identity, (protocol_type, protocol), assignments, ctx);
            }
            (Request::Heartbeat(identity), Classic(group)) => {
                group.heartbeat(&identity, ctx).map(|()| Response::Done)?
            }
            (Request::Leave(all), Classic(group)) => {
                let leave = |(identity, reason)| group.leave(&identity, reason, ctx).err();
                Response::Each(all.into_iter().map(leave).collect())
            }
            (Request::Leave(all), Consumer(group)) => {
                Response::Each(group.remove_members(all.iter().map(|(identity, _)| identity), ctx))
            }
            (Request::Sync { identity, protocol_type, protocol, .. }, Consumer(group)) => {
                group.classic_sync(&identity, (protocol_type, protocol), ctx)?
            }
            (Request::Heartbeat(identity), Consumer(group)) => {
                group.classic_heartbeat(&identity, ctx)?
            }
            (Request::ConsumerHeartbeat(heartbeat), Consumer(group)) => {
                group.heartbeat(*heartbeat, ctx)?
            }
            (Request::ConsumerHeartbeat(heartbeat), _)
                if is_empty && heartbeat.identity.generation == 0 =>
            {
                ConsumerGroup::check(&heartbeat, ctx)?;
                self.change_protocol(Consumer(ConsumerGroup::default()), ctx);
                return self.decide(token, Request::ConsumerHeartbeat(heartbeat), ctx);
            }
            (Request::ConsumerHeartbeat(heartbeat), Classic(group))
                if heartbeat.identity.generation == 0 =>
            {
                ConsumerGroup::check(&heartbeat, ctx)?;
                self.membership = Consumer(ConsumerGroup::upgraded(group, &heartbeat, ctx)?);
                return self.decide(token, Request::ConsumerHeartbeat(heartbeat), ctx);
            }
            (Request::ConsumerHeartbeat(_), _) => {
                return Err(api_error(ErrorCode::UnknownMemberId));
            }
            (Request::Commit { identity, offsets, retention_ms, topic_ids }, _) => {
                self.check_committer(&identity, &offsets, ctx)?;
                let sizes = offsets.iter().map(|(at, position)| position.stored_bytes(id, at));
                if sizes.sum::<usize>() > MAX_STORED_BYTES {
                    return Err(api_error(ErrorCode::InvalidCommitOffsetSize));
                }
                Response::Each(self.offsets.commit(
                    offsets,
                    retention_ms,
                    topic_ids.as_deref(),
                    ctx,
                ))
            }
            (
                Request::TxnOffsetCommit { identity, offsets, id_and_epoch, serial, topic_ids },
                _,
            ) => {
                self.check_transactional_committer(&identity, &offsets, ctx)?;
                let (errors, taken) =
                    Committed::check_all(offsets, None, topic_ids.as_deref(), ctx);
                // Pending offsets are brief, so a group of any size may use the headroom for them.
                let held = (!self.offsets.is_empty()).then_some(0);
                let admit = |growth| {
                    ctx.offset_memory.admit(growth, held, ErrorCode::InvalidCommitOffsetSize)
                };
                let (by, records) = ((id_and_epoch, serial), &mut ctx.effects.records);
                ctx.pending.add(id, by, taken, ctx.now.wall_ms, records, admit)?;
                Response::Each(errors)
            }
            (Request::CommitLinked(offsets), membership) => {
                ctx.effects.work += work::for_bytes(self.counted.0);
                let subscribed = membership.subscribed(ctx.image);
                Response::Each(self.offsets.commit_linked(offsets, subscribed, ctx))
            }
            (Request::FetchOffsets { identity, partitions, require_stable }, membership) => {
                if let (Consumer(group), false) = (membership, identity.member.is_empty()) {
                    group.check_epoch(&identity, None, ctx.image)?;
                }
                // A deposed coordinator cannot commit this record, so it serves no stale offsets.
                if require_stable && ctx.image.topic_named(TRANSACTIONS_TOPIC).is_some() {
                    ctx.effects.records.push(Record::barrier());
                }
                let unstable: BTreeSet<_> =
                    ctx.pending.unstable(id).take_while(|_| require_stable).cloned().collect();
                ctx.effects.work += unstable.len() / 4;
                Response::Offsets(self.offsets.fetch(partitions, unstable, ctx.image))
            }
            (Request::DeleteOffsets(_) | Request::Describe | Request::Delete, _) if is_dead => {
                return Err(ErrorCode::GroupIdNotFound.because(format!("there is no group {id}")));
            }
            (Request::DeleteOffsets(partitions), _) => {
                ctx.effects.work += work::for_bytes(self.counted.0);
                let subscribed = self.membership.subscribed(ctx.image);
                let subscribed = subscribed.ok_or(api_error(ErrorCode::NonEmptyGroup))?;
                let delete = |partition: &(String, i32)| match subscribed.contains(&partition.0) {
                    true => Some(ErrorCode::GroupSubscribedToTopic),
                    false => self.offsets.delete(partition, ctx),
                };
                Response::Each(partitions.iter().map(delete).collect())
            }
            (Request::Describe, _) => {
                ctx.effects.work += self.size() / 2;
                Response::Described(self.describe(id, ctx.image))
            }
            (Request::Delete, _) if is_empty => {
                ctx.pending.drop_where(id, |_, _| true, &mut ctx.effects.records);
                self.offsets.delete_all(ctx);
                self.change_protocol(Membership::default(), ctx);
                Response::Done
            }
            (Request::Delete, _) => return Err(api_error(ErrorCode::NonEmptyGroup)),
            (Request::Share(_), _) | (_, Share(_)) => {
                unreachable!("a share group handles its own requests")
            }
            (Request::List { .. } | Request::WriteTxnMarker(_), _) => {
                unreachable!("the coordinator handles requests that span groups")
            }
        };
        Ok(Some(response))
    }

    fn change_protocol(&mut self, fresh: Membership, ctx: &mut Context) {
        if !matches!(&self.membership, Classic(old) if old.is_unused()) {
            ctx.effects.records.push(Record::group::<Membership>(ctx.group, None));
        }
        self.membership = fresh;
    }

    fn check_committer(
        &mut self,
        identity: &MemberIdentity,
        offsets: &[(NamedPartition, OffsetAndMetadata)],
        ctx: &Context,
    ) -> Result<(), ApiError> {
        let is_from_outside = identity.generation < 0 && self.is_empty();
        let is_dead = self.is_dead();
        match &mut self.membership {
            _ if is_from_outside => Ok(()),
            _ if is_dead => Err(api_error(ErrorCode::GroupIdNotFound)),
            Classic(group) => group.check_committer(identity, ctx),
            Consumer(group) => group.check_epoch(identity, Some(offsets), ctx.image),
            Share(_) => Err(api_error(ErrorCode::GroupIdNotFound)),
        }
    }

    /// Checks the member of a TxnOffsetCommit. Older producers name no member, and a rebalance does
    /// not block a transactional commit.
    fn check_transactional_committer(
        &mut self,
        identity: &MemberIdentity,
        offsets: &[(NamedPartition, OffsetAndMetadata)],
        ctx: &Context,
    ) -> Result<(), ApiError> {
        if identity.generation < 0 && identity.member.is_empty() && identity.instance.is_none() {
            return Ok(());
        }
        self.check_committer(identity, offsets, ctx).or_else(|error| match error.code {
            ErrorCode::RebalanceInProgress => Ok(()),
            _ => Err(error),
        })
    }

    /// Expires old offsets of topics without subscribers, in a piece that starts at `from`. Returns
    /// where the next piece starts, if there is one. An empty group goes with its last offset.
    pub fn expire(
        &mut self,
        from: Option<NamedPartition>,
        ctx: &mut Context,
    ) -> Option<NamedPartition> {
        if let Share(group) = &mut self.membership {
            group.expire(ctx);
            self.forget_unused_share_group();
            return None;
        }
        let is_empty = self.is_empty();
        let emptied_ms = if is_empty { self.last_rebalance().wall_ms } else { 0 };
        let (now_ms, usual_ms) = (ctx.now.wall_ms, ctx.config.offsets_retention_ms);
        let (image, membership) = (ctx.image, &self.membership);
        let subscribed = LazyCell::new(|| membership.subscribed(image));
        let next = self.offsets.expire(from, ctx, |topic, committed| {
            let is_old = match committed.retention_ms {
                Some(own_ms) => now_ms - committed.wall_ms >= own_ms,
                None => now_ms - committed.wall_ms.max(emptied_ms) >= usual_ms,
            };
            is_old && subscribed.as_ref().is_some_and(|topics| !topics.contains(topic))
        });
        ctx.effects.work +=
            LazyCell::get(&subscribed).map_or(0, |_| work::for_bytes(self.counted.0));
        if is_empty && self.offsets.is_empty() && self.deadline().is_none() {
            self.change_protocol(Membership::default(), ctx);
        }
        next
    }

    pub fn listing_work(&self, id: &str) -> Work {
        1 + work::for_scan(self.size()) + work::for_bytes(id.len())
    }

    pub fn listing(&self, id: &str) -> Listing {
        let (kind, protocol_type, state) = match &self.membership {
            Classic(group) => ("classic", &*group.protocol_type, group.state_name()),
            Consumer(group) => ("consumer", "consumer", group.state_name()),
            Share(group) => ("share", "share", group.members.state_name()),
        };
        Listing { id: id.into(), kind, protocol_type: protocol_type.into(), state }
    }

    fn describe(&self, id: &str, image: &Image) -> Description {
        let ((epoch, protocol, members), last_rebalance) = match &self.membership {
            Classic(group) => (group.describe(), &group.last_rebalance),
            Consumer(group) => (group.describe(), &group.last_rebalance),
            Share(group) => (group.members.describe(image), &group.members.stored.last_rebalance),
        };
        let last_rebalance = last_rebalance.cause.clone();
        Description { listing: self.listing(id), epoch, protocol, last_rebalance, members }
    }
}
