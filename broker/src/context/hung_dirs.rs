//! Finds out when a log directory hangs, and when it answers again.
//!
//! A directory hangs while an append or a probe has been in flight for `log.io.timeout.ms`, on any
//! shard. A slow job alone proves nothing, since a recovery may take minutes and one file may be
//! stuck, so it only starts a probe.

use std::sync::atomic::Ordering::Relaxed;

use penstock_core::Millis;
use penstock_core::sabotage::{Rule, is_removed};

use super::Context;
use super::jobs::Lateness;
use crate::message::{JobResult, Pool, ShardMessage, Slot};
use crate::view::ShardId;

/// What one shard knows of one log directory's health.
#[derive(Clone, Copy, Default)]
pub(crate) struct DirHealth {
    /// Whether the directory hung when this shard was last told of a change.
    pub is_hung: bool,
    /// How many of this shard's appends and probes are overdue.
    overdue: usize,
    probe: Option<Probe>,
    next_probe_ms: Millis,
}

#[derive(Clone, Copy)]
struct Probe {
    started_ms: Millis,
    is_overdue: bool,
}

impl Context {
    /// How long a job may take before it counts as slow.
    pub fn slow_io_ms(&self) -> Millis {
        self.node.config.io_timeout_ms / 10
    }

    pub(super) fn schedule_io_check(&mut self) {
        let due = self.now.steady_ms + self.slow_io_ms() / 2;
        self.io_check_ms.get_or_insert(due);
    }

    /// Checks the age of the running jobs, if that is due. Returns each replica whose job has become
    /// later, with how late the job was and is.
    pub fn check_jobs(&mut self) -> Vec<(Slot, [Lateness; 2])> {
        let (now_ms, mut late) = (self.now.steady_ms, Vec::new());
        if self.io_check_ms.take_if(|due| *due <= now_ms).is_none() {
            return late;
        }
        let (slow_ms, timeout_ms) = (self.slow_io_ms(), self.node.config.io_timeout_ms);
        for at in 0..self.jobs.running.len() {
            let job = &mut self.jobs.running[at];
            let (Some(log_dir), age_ms) = (job.log_dir, now_ms - job.started_ms) else { continue };
            // Background work is long, and a cold read yields to all other work on its device.
            let lateness = match (job.pool, age_ms / timeout_ms) {
                (Pool::Urgent, 1..) | (Pool::Cold, 6..) | (Pool::Background, 60..) => {
                    Lateness::Overdue
                }
                (Pool::Background, 1..) => Lateness::Long,
                (Pool::Urgent | Pool::Cold, _) if age_ms >= slow_ms => Lateness::Slow,
                _ => Lateness::OnTime,
            };
            if job.lateness < lateness {
                let before = std::mem::replace(&mut job.lateness, lateness);
                late.extend(job.slot.map(|slot| (slot, [before, lateness])));
            }
            self.schedule_io_check();
            if age_ms >= slow_ms {
                self.probe(log_dir);
            }
        }
        late
    }

    /// Starts a probe, or checks the age of the one in flight.
    fn probe(&mut self, log_dir: usize) {
        let (now_ms, health) = (self.now.steady_ms, &mut self.dir_health[log_dir]);
        match &mut health.probe {
            Some(Probe { started_ms, is_overdue: is_overdue @ false })
                if *started_ms + self.node.config.io_timeout_ms <= now_ms =>
            {
                *is_overdue = true;
                self.io_became_overdue(log_dir);
            }
            None if health.next_probe_ms <= now_ms => {
                health.probe = Some(Probe { started_ms: now_ms, is_overdue: false });
                let node = self.node.clone();
                self.run(Pool::Health, log_dir, None, move || {
                    // An error is an answer too, and appends report errors of their own.
                    _ = node.disk.probe(&node.config.log_dirs[log_dir]);
                    JobResult::Probed(log_dir)
                });
            }
            _ => {}
        }
    }

    pub fn probed(&mut self, log_dir: usize) {
        self.dir_health[log_dir].next_probe_ms = self.now.steady_ms + self.slow_io_ms();
        if self.dir_health[log_dir].probe.take().is_some_and(|probe| probe.is_overdue) {
            self.overdue_io_ended(log_dir);
        }
    }

    pub fn io_became_overdue(&mut self, log_dir: usize) {
        self.dir_health[log_dir].overdue += 1;
        if self.dir_health[log_dir].overdue == 1
            && self.node.overdue_shards[log_dir].fetch_add(1, Relaxed) == 0
        {
            tracing::error!(
                "log directory {} hangs: a write has taken over {} ms (log.io.timeout.ms). It gives \
                 up its leaderships until it answers. Check the device",
                self.node.config.log_dirs[log_dir].display(),
                self.node.config.io_timeout_ms
            );
            self.announce_dir_health(log_dir);
        }
    }

    pub fn overdue_io_ended(&mut self, log_dir: usize) {
        self.dir_health[log_dir].overdue -= 1;
        if self.dir_health[log_dir].overdue == 0
            && self.node.overdue_shards[log_dir].fetch_sub(1, Relaxed) == 1
        {
            let dir = self.node.config.log_dirs[log_dir].display();
            tracing::info!("log directory {dir} answers again");
            self.announce_dir_health(log_dir);
        }
    }

    fn announce_dir_health(&mut self, log_dir: usize) {
        let shards = 0..self.node.capacity.shards as ShardId;
        shards.for_each(|shard| self.out.post(shard, ShardMessage::DirHealth(log_dir)));
    }

    /// Reads whether a directory hangs, and returns true if that is news to this shard.
    pub fn refresh_dir_health(&mut self, log_dir: usize) -> bool {
        let is_hung = self.node.is_hung(log_dir) && !is_removed(Rule::IoTimeout);
        std::mem::replace(&mut self.dir_health[log_dir].is_hung, is_hung) != is_hung
    }
}
