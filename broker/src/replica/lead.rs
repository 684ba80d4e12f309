//! A leader's duties: the high watermark, the answers that wait for it, and the ISR.

use penstock_core::{ErrorCode, Millis};

use super::{Replica, Role};

use crate::shard::Env;

/// How long to wait before proposing again an ISR change that came to nothing.
const RESEND_MS: Millis = 200;

impl Replica {
    pub(super) fn check_writable(&self, waits_for_isr: bool, env: &Env) -> Result<(), ErrorCode> {
        let Role::Leader(leader) = &self.role else { return Err(ErrorCode::NotLeaderOrFollower) };
        // Cut off from both, it has most likely been replaced, and what it took would be lost.
        let is_silent = |node: &_| *node != env.me() && env.is_follower_silent(*node);
        if env.view.status.controller_silent && self.state.isr.iter().any(is_silent) {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        if waits_for_isr && !leader.has_min_isr() {
            return Err(ErrorCode::NotEnoughReplicas);
        }
        Ok(())
    }

    pub(super) fn raise_high_watermark(&mut self, env: &Env) {
        if let (Role::Leader(leader), Some(log)) = (&self.role, self.storage.log())
            && let Some(end) = leader.replicated_end(env.situation(log))
        {
            self.high_watermark = self.high_watermark.max(end);
        }
    }

    pub(super) fn lead(&mut self, env: &mut Env) {
        self.raise_high_watermark(env);
        let (Role::Leader(leader), Some(log)) = (&mut self.role, self.storage.log()) else {
            return;
        };
        let own_epoch = env.view.status.broker_epoch.expect("only a registered node has replicas");
        let change = leader.propose(self.id, own_epoch, self.high_watermark, env.situation(log));
        env.isr_changes.extend(change);
        let has_min_isr = leader.has_min_isr();

        let high_watermark = self.high_watermark;
        while let Some(mut waiter) =
            self.replicating.pop_front_if(|first| first.end <= high_watermark)
        {
            if self.state.replicas.len() == 1 {
                // It has waited for no copy, but at most for this turn's other writes.
                waiter.appended.passage.written = env.now_us;
            }
            waiter.acknowledge(env);
        }
        if !has_min_isr {
            self.give_up(Millis::MAX, ErrorCode::NotEnoughReplicasAfterAppend, env);
        }
        self.wake_readers(env);
        self.answer_deletions(env);
    }

    /// Refuses the produces whose deadline is at or before `due_ms`. Their batches stay in the log.
    pub(super) fn give_up(&mut self, due_ms: Millis, code: ErrorCode, env: &mut Env) {
        for waiter in std::mem::take(&mut self.replicating) {
            if waiter.deadline_ms <= due_ms {
                self.refuse(waiter.ticket, waiter.sequenced, code, env);
            } else {
                self.replicating.push_back(waiter);
            }
        }
    }

    pub(super) fn isr_answered(&mut self, partition_epoch: i32, env: &Env) {
        if let Role::Leader(leader) = &mut self.role {
            leader.answered(partition_epoch, env.now.steady_ms + RESEND_MS);
        }
    }
}
