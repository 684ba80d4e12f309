//! A share session's request in progress. Its acknowledgements go out at once. Its partitions are then
//! asked one at a time, each for what the fetch still has room for, so that nothing is acquired that
//! cannot be sent.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use penstock_controller::Outcome;
use penstock_coordinator::share::{RecordLimit, record_count};
use penstock_core::access::{Operation, QuotaType};
use penstock_core::{ApiError, Millis, PartitionId};
use penstock_protocol::TopicKey;

use super::response::{self, PartitionResult};
use super::session::{CLOSING, ShareSession, route};
use crate::api::share_call::{FetchLimits, ShareCall};
use crate::api::{Call, Step};
use crate::context::{AuthHelper, ConnectionQuota, Context, RequestContext};
use crate::message::{Acquire, ReplyTo, ShareRequest, ShareResponse};
use crate::metrics::{Micros, RequestKind, Stage, Stopwatch};
use crate::node::ConnectionNumber;
use crate::view::Route;

/// Each partition with records holds a file open until the response is sent.
const MAX_SLICES: usize = 512;
/// How often a fetch that has found fewer than its minimum of bytes looks again.
const RECHECK_MS: Millis = 20;

#[derive(Default)]
pub(crate) struct ShareFetches {
    session: Option<Box<ShareSession>>,
    fetch: Option<Box<InProgress>>,
}

struct InProgress {
    reply_to: ReplyTo,
    client: Rc<RequestContext>,
    is_closing: bool,
    /// The records and bytes that the fetch still has room for.
    limit: RecordLimit,
    max_bytes: usize,
    min_bytes: usize,
    /// When `max_wait_ms` runs out. `None` once the fetch has no reason to wait.
    deadline: Option<Millis>,
    /// The partitions to ask. The first `offers` of them have made an offer.
    due: VecDeque<PartitionId>,
    offers: usize,
    /// The partition whose answer is awaited, and whether its offer has overtaken that answer.
    asked: Option<(PartitionId, bool)>,
    short: Short,
    /// The partitions that this fetch is done with, and that the next one must ask.
    later: VecDeque<PartitionId>,
    results: BTreeMap<PartitionId, PartitionResult>,
    slices: usize,
    /// How many acknowledgements and acquisitions have yet to be stored.
    unstored: isize,
    /// When the fetch stopped waiting for records.
    waited_us: Micros,
}

/// The partitions that have fewer than a fetch's minimum of bytes.
#[derive(Default)]
struct Short {
    ids: Vec<PartitionId>,
    bytes: usize,
    recheck_ms: Option<Millis>,
}

impl ShareFetches {
    /// `session` has been [suspended](Self::suspend) by another shard.
    pub fn new(session: Option<Box<ShareSession>>) -> Self {
        Self { session, fetch: None }
    }

    /// Starts a request. Returns the response at once if the whole request is rejected.
    pub fn start(
        &mut self,
        share: ShareCall,
        connection: ConnectionNumber,
        quota: &mut ConnectionQuota,
        call: &mut Call,
    ) -> Option<Step> {
        let (reply_to, is_closing) = (call.reply_to, share.epoch == CLOSING);
        if let Err(error) =
            ShareSession::admit(&mut self.session, &share, (connection, reply_to), call.ctx)
        {
            return Some(response::refusal(&error, call));
        }
        let session = self.session.as_mut().expect("the request has been admitted");
        let limits = share.limits.filter(|_| !is_closing);
        if limits.is_some()
            && let Err(error) = session.update(&share, reply_to, call.ctx)
        {
            self.end_session(reply_to, call.ctx);
            return Some(response::refusal(&error, call));
        }
        let ctx = &mut *call.ctx;
        let FetchLimits { max_wait_ms, min_bytes, max_bytes, records } = limits.unwrap_or_default();
        // A response with more than a second's quota could throttle a client past its timeout.
        let quota = quota.limit(QuotaType::FetchedBytes, &call.client, ctx).unwrap_or(u64::MAX);
        let max_bytes = max_bytes.min(ctx.node.config.fetch_max_bytes).min(quota as usize);
        let may_wait = max_wait_ms > 0 && records.max_records > 0;
        let fetch = self.fetch.insert(Box::new(InProgress {
            reply_to,
            client: call.client.clone(),
            is_closing,
            limit: records,
            max_bytes,
            min_bytes: min_bytes.min(max_bytes),
            deadline: may_wait.then_some(ctx.now.steady_ms + max_wait_ms),
            due: std::mem::take(&mut session.due),
            offers: 0,
            asked: None,
            short: Short::default(),
            later: VecDeque::new(),
            results: BTreeMap::new(),
            slices: 0,
            unstored: 0,
            waited_us: 0,
        }));
        for (id, listed) in share.partitions {
            if share.limits.is_some() && listed.as_ref().is_ok_and(Vec::is_empty) {
                continue;
            }
            let routed = fetch.permit(id, ctx).and_then(|route| Ok((route, listed?)));
            let result = fetch.results.entry(id).or_default();
            match routed {
                Err(error) => result.acknowledged = Some(error),
                Ok((_, all)) if all.is_empty() => {}
                Ok((route, all)) => {
                    session.send(route, ShareRequest::Acknowledge(all), reply_to, ctx);
                    fetch.unstored += 1;
                }
            }
        }
        fetch.ask_next(session, ctx);
        None
    }

    pub fn handle_response(
        &mut self,
        reply_to: ReplyTo,
        id: PartitionId,
        response: ShareResponse,
        ctx: &mut Context,
    ) {
        let Some(session) = &mut self.session else { return };
        if let Some(fetch) = &mut self.fetch {
            fetch.handle_response(id, response, session, ctx);
            fetch.ask_next(session, ctx);
        } else if session.take_offer(id) {
            session.tell(id, ShareRequest::Unwatch, reply_to, ctx);
            session.due.push_front(id);
        }
    }

    /// When the request in progress next looks for records, if it waits for any.
    pub fn deadline(&self) -> Option<Millis> {
        let fetch = self.fetch.as_ref()?;
        fetch.deadline.into_iter().chain(fetch.short.recheck_ms).min()
    }

    /// Whether to respond now. A fetch stops waiting when another request follows it, so that an
    /// acknowledgement never waits behind a long poll.
    pub fn is_ready(&mut self, has_next_request: bool, ctx: &mut Context) -> bool {
        let (Some(fetch), Some(session)) = (&mut self.fetch, &mut self.session) else {
            unreachable!("a request is in progress")
        };
        if fetch.deadline.is_some_and(|due| has_next_request || due <= ctx.now.steady_ms) {
            fetch.stop_waiting(ctx);
        } else if fetch.short.recheck_ms.is_some_and(|due| due <= ctx.now.steady_ms) {
            fetch.due.extend(std::mem::take(&mut fetch.short).ids);
        }
        fetch.ask_next(session, ctx);
        fetch.deadline.is_none() && fetch.asked.is_none() && fetch.unstored == 0
    }

    /// Sends the response, and returns the size of its records.
    pub fn respond(
        &mut self,
        quota: &mut ConnectionQuota,
        stopwatch: &mut Stopwatch,
        call: &mut Call,
    ) -> usize {
        let (Some(fetch), Some(session)) = (self.fetch.take(), &mut self.session) else {
            unreachable!("a request is in progress")
        };
        let InProgress { reply_to, is_closing, due, later, results, slices, waited_us, .. } =
            *fetch;
        session.due = due;
        session.due.extend(later);
        if slices > 0 {
            stopwatch.kind = RequestKind::Fetch;
        }
        stopwatch.lap(Stage::Wait, waited_us);
        stopwatch.lap(Stage::Replication, call.ctx.now_us);
        let bytes = response::count(&results, call);
        quota.spend(QuotaType::FetchedBytes, bytes, &call.client, call.ctx);
        response::send(
            results,
            &session.member.group,
            quota.throttle_ms(call.ctx.now.steady_ms),
            call,
        );
        if is_closing {
            self.end_session(reply_to, call.ctx);
        }
        bytes
    }

    /// Ends the session's watches, so that it can go to another shard. No request is in progress.
    pub fn suspend(mut self, reply_to: ReplyTo, ctx: &mut Context) -> Option<Box<ShareSession>> {
        self.session.iter_mut().for_each(|session| session.unwatch_all(reply_to, ctx));
        self.session
    }

    pub fn end_session(&mut self, reply_to: ReplyTo, ctx: &mut Context) {
        self.session.take().into_iter().for_each(|session| session.close(reply_to, ctx));
    }
}

impl InProgress {
    fn permit(&self, id: PartitionId, ctx: &Context) -> Outcome<Route> {
        AuthHelper { ctx, client: &self.client }
            .require_topic(Operation::Read, &TopicKey::Id(id.topic))?;
        route(id, ctx)
    }

    /// From now on, the fetch takes whatever its partitions have.
    fn stop_waiting(&mut self, ctx: &Context) {
        if self.deadline.take().is_some() {
            self.waited_us = ctx.now_us;
            self.due.extend(std::mem::take(&mut self.short).ids);
        }
    }

    fn has_room(&self, ctx: &Context) -> bool {
        self.limit.max_records > 0
            && self.max_bytes > 0
            && self.slices < ctx.pressure.files_to_spare.clamp(1, MAX_SLICES)
    }

    fn ask_next(&mut self, session: &mut ShareSession, ctx: &mut Context) {
        while self.asked.is_none()
            && self.has_room(ctx)
            && let Some(id) = self.due.pop_front()
        {
            let has_offered = self.offers > 0;
            self.offers -= usize::from(has_offered);
            let route = match self.permit(id, ctx) {
                Ok(route) => route,
                Err(error) => {
                    if has_offered {
                        session.tell(id, ShareRequest::Unwatch, self.reply_to, ctx);
                    }
                    self.fail(id, error, session, ctx);
                    continue;
                }
            };
            let entry = session.entries.get_mut(&id).expect("a partition that is due is listed");
            let acquire = Acquire {
                limit: self.limit,
                max_bytes: self.max_bytes,
                at_least_one: self.slices == 0,
                min_bytes: self
                    .deadline
                    .map_or(0, |_| self.min_bytes.saturating_sub(self.short.bytes)),
                is_first: !std::mem::replace(&mut entry.was_asked, true),
            };
            session.send(route, ShareRequest::Acquire(acquire), self.reply_to, ctx);
            self.asked = Some((id, false));
        }
        if self.asked.is_none() {
            let declined = self.due.iter().take(std::mem::take(&mut self.offers));
            declined.for_each(|id| session.tell(*id, ShareRequest::Unwatch, self.reply_to, ctx));
        }
    }

    /// Only a new error ends the wait, so that a client that does not act on it is not kept busy.
    fn fail(
        &mut self,
        id: PartitionId,
        error: ApiError,
        session: &mut ShareSession,
        ctx: &Context,
    ) {
        let entry = session.entries.get_mut(&id).expect("a partition that is asked is listed");
        if entry.error.replace(error.code) != Some(error.code) {
            self.stop_waiting(ctx);
        }
        self.results.entry(id).or_default().error = Some(error);
        self.later.push_back(id);
    }

    fn offered(&mut self, id: PartitionId, session: &ShareSession, ctx: &mut Context) {
        if self.deadline.is_some() {
            self.due.insert(self.offers, id);
            self.offers += 1;
        } else {
            session.tell(id, ShareRequest::Unwatch, self.reply_to, ctx);
            self.later.push_front(id);
        }
    }

    fn handle_response(
        &mut self,
        id: PartitionId,
        response: ShareResponse,
        session: &mut ShareSession,
        ctx: &mut Context,
    ) {
        match response {
            ShareResponse::Offer if session.take_offer(id) => self.offered(id, session, ctx),
            // A replica that has just moved makes its offer from another shard.
            ShareResponse::Offer => {
                self.asked.iter_mut().for_each(|asked| asked.1 |= asked.0 == id)
            }
            ShareResponse::Acknowledged(outcome) => {
                self.unstored -= 1;
                self.results.entry(id).or_default().acknowledged = outcome.err();
            }
            ShareResponse::Stored(is_stored) => {
                // After a move, this response too may overtake the acquisition's.
                self.unstored -= 1;
                self.results.entry(id).or_default().is_unstored = !is_stored;
            }
            answer => self.answered(id, answer, session, ctx),
        }
    }

    fn answered(
        &mut self,
        id: PartitionId,
        answer: ShareResponse,
        session: &mut ShareSession,
        ctx: &mut Context,
    ) {
        let (_, has_offered) = self.asked.take().expect("the partition was asked");
        if let ShareResponse::Failed(error) = answer {
            return self.fail(id, error, session, ctx);
        }
        let entry = session.entries.get_mut(&id).expect("a partition that is asked is listed");
        entry.error = None;
        match answer {
            ShareResponse::Acquired(slice, acquired) => {
                entry.has_acquired = true;
                self.limit.max_records -= record_count(&acquired);
                self.max_bytes = self.max_bytes.saturating_sub(slice.records.size());
                (self.slices, self.unstored) = (self.slices + 1, self.unstored + 1);
                self.results.entry(id).or_default().records = Some((slice, acquired));
                self.later.push_back(id);
                self.stop_waiting(ctx);
            }
            ShareResponse::Watching if has_offered => self.offered(id, session, ctx),
            ShareResponse::Watching => entry.is_watching = true,
            ShareResponse::TooFew(bytes) if self.deadline.is_some() => {
                self.short.ids.push(id);
                self.short.bytes += bytes;
                self.short.recheck_ms.get_or_insert(ctx.now.steady_ms + RECHECK_MS);
            }
            ShareResponse::TooFew(_) => self.due.push_back(id),
            _ => self.later.push_front(id),
        }
    }
}
