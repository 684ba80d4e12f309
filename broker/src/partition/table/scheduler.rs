//! A shard's periodic tasks: checkpoints, retention, compaction, and the release of idle state.

use penstock_core::{ErrorCode, Millis};
use penstock_storage::log::Log;

use super::{Replica, Replicas, Slot};
use crate::context::Context;
use crate::message::{JobResult, Pool};

/// A segment that nobody uses from one sweep to the next is closed.
const SWEEP_MS: Millis = 15_000;
const EXPIRE_PRODUCERS_MS: Millis = 600_000;
/// The shortest interval of any task, so that the shard gets to sleep whatever the settings say.
const MIN_INTERVAL_MS: Millis = 10;

#[derive(Default)]
pub(super) struct Schedule {
    sweep: Millis,
    checkpoints: Millis,
    expiry: Millis,
    /// `None` before the first tick.
    retention: Option<Millis>,
    compaction: Millis,
}

/// Returns true if a task is due, and then sets its next time.
fn is_due(due: &mut Millis, interval_ms: Millis, ctx: &Context) -> bool {
    let is_due = *due <= ctx.now.steady_ms;
    if is_due {
        *due = ctx.now.steady_ms.saturating_add(interval_ms.max(MIN_INTERVAL_MS));
    }
    is_due
}

impl Replicas {
    pub fn next_deadline(&self) -> Millis {
        let Schedule { sweep, checkpoints, retention, compaction, .. } = self.schedule;
        let others = [
            self.timers.first().map(|timer| timer.0),
            self.trash.first().map(|trash| trash.0),
            retention,
            Some(self.scrubs.due_ms),
        ];
        others.into_iter().flatten().fold(sweep.min(checkpoints).min(compaction), Millis::min)
    }

    pub fn tick(&mut self, ctx: &mut Context) {
        let (now, config) = (ctx.now, &ctx.node.config);
        if is_due(&mut self.schedule.checkpoints, config.checkpoint_interval_ms, ctx) {
            for slot in self.active.clone() {
                self.wake(slot).map(Replica::want_checkpoint);
            }
        }
        if is_due(&mut self.schedule.sweep, SWEEP_MS, ctx) {
            (0..self.active.len()).for_each(|_| self.release_first(false));
        }
        if is_due(&mut self.schedule.expiry, EXPIRE_PRODUCERS_MS, ctx) {
            let idle_since_ms = now.wall_ms - config.producer_id_expiration_ms;
            let logs =
                self.entries.values_mut().filter_map(|entry| entry.replica.storage.log_mut());
            logs.for_each(|log| log.expire_producers(idle_since_ms));
        }
        let first_ms = now.steady_ms.saturating_add(config.initial_task_delay_ms);
        let retention = self.schedule.retention.get_or_insert(first_ms);
        if is_due(retention, config.retention_check_interval_ms, ctx) {
            self.wake_where(|_, replica| replica.apply_retention(now.wall_ms));
        }
        // `log.cleaner.backoff.ms` is dynamic, and a shorter value cuts the present pause short.
        let backoff_ms = ctx.view.dynamic.compaction_backoff_ms.max(MIN_INTERVAL_MS);
        self.schedule.compaction =
            self.schedule.compaction.min(now.steady_ms.saturating_add(backoff_ms));
        if is_due(&mut self.schedule.compaction, backoff_ms, ctx) && config.compaction_enabled {
            self.queue_compactions(now.wall_ms);
        }
        self.tick_scrubs(ctx);
        self.run_timers(ctx);
        self.empty_trash(ctx);
    }

    fn wake_where(&mut self, mut has_work: impl FnMut(Slot, &mut Replica) -> bool) {
        let entries = self.entries.iter_mut();
        let slots: Vec<_> = entries
            .filter_map(|(slot, entry)| has_work(slot, &mut entry.replica).then_some(slot))
            .collect();
        for slot in slots {
            self.wake(slot);
        }
    }

    fn queue_compactions(&mut self, wall_ms: i64) {
        let mut needs = Vec::new();
        self.wake_where(|slot, replica| {
            let need = replica.compaction_need(wall_ms).filter(|_| replica.compacting.is_none());
            needs.extend(need.map(|need| (need, slot)));
            replica.log().is_some_and(Log::needs_prepare)
        });
        needs.sort_by(|a, b| a.0.total_cmp(&b.0));
        self.compaction_queue = needs.into_iter().map(|need| need.1).collect();
    }

    fn run_timers(&mut self, ctx: &mut Context) {
        let now_ms = ctx.now.steady_ms;
        while let Some(&(_, slot)) = self.timers.first().filter(|timer| timer.0 <= now_ms) {
            self.timers.pop_first();
            if let Some(replica) = self.wake(slot) {
                let is_due = |deadline: Option<Millis>| deadline.is_some_and(|due| due <= now_ms);
                replica.reject_replicating(is_due, ErrorCode::RequestTimedOut, ctx);
                self.entries[slot].timer = None;
            }
        }
    }

    fn empty_trash(&mut self, ctx: &mut Context) {
        while self.trash.first().is_some_and(|trash| trash.0 <= ctx.now.steady_ms) {
            let ((_, path), disk) =
                (self.trash.pop_first().expect("it has one"), ctx.node.disk.clone());
            ctx.run(Pool::Background, move || {
                disk.remove(&path).unwrap_or_else(|error| tracing::warn!("{error}"));
                JobResult::Nothing
            });
        }
    }
}
