//! A shard's periodic tasks: checkpoints, retention, compaction, and the release of idle state. A
//! task that visits every replica takes as many turns as it needs.

use penstock_core::{ErrorCode, Millis};
use penstock_storage::log::Log;

use super::super::producer_limit::EXPIRY_INTERVAL_MS;
use super::super::scrub::due_ms;
use super::{Replicas, Slot};
use crate::context::Context;

/// A segment that nobody uses from one sweep to the next is closed.
const SWEEP_MS: Millis = 15_000;
const EXPIRE_PRODUCERS_MS: Millis = 600_000;
/// Checking this many producers costs about as much as visiting one replica.
const PRODUCERS_PER_VISIT: usize = 100;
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
    /// The replicas that each task has yet to visit.
    left: [Vec<Slot>; Task::ALL.len()],
    /// How many active replicas the sweep has yet to visit.
    releases: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Task {
    Advance,
    Checkpoint,
    ExpireProducers,
    Retention,
    Compaction,
    Scrub,
}

impl Task {
    const ALL: [Self; 6] = [
        Self::Advance,
        Self::Checkpoint,
        Self::ExpireProducers,
        Self::Retention,
        Self::Compaction,
        Self::Scrub,
    ];
}

impl Schedule {
    /// Starts a round of a task, unless the last round is still under way.
    pub fn begin(&mut self, task: Task, slots: impl Iterator<Item = Slot>) {
        if self.left[task as usize].is_empty() {
            self.add(task, slots);
        }
    }

    pub fn add(&mut self, task: Task, slots: impl Iterator<Item = Slot>) {
        self.left[task as usize].extend(slots);
    }

    fn has_work(&self) -> bool {
        self.releases > 0 || self.left.iter().any(|slots| !slots.is_empty())
    }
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
            self.removals.next_deadline(),
            retention,
            self.compaction_due_ms(),
            Some(self.scrubs.due_ms),
            self.schedule.has_work().then_some(0),
        ];
        others.into_iter().flatten().fold(sweep.min(checkpoints).min(compaction), Millis::min)
    }

    pub fn tick(&mut self, ctx: &mut Context) {
        let (now, config, schedule) = (ctx.now, &ctx.node.config, &mut self.schedule);
        if is_due(&mut schedule.checkpoints, config.checkpoint_interval_ms, ctx) {
            schedule.begin(Task::Checkpoint, self.active.iter().copied());
        }
        if is_due(&mut schedule.sweep, SWEEP_MS, ctx) {
            schedule.releases = self.active.len();
        }
        if ctx.producer_entries.0 >= config.max_producer_entries_per_shard {
            schedule.expiry = schedule.expiry.min(now.steady_ms + EXPIRY_INTERVAL_MS);
        }
        if is_due(&mut schedule.expiry, EXPIRE_PRODUCERS_MS, ctx) {
            schedule.begin(Task::ExpireProducers, self.entries.keys());
        }
        let first_ms = now.steady_ms.saturating_add(config.initial_task_delay_ms);
        let retention = schedule.retention.get_or_insert(first_ms);
        let is_retention_due = is_due(retention, config.retention_check_interval_ms, ctx);
        if is_retention_due {
            schedule.begin(Task::Retention, self.entries.keys());
        }
        // `log.cleaner.backoff.ms` is dynamic, and a shorter value cuts the present pause short.
        let backoff_ms = ctx.view.dynamic.compaction_backoff_ms.max(MIN_INTERVAL_MS);
        schedule.compaction = schedule.compaction.min(now.steady_ms.saturating_add(backoff_ms));
        if is_due(&mut schedule.compaction, backoff_ms, ctx) && config.compaction_enabled {
            self.compaction_queue.clear();
            schedule.begin(Task::Compaction, self.entries.keys());
        }
        if is_retention_due {
            ctx.sweep_deleted_topics();
        }
        self.tick_scrubs(ctx);
        self.run_timers(ctx);
        self.removals.tick(ctx);
        for (slot, lateness) in ctx.check_jobs() {
            self.wake(slot).expect("a replica outlasts its jobs").job_became_late(lateness, ctx);
        }
    }

    /// Takes the periodic tasks through their next replicas. Call this once in a turn.
    pub fn run_tasks(&mut self, ctx: &mut Context) {
        if !self.schedule.has_work() {
            return;
        }
        let share = ctx.node.capacity.replicas_per_turn;
        for task in Task::ALL {
            let mut cost = 0;
            while cost < share
                && let Some(slot) = self.schedule.left[task as usize].pop()
            {
                cost += self.run_task(task, slot, ctx);
            }
        }
        let releases = self.schedule.releases.min(share);
        self.schedule.releases -= releases;
        (0..releases).for_each(|_| self.release_first(false));
    }

    /// Returns the cost, where a visit to an ordinary replica counts as 1.
    fn run_task(&mut self, task: Task, slot: Slot, ctx: &mut Context) -> usize {
        let Some(replica) = self.entries.get_mut(slot).map(|entry| &mut entry.replica) else {
            return 1;
        };
        let (wall_ms, mut cost) = (ctx.now.wall_ms, 1);
        let must_advance = match task {
            Task::Advance => true,
            Task::Checkpoint => {
                replica.want_checkpoint();
                true
            }
            Task::ExpireProducers => {
                cost += replica.producer_entries / PRODUCERS_PER_VISIT;
                replica.expire_producers(ctx);
                false
            }
            Task::Retention => replica.apply_retention(wall_ms),
            Task::Compaction => {
                let need = replica.compaction_need(ctx);
                // Numbers that are not negative have the order of their bits.
                self.compaction_queue.extend(need.map(|need| (need.to_bits(), slot)));
                replica.log().is_some_and(Log::needs_prepare)
            }
            Task::Scrub => {
                if replica.log().zip(due_ms(ctx)).is_some_and(|(log, due)| log.needs_scrub(due)) {
                    self.scrubs.enqueue(slot);
                }
                false
            }
        };
        if must_advance {
            self.wake(slot);
        }
        cost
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
}
