//! A replica's part in tiered storage. The log keeps its own start, which is the local one, and all that
//! replication knows of. The metadata has the partition's real start and the bucket's end.
//!
//! This file relates the two tiers, [`copy`] changes the bucket, and [`read`] reads from it. None of
//! their jobs belongs to a log directory, so a slow bucket holds up no work on the log.

mod copy;
mod history;
mod read;

use std::collections::BTreeMap;
use std::ops::Range;

use penstock_core::metadata::RemoteLog;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{LeaderEpoch, Millis, Offset};
use penstock_remote::{Remote, RemoteError};
use penstock_storage::log::Log;

use super::storage::Storage;
use super::{Replica, Role};
use crate::context::{Context, Warning};
use crate::message::{JobResult, Pool, RemoteJobResult, ReplicaJobResult};

/// A replica's work for tiered storage. A replica that has never had any has no such value.
#[derive(Default)]
pub(super) struct Tiering {
    /// How many jobs are on worker threads.
    jobs: usize,
    copying: copy::Copying,
    /// The chunks that are being loaded or have just failed, by the offset that was asked for.
    loads: BTreeMap<Offset, read::Load>,
    history: Option<history::Wanted>,
}

impl Tiering {
    pub fn is_idle(&self) -> bool {
        self.jobs == 0 && self.history.is_none()
    }
}

impl Replica {
    pub(super) fn remote_log(&self) -> RemoteLog {
        self.state.remote.as_deref().copied().unwrap_or_default()
    }

    /// The offsets that the bucket serves.
    #[inline]
    pub(super) fn remote_offsets(&self) -> Option<Range<Offset>> {
        let remote = self.state.remote.as_deref().filter(|_| self.config.remote.is_enabled)?;
        let all = remote.manifest.all;
        Some(all.base.max(remote.start)..all.end).filter(|offsets| !offsets.is_empty())
    }

    /// The log start offset as clients know it, in either tier.
    #[inline]
    pub(super) fn log_start(&self, log: &Log) -> Offset {
        self.remote_offsets().map_or(log.start(), |offsets| offsets.start.min(log.start()))
    }

    /// Whether a consumer's read at `offset` goes to the bucket.
    #[inline]
    pub(super) fn is_remote(&self, offset: Offset) -> bool {
        self.remote_offsets().is_some_and(|offsets| offsets.contains(&offset))
            && self.log().is_some_and(|log| offset < log.start())
    }

    /// The offset below which the local log may be deleted.
    pub(super) fn locally_expired_below(&self, log: &Log, wall_ms: i64) -> Offset {
        let (config, remote) = (&self.config, &self.config.remote);
        let uploaded = self.remote_offsets().map(|offsets| offsets.end);
        if !remote.is_enabled || (remote.is_copy_disabled && uploaded.is_none()) {
            return log.expired_below(config.retention(), self.high_watermark, wall_ms);
        }
        let safe =
            if is_removed(Rule::UploadFirst) { log.end() } else { uploaded.unwrap_or_default() };
        // A link's next leader compares the last batch on its disk with the source's.
        let kept = i64::from(self.state.active_link().is_some());
        let below = (self.high_watermark + -kept).min(safe);
        log.expired_below(config.local_retention(), below, wall_ms)
    }

    /// Whether a new leader's log disagrees with the bucket, which only an unclean election or lost
    /// writes can cause. The bucket's records were committed, so the log gives way.
    pub(super) fn is_behind_bucket(&self, log: &Log) -> bool {
        self.state.remote.as_deref().is_some_and(|remote| {
            let (last, epoch) = (remote.manifest.all.end + -1, remote.manifest.last_epoch);
            let holds_last = (log.first_offset()..log.end()).contains(&last);
            log.end() < remote.end()
                || (holds_last && log.undecided().is_empty() && log.epochs().at(last) != epoch)
        })
    }

    /// Empties the log and restarts it where the bucket ends, once no job uses the log.
    pub(super) fn restart_after_bucket(&mut self, ctx: &mut Context) {
        if !self.is_idle() {
            return;
        }
        let Storage::Open(mut log) = std::mem::replace(&mut self.storage, Storage::Busy) else {
            unreachable!("a replica that takes a role has an open log");
        };
        let (remote, config, wall_ms) = (self.remote_log(), self.config.clone(), ctx.now.wall_ms);
        let (end, manifest) = (remote.end(), remote.manifest);
        tracing::warn!(
            "{} restarts its log at offset {end}, where the bucket's records end: its own, up to offset \
             {}, are fewer or differ",
            self.name(),
            log.end()
        );
        let last_epoch =
            if end == manifest.all.end { manifest.last_epoch } else { LeaderEpoch::NONE };
        self.outdate_future(Offset::NONE);
        self.run(Pool::Urgent, ctx, move || {
            let restart = || {
                if log.end() >= end {
                    let first = log.first_offset();
                    log.keep_from(end, wall_ms)?;
                    *log = log.truncate(first, &config, wall_ms)?;
                }
                log.restart_at(end, last_epoch, wall_ms).map(Box::new)
            };
            ReplicaJobResult::Opened(restart())
        });
    }

    #[inline]
    pub(super) fn advance_tiering(&mut self, ctx: &mut Context) {
        if (self.config.remote.is_enabled || self.state.remote.is_some())
            && matches!(self.role, Role::Leader(_))
        {
            self.advance_copying(ctx);
        }
    }

    /// A leader takes the start from the metadata, and its followers take it from the leader.
    #[inline]
    pub(super) fn follow_remote_start(&mut self) {
        if let (Some(remote), Role::Leader(_), Storage::Open(log)) =
            (&self.state.remote, &self.role, &mut self.storage)
        {
            let start = remote.start;
            // The start was at or below an earlier leader's high watermark.
            self.high_watermark = self.high_watermark.max(start.min(log.end()));
            log.advance_start(start);
        }
    }

    pub(super) fn tiering_deadline(&self) -> Option<Millis> {
        self.tiering.as_ref().filter(|_| matches!(self.role, Role::Leader(_)))?.copying.due_ms
    }

    fn run_remote(
        &mut self,
        pool: Pool,
        ctx: &mut Context,
        work: impl FnOnce(Result<&Remote, RemoteError>) -> RemoteJobResult + Send + 'static,
    ) {
        let (slot, node) = (self.slot, ctx.node.clone());
        self.tiering.get_or_insert_default().jobs += 1;
        ctx.run_apart(pool, move || {
            JobResult::Remote(slot, work(node.remote.as_ref().ok_or(RemoteError::NoBucket)))
        });
    }

    pub fn remote_job_done(&mut self, result: RemoteJobResult, ctx: &mut Context) {
        self.tiering.as_mut().expect("the replica has run a job").jobs -= 1;
        match result {
            RemoteJobResult::Updated(outcome) => self.manifest_updated(outcome, ctx),
            RemoteJobResult::Collected(outcome) => self.garbage_collected(outcome, ctx),
            RemoteJobResult::Epochs(outcome) => self.epochs_loaded(outcome, ctx),
            RemoteJobResult::Loaded(offset, head, outcome) => {
                self.chunk_loaded(offset, &head, outcome, ctx)
            }
            RemoteJobResult::LookedUp(reply_to, query, head, outcome) => {
                self.looked_up_remotely(reply_to, query, &head, outcome, ctx)
            }
        }
    }

    fn warn_of_bucket(&self, doing: &str, error: &RemoteError, ctx: &mut Context) {
        ctx.counts.events.remote_errors += 1;
        ctx.warn_throttled(
            Warning::Remote,
            format_args!("cannot {doing} {}: {error}", self.name()),
        );
    }
}
