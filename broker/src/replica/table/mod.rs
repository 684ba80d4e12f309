//! A shard's replicas, and what they share: timers, the descriptor budget, the checkpoint line and
//! the names of directories on their way out. An idle replica is in none of the lists.

mod chores;
mod scrubs;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use penstock_controller::LogEnd;
use penstock_core::{ErrorCode, Millis, NodeId, PartitionId, ProducerId, TopicId, Uuid};
use penstock_storage::log::{Checkpoint, Log, Write, WriteError};
use penstock_storage::partition_dir;
use slotmap::SlotMap;

use super::storage::{CheckpointState, Storage, end_of};
use super::{Copied, Finished, Outline, Replica, Role, Slot};
use crate::Lane;
use crate::fetcher::Fetchers;
use crate::message::{Answer, Ask, Change, Fetched, Report, Ticket, Work};
use crate::relay::RepairResponse;
use crate::shard::Env;

#[derive(Default)]
pub(crate) struct Replicas {
    entries: SlotMap<Slot, Entry>,
    slots: HashMap<PartitionId, Slot>,
    /// Those to advance before the turn ends.
    stirred: Vec<Slot>,
    timers: BTreeSet<(Millis, Slot)>,
    /// Those that hold files or indexes or have unsynced data, the longest listed first.
    active: VecDeque<Slot>,
    open_files: usize,
    checkpoint_line: VecDeque<Slot>,
    checkpointing: Option<Slot>,
    /// How many directories of each name are still to be moved out of the way, and who waits.
    retiring: BTreeMap<OsString, (usize, Vec<Slot>)>,
    trash: BTreeSet<(Millis, PathBuf)>,
    /// Those due for compaction, the most pressing last. One is compacted at a time.
    compaction_line: Vec<Slot>,
    compacting: Option<Slot>,
    chores: chores::Due,
    scrubs: scrubs::Scrubs,
}

struct Entry {
    replica: Replica,
    is_stirred: bool,
    is_active: bool,
    is_removed: bool,
    /// Whether its files are to be deleted once it is removed.
    is_unwanted: bool,
    timer: Option<Millis>,
    open_files: usize,
    /// The leader whose fetcher has it.
    follows: Option<NodeId>,
}

fn dir_name(dir: &Path) -> OsString {
    dir.file_name().unwrap_or_default().into()
}

impl Replicas {
    fn stir(&mut self, slot: Slot) -> Option<&mut Replica> {
        let entry = self.entries.get_mut(slot)?;
        if !std::mem::replace(&mut entry.is_stirred, true) {
            self.stirred.push(slot);
        }
        Some(&mut entry.replica)
    }

    fn stir_id(&mut self, id: PartitionId) -> Option<&mut Replica> {
        self.stir(*self.slots.get(&id)?)
    }

    pub fn change(&mut self, change: Change, env: &mut Env) {
        match change {
            Change::Add { id, dir, is_found } => {
                let slot = self.entries.insert_with_key(|slot| Entry {
                    replica: Replica { owns_dir: is_found, ..Replica::new(slot, id, dir, env) },
                    is_stirred: false,
                    is_active: false,
                    is_removed: false,
                    is_unwanted: false,
                    timer: None,
                    open_files: 0,
                    follows: None,
                });
                self.slots.insert(id, slot);
                self.stir(slot);
            }
            Change::Update(id) => self.stir_id(id).expect("it was added").update(env),
            Change::Remove { id, is_unwanted } => {
                let slot = self.slots.remove(&id).expect("it was added");
                self.entries[slot].is_removed = true;
                self.entries[slot].is_unwanted = is_unwanted;
                let replica = self.stir(slot).expect("it is in the table");
                replica.is_leaving = true;
                replica.step_down(absence(id, env), env);
                let name = dir_name(&replica.dir);
                self.retiring.entry(name).or_default().0 += 1;
            }
            Change::Stray { dir, is_unwanted } => {
                self.retiring.entry(dir_name(&dir)).or_default().0 += 1;
                retire(dir, None, is_unwanted.then_some(0), env);
            }
            Change::Trash(path) => drop(self.trash.insert((0, path))),
        }
    }

    pub fn ask(&mut self, ticket: Ticket, id: PartitionId, ask: Ask, env: &mut Env) {
        if let Some(&slot) = self.slots.get(&id) {
            let replica = &mut self.entries[slot].replica;
            if replica.ask(ticket, ask, env) || replica.storage.has_failed() {
                self.stir(slot);
            }
            return;
        }
        // The asking shard has seen a view that this one has not, or the other way round.
        let code = absence(id, env);
        let answer = match ask {
            Ask::Append(append) => {
                if let Some(batch) = append.batch.header.sequenced() {
                    let topic = penstock_protocol::TopicKey::Id(id.topic);
                    env.owner_refusals.note(&topic, id.index, &batch, code, env.now.steady_ms);
                }
                Answer::Appended(Err(code.because("the partition is not on this node")))
            }
            Ask::Read(_) => Answer::Read(Fetched::error(code)),
            Ask::Find(_) | Ask::Repair(_) => Answer::Found(Err(code)),
            Ask::Unwatch | Ask::Distrust(_) => return,
        };
        env.out.answer(ticket, answer);
    }

    pub fn written(
        &mut self,
        slot: Slot,
        write: Write,
        outcome: Result<(), WriteError>,
        env: &mut Env,
    ) {
        self.stir(slot).expect("a replica outlasts its write").written(write, outcome, env);
    }

    pub fn syncing(&mut self, slot: Slot, env: &Env) {
        self.entries[slot].replica.sync_clock.start(env.now_us);
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    pub fn outline(&self, id: PartitionId) -> Option<Outline> {
        let replica = &self.entries[*self.slots.get(&id)?].replica;
        let (log, is_leader) = (replica.log()?, matches!(replica.role, Role::Leader(_)));
        let dir = replica.dir.clone();
        let open = log.transactions().open().map(|(producer, open)| (producer, *open)).collect();
        let unstable_records = replica.high_watermark - replica.visible_end(true);
        Some(Outline { id, dir, is_leader, segments: log.outline(), open, unstable_records })
    }

    pub fn finished(&mut self, slot: Slot, finished: Finished, env: &mut Env) {
        if let Finished::Scrubbed(_, step) = &finished {
            let (bytes, has_ended) =
                step.as_ref().map_or((0, true), |scrub| (scrub.step_bytes(), scrub.has_ended()));
            self.pace_scrubs(slot, bytes, has_ended, env);
        }
        self.stir(slot).expect("a replica outlasts its jobs").finished(finished, env);
        self.count_files(slot);
    }

    pub fn copied(&mut self, id: PartitionId, from: NodeId, copied: Copied, env: &mut Env) {
        if let Some(replica) = self.stir_id(id) {
            replica.copied(from, copied, env);
        }
    }

    pub fn verified(
        &mut self,
        slot: Slot,
        producer: ProducerId,
        errand: u64,
        outcome: Result<u64, ErrorCode>,
        env: &mut Env,
    ) {
        if let Some(replica) = self.stir(slot) {
            replica.verified(producer, errand, outcome, env);
        }
    }

    pub fn repair_answered(
        &mut self,
        slot: Slot,
        errand: u64,
        response: Result<Box<RepairResponse>, ErrorCode>,
        env: &mut Env,
    ) {
        if let Some(replica) = self.stir(slot) {
            replica.repair_answered(errand, response, env);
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

    pub fn isr_answered(&mut self, id: PartitionId, partition_epoch: i32, env: &Env) {
        if let Some(replica) = self.stir_id(id) {
            replica.isr_answered(partition_epoch, env);
        }
    }

    /// What an append would meet with, were it made now.
    pub fn check_writable(
        &self,
        id: PartitionId,
        waits_for_isr: bool,
        env: &Env,
    ) -> Result<(), ErrorCode> {
        let slot = self.slots.get(&id).ok_or(ErrorCode::NotLeaderOrFollower)?;
        self.entries[*slot].replica.check_writable(waits_for_isr, env)
    }

    /// `None` while the log could still change under the answer.
    pub fn log_end(&self, id: PartitionId) -> Option<LogEnd> {
        match &self.entries[*self.slots.get(&id)?].replica.storage {
            Storage::Open(log) if !log.is_writing() => Some(end_of(log)),
            // It cannot lead, so this only holds the election up if no other log is as good.
            Storage::Damaged { end, .. } => end.clone(),
            _ => None,
        }
    }

    pub fn retired(&mut self, dir: Arc<Path>, trash: Option<(PathBuf, Millis)>, env: &mut Env) {
        let name = dir_name(&dir);
        let (left, _) = self.retiring.get_mut(&name).expect("it was counted");
        *left -= 1;
        if *left == 0 {
            for slot in self.retiring.remove(&name).into_iter().flat_map(|(_, waiting)| waiting) {
                self.stir(slot);
            }
        }
        self.trash
            .extend(trash.map(|(path, delay)| (env.now.steady_ms.saturating_add(delay), path)));
        env.out.report(Report::Released(dir));
    }

    /// Advances every replica that something happened to, and tells whether there was one.
    pub fn advance(&mut self, fetchers: &mut Fetchers, env: &mut Env) -> bool {
        while self.checkpointing.is_none()
            && let Some(slot) = self.checkpoint_line.pop_front()
        {
            if let Some(replica) = self.stir(slot) {
                replica.checkpoint = CheckpointState::Due;
                self.checkpointing = Some(slot);
            }
        }
        while self.compacting.is_none()
            && let Some(slot) = self.compaction_line.pop()
        {
            self.compacting =
                self.stir(slot).map(|replica| replica.start_compaction(env)).and(Some(slot));
        }
        if self.stirred.is_empty() {
            return false;
        }
        let mut stirred = std::mem::take(&mut self.stirred);
        stirred.drain(..).for_each(|slot| self.advance_one(slot, fetchers, env));
        self.stirred = stirred;
        self.close_files_over_budget(env);
        true
    }

    fn advance_one(&mut self, slot: Slot, fetchers: &mut Fetchers, env: &mut Env) {
        let entry = &mut self.entries[slot];
        let replica = &mut entry.replica;
        entry.is_stirred = false;
        if !matches!(replica.storage, Storage::Open(_)) {
            match self.retiring.get_mut(&dir_name(&replica.dir)) {
                Some((_, waiting)) => waiting.push(slot),
                None => replica.start_opening(env),
            }
        }
        replica.advance(env);

        let following = replica.following(env.now.steady_ms);
        let leader = following.map(|(leader, _)| leader);
        if let Some(former) =
            std::mem::replace(&mut entry.follows, leader).filter(|n| Some(*n) != leader)
        {
            fetchers.remove(former, replica.id, slot);
        }
        if let Some((leader, following)) = following {
            fetchers.set(leader, replica.id, slot, following);
        }
        if let Some(due) =
            replica.wake_at(env).filter(|due| entry.timer.is_none_or(|set| *due < set))
        {
            self.timers.insert((due, slot));
            entry.timer.replace(due).map(|later| self.timers.remove(&(later, slot)));
        }
        if !matches!(replica.checkpoint, CheckpointState::Due | CheckpointState::Running) {
            self.checkpointing.take_if(|current| *current == slot);
        }
        if replica.compacting.is_none() {
            self.compacting.take_if(|current| *current == slot);
        }
        if replica.checkpoint == CheckpointState::Wanted {
            replica.checkpoint = CheckpointState::InLine;
            self.checkpoint_line.push_back(slot);
        }
        if entry.is_removed && replica.is_quiet() {
            let Entry { replica, open_files, is_unwanted, .. } =
                self.entries.remove(slot).expect("it is here");
            self.open_files -= open_files;
            // Where a damaged replica has moved to, its damaged bytes may be nothing but a hole.
            let is_replaced = !env.view.by_id.contains_key(&replica.id.topic)
                || replica.log().is_none_or(|log| log.is_intact());
            let delay = (is_unwanted && is_replaced).then_some(replica.config.file_delete_delay_ms);
            retire(replica.dir, Some(replica.storage), delay, env);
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

    /// Closes an active replica's unused files, or all of them, and lets it rest if it can.
    fn release_first(&mut self, all: bool) {
        let Some(slot) = self.active.pop_front() else { return };
        let Some(entry) = self.entries.get_mut(slot) else { return };
        let replica = &mut entry.replica;
        if let Some(log) = replica.storage.log_mut()
            && !log.is_writing()
            && !replica.is_preparing
            && replica.queue.is_empty()
        {
            log.release(all);
            (replica.queue, replica.writing) = Default::default();
            replica.replicating.shrink_to_fit();
        }
        entry.is_active = is_active(replica);
        self.active.extend(entry.is_active.then_some(slot));
        self.count_files(slot);
    }

    fn close_files_over_budget(&mut self, env: &Env) {
        for _ in 0..self.active.len() {
            if self.open_files <= env.node.capacity.open_files_per_shard {
                break;
            }
            self.release_first(true);
        }
    }

    /// Whether batches that have been taken in are still on their way to the log.
    pub fn is_writing(&self) -> bool {
        let mut replicas = self.entries.values().map(|entry| &entry.replica);
        replicas.any(|replica| replica.is_preparing || !replica.writing.is_empty())
    }

    /// Ends every role for good.
    pub fn stand_down(&mut self, env: &mut Env) {
        for slot in self.entries.keys().collect::<Vec<_>>() {
            let replica = self.stir(slot).expect("it is in the table");
            replica.is_leaving = true;
            replica.step_down(ErrorCode::NotLeaderOrFollower, env);
        }
    }

    /// The directory and the topic of each open log.
    pub fn open_dirs(&self) -> Vec<(Arc<Path>, TopicId)> {
        let open =
            self.entries.values().map(|entry| &entry.replica).filter(|it| it.log().is_some());
        open.map(|replica| (replica.dir.clone(), replica.id.topic)).collect()
    }

    /// After [`stand_down`](Self::stand_down), what makes every log durable, once all is quiet.
    pub fn last_checkpoints(&self) -> Option<Vec<Checkpoint>> {
        let replicas = self.entries.values().map(|entry| &entry.replica);
        if !self.retiring.is_empty() || !replicas.clone().all(Replica::is_quiet) {
            return None;
        }
        let unsynced = replicas.filter(|replica| replica.needs_checkpoint());
        unsynced.map(|replica| Some(replica.log()?.checkpoint(replica.high_watermark))).collect()
    }
}

fn is_active(replica: &Replica) -> bool {
    replica.log().is_some_and(|log| log.held_segments() > 0) || replica.needs_checkpoint()
}

/// Why a partition is not here.
fn absence(id: PartitionId, env: &Env) -> ErrorCode {
    match env.view.by_id.contains_key(&id.topic) {
        true => ErrorCode::NotLeaderOrFollower,
        false => ErrorCode::UnknownTopicOrPartition,
    }
}

/// Frees a directory's name. Without `delete_after`, any records in it are kept.
fn retire(dir: Arc<Path>, storage: Option<Storage>, delete_after: Option<Millis>, env: &mut Env) {
    let (disk, tag) = (env.node.disk.clone(), Uuid::random(&mut env.rng));
    env.run(Lane::Background, move || {
        drop(storage);
        let moved = match delete_after {
            Some(_) => partition_dir::retire(&*disk, &dir, tag),
            None => partition_dir::set_aside(&*disk, &dir, tag),
        };
        match &moved {
            Ok(Some(kept)) if delete_after.is_none() => {
                tracing::warn!(
                    "{} is not known to be a present replica's, nor to be unwanted; its files are \
                     kept in {}",
                    dir.display(),
                    kept.display()
                );
            }
            Ok(_) => {}
            Err(error) => tracing::error!("{error}"),
        }
        Work::Retired(dir, moved.ok().flatten().zip(delete_after))
    });
}
