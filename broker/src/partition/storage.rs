//! The life of a replica's log: opening, checkpoints, failure, and being replicated again from a
//! leader.

use std::path::Path;

use penstock_controller::LogEnd;
use penstock_core::metadata::FeatureLevel;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ErrorCode, LeaderEpoch, Millis, NodeId, Offset, Uuid};
use penstock_storage::disk::SharedDisk;
use penstock_storage::log::{CacheFill, Log, OpenContext, Opened};
use penstock_storage::{Result, StorageError, adoption, partition_dir};

use super::{Replica, Role};
use crate::context::Context;
use crate::message::{JobResult, Pool, ReplicaJobResult};

const RETRY_MS: Millis = 1000;

pub(super) enum Storage {
    /// `retry_at` is set if the last try at opening the log failed.
    Closed {
        retry_at: Option<Millis>,
    },
    /// A worker thread is opening or truncating the log.
    Busy,
    /// A worker thread is reading the log again after a repair, or switching it to another log
    /// directory. The replica keeps its role.
    Rebuilding {
        end: Offset,
    },
    Open(Box<Log>),
    /// The log's files are left as they are until it can be replicated again. A log that was open
    /// when the damage was found is kept in `draining` until its write has completed.
    Damaged {
        may_replicate_again: bool,
        /// The log may be opened as it is, should no other replica lead.
        may_reopen: bool,
        /// The leader epoch in which the replica last fetched. That leader may still count on this
        /// log.
        fetched_in: LeaderEpoch,
        end: Option<LogEnd>,
        draining: Option<Box<Log>>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CheckpointState {
    Idle,
    /// The replica should join the shard's queue, from which one checkpoint runs at a time.
    Wanted,
    Queued,
    /// The checkpoint starts as soon as nothing else writes to the log.
    Due,
    Running {
        syncs_segments: bool,
    },
}

impl Storage {
    pub fn log(&self) -> Option<&Log> {
        match self {
            Self::Open(log) | Self::Damaged { draining: Some(log), .. } => Some(log),
            _ => None,
        }
    }

    pub fn log_mut(&mut self) -> Option<&mut Log> {
        match self {
            Self::Open(log) | Self::Damaged { draining: Some(log), .. } => Some(log),
            _ => None,
        }
    }

    pub fn end(&self) -> Option<Offset> {
        if let Self::Rebuilding { end } = self { Some(*end) } else { self.log().map(Log::end) }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self, Self::Closed { retry_at: Some(_) } | Self::Damaged { .. })
    }

    pub fn retry_at(&self) -> Option<Millis> {
        if let Self::Closed { retry_at } = self { *retry_at } else { None }
    }
}

impl Replica {
    pub(super) fn run(
        &mut self,
        pool: Pool,
        ctx: &mut Context,
        work: impl FnOnce() -> ReplicaJobResult + Send + 'static,
    ) {
        let slot = self.slot;
        self.jobs += 1;
        ctx.run(pool, self.log_dir, Some((slot, self.id)), move || {
            JobResult::Replica(slot, work())
        });
    }

    /// Takes the open log for a job that returns it with the same end, while the role goes on.
    pub(super) fn lend_log(&mut self) -> Box<Log> {
        let end = self.log().map_or(Offset(0), |log| log.end());
        let Storage::Open(log) = std::mem::replace(&mut self.storage, Storage::Rebuilding { end })
        else {
            unreachable!("only an open log is lent");
        };
        log
    }

    /// Opens the log if that is due. The directory's name must be free.
    pub(super) fn start_opening(&mut self, ctx: &mut Context) {
        let me = ctx.me();
        let is_in_sync = self.is_in_sync(me);
        let is_needed =
            self.state.leader.is_none_or(|leader| leader == me) && self.state.replicas.len() > 1;
        let set_aside = match self.storage {
            _ if self.is_leaving => return,
            Storage::Closed { retry_at } if retry_at <= Some(ctx.now.steady_ms) => None,
            Storage::Damaged { may_reopen: true, ref draining, .. }
                if is_needed && self.is_idle() && (draining.is_some() || !is_in_sync) =>
            {
                None
            }
            Storage::Damaged { may_replicate_again: true, fetched_in, .. }
                if self.is_idle()
                    && self.state.leader.is_some()
                    && !is_in_sync
                    && self.state.leader_epoch > fetched_in =>
            {
                Some(Uuid::random(&mut ctx.rng))
            }
            _ => return,
        };
        self.storage = Storage::Busy;
        self.outdate_future(Offset::NONE);
        let (disk, dir, config) = (ctx.node.disk.clone(), self.dir.clone(), self.config.clone());
        let leftover = (!self.owns_dir).then(|| Uuid::random(&mut ctx.rng));
        let is_moving_in = leftover.is_some() && self.state.adding.contains(&me);
        let log_dirs = if is_moving_in { ctx.node.config.log_dirs.clone() } else { Vec::new() };
        let added_in = self.state.assignment(me).added_in;
        let adopted = self.state.adopts.map(|lost| (self.id, lost));
        let (topic, level, leader_epoch) =
            (self.id.topic, ctx.view.image.level, self.state.leader_epoch);
        let context = OpenContext { level, leader_epoch, is_in_sync, wall_ms: ctx.now.wall_ms };
        let open = move |disk: SharedDisk, dir: &Path| {
            leftover.map_or(Ok(()), |tag| match adopted {
                Some((id, lost)) => adoption::claim(&*disk, dir, id, lost, tag),
                None => partition_dir::clear_for_new_replica(&*disk, dir, tag, &log_dirs),
            })?;
            if let Some(tag) = set_aside
                && let Some(kept) = partition_dir::set_aside(&*disk, dir, tag)?
            {
                let (dir, kept) = (dir.display(), kept.display());
                tracing::warn!(
                    "replicating {dir} again from its leader; the damaged files are in {kept}"
                );
            }
            partition_dir::mark_assignment(&*disk, dir, added_in)?;
            Log::open(disk, dir, topic, &config, context).map(Box::new)
        };
        self.run(Pool::Background, ctx, move || match open(disk.clone(), &dir) {
            Err(error) => {
                ReplicaJobResult::Unopened(error, Log::stored_ends(&*disk, &dir).map(LogEnd::new))
            }
            opened => ReplicaJobResult::Opened(opened),
        });
    }

    pub(super) fn job_done(&mut self, result: ReplicaJobResult, ctx: &mut Context) {
        self.jobs -= 1;
        match result {
            ReplicaJobResult::Opened(Ok(log)) => self.opened(log, ctx),
            ReplicaJobResult::Opened(Err(error)) => self.cannot_open(&error, None, ctx),
            ReplicaJobResult::Unopened(error, end) => self.cannot_open(&error, end, ctx),
            ReplicaJobResult::Prepared(outcome) => {
                self.is_preparing = false;
                let log = self.storage.log_mut().expect("a log stays while it has jobs out");
                match outcome {
                    Ok(prepared) => {
                        let rolled = prepared.rolled();
                        log.prepared(prepared);
                        if rolled {
                            self.want_checkpoint();
                        }
                    }
                    Err(error) => {
                        log.cancel_prepare();
                        self.write_failed(&error, ctx);
                    }
                }
            }
            ReplicaJobResult::Checkpointed(outcome) => {
                self.checkpoint = CheckpointState::Idle;
                let log = self.storage.log_mut().expect("a log stays while it has jobs out");
                match outcome {
                    Ok(done) => log.checkpointed(done),
                    Err(error) => {
                        ctx.storage_failed(&error);
                        self.checkpoint_retry_at = ctx.now.steady_ms + RETRY_MS;
                    }
                }
            }
            ReplicaJobResult::Compacted(outcome) => self.compacted(outcome.map(|step| *step), ctx),
            ReplicaJobResult::ReadAhead(generation, loaded) => {
                self.loaded(generation, loaded, ctx);
                let eviction = self.storage.log_mut().and_then(Log::evict_passed);
                self.start_read_ahead(eviction, ctx);
            }
            ReplicaJobResult::Scrubbed(was_urgent, step) => self.scrubbed(was_urgent, step, ctx),
            ReplicaJobResult::Switched(outcome) => self.switched(outcome, ctx),
            ReplicaJobResult::LastBatch(end, outcome) => self.last_batch_read(end, outcome, ctx),
            ReplicaJobResult::Rechecked(is_intact) => self.rechecked(is_intact),
            ReplicaJobResult::Patched(outcome) => self.patched(outcome, ctx),
            ReplicaJobResult::Excerpted(reply_to, generation, outcome) => {
                self.excerpted(reply_to, generation, outcome, ctx);
            }
            ReplicaJobResult::SegmentOpened(reply_to, generation, outcome) => {
                let failure = self.adopt(generation, outcome.map(|opened| ((), opened)));
                self.read_finished(reply_to, failure.and_then(Result::err).map(Err), ctx);
            }
            ReplicaJobResult::Read(reply_to, generation, outcome) => {
                let is_current = self.log().is_some_and(|log| log.generation() == generation);
                let outcome = is_current.then_some(outcome).map(|outcome| {
                    let (slice, loaded) = outcome?;
                    self.loaded(generation, loaded, ctx);
                    Ok(slice)
                });
                self.read_finished(reply_to, outcome, ctx);
            }
            ReplicaJobResult::LookedUp(reply_to, query, generation, outcome) => {
                let outcome = self.adopt(generation, outcome);
                self.looked_up(reply_to, query, outcome, ctx);
            }
        }
    }

    /// Takes over a segment that a job has opened. Returns `None` if segments were dropped or
    /// replaced meanwhile, so that the job must be run again.
    fn adopt<T>(&mut self, generation: u64, outcome: Result<(T, Opened)>) -> Option<Result<T>> {
        let log = self.storage.log_mut().filter(|log| log.generation() == generation)?;
        Some(outcome.map(|(value, opened)| {
            log.adopt(opened);
            value
        }))
    }

    fn loaded(&mut self, generation: u64, loaded: CacheFill, ctx: &Context) {
        if let Some(log) = self.storage.log_mut().filter(|log| log.generation() == generation) {
            log.apply_cache_fill(loaded, ctx.now.wall_ms);
        }
    }

    pub(super) fn opened(&mut self, log: Box<Log>, ctx: &Context) {
        let known = self.high_watermark.max(log.stored_high_watermark());
        self.high_watermark = known.min(log.end());
        if log.synced_end() < log.end() && self.config.flush_ms < i64::MAX {
            self.flush_at = Some(ctx.now.steady_ms);
        }
        (self.scrubbing, self.repairs, self.announced) = Default::default();
        self.storage = Storage::Open(log);
        self.owns_dir = true;
    }

    fn cannot_open(&mut self, error: &StorageError, end: Option<LogEnd>, ctx: &mut Context) {
        if is_damage(error) || matches!(error, StorageError::FromTheFuture { .. }) {
            return self.go_offline(error, end, ctx);
        }
        ctx.storage_failed(error);
        self.storage = Storage::Closed { retry_at: Some(ctx.now.steady_ms + RETRY_MS) };
        self.step_down(ErrorCode::KafkaStorageError, ctx);
        if self.is_one_of_several_in_sync(ctx) {
            ctx.for_controller.failed.push(self.id);
        }
    }

    /// Whether the controller takes this replica to hold every committed record.
    fn is_in_sync(&self, me: NodeId) -> bool {
        self.state.isr.iter().chain(&self.state.elr).any(|node| *node == me)
    }

    pub(super) fn is_one_of_several_in_sync(&self, ctx: &Context) -> bool {
        self.state.isr.len() > 1 && self.state.isr.contains(&ctx.me())
    }

    /// Records a failed read. A scrub then finds out whether the segment is damaged, and where.
    pub(super) fn read_failed(&mut self, error: &StorageError, ctx: &mut Context) {
        ctx.storage_failed(error);
        self.storage.log_mut().into_iter().for_each(|log| log.suspect(error));
    }

    pub(super) fn go_offline(
        &mut self,
        error: &StorageError,
        end: Option<LogEnd>,
        ctx: &mut Context,
    ) {
        let may_replicate_again = is_damage(error);
        let advice = if may_replicate_again {
            "Nothing was truncated. It is replicated again if another replica exists; otherwise restore \
             its files, or remove its directory to start it empty, and restart the node"
        } else {
            "Its files are left as they are; run the release that wrote them"
        };
        tracing::error!("{} is offline on this node: {error}. {advice}", self.name());
        let draining = match std::mem::replace(&mut self.storage, Storage::Busy) {
            Storage::Open(log) => Some(log),
            _ => None,
        };
        let may_reopen = may_replicate_again && (draining.is_some() || self.is_in_sync(ctx.me()));
        let has_fetched =
            matches!(self.role, Role::Follower(_)) && ctx.view.image.level >= FeatureLevel::V2;
        let fetched_in = if has_fetched { self.state.leader_epoch } else { LeaderEpoch::NONE };
        self.storage =
            Storage::Damaged { may_replicate_again, may_reopen, fetched_in, end, draining };
        (self.high_watermark, self.flush_at) = (Offset(0), None);
        self.step_down(ErrorCode::KafkaStorageError, ctx);
        ctx.for_controller.failed.push(self.id);
    }

    pub(super) fn needs_checkpoint(&self) -> bool {
        matches!(&self.storage, Storage::Open(log) if log.needs_checkpoint(self.high_watermark))
    }

    pub(super) fn want_checkpoint(&mut self) {
        if self.checkpoint == CheckpointState::Idle && self.needs_checkpoint() {
            self.checkpoint = CheckpointState::Wanted;
        }
    }

    /// Whether no other sync of the log may start now.
    pub(super) fn is_checkpoint_syncing(&self) -> bool {
        self.checkpoint == CheckpointState::Running { syncs_segments: true }
            && !is_removed(Rule::SyncExclusion)
    }

    pub(super) fn start_checkpoint(&mut self, ctx: &mut Context) {
        match &self.storage {
            _ if self.checkpoint != CheckpointState::Due => {}
            Storage::Open(log)
                if (log.is_writing() || self.is_preparing || self.is_patching())
                    && !self.is_leaving => {}
            Storage::Open(log) if !self.is_leaving => {
                let work = log.checkpoint(self.high_watermark);
                let syncs_segments = work.syncs_segments();
                // Writes that sync will wait for this checkpoint.
                let is_awaited =
                    syncs_segments && log.may_sync(&self.config, self.flush_at.is_some());
                let pool = if is_awaited { Pool::Urgent } else { Pool::Background };
                self.checkpoint = CheckpointState::Running { syncs_segments };
                self.run(pool, ctx, move || ReplicaJobResult::Checkpointed(work.run()));
            }
            _ => self.checkpoint = CheckpointState::Idle,
        }
    }
}

pub(super) fn end_of(log: &Log) -> LogEnd {
    LogEnd::new(log.epochs().ends(log.end()))
}

fn is_damage(error: &StorageError) -> bool {
    use std::io::ErrorKind::{InvalidData, UnexpectedEof};
    match error {
        StorageError::Io { cause, .. } => matches!(cause.kind(), InvalidData | UnexpectedEof),
        other => matches!(other, StorageError::Damaged { .. }),
    }
}
