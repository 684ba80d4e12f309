//! A replica in the leader role, and a produce's way through it: queued, checked, written, and
//! acknowledged once the write or the high watermark has passed it.
//!
//! Sequences are checked and offsets assigned only as a write is put together, so a failed write
//! has only its own batches to take back. A follower's batches share the write path.

use std::collections::{BTreeMap, VecDeque};

use penstock_core::batch::{Header, Marker, Sequenced};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, Offset, ProducerId};
use penstock_protocol::TopicKey;
use penstock_replication::IsrTracker;
use penstock_storage::StorageError;
use penstock_storage::log::{Write, WriteError};
use penstock_storage::producers::SequenceCheck;

use super::cleanup::PendingDeletion;
use super::link::LinkWork;
use super::repair::{is_lost, lost_batch};
use super::transactional::{
    AppendCheck, MarkerCheck, Verifying, check_append, check_marker, transactional_epoch,
};
use super::{Replica, Role};
use crate::context::Context;
use crate::message::{Append, Appended, Pool, ReplicaJobResult, ReplyTo, ShardResponse};
use crate::metrics::AppendTimings;

/// How long to wait before proposing again an ISR change that the controller did not apply.
const ISR_RESEND_MS: Millis = 200;
/// Batches stay in memory for the followers until a check finds the high watermark stuck this long.
const KEEP_IN_MEMORY_MS: Millis = 50;
/// How long a log whose write has failed waits before it tries to flush again.
const FLUSH_RETRY_MS: Millis = 1000;

/// The state that only a leader has. Every request in it is rejected when the leadership ends.
pub(super) struct Leader {
    pub isr: IsrTracker,
    /// Each producer's batches that wait for its transaction coordinator.
    pub verifying: BTreeMap<ProducerId, Verifying>,
    /// Produces that wait for the write in flight.
    pub writing: Vec<PendingProduce>,
    /// Produces that wait for the high watermark, in the order of their end offsets.
    pub replicating: VecDeque<PendingProduce>,
    pub deletions: Vec<PendingDeletion>,
    pub link: Option<LinkWork>,
    /// When the high watermark last rose or stood at the log's end.
    progress_ms: Millis,
}

/// A batch that has no offset yet.
pub(super) struct QueuedAppend {
    pub reply_to: ReplyTo,
    pub append: Append,
    timings: AppendTimings,
}

/// A batch that has its offsets, and has yet to be acknowledged.
pub(super) struct PendingProduce {
    pub reply_to: ReplyTo,
    pub appended: Appended,
    end: Offset,
    deadline_ms: Option<Millis>,
    sequenced: Option<Sequenced>,
    waits_for_isr: bool,
}

impl Leader {
    pub fn new(isr: IsrTracker, link: Option<LinkWork>) -> Self {
        let (verifying, writing, replicating, deletions) = Default::default();
        Self { isr, verifying, writing, replicating, deletions, link, progress_ms: 0 }
    }
}

impl PendingProduce {
    fn acknowledge(mut self, ctx: &mut Context) {
        self.appended.timings.answered = ctx.now_us;
        ctx.out.respond(self.reply_to, ShardResponse::Appended(Ok(self.appended)));
    }
}

impl Replica {
    /// Queues a batch. A replica that the metadata names as leader takes batches even while its log
    /// is still opening.
    pub(super) fn append(&mut self, reply_to: ReplyTo, append: Append, ctx: &mut Context) {
        if let Err(code) = self.check_leader(LeaderEpoch::NONE, ctx.me()) {
            return self.reject(reply_to, append.batch.header.sequenced(), code, ctx);
        }
        if self.state.active_link().is_some() {
            return self.refuse_append(reply_to, &append, ctx);
        }
        let timings = AppendTimings {
            is_remote: reply_to.address.shard != ctx.out.shard,
            taken: ctx.now_us,
            syncing: self.sync_clock.read(ctx.now_us),
            ..AppendTimings::default()
        };
        self.queue.push_back(QueuedAppend { reply_to, append, timings });
    }

    /// The header of the next batch to write, with the offset and epoch that it will have: a
    /// producer's batch on a leader, and a fetched one on a follower or on a link's leader.
    fn next_header(&self) -> Option<Header> {
        match &self.role {
            Role::Leader(leader) => {
                let Some(queued) = self.queue.front() else {
                    return leader.next_copied(self.log()?, self.high_watermark);
                };
                let mut header = queued.append.batch.header;
                header.assign(self.log()?.assigned_end(), self.state.leader_epoch);
                Some(header)
            }
            Role::Follower(follower) => follower.queue.front().map(|batch| batch.header),
            Role::None => None,
        }
    }

    /// Puts every queued batch that fits the active segment into one write, unless one is in flight.
    pub(super) fn start_write(&mut self, ctx: &mut Context) {
        let Some(log) = self.storage.log().filter(|log| !log.is_writing()) else { return };
        let flush = self.flush_at.is_some_and(|due| due <= ctx.now.steady_ms);
        let (next, wall_ms) = (self.next_header(), ctx.now.wall_ms);
        if self.is_preparing || (next.is_none() && !flush && !log.needs_prepare()) {
            return;
        }
        if self.is_checkpoint_syncing() && log.may_sync(&self.config, flush) {
            return;
        }
        if let Some(work) = log.prepare(next.as_ref(), &self.config, flush, wall_ms) {
            self.is_preparing = true;
            return self.run(Pool::Urgent, ctx, move || ReplicaJobResult::Prepared(work.run()));
        }
        let (mut is_first, mut awaits_space) = (true, false);
        while let Some(next) = self.next_header() {
            let log = self.storage.log_mut().expect("the log is open");
            if !std::mem::take(&mut is_first) && !log.has_room(&next, &self.config, wall_ms) {
                break;
            }
            let is_privileged = self.stores_coordinators || next.is_control();
            match ctx.take_space((self.log_dir, self.slot), next.size(), is_privileged) {
                Ok(true) => {}
                Err(error) if !log.is_writing() => return self.write_failed(&error, ctx),
                // The staged batches go ahead, and the rest wait or are rejected after that write.
                _ => {
                    awaits_space = true;
                    break;
                }
            }
            if let Role::Follower(follower) = &mut self.role {
                log.stage(follower.queue.pop_front().expect("it has one"), &self.config, wall_ms);
            } else if let Some(queued) = self.queue.pop_front() {
                self.stage(queued, ctx);
            } else if let Some(batch) = self.role.expect_leader().take_copied() {
                ctx.counts.events.linked_bytes += batch.size() as u64;
                log.stage(batch, &self.config, wall_ms);
            }
        }
        let log = self.storage.log_mut().expect("the log is open");
        self.flush_at.take_if(|_| flush);
        match log.begin_write(&self.config, flush) {
            Some(mut write) => {
                write.is_beside_sync = self.is_checkpoint_syncing();
                if flush && write.size() == 0 {
                    self.sync_clock.start(ctx.now_us);
                }
                self.write_began(ctx);
                ctx.out.writes.push((self.slot, self.log_dir, write));
            }
            // Every batch so far was rejected or a duplicate, and the next needs a new segment.
            None if !is_first && !awaits_space && self.next_header().is_some() => {
                self.start_write(ctx)
            }
            None => {}
        }
    }

    /// Checks that an append could be accepted now.
    pub(super) fn check_writable(
        &self,
        waits_for_isr: bool,
        ctx: &Context,
    ) -> Result<(), ErrorCode> {
        let Role::Leader(leader) = &self.role else { return Err(ErrorCode::NotLeaderOrFollower) };
        // Without word from the controller and from an in-sync follower, this leader has probably
        // been replaced, and its successor would truncate whatever it accepted now.
        let is_silent =
            |node: &_| *node != ctx.me() && ctx.node.is_follower_silent(*node, ctx.now.steady_ms);
        if ctx.view.status.controller_silent && self.state.isr.iter().any(is_silent) {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        if waits_for_isr && !leader.isr.has_min_isr() {
            return Err(ErrorCode::NotEnoughReplicas);
        }
        Ok(())
    }

    /// Checks a producer's batch, assigns its offsets, and adds it to the write being put together.
    fn stage(&mut self, queued: QueuedAppend, ctx: &mut Context) {
        let QueuedAppend { reply_to, timings, .. } = queued;
        let Append { waits_for_isr, deadline_ms, earlier_rejection, is_txn_v2, .. } = queued.append;
        let (header, now_ms) = (queued.append.batch.header, ctx.now.steady_ms);
        let (sequenced, leader) = (header.sequenced(), self.role.expect_leader());
        if let Some(verifying) = sequenced.and_then(|it| leader.verifying.get_mut(&it.producer)) {
            return verifying.held.push(queued);
        }
        // Java's producer sends its next batch to a new leader while its first is still on the way
        // to the old one. If that next batch landed, the first never could. So a new leader rejects
        // unknown producers that start above sequence 0, for longer than their request timeout.
        let is_new =
            leader.isr.took_over_within(2 * ctx.node.config.replica_lag_time_max_ms, now_ms);
        // If records have been deleted, this replica may never have seen an idle producer's. A
        // producer retries a batch only once the earlier ones are settled, so its retry is taken.
        let may_be_idle = is_new
            && self.log().is_some_and(|log| log.start() > Offset(0))
            && !is_removed(Rule::IdleProducer);
        let is_retry = |batch| {
            ctx.partition_rejections.is_retry(&TopicKey::Id(self.id.topic), self.id.index, &batch)
        };
        // A batch that is back from verification has passed this check already.
        let is_verified = queued.append.verification.as_ref().is_some_and(|it| it.serial.is_some());
        let is_suspicious =
            is_new && !(may_be_idle && (is_verified || sequenced.is_some_and(is_retry)));
        let earlier = sequenced.and_then(|batch| {
            let (topic, rejections) = (TopicKey::Id(self.id.topic), &mut ctx.partition_rejections);
            rejections
                .earlier_rejection(&topic, self.id.index, &batch, now_ms)
                .or(earlier_rejection)
        });
        if let Err(code) = self.check_writable(waits_for_isr && deadline_ms.is_some(), ctx) {
            return self.reject(reply_to, sequenced, code, ctx);
        }
        if sequenced.is_some() && self.producer_state_awaits_repair() {
            self.give_up_leadership(ctx);
            return self.reject(reply_to, sequenced, ErrorCode::KafkaStorageError, ctx);
        }
        let is_unknown = |batch: Sequenced| {
            self.log().is_some_and(|log| log.producers().get(batch.producer).is_none())
        };
        if sequenced.is_some_and(is_unknown)
            && let Err(error) = self.admit_producer(ctx)
        {
            return reject_append(self.id, reply_to, sequenced, error, ctx);
        }
        let log = self.storage.log_mut().expect("a leader's log is open");
        let expired_before = ctx.now.wall_ms - ctx.node.config.producer_id_expiration_ms;
        let check = sequenced.map(|batch| match transactional_epoch(log, batch.producer) {
            Some(epoch) if batch.epoch < epoch => (SequenceCheck::Fenced { epoch }, batch),
            _ => (log.producers().check(&batch, expired_before), batch),
        });
        let marker = Marker::read(&header, &queued.append.batch.records);
        let fail = |error, ctx: &mut Context| {
            ctx.out.respond(reply_to, ShardResponse::Appended(Err(error)))
        };
        let (base_offset, records, timestamp) =
            match (check, marker.map(|it| check_marker(log, &it, is_txn_v2))) {
                (Some((SequenceCheck::Duplicate(original), _)), _) => {
                    if is_lost(&self.repairs, original.base_offset) {
                        return fail(lost_batch(), ctx);
                    }
                    (original.base_offset, original.records, original.max_timestamp)
                }
                (Some((SequenceCheck::UnknownProducer, Sequenced { producer, .. })), _)
                    if is_suspicious =>
                {
                    let cause = format!(
                        "the first batch of producer {producer} has yet to reach this new leader"
                    );
                    let error = ErrorCode::NotLeaderOrFollower.because(cause);
                    let retried = sequenced.filter(|_| may_be_idle);
                    return reject_append(self.id, reply_to, retried, error, ctx);
                }
                // In transactions v2 a transaction starts at sequence 0, so no idle producer resumes.
                (
                    Some((SequenceCheck::UnknownProducer | SequenceCheck::ExpiredProducer, batch)),
                    _,
                ) if is_txn_v2 && log.transactions().open_by(batch.producer).is_none() => {
                    let check = SequenceCheck::OutOfOrder { expected: 0 };
                    return fail(sequence_error(check, &batch, earlier).expect("it is one"), ctx);
                }
                (Some((check, batch)), _)
                    if let Some(error) = sequence_error(check, &batch, earlier) =>
                {
                    return fail(error, ctx);
                }
                (None, Some(MarkerCheck::Reject(error))) => return fail(error, ctx),
                (None, Some(MarkerCheck::AwaitCommit(end))) => (end, 0, -1),
                _ => {
                    match sequenced.map(|_| check_append(log, &queued.append, ctx)) {
                        None | Some(AppendCheck::Write) => {}
                        Some(AppendCheck::Verify) => return self.verify(queued, ctx),
                        Some(AppendCheck::Reject(error)) => return fail(error, ctx),
                        Some(AppendCheck::Retry) => {
                            return self.reject_unverified(reply_to, sequenced, ctx);
                        }
                    }
                    let mut batch = queued.append.batch;
                    if self.config.batch.log_append_time {
                        batch.set_log_append_time(ctx.now.wall_ms);
                    }
                    batch.header.assign(log.assigned_end(), self.state.leader_epoch);
                    let header = batch.header;
                    log.stage(batch, &self.config, ctx.now.wall_ms);
                    let counts = ctx.counts.topic(self.id.topic);
                    counts.produced_bytes += header.size() as u64;
                    counts.produced_records += header.record_count() as u64;
                    (header.base_offset(), header.record_count(), header.max_timestamp())
                }
            };
        let log_append_time = if self.config.batch.log_append_time { timestamp } else { -1 };
        let log = self.log().expect("a leader's log is open");
        let (log_start, log_end) = (self.log_start(log), log.end());
        let appended = Appended { base_offset, log_append_time, log_start, timings };
        let end = base_offset + records.into();
        let produce =
            PendingProduce { reply_to, appended, end, deadline_ms, sequenced, waits_for_isr };
        match end > log_end {
            true => self.role.expect_leader().writing.push(produce),
            false => self.produce_written(produce, ctx),
        }
    }

    /// Takes the outcome of the log's write.
    pub fn written(&mut self, write: Write, outcome: Result<(), WriteError>, ctx: &mut Context) {
        self.write_ended(ctx);
        let log = self.storage.log_mut().expect("a log stays open while it is written");
        let (old_end, now_ms) = (log.end(), ctx.now.steady_ms);
        self.sync_clock.stop(ctx.now_us);
        if let Err(error) = log.end_write(write, outcome) {
            return self.write_failed(&error, ctx);
        }
        if log.synced_end() == log.end() {
            self.flush_at = None;
        } else if self.flush_at.is_none() && self.config.flush_ms < i64::MAX {
            self.flush_at = Some(now_ms.saturating_add(self.config.flush_ms as u64));
        }
        if let Role::Leader(leader) = &mut self.role {
            leader.isr.appended(old_end, now_ms);
            let mut writing = std::mem::take(&mut leader.writing);
            writing.drain(..).for_each(|produce| self.produce_written(produce, ctx));
            self.role.expect_leader().writing = writing;
        }
    }

    /// Acknowledges a written batch or, under `acks=all`, has it wait for the high watermark.
    fn produce_written(&mut self, mut produce: PendingProduce, ctx: &mut Context) {
        let timings = &mut produce.appended.timings;
        timings.written = ctx.now_us;
        timings.syncing = self.sync_clock.read(ctx.now_us).saturating_sub(timings.syncing);
        if produce.waits_for_isr {
            let replicating = &mut self.role.expect_leader().replicating;
            replicating.insert(replicating.partition_point(|it| it.end <= produce.end), produce);
        } else {
            produce.acknowledge(ctx);
        }
    }

    /// Raises the high watermark, and has the log keep the batches above it in memory while the
    /// followers make progress. Consumers read below it, so their records leave by zero-copy.
    pub(super) fn raise_high_watermark(&mut self, ctx: &Context) {
        let (Role::Leader(leader), Some(log)) = (&mut self.role, self.storage.log_mut()) else {
            return;
        };
        let (before, now_ms) = (self.high_watermark, ctx.now.steady_ms);
        let replicated = leader.isr.replicated_end(ctx.leader_context(log));
        self.high_watermark = before.max(replicated.unwrap_or(before));
        if self.high_watermark > before || self.high_watermark == log.end() {
            leader.progress_ms = now_ms;
        }
        let is_wanted = self.state.isr.len() >= self.min_isr.max(2)
            && now_ms < leader.progress_ms + KEEP_IN_MEMORY_MS
            && ctx.pressure.has_memory_to_spare;
        log.keep_in_memory_from(is_wanted.then_some(self.high_watermark));
    }

    /// Raises the high watermark, proposes any ISR change, and answers the requests that waited.
    pub(super) fn advance_leader(&mut self, ctx: &mut Context) {
        self.raise_high_watermark(ctx);
        let (Role::Leader(leader), Some(log)) = (&mut self.role, self.storage.log()) else {
            return;
        };
        let own_epoch = ctx.view.status.broker_epoch.expect("only a registered node has replicas");
        let high_watermark = self.high_watermark;
        let change =
            leader.isr.propose(self.id, own_epoch, high_watermark, ctx.leader_context(log));
        ctx.for_controller.isr_changes.extend(change);
        while let Some(mut produce) = leader.replicating.pop_front_if(|it| it.end <= high_watermark)
        {
            if self.state.replicas.len() == 1 {
                // With one replica the wait was for this turn's other writes, not for replication.
                produce.appended.timings.written = ctx.now_us;
            }
            produce.acknowledge(ctx);
        }
        if !leader.isr.has_min_isr() {
            self.reject_replicating(
                |deadline| deadline.is_some(),
                ErrorCode::NotEnoughReplicasAfterAppend,
                ctx,
            );
        }
        self.wake_readers(ctx);
        self.complete_deletions(ctx);
    }

    pub fn isr_answered(&mut self, partition_epoch: i32, ctx: &Context) {
        if let Role::Leader(leader) = &mut self.role {
            leader.isr.answered(partition_epoch, ctx.now.steady_ms + ISR_RESEND_MS);
        }
    }

    /// Rejects the produces that wait for the high watermark and whose deadline `is_over`. Their
    /// batches stay in the log.
    pub(super) fn reject_replicating(
        &mut self,
        is_over: impl Fn(Option<Millis>) -> bool,
        code: ErrorCode,
        ctx: &mut Context,
    ) {
        let Role::Leader(leader) = &mut self.role else { return };
        let all = std::mem::take(&mut leader.replicating).into_iter();
        let expired: VecDeque<_>;
        (expired, leader.replicating) = all.partition(|produce| is_over(produce.deadline_ms));
        expired.iter().for_each(|it| self.reject(it.reply_to, it.sequenced, code, ctx));
    }

    /// Rejects the failed write's batches and every batch behind them, so that none overtakes.
    pub(super) fn write_failed(&mut self, error: &StorageError, ctx: &mut Context) {
        ctx.storage_failed(error);
        self.reject_unwritten(ErrorCode::KafkaStorageError, ctx);
        self.report_unwritable(ctx);
        self.restart_copying(error, ctx);
        self.flush_at = self.flush_at.map(|due| due.max(ctx.now.steady_ms + FLUSH_RETRY_MS));
        if let Role::Follower(follower) = &mut self.role {
            follower.queue.clear();
            follower.back_off(&ctx.node.config, ctx.now.steady_ms);
        }
    }

    /// Tells the controller once for each partition epoch, so a replica that has rejoined the ISR
    /// and still cannot write leaves it again.
    pub(super) fn report_unwritable(&mut self, ctx: &mut Context) {
        let epoch = Some(self.state.partition_epoch);
        if self.is_one_of_several_in_sync(ctx)
            && std::mem::replace(&mut self.reported_unwritable, epoch) != epoch
        {
            ctx.for_controller.unwritable.push(self.id);
        }
    }

    /// Rejects every produce that is not in the log yet, the oldest first.
    pub(super) fn reject_unwritten(&mut self, code: ErrorCode, ctx: &mut Context) {
        let (writing, verifying) = match &mut self.role {
            Role::Leader(it) => {
                (std::mem::take(&mut it.writing), std::mem::take(&mut it.verifying))
            }
            _ => Default::default(),
        };
        writing.iter().for_each(|it| self.reject(it.reply_to, it.sequenced, code, ctx));
        let held = verifying.into_values().flat_map(|verifying| verifying.held);
        for QueuedAppend { reply_to, append, .. } in held.chain(std::mem::take(&mut self.queue)) {
            self.reject(reply_to, append.batch.header.sequenced(), code, ctx);
        }
    }

    /// Rejects the batches that wait for a hung disk. Those without a deadline stay, since a
    /// coordinator must not take a write for failed that may yet reach the log.
    pub(super) fn reject_unwritten_produces(&mut self, ctx: &mut Context) {
        let mut rejected = Vec::new();
        if let Role::Leader(leader) = &mut self.role {
            let writing = leader.writing.extract_if(.., |it| it.deadline_ms.is_some());
            rejected.extend(writing.map(|it| (it.reply_to, it.sequenced)));
        }
        self.queue.retain(|QueuedAppend { reply_to, append, .. }| {
            rejected
                .extend(append.deadline_ms.map(|_| (*reply_to, append.batch.header.sequenced())));
            append.deadline_ms.is_none()
        });
        for (reply_to, sequenced) in rejected {
            self.reject(reply_to, sequenced, ErrorCode::KafkaStorageError, ctx);
        }
    }

    /// Rejects a batch with an error that its producer will retry.
    fn reject(
        &self,
        reply_to: ReplyTo,
        sequenced: Option<Sequenced>,
        code: ErrorCode,
        ctx: &mut Context,
    ) {
        let (name, isr, min_isr) = (self.name(), self.state.isr.len(), self.min_isr);
        let cause = match code {
            ErrorCode::NotEnoughReplicas | ErrorCode::NotEnoughReplicasAfterAppend => {
                format!("{name} has {isr} in-sync replicas, and min.insync.replicas asks {min_isr}")
            }
            ErrorCode::RequestTimedOut => {
                format!("the followers of {name} did not fetch it in time")
            }
            ErrorCode::KafkaStorageError => format!("{name} cannot be written; see the node's log"),
            ErrorCode::UnknownTopicOrPartition => format!("{name} has been deleted"),
            _ => format!("node {} does not lead {name}", ctx.me()),
        };
        reject_append(self.id, reply_to, sequenced, code.because(cause), ctx);
    }
}

/// Rejects a batch that its producer will retry, and records that, so that the producer's later
/// batches cannot overtake the retry.
pub(super) fn reject_append(
    id: penstock_core::PartitionId,
    reply_to: ReplyTo,
    sequenced: Option<Sequenced>,
    error: ApiError,
    ctx: &mut Context,
) {
    if let Some(batch) = sequenced {
        let (topic, now_ms) = (TopicKey::Id(id.topic), ctx.now.steady_ms);
        ctx.partition_rejections.record(&topic, id.index, &batch, error.code, now_ms);
    }
    ctx.out.respond(reply_to, ShardResponse::Appended(Err(error)));
}

/// `earlier` is the error of the producer's earlier batch, if that batch has yet to be retried.
fn sequence_error(
    check: SequenceCheck,
    batch: &Sequenced,
    earlier: Option<ErrorCode>,
) -> Option<ApiError> {
    use SequenceCheck::*;
    let Sequenced { producer, first, .. } = batch;
    match (check, earlier) {
        (ExpiredProducer | UnknownProducer | OutOfOrder { .. }, Some(code)) => {
            Some(code.because(format!(
                "an earlier batch of producer {producer} was refused, and must be sent again first"
            )))
        }
        (OutOfOrder { expected }, None) => {
            Some(ErrorCode::OutOfOrderSequenceNumber.because(format!(
                "producer {producer} sent sequence {first}, and {expected} is next"
            )))
        }
        (Fenced { epoch }, _) => Some(ErrorCode::InvalidProducerEpoch.because(format!(
            "producer {producer} sent epoch {}, and has since written in {epoch}",
            batch.epoch
        ))),
        (Next | ExpiredProducer | UnknownProducer | Duplicate(_), _) => None,
    }
}
