//! What keeps a log from growing for ever: retention, DeleteRecords and compaction. Each replica
//! cleans its own log, and only below the high watermark.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use penstock_core::{ErrorCode, LeaderEpoch, Millis, Offset};
use penstock_storage::Result;
use penstock_storage::log::{Compacted, Compaction, CompactionLimits};

use super::offsets::found;
use super::storage::Storage;
use super::{Replica, Role};
use crate::context::Context;
use crate::message::{PartitionRequest, Pool, ReplicaJobResult, ReplyTo, ShardResponse};

/// A DeleteRecords timeout is meant for the followers, and may be 0. The leader's own disk gets
/// this much longer.
const OWN_DISK_GRACE_MS: Millis = 10_000;

/// A round of compaction in progress.
pub(super) struct Compacting {
    cancelled: Arc<AtomicBool>,
    /// The next step, or `None` while a worker thread runs a step.
    next: Option<Box<Compaction>>,
}

/// A DeleteRecords that waits until every in-sync replica has stored the new log start offset.
pub(super) struct PendingDeletion {
    pub reply_to: ReplyTo,
    offset: Offset,
    deadline_ms: Millis,
}

impl Replica {
    /// Returns true if the replica then needs to advance.
    pub(super) fn apply_retention(&mut self, wall_ms: i64) -> bool {
        let below = self.log().map(|log| self.locally_expired_below(log, wall_ms));
        let (Storage::Open(log), Some(below)) = (&mut self.storage, below) else { return false };
        let has_expired = !self.is_leaving && log.advance_start(below);
        let must_roll = log.roll_if_undated(&self.config, wall_ms);
        if has_expired {
            let place = if self.config.remote.is_enabled { " on this disk" } else { "" };
            tracing::info!("{} now starts at offset {below}{place}, by its retention", self.name());
        }
        // The leader of a tiered partition applies the total retention as it advances.
        has_expired || must_roll || self.tiering.is_some()
    }

    /// Deletes the records below `offset`, or below the high watermark if that is `None`.
    pub(super) fn delete_records(
        &mut self,
        reply_to: ReplyTo,
        offset: Option<Offset>,
        deadline_ms: Millis,
        ctx: &mut Context,
    ) -> std::result::Result<(), ErrorCode> {
        self.check_leader(LeaderEpoch::NONE, ctx.me())?;
        if !matches!(self.role, Role::Leader(_)) || self.log().is_none() {
            let request = PartitionRequest::DeleteRecords { offset, deadline_ms };
            self.early_requests.push((reply_to, request));
            return Ok(());
        }
        // A new leader's high watermark may be too low, so a committed offset would look out of range.
        if !self.may_show_high_watermark() {
            return Err(ErrorCode::LeaderNotAvailable);
        }
        let offset = offset.unwrap_or(self.high_watermark);
        if !self.config.delete || self.state.active_link().is_some() {
            return Err(ErrorCode::PolicyViolation);
        }
        if !(Offset(0)..=self.high_watermark).contains(&offset) {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        // A tiered partition's start is in the metadata, which the log then follows.
        if self.config.remote.is_enabled {
            self.commit_remote(offset, None, ctx);
        } else if self.storage.log_mut().is_some_and(|log| log.advance_start(offset)) {
            tracing::info!("{} now starts at offset {offset}, on request", self.name());
        }
        self.role.expect_leader().deletions.push(PendingDeletion { reply_to, offset, deadline_ms });
        Ok(())
    }

    pub(super) fn complete_deletions(&mut self, ctx: &mut Context) {
        let remote_start = self.remote_offsets().map(|offsets| offsets.start);
        let (Role::Leader(leader), Some(log)) = (&mut self.role, self.storage.log()) else {
            return;
        };
        leader.deletions.retain(|deletion| {
            let offset = leader.isr.lowest_start(log.stored_start());
            let offset = remote_start.map_or(offset, |start| start.min(offset));
            let waits_for_others = leader.isr.lowest_start(deletion.offset) < deletion.offset;
            let grace_ms = if waits_for_others { 0 } else { OWN_DISK_GRACE_MS };
            let outcome = if offset >= deletion.offset {
                Ok(found(offset, LeaderEpoch::NONE))
            } else if deletion.deadline_ms + grace_ms <= ctx.now.steady_ms {
                Err(ErrorCode::RequestTimedOut)
            } else {
                return true;
            };
            ctx.out.respond(deletion.reply_to, ShardResponse::Query(outcome));
            false
        });
    }

    /// Compaction pauses while the log is copied to another log directory, as in Kafka.
    fn may_compact(&self) -> bool {
        self.config.compact && self.future.is_none()
    }

    /// How urgent a round of compaction is, if one is due.
    pub(super) fn compaction_need(&mut self, ctx: &mut Context) -> Option<f64> {
        if !self.may_compact() || self.compacting.is_some() {
            return None;
        }
        self.inquire(ctx);
        let others = (self.expiry(ctx), self.compaction_wanted_to);
        let Storage::Open(log) = &mut self.storage else { return None };
        log.compaction_need(&self.config, self.high_watermark, ctx.now.wall_ms, others)
    }

    pub(super) fn start_compaction(&mut self, ctx: &mut Context) {
        let Storage::Open(log) = &self.storage else { return };
        if !self.may_compact() || log.is_swapping() || self.compacting.is_some() {
            return;
        }
        let (cancelled, capacity) = (Arc::<AtomicBool>::default(), &ctx.node.capacity);
        let (memory_bytes, seed) = (capacity.compaction_memory, ctx.rng.u128(..));
        let limits = CompactionLimits {
            memory_bytes,
            seed,
            expiry: self.expiry(ctx),
            cancelled: cancelled.clone(),
        };
        let next = Some(log.compaction(&self.config, self.high_watermark, ctx.now.wall_ms, limits));
        self.compacting = Some(Compacting { cancelled, next });
        self.inquiry.take_if(|inquiry| inquiry.is_agreed());
    }

    pub(super) fn compacted(&mut self, outcome: Result<Compacted>, ctx: &mut Context) {
        let round = self.compacting.take().expect("a round stays while its step is out");
        match (outcome, &mut self.storage) {
            (Ok(step), Storage::Open(log)) => {
                self.compacting =
                    log.compacted(step).map(|next| Compacting { next: Some(next), ..round });
                // Only progress that a checkpoint has recorded counts toward a tombstone's removal.
                if self.compacting.is_none() && self.state.replicas.len() > 1 {
                    self.want_checkpoint();
                }
            }
            (Err(error), _) if !round.cancelled.load(Relaxed) => self.read_failed(&error, ctx),
            _ => {}
        }
    }

    /// Starts the next step of compaction, or else drops the segments below the log start offset.
    pub(super) fn advance_cleanup(&mut self, ctx: &mut Context) {
        let must_stop = self.will_truncate()
            || self.is_leaving
            || self.storage.has_failed()
            || self.is_dir_hung(ctx)
            || !self.may_compact();
        if let Some(round) = self.compacting.as_ref().filter(|_| must_stop) {
            round.cancelled.store(true, Relaxed);
        }
        self.compacting.take_if(|round| round.next.is_some() && round.cancelled.load(Relaxed));
        let Storage::Open(log) = &mut self.storage else { return };
        let step = match &mut self.compacting {
            Some(round) => round.next.take_if(|_| !log.is_swapping()),
            None => {
                log.drop_hidden_segments();
                None
            }
        };
        if log.needs_checkpoint_soon()
            && !self.is_leaving
            && self.checkpoint_retry_at <= ctx.now.steady_ms
        {
            self.want_checkpoint();
        }
        if let Some(step) = step {
            self.run(Pool::Background, ctx, move || {
                ReplicaJobResult::Compacted(step.run().map(Box::new))
            });
        }
    }
}
