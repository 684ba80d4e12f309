//! Serves ConsumerGroupHeartbeat, by which a member joins, subscribes, learns its assignment and
//! leaves.

use std::collections::BTreeSet;
use std::sync::Arc;

use penstock_core::{ApiError, ErrorCode, Millis};

use super::assign::ASSIGNORS;
use super::embedded::MAX_SUBSCRIPTION_BYTES;
use super::member::member_bytes;
use super::target::LARGE_GROUP;
use super::{ConsumerGroup, MAPS_BYTES, Member};
use crate::pattern::Pattern;
use crate::work;
use crate::{ConsumerGroupHeartbeat, Context, Partitions, Record, Response};

const LEAVING: i32 = -1;
/// The epoch of a static member that has left but will return. The member keeps its partitions
/// until its session times out.
const STATIC_LEAVING: i32 = -2;
/// The heartbeat interval for a member that waits for other members to revoke its partitions.
const EAGER_INTERVAL_MS: Millis = 250;

impl ConsumerGroup {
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
}
