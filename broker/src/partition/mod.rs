//! One partition's replica, on the shard that owns it: its log, its role, and the requests that wait
//! on it.
//!
//! A request or a result only changes state. [`Replica::advance`] then starts whatever has become
//! possible, so that all of a turn's appends make one write.

mod cleanup;
mod expiry;
mod follower;
mod future;
mod leader;
mod link;
mod offsets;
mod overdue;
mod producer_limit;
mod read;
mod reassignment;
mod repair;
mod scrub;
mod share;
mod storage;
mod table;
#[cfg(test)]
mod tests;
mod tiering;
mod transactional;

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use penstock_config::TopicConfig;
use penstock_core::link_messages::LinkedLogReport;
use penstock_core::metadata::Partition;
use penstock_core::tag_values::RemoteLogReport;
use penstock_core::{ErrorCode, LeaderEpoch, Millis, NodeId, Now, Offset, PartitionId, ProducerId};
use penstock_replication::{Follower, IsrTracker};
use penstock_storage::log::{Log, SegmentStats};
use penstock_storage::transactions::OpenTxn;

use crate::context::Context;
use crate::message::{
    Address, Fetched, IsolationLevel, PartitionRequest, QueryResult, ReplyTo, ShardResponse, Slot,
};
use crate::metrics::SyncClock;
use crate::pacer::Backlog;
use crate::view::{CoordinatorType, View};
use leader::{Leader, QueuedAppend};
pub(crate) use table::Replicas;

/// How often a leader checks for followers that lag, and for requests that have timed out.
const LEADER_CHECK_MS: Millis = 100;

/// A snapshot of one replica, for monitoring.
#[derive(Clone, Debug)]
pub struct PartitionStats {
    pub id: PartitionId,
    pub dir: Arc<Path>,
    pub is_leader: bool,
    pub segments: Vec<SegmentStats>,
    pub consumed: Option<Consumed>,
    /// The open transactions, and how many records they hold back from `read_committed` consumers.
    pub open: Vec<(ProducerId, OpenTxn)>,
    pub unstable_records: i64,
    /// Set on the leader of a tiered partition.
    pub remote: Option<RemoteLogReport>,
    /// Set on the leader of a linked partition.
    pub link: Option<LinkedLogReport>,
}

/// What a replica has sent to consumers since it was opened.
#[derive(Clone, Copy, Debug)]
pub struct Consumed {
    /// The highest offset from which records were sent.
    pub offset: Offset,
    pub bytes: u64,
    /// When records were last sent.
    pub wall_ms: i64,
}

pub(crate) struct Replica {
    slot: Slot,
    id: PartitionId,
    dir: Arc<Path>,
    /// False for a new replica until its log has opened, since a stray directory may have its name.
    owns_dir: bool,
    /// An index into `log.dirs`.
    log_dir: usize,
    config: Arc<TopicConfig>,
    state: Arc<Partition>,
    min_isr: usize,
    storage: storage::Storage,
    role: Role,
    high_watermark: Offset,
    /// Producers' batches that have no offsets yet. They may come before the leader's role begins.
    queue: VecDeque<QueuedAppend>,
    /// Look-ups and deletions that came before the leader's role began.
    early_requests: Vec<(ReplyTo, PartitionRequest)>,
    watches: BTreeMap<Address, read::Watch>,
    /// The log end offset, high watermark and log start offset that watches were last told of.
    announced: Option<(Offset, Offset, Offset)>,
    /// When followers' watches must be told of a high watermark that no records have brought them.
    tell_followers_at: Option<Millis>,
    /// The bytes that this shard's own connections have read since the replica's work was counted.
    read_bytes: usize,
    consumed: Option<Consumed>,
    shares: Option<Box<share::SharePartitions>>,
    tiering: Option<Box<tiering::Tiering>>,
    compacting: Option<cleanup::Compacting>,
    inquiry: Option<Box<expiry::Inquiry>>,
    /// How far another replica needs this log to be compacted.
    compaction_wanted_to: Offset,
    /// How far each replica that a reassignment is adding has got.
    backlogs: Vec<(NodeId, Backlog)>,
    /// The copy in another log directory, while the replica is moving there.
    future: Option<Box<future::FutureReplica>>,
    scrubbing: scrub::Scrubbing,
    repairs: Option<Box<repair::Repairs>>,
    /// When `flush.ms` runs out for the oldest unsynced write.
    flush_at: Option<Millis>,
    sync_clock: SyncClock,
    late_io: overdue::LateIo,
    /// When a consumer's read that waits for the disk or for the log is next due an answer.
    answer_reads_at: Option<Millis>,
    /// How many of the shard's entries of producer state are this log's.
    producer_entries: usize,
    next_producer_expiry_ms: Millis,
    /// The partition epoch in which the controller was last told that a write failed.
    reported_unwritable: Option<i32>,
    /// The leader epoch in which the controller was last told that the log has a later one.
    reported_later_epoch: Option<LeaderEpoch>,
    /// How many jobs are on worker threads. A log with a job is neither truncated nor removed.
    jobs: u32,
    is_preparing: bool,
    checkpoint: storage::CheckpointState,
    checkpoint_retry_at: Millis,
    stores_coordinators: bool,
    /// The replica is no longer assigned to this node, or the node is stopping.
    is_leaving: bool,
}

enum Role {
    /// There is no leader, or the log is not ready for the role that the metadata gives it.
    None,
    Leader(Box<Leader>),
    Follower(Follower),
}

impl Role {
    /// For the steps of an append, which only a leader reaches.
    fn expect_leader(&mut self) -> &mut Leader {
        let Self::Leader(leader) = self else { unreachable!("only a leader takes produces") };
        leader
    }
}

impl Replica {
    fn new(slot: Slot, id: PartitionId, dir: Arc<Path>, ctx: &Context) -> Self {
        let (config, state, min_isr) = Self::assignment(id, &ctx.view);
        Self {
            slot,
            id,
            log_dir: ctx.node.log_dir_of(&dir),
            dir,
            owns_dir: false,
            stores_coordinators: CoordinatorType::stored_in(&ctx.view.by_id[&id.topic].topic.name)
                .is_some(),
            config,
            state,
            min_isr,
            storage: storage::Storage::Closed { retry_at: None },
            role: Role::None,
            high_watermark: Offset(0),
            queue: VecDeque::new(),
            watches: BTreeMap::new(),
            announced: None,
            tell_followers_at: None,
            read_bytes: 0,
            consumed: None,
            shares: None,
            tiering: None,
            compacting: None,
            inquiry: None,
            compaction_wanted_to: Offset(0),
            backlogs: Vec::new(),
            future: None,
            scrubbing: Default::default(),
            repairs: None,
            checkpoint_retry_at: 0,
            early_requests: Vec::new(),
            flush_at: None,
            sync_clock: Default::default(),
            late_io: Default::default(),
            answer_reads_at: None,
            producer_entries: 0,
            next_producer_expiry_ms: 0,
            reported_unwritable: None,
            reported_later_epoch: None,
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

    /// `<topic>-<index>`, for log lines.
    fn name(&self) -> impl std::fmt::Display + '_ {
        self.dir.file_name().unwrap_or_default().display()
    }

    fn log(&self) -> Option<&Log> {
        self.storage.log()
    }

    /// Takes the partition's state from a new view. A role ends at once. The next role begins in
    /// [`advance`](Self::advance), when no write is in flight.
    fn update(&mut self, ctx: &mut Context) {
        let before = self.state.clone();
        (self.config, self.state, self.min_isr) = Self::assignment(self.id, &ctx.view);
        self.count_change(&before, ctx);
        self.backlogs = Vec::new();
        if self.state.leader != before.leader {
            self.retry_repairs_now();
        }
        // A link's leader starts afresh in each epoch, since a new one may change what it is to do.
        let restarts = self.state.leader_epoch != before.leader_epoch
            && (before.active_link().is_some() || before.link != self.state.link);
        match (&mut self.role, self.storage.end()) {
            (Role::Leader(leader), Some(end))
                if leader.isr.continues_in(&self.state) && !restarts =>
            {
                leader.isr.update(&self.state, self.min_isr, end, ctx.now.steady_ms);
                self.announced = None;
                for node in before
                    .isr
                    .iter()
                    .filter(|node| !self.state.isr.contains(node))
                    .collect::<Vec<_>>()
                {
                    self.end_watches_of(*node, ctx);
                }
            }
            (Role::Follower(follower), _) if follower.continues_in(&self.state) => {}
            (Role::None, _) if self.state.leader == Some(ctx.me()) => {}
            _ => self.step_down(ErrorCode::NotLeaderOrFollower, ctx),
        }
    }

    /// Each change is counted by the leader alone, so that the nodes' counts add up.
    fn count_change(&self, before: &Partition, ctx: &mut Context) {
        let (me, after, events) = (ctx.me(), &*self.state, &mut ctx.counts.events);
        if after.leader != Some(me) {
            return;
        }
        if before.leader != Some(me) {
            let was_safe = before.isr.contains(&me)
                || before.elr.contains(&me)
                || before.last_known_elr.contains(&me);
            events.elections += 1;
            events.unclean_elections +=
                u64::from(!was_safe && before.partition_epoch + 1 == after.partition_epoch);
        }
        events.isr_shrinks += u64::from(before.isr.iter().any(|node| !after.isr.contains(node)));
        let has_joined = |node: &NodeId| *node != me && !before.isr.contains(node);
        events.isr_expansions += u64::from(after.isr.iter().any(has_joined));
    }

    /// Ends the present role, and rejects every request that waits with `code`, the oldest first.
    fn step_down(&mut self, code: ErrorCode, ctx: &mut Context) {
        self.storage.log_mut().into_iter().for_each(|log| log.keep_in_memory_from(None));
        self.reject_replicating(|_| true, code, ctx);
        self.reject_unwritten(code, ctx);
        self.end_shares(code, ctx);
        self.forget_history();
        let deletions = match std::mem::replace(&mut self.role, Role::None) {
            Role::Leader(leader) => leader.deletions,
            _ => Vec::new(),
        };
        for watch in std::mem::take(&mut self.watches).into_values() {
            ctx.out.respond(watch.reply_to, ShardResponse::Fetched(Fetched::error(code)));
        }
        let early = self.early_requests.drain(..).map(|(reply_to, _)| reply_to);
        for reply_to in deletions.iter().map(|deletion| deletion.reply_to).chain(early) {
            ctx.out.respond(reply_to, ShardResponse::query_error(code));
        }
    }

    fn take_role(&mut self, ctx: &mut Context) {
        let Some(log) = self.storage.log().filter(|log| !log.is_writing()) else { return };
        let (stored, epoch) = (log.epochs().latest(), self.state.leader_epoch);
        match self.state.leader {
            Some(node) if node == ctx.me() && stored > epoch => self.await_later_epoch(stored, ctx),
            Some(node)
                if node == ctx.me()
                    && let Some(offset) = self.link_boundary(log) =>
            {
                self.end_log_at(offset, ctx);
            }
            Some(node) if node == ctx.me() && self.is_behind_bucket(log) => {
                self.restart_after_bucket(ctx);
            }
            Some(node) if node == ctx.me() => {
                let now_ms = ctx.now.steady_ms;
                let isr = IsrTracker::new(node, &self.state, self.min_isr, log.end(), now_ms);
                let leader = Leader::new(isr, self.link_work());
                (self.role, self.announced) = (Role::Leader(Box::new(leader)), None);
            }
            Some(node) => {
                self.role = Role::Follower(Follower::new(node, self.state.leader_epoch));
            }
            None => {}
        }
    }

    /// Asks the controller for a later leader epoch, because the log has reached `stored`, beyond
    /// the metadata's epoch. Followers and recovery would both reject batches whose epoch goes
    /// back.
    fn await_later_epoch(&mut self, stored: LeaderEpoch, ctx: &mut Context) {
        let epoch = self.state.leader_epoch;
        if self.reported_later_epoch.replace(epoch) != Some(epoch) {
            tracing::warn!(
                "{} has records of leader epoch {stored}, and the metadata is at {epoch}, as if \
                 restored from an older copy. It waits for a later epoch; at feature level 1, run \
                 `penstock cluster upgrade` and restart this node",
                self.name()
            );
            ctx.for_controller.later_epochs.push((self.id, stored));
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

    /// Takes a request. Returns true if the replica then needs to [`advance`](Self::advance).
    fn handle(&mut self, reply_to: ReplyTo, request: PartitionRequest, ctx: &mut Context) -> bool {
        let result = match request {
            PartitionRequest::Append(append) => {
                self.append(reply_to, append, ctx);
                return true;
            }
            PartitionRequest::Read(read) => return self.read(reply_to, read, ctx),
            PartitionRequest::Unwatch => {
                self.watches.remove(&reply_to.address);
                return false;
            }
            PartitionRequest::Share(member, request) => {
                self.share_request(reply_to, member, request, ctx);
                return true;
            }
            PartitionRequest::Reverify(offset) => {
                self.storage.log_mut().into_iter().for_each(|log| log.mark_unverified(offset));
                return true;
            }
            PartitionRequest::Offset(query) => self.look_up(reply_to, query, ctx),
            PartitionRequest::DeleteRecords { offset, deadline_ms } => {
                self.delete_records(reply_to, offset, deadline_ms, ctx).map(|()| None)
            }
            PartitionRequest::DescribeLog if self.is_switching() => {
                self.early_requests.push((reply_to, request));
                Ok(None)
            }
            PartitionRequest::AlterLogDir(wanted) => {
                self.alter_log_dir(wanted, ctx).map(|()| Some(QueryResult::Done))
            }
            PartitionRequest::DescribeLog => self.describe_log(ctx).map(Some),
            PartitionRequest::DescribeProducers => {
                let log = self.log().ok_or(ErrorCode::NotLeaderOrFollower);
                log.map(|log| Some(QueryResult::Producers(transactional::producers(log))))
            }
            PartitionRequest::History(epoch, offset) => {
                self.check_leader(epoch, ctx.me()).and_then(|()| {
                    let log = self.log().ok_or(ErrorCode::NotLeaderOrFollower)?;
                    Ok(Some(QueryResult::History(Box::new(log.history_below(offset)))))
                })
            }
            PartitionRequest::Repair(request) => self.serve_repair(reply_to, request, ctx),
        };
        if let Some(outcome) = result.transpose() {
            ctx.out.respond(reply_to, ShardResponse::Query(outcome));
        }
        true
    }

    fn describe_log(&self, ctx: &Context) -> Result<QueryResult, ErrorCode> {
        let log = self.log().ok_or(ErrorCode::KafkaStorageError)?;
        let damaged = log.damage().map(|damage| damage.offsets.clone()).collect();
        Ok(QueryResult::Log {
            log_dir: self.log_dir,
            bytes: log.size(),
            lag: self.lag(log),
            damaged,
            future: self.describe_future(log),
            fetch_failure: self
                .fetch_state(ctx)
                .and_then(|it| ctx.fetch_failures.get(&it.0).cloned()),
            remote: self.describe_remote(log),
            link: self.describe_link(log, ctx.now).map(Box::new),
        })
    }

    pub fn stats(&self, now: Now) -> Option<PartitionStats> {
        let log = self.log()?;
        Some(PartitionStats {
            id: self.id,
            dir: self.dir.clone(),
            is_leader: matches!(self.role, Role::Leader(_)),
            segments: log.segment_stats(),
            consumed: self.consumed,
            remote: self.describe_remote(log),
            link: self.state.active_link().and_then(|_| self.describe_link(log, now)),
            open: log.transactions().open().map(|(producer, open)| (producer, *open)).collect(),
            unstable_records: self.high_watermark - self.visible_end(IsolationLevel::ReadCommitted),
        })
    }

    fn advance(&mut self, ctx: &mut Context) {
        self.storage.log_mut().into_iter().for_each(|log| log.set_level(ctx.view.image.level));
        self.start_checkpoint(ctx);
        if self.is_leaving || self.storage.has_failed() {
            self.recount_producers(ctx);
            return self.advance_cleanup(ctx);
        }
        if matches!(self.role, Role::None) {
            self.take_role(ctx);
        }
        self.advance_follower(ctx);
        self.follow_remote_start();
        self.advance_link(ctx);
        self.advance_cleanup(ctx);
        self.advance_repair(ctx);
        self.advance_future(ctx);
        self.advance_late_io(ctx);
        self.start_write(ctx);
        self.offer_to_link(ctx);
        self.advance_leader(ctx);
        self.advance_tiering(ctx);
        self.advance_shares(ctx);
        self.answer_waiting_reads(ctx);
        self.count_producers(ctx);
        if let Some(log) = self.storage.log_mut() {
            log.on_high_watermark(self.high_watermark);
        }
    }

    /// When the replica next needs to advance, if nothing happens to it before.
    fn next_deadline(&self, ctx: &Context) -> Option<Millis> {
        let now_ms = ctx.now.steady_ms;
        let role = match (&self.role, self.log()) {
            (Role::Leader(leader), Some(log)) => {
                let is_idle = leader.replicating.is_empty()
                    && leader.deletions.is_empty()
                    && leader.isr.is_idle(ctx.leader_context(log));
                (!is_idle).then_some(now_ms + LEADER_CHECK_MS)
            }
            (Role::Follower(follower), _) => Some(follower.paused_until),
            _ => None,
        };
        let times = [role, self.flush_at, Some(self.checkpoint_retry_at), self.storage.retry_at()];
        let times = times
            .into_iter()
            .chain([
                self.tell_followers_at,
                self.answer_reads_at,
                self.shares.as_ref().and_then(|shares| shares.due_ms),
                self.tiering_deadline(),
                self.link_deadline(),
                self.scrub_deadline(),
                self.repair_deadline(),
                self.future_deadline(),
            ])
            .chain(self.late_io.deadlines())
            .flatten();
        times.filter(|time| *time > now_ms).min()
    }

    /// True if no job and no write is in flight.
    fn is_idle(&self) -> bool {
        self.jobs == 0 && !self.log().is_some_and(Log::is_writing)
    }

    /// Frees the memory of empty queues, and returns false if any batch is still queued.
    fn shrink_queues(&mut self) -> bool {
        match &mut self.role {
            Role::Leader(leader) => {
                leader.writing.shrink_to_fit();
                leader.replicating.shrink_to_fit();
            }
            Role::Follower(follower) if follower.queue.is_empty() => follower.queue.shrink_to_fit(),
            Role::Follower(_) => return false,
            Role::None => {}
        }
        self.queue.shrink_to_fit();
        self.queue.is_empty()
    }
}
