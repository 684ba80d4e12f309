//! The pace of a shard's routine scrubs: one step at a time, each followed by a pause that keeps
//! the node within `log.scrub.max.bytes.per.second`.

use std::collections::{BTreeSet, VecDeque};

use penstock_core::Millis;

use super::scheduler::Task;
use super::{Replicas, Slot};
use crate::context::Context;

/// How often the logs are searched for segments that are due.
const SWEEP_MS: Millis = 60_000;
const SHORTEST_SWEEP_MS: Millis = 10;
/// A step counts for at least this many bytes, since a small read costs a device nearly as much.
const LEAST_STEP_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Scrubs {
    /// The replicas with a segment that is due, the next one last.
    queue: VecDeque<Slot>,
    queued: BTreeSet<Slot>,
    /// The replica whose step is running.
    running: Option<Slot>,
    sweep_ms: Millis,
    /// When to take the next step, or to sweep.
    pub due_ms: Millis,
}

impl Scrubs {
    /// Queues a replica that is due. A scrub that is behind never empties the queue, so the replica
    /// joins its end.
    pub fn enqueue(&mut self, slot: Slot) {
        if self.queued.insert(slot) {
            self.queue.push_front(slot);
            if self.queue.len() == 1 && self.running.is_none() {
                self.due_ms = 0;
            }
        }
    }

    /// Stops waiting for a replica's step, if that is the one running.
    pub fn go_on_without(&mut self, slot: Slot) {
        if self.running.take_if(|running| *running == slot).is_some() {
            self.due_ms = 0;
        }
    }
}

impl Replicas {
    pub(super) fn tick_scrubs(&mut self, ctx: &mut Context) {
        let now_ms = ctx.now.steady_ms;
        if now_ms < self.scrubs.due_ms {
            return;
        }
        let Some(interval_ms) = ctx.node.config.scrub_interval_ms else {
            self.scrubs.due_ms = Millis::MAX;
            return;
        };
        if self.scrubs.sweep_ms <= now_ms {
            let pause_ms = (interval_ms as Millis).clamp(SHORTEST_SWEEP_MS, SWEEP_MS);
            self.scrubs.sweep_ms = now_ms + pause_ms;
            self.schedule.begin(Task::Scrub, self.entries.keys());
        }
        self.scrubs.due_ms = self.scrubs.sweep_ms;
        while let Some(&slot) = self.scrubs.queue.back() {
            if self.entries.get_mut(slot).is_some_and(|entry| entry.replica.scrub_step(ctx)) {
                (self.scrubs.running, self.scrubs.due_ms) = (Some(slot), Millis::MAX);
                return;
            }
            self.scrubs.queue.pop_back();
            self.scrubs.queued.remove(&slot);
        }
    }

    /// Schedules the next step, after one has finished. `has_ended` says that the step was its
    /// segment's last, or that it failed.
    pub(super) fn pace_scrubs(&mut self, slot: Slot, bytes: u32, has_ended: bool, ctx: &Context) {
        if self.scrubs.running.take_if(|running| *running == slot).is_none() {
            return;
        }
        // Each log gets one segment a turn, so that a large one does not keep the others waiting.
        if has_ended {
            self.scrubs.queue.rotate_right(1);
        }
        let bytes = u64::from(bytes).max(LEAST_STEP_BYTES) * ctx.node.capacity.shards as u64;
        self.scrubs.due_ms =
            ctx.now.steady_ms + bytes * 1000 / ctx.node.config.scrub_bytes_per_second;
    }
}
