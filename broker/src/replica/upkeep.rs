//! What keeps a log from growing for ever: retention, DeleteRecords and compaction. Each replica
//! does its own, and only below the high watermark.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use penstock_core::{ErrorCode, LeaderEpoch, Millis, Offset};
use penstock_storage::Result;
use penstock_storage::log::{Compacted, Compaction, CompactionLimits, TimestampAndOffset};

use super::storage::Storage;
use super::{Finished, Replica, Role};
use crate::Lane;
use crate::message::{Answer, Fact, Ticket};
use crate::shard::Env;

/// A request's time-out is for the followers, and may be 0. The leader's disk gets this much more.
const OWN_DISK_GRACE_MS: Millis = 10_000;

/// A round of compaction in progress.
pub(super) struct Compacting {
    cancelled: Arc<AtomicBool>,
    /// `None` while a helper has it.
    next: Option<Box<Compaction>>,
}

/// A DeleteRecords that waits until every in-sync replica has stored the new start.
pub(super) struct Deletion {
    pub ticket: Ticket,
    offset: Offset,
    deadline_ms: Millis,
}

impl Replica {
    /// Tells whether it has left the replica something to do.
    pub(super) fn apply_retention(&mut self, wall_ms: i64) -> bool {
        let Storage::Open(log) = &mut self.storage else { return false };
        let below = log.expired_below(&self.config, self.high_watermark, wall_ms);
        let has_expired = !self.is_leaving && log.advance_start(below);
        let must_roll = log.close_if_ageless(&self.config, wall_ms);
        if has_expired {
            tracing::info!("{} now starts at offset {below}, by its retention", self.name());
        }
        has_expired || must_roll
    }

    /// `None` means the high watermark.
    pub(super) fn delete_records(
        &mut self,
        ticket: Ticket,
        offset: Option<Offset>,
        deadline_ms: Millis,
    ) -> std::result::Result<(), ErrorCode> {
        let offset = offset.unwrap_or(self.high_watermark);
        if !self.config.delete {
            return Err(ErrorCode::PolicyViolation);
        }
        if !(Offset(0)..=self.high_watermark).contains(&offset) {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        if self.storage.log_mut().is_some_and(|log| log.advance_start(offset)) {
            tracing::info!("{} now starts at offset {offset}, on request", self.name());
        }
        self.deletions.push(Deletion { ticket, offset, deadline_ms });
        Ok(())
    }

    pub(super) fn answer_deletions(&mut self, env: &mut Env) {
        let (Role::Leader(leader), Some(log)) = (&self.role, self.storage.log()) else { return };
        self.deletions.retain(|deletion| {
            let offset = leader.lowest_start(log.stored_start());
            let waits_for_others = leader.lowest_start(deletion.offset) < deletion.offset;
            let grace_ms = if waits_for_others { 0 } else { OWN_DISK_GRACE_MS };
            let found = if offset >= deletion.offset {
                Ok(Fact::At(TimestampAndOffset {
                    offset,
                    timestamp: -1,
                    leader_epoch: LeaderEpoch::NONE,
                }))
            } else if deletion.deadline_ms + grace_ms <= env.now.steady_ms {
                Err(ErrorCode::RequestTimedOut)
            } else {
                return true;
            };
            env.out.answer(deletion.ticket, Answer::Found(found));
            false
        });
    }

    /// A replica that is out of sync may have a record and lack the tombstone or the marker that
    /// ends it. If that went meanwhile, it would keep the key, or the transaction open, for good.
    fn may_expire(&self) -> bool {
        self.state.isr.len() == self.state.replicas.len()
    }

    /// How pressing a round is, if one is due.
    pub(super) fn compaction_need(&mut self, wall_ms: i64) -> Option<f64> {
        let may_expire = self.may_expire();
        let Storage::Open(log) = &mut self.storage else { return None };
        log.compaction_need(&self.config, self.high_watermark, wall_ms, may_expire)
    }

    pub(super) fn start_compaction(&mut self, env: &mut Env) {
        let Storage::Open(log) = &self.storage else { return };
        if !self.config.compact || log.is_swapping() {
            return;
        }
        let (cancelled, capacity) = (Arc::<AtomicBool>::default(), &env.node.capacity);
        let (memory_bytes, seed) = (capacity.compaction_memory_per_shard, env.rng.u128(..));
        let limits = CompactionLimits {
            memory_bytes,
            seed,
            may_expire: self.may_expire(),
            cancelled: cancelled.clone(),
        };
        let next = Some(log.compaction(&self.config, self.high_watermark, env.now.wall_ms, limits));
        self.compacting = Some(Compacting { cancelled, next });
    }

    pub(super) fn compacted(&mut self, outcome: Result<Compacted>, env: &mut Env) {
        let round = self.compacting.take().expect("a round stays while its step is out");
        match (outcome, &mut self.storage) {
            (Ok(step), Storage::Open(log)) => {
                self.compacting =
                    log.compacted(step).map(|next| Compacting { next: Some(next), ..round });
            }
            (Err(error), _) if !round.cancelled.load(Relaxed) => self.read_failed(&error, env),
            _ => {}
        }
    }

    /// Moves a round of compaction on, or else drops the segments below the log's start.
    pub(super) fn tend(&mut self, env: &mut Env) {
        let must_stop =
            self.will_cut() || self.is_leaving || self.storage.has_failed() || !self.config.compact;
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
            && self.checkpoint_retry_at <= env.now.steady_ms
        {
            self.want_checkpoint();
        }
        if let Some(step) = step {
            self.run(Lane::Background, env, move || Finished::Compacted(step.run().map(Box::new)));
        }
    }
}
