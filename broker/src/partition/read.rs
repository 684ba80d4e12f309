//! A fetch's way through a replica. A read that finds too little stays as a watch, and is answered
//! again when the partition changes, so a fetch session's idle partitions cost nothing.

use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ErrorCode, LeaderEpoch, Millis, NodeId, Offset};
use penstock_protocol::fetch_response::PartitionState;
use penstock_replication::FetchPosition;
use penstock_storage::Result as StorageResult;
use penstock_storage::log::{self, Log, ReadAhead, ReadRequest, Slice};

use super::offsets::end_of_epoch;
use super::{Consumed, Replica, Role};
use crate::context::Context;
use crate::message::{
    Fetched, IsolationLevel, Pool, Read, Recipient, ReplicaJobResult, ReplyTo, ShardResponse,
};
use crate::metrics::Micros;

/// How long a follower's watch may go without the new high watermark. The follower then gets that
/// when its long poll ends.
const TELL_FOLLOWERS_MS: Millis = 100;

pub(super) struct Watch {
    pub reply_to: ReplyTo,
    read: Read,
    state: State,
    /// When a consumer's read began to wait, if it has had no answer yet.
    unanswered_since: Option<Millis>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The read has not been served yet, perhaps because the log is not ready.
    Early,
    Answered,
    /// A worker thread is reading up to this offset, and began at this time.
    Cold(Offset, Micros),
    /// The read waits for a chunk from the bucket.
    Remote,
}

impl Replica {
    /// Returns true if the replica then needs to advance: a follower's read may have raised the high
    /// watermark, and a consumer's may have set a timer.
    pub(super) fn read(&mut self, reply_to: ReplyTo, read: Read, ctx: &mut Context) -> bool {
        self.watches.remove(&reply_to.address);
        if let Some((node, _)) = read.follower {
            self.end_watches_of(node, ctx);
        }
        let is_consumer = read.follower.is_none()
            && matches!(reply_to.address.recipient, Recipient::Connection(_));
        let (timer, unanswered_since) =
            (self.answer_reads_at, is_consumer.then_some(ctx.now.steady_ms));
        self.serve(Watch { reply_to, read, state: State::Early, unanswered_since }, ctx);
        read.follower.is_some() || self.answer_reads_at != timer
    }

    /// Ends a follower's other watches. A fetch delayed on a connection that the follower has
    /// abandoned may arrive after a newer one, and set the follower's position back. With its watch
    /// ended, the live session states its position again.
    pub(super) fn end_watches_of(&mut self, node: NodeId, ctx: &mut Context) {
        let is_that_followers =
            |_: &_, watch: &mut Watch| watch.read.follower.is_some_and(|it| it.0 == node);
        for (_, watch) in self.watches.extract_if(.., is_that_followers).collect::<Vec<_>>() {
            respond(watch.reply_to, self.fetched(&watch.read, None), ctx);
        }
    }

    /// Whether every watch's reader has been checked against this log.
    pub(super) fn are_reads_checked(&self) -> bool {
        self.watches.values().all(|watch| watch.state != State::Early)
    }

    /// Ends every watch in a way that makes its reader read again at once.
    pub(super) fn have_readers_ask_again(&mut self, ctx: &mut Context) {
        for watch in std::mem::take(&mut self.watches).into_values() {
            respond(watch.reply_to, self.fetched(&watch.read, Some(Slice::left_out())), ctx);
        }
    }

    pub(super) fn wake_readers(&mut self, ctx: &mut Context) {
        let Some(log) = self.log() else { return };
        let ends = (log.end(), self.high_watermark, log.start());
        let before = self.announced.replace(ends);
        let is_overdue = self.tell_followers_at.is_some_and(|due| due <= ctx.now.steady_ms);
        if before == Some(ends) && !is_overdue {
            return;
        }
        let concerns_consumers =
            before.is_none_or(|before| (before.1, before.2) != (ends.1, ends.2));
        // The next records bring a follower the high watermark too, so it is told of a change in that
        // alone only if none come. A follower that serves consumers is told at once.
        let concerns_followers = is_overdue
            || ctx.node.config.serves_nearest_replica
            || before.is_none_or(|before| (before.0, before.2) != (ends.0, ends.2));
        let has_followers = matches!(self.role, Role::Leader(_)) && self.state.replicas.len() > 1;
        self.tell_followers_at = (!concerns_followers && has_followers)
            .then(|| self.tell_followers_at.unwrap_or(ctx.now.steady_ms + TELL_FOLLOWERS_MS));
        let wakes = |_: &_, watch: &mut Watch| {
            !matches!(watch.state, State::Cold(..) | State::Remote)
                && if watch.read.follower.is_some() {
                    concerns_followers
                } else {
                    concerns_consumers
                }
        };
        for (_, watch) in self.watches.extract_if(.., wakes).collect::<Vec<_>>() {
            self.serve(watch, ctx);
        }
        for (reply_to, request) in std::mem::take(&mut self.early_requests) {
            self.handle(reply_to, request, ctx);
        }
    }

    fn serve(&mut self, watch: Watch, ctx: &mut Context) {
        let fetched = match self.check_reader(&watch, ctx) {
            Ok(None) => return self.defer(watch, ctx),
            Ok(Some(request))
                if request.offset < request.below && self.is_throttled(&watch.read, ctx) =>
            {
                return respond(watch.reply_to, self.fetched(&watch.read, None), ctx);
            }
            Ok(Some(request)) if request.offset >= request.below => Ok(Slice::default()),
            Ok(Some(_)) if let Some(until) = self.read_paced_until(&watch.read, ctx) => {
                // The read stays as a watch, which is served again at that time.
                self.tell_followers_at =
                    Some(self.tell_followers_at.map_or(until, |it| it.min(until)));
                Ok(Slice::default())
            }
            Ok(Some(ReadRequest { max_bytes: 0, at_least_one: false, .. })) => {
                Ok(Slice::left_out())
            }
            Ok(Some(request))
                if watch.read.follower.is_none() && self.is_remote(request.offset) =>
            {
                return self.read_remote(watch, request, ctx);
            }
            Ok(Some(mut request)) => {
                request.below =
                    match self.decided_end(request.offset, request.below, watch.read.isolation) {
                        Ok(below) => below,
                        Err(code) => return respond(watch.reply_to, Fetched::error(code), ctx),
                    };
                let log = self.storage.log_mut().expect("a log that is read is open");
                if self.config.compact && watch.read.follower.is_none() {
                    request.offset = log.past_emptied_segments(request.offset, request.below);
                }
                match log.read(request, self.config.index_interval_bytes, ctx.now.wall_ms) {
                    log::Read::Ready(slice) => Ok(slice),
                    other => return self.offload_read(watch, request, other, ctx),
                }
            }
            Err(rejection) => {
                return respond(watch.reply_to, (*rejection).into(), ctx);
            }
        };
        self.respond_to_read(watch, fetched, ctx);
    }

    /// Serves a read from the bucket. One that must wait for a download is answered with nothing at
    /// once, so that its fetch's other partitions never wait for the bucket.
    fn read_remote(&mut self, watch: Watch, request: ReadRequest, ctx: &mut Context) {
        let mut fetched = self.fetched(&watch.read, Some(Slice::default()));
        match self.remote_chunk(request.offset, ctx) {
            Err(code) => fetched = Fetched::error(code),
            Ok(Some(chunk)) => {
                let (slice, aborted) = chunk.read(request);
                let is_committed = watch.read.isolation == IsolationLevel::ReadCommitted;
                fetched = self.fetched(&watch.read, None);
                (fetched.slice, fetched.state.aborted) =
                    (slice, if is_committed { aborted } else { Vec::new() });
            }
            Ok(None) if watch.read.watch_below == 0 => {}
            Ok(None) => {
                let Watch { reply_to, state, .. } = watch;
                self.watches.insert(
                    reply_to.address,
                    Watch { state: State::Remote, unanswered_since: None, ..watch },
                );
                let nothing_yet = Fetched { is_watched: true, ..fetched };
                if state != State::Remote {
                    respond(reply_to, nothing_yet, ctx);
                }
                return;
            }
        }
        respond(watch.reply_to, fetched, ctx);
    }

    pub(super) fn serve_remote_reads(&mut self, ctx: &mut Context) {
        let is_remote = |_: &_, watch: &mut Watch| watch.state == State::Remote;
        for (_, watch) in self.watches.extract_if(.., is_remote).collect::<Vec<_>>() {
            self.serve(watch, ctx);
        }
    }

    /// Where a read from `offset` must stop, at or before `below`. A `read_committed` reader stops at
    /// damage that may hide the end of a transaction.
    #[inline]
    pub(super) fn decided_end(
        &self,
        offset: Offset,
        below: Offset,
        isolation: IsolationLevel,
    ) -> Result<Offset, ErrorCode> {
        let log = self.log().filter(|_| isolation == IsolationLevel::ReadCommitted);
        match log.and_then(|log| log.undecided().iter().find(|range| range.end > offset)) {
            Some(range) if range.start <= offset => Err(self.damage_error(range.end + -1)),
            Some(range) => Ok(below.min(range.start)),
            None => Ok(below),
        }
    }

    /// Reads for a share partition. Unless the records are cached, the response goes to `reply_to`.
    pub(super) fn read_cached(
        &mut self,
        reply_to: ReplyTo,
        read: Read,
        request: ReadRequest,
        ctx: &mut Context,
    ) -> Option<Slice> {
        let log = self.storage.log_mut().expect("a log that is read is open");
        match log.read(request, self.config.index_interval_bytes, ctx.now.wall_ms) {
            log::Read::Ready(slice) => Some(slice),
            other => {
                let watch =
                    Watch { reply_to, read, state: State::Answered, unanswered_since: None };
                self.offload_read(watch, request, other, ctx);
                None
            }
        }
    }

    /// Hands a read to a worker thread, unless the read has met damage or late I/O.
    fn offload_read(
        &mut self,
        mut watch: Watch,
        request: ReadRequest,
        read: log::Read,
        ctx: &mut Context,
    ) {
        let (reply_to, generation) = (watch.reply_to, self.log().map_or(0, Log::generation));
        // Producers wait for an in-sync follower, so its reads go before all others.
        let is_urgent = watch.read.follower.is_some_and(|it| self.state.isr.contains(&it.0));
        match read {
            log::Read::Closed(_) | log::Read::Unverified(_) if self.has_overdue_io(ctx) => {
                return respond(reply_to, Fetched::error(ErrorCode::KafkaStorageError), ctx);
            }
            // Each retry of a stuck read would take another of the directory's threads.
            log::Read::Closed(_) | log::Read::Unverified(_)
                if self.late_io.has_slow_job() && !is_urgent =>
            {
                return self.defer(Watch { state: State::Answered, ..watch }, ctx);
            }
            log::Read::Closed(work) => self.run(Pool::Urgent, ctx, move || {
                ReplicaJobResult::SegmentOpened(reply_to, generation, work.run())
            }),
            log::Read::Unverified(work) => {
                let pool = if work.is_cold() && !is_urgent { Pool::Cold } else { Pool::Urgent };
                self.run(pool, ctx, move || {
                    ReplicaJobResult::Read(reply_to, generation, work.run())
                });
            }
            log::Read::Damaged | log::Read::Ready(_) => {
                let rejection = Fetched::error(self.damage_error(request.offset));
                return respond(reply_to, rejection, ctx);
            }
        }
        watch.state = State::Cold(request.below, ctx.now_us);
        self.defer(watch, ctx);
    }

    /// Keeps a read that has to wait. An in-sync follower's fetch is told to go on without it, since
    /// producers to its other partitions wait for that fetch.
    fn defer(&mut self, watch: Watch, ctx: &mut Context) {
        let Read { may_defer, follower, .. } = watch.read;
        if may_defer
            && follower.is_some_and(|follower| self.state.isr.contains(&follower.0))
            && !is_removed(Rule::DeferredReads)
        {
            let deferred = Fetched { is_deferred: true, ..self.fetched(&watch.read, None) };
            respond(watch.reply_to, deferred, ctx);
        }
        if let Some(due) = self.answer_due(&watch, ctx) {
            self.answer_reads_at = Some(self.answer_reads_at.map_or(due, |other| other.min(due)));
        }
        self.watches.insert(watch.reply_to.address, watch);
    }

    /// When a consumer's fetch must be able to go on without this read. A fetch that polls is soon
    /// told that there is nothing yet, and any other gets an error in the end.
    fn answer_due(&self, watch: &Watch, ctx: &Context) -> Option<Millis> {
        let wait_ms = match watch.read.watch_below {
            0 => ctx.node.config.io_timeout_ms,
            _ if self.late_io.has_slow_job() => 0,
            _ => ctx.slow_io_ms(),
        };
        watch.unanswered_since.filter(|_| !is_removed(Rule::DeferredReads)).map(|it| it + wait_ms)
    }

    /// Answers the consumers' reads that have waited too long. Their watches deliver the records.
    #[inline]
    pub(super) fn answer_waiting_reads(&mut self, ctx: &mut Context) {
        if self.answer_reads_at.take_if(|due| *due <= ctx.now.steady_ms).is_none() {
            return;
        }
        let is_waiting = |_: &_, watch: &mut Watch| watch.unanswered_since.is_some();
        for (_, mut watch) in self.watches.extract_if(.., is_waiting).collect::<Vec<_>>() {
            if self.answer_due(&watch, ctx).is_some_and(|due| due <= ctx.now.steady_ms) {
                let nothing_yet = match watch.state {
                    _ if watch.read.watch_below == 0 => {
                        respond(watch.reply_to, Fetched::error(ErrorCode::KafkaStorageError), ctx);
                        continue;
                    }
                    _ if self.log().is_none() => Fetched::error(ErrorCode::OffsetNotAvailable),
                    State::Early => Fetched::error(ErrorCode::OffsetNotAvailable),
                    _ => self.fetched(&watch.read, Some(Slice::default())),
                };
                respond(watch.reply_to, Fetched { is_watched: true, ..nothing_yet }, ctx);
                watch.unanswered_since = None;
            }
            self.defer(watch, ctx);
        }
    }

    /// Checks the reader and its position. Returns what to read, or `None` if the log is not ready.
    fn check_reader(
        &mut self,
        watch: &Watch,
        ctx: &Context,
    ) -> Result<Option<ReadRequest>, Box<PartitionState>> {
        let Read { position, follower, max_bytes, at_least_one, .. } = watch.read;
        let offset = position.offset;
        if watch.read.may_use_follower && matches!(self.role, Role::Follower(_)) {
            self.check_follower_read(position).map_err(PartitionState::error)?;
            let below = self.visible_end(watch.read.isolation);
            return Ok(Some(ReadRequest { offset, below, max_bytes, at_least_one }));
        }
        self.check_leader(position.leader_epoch, ctx.me()).map_err(PartitionState::error)?;
        let (Role::Leader(leader), Some(log)) = (&self.role, self.storage.log()) else {
            return Ok(None);
        };
        if follower.is_some_and(|follower| !leader.isr.has_follower(follower.0)) {
            return Err(PartitionState::error(ErrorCode::UnknownLeaderEpoch).into());
        }
        if let diverging @ Some((_, end)) = divergence(log, position, leader.isr.epoch()) {
            if self.is_epoch_end_guessed(end, follower.map(|follower| follower.0)) {
                return Err(PartitionState::error(ErrorCode::KafkaStorageError).into());
            }
            let state = PartitionState { diverging, ..self.fetched(&watch.read, None).state };
            return Err(state.into());
        }
        let first = if follower.is_some() { log.first_replicable() } else { self.log_start(log) };
        if follower.is_none() && (first..log.start()).contains(&offset) && !self.is_remote(offset) {
            // The metadata has yet to show the upload that covers this offset.
            return Err(PartitionState::error(ErrorCode::KafkaStorageError).into());
        }
        if !(first..=log.end()).contains(&position.offset) {
            let log_start = follower.map_or(Offset::NONE, |_| first);
            let diverging = follower.map(|_| (log.epochs().at(first + -1), first));
            let state = PartitionState {
                log_start,
                diverging,
                ..PartitionState::error(ErrorCode::OffsetOutOfRange)
            };
            return Err(state.into());
        }
        if let preferred_replica @ Some(_) =
            watch.read.nearest.filter(|node| leader.isr.can_serve_consumer(*node, position.offset))
        {
            let state =
                PartitionState { preferred_replica, ..self.fetched(&watch.read, None).state };
            return Err(state.into());
        }
        if let (Some((node, epoch)), State::Early) = (follower, watch.state) {
            let held = position.log_start..position.offset;
            let context = ctx.leader_context(log);
            self.role.expect_leader().isr.fetched(node, epoch, held, context);
            self.raise_high_watermark(ctx);
        }
        let below = self.readable_end(&watch.read);
        Ok(Some(ReadRequest { offset, below, max_bytes, at_least_one }))
    }

    fn readable_end(&self, read: &Read) -> Offset {
        match (&self.role, self.log()) {
            (_, Some(log)) if read.follower.is_some() => log.end(),
            // A new leader with the minimum ISR will soon know its high watermark, so consumers
            // wait. Below the minimum that may take long, so consumers get what is known to be
            // committed.
            (Role::Leader(leader), _)
                if !self.may_show_high_watermark() && leader.isr.has_min_isr() =>
            {
                Offset(0)
            }
            _ => self.visible_end(read.isolation),
        }
    }

    /// The offset at which consumers stop.
    pub(super) fn visible_end(&self, isolation: IsolationLevel) -> Offset {
        let log = self.log().filter(|_| isolation == IsolationLevel::ReadCommitted);
        let stable = log.map(|log| log.last_stable(self.high_watermark));
        stable.unwrap_or(self.high_watermark)
    }

    /// False only on a new leader whose high watermark is still below the log end that it
    /// inherited. A follower may always show its own, since KIP-392 lets that one trail the
    /// leader's.
    pub(super) fn may_show_high_watermark(&self) -> bool {
        !matches!(&self.role, Role::Leader(leader) if !leader.isr.may_show(self.high_watermark))
    }

    fn fetched(&self, read: &Read, slice: Option<Slice>) -> Fetched {
        let start =
            |log: &Log| if read.follower.is_some() { log.start() } else { self.log_start(log) };
        let log_start = self.log().map_or(Offset::NONE, start);
        let may_show = read.follower.is_some() || self.may_show_high_watermark();
        let high_watermark = if may_show { self.high_watermark } else { Offset::NONE };
        match slice {
            Some(slice) if !may_show && slice.records.size() == 0 && !slice.has_more => {
                Fetched::error(ErrorCode::OffsetNotAvailable)
            }
            _ => {
                let state = PartitionState {
                    last_stable: self
                        .visible_end(IsolationLevel::ReadCommitted)
                        .min(high_watermark),
                    aborted: match (self.log(), &slice) {
                        (Some(log), Some(slice))
                            if read.isolation == IsolationLevel::ReadCommitted =>
                        {
                            let end = self.visible_end(IsolationLevel::ReadCommitted);
                            log.aborted_in_slice(slice, read.position.offset, end)
                        }
                        _ => Vec::new(),
                    },
                    ..PartitionState::new(high_watermark, log_start)
                };
                Fetched { slice: slice.unwrap_or_default(), ..state.into() }
            }
        }
    }

    /// The rate that a follower's read counts against, if it is throttled.
    fn throttled_rate(&self, read: &Read, ctx: &Context) -> Option<u64> {
        let rate = read.follower.and(ctx.view.dynamic.leader_throttled_rate)?;
        self.config.leader_throttled_replicas.contains(self.id.index, ctx.me()).then_some(rate)
    }

    /// An in-sync follower counts against the rate, but is never held back.
    fn is_throttled(&self, read: &Read, ctx: &Context) -> bool {
        self.throttled_rate(read, ctx).is_some()
            && read.follower.is_some_and(|follower| !self.state.isr.contains(&follower.0))
            && ctx.node.leader_throttle.closed_until(ctx.now.steady_ms).is_some()
    }

    fn respond_to_read(&mut self, watch: Watch, slice: StorageResult<Slice>, ctx: &mut Context) {
        let Watch { reply_to, read, .. } = watch;
        let mut slice = match slice {
            Ok(slice) => slice,
            Err(error) => {
                respond(reply_to, Fetched::error(ErrorCode::KafkaStorageError), ctx);
                return self.read_failed(&error, ctx);
            }
        };
        self.record_read(&read, &mut slice, ctx);
        let cold_us = match watch.state {
            State::Cold(_, since) => ctx.now_us.saturating_sub(since) as u32,
            _ => 0,
        };
        let size = slice.records.size();
        self.read_bytes += if reply_to.address.shard == ctx.out.shard { size } else { 0 };
        if let Some(rate) = self.throttled_rate(&read, ctx) {
            ctx.node.leader_throttle.spend(size, rate, ctx.now.steady_ms);
        }
        if let Some(pace) = self.pace_of_read(&read, ctx).filter(|_| size > 0) {
            ctx.node.pacer.spend(pace, size, ctx.now.steady_ms);
        }
        let is_watched = size < read.watch_below && !slice.has_more;
        if is_watched {
            let watch = Watch { state: State::Answered, unanswered_since: None, ..watch };
            self.watches.insert(reply_to.address, watch);
        }
        let fetched = Fetched { is_watched, cold_us, ..self.fetched(&read, Some(slice)) };
        respond(reply_to, fetched, ctx);
    }

    /// Notes that a slice goes to its reader, and reads ahead if the reader lags.
    #[inline]
    pub(super) fn record_read(&mut self, read: &Read, slice: &mut Slice, ctx: &mut Context) {
        let (reader, wall_ms, size) = (read.reader, ctx.now.wall_ms, slice.records.size());
        let (log, drops_behind) = (self.storage.log_mut(), ctx.node.config.has_backfill_protection);
        let job = log.and_then(|log| log.record_read(reader, slice, drops_behind, wall_ms));
        self.start_read_ahead(job, ctx);
        if size > 0 && read.follower.is_none() && reader != 0 {
            let (offset, bytes) = self.consumed.map_or((Offset(0), 0), |it| (it.offset, it.bytes));
            let (offset, bytes) = (offset.max(read.position.offset), bytes + size as u64);
            self.consumed = Some(Consumed { offset, bytes, wall_ms });
        }
    }

    #[inline]
    pub(super) fn start_read_ahead(&mut self, job: Option<ReadAhead>, ctx: &mut Context) {
        if let Some(job) = job {
            let generation = self.log().map_or(0, Log::generation);
            self.run(Pool::Cold, ctx, move || ReplicaJobResult::ReadAhead(generation, job.run()));
        }
    }

    pub(super) fn read_finished(
        &mut self,
        reply_to: ReplyTo,
        outcome: Option<StorageResult<Slice>>,
        ctx: &mut Context,
    ) {
        let Some(State::Cold(below, _)) =
            self.watches.get(&reply_to.address).filter(|w| w.reply_to == reply_to).map(|w| w.state)
        else {
            // No reader waits for this read any more, but a failure must still be recorded.
            return outcome.and_then(Result::err).iter().for_each(|it| self.read_failed(it, ctx));
        };
        let watch = self.watches.remove(&reply_to.address).expect("it was just found");
        let Some(mut slice) = outcome else {
            return self.serve(Watch { state: State::Answered, ..watch }, ctx);
        };
        if let Ok(slice) = &mut slice {
            slice.has_more |= below < self.readable_end(&watch.read);
        }
        self.respond_to_read(watch, slice, ctx);
    }
}

fn respond(reply_to: ReplyTo, fetched: Fetched, ctx: &mut Context) {
    ctx.out.respond(reply_to, ShardResponse::Fetched(fetched));
}

/// Where a reader must truncate to, if its last batch is not in this log.
fn divergence(
    log: &Log,
    position: FetchPosition,
    current: LeaderEpoch,
) -> Option<(LeaderEpoch, Offset)> {
    if position.last_epoch < LeaderEpoch(0) || is_removed(Rule::EpochTruncation) {
        return None;
    }
    let (epoch, end) = end_of_epoch(log, position.last_epoch, current);
    (epoch < position.last_epoch || end < position.offset).then_some((epoch, end))
}
