//! One group: its offsets, and its members under either protocol. An empty group may change protocol.

use std::collections::BTreeSet;

use penstock_core::protocol::TRANSACTIONS_TOPIC;
use penstock_core::{ApiError, ErrorCode, Millis};
use serde::{Deserialize, Serialize};

use self::Membership::{Classic, Consumer};
use crate::classic::ClassicGroup;
use crate::consumer::{self, ConsumerGroup};
use crate::context::LastRebalance;
use crate::offsets::Offsets;
use crate::record::Committed;
use crate::{
    Context, Description, Listing, MAX_STORED_BYTES, MemberIdentity, NamedPartition, Record,
    Request, Response, Token, api_error,
};

#[derive(Default)]
pub(crate) struct Group {
    membership: Membership,
    offsets: Offsets,
    pub timer: Option<Millis>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Membership {
    Classic(ClassicGroup),
    Consumer(ConsumerGroup),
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
}

impl Group {
    /// Whether the group has no members, offsets or stored state, and so does not exist.
    pub fn is_dead(&self) -> bool {
        self.offsets.0.is_empty() && matches!(&self.membership, Classic(group) if group.is_unused())
    }

    fn is_empty(&self) -> bool {
        match &self.membership {
            Classic(group) => group.is_empty(),
            Consumer(group) => group.is_empty(),
        }
    }

    fn last_rebalance(&mut self) -> &mut LastRebalance {
        match &mut self.membership {
            Classic(group) => &mut group.last_rebalance,
            Consumer(group) => &mut group.last_rebalance,
        }
    }

    pub fn replay(&mut self, change: Change) {
        match (change, &mut self.membership) {
            (Change::Offset(at, Some(committed)), _) => drop(self.offsets.0.insert(at, committed)),
            (Change::Offset(partition, None), _) => drop(self.offsets.0.remove(&partition)),
            (Change::Group(Some(Consumer(new))), Consumer(old)) => old.replay(new),
            (Change::Group(new), membership) => *membership = new.unwrap_or_default(),
            (Change::Member(id, member), Consumer(group)) => group.replay_member(id, member),
            // Compaction may have left a member's record ahead of its group's.
            (Change::Member(id, member @ Some(_)), membership) => {
                let mut group = ConsumerGroup::default();
                group.replay_member(id, member);
                *membership = Consumer(group);
            }
            (Change::Member(_, None), _) => {}
        }
    }

    pub fn resume(&mut self, ctx: &mut Context) {
        match &mut self.membership {
            Classic(group) => group.resume(ctx),
            Consumer(group) => group.resume(ctx),
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        match &self.membership {
            Classic(group) => group.deadline(),
            Consumer(group) => group.deadline(),
        }
    }

    pub fn tick(&mut self, ctx: &mut Context) {
        match &mut self.membership {
            Classic(group) => group.tick(ctx),
            Consumer(group) => group.tick(ctx),
        }
        self.store(ctx);
    }

    fn store(&mut self, ctx: &mut Context) {
        if std::mem::take(&mut self.last_rebalance().must_store) {
            ctx.effects.records.push(Record::group(ctx.group, Some(&self.membership)));
        }
    }

    /// Handles a request. Returns `None` if the reply is sent through `ctx`, now or later.
    pub fn handle(
        &mut self,
        token: Token,
        request: Request,
        ctx: &mut Context,
    ) -> Result<Option<Response>, ApiError> {
        let outcome = self.decide(token, request, ctx);
        self.store(ctx);
        outcome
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
                fresh.last_rebalance = std::mem::take(self.last_rebalance());
                self.membership = Classic(fresh);
                return self.decide(token, Request::Join(join), ctx);
            }
            (Request::Join(_), _) => return Err(api_error(ErrorCode::InconsistentGroupProtocol)),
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
            (Request::Sync { .. } | Request::Heartbeat(_), _) => {
                return Err(api_error(ErrorCode::UnknownMemberId));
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
            (Request::ConsumerHeartbeat(_), _) if is_empty => {
                return Err(api_error(ErrorCode::UnknownMemberId));
            }
            (Request::ConsumerHeartbeat(_), _) => {
                let cause =
                    format!("group {id} has members on the classic protocol; stop them first");
                return Err(ErrorCode::GroupIdNotFound.because(cause));
            }
            (Request::Commit { identity, offsets, retention_ms }, _) => {
                self.check_committer(&identity, ctx)?;
                let sizes = offsets.iter().map(|(at, position)| position.stored_bytes(id, at));
                if sizes.sum::<usize>() > MAX_STORED_BYTES {
                    return Err(api_error(ErrorCode::InvalidCommitOffsetSize));
                }
                Response::Each(self.offsets.commit(offsets, retention_ms, ctx))
            }
            (Request::TxnOffsetCommit { identity, offsets, id_and_epoch, serial }, _) => {
                self.check_transactional_committer(&identity, ctx)?;
                let (errors, taken) = Committed::check_all(offsets, None, ctx);
                let records = &mut ctx.effects.records;
                ctx.pending.add(id, (id_and_epoch, serial), taken, ctx.now.wall_ms, records)?;
                Response::Each(errors)
            }
            (Request::FetchOffsets { identity, partitions, require_stable }, membership) => {
                if let (Consumer(group), false) = (membership, identity.member.is_empty()) {
                    group.check_epoch(&identity)?;
                }
                // A deposed coordinator cannot commit this record, so it serves no stale offsets.
                if require_stable && ctx.image.topic_named(TRANSACTIONS_TOPIC).is_some() {
                    ctx.effects.records.push(Record::barrier());
                }
                let unstable =
                    ctx.pending.unstable(id).filter(|_| require_stable).cloned().collect();
                Response::Offsets(self.offsets.fetch(partitions, ctx.image), unstable)
            }
            (Request::DeleteOffsets(_) | Request::Describe | Request::Delete, _) if is_dead => {
                return Err(ErrorCode::GroupIdNotFound.because(format!("there is no group {id}")));
            }
            (Request::DeleteOffsets(partitions), _) => {
                let subscribed = self.subscribed(ctx).ok_or(api_error(ErrorCode::NonEmptyGroup))?;
                let delete = |partition: &(String, i32)| match subscribed.contains(&partition.0) {
                    true => Some(ErrorCode::GroupSubscribedToTopic),
                    false => self.offsets.delete(partition, ctx),
                };
                Response::Each(partitions.iter().map(delete).collect())
            }
            (Request::Describe, _) => Response::Described(self.describe(id)),
            (Request::Delete, _) if is_empty => {
                ctx.pending.drop_where(id, |_, _| true, &mut ctx.effects.records);
                self.offsets.delete_where(ctx, |_, _| true);
                self.change_protocol(Membership::default(), ctx);
                Response::Done
            }
            (Request::Delete, _) => return Err(api_error(ErrorCode::NonEmptyGroup)),
            (Request::List | Request::WriteTxnMarker(_), _) => {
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
        ctx: &Context,
    ) -> Result<(), ApiError> {
        let is_from_outside = identity.generation < 0 && self.is_empty();
        let is_dead = self.is_dead();
        match &mut self.membership {
            _ if is_from_outside => Ok(()),
            _ if is_dead => Err(api_error(ErrorCode::GroupIdNotFound)),
            Classic(group) => group.check_committer(identity, ctx),
            Consumer(group) => group.check_epoch(identity),
        }
    }

    /// Checks the member of a TxnOffsetCommit. Older producers name no member, and a rebalance does
    /// not block a transactional commit.
    fn check_transactional_committer(
        &mut self,
        identity: &MemberIdentity,
        ctx: &Context,
    ) -> Result<(), ApiError> {
        if identity.generation < 0 && identity.member.is_empty() && identity.instance.is_none() {
            return Ok(());
        }
        self.check_committer(identity, ctx).or_else(|error| match error.code {
            ErrorCode::RebalanceInProgress => Ok(()),
            ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch => {
                Err(api_error(ErrorCode::IllegalGeneration))
            }
            _ => Err(error),
        })
    }

    /// The topics that the members subscribe to, or `None` if their protocol does not tell.
    fn subscribed(&self, ctx: &Context) -> Option<BTreeSet<String>> {
        match &self.membership {
            Classic(group) => group.subscribed(),
            Consumer(group) => Some(group.subscribed(ctx.image)),
        }
    }

    /// Expires old offsets of topics without subscribers. An empty group goes with its last offset.
    pub fn expire(&mut self, ctx: &mut Context) {
        let (subscribed, is_empty) = (self.subscribed(ctx), self.is_empty());
        let emptied_ms = if is_empty { self.last_rebalance().wall_ms } else { 0 };
        let (now_ms, usual_ms) = (ctx.now.wall_ms, ctx.config.offsets_retention_ms);
        self.offsets.delete_where(ctx, |topic, committed| {
            let is_old = match committed.retention_ms {
                Some(own_ms) => now_ms - committed.wall_ms >= own_ms,
                None => now_ms - committed.wall_ms.max(emptied_ms) >= usual_ms,
            };
            is_old && subscribed.as_ref().is_some_and(|topics| !topics.contains(topic))
        });
        if is_empty && self.offsets.0.is_empty() && self.deadline().is_none() {
            self.change_protocol(Membership::default(), ctx);
        }
    }

    pub fn listing(&self, id: &str) -> Listing {
        let (kind, protocol_type, state) = match &self.membership {
            Classic(group) => ("classic", &*group.protocol_type, group.state_name()),
            Consumer(group) => ("consumer", "consumer", group.state_name()),
        };
        Listing { id: id.into(), kind, protocol_type: protocol_type.into(), state }
    }

    fn describe(&self, id: &str) -> Description {
        let ((epoch, protocol, members), last_rebalance) = match &self.membership {
            Classic(group) => (group.describe(), &group.last_rebalance),
            Consumer(group) => (group.describe(), &group.last_rebalance),
        };
        let last_rebalance = last_rebalance.cause.clone();
        Description { listing: self.listing(id), epoch, protocol, last_rebalance, members }
    }
}
