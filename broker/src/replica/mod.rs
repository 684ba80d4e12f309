//! One partition on the shard that owns it: its log, its role, and those who wait on it.
//!
//! Events only change state. [`Replica::advance`] then starts whatever has become possible, once a
//! turn, so that a turn's appends make one write.

mod append;
mod find;
mod follow;
mod lead;
mod read;
mod repair;
mod scrub;
mod storage;
mod table;
mod transactional;
mod upkeep;

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use penstock_config::TopicConfig;
use penstock_core::metadata::Partition;
use penstock_core::{ErrorCode, LeaderEpoch, Millis, NodeId, Offset, PartitionId, ProducerId};
use penstock_replication::Leader;
use penstock_storage::log::{Log, SegmentOutline};
use penstock_storage::transactions::Open;

pub(crate) use follow::{Copied, Following};
pub(crate) use storage::Finished;
pub(crate) use table::Replicas;

use crate::coordinators::Kind;
use crate::message::{Answer, Ask, Caller, Fetched, Find, Ticket};
use crate::shard::Env;
use crate::view::View;

/// How often a leader looks at followers that are behind, and at produces that may have timed out.
const REVIEW_MS: Millis = 100;

slotmap::new_key_type! {
    /// A replica's place in its shard's table.
    pub struct Slot;
}

/// A replica's log at one moment.
#[derive(Clone, Debug)]
pub struct Outline {
    pub id: PartitionId,
    pub dir: Arc<Path>,
    pub is_leader: bool,
    pub segments: Vec<SegmentOutline>,
    /// The open transactions, and the records that they keep from readers of committed ones.
    pub open: Vec<(ProducerId, Open)>,
    pub unstable_records: i64,
}

pub(crate) struct Replica {
    slot: Slot,
    id: PartitionId,
    dir: Arc<Path>,
    /// False until the log has opened, for a new replica: a leftover may have its directory's name.
    owns_dir: bool,
    /// Its place among the settings' data directories.
    log_dir: usize,
    config: Arc<TopicConfig>,
    state: Arc<Partition>,
    min_isr: usize,
    storage: storage::Storage,
    role: Role,
    high_watermark: Offset,
    /// Batches that have no place in the log yet.
    queue: VecDeque<append::Queued>,
    /// By producer, batches that wait for its coordinator.
    verifying: BTreeMap<ProducerId, transactional::Verifying>,
    /// Produces that wait for the write in flight.
    writing: Vec<append::Waiter>,
    /// Produces that wait for the high watermark, in the order of their ends.
    replicating: VecDeque<append::Waiter>,
    watches: BTreeMap<Caller, read::Watch>,
    /// The log end, high watermark and log start that the watchers have been told of.
    announced: Option<(Offset, Offset, Offset)>,
    deletions: Vec<upkeep::Deletion>,
    compacting: Option<upkeep::Compacting>,
    scrubbing: scrub::Scrubbing,
    repairs: Option<Box<repair::Repairs>>,
    /// Look-ups that came before the log was ready.
    early_finds: Vec<(Ticket, Find)>,
    /// When `flush.ms` runs out for the oldest unsynced write.
    flush_at: Option<Millis>,
    sync_clock: append::SyncClock,
    /// The partition epoch in which the controller was last told that a write failed.
    reported_unwritable: Option<i32>,
    /// The leader epoch in which the controller was last told that the log has a later one.
    reported_outrun: Option<LeaderEpoch>,
    /// Jobs out with helpers. The directory is neither cut nor given up before they are back.
    jobs: u32,
    is_preparing: bool,
    checkpoint: storage::CheckpointState,
    checkpoint_retry_at: Millis,
    stores_coordinators: bool,
    /// It is no longer this node's, or the node is stopping.
    is_leaving: bool,
}

enum Role {
    /// There is no leader, or the log is not ready for the role that the metadata gives it.
    None,
    Leader(Box<Leader>),
    Follower(follow::Follower),
}

impl Replica {
    fn new(slot: Slot, id: PartitionId, dir: Arc<Path>, env: &Env) -> Self {
        let (config, state, min_isr) = Self::assignment(id, &env.view);
        let log_dir = env.node.config.log_dirs.iter().position(|one| Some(&**one) == dir.parent());
        Self {
            slot,
            id,
            log_dir: log_dir.expect("a replica is placed in a data directory"),
            dir,
            owns_dir: false,
            stores_coordinators: Kind::stored_in(&env.view.by_id[&id.topic].topic.name).is_some(),
            config,
            state,
            min_isr,
            storage: storage::Storage::Closed { retry_at: None },
            role: Role::None,
            high_watermark: Offset(0),
            queue: VecDeque::new(),
            verifying: BTreeMap::new(),
            writing: Vec::new(),
            replicating: VecDeque::new(),
            watches: BTreeMap::new(),
            announced: None,
            deletions: Vec::new(),
            compacting: None,
            scrubbing: Default::default(),
            repairs: None,
            checkpoint_retry_at: 0,
            early_finds: Vec::new(),
            flush_at: None,
            sync_clock: Default::default(),
            reported_unwritable: None,
            reported_outrun: None,
            jobs: 0,
            is_preparing: false,
            checkpoint: storage::CheckpointState::Idle,
            is_leaving: false,
        }
    }

    fn assignment(id: PartitionId, view: &View) -> (Arc<TopicConfig>, Arc<Partition>, usize) {
        let topic = &view.by_id[&id.topic];
        let state = topic.topic.partition(id.index).expect("changes match their view");
        (topic.config.clone(), state.clone(), view.image.min_isr(&topic.topic, state))
    }

    /// `<topic>-<index>`, for the log.
    fn name(&self) -> impl std::fmt::Display + '_ {
        self.dir.file_name().unwrap_or_default().display()
    }

    fn log(&self) -> Option<&Log> {
        self.storage.log()
    }

    /// A role ends at once. The next begins in [`advance`](Self::advance), when the log is quiet.
    fn update(&mut self, env: &mut Env) {
        let before = self.state.clone();
        (self.config, self.state, self.min_isr) = Self::assignment(self.id, &env.view);
        self.count_change(&before, env);
        if self.state.leader != before.leader {
            self.hasten_repairs();
        }
        match (&mut self.role, self.storage.end()) {
            (Role::Leader(leader), Some(end)) if leader.continues_in(&self.state) => {
                leader.update(&self.state, self.min_isr, end, env.now.steady_ms);
                self.announced = None;
            }
            (Role::Follower(follower), _) if follower.continues_in(&self.state) => {}
            (Role::None, _) if self.state.leader == Some(env.me()) => {}
            _ => self.step_down(ErrorCode::NotLeaderOrFollower, env),
        }
    }

    /// Each change is counted by the leader alone, so that the nodes' counts add up.
    fn count_change(&self, before: &Partition, env: &mut Env) {
        let (me, after, events) = (env.me(), &*self.state, &mut env.counts.events);
        if after.leader != Some(me) {
            return;
        }
        if before.leader != Some(me) {
            let was_safe = before.isr.contains(&me)
                || before.eligible.contains(&me)
                || before.last_known.contains(&me);
            events.elections += 1;
            events.unclean_elections +=
                u64::from(!was_safe && before.partition_epoch + 1 == after.partition_epoch);
        }
        events.isr_shrinks += u64::from(before.isr.iter().any(|node| !after.isr.contains(node)));
        let has_joined = |node: &NodeId| *node != me && !before.isr.contains(node);
        events.isr_expansions += u64::from(after.isr.iter().any(has_joined));
    }

    fn step_down(&mut self, code: ErrorCode, env: &mut Env) {
        env.share_view();
        self.role = Role::None;
        self.refuse_appends(code, env);
        for watch in std::mem::take(&mut self.watches).into_values() {
            env.out.answer(watch.ticket, Answer::Read(Fetched::error(code)));
        }
        let deletions = self.deletions.drain(..).map(|deletion| deletion.ticket);
        for ticket in deletions.chain(self.early_finds.drain(..).map(|find| find.0)) {
            env.out.answer(ticket, Answer::Found(Err(code)));
        }
    }

    fn take_role(&mut self, env: &mut Env) {
        let Some(log) = self.storage.log().filter(|log| !log.is_writing()) else { return };
        let (stored, epoch) = (log.epochs().latest(), self.state.leader_epoch);
        match self.state.leader {
            Some(node) if node == env.me() && stored > epoch => self.await_later_epoch(stored, env),
            Some(node) if node == env.me() => {
                let now_ms = env.now.steady_ms;
                let leader = Leader::new(node, &self.state, self.min_isr, log.end(), now_ms);
                (self.role, self.announced) = (Role::Leader(Box::new(leader)), None);
            }
            Some(node) => {
                self.role = Role::Follower(follow::Follower::new(node, self.state.leader_epoch));
            }
            None => {}
        }
    }

    /// For a leader whose log has reached `stored`, beyond the metadata's epoch. Followers and
    /// recovery would both reject batches whose epoch goes back.
    fn await_later_epoch(&mut self, stored: LeaderEpoch, env: &mut Env) {
        let epoch = self.state.leader_epoch;
        if self.reported_outrun.replace(epoch) != Some(epoch) {
            tracing::warn!(
                "{} has records of leader epoch {stored}, and the metadata is at {epoch}, as if \
                 restored from an older copy. It waits for a later epoch; at feature level 1, run \
                 `penstock cluster upgrade` and restart this node",
                self.name()
            );
            env.outrun_epochs.push((self.id, stored));
        }
    }

    /// Whether this node is, or is about to be, the leader that a request means.
    fn check_leader(&self, epoch: LeaderEpoch, me: NodeId) -> Result<(), ErrorCode> {
        self.check_epoch(epoch)?;
        let leads = self.state.leader == Some(me) && !self.is_leaving;
        if leads { Ok(()) } else { Err(ErrorCode::NotLeaderOrFollower) }
    }

    fn check_epoch(&self, epoch: LeaderEpoch) -> Result<(), ErrorCode> {
        match epoch {
            _ if self.storage.has_failed() => Err(ErrorCode::KafkaStorageError),
            LeaderEpoch(0..) if epoch < self.state.leader_epoch => {
                Err(ErrorCode::FencedLeaderEpoch)
            }
            _ if epoch > self.state.leader_epoch => Err(ErrorCode::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    /// Tells whether the replica needs to [`advance`](Self::advance).
    fn ask(&mut self, ticket: Ticket, ask: Ask, env: &mut Env) -> bool {
        match ask {
            Ask::Append(append) => self.append(ticket, append, env),
            Ask::Read(read) => return self.read(ticket, read, env),
            Ask::Unwatch => {
                self.watches.remove(&ticket.caller);
                return false;
            }
            Ask::Find(find) => self.find(ticket, find, env),
            Ask::Repair(request) => self.serve_repair(ticket, request, env),
            Ask::Distrust(offset) => {
                self.storage.log_mut().into_iter().for_each(|log| log.distrust(offset));
            }
        }
        true
    }

    fn advance(&mut self, env: &mut Env) {
        self.storage.log_mut().into_iter().for_each(|log| log.set_level(env.view.image.level));
        self.start_checkpoint(env);
        if self.is_leaving || self.storage.has_failed() {
            return self.tend(env);
        }
        if matches!(self.role, Role::None) {
            self.take_role(env);
        }
        self.follow(env);
        self.tend(env);
        self.heal(env);
        self.start_write(env);
        self.lead(env);
        self.storage.log_mut().into_iter().for_each(|log| log.settle(self.high_watermark));
    }

    /// When time alone will next give it something to do.
    fn wake_at(&self, env: &Env) -> Option<Millis> {
        let now_ms = env.now.steady_ms;
        let role = match (&self.role, self.log()) {
            (Role::Leader(leader), Some(log)) => {
                let rests = self.replicating.is_empty()
                    && self.deletions.is_empty()
                    && leader.is_at_rest(env.situation(log));
                (!rests).then_some(now_ms + REVIEW_MS)
            }
            (Role::Follower(follower), _) => Some(follower.paused_until),
            _ => None,
        };
        let times = [role, self.flush_at, Some(self.checkpoint_retry_at), self.storage.retry_at()];
        let times =
            times.into_iter().chain([self.scrub_wake_at(), self.repair_wake_at()]).flatten();
        times.filter(|time| *time > now_ms).min()
    }

    fn is_quiet(&self) -> bool {
        self.jobs == 0 && !self.log().is_some_and(Log::is_writing)
    }
}
