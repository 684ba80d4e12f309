//! A replica in the follower role. [`Follower`] decides what to
//! accept and when to truncate; this file carries that out, and applies the replication throttle.

use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ErrorCode, Millis, NodeId, Offset};
use penstock_replication::{
    FetchFault, FetchPosition, FetchState, FetchedPartition, Follower, RepairRequest,
    RepairResponse, Source, Truncation,
};
use penstock_storage::log::{History, Log, LostRange};

use super::storage::Storage;
use super::{Replica, Role};
use crate::context::{Context, Warning};
use crate::message::{Pool, ReplicaJobResult};

/// A throttled follower checks this often whether the throttle's settings have changed.
const THROTTLE_RECHECK_MS: Millis = 250;

impl Replica {
    pub(super) fn will_truncate(&self) -> bool {
        matches!(&self.role, Role::Follower(follower) if follower.truncation.is_some())
    }

    /// Where this replica fetches from, and what.
    pub(super) fn fetch_state(&self, ctx: &Context) -> Option<(Source, FetchState)> {
        let Role::Follower(follower) = &self.role else { return None };
        let is_in_sync = self.state.isr.contains(&ctx.me());
        let source = Source {
            leader: follower.leader,
            is_in_sync: is_in_sync || is_removed(Rule::DeferredReads),
        };
        // A fetch would bring an idle replica back into the ISR while its disk still hangs. A replica
        // that the minimum ISR needs goes on trying.
        if self.has_overdue_io(ctx) && (!is_in_sync || self.state.isr.len() > self.min_isr) {
            return Some((source, FetchState::Paused));
        }
        Some((source, follower.fetch_state(self.log(), self.is_preparing, ctx.now.steady_ms)))
    }

    /// Takes a leader's response. One that is not for the present leader, epoch and position is stale.
    pub fn fetched_from_leader(
        &mut self,
        leader: NodeId,
        fetched: FetchedPartition,
        ctx: &mut Context,
    ) {
        let (rate, pace) = (self.follower_throttle_rate(ctx), self.pace_of_fetch(ctx));
        let (Role::Follower(follower), Some(log)) = (&mut self.role, self.storage.log_mut()) else {
            return;
        };
        if follower.leader != leader || follower.position(log) != Some(fetched.position) {
            return;
        }
        if let Some(rate) = rate {
            ctx.node.follower_throttle.spend(fetched.records.len(), rate, ctx.now.steady_ms);
        }
        if let Some(pace) = pace.filter(|_| !fetched.records.is_empty()) {
            ctx.node.pacer.spend(pace, fetched.records.len(), ctx.now.steady_ms);
        }
        let Err(FetchFault { warning, recheck }) =
            follower.fetched(fetched, log, ctx.view.image.level)
        else {
            return;
        };
        follower.back_off(&ctx.node.config, ctx.now.steady_ms);
        if let Some(recheck) = recheck {
            let request = RepairRequest::Recheck(recheck.position.offset);
            follower
                .recheck_sent(ctx.send_repair_rpc(self.slot, self.id, leader, request), recheck);
        }
        warning.into_iter().for_each(|cause| self.warn_of_leader(leader, &cause, ctx));
    }

    pub(super) fn leader_rechecked(
        &mut self,
        rpc: u64,
        response: Option<&RepairResponse>,
        ctx: &mut Context,
    ) {
        if let Role::Follower(follower) = &mut self.role
            && let Err(cause) = follower.rechecked(rpc, response, self.storage.log_mut())
        {
            let leader = follower.leader;
            self.warn_of_leader(leader, &cause, ctx);
        }
    }

    fn warn_of_leader(&self, leader: NodeId, cause: &str, ctx: &mut Context) {
        let name = self.name();
        let text = format_args!("cannot replicate {name} from node {leader}: {cause}");
        ctx.warn_throttled(Warning::Replication, text);
    }

    /// The rate that this follower's fetches count against, if they are throttled.
    fn follower_throttle_rate(&self, ctx: &Context) -> Option<u64> {
        let rate = ctx.view.dynamic.follower_throttled_rate?;
        self.config.follower_throttled_replicas.contains(self.id.index, ctx.me()).then_some(rate)
    }

    /// Until when the throttle pauses this follower. An in-sync replica is never paused.
    fn throttled_until(&self, ctx: &Context) -> Option<Millis> {
        self.follower_throttle_rate(ctx).filter(|_| !self.state.isr.contains(&ctx.me()))?;
        let until = ctx.node.follower_throttle.closed_until(ctx.now.steady_ms)?;
        Some(until.min(ctx.now.steady_ms + THROTTLE_RECHECK_MS))
    }

    /// How many committed records this replica has yet to replicate.
    pub(super) fn lag(&self, log: &Log) -> i64 {
        if let Role::Follower(follower) = &self.role { follower.lag(log) } else { 0 }
    }

    /// Checks that this follower can serve a consumer at `position` (KIP-392).
    pub(super) fn check_follower_read(&self, position: FetchPosition) -> Result<(), ErrorCode> {
        self.check_epoch(position.leader_epoch)?;
        let log = self.log().ok_or(ErrorCode::NotLeaderOrFollower)?;
        match position.offset {
            offset if (log.start()..=log.end()).contains(&offset) => Ok(()),
            offset if self.is_remote(offset) => Ok(()),
            // The leader may know of uploads that this node has yet to hear of.
            offset if offset < log.start() && self.config.remote.is_enabled => {
                Err(ErrorCode::NotLeaderOrFollower)
            }
            offset if (1..=self.lag(log)).contains(&(offset - log.end())) => {
                Err(ErrorCode::OffsetNotAvailable)
            }
            _ => Err(ErrorCode::OffsetOutOfRange),
        }
    }

    pub(super) fn advance_follower(&mut self, ctx: &mut Context) {
        let Role::Follower(Follower { paused_until, .. }) = self.role else { return };
        let is_running = paused_until <= ctx.now.steady_ms;
        let paced_until = if is_running { self.fetch_paced_until(ctx) } else { None };
        let (is_idle, throttled_until) =
            (self.is_idle(), self.throttled_until(ctx).max(paced_until));
        let (Role::Follower(follower), Some(log)) = (&mut self.role, self.storage.log_mut()) else {
            return;
        };
        follower.paused_until = follower.paused_until.max(throttled_until.unwrap_or(0));
        follower.catch_up(log, &mut self.high_watermark);
        let due = follower.truncation.filter(|_| is_idle);
        match due.and_then(|truncation| Some((truncation, self.history_for(truncation, ctx)?))) {
            Some((truncation, history)) => self.start_truncation(truncation, history, ctx),
            None => self.wake_readers(ctx),
        }
    }

    fn start_truncation(&mut self, truncation: Truncation, history: History, ctx: &mut Context) {
        if let Role::Follower(follower) = &mut self.role {
            follower.truncation = None;
        }
        let Storage::Open(mut log) = std::mem::replace(&mut self.storage, Storage::Busy) else {
            unreachable!("an idle follower's log is open");
        };
        let (name, end, committed) = (self.name().to_string(), log.end(), self.high_watermark);
        let leader = self.state.leader.expect("a follower has a leader");
        match truncation {
            Truncation::To(offset) if offset < committed => tracing::warn!(
                "{name} truncates offsets {offset} to {}, of which those below {committed} were \
                 committed: its new leader, node {leader}, does not have them",
                end + -1
            ),
            Truncation::To(offset) => tracing::info!(
                "{name} truncates its log from {end} back to {offset}, to agree with node {leader}"
            ),
            Truncation::SkipLost(LostRange { until, .. }) => tracing::error!(
                "{name} goes on without offsets {end} to {}, which no replica has intact",
                until + -1
            ),
            Truncation::Fully(offset, _) => tracing::info!(
                "{name} truncates its log fully and restarts at offset {offset}: node {leader} has \
                 no records that continue from offset {end}"
            ),
        }
        self.compacting = None;
        self.outdate_future(if let Truncation::To(offset) = truncation {
            offset
        } else {
            Offset::NONE
        });
        let (config, wall_ms) = (self.config.clone(), ctx.now.wall_ms);
        self.run(Pool::Urgent, ctx, move || {
            let log = match truncation {
                Truncation::To(offset) if offset < committed => {
                    log.keep_from(offset, wall_ms).and_then(|kept| {
                        if let Some(path) = kept {
                            let path = path.display();
                            tracing::warn!(
                                "{name} keeps the records that it truncates, from {path} on"
                            );
                        }
                        log.truncate(offset, &config, wall_ms)
                    })
                }
                Truncation::To(offset) => log.truncate(offset, &config, wall_ms),
                Truncation::Fully(offset, last_epoch) => {
                    log.restart_with(history, offset, last_epoch, wall_ms)
                }
                Truncation::SkipLost(lost) => {
                    log.append_lost(lost, config.index_interval_bytes, wall_ms)
                }
            };
            ReplicaJobResult::Opened(log.map(Box::new))
        });
    }
}
