//! The life of a replica's log: opening, checkpoints, failure, and being refilled from a leader.

use std::path::Path;

use penstock_controller::LogEnd;
use penstock_core::metadata::FeatureLevel;
use penstock_core::{ErrorCode, LeaderEpoch, Millis, NodeId, Offset, Uuid};
use penstock_storage::disk::SharedDisk;
use penstock_storage::log::{
    CacheFill, Checkpointed, Compacted, Excerpt, Log, LookupResult, OpenContext, Opened, Prepared,
    Scrub, Slice,
};
use penstock_storage::{Result, StorageError, partition_dir};

use super::{Replica, Role};
use crate::Lane;
use crate::message::{Find, Ticket, Work};
use crate::shard::Env;

const RETRY_MS: Millis = 1000;

pub(super) enum Storage {
    /// With a time, the last try at opening it failed.
    Closed {
        retry_at: Option<Millis>,
    },
    /// A helper is opening or cutting it.
    Away,
    /// A helper is reading it again after a repair. The replica keeps its role.
    Rebuilding {
        end: Offset,
    },
    Open(Box<Log>),
    /// Its files are left as they are until another replica can refill it. A log found damaged
    /// while open is kept until its write has come back.
    Damaged {
        is_refillable: bool,
        /// It may open as it is, should no other replica lead.
        may_reopen: bool,
        /// The leader epoch in which it last fetched. That leader may still count on its log.
        fetched_in: LeaderEpoch,
        end: Option<LogEnd>,
        draining: Option<Box<Log>>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CheckpointState {
    Idle,
    /// It should join the shard's line, where one runs at a time.
    Wanted,
    InLine,
    /// Its turn has come, and it starts as soon as no write is in flight.
    Due,
    Running,
}

/// The outcome of a replica's job.
pub(crate) enum Finished {
    Opened(Result<Box<Log>>),
    /// With where its checkpoint says that it ended.
    Unopened(StorageError, Option<LogEnd>),
    Prepared(Result<Prepared>),
    Checkpointed(Result<Checkpointed>),
    Compacted(Result<Box<Compacted>>),
    /// With whether the step was urgent.
    Scrubbed(bool, Result<Box<Scrub>>),
    /// With whether a damaged range is intact after all.
    Rechecked(bool),
    Patched(Result<()>),
    /// This and the rest with the log's layout when they started.
    Tended(u64, CacheFill),
    SegmentOpened(Ticket, u64, Result<Opened>),
    Read(Ticket, u64, Result<(Slice, CacheFill)>),
    Excerpted(Ticket, u64, Result<std::result::Result<Excerpt, Offset>>),
    Found(Ticket, Find, u64, Result<(LookupResult, Opened)>),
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
        lane: Lane,
        env: &mut Env,
        work: impl FnOnce() -> Finished + Send + 'static,
    ) {
        let slot = self.slot;
        self.jobs += 1;
        env.run(lane, move || Work::Replica(slot, work()));
    }

    /// Opens the log if it is time to. The directory's name must be free.
    pub(super) fn start_opening(&mut self, env: &mut Env) {
        let me = env.me();
        let is_in_sync = self.is_in_sync(me);
        let is_needed =
            self.state.leader.is_none_or(|leader| leader == me) && self.state.replicas.len() > 1;
        let set_aside = match self.storage {
            _ if self.is_leaving => return,
            Storage::Closed { retry_at } if retry_at <= Some(env.now.steady_ms) => None,
            Storage::Damaged { may_reopen: true, ref draining, .. }
                if is_needed && self.is_quiet() && (draining.is_some() || !is_in_sync) =>
            {
                None
            }
            Storage::Damaged { is_refillable: true, fetched_in, .. }
                if self.is_quiet()
                    && self.state.leader.is_some()
                    && !is_in_sync
                    && self.state.leader_epoch > fetched_in =>
            {
                Some(Uuid::random(&mut env.rng))
            }
            _ => return,
        };
        self.storage = Storage::Away;
        let (disk, dir, config) = (env.node.disk.clone(), self.dir.clone(), self.config.clone());
        let leftover = (!self.owns_dir).then(|| Uuid::random(&mut env.rng));
        let is_moving_in = leftover.is_some() && self.state.adding.contains(&me);
        let homes = if is_moving_in { env.node.config.log_dirs.clone() } else { Vec::new() };
        let added_in = self.state.assignment(me).added_in;
        let (topic, level, leader_epoch) =
            (self.id.topic, env.view.image.level, self.state.leader_epoch);
        let context = OpenContext { level, leader_epoch, is_in_sync, wall_ms: env.now.wall_ms };
        let open = move |disk: SharedDisk, dir: &Path| {
            leftover.map_or(Ok(()), |tag| partition_dir::make_way(&*disk, dir, tag, &homes))?;
            if let Some(tag) = set_aside
                && let Some(kept) = partition_dir::set_aside(&*disk, dir, tag)?
            {
                tracing::warn!(
                    "refilling {} from its leader; the damaged files are in {}",
                    dir.display(),
                    kept.display()
                );
            }
            partition_dir::mark_assignment(&*disk, dir, added_in)?;
            Log::open(disk, dir, topic, &config, context).map(Box::new)
        };
        self.run(Lane::Background, env, move || match open(disk.clone(), &dir) {
            Err(error) => {
                Finished::Unopened(error, Log::stored_ends(&*disk, &dir).map(LogEnd::new))
            }
            opened => Finished::Opened(opened),
        });
    }

    pub(super) fn finished(&mut self, finished: Finished, env: &mut Env) {
        self.jobs -= 1;
        match finished {
            Finished::Opened(Ok(log)) => self.opened(log, env),
            Finished::Opened(Err(error)) => self.cannot_open(&error, None, env),
            Finished::Unopened(error, end) => self.cannot_open(&error, end, env),
            Finished::Prepared(outcome) => {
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
                        log.give_up_tidying();
                        self.write_failed(&error, env);
                    }
                }
            }
            Finished::Checkpointed(outcome) => {
                self.checkpoint = CheckpointState::Idle;
                let log = self.storage.log_mut().expect("a log stays while it has jobs out");
                match outcome {
                    Ok(done) => log.checkpointed(done),
                    Err(error) => {
                        env.storage_failed(&error);
                        self.checkpoint_retry_at = env.now.steady_ms + RETRY_MS;
                    }
                }
            }
            Finished::Compacted(outcome) => self.compacted(outcome.map(|step| *step), env),
            Finished::Tended(layout, loaded) => self.loaded(layout, loaded, env),
            Finished::Scrubbed(was_urgent, step) => self.scrubbed(was_urgent, step, env),
            Finished::Rechecked(is_intact) => self.rechecked(is_intact),
            Finished::Patched(outcome) => self.patched(outcome, env),
            Finished::Excerpted(ticket, layout, outcome) => {
                self.excerpted(ticket, layout, outcome, env);
            }
            Finished::SegmentOpened(ticket, layout, outcome) => {
                let failure = self.adopt(layout, outcome.map(|opened| ((), opened)));
                self.read_finished(ticket, failure.and_then(Result::err).map(Err), env);
            }
            Finished::Read(ticket, layout, outcome) => {
                let is_current = self.log().is_some_and(|log| log.layout() == layout);
                let outcome = is_current.then_some(outcome).map(|outcome| {
                    let (slice, loaded) = outcome?;
                    self.loaded(layout, loaded, env);
                    Ok(slice)
                });
                self.read_finished(ticket, outcome, env);
            }
            Finished::Found(ticket, find, layout, outcome) => {
                let outcome = self.adopt(layout, outcome);
                self.find_finished(ticket, find, outcome, env);
            }
        }
    }

    /// `None` if segments were dropped or replaced meanwhile, so that the work must be done anew.
    fn adopt<T>(&mut self, layout: u64, outcome: Result<(T, Opened)>) -> Option<Result<T>> {
        let log = self.storage.log_mut().filter(|log| log.layout() == layout)?;
        Some(outcome.map(|(value, opened)| {
            log.adopt(opened);
            value
        }))
    }

    fn loaded(&mut self, layout: u64, loaded: CacheFill, env: &Env) {
        if let Some(log) = self.storage.log_mut().filter(|log| log.layout() == layout) {
            log.loaded(loaded, env.now.wall_ms);
        }
    }

    fn opened(&mut self, log: Box<Log>, env: &Env) {
        let known = self.high_watermark.max(log.stored_high_watermark());
        self.high_watermark = known.min(log.end());
        if log.synced_end() < log.end() && self.config.flush_ms < i64::MAX {
            self.flush_at = Some(env.now.steady_ms);
        }
        (self.scrubbing, self.repairs, self.announced) = Default::default();
        self.storage = Storage::Open(log);
        self.owns_dir = true;
    }

    fn cannot_open(&mut self, error: &StorageError, end: Option<LogEnd>, env: &mut Env) {
        if is_damage(error) || matches!(error, StorageError::FromTheFuture { .. }) {
            return self.go_offline(error, end, env);
        }
        env.storage_failed(error);
        self.storage = Storage::Closed { retry_at: Some(env.now.steady_ms + RETRY_MS) };
        self.step_down(ErrorCode::KafkaStorageError, env);
        if self.is_one_of_several_in_sync(env) {
            env.failed_replicas.push(self.id);
        }
    }

    /// Whether the controller takes this replica to hold every committed record.
    fn is_in_sync(&self, me: NodeId) -> bool {
        self.state.isr.iter().chain(&self.state.eligible).any(|node| *node == me)
    }

    pub(super) fn is_one_of_several_in_sync(&self, env: &Env) -> bool {
        self.state.isr.len() > 1 && self.state.isr.contains(&env.me())
    }

    /// A scrub finds out whether the segment is damaged, and where.
    pub(super) fn read_failed(&mut self, error: &StorageError, env: &mut Env) {
        env.storage_failed(error);
        self.storage.log_mut().into_iter().for_each(|log| log.suspect(error));
    }

    pub(super) fn go_offline(&mut self, error: &StorageError, end: Option<LogEnd>, env: &mut Env) {
        let is_refillable = is_damage(error);
        let advice = if is_refillable {
            "Nothing was cut. Another replica will refill it if there is one; otherwise restore \
             its files, or remove its directory to start it empty, and restart the node"
        } else {
            "Its files are left as they are; run the release that wrote them"
        };
        tracing::error!("{} is offline on this node: {error}. {advice}", self.name());
        let draining = match std::mem::replace(&mut self.storage, Storage::Away) {
            Storage::Open(log) => Some(log),
            _ => None,
        };
        let may_reopen = is_refillable && (draining.is_some() || self.is_in_sync(env.me()));
        let has_fetched =
            matches!(self.role, Role::Follower(_)) && env.view.image.level >= FeatureLevel::V2;
        let fetched_in = if has_fetched { self.state.leader_epoch } else { LeaderEpoch::NONE };
        self.storage = Storage::Damaged { is_refillable, may_reopen, fetched_in, end, draining };
        (self.high_watermark, self.flush_at) = (Offset(0), None);
        self.step_down(ErrorCode::KafkaStorageError, env);
        env.failed_replicas.push(self.id);
    }

    pub(super) fn needs_checkpoint(&self) -> bool {
        matches!(&self.storage, Storage::Open(log) if log.needs_checkpoint(self.high_watermark))
    }

    pub(super) fn want_checkpoint(&mut self) {
        if self.checkpoint == CheckpointState::Idle && self.needs_checkpoint() {
            self.checkpoint = CheckpointState::Wanted;
        }
    }

    pub(super) fn start_checkpoint(&mut self, env: &mut Env) {
        match &self.storage {
            _ if self.checkpoint != CheckpointState::Due => {}
            Storage::Open(log) if log.is_writing() && !self.is_leaving => {}
            Storage::Open(log) if !self.is_leaving => {
                let work = log.checkpoint(self.high_watermark);
                self.checkpoint = CheckpointState::Running;
                self.run(Lane::Background, env, move || Finished::Checkpointed(work.run()));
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
