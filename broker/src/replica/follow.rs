//! A follower's side of replication: what to fetch next, and what to make of the answer.

use bytes::Bytes;
use penstock_core::batch::Batch;
use penstock_core::metadata::Partition;
use penstock_core::{ErrorCode, LeaderEpoch, Millis, NodeId, Offset};

use super::append::Queued;
use super::storage::Storage;
use super::{Finished, Replica, Role};
use crate::message::Position;
use crate::shard::{Env, backoff_ms};

pub(super) struct Follower {
    leader: NodeId,
    epoch: LeaderEpoch,
    truncate_to: Option<Offset>,
    /// The leader's, which becomes ours as the log reaches it.
    leader_high_watermark: Offset,
    failures: u32,
    pub paused_until: Millis,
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
    pub diverging: Option<(LeaderEpoch, Offset)>,
    pub records: Bytes,
}

impl Follower {
    pub fn new(leader: NodeId, epoch: LeaderEpoch) -> Self {
        let leader_high_watermark = Offset(0);
        Self {
            leader,
            epoch,
            truncate_to: None,
            leader_high_watermark,
            failures: 0,
            paused_until: 0,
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
    /// `None` unless it follows.
    pub(super) fn following(&self, now_ms: Millis) -> Option<(NodeId, Following)> {
        let Role::Follower(follower) = &self.role else { return None };
        let following = match self.log() {
            Some(log) if follower.truncate_to.is_none() && follower.paused_until <= now_ms => {
                if self.queue.is_empty() && log.assigned_end() == log.end() {
                    let (offset, last_epoch) = (log.end(), log.epochs().latest());
                    Following::At(Position { offset, last_epoch, leader_epoch: follower.epoch })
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
            (Some(code), _) => Err(Some(format!("it answered {code:?}"))),
            (None, Some(diverging)) => self.diverged(diverging).map_err(Some),
            (None, None) => self.queue_copies(copied.position, copied.records).map_err(Some),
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
        if copied.diverging.is_none() {
            follower.leader_high_watermark = copied.high_watermark;
        }
    }

    fn diverged(&mut self, (epoch, end): (LeaderEpoch, Offset)) -> Result<(), String> {
        let (Role::Follower(follower), Some(log)) = (&mut self.role, self.storage.log()) else {
            unreachable!("it has a position");
        };
        let offset = end.min(log.epochs().end_of(epoch, log.end()).1);
        if !(log.start()..log.end()).contains(&offset) {
            return Err(format!("it says that epoch {epoch} ends at {end}, which changes nothing"));
        }
        follower.truncate_to = Some(offset);
        Ok(())
    }

    /// Takes the batches up to the first bad one.
    fn queue_copies(&mut self, position: Position, mut records: Bytes) -> Result<(), String> {
        let (mut next, mut epoch) = (position.offset, position.last_epoch);
        while let Some(batch) =
            Batch::split_from(&mut records).map_err(|fault| fault.to_string())?
        {
            let header = batch.header;
            if header.leader_epoch() > position.leader_epoch {
                break;
            }
            if header.base_offset() != next
                || header.leader_epoch() < epoch
                || header.last_offset() < next
            {
                let (offset, found) = (header.base_offset(), header.leader_epoch());
                return Err(format!("offset {offset} of epoch {found} came for {next} of {epoch}"));
            }
            (next, epoch) = (header.next_offset(), header.leader_epoch());
            self.queue.push_back(Queued::Copied(batch));
        }
        Ok(())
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

    pub(super) fn follow(&mut self, env: &mut Env) {
        let (is_quiet, throttled_until) = (self.is_quiet(), self.throttled_until(env));
        let (Role::Follower(follower), Some(log)) = (&mut self.role, self.storage.log()) else {
            return;
        };
        follower.paused_until = follower.paused_until.max(throttled_until.unwrap_or(0));
        self.high_watermark =
            self.high_watermark.max(follower.leader_high_watermark.min(log.end()));
        let Some(offset) = follower.truncate_to.take_if(|_| is_quiet) else { return };
        let (leader, end, name) = (follower.leader, log.end(), self.name());
        if offset < self.high_watermark {
            tracing::warn!(
                "{name} gives up offsets {offset} to {}, of which those below {} were committed: its \
                 new leader, node {leader}, does not have them",
                end + -1,
                self.high_watermark
            );
        } else {
            tracing::info!(
                "{name} cuts its log from {end} back to {offset}, to agree with node {leader}"
            );
        }
        drop(name);
        let Storage::Open(log) = std::mem::replace(&mut self.storage, Storage::Away) else {
            unreachable!("it was open a moment ago");
        };
        let (config, wall_ms) = (self.config.clone(), env.now.wall_ms);
        self.run(true, env, move || {
            Finished::Opened(log.truncate(offset, &config, wall_ms).map(Box::new))
        });
    }
}
