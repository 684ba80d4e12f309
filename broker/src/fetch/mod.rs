//! A connection's fetches: asking the partitions' owners, waiting for enough, and sharing out the
//! byte limit. A fetch without a session gets one that lasts only until it is answered.

mod session;

use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, FetchRequest};
use kafka_protocol::protocol::StrBytes;
use penstock_core::access::{Operation, Rate};
use penstock_core::{BrokerEpoch, Codec, ErrorCode, Millis, NodeId};
use penstock_storage::log::Records;

pub(crate) use session::SessionBudget;

use crate::api::Call;
use crate::message::{Ask, Caller, Content, Fetched, Read, Ticket};
use crate::metrics::{FetchedBytes, Kind, Micros, Stage, Stopwatch};
use crate::outbox::Network;
use crate::quota::Meter;
use crate::shard::{CLUSTER, Env, Guard, Origin};
use penstock_protocol::TopicKey;
use penstock_protocol::fetch_response::{self, Head, Part};
use session::{Fingerprint, Session};

/// This many reads may be out even if together they could exceed the limit.
const MIN_READS_OUT: usize = 16;
/// Each range in a response holds a file open until it is sent. Fewer are allowed where
/// descriptors are scarce.
const MAX_RANGES: usize = 512;
/// How often other shards are told that a follower is alive.
const FOLLOWER_NEWS_MS: Millis = 250;

pub(crate) const READ_COMMITTED: i8 = 1;

#[derive(Default)]
pub(crate) struct Fetching {
    session: Session,
    round: Option<Round>,
    /// Numbers the reads, so that the answer to an outdated one is known.
    last_read: u64,
    /// The last fetch without a session, and the first partition that it had no room for. A client
    /// that reads on without rotating its list is served from there next time.
    ran_out: Option<(Fingerprint, u32)>,
    follower_news_at: Millis,
}

/// The fetch in progress.
struct Round {
    caller: Caller,
    origin: Rc<Origin>,
    /// It claims to be a follower, without leave to be one.
    is_impostor: bool,
    version: i16,
    follower: Option<(NodeId, BrokerEpoch)>,
    /// A consumer's rack, which may be empty, if followers may serve it.
    rack: Option<StrBytes>,
    /// Every partition is listed in the response, news or not.
    is_full: bool,
    is_stable: bool,
    min_bytes: usize,
    max_bytes: usize,
    watch_below: usize,
    /// `None` once it has passed.
    deadline: Option<Millis>,
    /// The entries that have been asked or have answered, in the order that they are served.
    served: Vec<u32>,
    reads_out: usize,
    promised_bytes: usize,
    found_bytes: usize,
    ranges: usize,
    /// Waiting would not help, or would hide an error.
    is_urgent: bool,
    /// Whether another shard was asked, when all had first answered, and the longest cold read.
    is_remote: bool,
    answered_us: Option<Micros>,
    cold_us: u32,
}

/// Negative for a consumer.
pub(crate) fn replica_id(request: &FetchRequest, version: i16) -> i32 {
    if version >= 15 { request.replica_state.replica_id.0 } else { request.replica_id.0 }
}

fn head(call: &Call) -> Head {
    Head {
        version: call.header.version,
        correlation_id: call.header.correlation_id,
        ..Head::default()
    }
}

impl Round {
    fn permit(&self, topic: &TopicKey, env: &Env) -> Result<(), ErrorCode> {
        match self.follower {
            _ if self.is_impostor => Err(ErrorCode::TopicAuthorizationFailed),
            Some(_) => Ok(()),
            None => Guard { env, origin: &self.origin }
                .require_topic(Operation::Read, topic)
                .map_err(|error| error.code),
        }
    }

    fn time(&self, watch: &mut Stopwatch, now: Micros) {
        watch.kind = if self.follower.is_some() { Kind::FollowerFetch } else { Kind::Fetch };
        let answered = self.answered_us.unwrap_or(now);
        let asking = if self.is_remote { Stage::CrossCore } else { Stage::Queue };
        watch.lap(asking, answered.saturating_sub(self.cold_us.into()));
        watch.lap(Stage::ColdRead, answered);
        watch.lap(Stage::Wait, now);
    }
}

impl Fetching {
    /// Returns the response if the whole request is refused.
    pub fn start(
        &mut self,
        request: FetchRequest,
        meter: &mut Meter,
        sessions: &mut SessionBudget,
        call: &mut Call,
    ) -> Option<Bytes> {
        let (version, caller) = (call.header.version, call.ticket.caller);
        let state = &request.replica_state;
        let replica = replica_id(&request, version);
        let is_impostor =
            replica >= 0 && call.guard().require(Operation::ClusterAction, CLUSTER).is_err();
        let follower = (replica >= 0 && !is_impostor)
            .then_some((NodeId(replica), BrokerEpoch(state.replica_epoch)));
        let is_foreign =
            request.cluster_id.as_ref().is_some_and(|id| **id != *call.env.node.cluster_id);
        let opened = match is_foreign {
            true => Err(ErrorCode::InconsistentClusterId),
            false => self.session.open(&request, follower.is_some(), sessions, call),
        };
        let is_full = match opened {
            Ok(is_full) => is_full,
            Err(code) => {
                call.env.counts.error(ApiKey::Fetch as i16, code);
                let head = Head { error: Some(code), ..head(call) };
                return Some(fetch_response::encode::<()>(head, Vec::new()).swap_remove(0).0);
            }
        };
        let env = &mut *call.env;
        if let Some((last, place)) = self.ran_out.take()
            && !self.session.is_kept()
            && self.session.fingerprint().reads_on_from(last)
        {
            self.session.serve_from(place);
        }
        if let Some((node, _)) = follower {
            self.spread_follower_news(node, env);
        }
        let wait_ms = u64::try_from(request.max_wait_ms).unwrap_or(0);
        let max_bytes = request.max_bytes.max(0) as usize;
        // More than a second of a quota at once could pause a client past its time-out.
        let quota =
            meter.limit(Rate::FetchedBytes, &call.origin, env).filter(|_| follower.is_none());
        let max_bytes =
            max_bytes.min(env.node.config.fetch_max_bytes).min(quota.unwrap_or(u64::MAX) as usize);
        let min_bytes = (request.min_bytes.max(0) as usize).min(max_bytes.max(1));
        let may_wait =
            wait_ms > 0 && min_bytes > 0 && (self.session.is_kept() || !self.session.is_empty());
        let takes_follower =
            env.node.config.serves_nearest_replica && follower.is_none() && version >= 11;
        self.round = Some(Round {
            caller,
            origin: call.origin.clone(),
            is_impostor,
            version,
            follower,
            rack: takes_follower.then(|| penstock_protocol::text(&request.rack_id)),
            is_full,
            is_stable: request.isolation_level == READ_COMMITTED && follower.is_none(),
            min_bytes,
            max_bytes,
            watch_below: if may_wait { min_bytes } else { self.session.is_kept().into() },
            deadline: may_wait.then_some(env.now.steady_ms + wait_ms),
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
        self.ask_owners(env);
        self.note_answered(env);
        None
    }

    fn note_answered(&mut self, env: &Env) {
        if let Some(round) = self.round.as_mut().filter(|round| round.reads_out == 0) {
            round.answered_us.get_or_insert(env.now_us);
        }
    }

    fn spread_follower_news(&mut self, node: NodeId, env: &mut Env) {
        if self.follower_news_at <= env.now.steady_ms && env.view.image.brokers.contains_key(&node)
        {
            self.follower_news_at = env.now.steady_ms + FOLLOWER_NEWS_MS;
            let shards = 0..env.node.capacity.shards as u16;
            shards.for_each(|shard| env.out.post(shard, Content::FollowerSeen(node)));
        }
    }

    /// Reads go out no faster than the byte limit could use them. Once it is reached, the rest ask
    /// for offsets alone.
    fn ask_owners(&mut self, env: &mut Env) {
        let Some(round) = &mut self.round else { return };
        let max_ranges = env.pressure.files_to_spare.clamp(1, MAX_RANGES);
        loop {
            let room = if round.ranges < max_ranges {
                round.max_bytes.saturating_sub(round.found_bytes)
            } else {
                0
            };
            let wants_records = room > 0 || round.found_bytes == 0;
            let is_promised =
                round.promised_bytes >= room || round.ranges + round.reads_out >= max_ranges;
            if wants_records && is_promised && round.reads_out >= MIN_READS_OUT {
                return;
            }
            let Some((place, entry)) = self.session.next_due() else { return };
            if !std::mem::replace(&mut entry.is_served, true) {
                round.served.push(place);
            }
            self.last_read += 1;
            entry.read = self.last_read;
            let route = round
                .permit(&entry.topic, env)
                .and_then(|()| env.view.topic(&entry.topic))
                .and_then(|topic| {
                    if round.version < 10 && topic.config.compression == Some(Codec::Zstd) {
                        return Err(ErrorCode::UnsupportedCompressionType);
                    }
                    topic.route(entry.index)
                });
            let route = match route {
                Ok(route) => route,
                Err(code) => {
                    entry.unwatch(round.caller, env);
                    (entry.fetched, round.is_urgent) = (Some(Fetched::error(code)), true);
                    continue;
                }
            };
            let read = Read {
                position: entry.position,
                follower: round.follower,
                takes_follower: round.rack.is_some(),
                nearest: round
                    .rack
                    .as_ref()
                    .and_then(|rack| env.view.nearest_follower(route.partition, rack)),
                is_stable: round.is_stable,
                max_bytes: entry.max_bytes.min(room),
                at_least_one: round.found_bytes == 0,
                watch_below: round.watch_below,
            };
            (entry.promised_bytes, entry.watched) = (Some(read.max_bytes), Some(route));
            entry.topic_id = Some(route.partition.topic);
            round.is_remote |= route.shard != round.caller.shard;
            round.reads_out += 1;
            round.promised_bytes += read.max_bytes;
            let ticket = Ticket { caller: round.caller, request: entry.read, part: place };
            env.out.ask(route, ticket, Ask::Read(read));
        }
    }

    /// Takes an owner's answer, or its news of a partition that it watches.
    pub fn answer(&mut self, ticket: Ticket, fetched: Fetched, env: &mut Env) {
        let Some(entry) =
            self.session.entry(ticket.part).filter(|entry| entry.read == ticket.request)
        else {
            return;
        };
        entry.watched.take_if(|_| !fetched.is_watched);
        let Some(round) = &mut self.round else { return self.session.make_due(ticket.part) };
        if entry.promised_bytes.is_none()
            && fetched.slice.has_more
            && fetched.slice.records.size() == 0
        {
            // The watch is from a read that had no room left, and now there may be.
            self.session.make_due(ticket.part);
            return self.ask_owners(env);
        }
        if let Some(promised) = entry.promised_bytes.take() {
            round.reads_out -= 1;
            round.promised_bytes -= promised;
        }
        if !std::mem::replace(&mut entry.is_served, true) {
            round.served.push(ticket.part);
        }
        round.cold_us = round.cold_us.max(fetched.cold_us);
        let size = fetched.slice.records.size();
        let is_refused = fetched.state.error.is_some() && !fetched.is_watched;
        round.is_urgent |=
            is_refused || fetched.state.diverging.is_some() || (fetched.slice.has_more && size > 0);
        // A follower's consumers wait for its high watermark, and DeleteRecords for its start.
        let (watermark_moved, start_moved) = entry.has_moved(&fetched);
        let is_awaited = start_moved || (watermark_moved && env.node.config.serves_nearest_replica);
        round.is_urgent |=
            fetched.state.preferred_replica.is_some() || (is_awaited && round.follower.is_some());
        round.ranges += usize::from(matches!(fetched.slice.records, Records::Range { .. }));
        let replaced = entry.fetched.replace(fetched).map_or(0, |old| old.slice.records.size());
        round.found_bytes = round.found_bytes + size - replaced;
        self.ask_owners(env);
        self.note_answered(env);
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.round.as_ref()?.deadline
    }

    /// A follower ends its own wait by sending another request. So does a consumer, if the memory
    /// of that request is needed.
    pub fn is_ready(&mut self, has_next_request: bool, env: &Env) -> bool {
        let round = self.round.as_mut().expect("a fetch is in progress");
        round.deadline.take_if(|due| {
            *due <= env.now.steady_ms
                || (has_next_request
                    && (round.follower.is_some() || env.pressure.is_short_of_memory))
        });
        round.reads_out == 0
            && (round.deadline.is_none() || round.is_urgent || round.found_bytes >= round.min_bytes)
    }

    pub fn respond(
        &mut self,
        meter: &mut Meter,
        sessions: &mut SessionBudget,
        watch: &mut Stopwatch,
        call: &mut Call,
    ) {
        let mut round = self.round.take().expect("a fetch is in progress");
        round.time(watch, call.env.now_us);
        if !round.origin.may_do_anything {
            self.withhold(&round, call.env);
        }
        let left_out = self.share_out(&round);
        let bytes = self.count(&round, call);
        if round.follower.is_none() {
            meter.spend(Rate::FetchedBytes, bytes, &call.origin, call.env);
        }
        if let Some(place) = left_out.filter(|_| !self.session.is_kept()) {
            self.ran_out = Some((self.session.fingerprint(), place));
        }
        round.served.sort_unstable();
        let (env, listener) = (&*call.env, call.listener_name());
        let (session_id, mut parts) = (self.session.id, Vec::with_capacity(round.served.len()));
        for entry in self.session.entries_at(&round.served) {
            let mut fetched = entry.fetched.take().expect("every read has been answered");
            fetched.state.error = fetched.state.error.map(|code| understood(code, round.version));
            if entry.note_sent(&fetched) || round.is_full {
                let (topic, index) = (&entry.topic, entry.index);
                let current_leader = (fetched.state.error).and_then(|code| {
                    env.newest_view.current_leader((topic, index), code, listener, env.me())
                });
                let Fetched { state, slice, .. } = fetched;
                let records = match slice.records {
                    Records::Copied(bytes) => fetch_response::Records::Copied(bytes),
                    Records::Range { size, .. } => {
                        fetch_response::Records::File { range: slice, size }
                    }
                };
                parts.push(Part { topic, index, state, records, current_leader });
            }
        }
        let throttle_ms = meter.throttle_ms(env.now.steady_ms);
        let pieces = fetch_response::encode(Head { throttle_ms, session_id, ..head(call) }, parts);
        let send = |(bytes, slice)| Network::Send(round.caller.connection, bytes, slice);
        call.env.out.network.extend(pieces.into_iter().map(send));
        if !self.session.is_kept() {
            self.end_session(round.caller, sessions, call.env);
        }
    }

    /// A watch may bring records after the ACL that allowed it has gone.
    fn withhold(&mut self, round: &Round, env: &mut Env) {
        for &place in &round.served {
            let entry = self.session.entry(place).expect("entries go only between fetches");
            let is_refused = entry.fetched.as_ref().and_then(|it| it.state.error)
                == Some(ErrorCode::TopicAuthorizationFailed);
            if !is_refused && let Err(code) = round.permit(&entry.topic, env) {
                entry.unwatch(round.caller, env);
                entry.fetched = Some(Fetched::error(code));
            }
        }
    }

    /// Counts what is about to be sent, and gives its size.
    fn count(&mut self, round: &Round, call: &mut Call) -> usize {
        let (counts, mut total) = (&mut call.env.counts, FetchedBytes::default());
        for &place in &round.served {
            let entry = self.session.entry(place).expect("entries go only between fetches");
            let Fetched { slice, state, .. } = entry.fetched.as_ref().expect("it was answered");
            state.error.iter().for_each(|code| counts.error(ApiKey::Fetch as i16, *code));
            let size = slice.records.size() as u64;
            if let Some(id) = entry.topic_id.filter(|_| size > 0) {
                let (disk, topic) = (size.min(slice.disk_bytes.into()), counts.topic(id));
                let bytes = FetchedBytes { cache: size - disk, disk };
                match round.follower {
                    Some(_) => topic.by_followers += bytes,
                    None => topic.by_consumers += bytes,
                }
                total += bytes;
            }
        }
        if total.cache + total.disk > 0 {
            counts.fetched_by(&call.origin.client_id, total, call.env.now.steady_ms);
        }
        (total.cache + total.disk) as usize
    }

    /// Cuts the records down to the byte limit, and queues what the next fetch must read again,
    /// those that got nothing first. Returns the first of those.
    fn share_out(&mut self, round: &Round) -> Option<u32> {
        let (mut room, mut is_first) = (round.max_bytes, true);
        let (mut left_out, mut again) = (Vec::new(), Vec::new());
        let is_kept = self.session.is_kept();
        for &place in &round.served {
            let entry = self.session.entry(place).expect("entries go only between fetches");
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
                left_out.push(place);
            } else if is_kept && (size > 0 || entry.watched.is_none()) {
                again.push(place);
            }
            entry.is_served = false;
        }
        left_out.iter().chain(&again).for_each(|place| self.session.make_due(*place));
        left_out.first().copied()
    }

    pub fn end_session(&mut self, caller: Caller, sessions: &mut SessionBudget, env: &mut Env) {
        self.session.close(caller, sessions, env);
    }
}

/// The nearest code that a client of this version knows what to do with.
fn understood(code: ErrorCode, version: i16) -> ErrorCode {
    match code {
        ErrorCode::KafkaStorageError if version < 6 => ErrorCode::NotLeaderOrFollower,
        ErrorCode::OffsetNotAvailable if version < 11 => ErrorCode::NotLeaderOrFollower,
        _ => code,
    }
}
