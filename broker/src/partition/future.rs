//! A replica's move to another log directory (KIP-113). Worker threads copy the log to a future
//! replica, and the replica serves from its old directory until the copy has nearly caught up. It
//! then keeps its role and holds its requests while the rest is copied and the log is switched over.
//!
//! A step of the copy is no job of the replica's, so a target that hangs delays nothing else.

use std::num::NonZeroU64;
use std::ops::Range;
use std::path::PathBuf;

use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ErrorCode, Millis, Offset, Uuid};
use penstock_storage::log::{Log, LogCopy, Switched};
use penstock_storage::{Result, StorageError};

use super::Replica;
use super::storage::Storage;
use crate::context::Context;
use crate::message::{AlterLogDir, ControlMessage, FutureLog, JobResult, Pool, ReplicaJobResult};
use crate::pacer::{Backlog, Direction, Pace};

pub(super) struct FutureReplica {
    /// An index into `log.dirs`.
    log_dir: usize,
    dir: PathBuf,
    throttle: Option<NonZeroU64>,
    /// `None` while a worker thread has the copy.
    copy: Option<Box<LogCopy>>,
    /// The segments that reach past this offset have changed since the copy was last told.
    outdated_above: Option<Offset>,
    /// The log's generation when the last step began, and whether that step reached the log's end.
    last_step: (u64, bool),
    /// The copy's size, and an offset below which it has every record.
    copied: (u64, Offset),
    backlog: Backlog,
    resume_at: Option<Millis>,
    switch: Option<Switch>,
}

/// A switch in progress, which can no longer be cancelled.
#[derive(Default)]
struct Switch {
    /// A request that came too late to change this move, and starts the next.
    then: Option<AlterLogDir>,
}

impl Replica {
    /// Starts, redirects or cancels the replica's move. A move to its present directory cancels.
    pub(super) fn alter_log_dir(
        &mut self,
        wanted: AlterLogDir,
        ctx: &mut Context,
    ) -> std::result::Result<(), ErrorCode> {
        let AlterLogDir { log_dir, throttle, is_cordoned } = wanted;
        if self.storage.has_failed() {
            return Err(ErrorCode::KafkaStorageError);
        }
        let is_under_way = self.future.as_ref().is_some_and(|it| it.log_dir == log_dir);
        if is_cordoned && log_dir != self.log_dir && !is_under_way {
            return Err(ErrorCode::InvalidReplicaAssignment);
        }
        match &mut self.future {
            Some(future) if future.switch.is_some() => {
                future.switch = Some(Switch { then: Some(wanted) })
            }
            Some(future) if is_under_way => future.throttle = throttle.or(future.throttle),
            _ => {
                self.drop_future(ctx);
                if log_dir != self.log_dir {
                    self.create_future(log_dir, throttle, ctx);
                }
            }
        }
        Ok(())
    }

    fn create_future(&mut self, log_dir: usize, throttle: Option<NonZeroU64>, ctx: &mut Context) {
        let (target, tag) = (&ctx.node.config.log_dirs[log_dir], Uuid::random(&mut ctx.rng));
        let copy = LogCopy::new(ctx.node.disk.clone(), (self.id, self.dir.clone()), target, tag);
        tracing::info!("{} starts to move to log directory {}", self.name(), target.display());
        self.future = Some(Box::new(FutureReplica {
            log_dir,
            dir: copy.dir().into(),
            throttle,
            copy: Some(copy),
            outdated_above: None,
            last_step: (0, false),
            copied: (0, self.log().map_or(Offset(0), Log::start)),
            backlog: Backlog::default(),
            resume_at: None,
            switch: None,
        }));
    }

    /// Ends the move. A copy that a worker thread has is discarded when it comes back.
    pub(super) fn drop_future(&mut self, ctx: &mut Context) {
        if let Some(future) = self.future.take().filter(|future| future.copy.is_some()) {
            ctx.remove_dir(future.dir);
        }
    }

    /// Notes that the segments which reach past `offset` are about to change.
    pub(super) fn outdate_future(&mut self, offset: Offset) {
        if let Some(future) = &mut self.future {
            future.outdated_above = Some(future.outdated_above.map_or(offset, |it| it.min(offset)));
        }
    }

    pub(super) fn is_switching(&self) -> bool {
        self.future.as_ref().is_some_and(|future| future.switch.is_some())
    }

    pub(super) fn future_deadline(&self) -> Option<Millis> {
        self.future.as_ref()?.resume_at
    }

    /// The future replica, whose lag is at least 1 until it has replaced this replica.
    pub(super) fn describe_future(&self, log: &Log) -> Option<FutureLog> {
        let FutureReplica { log_dir, copied: (bytes, end), .. } = **self.future.as_ref()?;
        Some(FutureLog { log_dir, bytes, lag: (log.end() - end).max(1) })
    }

    #[inline]
    pub(super) fn advance_future(&mut self, ctx: &mut Context) {
        if self.future.is_some() && !self.is_switching() {
            self.continue_move(ctx);
        }
    }

    #[cold]
    fn continue_move(&mut self, ctx: &mut Context) {
        if self.is_leaving {
            return;
        }
        // A repair rewrites segments in place.
        if self.log().is_some_and(Log::has_faults) {
            return self.outdate_future(Offset::NONE);
        }
        let is_quiet = self.is_idle() && !self.will_truncate();
        let is_blocked = self.compacting.is_some() || self.has_overdue_io(ctx);
        let (Storage::Open(log), Some(future)) = (&self.storage, &mut self.future) else { return };
        let now_ms = ctx.now.steady_ms;
        if is_blocked || log.is_swapping() || future.resume_at.is_some_and(|at| now_ms < at) {
            return;
        }
        let Some(copy) = &mut future.copy else { return };
        if let Some(offset) =
            future.outdated_above.take().filter(|_| !is_removed(Rule::RecopiedSegments))
        {
            copy.forget_above(offset);
            future.backlog = Backlog::default();
        }
        copy.set_throttle(future.throttle);
        let (missing, end) = log.uncopied(copy);
        future.copied = (log.size() - missing, end);
        let is_recorded = copy.is_recorded();
        let (pace, step_bytes) = future.pace(log.start(), end..log.end(), ctx);
        future.resume_at = pace.and_then(|pace| ctx.node.pacer.closed_until(pace, now_ms));
        let is_nearly_done = future.last_step.1 && missing <= step_bytes;
        let max_bytes = match future.resume_at.take_if(|_| !is_recorded) {
            // The first step creates the directory at once, so that a restart resumes the move.
            Some(_) => 0,
            None if future.resume_at.is_some() => return,
            None if is_nearly_done && !(is_quiet && log.may_switch()) => return,
            None => step_bytes,
        };
        if let Some(pace) = pace {
            ctx.node.pacer.spend(pace, missing.min(max_bytes) as usize, now_ms);
        }
        let copy = future.copy.take().expect("no worker thread has the copy");
        if is_nearly_done && max_bytes > 0 && !ctx.dir_health[future.log_dir].is_hung {
            future.switch = Some(Switch::default());
            return self.start_switch(copy, ctx);
        }
        let (step, slot) = (log.copy_step(copy, max_bytes), self.slot);
        future.last_step = (log.generation(), step.is_last());
        ctx.run(Pool::Copy, future.log_dir, None, move || {
            let (copy, outcome) = step.run();
            JobResult::Copied(slot, copy, outcome)
        });
    }

    /// Takes back the copy after a step.
    pub fn copied(&mut self, copy: Box<LogCopy>, outcome: Result<()>, ctx: &mut Context) {
        let generation = self.log().map(Log::generation);
        let Some(future) = self.future.as_mut().filter(|future| future.dir == copy.dir()) else {
            return ctx.remove_dir(copy.dir().into());
        };
        future.copy = Some(copy);
        let Err(error) = outcome else { return };
        // Retention or a truncation may have taken a file from under the step.
        let has_changed = future.outdated_above.is_some() || generation != Some(future.last_step.0);
        future.last_step.1 = false;
        if !has_changed || matches!(error, StorageError::Sync { .. }) {
            self.give_up_move(&error, ctx);
        }
    }

    fn give_up_move(&mut self, error: &StorageError, ctx: &mut Context) {
        ctx.counts.events.storage_errors += 1;
        tracing::error!(
            "{} stays where it is, since its move has failed: {error}",
            self.dir.display()
        );
        self.future.take().into_iter().for_each(|future| ctx.remove_dir(future.dir));
    }

    fn start_switch(&mut self, copy: Box<LogCopy>, ctx: &mut Context) {
        let log = self.lend_log();
        self.run(Pool::Urgent, ctx, move || ReplicaJobResult::Switched(log.switch_to(copy)));
    }

    pub(super) fn switched(&mut self, outcome: Switched, ctx: &mut Context) {
        let future = self.future.as_mut().expect("a switch is not cancelled");
        let then = future.switch.as_mut().and_then(|switch| switch.then.take());
        match outcome {
            Switched::Done { log, trash } => {
                let (from, to) = (self.dir.clone(), log.dir().into());
                (self.log_dir, self.dir, self.future) = (future.log_dir, to, None);
                tracing::info!("{} has moved to {}", from.display(), self.dir.display());
                ctx.out.tell_control(ControlMessage::Switched(self.id, from, self.dir.clone()));
                ctx.remove_dir(trash);
                self.opened(log, ctx);
            }
            Switched::Failed(log, error) => {
                self.give_up_move(&error, ctx);
                self.opened(log, ctx);
            }
            Switched::Interrupted(error) => {
                // The job counts as unfinished, so that nothing removes the replica or stops cleanly.
                self.jobs += 1;
                return ctx.out.tell_control(ControlMessage::Fatal(format!(
                    "{error}. This node stops in the middle of moving {} to another log directory, \
                     and completes the move when it starts. Check both devices first",
                    self.name()
                )));
            }
        }
        if let Some(wanted) = then {
            _ = self.alter_log_dir(AlterLogDir { is_cordoned: false, ..wanted }, ctx);
        }
    }
}

impl FutureReplica {
    /// The pace of the next step, and the most that the step may copy.
    fn pace(&mut self, start: Offset, left: Range<Offset>, ctx: &Context) -> (Option<Pace>, u64) {
        let (dynamic, most) = (&ctx.view.dynamic, ctx.node.capacity.copy_step_bytes);
        let rates = [self.throttle.map(NonZeroU64::get), dynamic.log_dirs_throttled_rate];
        match rates.into_iter().flatten().min() {
            Some(rate) => {
                let step_bytes = (rate / 4).clamp(most / 64, most);
                (Some(Pace::Throttled(Direction::BetweenLogDirs, rate)), step_bytes)
            }
            None if dynamic.reassignments_yield => {
                (self.backlog.pace(Pace::Yielding, start, left), most)
            }
            None => (None, most),
        }
    }
}
