//! A share session: the partitions that one member reads from this broker. As on Kafka, a session ends
//! with its connection, and its records are then released.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use penstock_controller::Outcome;
use penstock_coordinator::share::ShareMember;
use penstock_core::{ErrorCode, PartitionId};

use crate::api::share_call::ShareCall;
use crate::context::Context;
use crate::message::{PartitionRequest, ReplyTo, ShareRequest};
use crate::node::ConnectionNumber;
use crate::semaphore::Permits;
use crate::view::Route;

const OPENING: i32 = 0;
pub(super) const CLOSING: i32 = -1;
/// How many more partitions than the cluster has a session may list, for topics that are new or gone.
const SPARE_PARTITIONS: usize = 1000;

pub(crate) struct ShareSession {
    pub(super) member: Arc<ShareMember>,
    /// The epoch of the next request.
    epoch: i32,
    pub(super) entries: BTreeMap<PartitionId, Entry>,
    /// The partitions that the next fetch asks, in order. Any other is watched or forgotten.
    pub(super) due: VecDeque<PartitionId>,
    _session_permit: Permits,
    entry_permits: Permits,
}

#[derive(Default)]
pub(super) struct Entry {
    /// Whether the session is in the share partition's queue.
    pub is_watching: bool,
    /// A forgotten partition is kept only so that its records are released when the session ends.
    pub is_forgotten: bool,
    pub was_asked: bool,
    pub has_acquired: bool,
    /// The error of the last time that the partition was asked.
    pub error: Option<ErrorCode>,
}

/// The route to a partition that a request names by its topic's id.
pub(super) fn route(id: PartitionId, ctx: &Context) -> Outcome<Route> {
    let topic = ctx.view.by_id.get(&id.topic).ok_or(ErrorCode::UnknownTopicId);
    let route = topic.and_then(|topic| topic.route(id.index));
    route.map_err(|code| code.because("the partition is not on this broker"))
}

impl ShareSession {
    /// Opens the session that a request belongs to, or takes it to its next epoch.
    pub(super) fn admit(
        current: &mut Option<Box<Self>>,
        share: &ShareCall,
        (connection, reply_to): (ConnectionNumber, ReplyTo),
        ctx: &mut Context,
    ) -> Outcome {
        let is_its = |it: &Self| *it.member.group == *share.group && *it.member.id == *share.member;
        match (share.epoch, current.as_deref_mut().filter(|it| is_its(it))) {
            (OPENING, _) if share.limits.is_none() => {
                Err(ErrorCode::InvalidShareSessionEpoch.because("only a fetch opens a session"))
            }
            (OPENING, _) if share.has_acknowledgements() => {
                let cause = "a fetch that opens a session has no acknowledgements";
                Err(ErrorCode::InvalidRequest.because(cause))
            }
            // The member keeps its records, and can acknowledge them in the new session.
            (OPENING, Some(session)) => {
                session.forget(&Vec::from_iter(session.entries.keys().copied()), reply_to, ctx);
                session.epoch = 1;
                Ok(())
            }
            (OPENING, None) => {
                current.take().into_iter().for_each(|other| other.close(reply_to, ctx));
                *current = Some(Self::open(share, connection, ctx)?);
                Ok(())
            }
            (_, None) => {
                let cause = "the member has no session on this connection";
                Err(ErrorCode::ShareSessionNotFound.because(cause))
            }
            (CLOSING, Some(_)) => Ok(()),
            (epoch, Some(session)) if epoch == session.epoch => {
                session.epoch = epoch.checked_add(1).unwrap_or(1);
                Ok(())
            }
            (epoch, Some(session)) => {
                let cause = format!("the session's next epoch is {}, not {epoch}", session.epoch);
                Err(ErrorCode::InvalidShareSessionEpoch.because(cause))
            }
        }
    }

    fn open(
        share: &ShareCall,
        connection: ConnectionNumber,
        ctx: &mut Context,
    ) -> Outcome<Box<Self>> {
        let permits = ctx
            .node
            .share_sessions
            .try_acquire(1)
            .zip(ctx.node.share_session_entries.try_acquire(0));
        let (_session_permit, entry_permits) = permits.ok_or_else(|| {
            let limit = ctx.node.config.groups.max_share_sessions;
            let cause = format!("this broker has reached group.share.max.share.sessions, {limit}");
            ErrorCode::ShareSessionLimitReached.because(cause)
        })?;
        let member = Arc::new(ShareMember {
            connection,
            session: ctx.rng.u64(..),
            id: (*share.member).into(),
            group: (*share.group).into(),
        });
        let (entries, due) = Default::default();
        Ok(Box::new(Self { member, epoch: 1, entries, due, _session_permit, entry_permits }))
    }

    /// Adds and forgets a fetch's partitions. After an error the session must be closed.
    pub(super) fn update(
        &mut self,
        share: &ShareCall,
        reply_to: ReplyTo,
        ctx: &mut Context,
    ) -> Outcome {
        for id in share.partitions.keys() {
            let entry =
                self.entries.entry(*id).or_insert(Entry { is_forgotten: true, ..Entry::default() });
            if entry.is_forgotten {
                *entry = Entry { has_acquired: entry.has_acquired, ..Entry::default() };
                self.due.push_back(*id);
            }
        }
        self.forget(&share.forgotten, reply_to, ctx);
        let count = self.entries.len();
        let is_plausible =
            count <= SPARE_PARTITIONS || count <= SPARE_PARTITIONS + ctx.view.partition_count();
        if is_plausible && self.entry_permits.try_resize(count) {
            return Ok(());
        }
        let cause = format!("this broker has no room for a session of {count} partitions");
        Err(ErrorCode::ShareSessionLimitReached.because(cause))
    }

    fn forget(&mut self, ids: &[PartitionId], reply_to: ReplyTo, ctx: &mut Context) {
        if ids.is_empty() {
            return;
        }
        for id in ids {
            let Some(entry) = self.entries.get_mut(id) else { continue };
            entry.is_forgotten = true;
            if std::mem::take(&mut entry.is_watching) {
                self.tell(*id, ShareRequest::Unwatch, reply_to, ctx);
            }
        }
        self.entries
            .retain(|id, it| !it.is_forgotten || (it.has_acquired && route(*id, ctx).is_ok()));
        self.due.retain(|id| self.entries.get(id).is_some_and(|entry| !entry.is_forgotten));
    }

    /// Sends a request that gets no response, if the partition is on this node.
    pub(super) fn tell(
        &self,
        id: PartitionId,
        request: ShareRequest,
        reply_to: ReplyTo,
        ctx: &mut Context,
    ) {
        if let Ok(route) = route(id, ctx) {
            self.send(route, request, reply_to, ctx);
        }
    }

    pub(super) fn send(
        &self,
        route: Route,
        request: ShareRequest,
        reply_to: ReplyTo,
        ctx: &mut Context,
    ) {
        ctx.out.request(route, reply_to, PartitionRequest::Share(self.member.clone(), request));
    }

    /// Takes a partition's offer. Returns false if the session has left its queue since.
    pub(super) fn take_offer(&mut self, id: PartitionId) -> bool {
        self.entries.get_mut(&id).is_some_and(|entry| std::mem::take(&mut entry.is_watching))
    }

    /// Leaves every queue, so that the session can go to another shard.
    pub(super) fn unwatch_all(&mut self, reply_to: ReplyTo, ctx: &mut Context) {
        let watched = self
            .entries
            .iter_mut()
            .filter_map(|(id, it)| std::mem::take(&mut it.is_watching).then_some(*id));
        for id in Vec::from_iter(watched) {
            self.tell(id, ShareRequest::Unwatch, reply_to, ctx);
            self.due.push_back(id);
        }
    }

    pub(super) fn close(&self, reply_to: ReplyTo, ctx: &mut Context) {
        let used = self.entries.iter().filter(|(_, entry)| entry.was_asked || entry.has_acquired);
        used.for_each(|(id, _)| self.tell(*id, ShareRequest::Release, reply_to, ctx));
    }
}
