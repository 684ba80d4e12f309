//! What a replica does while its I/O is late: it stops clients from waiting for it, and hands its
//! work to the other replicas.

use penstock_core::{ErrorCode, Millis};

use super::Replica;
use crate::context::{Context, Lateness, Warning};
use crate::message::ShardResponse;

#[derive(Default)]
pub(super) struct LateIo {
    /// When the write in flight becomes overdue.
    write_deadline: Option<Millis>,
    is_write_overdue: bool,
    /// How many of the replica's jobs are late, by [`Lateness`].
    jobs: [u32; 4],
    /// The replica does not ask for another leader before this time, in case that one hangs too.
    next_handover_ms: Millis,
}

impl LateIo {
    pub fn has_job(&self, lateness: Lateness) -> bool {
        self.jobs[lateness as usize] > 0
    }

    pub fn has_slow_job(&self) -> bool {
        self.has_job(Lateness::Slow) || self.has_job(Lateness::Overdue)
    }

    fn forget_job(&mut self, lateness: Lateness) {
        self.jobs[lateness as usize] -= u32::from(lateness != Lateness::OnTime);
    }

    pub fn deadlines(&self) -> [Option<Millis>; 2] {
        [self.write_deadline, Some(self.next_handover_ms)]
    }
}

impl Replica {
    pub(super) fn is_dir_hung(&self, ctx: &Context) -> bool {
        ctx.dir_health[self.log_dir].is_hung
    }

    pub(super) fn has_overdue_io(&self, ctx: &Context) -> bool {
        self.is_dir_hung(ctx)
            || self.late_io.has_job(Lateness::Overdue)
            || (self.late_io.has_job(Lateness::Long) && self.log().is_none())
    }

    pub(super) fn write_began(&mut self, ctx: &Context) {
        self.late_io.write_deadline = Some(ctx.now.steady_ms + ctx.node.config.io_timeout_ms);
    }

    pub(super) fn write_ended(&mut self, ctx: &mut Context) {
        self.late_io.write_deadline = None;
        if std::mem::take(&mut self.late_io.is_write_overdue) {
            ctx.overdue_io_ended(self.log_dir);
        }
    }

    pub(super) fn job_became_late(&mut self, [before, lateness]: [Lateness; 2], ctx: &mut Context) {
        self.late_io.forget_job(before);
        self.late_io.jobs[lateness as usize] += 1;
        if lateness == Lateness::Slow {
            return;
        }
        let (dir, timeout_ms) = (self.dir.display(), ctx.node.config.io_timeout_ms);
        let text = format_args!("I/O in {dir} has taken over {timeout_ms} ms (log.io.timeout.ms)");
        ctx.warn_throttled(Warning::Storage, text);
    }

    pub(super) fn job_returned(&mut self, lateness: Lateness) {
        self.late_io.forget_job(lateness);
        if lateness >= Lateness::Slow {
            // The reads that waited behind the job are served again.
            self.announced = None;
        }
    }

    #[inline]
    pub(super) fn advance_late_io(&mut self, ctx: &mut Context) {
        if self.late_io.write_deadline.take_if(|due| *due <= ctx.now.steady_ms).is_some() {
            self.late_io.is_write_overdue = true;
            ctx.io_became_overdue(self.log_dir);
        }
        if self.has_overdue_io(ctx) {
            self.stand_aside(ctx);
        }
    }

    fn stand_aside(&mut self, ctx: &mut Context) {
        self.report_unwritable(ctx);
        if self.is_dir_hung(ctx)
            || self.log().is_none()
            || self.is_preparing
            || self.is_checkpoint_syncing()
        {
            self.reject_unwritten_produces(ctx);
            for (reply_to, _) in self.early_requests.drain(..) {
                ctx.out.respond(reply_to, ShardResponse::query_error(ErrorCode::KafkaStorageError));
            }
        }
        // A replica cannot leave an ISR that is at its minimum, but it can still stop leading.
        if self.late_io.next_handover_ms <= ctx.now.steady_ms && self.give_up_leadership(ctx) {
            self.late_io.next_handover_ms = ctx.now.steady_ms + ctx.node.config.io_timeout_ms;
        }
    }
}
