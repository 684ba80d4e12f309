//! Fetch: reads from the partitions' shards, waits for enough bytes, and shares out the response's
//! byte limit. A fetch without a session gets one that lasts only until it is answered.

mod request;
mod session;

use std::cell::LazyCell;
use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, FetchRequest};
use kafka_protocol::protocol::StrBytes;
use penstock_core::access::{Operation, QuotaType};
use penstock_core::metadata::FeatureLevel;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{BrokerEpoch, Codec, ErrorCode, Millis, NodeId};
use penstock_protocol::fetch_response::{self, Head, Part};
use penstock_protocol::{ConnectionId, TopicKey};
use penstock_storage::log::{Records, Slice};

use super::Call;
use crate::context::{AuthHelper, CLUSTER, ConnectionQuota, Context, RequestContext};
use crate::message::{
    Address, Fetched, IsolationLevel, PartitionRequest, Read, Recipient, ReplyTo,
};
use crate::metrics::{FetchedBytes, Micros, RequestKind, Stage, Stopwatch};
use crate::node::ConnectionNumber;
use crate::outbox::Network;
pub(crate) use session::Session;
use session::{Entry, RequestHash};

/// This many reads may be in flight even if together they could exceed the byte limit.
const MIN_READS_OUT: usize = 16;
/// Each range in a response holds a file open until it is sent. Fewer are allowed where
/// descriptors are scarce.
const MAX_RANGES: usize = 512;
/// How often a connection notes, for all shards, that its follower is alive.
const FOLLOWER_SEEN_MS: Millis = 250;

#[derive(Default)]
pub(crate) struct ConnectionFetches {
    connection: ConnectionNumber,
    session: Session,
    fetch: Option<InProgress>,
    /// Numbers the reads, so that the response to an outdated read is recognised.
    last_read: u64,
    /// The last fetch without a session, and the first partition that it had no room for. A client
    /// that reads on without rotating its list is served from there next time.
    ran_out: Option<(RequestHash, u32)>,
    follower_seen_at: Millis,
    /// When the produces were counted that the follower was last told of.
    produces_told_at: Millis,
}

/// The fetch in progress.
struct InProgress {
    address: Address,
    client: Rc<RequestContext>,
    /// The client claims to be a follower, and lacks ClusterAction on the cluster.
    is_unauthorized_follower: bool,
    version: i16,
    follower: Option<(NodeId, BrokerEpoch)>,
    /// A consumer's rack, which may be empty, if followers may serve it.
    rack: Option<StrBytes>,
    /// True for a full fetch, whose response lists unchanged partitions too.
    is_full: bool,
    isolation: IsolationLevel,
    min_bytes: usize,
    max_bytes: usize,
    watch_below: usize,
    /// When `max_wait_ms` runs out. `None` once that time has passed.
    deadline: Option<Millis>,
    /// When a follower's session stops waiting for its unanswered reads. Their watches deliver
    /// them to a later fetch.
    defer_at: Option<Millis>,
    /// The session entries that this fetch has read or heard from, in the order that they are
    /// served.
    served: Vec<u32>,
    reads_out: usize,
    promised_bytes: usize,
    found_bytes: usize,
    ranges: usize,
    /// True if the response must go now, because waiting would not help or would hide an error.
    is_urgent: bool,
    /// For timing: whether another shard was asked, when every read had first been answered, and
    /// the longest cold read.
    is_remote: bool,
    answered_us: Option<Micros>,
    cold_us: u32,
}

/// The request's replica id, which is negative for a consumer.
pub(crate) fn replica_id(request: &FetchRequest, version: i16) -> i32 {
    if version >= 15 { request.replica_state.replica_id.0 } else { request.replica_id.0 }
}

/// Larger slices in memory, which come from the bucket, are sent from where they are.
const MAX_COPIED_BYTES: usize = 64 << 10;

/// A slice as a response's encoder takes it.
pub(super) fn sendable(slice: Slice) -> penstock_protocol::Records<Slice> {
    match slice.records {
        Records::Copied(bytes) if bytes.len() <= MAX_COPIED_BYTES => {
            penstock_protocol::Records::Copied(bytes)
        }
        _ => penstock_protocol::Records::File { size: slice.records.size(), range: slice },
    }
}

fn head(call: &Call) -> Head {
    Head {
        version: call.header.version,
        correlation_id: call.header.correlation_id,
        ..Head::default()
    }
}

impl InProgress {
    fn permit(&self, topic: &TopicKey, ctx: &Context) -> Result<(), ErrorCode> {
        match self.follower {
            _ if self.is_unauthorized_follower => Err(ErrorCode::TopicAuthorizationFailed),
            Some(_) => Ok(()),
            None => AuthHelper { ctx, client: &self.client }
                .require_topic(Operation::Read, topic)
                .map_err(|error| error.code),
        }
    }

    /// Returns false if the entry has no unanswered read.
    fn stop_awaiting(&mut self, entry: &mut Entry) -> bool {
        let Some(promised) = entry.promised_bytes.take() else { return false };
        self.reads_out -= 1;
        self.promised_bytes -= promised;
        true
    }

    fn time(&self, stopwatch: &mut Stopwatch, now: Micros) {
        stopwatch.kind =
            if self.follower.is_some() { RequestKind::FollowerFetch } else { RequestKind::Fetch };
        let answered = self.answered_us.unwrap_or(now);
        let asking = if self.is_remote { Stage::CrossCore } else { Stage::Queue };
        stopwatch.lap(asking, answered.saturating_sub(self.cold_us.into()));
        stopwatch.lap(Stage::ColdRead, answered);
        stopwatch.lap(Stage::Wait, now);
    }
}

impl ConnectionFetches {
    /// `session` is empty, or another shard has [suspended](Self::suspend) it.
    pub fn new(connection: ConnectionNumber, session: Session) -> Self {
        Self { connection, session, ..Self::default() }
    }

    /// Starts a fetch. Returns the response at once if the whole request is rejected.
    pub fn start(
        &mut self,
        request: FetchRequest,
        quota: &mut ConnectionQuota,
        call: &mut Call,
    ) -> Option<Bytes> {
        let (version, address) = (call.header.version, call.reply_to.address);
        let state = &request.replica_state;
        let replica = replica_id(&request, version);
        let is_unauthorized_follower =
            replica >= 0 && call.auth().require(Operation::ClusterAction, CLUSTER).is_err();
        let follower = (replica >= 0 && !is_unauthorized_follower)
            .then_some((NodeId(replica), BrokerEpoch(state.replica_epoch)));
        let is_foreign =
            request.cluster_id.as_ref().is_some_and(|id| **id != *call.ctx.node.cluster_id);
        let opened = match is_foreign {
            true => Err(ErrorCode::InconsistentClusterId),
            false => self.session.open(&request, follower.is_some(), call),
        };
        let is_full = match opened {
            Ok(is_full) => is_full,
            Err(code) => {
                call.ctx.counts.error(ApiKey::Fetch as i16, code);
                let head = Head { error: Some(code), ..head(call) };
                return Some(fetch_response::encode::<()>(head, Vec::new()).swap_remove(0).0);
            }
        };
        let ctx = &mut *call.ctx;
        if let Some((last, slot)) = self.ran_out.take()
            && !self.session.is_incremental()
            && self.session.request_hash().reads_on_from(last)
        {
            self.session.serve_from(slot);
        }
        if let Some((node, _)) = follower {
            self.share_follower_seen(node, ctx);
        }
        let wait_ms = u64::try_from(request.max_wait_ms).unwrap_or(0);
        let max_bytes = request.max_bytes.max(0) as usize;
        // A response with more than a second's quota could throttle a client past its timeout.
        let quota =
            quota.limit(QuotaType::FetchedBytes, &call.client, ctx).filter(|_| follower.is_none());
        let max_bytes =
            max_bytes.min(ctx.node.config.fetch_max_bytes).min(quota.unwrap_or(u64::MAX) as usize);
        let min_bytes = (request.min_bytes.max(0) as usize).min(max_bytes.max(1));
        let may_wait = wait_ms > 0
            && min_bytes > 0
            && (self.session.is_incremental() || !self.session.is_empty());
        let may_use_follower =
            ctx.node.config.serves_nearest_replica && follower.is_none() && version >= 11;
        let deadline = may_wait.then_some(ctx.now.steady_ms + wait_ms);
        self.fetch = Some(InProgress {
            address,
            client: call.client.clone(),
            is_unauthorized_follower,
            version,
            follower,
            rack: may_use_follower.then(|| penstock_protocol::text(&request.rack_id)),
            is_full,
            isolation: IsolationLevel::of(request.isolation_level, follower.is_none()),
            min_bytes,
            max_bytes,
            watch_below: if may_wait { min_bytes } else { self.session.is_incremental().into() },
            deadline,
            defer_at: deadline.filter(|_| {
                follower.is_some()
                    && self.session.is_incremental()
                    && !is_removed(Rule::DeferredReads)
            }),
            served: Vec::new(),
            reads_out: 0,
            promised_bytes: 0,
            found_bytes: 0,
            ranges: 0,
            is_urgent: false,
            is_remote: false,
            answered_us: None,
            cold_us: 0,
        });
        self.send_reads(ctx);
        self.note_answered(ctx);
        None
    }

    fn note_answered(&mut self, ctx: &Context) {
        if let Some(fetch) = self.fetch.as_mut().filter(|fetch| fetch.reads_out == 0) {
            fetch.answered_us.get_or_insert(ctx.now_us);
        }
    }

    fn share_follower_seen(&mut self, node: NodeId, ctx: &Context) {
        if self.follower_seen_at <= ctx.now.steady_ms && ctx.view.image.brokers.contains_key(&node)
        {
            self.follower_seen_at = ctx.now.steady_ms + FOLLOWER_SEEN_MS;
            ctx.node.saw_follower(node, ctx.now.steady_ms);
        }
    }

    /// Sends reads no faster than the byte limit could use them. Once the limit is reached, the
    /// remaining reads ask for offsets alone.
    fn send_reads(&mut self, ctx: &mut Context) {
        let Some(fetch) = &mut self.fetch else { return };
        let max_ranges = ctx.pressure.files_to_spare.clamp(1, MAX_RANGES);
        loop {
            let room = if fetch.ranges < max_ranges {
                fetch.max_bytes.saturating_sub(fetch.found_bytes)
            } else {
                0
            };
            let wants_records = room > 0 || fetch.found_bytes == 0;
            let is_promised =
                fetch.promised_bytes >= room || fetch.ranges + fetch.reads_out >= max_ranges;
            if wants_records && is_promised && fetch.reads_out >= MIN_READS_OUT {
                return;
            }
            let Some((slot, entry)) = self.session.next_due() else { return };
            if !std::mem::replace(&mut entry.is_served, true) {
                fetch.served.push(slot);
            }
            self.last_read += 1;
            entry.read = self.last_read;
            let route = fetch.permit(&entry.topic, ctx).and_then(|()| {
                let topic = ctx.view.topic(&entry.topic)?;
                if fetch.version < 10 && topic.config.batch.compression == Some(Codec::Zstd) {
                    return Err(ErrorCode::UnsupportedCompressionType);
                }
                topic.route(entry.index)
            });
            let route = match route {
                Ok(route) => route,
                Err(code) => {
                    entry.unwatch(fetch.address, ctx);
                    (entry.fetched, fetch.is_urgent) = (Some(Fetched::error(code)), true);
                    continue;
                }
            };
            let read = Read {
                reader: self.connection,
                position: entry.position,
                follower: fetch.follower,
                may_use_follower: fetch.rack.is_some(),
                nearest: fetch
                    .rack
                    .as_ref()
                    .and_then(|rack| ctx.view.nearest_follower(route.partition, rack)),
                isolation: fetch.isolation,
                max_bytes: entry.max_bytes.min(room),
                at_least_one: fetch.found_bytes == 0,
                watch_below: fetch.watch_below,
                may_defer: fetch.defer_at.is_some(),
            };
            (entry.promised_bytes, entry.watched) = (Some(read.max_bytes), Some(route));
            entry.topic_id = Some(route.partition.topic);
            fetch.is_remote |= route.shard != fetch.address.shard;
            fetch.reads_out += 1;
            fetch.promised_bytes += read.max_bytes;
            let reply_to = ReplyTo { address: fetch.address, request: entry.read, part: slot };
            ctx.out.request(route, reply_to, PartitionRequest::Read(read));
        }
    }

    /// Takes a partition's response to a read, or its notice that a watched partition has changed.
    pub fn handle_response(&mut self, reply_to: ReplyTo, fetched: Fetched, ctx: &mut Context) {
        let Some(entry) =
            self.session.entry(reply_to.part).filter(|entry| entry.read == reply_to.request)
        else {
            return;
        };
        if fetched.is_deferred {
            self.fetch.iter_mut().for_each(|fetch| _ = fetch.stop_awaiting(entry));
            self.send_reads(ctx);
            return self.note_answered(ctx);
        }
        entry.watched.take_if(|_| !fetched.is_watched);
        let Some(fetch) = &mut self.fetch else { return self.session.make_due(reply_to.part) };
        if entry.promised_bytes.is_none()
            && fetched.slice.has_more
            && fetched.slice.records.size() == 0
        {
            // The watch is from a read that had no room for records, and this fetch may have room.
            self.session.make_due(reply_to.part);
            return self.send_reads(ctx);
        }
        // A follower whose watch has ended must fetch again to hear of new records.
        let was_awaited = fetch.stop_awaiting(entry);
        fetch.is_urgent |= !was_awaited && !fetched.is_watched && fetch.follower.is_some();
        if !std::mem::replace(&mut entry.is_served, true) {
            fetch.served.push(reply_to.part);
        }
        fetch.cold_us = fetch.cold_us.max(fetched.cold_us);
        let size = fetched.slice.records.size();
        let is_refused = fetched.state.error.is_some() && !fetched.is_watched;
        fetch.is_urgent |=
            is_refused || fetched.state.diverging.is_some() || (fetched.slice.has_more && size > 0);
        // A follower's consumers wait for its high watermark, and DeleteRecords for its start.
        let (watermark_moved, start_moved) = entry.has_moved(&fetched);
        let is_awaited = start_moved || (watermark_moved && ctx.node.config.serves_nearest_replica);
        fetch.is_urgent |=
            fetched.state.preferred_replica.is_some() || (is_awaited && fetch.follower.is_some());
        fetch.ranges += usize::from(matches!(fetched.slice.records, Records::Range { .. }));
        let replaced = entry.fetched.replace(fetched).map_or(0, |old| old.slice.records.size());
        fetch.found_bytes = fetch.found_bytes + size - replaced;
        self.send_reads(ctx);
        self.note_answered(ctx);
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.fetch.as_ref().and_then(|fetch| fetch.deadline.or(fetch.defer_at))
    }

    /// Whether to respond now. A follower ends its own wait by sending another request. A
    /// consumer's next request does the same if memory is short.
    pub fn is_ready(&mut self, has_next_request: bool, ctx: &Context) -> bool {
        let fetch = self.fetch.as_mut().expect("a fetch is in progress");
        fetch.deadline.take_if(|due| {
            *due <= ctx.now.steady_ms
                || (has_next_request
                    && (fetch.follower.is_some() || ctx.pressure.is_short_of_memory))
        });
        (fetch.reads_out == 0 || fetch.defer_at.is_some_and(|due| due <= ctx.now.steady_ms))
            && (fetch.deadline.is_none() || fetch.is_urgent || fetch.found_bytes >= fetch.min_bytes)
    }

    /// Sends the response, and returns the size of its records.
    pub fn respond(
        &mut self,
        quota: &mut ConnectionQuota,
        stopwatch: &mut Stopwatch,
        call: &mut Call,
    ) -> usize {
        let mut fetch = self.fetch.take().expect("a fetch is in progress");
        fetch.time(stopwatch, call.ctx.now_us);
        if fetch.defer_at.is_some() {
            self.leave_out_unanswered(&mut fetch);
        }
        if !fetch.client.may_do_anything {
            self.reauthorize(&fetch, call.ctx);
        }
        let left_out = self.apply_byte_limit(&fetch);
        let bytes = self.count(&fetch, call);
        if fetch.follower.is_none() {
            quota.spend(QuotaType::FetchedBytes, bytes, &call.client, call.ctx);
        }
        if let Some(slot) = left_out.filter(|_| !self.session.is_incremental()) {
            self.ran_out = Some((self.session.request_hash(), slot));
        }
        fetch.served.sort_unstable();
        let (ctx, listener) = (&*call.ctx, call.listener_name());
        let newest_view = LazyCell::new(|| ctx.node.newest_view());
        let (session_id, mut parts) = (self.session.id, Vec::with_capacity(fetch.served.len()));
        for entry in self.session.entries_at(&fetch.served) {
            let mut fetched = entry.fetched.take().expect("every read has been answered");
            fetched.state.error =
                fetched.state.error.map(|code| error_for_version(code, fetch.version));
            if entry.note_sent(&fetched) || fetch.is_full {
                let (topic, index) = (&entry.topic, entry.index);
                let current_leader = (fetched.state.error).and_then(|code| {
                    newest_view.current_leader((topic, index), code, listener, ctx.me())
                });
                let Fetched { state, slice, .. } = fetched;
                parts.push(Part { topic, index, state, records: sendable(slice), current_leader });
            }
        }
        let throttle_ms = quota.throttle_ms(ctx.now.steady_ms);
        let news = ctx.load.own_produces.filter(|(counted_at, _)| {
            fetch.follower.is_some()
                && std::mem::replace(&mut self.produces_told_at, *counted_at) != *counted_at
                && ctx.view.image.level >= FeatureLevel::V2
        });
        let produce_times = news.map(|(_, served)| [served.requests, served.time_us]);
        let pieces = fetch_response::encode(
            Head { throttle_ms, session_id, produce_times, ..head(call) },
            parts,
        );
        drop(newest_view);
        let send = |(bytes, slice)| Network::Send(call.connection, bytes, slice);
        call.ctx.out.network.extend(pieces.into_iter().map(send));
        if !self.session.is_incremental() {
            self.session.close(fetch.address, call.ctx);
        }
        bytes
    }

    fn leave_out_unanswered(&mut self, fetch: &mut InProgress) {
        fetch.served.retain(|slot| {
            let entry = self.session.entry(*slot).expect("entries go only between fetches");
            (entry.promised_bytes, entry.is_served) = (None, entry.fetched.is_some());
            entry.is_served
        });
    }

    /// Checks the ACLs again, since a watch may deliver records after the ACL that allowed it has
    /// gone.
    fn reauthorize(&mut self, fetch: &InProgress, ctx: &mut Context) {
        for &slot in &fetch.served {
            let entry = self.session.entry(slot).expect("entries go only between fetches");
            let is_refused = entry.fetched.as_ref().and_then(|it| it.state.error)
                == Some(ErrorCode::TopicAuthorizationFailed);
            if !is_refused && let Err(code) = fetch.permit(&entry.topic, ctx) {
                entry.unwatch(fetch.address, ctx);
                entry.fetched = Some(Fetched::error(code));
            }
        }
    }

    /// Counts the records that are about to be sent, and returns their size.
    fn count(&mut self, fetch: &InProgress, call: &mut Call) -> usize {
        let (counts, mut total) = (&mut call.ctx.counts, FetchedBytes::default());
        for &slot in &fetch.served {
            let entry = self.session.entry(slot).expect("entries go only between fetches");
            let Fetched { slice, state, .. } = entry.fetched.as_ref().expect("it was answered");
            state.error.iter().for_each(|code| counts.error(ApiKey::Fetch as i16, *code));
            if let Some(id) = entry.topic_id.filter(|_| slice.records.size() > 0) {
                let (bytes, topic) = (FetchedBytes::of(slice), counts.topic(id));
                match fetch.follower {
                    Some(_) => topic.by_followers += bytes,
                    None => topic.by_consumers += bytes,
                }
                total += bytes;
            }
        }
        if total.cache + total.disk > 0 {
            counts.fetched_by(&call.client.client_id, total, call.ctx.now.steady_ms);
        }
        (total.cache + total.disk) as usize
    }

    /// Trims the records to the byte limit, and queues the partitions that the next fetch must read
    /// again, starting with those that got nothing. Returns the first partition that got nothing.
    fn apply_byte_limit(&mut self, fetch: &InProgress) -> Option<u32> {
        let (mut room, mut is_first) = (fetch.max_bytes, true);
        let (mut left_out, mut again) = (Vec::new(), Vec::new());
        let is_incremental = self.session.is_incremental();
        for &slot in &fetch.served {
            let entry = self.session.entry(slot).expect("entries go only between fetches");
            let slice = &mut entry.fetched.as_mut().expect("every read has been answered").slice;
            let (found, limit) = (slice.records.size(), entry.max_bytes.min(room));
            if slice.first_batch_bytes <= limit {
                slice.records.truncate(limit);
            } else if is_first {
                slice.records.truncate(slice.first_batch_bytes);
            } else {
                slice.records = Records::default();
            }
            let size = slice.records.size();
            (room, is_first) = (room.saturating_sub(size), is_first && size == 0);
            if size == 0 && (found > 0 || slice.has_more) {
                left_out.push(slot);
            } else if is_incremental && (size > 0 || entry.watched.is_none()) {
                again.push(slot);
            }
            entry.is_served = false;
        }
        left_out.iter().chain(&again).for_each(|slot| self.session.make_due(*slot));
        left_out.first().copied()
    }

    /// Ends the session's watches, so that it can go to another shard. No fetch is in progress.
    pub fn suspend(mut self, id: ConnectionId, ctx: &mut Context) -> Session {
        self.session.unwatch_all(ctx.out.reply_to(Recipient::Connection(id), 0).address, ctx);
        self.session
    }

    pub fn end_session(&mut self, id: ConnectionId, ctx: &mut Context) {
        self.session.close(ctx.out.reply_to(Recipient::Connection(id), 0).address, ctx);
    }
}

/// The nearest code that a client of this version knows what to do with.
fn error_for_version(code: ErrorCode, version: i16) -> ErrorCode {
    match code {
        ErrorCode::KafkaStorageError if version < 6 => ErrorCode::NotLeaderOrFollower,
        ErrorCode::OffsetNotAvailable if version < 11 => ErrorCode::NotLeaderOrFollower,
        _ => code,
    }
}
