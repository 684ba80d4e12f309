//! Serves classic members in a group on the consumer protocol. The coordinator acts as their leader:
//! a JoinGroup reports what the member owns and reconciles it, a SyncGroup returns its assignment,
//! and a Heartbeat tells it when to join again. Its generation is its member epoch.

use std::sync::Arc;

use bytes::Bytes;
use penstock_core::ErrorCode::*;
use penstock_core::metadata::FeatureLevel;
use penstock_core::{ApiError, Millis};

use super::embedded::{ClassicAssignment, ClassicSubscription, PROTOCOL_TYPE};
use super::{ClassicMetadata, ConsumerGroup, Member, Subscription};
use crate::classic::{MAX_PROTOCOLS, with_reason};
use crate::{Context, Join, Joined, MAX_STORED_BYTES, MemberIdentity, Response, api_error, work};

impl ClassicMetadata {
    /// The protocol that the member is told to use, with its metadata.
    fn preferred(&self) -> &(String, Bytes) {
        &self.protocols[0]
    }
}

impl ConsumerGroup {
    pub fn classic_join(&mut self, join: Join, ctx: &mut Context) -> Result<Response, ApiError> {
        let MemberIdentity { member: given, instance, .. } = &join.identity;
        let former = match instance.as_ref().and_then(|it| self.instances.get(it)) {
            Some(owner) if given.is_empty() => Some(owner.clone()),
            None if given.is_empty() => None,
            None if instance.is_none() && !self.members.contains_key(given) => None,
            _ => self.classic_member(&join.identity).map(|_| Some(given.clone()))?,
        };
        let subscription = self.check_classic_joiner(&join, former.as_deref(), ctx)?;
        let id = match &**given {
            "" => ctx.new_member_id(instance.as_ref().unwrap_or(&join.client.id)),
            id => id.to_string(),
        };
        // Issue the id first (KIP-394). The group keeps no note of it, and admits any unknown id.
        if given.is_empty() && instance.is_none() && join.requires_known_member_id {
            return Ok(Response::MemberIdRequired(id));
        }

        let before = former.as_ref().map(|former| &self.members[former]);
        let Join { session_timeout_ms, rebalance_timeout_ms, protocols, .. } = join;
        let protocol = protocols[0].0.clone();
        let mut member = Member {
            instance: instance.clone().or(before.and_then(|it| it.instance.clone())),
            client: join.client,
            rack: subscription.rack,
            rebalance_timeout_ms,
            subscription: Subscription { topics: Arc::new(subscription.topics), regex: None },
            assignor: None,
            classic: Some(Arc::new(ClassicMetadata { session_timeout_ms, protocols })),
            expires_ms: ctx.now.steady_ms + session_timeout_ms,
            ..before.cloned().unwrap_or_default()
        };
        let growth = member.count_bytes(&id).saturating_sub(before.map_or(0, |it| it.bytes));
        ctx.group_memory.admit(growth, Some(self.bytes()), GroupMaxSizeReached)?;
        let why = match before {
            None => Some("joined"),
            // A classic member has no vote on the assignor, which a predecessor may have had.
            Some(it) if it.subscription != member.subscription || it.assignor.is_some() => {
                Some("changed its subscription")
            }
            Some(_) => None,
        };
        let mut owned = subscription.owned;
        if let Some(former) = former {
            self.take_member(&former);
            // A new process inherits a static member's partitions, but owns none of them yet.
            if former != id {
                self.store_member(&former, ctx);
                (member.epoch, owned) = Default::default();
            }
        }
        self.insert_member(id.clone(), member);
        let cause = why.map(|why| format!("member {id} {}", with_reason(why, join.reason)));
        self.update_target(cause, ctx);
        self.reconcile(&id, Some(&owned), ctx);
        self.await_classic(&id, Some(ctx.now.steady_ms), true);
        self.store_member(&id, ctx);
        Ok(Response::Joined(Joined {
            generation: self.members[&id].epoch,
            protocol_type: PROTOCOL_TYPE.into(),
            protocol,
            leader: String::new(),
            member: id,
            skip_assignment: false,
            members: Vec::new(),
        }))
    }

    /// Checks a JoinGroup from a new member, or from one that is or replaces the member `former`.
    fn check_classic_joiner(
        &self,
        join: &Join,
        former: Option<&str>,
        ctx: &mut Context,
    ) -> Result<ClassicSubscription, ApiError> {
        if !ctx.config.session_timeouts_ms.contains(&join.session_timeout_ms) {
            return Err(api_error(InvalidSessionTimeout));
        }
        let is_allowed = former.is_some_and(|id| self.members[id].classic.is_some())
            || ctx.config.allows_upgrade
            || ctx.config.allows_downgrade;
        // JoinGroup's response has no room for a cause, so the cause goes to the log.
        let refusal = match ctx.image.level {
            FeatureLevel::V1 => Some("the cluster is at feature level 1"),
            _ => (!is_allowed).then_some("group.consumer.migration.policy is disabled"),
        };
        if let Some(cause) = refusal {
            let group = ctx.group.escape_debug().take(255).collect::<String>();
            ctx.effects.refusal = Some(format!("group {group} refuses a classic member: {cause}"));
            return Err(InconsistentGroupProtocol.because(cause));
        }
        let bytes: usize = join.protocols.iter().map(|(name, it)| name.len() + it.len()).sum();
        if bytes > MAX_STORED_BYTES || (former.is_none() && self.size() >= ctx.config.max_consumers)
        {
            return Err(api_error(GroupMaxSizeReached));
        }
        ctx.effects.work += work::for_bytes(8 * bytes)
            + work::for_scan(self.size() * join.protocols.len().min(MAX_PROTOCOLS));
        // The classic members must keep a protocol in common, for when the group changes back.
        let others = self.members.iter().filter(|(id, _)| Some(id.as_str()) != former);
        let others = others.filter_map(|(_, other)| other.classic.as_deref());
        let is_shared =
            |name: &String| others.clone().all(|it| it.protocols.iter().any(|one| one.0 == *name));
        let fits = join.protocol_type == PROTOCOL_TYPE
            && join.protocols.len() <= MAX_PROTOCOLS
            && join.protocols.iter().any(|(name, _)| is_shared(name));
        let subscription =
            fits.then(|| ClassicSubscription::decode(&join.protocols[0].1, ctx.image));
        subscription.flatten().ok_or_else(|| api_error(InconsistentGroupProtocol))
    }

    fn classic_member(
        &self,
        identity: &MemberIdentity,
    ) -> Result<(&Member, &ClassicMetadata), ApiError> {
        let member = self.members.get(&identity.member);
        let member =
            member.filter(|it| identity.instance.is_none() || it.instance == identity.instance);
        let found = member.and_then(|member| Some((member, member.classic.as_deref()?)));
        found.ok_or_else(|| self.unknown_member(identity))
    }

    /// Finds a classic member in its generation, and renews its session.
    fn renew_classic(&mut self, identity: &MemberIdentity, ctx: &Context) -> Result<(), ApiError> {
        let (member, classic) = self.classic_member(identity)?;
        if member.epoch != identity.generation {
            return Err(api_error(IllegalGeneration));
        }
        let expires_ms = ctx.now.steady_ms + classic.session_timeout_ms;
        self.members.get_mut(&identity.member).expect("it was just found").expires_ms = expires_ms;
        Ok(())
    }

    /// Gives a classic member its rebalance timeout from `from_ms` for its next JoinGroup or
    /// SyncGroup. With `None`, the member owes neither.
    fn await_classic(&mut self, id: &str, from_ms: Option<Millis>, needs_sync: bool) {
        let member = self.members.get_mut(id).expect("it is a member");
        member.revoke_by = from_ms.map(|from_ms| from_ms + member.rebalance_timeout_ms);
        member.needs_sync = needs_sync;
        self.next_timeout_ms = self.next_timeout_ms.into_iter().chain(member.revoke_by).min();
    }

    pub fn classic_sync(
        &mut self,
        identity: &MemberIdentity,
        (protocol_type, protocol): (Option<String>, Option<String>),
        ctx: &mut Context,
    ) -> Result<Response, ApiError> {
        self.renew_classic(identity, ctx)?;
        let (member, classic) = self.classic_member(identity)?;
        // A member that joined before the group changed protocol may have been told any of its own.
        let protocol = protocol.unwrap_or_else(|| classic.preferred().0.clone());
        if protocol_type.is_some_and(|it| it != PROTOCOL_TYPE)
            || classic.protocols.iter().all(|(name, _)| *name != protocol)
        {
            return Err(api_error(InconsistentGroupProtocol));
        }
        ctx.effects.work += member.assigned.len() / 8;
        let assignment =
            ClassicAssignment::encode(&member.assigned, &classic.preferred().1, ctx.image);
        let must_rejoin = !member.revoking.is_empty();
        self.await_classic(&identity.member, must_rejoin.then_some(ctx.now.steady_ms), false);
        Ok(Response::Synced { protocol_type: PROTOCOL_TYPE.into(), protocol, assignment })
    }

    pub fn classic_heartbeat(
        &mut self,
        identity: &MemberIdentity,
        ctx: &mut Context,
    ) -> Result<Response, ApiError> {
        self.renew_classic(identity, ctx)?;
        self.update_target(None, ctx);
        let member = &self.members[&identity.member];
        let mut can_advance = member.epoch != self.epoch || !member.revoking.is_empty();
        if !can_advance && member.assigned != member.target {
            ctx.effects.work += member.target.len() / 8;
            // A JoinGroup stops an eager member, so it waits until all that it lacks is free.
            let mut missing = member.target.difference(&member.assigned);
            can_advance = !member.assigned.is_subset(&member.target)
                || missing.all(|partition| !self.held.contains(partition));
        }
        match (can_advance, member.revoke_by) {
            (true, None) => self.await_classic(&identity.member, Some(ctx.now.steady_ms), false),
            (false, Some(_)) if !member.needs_sync => {
                self.await_classic(&identity.member, None, false)
            }
            _ => {}
        }
        if can_advance { Err(api_error(RebalanceInProgress)) } else { Ok(Response::Done) }
    }
}
