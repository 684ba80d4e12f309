//! A follower's side of replication: where to fetch next, which fetched batches to accept, and when
//! to truncate. The follower reads its log's state, and leaves all writing to its caller.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use bytes::Bytes;
use penstock_config::NodeConfig;
use penstock_core::batch::Batch;
use penstock_core::metadata::{FeatureLevel, Partition};
use penstock_core::{ErrorCode, LeaderEpoch, Millis, NodeId, Offset};
use penstock_storage::log::{Log, LostRange};

use crate::repair::{RangeStatus, RepairResponse};
use crate::timing::backoff_ms;

pub struct Follower {
    pub leader: NodeId,
    epoch: LeaderEpoch,
    /// Accepted batches that have yet to be written, with the leader's offsets and epochs.
    pub queue: VecDeque<Batch>,
    /// What must be done to the log before the next fetch.
    pub truncation: Option<Truncation>,
    /// No fetch is made before this time.
    pub paused_until: Millis,
    leader_high_watermark: Offset,
    leader_start: Offset,
    failures: u32,
    /// The recheck in flight, with the number of its RPC.
    recheck: Option<(u64, Recheck)>,
}

/// Where a reader, whether consumer or follower, stands in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchPosition {
    pub offset: Offset,
    /// The leader epoch of the batch before `offset`.
    pub last_epoch: LeaderEpoch,
    pub leader_epoch: LeaderEpoch,
    /// The log start offset of a follower's own log.
    pub log_start: Offset,
}

/// What a follower wants of the fetcher for its leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchState {
    At(FetchPosition),
    /// The follower will have a new position in a moment, and the next fetch should wait for it.
    Writing,
    Paused,
}

/// One partition of a leader's response.
pub struct FetchedPartition {
    /// The position that was asked for.
    pub position: FetchPosition,
    pub error: Option<ErrorCode>,
    pub high_watermark: Offset,
    /// Under `OffsetOutOfRange`, this is where the follower's log must restart.
    pub log_start: Offset,
    /// Under `OffsetOutOfRange`, this has the epoch of the record before `log_start`.
    pub diverging: Option<(LeaderEpoch, Offset)>,
    pub records: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Truncation {
    /// Truncates to the offset at which the log last agrees with the leader's.
    To(Offset),
    /// Truncates the whole log and restarts it at this offset, since the leader has no batch that
    /// follows the log's end. The epoch is that of the record before the offset, if known.
    Fully(Offset, LeaderEpoch),
    /// Skips the next offsets, which no replica has intact.
    SkipLost(LostRange),
}

/// Why a response was not accepted in full. The follower should back off.
#[derive(Debug, Default, PartialEq)]
pub struct FetchFault {
    pub warning: Option<String>,
    /// The caller is to send this to the leader, and then call [`Follower::recheck_sent`].
    pub recheck: Option<Recheck>,
}

/// Asks the leader to verify what it sent for a position, and to say where its log has gaps.
#[derive(Debug, PartialEq)]
pub struct Recheck {
    pub position: FetchPosition,
    /// The offset after an unconfirmed gap in the leader's batches.
    gap: Option<Offset>,
}

enum Rejection {
    /// The leader's batches skip to this offset, and its log is not yet known to have a gap there.
    Gap(Offset),
    BadBatch(String),
}

impl From<String> for FetchFault {
    fn from(warning: String) -> Self {
        Self { warning: Some(warning), recheck: None }
    }
}

impl Follower {
    pub fn new(leader: NodeId, epoch: LeaderEpoch) -> Self {
        Self {
            leader,
            epoch,
            queue: VecDeque::new(),
            truncation: None,
            paused_until: 0,
            leader_high_watermark: Offset(0),
            leader_start: Offset(0),
            failures: 0,
            recheck: None,
        }
    }

    /// Whether `state` still has the leader and the epoch that this follower follows.
    pub fn continues_in(&self, state: &Partition) -> bool {
        (state.leader, state.leader_epoch) == (Some(self.leader), self.epoch)
    }

    pub fn back_off(&mut self, config: &NodeConfig, now_ms: Millis) {
        self.failures = self.failures.saturating_add(1);
        self.paused_until = now_ms + backoff_ms(self.failures, config);
    }

    /// Where the next fetch starts. `None` while the log has yet to be written or truncated.
    pub fn position(&self, log: &Log) -> Option<FetchPosition> {
        let is_idle = self.queue.is_empty() && log.assigned_end() == log.end();
        (is_idle && self.truncation.is_none()).then(|| FetchPosition {
            offset: log.end(),
            last_epoch: log.epochs().latest(),
            leader_epoch: self.epoch,
            log_start: log.stored_start(),
        })
    }

    /// `is_preparing` says that a segment must be opened or rolled before the next write, which takes
    /// too long for the fetcher's other partitions to wait.
    pub fn fetch_state(&self, log: Option<&Log>, is_preparing: bool, now_ms: Millis) -> FetchState {
        match log.filter(|_| self.truncation.is_none() && self.paused_until <= now_ms) {
            Some(log) if let Some(position) = self.position(log) => FetchState::At(position),
            Some(_) if !is_preparing => FetchState::Writing,
            _ => FetchState::Paused,
        }
    }

    /// How many committed records the log has yet to replicate.
    pub fn lag(&self, log: &Log) -> i64 {
        (self.leader_high_watermark - log.end()).max(0)
    }

    /// Takes over the leader's high watermark and log start offset, as far as the log has reached.
    pub fn catch_up(&self, log: &mut Log, high_watermark: &mut Offset) {
        *high_watermark = (*high_watermark).max(self.leader_high_watermark.min(log.end()));
        log.advance_start(self.leader_start.min(*high_watermark));
    }

    /// Takes the leader's response to a fetch from the present [`position`](Self::position).
    pub fn fetched(
        &mut self,
        fetched: FetchedPartition,
        log: &mut Log,
        level: FeatureLevel,
    ) -> Result<(), FetchFault> {
        use ErrorCode::*;
        let FetchedPartition { position, high_watermark, log_start, .. } = fetched;
        match (fetched.error, fetched.diverging) {
            // The two nodes have not seen the same metadata yet.
            (
                Some(
                    NotLeaderOrFollower
                    | FencedLeaderEpoch
                    | UnknownLeaderEpoch
                    | UnknownTopicId
                    | UnknownTopicOrPartition,
                ),
                _,
            ) => return Err(FetchFault::default()),
            (Some(OffsetOutOfRange), before) => {
                self.truncate_fully(log_start, before.map_or(LeaderEpoch::NONE, |it| it.0), log)?
            }
            (Some(CorruptMessage), _) => {
                let rejection = Rejection::BadBatch("its replica is damaged".into());
                return Err(self.fault(rejection, position, log, level));
            }
            (Some(code), _) => return Err(format!("it answered {code:?}").into()),
            (None, Some(diverging)) => self.diverged(diverging, log)?,
            (None, None) => {
                let accepted = self.accept_batches(fetched, log, level);
                accepted.map_err(|rejection| self.fault(rejection, position, log, level))?;
            }
        }
        self.failures = 0;
        if self.truncation.is_none() {
            (self.leader_high_watermark, self.leader_start) = (high_watermark, log_start);
        }
        Ok(())
    }

    fn diverged(&mut self, (epoch, end): (LeaderEpoch, Offset), log: &Log) -> Result<(), String> {
        let offset = end.min(log.epochs().end_of(epoch, log.end()).1);
        if !(Offset(0)..log.end()).contains(&offset) {
            return Err(format!("it says that epoch {epoch} ends at {end}, which changes nothing"));
        }
        self.truncation = Some(Truncation::To(offset));
        Ok(())
    }

    /// Only a log that is empty, or that lies wholly below the leader's, may be truncated fully.
    fn truncate_fully(
        &mut self,
        offset: Offset,
        last_epoch: LeaderEpoch,
        log: &Log,
    ) -> Result<(), String> {
        let is_empty = log.first_offset() == log.end();
        if offset > log.end() || (is_empty && (Offset(0)..log.end()).contains(&offset)) {
            self.truncation = Some(Truncation::Fully(offset, last_epoch));
            return Ok(());
        }
        Err(format!("its log goes on from offset {offset}, and ours ends at {}", log.end()))
    }

    /// Queues the fetched batches, up to the first bad one.
    fn accept_batches(
        &mut self,
        fetched: FetchedPartition,
        log: &mut Log,
        level: FeatureLevel,
    ) -> Result<(), Rejection> {
        let FetchedPartition { position, high_watermark, mut records, .. } = fetched;
        let (mut next, mut epoch) = (position.offset, position.last_epoch);
        // No checksum covers a batch's offset or epoch, so only the next batch confirms a jump.
        let mut has_jumped = false;
        while let Some(batch) = Batch::split_from(&mut records)
            .map_err(|fault| Rejection::BadBatch(fault.to_string()))?
        {
            let (offset, found) = (batch.header.base_offset(), batch.header.leader_epoch());
            if found > position.leader_epoch && !self.queue.is_empty() {
                break;
            }
            if offset < next && self.queue.is_empty() {
                return self
                    .truncate_fully(offset, LeaderEpoch::NONE, log)
                    .map_err(Rejection::BadBatch);
            }
            if !(next..=next + i32::MAX.into()).contains(&offset)
                || !(epoch..=position.leader_epoch).contains(&found)
                || !batch.header.has_sound_span()
            {
                self.queue.truncate(self.queue.len() - usize::from(has_jumped));
                let cause = format!("offset {offset} of epoch {found} came for {next} of {epoch}");
                return Err(Rejection::BadBatch(cause));
            }
            if offset != next && offset > log.stored_gaps_below() {
                if level >= FeatureLevel::V2 {
                    return Err(Rejection::Gap(offset));
                }
                // At feature level 1 no leader can be asked about its gaps, so they are trusted.
                log.allow_gaps_below(offset.max(high_watermark));
            }
            has_jumped = offset > next || found > epoch;
            (next, epoch) = (batch.header.next_offset(), found);
            self.queue.push_back(batch);
        }
        Ok(())
    }

    fn fault(
        &self,
        rejection: Rejection,
        position: FetchPosition,
        log: &Log,
        level: FeatureLevel,
    ) -> FetchFault {
        let (gap, warning) = match rejection {
            // The gap is confirmed, and the checkpoint that records it is being written.
            Rejection::Gap(offset) if offset <= log.gaps_below() => return FetchFault::default(),
            Rejection::Gap(offset) => (Some(offset), None),
            Rejection::BadBatch(cause) => (None, Some(cause)),
        };
        let may_ask = level >= FeatureLevel::V2 && self.recheck.is_none();
        FetchFault { warning, recheck: may_ask.then_some(Recheck { position, gap }) }
    }

    pub fn is_rechecking(&self) -> bool {
        self.recheck.is_some()
    }

    pub fn recheck_sent(&mut self, rpc: u64, recheck: Recheck) {
        self.recheck = Some((rpc, recheck));
    }

    /// Takes the outcome of a recheck's RPC. An error is a warning about the leader's log.
    pub fn rechecked(
        &mut self,
        rpc: u64,
        response: Option<&RepairResponse>,
        log: Option<&mut Log>,
    ) -> Result<(), String> {
        let sent = self.recheck.take_if(|sent| sent.0 == rpc);
        let (Some((_, recheck)), Some(response), Some(log)) = (sent, response, log) else {
            return Ok(());
        };
        if let RangeStatus::Lost { until, bytes, epoch } = response.holding
            && self.position(log) == Some(recheck.position)
            && until > recheck.position.offset
        {
            self.truncation = Some(Truncation::SkipLost(LostRange { until, bytes, epoch }));
        }
        match recheck.gap {
            Some(gap) if gap > response.gaps_below => {
                return Err(format!("it skips to offset {gap}, and has no gap there"));
            }
            Some(_) => log.allow_gaps_below(response.gaps_below),
            None => {}
        }
        Ok(())
    }
}
