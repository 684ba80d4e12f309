//! The JoinGroup phase of a classic rebalance: gathering members, and choosing protocol and leader.

use std::cmp::Reverse;

use bytes::Bytes;
use penstock_core::ErrorCode::{FencedInstanceId, RebalanceInProgress};
use penstock_core::{ApiError, ErrorCode};

use super::{ClassicGroup, Member, MemberIdentity, Phase, with_reason};
use crate::{ClientInfo, Context, Join, Joined, MAX_STORED_BYTES, Response, Token, api_error};

/// The most protocols that a member may offer. Choosing among them takes quadratic time.
pub(crate) const MAX_PROTOCOLS: usize = 64;
/// The most member ids that have been issued but have not joined. A further new member must retry.
const MAX_PENDING_MEMBERS: usize = 10_000;

pub(super) fn stored_size(
    instance: Option<&str>,
    by: &ClientInfo,
    protocols: &[(String, Bytes)],
) -> usize {
    let offered: usize = protocols.iter().map(|(name, metadata)| name.len() + metadata.len()).sum();
    instance.map_or(0, str::len) + by.id.len() + offered
}

impl ClassicGroup {
    pub fn join(
        &mut self,
        token: Token,
        join: Join,
        ctx: &mut Context,
    ) -> Result<Option<Response>, ApiError> {
        let MemberIdentity { member: given, instance, .. } = &join.identity;
        let replaced =
            self.with_instance(instance.as_deref()).cloned().filter(|_| given.is_empty());
        self.check_joiner(&join, replaced.as_ref().unwrap_or(given), ctx)?;
        let id = match &**given {
            "" => ctx.new_member_id(instance.as_ref().unwrap_or(&join.client.id)),
            id if instance.is_none() && self.pending_members.remove(id).is_some() => id.into(),
            id => self.member(&join.identity).map(|_| id.to_string()).map_err(api_error)?,
        };
        // Issue the id first (KIP-394), so that a client's retries do not each leave a member.
        if given.is_empty() && instance.is_none() && join.requires_known_member_id {
            self.pending_members.insert(id.clone(), ctx.now.steady_ms + join.session_timeout_ms);
            return Ok(Some(Response::MemberIdRequired(id)));
        }
        let mut before = self.members.remove(replaced.as_ref().unwrap_or(&id));
        let code = if replaced.is_some() { FencedInstanceId } else { RebalanceInProgress };
        ctx.reply_error(before.as_mut().and_then(|before| before.waiting.take()), code);
        let has_changed = before.as_ref().map(|before| before.protocols != join.protocols);
        let mut member = Member {
            client: join.client,
            session_timeout_ms: join.session_timeout_ms,
            rebalance_timeout_ms: join.rebalance_timeout_ms,
            protocols: join.protocols,
            ..before.unwrap_or(Member { instance: join.identity.instance, ..Member::default() })
        };
        member.keep_alive(ctx);
        let was_empty = self.is_empty() && has_changed.is_none();
        self.members.insert(id.clone(), member);
        self.protocol_type = join.protocol_type;
        let last_leader = self.leader.clone();
        if replaced.as_ref() == Some(&self.leader) {
            self.leader.clone_from(&id);
        }

        let why = match (self.phase, has_changed) {
            (_, None) => "joined",
            (Phase::Stable, _) if replaced.is_some() && self.choose_protocol() == self.protocol => {
                self.last_rebalance.must_store = true;
                let mut joined = self.joined(&id);
                joined.skip_assignment = id == self.leader && join.can_skip_assignment;
                if !joined.skip_assignment {
                    // An older client cannot be told to skip assigning, so it is not named leader.
                    (joined.leader, joined.members) = (last_leader, Vec::new());
                }
                return Ok(Some(Response::Joined(joined)));
            }
            _ if replaced.is_some() => "took the place of an earlier one with its instance id",
            (_, Some(true)) => "changed its subscription or protocols",
            (Phase::Joining { .. }, _) => "rejoined",
            (Phase::Stable, _) if id == self.leader => "rejoined as the leader",
            // The member missed the JoinGroup response that the other members got.
            _ => return Ok(Some(Response::Joined(self.joined(&id)))),
        };
        self.rebalance(&id, &with_reason(why, join.reason), ctx);
        if let Phase::Joining { not_before, .. } = &mut self.phase
            && (was_empty || (not_before.is_some() && has_changed.is_none()))
        {
            *not_before = Some(ctx.now.steady_ms + ctx.config.initial_rebalance_delay_ms);
        }
        self.members.get_mut(&id).expect("it was just added").waiting = Some(token);
        self.finish_joining(ctx);
        Ok(None)
    }

    fn check_joiner(&self, join: &Join, id: &str, ctx: &Context) -> Result<(), ApiError> {
        if !ctx.config.session_timeouts_ms.contains(&join.session_timeout_ms) {
            return Err(api_error(ErrorCode::InvalidSessionTimeout));
        }
        let others = || self.members.iter().filter(|(other, _)| *other != id).map(|other| other.1);
        let is_shared = |name: &str| others().all(|other| other.metadata(name).is_some());
        let type_fits = !join.protocol_type.is_empty()
            && (self.is_empty() || join.protocol_type == self.protocol_type);
        if !type_fits
            || join.protocols.len() > MAX_PROTOCOLS
            || !join.protocols.iter().any(|protocol| is_shared(&protocol.0))
        {
            return Err(api_error(ErrorCode::InconsistentGroupProtocol));
        }
        let sizes =
            others().map(|it| stored_size(it.instance.as_deref(), &it.client, &it.protocols));
        let size = sizes.sum::<usize>()
            + stored_size(join.identity.instance.as_deref(), &join.client, &join.protocols);
        if others().count() >= ctx.config.max_members || size > MAX_STORED_BYTES {
            return Err(api_error(ErrorCode::GroupMaxSizeReached));
        }
        if id.is_empty() && self.pending_members.len() >= MAX_PENDING_MEMBERS {
            return Err(api_error(ErrorCode::CoordinatorLoadInProgress));
        }
        Ok(())
    }

    /// Starts a rebalance, unless the group is already waiting for members to join.
    pub(super) fn rebalance(&mut self, member: &str, why: &str, ctx: &mut Context) {
        if let Phase::Joining { .. } = self.phase {
            return;
        }
        self.last_rebalance.record(format!("member {member} {why}"), ctx);
        self.interrupt_waiting(ctx);
        self.await_joins(ctx);
    }

    /// Tells each member that waits in a JoinGroup or a SyncGroup to join again.
    pub fn interrupt_waiting(&mut self, ctx: &mut Context) {
        for member in self.members.values_mut() {
            if let waiting @ Some(_) = member.waiting.take() {
                member.keep_alive(ctx);
                ctx.reply_error(waiting, RebalanceInProgress);
            }
        }
    }

    pub(super) fn await_joins(&mut self, ctx: &Context) {
        self.phase = Phase::Joining { not_before: None, deadline: self.rebalance_deadline(ctx) };
        self.sync_by = None;
    }

    fn rebalance_deadline(&self, ctx: &Context) -> u64 {
        let longest = self.members.values().map(|member| member.rebalance_timeout_ms).max();
        ctx.now.steady_ms + longest.unwrap_or(0).max(1)
    }

    /// Starts the next generation, if every member has joined or the rebalance timeout has passed.
    pub(super) fn finish_joining(&mut self, ctx: &mut Context) {
        let Phase::Joining { not_before, deadline } = &mut self.phase else { return };
        let now_ms = ctx.now.steady_ms;
        not_before.take_if(|due| *due <= now_ms);
        let are_all_here = self.pending_members.is_empty()
            && self.members.values().all(|member| member.waiting.is_some());
        if now_ms < *deadline && (not_before.is_some() || !are_all_here) {
            return;
        }
        // A static member stays in the group until its session times out.
        self.members.retain(|_, member| member.waiting.is_some() || member.instance.is_some());
        let mut here = self.members.iter().filter(|it| it.1.waiting.is_some()).map(|it| it.0);
        let leader = here.clone().find(|id| **id == self.leader).or_else(|| here.next()).cloned();
        if leader.is_none() && !self.is_empty() {
            return self.await_joins(ctx);
        }
        self.generation = self.generation % i32::MAX + 1;
        (self.leader, self.protocol) = (leader.unwrap_or_default(), self.choose_protocol());
        if self.is_empty() {
            (self.phase, self.last_rebalance.must_store) = (Phase::Stable, true);
            return;
        }
        (self.phase, self.sync_by) = (Phase::Assigning, Some(self.rebalance_deadline(ctx)));
        let mut waiting = Vec::new();
        for (id, member) in &mut self.members {
            member.needs_sync = member.waiting.is_some();
            if let Some(token) = member.waiting.take() {
                member.keep_alive(ctx);
                waiting.push((token, id.clone()));
            }
        }
        waiting
            .into_iter()
            .for_each(|(token, id)| ctx.reply(token, Ok(Response::Joined(self.joined(&id)))));
    }

    /// Chooses, among the protocols that every member supports, the one that most members prefer.
    pub(super) fn choose_protocol(&self) -> String {
        let members = || self.members.values();
        let offered = members().take(1).flat_map(|first| &first.protocols).map(|it| &it.0);
        let is_shared = |name: &&String| members().all(|member| member.metadata(name).is_some());
        let shared: Vec<_> = offered.filter(is_shared).collect();
        let favourite = |member: &Member| {
            member.protocols.iter().find_map(|one| shared.iter().position(|name| **name == one.0))
        };
        let votes =
            |at: &usize| Reverse(members().filter(|member| favourite(member) == Some(*at)).count());
        (0..shared.len()).min_by_key(votes).map(|at| shared[at].clone()).unwrap_or_default()
    }

    fn joined(&self, id: &str) -> Joined {
        let members = self.members.iter().take_while(|_| id == self.leader).map(|(id, member)| {
            let metadata = member.metadata(&self.protocol).cloned().unwrap_or_default();
            (id.clone(), member.instance.clone(), metadata)
        });
        Joined {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            member: id.into(),
            skip_assignment: false,
            members: members.collect(),
        }
    }
}
