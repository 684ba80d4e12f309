//! Finds damage. A suspect segment is scrubbed at once, and every other segment in its turn.

use penstock_core::Millis;
use penstock_storage::Result;
use penstock_storage::log::{Damage, Scrub, Scrubbed};

use super::Replica;
use super::storage::Storage;
use crate::context::Context;
use crate::message::{Pool, ReplicaJobResult};

/// The pause between two urgent scrubs of a log, if the first found nothing.
const PAUSE_MS: Millis = 1000;

#[derive(Default)]
pub(super) enum Scrubbing {
    #[default]
    Idle,
    /// No urgent scrub starts before this time.
    Paused(Millis),
    Ready(Box<Scrub>),
    Running,
}

/// The time at or before which a segment's last scrub makes it due. `None` if scrubbing is off.
pub(super) fn due_ms(ctx: &Context) -> Option<i64> {
    Some(ctx.now.wall_ms.saturating_sub(ctx.node.config.scrub_interval_ms?))
}

impl Replica {
    /// Whether worker threads may read and patch the log.
    pub(super) fn allows_jobs(&self) -> bool {
        matches!(self.storage, Storage::Open(_)) && !self.is_leaving && !self.will_truncate()
    }

    /// Starts the next step of a routine scrub, and returns true if there was one.
    pub(super) fn scrub_step(&mut self, ctx: &mut Context) -> bool {
        let may_start =
            self.allows_jobs() && !self.is_dir_hung(ctx) && !self.late_io.has_slow_job();
        let Some(log) = self.log().filter(|_| may_start) else { return false };
        let next = match &self.scrubbing {
            Scrubbing::Running => None,
            Scrubbing::Ready(_) => self.take_scrub(),
            _ => due_ms(ctx).and_then(|due_ms| log.scrub_due(due_ms)),
        };
        next.map(|scrub| self.run_scrub(scrub, ctx)).is_some()
    }

    /// Starts the next step of an urgent scrub, if there is one to do.
    pub(super) fn scrub_urgently(&mut self, ctx: &mut Context) {
        let Some(log) = self.log() else { return };
        let next = match &self.scrubbing {
            Scrubbing::Running => None,
            Scrubbing::Paused(until_ms) if *until_ms > ctx.now.steady_ms => None,
            Scrubbing::Ready(scrub) if scrub.is_urgent() => self.take_scrub(),
            _ => log.scrub_suspect(),
        };
        if let Some(scrub) = next {
            self.run_scrub(scrub, ctx);
        }
    }

    fn take_scrub(&mut self) -> Option<Box<Scrub>> {
        if let Scrubbing::Ready(scrub) = std::mem::take(&mut self.scrubbing) {
            Some(scrub)
        } else {
            None
        }
    }

    fn run_scrub(&mut self, scrub: Box<Scrub>, ctx: &mut Context) {
        self.scrubbing = Scrubbing::Running;
        let (is_urgent, pool) = match scrub.is_urgent() {
            true => (true, Pool::Background),
            false => (false, Pool::Cold),
        };
        self.run(pool, ctx, move || ReplicaJobResult::Scrubbed(is_urgent, scrub.run()));
    }

    pub(super) fn scrubbed(
        &mut self,
        was_urgent: bool,
        step: Result<Box<Scrub>>,
        ctx: &mut Context,
    ) {
        let pause = Scrubbing::Paused(ctx.now.steady_ms + PAUSE_MS);
        self.scrubbing = Scrubbing::Idle;
        let Storage::Open(log) = &mut self.storage else { return };
        let scrub = match step {
            Ok(scrub) => scrub,
            Err(error) => {
                self.scrubbing = pause;
                return ctx.storage_failed(&error);
            }
        };
        ctx.counts.events.scrubbed_bytes += u64::from(scrub.step_bytes());
        match log.scrubbed(scrub, ctx.now.wall_ms) {
            Scrubbed::Unfinished(scrub) => self.scrubbing = Scrubbing::Ready(scrub),
            Scrubbed::Finished { found, healed: 0 } if found.is_empty() => {
                if was_urgent {
                    self.scrubbing = pause;
                }
            }
            Scrubbed::Finished { found, healed } => {
                if healed > 0 {
                    tracing::info!("{healed} damaged offsets of {} are intact again", self.name());
                }
                ctx.counts.events.repaired_records += healed as u64;
                ctx.counts.events.damaged_ranges += found.len() as u64;
                self.report_damage(&found, ctx);
                self.restart_repairs();
                self.want_checkpoint();
            }
        }
    }

    fn report_damage(&mut self, found: &[Damage], ctx: &mut Context) {
        let Some(Damage { offsets, cause, .. }) = found.first() else { return };
        let others = match found.len() - 1 {
            0 => String::new(),
            count => format!(", as are {count} later ranges"),
        };
        tracing::error!(
            "offsets {} to {} of {} are damaged on this node{others}: {cause}. They are not served \
             until they are repaired. Check the device under {}",
            offsets.start,
            offsets.end + -1,
            self.name(),
            self.dir.display()
        );
        self.give_up_leadership(ctx);
    }

    pub(super) fn scrub_deadline(&self) -> Option<Millis> {
        if let Scrubbing::Paused(until_ms) = self.scrubbing { Some(until_ms) } else { None }
    }
}
