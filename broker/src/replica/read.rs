//! Serving fetches. A read that finds too little stays as a watch, and is
//! answered again when there is news, so a fetch session's idle partitions cost nothing.

use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ErrorCode, LeaderEpoch, NodeId, Offset};
use penstock_protocol::fetch_response::PartitionState;
use penstock_storage::Result as StorageResult;
use penstock_storage::log::{self, Log, ReadRequest, Slice};

use super::find::end_of_epoch;
use super::{Finished, Replica, Role};
use crate::Lane;
use crate::message::{Answer, Fetched, Position, Read, Ticket};
use crate::metrics::Micros;
use crate::shard::Env;

pub(super) struct Watch {
    pub ticket: Ticket,
    read: Read,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It came before the log was ready.
    Early,
    Answered,
    /// A helper is reading it up to this offset, since this time.
    Cold(Offset, Micros),
}

impl Replica {
    /// Tells whether it was a follower's, which may have moved the high watermark.
    pub(super) fn read(&mut self, ticket: Ticket, read: Read, env: &mut Env) -> bool {
        self.watches.remove(&ticket.caller);
        if let Some((node, _)) = read.follower {
            self.end_watches_of(node, env);
        }
        self.serve(Watch { ticket, read, state: State::Early }, env);
        read.follower.is_some()
    }

    /// A fetch delayed on a connection that the follower has given up may come after a newer one,
    /// and set its position back. Without a watch, its live session says again where it stands.
    fn end_watches_of(&mut self, node: NodeId, env: &mut Env) {
        let is_its = |_: &_, watch: &mut Watch| watch.read.follower.is_some_and(|it| it.0 == node);
        for (_, watch) in self.watches.extract_if(.., is_its).collect::<Vec<_>>() {
            env.out.answer(watch.ticket, Answer::Read(self.fetched(&watch.read, None)));
        }
    }

    pub(super) fn wake_readers(&mut self, env: &mut Env) {
        let Some(log) = self.log() else { return };
        let news = (log.end(), self.high_watermark, log.start());
        let before = self.announced.replace(news);
        if before == Some(news) {
            return;
        }
        let concerns_consumers =
            before.is_none_or(|before| (before.1, before.2) != (news.1, news.2));
        let wakes = |_: &_, watch: &mut Watch| {
            !matches!(watch.state, State::Cold(..))
                && (concerns_consumers || watch.read.follower.is_some())
        };
        for (_, watch) in self.watches.extract_if(.., wakes).collect::<Vec<_>>() {
            self.serve(watch, env);
        }
        for (ticket, find) in std::mem::take(&mut self.early_finds) {
            self.find(ticket, find, env);
        }
    }

    fn serve(&mut self, watch: Watch, env: &mut Env) {
        let fetched = match self.check_reader(&watch, env) {
            Ok(None) => {
                self.watches.insert(watch.ticket.caller, watch);
                return;
            }
            Ok(Some(wanted))
                if wanted.offset < wanted.below && self.is_throttled(&watch.read, env) =>
            {
                return env.out.answer(watch.ticket, Answer::Read(self.fetched(&watch.read, None)));
            }
            Ok(Some(wanted)) if wanted.offset >= wanted.below => Ok(Slice::default()),
            Ok(Some(ReadRequest { max_bytes: 0, at_least_one: false, .. })) => {
                Ok(Slice::left_out())
            }
            Ok(Some(mut wanted)) => {
                let log = self.storage.log_mut().expect("a log that is read is open");
                let undecided = log.undecided().iter().find(|range| range.end > wanted.offset);
                match undecided.filter(|_| watch.read.is_stable).cloned() {
                    Some(range) if range.start <= wanted.offset => {
                        let refusal = Fetched::error(self.damage_error(range.end + -1));
                        return env.out.answer(watch.ticket, Answer::Read(refusal));
                    }
                    Some(range) => wanted.below = wanted.below.min(range.start),
                    None => {}
                }
                match log.read(wanted, self.config.index_interval_bytes, env.now.wall_ms) {
                    log::Read::Ready(slice) => Ok(slice),
                    other => return self.read_later(watch, wanted, other, env),
                }
            }
            Err(refusal) => return env.out.answer(watch.ticket, Answer::Read((*refusal).into())),
        };
        self.answer_read(watch, fetched, env);
    }

    /// Hands a read to a helper, unless it has met damage.
    fn read_later(
        &mut self,
        mut watch: Watch,
        wanted: ReadRequest,
        read: log::Read,
        env: &mut Env,
    ) {
        let (ticket, layout) = (watch.ticket, self.log().map_or(0, Log::layout));
        match read {
            log::Read::Closed(work) => self.run(Lane::Urgent, env, move || {
                Finished::SegmentOpened(ticket, layout, work.run())
            }),
            log::Read::Unverified(work) => {
                let lane = if work.is_cold() { Lane::Cold } else { Lane::Urgent };
                self.run(lane, env, move || Finished::Read(ticket, layout, work.run()));
            }
            log::Read::Damaged | log::Read::Ready(_) => {
                let refusal = Fetched::error(self.damage_error(wanted.offset));
                return env.out.answer(ticket, Answer::Read(refusal));
            }
        }
        watch.state = State::Cold(wanted.below, env.now_us);
        self.watches.insert(ticket.caller, watch);
    }

    /// What may be read, or `None` if the log is not ready.
    fn check_reader(
        &mut self,
        watch: &Watch,
        env: &Env,
    ) -> Result<Option<ReadRequest>, Box<PartitionState>> {
        let Read { position, follower, max_bytes, at_least_one, .. } = watch.read;
        if watch.read.takes_follower && matches!(self.role, Role::Follower(_)) {
            self.check_following_reader(position).map_err(PartitionState::error)?;
            let below = self.visible_end(watch.read.is_stable);
            return Ok(Some(ReadRequest {
                offset: position.offset,
                below,
                max_bytes,
                at_least_one,
            }));
        }
        self.check_leader(position.leader_epoch, env.me()).map_err(PartitionState::error)?;
        let (Role::Leader(leader), Some(log)) = (&mut self.role, self.storage.log()) else {
            return Ok(None);
        };
        if follower.is_some_and(|follower| !leader.has_follower(follower.0)) {
            return Err(PartitionState::error(ErrorCode::UnknownLeaderEpoch).into());
        }
        if let diverging @ Some(_) = divergence(log, position, leader.epoch()) {
            return Err(
                PartitionState { diverging, ..self.fetched(&watch.read, None).state }.into()
            );
        }
        let first = if follower.is_some() { log.first_copyable() } else { log.start() };
        if !(first..=log.end()).contains(&position.offset) {
            let log_start = follower.map_or(Offset::NONE, |_| first);
            return Err(PartitionState {
                log_start,
                ..PartitionState::error(ErrorCode::OffsetOutOfRange)
            }
            .into());
        }
        if let preferred_replica @ Some(_) =
            watch.read.nearest.filter(|node| leader.can_delegate(*node, position.offset))
        {
            return Err(PartitionState {
                preferred_replica,
                ..self.fetched(&watch.read, None).state
            }
            .into());
        }
        if let (Some((node, epoch)), State::Early) = (follower, watch.state) {
            leader.fetched(node, epoch, position.log_start..position.offset, env.situation(log));
            self.raise_high_watermark(env);
        }
        let below = self.readable_end(&watch.read);
        Ok(Some(ReadRequest { offset: position.offset, below, max_bytes, at_least_one }))
    }

    fn readable_end(&self, read: &Read) -> Offset {
        match (&self.role, self.log()) {
            (_, Some(log)) if read.follower.is_some() => log.end(),
            // It will soon know its high watermark. Below the minimum ISR it may not for a long
            // time, so consumers get what is known to be committed.
            (Role::Leader(leader), _)
                if !self.may_show_high_watermark() && leader.has_min_isr() =>
            {
                Offset(0)
            }
            _ => self.visible_end(read.is_stable),
        }
    }

    /// Where consumers stop.
    pub(super) fn visible_end(&self, is_stable: bool) -> Offset {
        let stable =
            self.log().filter(|_| is_stable).map(|log| log.last_stable(self.high_watermark));
        stable.unwrap_or(self.high_watermark)
    }

    /// A follower's own trails its leader's, which those who read from it expect.
    pub(super) fn may_show_high_watermark(&self) -> bool {
        !matches!(&self.role, Role::Leader(leader) if !leader.may_show(self.high_watermark))
    }

    fn fetched(&self, read: &Read, slice: Option<Slice>) -> Fetched {
        let log_start = self.log().map_or(Offset::NONE, Log::start);
        let may_show = read.follower.is_some() || self.may_show_high_watermark();
        let high_watermark = if may_show { self.high_watermark } else { Offset::NONE };
        match slice {
            Some(slice) if !may_show && slice.records.size() == 0 && !slice.has_more => {
                Fetched::error(ErrorCode::OffsetNotAvailable)
            }
            _ => {
                let state = PartitionState {
                    last_stable: self.visible_end(true).min(high_watermark),
                    aborted: match (self.log(), &slice) {
                        (Some(log), Some(slice)) if read.is_stable => log.aborted_in_slice(
                            slice,
                            read.position.offset,
                            self.visible_end(true),
                        ),
                        _ => Vec::new(),
                    },
                    ..PartitionState::new(high_watermark, log_start)
                };
                Fetched { slice: slice.unwrap_or_default(), ..state.into() }
            }
        }
    }

    /// The rate that reads by this follower count against.
    fn throttled_rate(&self, read: &Read, env: &Env) -> Option<u64> {
        let rate = read.follower.and(env.view.live.leader_throttled_rate)?;
        self.config.leader_throttled_replicas.contains(self.id.index, env.me()).then_some(rate)
    }

    /// An in-sync follower counts against the rate, but is never held back.
    fn is_throttled(&self, read: &Read, env: &Env) -> bool {
        self.throttled_rate(read, env).is_some()
            && read.follower.is_some_and(|follower| !self.state.isr.contains(&follower.0))
            && env.node.leader_throttle.closed_until(env.now.steady_ms).is_some()
    }

    fn answer_read(&mut self, watch: Watch, slice: StorageResult<Slice>, env: &mut Env) {
        let Watch { ticket, read, .. } = watch;
        let mut slice = match slice {
            Ok(slice) => slice,
            Err(error) => {
                env.out.answer(ticket, Answer::Read(Fetched::error(ErrorCode::KafkaStorageError)));
                return self.read_failed(&error, env);
            }
        };
        let reader = ticket.caller.connection.0 << 16 | u64::from(ticket.caller.shard);
        if let Some(log) = self.storage.log_mut()
            && let Some(tending) = log.served(reader, &mut slice, env.now.wall_ms)
        {
            let layout = log.layout();
            self.run(Lane::Cold, env, move || Finished::Tended(layout, tending.run()));
        }
        let cold_us = match watch.state {
            State::Cold(_, since) => env.now_us.saturating_sub(since) as u32,
            _ => 0,
        };
        let size = slice.records.size();
        if let Some(rate) = self.throttled_rate(&read, env) {
            env.node.leader_throttle.spend(size, rate, env.now.steady_ms);
        }
        let is_watched = size < read.watch_below && !slice.has_more;
        if is_watched {
            self.watches.insert(ticket.caller, Watch { state: State::Answered, ..watch });
        }
        let fetched = Fetched { is_watched, cold_us, ..self.fetched(&read, Some(slice)) };
        env.out.answer(ticket, Answer::Read(fetched));
    }

    pub(super) fn read_finished(
        &mut self,
        ticket: Ticket,
        outcome: Option<StorageResult<Slice>>,
        env: &mut Env,
    ) {
        let Some(State::Cold(below, _)) =
            self.watches.get(&ticket.caller).filter(|w| w.ticket == ticket).map(|w| w.state)
        else {
            // Nobody waits for the answer, but the fault is news all the same.
            return outcome.and_then(Result::err).iter().for_each(|it| self.read_failed(it, env));
        };
        let watch = self.watches.remove(&ticket.caller).expect("it was just found");
        let Some(mut slice) = outcome else {
            return self.serve(Watch { state: State::Answered, ..watch }, env);
        };
        if let Ok(slice) = &mut slice {
            slice.has_more |= below < self.readable_end(&watch.read);
        }
        self.answer_read(watch, slice, env);
    }
}

/// Where a reader must cut back to, if its last batch is not in this log.
fn divergence(
    log: &Log,
    position: Position,
    current: LeaderEpoch,
) -> Option<(LeaderEpoch, Offset)> {
    if position.last_epoch < LeaderEpoch(0) || is_removed(Rule::EpochTruncation) {
        return None;
    }
    let (epoch, end) = end_of_epoch(log, position.last_epoch, current);
    (epoch < position.last_epoch || end < position.offset).then_some((epoch, end))
}
