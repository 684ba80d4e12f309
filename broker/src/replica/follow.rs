//! A follower's side of replication: what to fetch next, and what to make of the answer.

use bytes::Bytes;
use penstock_core::batch::Batch;
use penstock_core::metadata::{FeatureLevel, Partition};
use penstock_core::{ErrorCode, LeaderEpoch, Millis, NodeId, Offset};
use penstock_storage::log::{Log, Lost};

use super::append::Queued;
use super::storage::Storage;
use super::{Finished, Replica, Role};
use crate::Lane;
use crate::message::Position;
use crate::relay::{Holding, RepairRequest, RepairResponse};
use crate::shard::{Env, backoff_ms};

pub(super) struct Follower {
    leader: NodeId,
    epoch: LeaderEpoch,
    /// What must be done to the log before it can fetch again.
    pub cut: Option<Cut>,
    /// The leader's, which becomes ours as the log reaches it.
    leader_high_watermark: Offset,
    leader_start: Offset,
    failures: u32,
    pub paused_until: Millis,
    recheck: Option<Recheck>,
}

/// An errand that asks the leader about what it sent for a position.
struct Recheck {
    errand: u64,
    position: Position,
    /// The offset that a gap led to.
    gap: Option<Offset>,
}

/// Why a leader's batches were not all taken.
enum Refusal {
    /// A gap leads to this offset, and the log is not yet known to have any there.
    Gap(Offset),
    Bad(String),
}

#[derive(Clone, Copy)]
pub(super) enum Cut {
    /// Back to where it agrees with the leader.
    To(Offset),
    /// The leader has nothing that leads on from it, so it starts afresh from here.
    All(Offset),
    /// No replica has the next offsets, so it goes on after them.
    Past(Lost),
}

/// What a replica wants of the fetcher for its leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Following {
    At(Position),
    /// It will have a new position in a moment, which the next fetch should wait for.
    Writing,
    Paused,
}

/// One partition of a leader's response.
pub(crate) struct Copied {
    /// What was asked for.
    pub position: Position,
    pub error: Option<ErrorCode>,
    pub high_watermark: Offset,
    /// Under `OffsetOutOfRange`, where to start afresh.
    pub log_start: Offset,
    pub diverging: Option<(LeaderEpoch, Offset)>,
    pub records: Bytes,
}

impl Follower {
    pub fn new(leader: NodeId, epoch: LeaderEpoch) -> Self {
        let leader_high_watermark = Offset(0);
        Self {
            leader,
            epoch,
            cut: None,
            leader_high_watermark,
            leader_start: Offset(0),
            failures: 0,
            paused_until: 0,
            recheck: None,
        }
    }

    pub fn continues_in(&self, state: &Partition) -> bool {
        (state.leader, state.leader_epoch) == (Some(self.leader), self.epoch)
    }

    pub fn back_off(&mut self, env: &Env) {
        self.paused_until = env.now.steady_ms + backoff_ms(&mut self.failures, &env.node.config);
    }
}

impl Replica {
    pub(super) fn will_cut(&self) -> bool {
        matches!(&self.role, Role::Follower(follower) if follower.cut.is_some())
    }

    /// `None` unless it follows.
    pub(super) fn following(&self, now_ms: Millis) -> Option<(NodeId, Following)> {
        let Role::Follower(follower) = &self.role else { return None };
        let following = match self.log() {
            Some(log) if follower.cut.is_none() && follower.paused_until <= now_ms => {
                if self.queue.is_empty() && log.assigned_end() == log.end() {
                    let (offset, last_epoch) = (log.end(), log.epochs().latest());
                    Following::At(Position {
                        offset,
                        last_epoch,
                        leader_epoch: follower.epoch,
                        log_start: log.stored_start(),
                    })
                } else if self.is_preparing {
                    Following::Paused
                } else {
                    Following::Writing
                }
            }
            _ => Following::Paused,
        };
        Some((follower.leader, following))
    }

    /// An answer to anything but the present position, in the present epoch, is dropped.
    pub(super) fn copied(&mut self, from: NodeId, copied: Copied, env: &mut Env) {
        // A pause holds back the next fetch, not the answer to this one.
        if self.following(Millis::MAX) != Some((from, Following::At(copied.position))) {
            return;
        }
        let Copied { position, high_watermark, log_start, .. } = copied;
        let size = copied.records.len();
        let outcome = match (copied.error, copied.diverging) {
            // The two nodes have not seen the same metadata yet.
            (
                Some(
                    ErrorCode::NotLeaderOrFollower
                    | ErrorCode::FencedLeaderEpoch
                    | ErrorCode::UnknownLeaderEpoch
                    | ErrorCode::UnknownTopicId
                    | ErrorCode::UnknownTopicOrPartition,
                ),
                _,
            ) => Err(None),
            (Some(ErrorCode::OffsetOutOfRange), _) => {
                self.start_afresh(copied.log_start).map_err(Some)
            }
            (Some(ErrorCode::CorruptMessage), _) => {
                Err(self.recheck(position, Refusal::Bad("its copy is damaged".into()), env))
            }
            (Some(code), _) => Err(Some(format!("it answered {code:?}"))),
            (None, Some(diverging)) => self.diverged(diverging).map_err(Some),
            (None, None) => {
                let queued = self.queue_copies(copied, env.view.image.level);
                queued.map_err(|refusal| self.recheck(position, refusal, env))
            }
        };
        if let Err(Some(cause)) = &outcome {
            let name = self.name();
            env.complain(
                |log| &mut log.replication,
                format_args!("cannot copy {name} from node {from}: {cause}"),
            );
        }
        if let Some(rate) = self.follower_rate(env) {
            env.node.follower_throttle.spend(size, rate, env.now.steady_ms);
        }
        let Role::Follower(follower) = &mut self.role else { unreachable!("it has a position") };
        if outcome.is_err() {
            return follower.back_off(env);
        }
        follower.failures = 0;
        if follower.cut.is_none() {
            (follower.leader_high_watermark, follower.leader_start) = (high_watermark, log_start);
        }
    }

    fn diverged(&mut self, (epoch, end): (LeaderEpoch, Offset)) -> Result<(), String> {
        let (Role::Follower(follower), Some(log)) = (&mut self.role, self.storage.log()) else {
            unreachable!("it has a position");
        };
        let offset = end.min(log.epochs().end_of(epoch, log.end()).1);
        if !(Offset(0)..log.end()).contains(&offset) {
            return Err(format!("it says that epoch {epoch} ends at {end}, which changes nothing"));
        }
        follower.cut = Some(Cut::To(offset));
        Ok(())
    }

    /// Only a log that is empty, or wholly below the leader's, may be given up.
    fn start_afresh(&mut self, offset: Offset) -> Result<(), String> {
        let (Role::Follower(follower), Some(log)) = (&mut self.role, self.storage.log()) else {
            unreachable!("it has a position");
        };
        let is_empty = log.first_offset() == log.end();
        if offset > log.end() || (is_empty && (Offset(0)..log.end()).contains(&offset)) {
            follower.cut = Some(Cut::All(offset));
            return Ok(());
        }
        Err(format!("its log goes on from offset {offset}, and ours ends at {}", log.end()))
    }

    /// Takes the batches up to the first bad one.
    fn queue_copies(&mut self, copied: Copied, level: FeatureLevel) -> Result<(), Refusal> {
        let Copied { position, high_watermark, mut records, .. } = copied;
        let (mut next, mut epoch) = (position.offset, position.last_epoch);
        // No checksum covers an offset or an epoch, so only the next batch confirms a jump in one.
        let mut has_jumped = false;
        while let Some(batch) =
            Batch::split_from(&mut records).map_err(|fault| Refusal::Bad(fault.to_string()))?
        {
            let (offset, found) = (batch.header.base_offset(), batch.header.leader_epoch());
            if found > position.leader_epoch && !self.queue.is_empty() {
                break;
            }
            if offset < next && self.queue.is_empty() {
                return self.start_afresh(offset).map_err(Refusal::Bad);
            }
            if !(next..=next + i32::MAX.into()).contains(&offset)
                || !(epoch..=position.leader_epoch).contains(&found)
                || !batch.header.has_sound_span()
            {
                self.queue.truncate(self.queue.len() - usize::from(has_jumped));
                let cause = format!("offset {offset} of epoch {found} came for {next} of {epoch}");
                return Err(Refusal::Bad(cause));
            }
            match self.storage.log_mut() {
                Some(log) if offset == next || offset <= log.stored_gaps_below() => {}
                // No leader can be asked about its gaps at that level, so they are taken on trust.
                Some(log) if level < FeatureLevel::V2 => {
                    log.allow_gaps_below(offset.max(high_watermark))
                }
                _ => return Err(Refusal::Gap(offset)),
            }
            has_jumped = offset > next || found > epoch;
            (next, epoch) = (batch.header.next_offset(), found);
            self.queue.push_back(Queued::Copied(batch));
        }
        Ok(())
    }

    /// Asks the leader to verify the batches that were refused, and to say where its log has gaps.
    /// Gives what there is to complain of so far.
    fn recheck(&mut self, position: Position, refusal: Refusal, env: &mut Env) -> Option<String> {
        let (Role::Follower(follower), Some(log)) = (&mut self.role, self.storage.log()) else {
            unreachable!("it has a position");
        };
        let (gap, cause) = match refusal {
            // The checkpoint that records the gap is on its way.
            Refusal::Gap(offset) if offset <= log.gaps_below() => return None,
            Refusal::Gap(offset) => (Some(offset), None),
            Refusal::Bad(cause) => (None, Some(cause)),
        };
        if env.view.image.level >= FeatureLevel::V2 && follower.recheck.is_none() {
            let request = RepairRequest::Recheck(position.offset);
            let errand = env.ask_replica(self.slot, self.id, follower.leader, request);
            follower.recheck = Some(Recheck { errand, position, gap });
        }
        cause
    }

    pub(super) fn leader_rechecked(
        &mut self,
        errand: u64,
        response: Result<Box<RepairResponse>, ErrorCode>,
        env: &mut Env,
    ) {
        let following = self.following(Millis::MAX).map(|(_, following)| following);
        let Role::Follower(follower) = &mut self.role else { return };
        let asked = follower.recheck.take_if(|asked| asked.errand == errand);
        let (Some(asked), Ok(response)) = (asked, response) else { return };
        if let Holding::Lost { until, bytes, epoch } = response.holding
            && following == Some(Following::At(asked.position))
            && until > asked.position.offset
        {
            follower.cut = Some(Cut::Past(Lost { until, bytes, epoch }));
        }
        let (Some(gap), Some(log)) = (asked.gap, self.storage.log_mut()) else { return };
        if gap <= response.gaps_below {
            return log.allow_gaps_below(response.gaps_below);
        }
        let (from, name) = (follower.leader, self.name());
        env.complain(
            |log| &mut log.replication,
            format_args!("cannot copy {name} from node {from}: it skips to offset {gap}, and has no gap there"),
        );
    }

    /// The rate that this follower's fetches count against.
    fn follower_rate(&self, env: &Env) -> Option<u64> {
        let rate = env.view.live.follower_throttled_rate?;
        self.config.follower_throttled_replicas.contains(self.id.index, env.me()).then_some(rate)
    }

    /// When to look again, if the throttle holds it back. An in-sync replica never is.
    fn throttled_until(&self, env: &Env) -> Option<Millis> {
        /// The settings may change meanwhile.
        const LOOK_AGAIN_MS: Millis = 250;
        self.follower_rate(env).filter(|_| !self.state.isr.contains(&env.me()))?;
        let until = env.node.follower_throttle.closed_until(env.now.steady_ms)?;
        Some(until.min(env.now.steady_ms + LOOK_AGAIN_MS))
    }

    /// How many committed records it has yet to copy.
    pub(super) fn lag(&self, log: &Log) -> i64 {
        let Role::Follower(follower) = &self.role else { return 0 };
        (follower.leader_high_watermark - log.end()).max(0)
    }

    /// Whether a consumer at `position` can be served here (KIP-392).
    pub(super) fn check_following_reader(&self, position: Position) -> Result<(), ErrorCode> {
        self.check_epoch(position.leader_epoch)?;
        let log = self.log().ok_or(ErrorCode::NotLeaderOrFollower)?;
        match position.offset {
            offset if (log.start()..=log.end()).contains(&offset) => Ok(()),
            offset if (1..=self.lag(log)).contains(&(offset - log.end())) => {
                Err(ErrorCode::OffsetNotAvailable)
            }
            _ => Err(ErrorCode::OffsetOutOfRange),
        }
    }

    pub(super) fn follow(&mut self, env: &mut Env) {
        let (is_quiet, throttled_until) = (self.is_quiet(), self.throttled_until(env));
        let (Role::Follower(follower), Some(log)) = (&mut self.role, self.storage.log_mut()) else {
            return;
        };
        follower.paused_until = follower.paused_until.max(throttled_until.unwrap_or(0));
        self.high_watermark =
            self.high_watermark.max(follower.leader_high_watermark.min(log.end()));
        log.advance_start(follower.leader_start.min(self.high_watermark));
        match follower.cut.take_if(|_| is_quiet) {
            Some(cut) => self.start_cut(cut, env),
            None => self.wake_readers(env),
        }
    }

    fn start_cut(&mut self, cut: Cut, env: &mut Env) {
        let Storage::Open(mut log) = std::mem::replace(&mut self.storage, Storage::Away) else {
            unreachable!("a follower's log is open or away");
        };
        let (name, end, committed) = (self.name().to_string(), log.end(), self.high_watermark);
        let leader = self.state.leader.expect("a follower has a leader");
        match cut {
            Cut::To(offset) if offset < committed => tracing::warn!(
                "{name} gives up offsets {offset} to {}, of which those below {committed} were \
                 committed: its new leader, node {leader}, does not have them",
                end + -1
            ),
            Cut::To(offset) => tracing::info!(
                "{name} cuts its log from {end} back to {offset}, to agree with node {leader}"
            ),
            Cut::Past(Lost { until, .. }) => tracing::error!(
                "{name} goes on without offsets {end} to {}, which no replica has intact",
                until + -1
            ),
            Cut::All(offset) => tracing::info!(
                "{name} starts afresh at offset {offset}: node {leader} has nothing to follow {end}"
            ),
        }
        self.compacting = None;
        let (config, wall_ms) = (self.config.clone(), env.now.wall_ms);
        self.run(Lane::Urgent, env, move || {
            let log = match cut {
                Cut::To(offset) if offset < committed => {
                    log.keep_from(offset, wall_ms).and_then(|kept| {
                        kept.inspect(|path| {
                            tracing::warn!(
                                "what {name} gives up is kept, from {} on",
                                path.display()
                            )
                        });
                        log.truncate(offset, &config, wall_ms)
                    })
                }
                Cut::To(offset) => log.truncate(offset, &config, wall_ms),
                Cut::All(offset) => log.restart_at(offset, wall_ms),
                Cut::Past(lost) => log.append_lost(lost, config.index_interval_bytes, wall_ms),
            };
            Finished::Opened(log.map(Box::new))
        });
    }
}
