//! A shard's replicas, and what they share: timers, the descriptor budget, the checkpoint queue and
//! the names of directories that are being removed. An idle replica is in none of the lists.

mod moves;
mod removals;
mod scheduler;
mod scrubs;

use std::collections::{BTreeSet, BinaryHeap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use penstock_controller::LogEnd;
use penstock_core::{ErrorCode, Millis, PartitionId, TopicId};
use penstock_replication::{Fetchers, Source};
use penstock_storage::log::{Checkpoint, Log, Write, WriteError};
use slotmap::SlotMap;

use super::leader::reject_append;
use super::storage::{CheckpointState, Storage, end_of};
use super::{Replica, Role};
use crate::context::{Context, Lateness};
use crate::load::{REQUEST, Work};
use crate::message::{
    Fetched, Move, PartitionRequest, Removal, ReplicaChange, ReplicaJobResult, ReplyTo,
    ShardResponse, Slot,
};
use crate::semaphore::Permits;

/// How often a shard asks for one of the node's compaction permits while none is free.
const COMPACTION_RETRY_MS: Millis = 100;

#[derive(Default)]
pub(crate) struct Replicas {
    entries: SlotMap<Slot, Entry>,
    slots: HashMap<PartitionId, Slot>,
    /// The replicas to advance before the turn ends.
    woken: Vec<Slot>,
    timers: BTreeSet<(Millis, Slot)>,
    /// The replicas that hold files or indexes, or have unsynced data, in the order that they were
    /// listed.
    active: VecDeque<Slot>,
    open_files: usize,
    checkpoint_queue: VecDeque<Slot>,
    checkpointing: Option<Slot>,
    removals: removals::Removals,
    /// The replicas that are due for compaction, by urgency. One is compacted at a time.
    compaction_queue: BinaryHeap<(u64, Slot)>,
    compacting: Option<(Slot, Permits)>,
    /// No compaction starts before this time, because other shards have the node's permits.
    compaction_retry_ms: Millis,
    moves: moves::Moves,
    schedule: scheduler::Schedule,
    scrubs: scrubs::Scrubs,
}

struct Entry {
    replica: Replica,
    is_woken: bool,
    is_active: bool,
    is_removed: bool,
    /// Whether the replica's files are to be deleted once it is removed.
    is_unwanted: bool,
    timer: Option<Millis>,
    open_files: usize,
    /// The fetcher that has this replica.
    follows: Option<Source>,
    /// The replica's work since the last load report.
    work: Work,
    /// The move that the replica makes as soon as it can.
    departure: Option<Arc<Move>>,
}

impl Replicas {
    /// Returns a replica, and has it advanced before the turn ends.
    pub fn wake(&mut self, slot: Slot) -> Option<&mut Replica> {
        let entry = self.entries.get_mut(slot)?;
        if !std::mem::replace(&mut entry.is_woken, true) {
            self.woken.push(slot);
        }
        Some(&mut entry.replica)
    }

    pub fn wake_partition(&mut self, id: PartitionId) -> Option<&mut Replica> {
        self.wake(*self.slots.get(&id)?)
    }

    fn insert(&mut self, replica: impl FnOnce(Slot) -> Replica) -> Slot {
        let slot = self.entries.insert_with_key(|slot| Entry {
            replica: replica(slot),
            is_woken: false,
            is_active: false,
            is_removed: false,
            is_unwanted: false,
            timer: None,
            open_files: 0,
            follows: None,
            work: 0,
            departure: None,
        });
        self.slots.insert(self.entries[slot].replica.id, slot);
        self.wake(slot);
        slot
    }

    pub fn written(
        &mut self,
        slot: Slot,
        write: Write,
        outcome: Result<(), WriteError>,
        ctx: &mut Context,
    ) {
        self.count_work(slot, REQUEST + write.size() as Work, ctx);
        self.wake(slot).expect("a replica outlasts its write").written(write, outcome, ctx);
    }

    pub fn change(&mut self, change: ReplicaChange, ctx: &mut Context) {
        match change {
            ReplicaChange::Add { id, dir, is_found } => {
                self.insert(|slot| Replica {
                    owns_dir: is_found,
                    ..Replica::new(slot, id, dir, ctx)
                });
            }
            ReplicaChange::Update(id) => self.wake_partition(id).expect("it was added").update(ctx),
            ReplicaChange::Remove { id, is_unwanted } => {
                let slot = self.slots.remove(&id).expect("it was added");
                self.entries[slot].is_removed = true;
                self.entries[slot].is_unwanted = is_unwanted;
                let replica = self.wake(slot).expect("it is in the table");
                replica.is_leaving = true;
                replica.step_down(absence(id, ctx), ctx);
                let dir = replica.dir.clone();
                self.removals.hold_name(&dir);
            }
            ReplicaChange::Stray { dir, is_unwanted } => {
                self.removals.hold_name(&dir);
                removals::start(Removal::new(dir, is_unwanted.then_some(0)), None, ctx);
            }
            ReplicaChange::Resume(id, wanted) => {
                _ = self.wake_partition(id).expect("it was added").alter_log_dir(wanted, ctx)
            }
            ReplicaChange::Trash(path) => self.removals.delete_at(0, path),
        }
    }

    pub fn handle(
        &mut self,
        reply_to: ReplyTo,
        id: PartitionId,
        request: PartitionRequest,
        ctx: &mut Context,
    ) {
        if let Some(&slot) = self.slots.get(&id) {
            self.count_work(slot, REQUEST / 4, ctx);
            let replica = &mut self.entries[slot].replica;
            if replica.handle(reply_to, request, ctx) || replica.storage.has_failed() {
                self.wake(slot);
            }
            return;
        }
        // The sending shard and this one have different views for the moment.
        let code = absence(id, ctx);
        let response = match request {
            PartitionRequest::Append(append) => {
                let error = code.because("the partition is not on this node");
                return reject_append(id, reply_to, append.batch.header.sequenced(), error, ctx);
            }
            PartitionRequest::Unwatch | PartitionRequest::Reverify(_) => return,
            PartitionRequest::Read(_) => ShardResponse::Fetched(Fetched::error(code)),
            PartitionRequest::Share(_, request) => {
                let refusal = request.refusal(|| code.because("the partition is not on this node"));
                let Some(refusal) = refusal else { return };
                ShardResponse::Share(id, refusal)
            }
            _ => ShardResponse::query_error(code),
        };
        ctx.out.respond(reply_to, response);
    }

    pub fn syncing(&mut self, slot: Slot, ctx: &Context) {
        self.entries[slot].replica.sync_clock.start(ctx.now_us);
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    pub fn get(&self, id: PartitionId) -> Option<&Replica> {
        Some(&self.entries[*self.slots.get(&id)?].replica)
    }

    /// Returns a replica for a change after which it need not advance.
    pub fn get_mut(&mut self, id: PartitionId) -> Option<&mut Replica> {
        Some(&mut self.entries[*self.slots.get(&id)?].replica)
    }

    pub fn job_done(
        &mut self,
        slot: Slot,
        result: ReplicaJobResult,
        lateness: Lateness,
        ctx: &mut Context,
    ) {
        if let ReplicaJobResult::Scrubbed(_, step) = &result {
            let (bytes, has_ended) =
                step.as_ref().map_or((0, true), |scrub| (scrub.step_bytes(), scrub.has_ended()));
            self.pace_scrubs(slot, bytes, has_ended, ctx);
        }
        let replica = self.wake(slot).expect("a replica outlasts its jobs");
        replica.job_returned(lateness);
        replica.job_done(result, ctx);
        self.count_files(slot);
    }

    /// Has every replica in a log directory advanced, if the directory has begun or ceased to hang.
    pub fn dir_health_changed(&mut self, log_dir: usize, ctx: &mut Context) {
        if ctx.refresh_dir_health(log_dir) {
            let inside = self.entries.iter().filter(|(_, entry)| entry.replica.log_dir == log_dir);
            self.schedule.add(scheduler::Task::Advance, inside.map(|(slot, _)| slot));
        }
    }

    /// Each replica that has damage, with how many offsets are damaged.
    pub fn damage(&self) -> Vec<(PartitionId, i64)> {
        let replicas = self.entries.values().map(|entry| &entry.replica);
        let damaged = replicas.filter(|replica| replica.repairs.is_some()).filter_map(|replica| {
            let ranges = replica.log()?.damage().map(|it| it.offsets.end - it.offsets.start);
            Some((replica.id, ranges.reduce(|sum, more| sum + more)?))
        });
        damaged.collect()
    }

    /// Checks that an append to the partition could be accepted now.
    pub fn check_writable(
        &self,
        id: PartitionId,
        waits_for_isr: bool,
        ctx: &Context,
    ) -> Result<(), ErrorCode> {
        self.get(id).ok_or(ErrorCode::NotLeaderOrFollower)?.check_writable(waits_for_isr, ctx)
    }

    /// The log's end, for an election. `None` while a write could still change that end.
    pub fn log_end(&self, id: PartitionId) -> Option<LogEnd> {
        match &self.get(id)?.storage {
            Storage::Open(log) if !log.is_writing() => Some(end_of(log)),
            // A damaged replica cannot lead, so its end holds up the election only if no other log
            // is as good.
            Storage::Damaged { end, .. } => end.clone(),
            _ => None,
        }
    }

    /// Advances every replica that was woken, and returns true if there was one.
    pub fn advance(&mut self, fetchers: &mut Fetchers<Slot>, ctx: &mut Context) -> bool {
        while self.checkpointing.is_none()
            && let Some(slot) = self.checkpoint_queue.pop_front()
        {
            if let Some(replica) = self.wake(slot) {
                replica.checkpoint = CheckpointState::Due;
                self.checkpointing = Some(slot);
            }
        }
        while self.compaction_due_ms().is_some_and(|due| due <= ctx.now.steady_ms) {
            self.start_compaction(ctx);
        }
        if self.woken.is_empty() {
            return false;
        }
        let mut woken = std::mem::take(&mut self.woken);
        woken.drain(..).for_each(|slot| self.advance_one(slot, fetchers, ctx));
        self.woken = woken;
        self.close_files_over_budget(ctx);
        true
    }

    /// When to start the next compaction, if one waits.
    fn compaction_due_ms(&self) -> Option<Millis> {
        (!self.compaction_queue.is_empty() && self.compacting.is_none())
            .then_some(self.compaction_retry_ms)
    }

    #[cold]
    fn start_compaction(&mut self, ctx: &mut Context) {
        let Some(permit) = ctx.node.compactions.try_acquire(1) else {
            self.compaction_retry_ms = ctx.now.steady_ms + COMPACTION_RETRY_MS;
            return;
        };
        let (_, slot) = self.compaction_queue.pop().expect("a compaction waits");
        let started = self.wake(slot).map(|replica| replica.start_compaction(ctx));
        self.compacting = started.and(Some((slot, permit)));
    }

    fn advance_one(&mut self, slot: Slot, fetchers: &mut Fetchers<Slot>, ctx: &mut Context) {
        if self.entries[slot].departure.is_some() && self.depart(slot, fetchers, ctx) {
            return;
        }
        let entry = &mut self.entries[slot];
        let replica = &mut entry.replica;
        entry.is_woken = false;
        if !matches!(replica.storage, Storage::Open(_))
            && !self.removals.awaits_name(&replica.dir, slot)
        {
            replica.start_opening(ctx);
        }
        replica.advance(ctx);

        let fetch = replica.fetch_state(ctx);
        let source = fetch.map(|(source, _)| source);
        if let Some(former) =
            std::mem::replace(&mut entry.follows, source).filter(|it| Some(*it) != source)
        {
            fetchers.remove(former, replica.id, slot);
        }
        if let Some((source, state)) = fetch {
            fetchers.set(source, replica.id, slot, state);
        }
        if let Some(due) =
            replica.next_deadline(ctx).filter(|due| entry.timer.is_none_or(|set| *due < set))
        {
            self.timers.insert((due, slot));
            entry.timer.replace(due).map(|later| self.timers.remove(&(later, slot)));
        }
        // A replica whose I/O hangs does not keep the others from their turn.
        let hangs = replica.has_overdue_io(ctx);
        if hangs
            || replica.late_io.has_job(Lateness::Long)
            || !matches!(replica.checkpoint, CheckpointState::Due | CheckpointState::Running { .. })
        {
            self.checkpointing.take_if(|current| *current == slot);
        }
        if (hangs || replica.compacting.is_none())
            && self.compacting.take_if(|current| current.0 == slot).is_some()
            && ctx.node.capacity.compactions < ctx.node.capacity.shards
        {
            // The shards that wait get their chance at the permit.
            self.compaction_retry_ms = ctx.now.steady_ms + COMPACTION_RETRY_MS;
        }
        if hangs || replica.late_io.has_slow_job() {
            self.scrubs.go_on_without(slot);
        }
        if replica.checkpoint == CheckpointState::Wanted {
            replica.checkpoint = CheckpointState::Queued;
            self.checkpoint_queue.push_back(slot);
        }
        if entry.is_removed && replica.is_idle() {
            replica.drop_future(ctx);
            let Entry { replica, open_files, is_unwanted, .. } =
                self.entries.remove(slot).expect("it is here");
            self.open_files -= open_files;
            // A damaged replica's files are kept, because the replica that replaces it may have
            // only a gap for the damaged offsets.
            let is_replaced = !ctx.view.by_id.contains_key(&replica.id.topic)
                || replica.log().is_none_or(|log| log.is_intact());
            let delay = (is_unwanted && is_replaced).then_some(replica.config.file_delete_delay_ms);
            removals::start(Removal::new(replica.dir, delay), Some(replica.storage), ctx);
        } else if !entry.is_active && is_active(replica) {
            entry.is_active = true;
            self.active.push_back(slot);
        }
    }

    fn count_files(&mut self, slot: Slot) {
        let entry = &mut self.entries[slot];
        let open_files = entry.replica.log().map_or(0, Log::open_files);
        self.open_files = self.open_files + open_files - entry.open_files;
        entry.open_files = open_files;
    }

    /// Closes the first active replica's unused files, or all its files. The replica leaves the
    /// list if it is then inactive.
    fn release_first(&mut self, all: bool) {
        let Some(slot) = self.active.pop_front() else { return };
        let Some(entry) = self.entries.get_mut(slot) else { return };
        let replica = &mut entry.replica;
        if !replica.is_preparing
            && replica.shrink_queues()
            && let Some(log) = replica.storage.log_mut().filter(|log| !log.is_writing())
        {
            log.release(all);
        }
        entry.is_active = is_active(replica);
        self.active.extend(entry.is_active.then_some(slot));
        self.count_files(slot);
    }

    fn close_files_over_budget(&mut self, ctx: &Context) {
        for _ in 0..self.active.len() {
            if self.open_files <= ctx.node.capacity.open_files_per_shard {
                break;
            }
            self.release_first(true);
        }
    }

    /// Whether accepted batches are still on their way to a log.
    pub fn is_writing(&self) -> bool {
        let mut replicas = self.entries.values().map(|entry| &entry.replica);
        replicas.any(|replica| {
            replica.is_preparing
                || matches!(&replica.role, Role::Leader(leader) if !leader.writing.is_empty())
        })
    }

    /// Ends every role for good.
    pub fn end_roles(&mut self, ctx: &mut Context) {
        for slot in self.entries.keys().collect::<Vec<_>>() {
            let replica = self.wake(slot).expect("it is in the table");
            replica.is_leaving = true;
            replica.step_down(ErrorCode::NotLeaderOrFollower, ctx);
        }
    }

    /// The directory and the topic of each open log.
    pub fn open_dirs(&self) -> Vec<(Arc<Path>, TopicId)> {
        let open =
            self.entries.values().map(|entry| &entry.replica).filter(|it| it.log().is_some());
        open.map(|replica| (replica.dir.clone(), replica.id.topic)).collect()
    }

    /// The checkpoints that make every log durable after [`end_roles`](Self::end_roles). `None`
    /// until every replica is idle.
    pub fn last_checkpoints(&self) -> Option<Vec<Checkpoint>> {
        let replicas = self.entries.values().map(|entry| &entry.replica);
        if self.removals.holds_names() || !replicas.clone().all(Replica::is_idle) {
            return None;
        }
        let unsynced = replicas.filter(|replica| replica.needs_checkpoint());
        unsynced.map(|replica| Some(replica.log()?.checkpoint(replica.high_watermark))).collect()
    }
}

fn is_active(replica: &Replica) -> bool {
    replica.log().is_some_and(|log| log.held_segments() > 0) || replica.needs_checkpoint()
}

/// The error for a partition that this shard does not have.
fn absence(id: PartitionId, ctx: &Context) -> ErrorCode {
    match ctx.view.by_id.contains_key(&id.topic) {
        true => ErrorCode::NotLeaderOrFollower,
        false => ErrorCode::UnknownTopicOrPartition,
    }
}
