//! The classic group protocol: members join, the leader assigns, and all sync. Metadata and
//! assignments are opaque, so any protocol type works. The group is stored when stable or empty,
//! and as it comes from the consumer protocol.

mod join;

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, Bytes};
use penstock_core::{ApiError, ErrorCode, Millis};
use serde::{Deserialize, Serialize};

pub(crate) use self::join::MAX_PROTOCOLS;
use crate::context::LastRebalance;
use crate::{
    ClientInfo, Context, DescribedMember, Join, MAX_STORED_BYTES, MemberIdentity, Response, Token,
    api_error, record,
};

/// The memory of a group's maps of members, of each member apart from its strings, and of each
/// protocol that a member offers or id that has been issued.
const MAPS_BYTES: usize = 3072;
const MEMBER_BYTES: usize = 768;
const ENTRY_BYTES: usize = 128;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ClassicGroup {
    pub protocol_type: String,
    pub last_rebalance: LastRebalance,
    pub generation: i32,
    pub protocol: String,
    /// Empty in a group that has members only until the rebalance that follows a downgrade.
    leader: String,
    pub members: BTreeMap<String, Member>,
    #[serde(skip)]
    phase: Phase,
    /// The member ids that have been issued but have not joined yet, each with its expiry time.
    #[serde(skip)]
    pending_members: BTreeMap<String, Millis>,
    /// The deadline for each member's SyncGroup in this generation.
    #[serde(skip)]
    sync_by: Option<Millis>,
    /// The memory of the members and the group's strings, as of the last [`Self::recount`].
    #[serde(skip)]
    bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// The group is stable, or empty.
    #[default]
    Stable,
    /// The group waits for members to join. A new group waits at least until `not_before`.
    Joining { not_before: Option<Millis>, deadline: Millis },
    /// The group waits for the leader's assignment.
    Assigning,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Member {
    pub instance: Option<String>,
    pub client: ClientInfo,
    pub session_timeout_ms: Millis,
    pub rebalance_timeout_ms: Millis,
    pub protocols: Vec<(String, Bytes)>,
    pub assignment: Bytes,
    #[serde(skip)]
    expires_ms: Millis,
    /// The member's request that waits for the phase to end, and keeps its session alive meanwhile.
    #[serde(skip)]
    waiting: Option<Token>,
    #[serde(skip)]
    needs_sync: bool,
}

/// The memory of a member, apart from its id and its assignment.
fn member_bytes(instance: Option<&str>, by: &ClientInfo, protocols: &[(String, Bytes)]) -> usize {
    MEMBER_BYTES + ENTRY_BYTES * protocols.len() + join::stored_size(instance, by, protocols)
}

impl Member {
    fn bytes(&self) -> usize {
        member_bytes(self.instance.as_deref(), &self.client, &self.protocols)
    }

    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|one| one.0 == protocol).map(|one| &one.1)
    }

    fn keep_alive(&mut self, ctx: &Context) {
        self.expires_ms = ctx.now.steady_ms + self.session_timeout_ms;
    }
}

impl ClassicGroup {
    /// A group whose members come from the consumer protocol. It rebalances, to get a leader.
    pub fn without_leader(
        protocol_type: &str,
        generation: i32,
        members: BTreeMap<String, Member>,
        ctx: &Context,
    ) -> Self {
        let protocol_type = protocol_type.into();
        let mut group = Self { protocol_type, generation, members, ..Self::default() };
        group.protocol = group.choose_protocol();
        group.resume(ctx);
        group
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn is_unused(&self) -> bool {
        self.generation == 0
            && self.last_rebalance.cause.is_empty()
            && self.is_empty()
            && self.pending_members.is_empty()
            && self.phase == Phase::Stable
    }

    pub fn resume(&mut self, ctx: &Context) {
        self.members.values_mut().for_each(|member| member.keep_alive(ctx));
        if self.leader.is_empty() && !self.is_empty() {
            self.await_joins(ctx);
        }
        self.recount();
    }

    /// How many members and issued ids there are, which is what a pass over the group costs.
    pub fn size(&self) -> usize {
        self.members.len() + self.pending_members.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Updates [`Self::bytes`], after members may have come, gone or changed.
    pub fn recount(&mut self) {
        let members =
            self.members.iter().map(|(id, it)| id.len() + it.bytes() + it.assignment.len());
        let issued = self.pending_members.keys().map(|id| ENTRY_BYTES + id.len());
        let strings = [&self.protocol_type, &self.protocol, &self.leader].map(String::len);
        let maps = if self.size() == 0 { 0 } else { MAPS_BYTES };
        self.bytes = maps + members.chain(issued).chain(strings).sum::<usize>();
    }

    /// The memory that a JoinGroup would add.
    pub fn join_growth(&self, join: &Join) -> usize {
        let instance = join.identity.instance.as_deref();
        let id = self.with_instance(instance).unwrap_or(&join.identity.member);
        let bytes = member_bytes(instance, &join.client, &join.protocols);
        match self.members.get(id) {
            Some(member) => bytes.saturating_sub(member.bytes()),
            None if self.size() == 0 => MAPS_BYTES + join.protocol_type.len() + bytes,
            None => bytes,
        }
    }

    /// The memory that a SyncGroup would add.
    pub fn sync_growth(&self, assignments: &[(String, Bytes)]) -> usize {
        let new: usize = assignments.iter().map(|one| one.1.len()).sum();
        new.saturating_sub(self.members.values().map(|member| member.assignment.len()).sum())
    }

    fn with_instance(&self, instance: Option<&str>) -> Option<&String> {
        let instance = Some(instance?);
        self.members.iter().find(|it| it.1.instance.as_deref() == instance).map(|found| found.0)
    }

    fn member(&mut self, identity: &MemberIdentity) -> Result<&mut Member, ErrorCode> {
        let is_known = self.members.get(&identity.member).is_some_and(|member| {
            identity.instance.is_none() || member.instance == identity.instance
        });
        match is_known {
            true => Ok(self.members.get_mut(&identity.member).expect("it was just found")),
            false if self.with_instance(identity.instance.as_deref()).is_some() => {
                Err(ErrorCode::FencedInstanceId)
            }
            false => Err(ErrorCode::UnknownMemberId),
        }
    }

    /// Finds a member of the current generation, and renews its session.
    fn current(
        &mut self,
        identity: &MemberIdentity,
        ctx: &Context,
    ) -> Result<&mut Member, ApiError> {
        let is_current = identity.generation == self.generation;
        let member = self.member(identity).map_err(api_error)?;
        let member =
            is_current.then_some(member).ok_or_else(|| api_error(ErrorCode::IllegalGeneration))?;
        member.keep_alive(ctx);
        Ok(member)
    }

    pub fn heartbeat(&mut self, identity: &MemberIdentity, ctx: &Context) -> Result<(), ApiError> {
        self.current(identity, ctx)?;
        let is_joining = matches!(self.phase, Phase::Joining { .. });
        if is_joining { Err(api_error(ErrorCode::RebalanceInProgress)) } else { Ok(()) }
    }

    pub fn check_committer(
        &mut self,
        identity: &MemberIdentity,
        ctx: &Context,
    ) -> Result<(), ApiError> {
        self.current(identity, ctx)?;
        let is_assigning = self.phase == Phase::Assigning;
        if is_assigning { Err(api_error(ErrorCode::RebalanceInProgress)) } else { Ok(()) }
    }

    pub fn sync(
        &mut self,
        token: Token,
        identity: &MemberIdentity,
        (protocol_type, protocol): (Option<String>, Option<String>),
        assignments: Vec<(String, Bytes)>,
        ctx: &mut Context,
    ) -> Result<Option<Response>, ApiError> {
        self.heartbeat(identity, ctx)?;
        if protocol_type.is_some_and(|it| it != self.protocol_type)
            || protocol.is_some_and(|it| it != self.protocol)
        {
            return Err(api_error(ErrorCode::InconsistentGroupProtocol));
        }
        if assignments.iter().map(|one| one.1.len()).sum::<usize>() > MAX_STORED_BYTES {
            return Err(ErrorCode::InvalidRequest.because("the assignment is too large to store"));
        }
        let member = self.current(identity, ctx)?;
        member.needs_sync = false;
        ctx.reply_error(member.waiting.replace(token), ErrorCode::RebalanceInProgress);
        if self.phase == Phase::Assigning && identity.member == self.leader {
            let mut assignments: BTreeMap<_, _> = assignments.into_iter().collect();
            for (id, member) in &mut self.members {
                member.assignment = assignments.remove(id).unwrap_or_default();
            }
            (self.phase, self.last_rebalance.must_store) = (Phase::Stable, true);
        }
        for member in self.members.values_mut().filter(|_| self.phase == Phase::Stable) {
            if let Some(token) = member.waiting.take() {
                member.keep_alive(ctx);
                let (protocol_type, protocol) = (self.protocol_type.clone(), self.protocol.clone());
                let assignment = member.assignment.clone();
                ctx.reply(token, Ok(Response::Synced { protocol_type, protocol, assignment }));
            }
        }
        Ok(None)
    }

    /// Removes a member. An operator may name a static member by its instance id alone.
    pub fn leave(
        &mut self,
        identity: &MemberIdentity,
        reason: Option<String>,
        ctx: &mut Context,
    ) -> Result<(), ErrorCode> {
        if self.pending_members.remove(&identity.member).is_none() {
            let id = match self.with_instance(identity.instance.as_deref()) {
                Some(id) if identity.member.is_empty() => id.clone(),
                _ => self.member(identity).map(|_| identity.member.clone())?,
            };
            self.remove(&id, &with_reason("left", reason), ctx);
        }
        self.finish_joining(ctx);
        Ok(())
    }

    fn remove(&mut self, id: &str, why: &str, ctx: &mut Context) {
        if let Some(member) = self.members.remove(id) {
            ctx.reply_error(member.waiting, ErrorCode::UnknownMemberId);
            self.rebalance(id, why, ctx);
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        let idle = self.members.values().filter(|member| member.waiting.is_none());
        let phase = match self.phase {
            Phase::Joining { not_before, deadline } => {
                Some(not_before.unwrap_or(deadline).min(deadline))
            }
            _ => self.sync_by,
        };
        let sessions = idle.map(|member| member.expires_ms);
        sessions.chain(self.pending_members.values().copied()).chain(phase).min()
    }

    pub fn tick(&mut self, ctx: &mut Context) {
        let now_ms = ctx.now.steady_ms;
        self.pending_members.retain(|_, expires_ms| *expires_ms > now_ms);
        let is_sync_over = self.sync_by.take_if(|due| *due <= now_ms).is_some();
        let gone = self.members.iter().filter_map(|(id, member)| match member.waiting {
            None if member.expires_ms <= now_ms => {
                Some((id.clone(), "sent no heartbeat within its session timeout"))
            }
            None if is_sync_over && member.needs_sync => {
                Some((id.clone(), "joined and never synced"))
            }
            _ => None,
        });
        for (id, why) in gone.collect::<Vec<_>>() {
            self.remove(&id, why, ctx);
        }
        self.finish_joining(ctx);
        self.recount();
    }

    pub fn subscribed(&self) -> Option<BTreeSet<String>> {
        let (mut topics, mut last_list) = (BTreeSet::new(), None);
        for member in self.members.values() {
            let first = member.protocols.first().filter(|_| self.protocol_type == "consumer")?;
            // A consumer's subscription starts with a version, followed by the topics.
            let subscription = member.metadata(&self.protocol).unwrap_or(&first.1).get(2..)?;
            if last_list.is_some_and(|list| subscription.starts_with(list)) {
                continue;
            }
            let mut rest = subscription;
            for _ in 0..rest.try_get_i32().ok()? {
                topics.insert(record::name(&mut rest)?);
            }
            last_list = Some(&subscription[..subscription.len() - rest.len()]);
        }
        Some(topics)
    }

    pub fn state_name(&self) -> &'static str {
        match self.phase {
            Phase::Stable if self.is_empty() => "Empty",
            Phase::Stable => "Stable",
            Phase::Joining { .. } => "PreparingRebalance",
            Phase::Assigning => "CompletingRebalance",
        }
    }

    /// Describes the group. The protocol and the assignments are included only while it is stable.
    pub fn describe(&self) -> (i32, String, Vec<DescribedMember>) {
        let is_stable = self.phase == Phase::Stable;
        let shown =
            |bytes: Option<&Bytes>| bytes.filter(|_| is_stable).cloned().unwrap_or_default();
        let blank = DescribedMember::default();
        let members = self.members.iter().map(|(id, member)| DescribedMember {
            id: id.clone(),
            instance: member.instance.clone(),
            client: member.client.clone(),
            metadata: shown(member.metadata(&self.protocol)),
            assignment: shown(Some(&member.assignment)),
            ..blank.clone()
        });
        let protocol = if is_stable { self.protocol.clone() } else { String::new() };
        (self.generation, protocol, members.collect())
    }
}

/// Formats what a member did, with the reason that the member gave.
pub(crate) fn with_reason(what: &str, reason: Option<String>) -> String {
    match reason.filter(|reason| !reason.is_empty()) {
        Some(reason) => format!("{what} ({reason:.255})"),
        None => what.into(),
    }
}
