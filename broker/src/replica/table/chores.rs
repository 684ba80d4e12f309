//! What a shard does by the clock: checkpoints, retention, compaction, and letting go of idle state.

use penstock_core::{ErrorCode, Millis};
use penstock_storage::log::Log;

use super::{Replica, Replicas, Slot};
use crate::Lane;
use crate::message::Work;
use crate::shard::Env;

/// A segment that nobody uses from one sweep to the next is closed.
const SWEEP_MS: Millis = 15_000;
const EXPIRE_PRODUCERS_MS: Millis = 600_000;
/// However short a setting is, the shard gets to sleep.
const MIN_INTERVAL_MS: Millis = 10;

#[derive(Default)]
pub(super) struct Due {
    sweep: Millis,
    checkpoints: Millis,
    expiry: Millis,
    /// `None` before the first tick.
    retention: Option<Millis>,
    compaction: Millis,
}

/// Tells whether the time has come, and if so sets the next.
fn has_come(due: &mut Millis, interval_ms: Millis, env: &Env) -> bool {
    let has_come = *due <= env.now.steady_ms;
    if has_come {
        *due = env.now.steady_ms.saturating_add(interval_ms.max(MIN_INTERVAL_MS));
    }
    has_come
}

impl Replicas {
    pub fn next_deadline(&self) -> Millis {
        let Due { sweep, checkpoints, retention, compaction, .. } = self.chores;
        let others = [
            self.timers.first().map(|timer| timer.0),
            self.trash.first().map(|trash| trash.0),
            retention,
            Some(self.scrubs.due_ms),
        ];
        others.into_iter().flatten().fold(sweep.min(checkpoints).min(compaction), Millis::min)
    }

    pub fn tick(&mut self, env: &mut Env) {
        let (now, config) = (env.now, &env.node.config);
        if has_come(&mut self.chores.checkpoints, config.checkpoint_interval_ms, env) {
            for slot in self.active.clone() {
                self.stir(slot).map(Replica::want_checkpoint);
            }
        }
        if has_come(&mut self.chores.sweep, SWEEP_MS, env) {
            (0..self.active.len()).for_each(|_| self.release_first(false));
        }
        if has_come(&mut self.chores.expiry, EXPIRE_PRODUCERS_MS, env) {
            let idle_since_ms = now.wall_ms - config.producer_id_expiration_ms;
            let logs =
                self.entries.values_mut().filter_map(|entry| entry.replica.storage.log_mut());
            logs.for_each(|log| log.expire_producers(idle_since_ms));
        }
        let retention = self
            .chores
            .retention
            .get_or_insert(now.steady_ms.saturating_add(config.initial_task_delay_ms));
        if has_come(retention, config.retention_check_interval_ms, env) {
            self.stir_where(|_, replica| replica.apply_retention(now.wall_ms));
        }
        // The setting is live, and a shorter pause cuts the present one short.
        let backoff_ms = env.view.live.compaction_backoff_ms.max(MIN_INTERVAL_MS);
        self.chores.compaction =
            self.chores.compaction.min(now.steady_ms.saturating_add(backoff_ms));
        if has_come(&mut self.chores.compaction, backoff_ms, env) && config.compaction_enabled {
            self.line_up_compactions(now.wall_ms);
        }
        self.tick_scrubs(env);
        self.run_timers(env);
        self.empty_trash(env);
    }

    fn stir_where(&mut self, mut has_work: impl FnMut(Slot, &mut Replica) -> bool) {
        let entries = self.entries.iter_mut();
        let slots: Vec<_> = entries
            .filter_map(|(slot, entry)| has_work(slot, &mut entry.replica).then_some(slot))
            .collect();
        for slot in slots {
            self.stir(slot);
        }
    }

    fn line_up_compactions(&mut self, wall_ms: i64) {
        let mut needs = Vec::new();
        self.stir_where(|slot, replica| {
            let need = replica.compaction_need(wall_ms).filter(|_| replica.compacting.is_none());
            needs.extend(need.map(|need| (need, slot)));
            replica.log().is_some_and(Log::is_untidy)
        });
        needs.sort_by(|a, b| a.0.total_cmp(&b.0));
        self.compaction_line = needs.into_iter().map(|need| need.1).collect();
    }

    fn run_timers(&mut self, env: &mut Env) {
        let now_ms = env.now.steady_ms;
        while let Some(&(_, slot)) = self.timers.first().filter(|timer| timer.0 <= now_ms) {
            self.timers.pop_first();
            if let Some(replica) = self.stir(slot) {
                replica.give_up(now_ms, ErrorCode::RequestTimedOut, env);
                self.entries[slot].timer = None;
            }
        }
    }

    fn empty_trash(&mut self, env: &mut Env) {
        while self.trash.first().is_some_and(|trash| trash.0 <= env.now.steady_ms) {
            let ((_, path), disk) =
                (self.trash.pop_first().expect("it has one"), env.node.disk.clone());
            env.run(Lane::Background, move || {
                disk.remove(&path).unwrap_or_else(|error| tracing::warn!("{error}"));
                Work::Nothing
            });
        }
    }
}
