//! From the queue into the log: sequences are checked and offsets assigned as a write is put
//! together, so a failed write has only its own batches to take back.

use penstock_core::batch::{Batch, Header, Marker, Sequenced};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, Offset};
use penstock_storage::StorageError;
use penstock_storage::log::{Write, WriteError};
use penstock_storage::producers::SequenceCheck;

use super::repair::{is_lost, lost_batch};
use super::transactional::{Clearance, Marking, clearance, marking, transactional_epoch};
use super::{Finished, Replica, Role};
use crate::Lane;
use crate::message::{Answer, Append, Appended, Ticket};
use crate::metrics::{Micros, Passage};
use crate::shard::Env;
use penstock_protocol::TopicKey;

pub(super) enum Queued {
    /// With when it was taken, and what the log's [`SyncClock`] read then.
    Produced(Ticket, Append, [Micros; 2]),
    /// From the leader, with its offset and epoch.
    Copied(Batch),
}

pub(super) struct Waiter {
    pub ticket: Ticket,
    pub end: Offset,
    pub deadline_ms: Millis,
    pub appended: Appended,
    pub sequenced: Option<Sequenced>,
    waits_for_isr: bool,
}

/// Runs only while a log syncs.
#[derive(Default)]
pub(super) struct SyncClock {
    total: Micros,
    since: Option<Micros>,
}

impl SyncClock {
    pub fn start(&mut self, now: Micros) {
        self.since.get_or_insert(now);
    }

    fn stop(&mut self, now: Micros) {
        (self.total, self.since) = (self.read(now), None);
    }

    fn read(&self, now: Micros) -> Micros {
        self.total + self.since.map_or(0, |since| now.saturating_sub(since))
    }
}

impl Waiter {
    pub fn acknowledge(mut self, env: &mut Env) {
        self.appended.passage.answered = env.now_us;
        env.out.answer(self.ticket, Answer::Appended(Ok(self.appended)));
    }
}

impl Queued {
    fn header(&self) -> &Header {
        match self {
            Self::Produced(_, Append { batch, .. }, _) | Self::Copied(batch) => &batch.header,
        }
    }
}

impl Replica {
    pub(super) fn append(&mut self, ticket: Ticket, append: Append, env: &mut Env) {
        match self.check_leader(LeaderEpoch::NONE, env.me()) {
            Ok(()) => {
                let clocks = [env.now_us, self.sync_clock.read(env.now_us)];
                self.queue.push_back(Queued::Produced(ticket, append, clocks));
            }
            Err(code) => self.refuse(ticket, append.batch.header.sequenced(), code, env),
        }
    }

    /// Refuses a batch that its producer will send again.
    pub(super) fn refuse(
        &self,
        ticket: Ticket,
        sequenced: Option<Sequenced>,
        code: ErrorCode,
        env: &mut Env,
    ) {
        self.note_refusal(sequenced, code, env);
        let (name, isr, min_isr) = (self.name(), self.state.isr.len(), self.min_isr);
        let cause = match code {
            ErrorCode::NotEnoughReplicas | ErrorCode::NotEnoughReplicasAfterAppend => {
                format!("{name} has {isr} in-sync replicas, and min.insync.replicas asks {min_isr}")
            }
            ErrorCode::RequestTimedOut => format!("the replicas of {name} did not copy it in time"),
            ErrorCode::KafkaStorageError => format!("{name} cannot be written; see the node's log"),
            ErrorCode::UnknownTopicOrPartition => format!("{name} has been deleted"),
            _ => format!("node {} does not lead {name}", env.me()),
        };
        env.out.answer(ticket, Answer::Appended(Err(code.because(cause))));
    }

    fn note_refusal(&self, sequenced: Option<Sequenced>, code: ErrorCode, env: &mut Env) {
        if let Some(batch) = sequenced {
            let topic = TopicKey::Id(self.id.topic);
            env.owner_refusals.note(&topic, self.id.index, &batch, code, env.now.steady_ms);
        }
    }

    /// With the one code that every client takes as a reason to send the same again, as Kafka does.
    pub(super) fn refuse_unverified(
        &self,
        ticket: Ticket,
        sequenced: Option<Sequenced>,
        env: &mut Env,
    ) {
        let error = ErrorCode::NotEnoughReplicas
            .because("the transaction's coordinator cannot confirm it now");
        self.note_refusal(sequenced, error.code, env);
        env.out.answer(ticket, Answer::Appended(Err(error)));
    }

    /// Refuses everything that waits, the oldest first.
    pub(super) fn refuse_appends(&mut self, code: ErrorCode, env: &mut Env) {
        let waiters = std::mem::take(&mut self.replicating).into_iter();
        for waiter in waiters.chain(std::mem::take(&mut self.writing)) {
            self.refuse(waiter.ticket, waiter.sequenced, code, env);
        }
        self.refuse_queue(code, env);
    }

    fn refuse_queue(&mut self, code: ErrorCode, env: &mut Env) {
        let held = std::mem::take(&mut self.verifying).into_values().flat_map(|it| it.held);
        for queued in held.chain(std::mem::take(&mut self.queue)) {
            if let Queued::Produced(ticket, append, _) = queued {
                self.refuse(ticket, append.batch.header.sequenced(), code, env);
            }
        }
    }

    pub(super) fn start_write(&mut self, env: &mut Env) {
        let Some(log) = self.storage.log().filter(|log| !log.is_writing()) else { return };
        let flush = self.flush_at.is_some_and(|due| due <= env.now.steady_ms);
        let next = self.queue.front().filter(|_| !matches!(self.role, Role::None));
        if self.is_preparing || (next.is_none() && !flush && !log.is_untidy()) {
            return;
        }
        let wall_ms = env.now.wall_ms;
        if let Some(work) = log.prepare(next.map(Queued::header), &self.config, flush, wall_ms) {
            self.is_preparing = true;
            return self.run(Lane::Urgent, env, move || Finished::Prepared(work.run()));
        }
        let mut is_first = true;
        while let Some(next) = self.queue.front().filter(|_| !matches!(self.role, Role::None)) {
            let log = self.storage.log_mut().expect("it was open a moment ago");
            if !std::mem::take(&mut is_first) && !log.has_room(next.header(), &self.config, wall_ms)
            {
                break;
            }
            if let Err(error) = env.take_space(
                self.log_dir,
                next.header().size(),
                self.stores_coordinators || next.header().is_control(),
            ) {
                // What is staged goes ahead, and the rest is refused once it has been written.
                if log.is_writing() {
                    break;
                }
                return self.write_failed(&error, env);
            }
            match self.queue.pop_front().expect("it has a front") {
                Queued::Produced(ticket, append, clocks) => self.stage(ticket, append, clocks, env),
                Queued::Copied(batch) => log.stage(batch, &self.config, wall_ms),
            }
        }
        let log = self.storage.log_mut().expect("it was open a moment ago");
        self.flush_at.take_if(|_| flush);
        match log.begin_write(&self.config, flush) {
            Some(write) => {
                if flush && write.size() == 0 {
                    self.sync_clock.start(env.now_us);
                }
                env.out.writes.push((self.slot, write));
            }
            // All were refused or repeats, and what is left needs a new segment.
            None if !is_first && !self.queue.is_empty() => self.start_write(env),
            None => {}
        }
    }

    fn stage(&mut self, ticket: Ticket, append: Append, clocks: [Micros; 2], env: &mut Env) {
        let Append { waits_for_isr, deadline_ms, behind_refusal, .. } = append;
        let (header, sequenced) = (append.batch.header, append.batch.header.sequenced());
        if let Some(verifying) = sequenced.and_then(|batch| self.verifying.get_mut(&batch.producer))
        {
            return verifying.held.push(Queued::Produced(ticket, append, clocks));
        }
        let earlier = sequenced.and_then(|batch| {
            let topic = TopicKey::Id(self.id.topic);
            env.owner_refusals
                .overtaken(&topic, self.id.index, &batch, env.now.steady_ms)
                .or(behind_refusal)
        });
        if let Err(code) = self.check_writable(waits_for_isr, env) {
            return self.refuse(ticket, sequenced, code, env);
        }
        if sequenced.is_some() && self.awaits_hidden_batches() {
            self.give_up_leadership(env);
            return self.refuse(ticket, sequenced, ErrorCode::KafkaStorageError, env);
        }
        // Java sends a producer's next batch to a new leader while its first is still on its way to
        // the old one. If the next landed, the first never could. The span outlasts its timeout.
        let (span_ms, now_ms) = (2 * env.node.config.replica_lag_time_max_ms, env.now.steady_ms);
        let is_new =
            matches!(&self.role, Role::Leader(leader) if leader.took_over_within(span_ms, now_ms));
        let log = self.storage.log_mut().expect("a leader's log is open");
        let expired_before = env.now.wall_ms - env.node.config.producer_id_expiration_ms;
        let verdict = sequenced.map(|batch| match transactional_epoch(log, batch.producer) {
            Some(epoch) if batch.epoch < epoch => (SequenceCheck::Fenced { epoch }, batch),
            _ => (log.producers().check(&batch, expired_before), batch),
        });
        let marker = Marker::read(&header, &append.batch.records);
        let refuse = |error, env: &mut Env| env.out.answer(ticket, Answer::Appended(Err(error)));
        let (base_offset, records, timestamp) = match verdict {
            Some((SequenceCheck::Duplicate(kept), _))
                if is_lost(&self.repairs, kept.base_offset) =>
            {
                return refuse(lost_batch(), env);
            }
            Some((SequenceCheck::Duplicate(kept), _)) => {
                (kept.base_offset, kept.records, kept.max_timestamp)
            }
            Some((SequenceCheck::UnknownProducer, batch)) if is_new => {
                let cause = format!(
                    "the first batch of producer {} has yet to reach this new leader",
                    batch.producer
                );
                return refuse(ErrorCode::NotLeaderOrFollower.because(cause), env);
            }
            Some((verdict, batch)) if let Some(error) = refusal(verdict, &batch, earlier) => {
                return refuse(error, env);
            }
            None if let Some(Marking::Refuse(error)) = marker.map(|it| marking(log, &it)) => {
                return refuse(error, env);
            }
            None if let Some(Marking::Await(end)) = marker.map(|it| marking(log, &it)) => {
                (end, 0, -1)
            }
            _ => {
                match sequenced.map(|_| clearance(log, &header, append.claim.as_deref(), env)) {
                    None | Some(Clearance::Write) => {}
                    Some(Clearance::Verify) => {
                        return self.verify(Queued::Produced(ticket, append, clocks), env);
                    }
                    Some(Clearance::Refuse(error)) => return refuse(error, env),
                    Some(Clearance::Retry) => {
                        return self.refuse_unverified(ticket, sequenced, env);
                    }
                }
                let mut batch = append.batch;
                if self.config.log_append_time {
                    batch.set_log_append_time(env.now.wall_ms);
                }
                batch.header.assign(log.assigned_end(), self.state.leader_epoch);
                let header = batch.header;
                log.stage(batch, &self.config, env.now.wall_ms);
                let counts = env.counts.topic(self.id.topic);
                counts.produced_bytes += header.size() as u64;
                counts.produced_records += header.record_count() as u64;
                (header.base_offset(), header.record_count(), header.max_timestamp())
            }
        };
        let log_append_time = if self.config.log_append_time { timestamp } else { -1 };
        let [taken, syncing] = clocks;
        let is_remote = ticket.caller.shard != env.out.shard;
        let passage = Passage { is_remote, taken, syncing, ..Passage::default() };
        let appended = Appended { base_offset, log_append_time, log_start: log.start(), passage };
        let end = base_offset + records.into();
        let waiter = Waiter { ticket, end, deadline_ms, appended, sequenced, waits_for_isr };
        if end > log.end() { self.writing.push(waiter) } else { self.pass_on(waiter, env) }
    }

    /// Answers a produce whose batch is written, or has it wait for the high watermark.
    fn pass_on(&mut self, mut waiter: Waiter, env: &mut Env) {
        let passage = &mut waiter.appended.passage;
        passage.written = env.now_us;
        passage.syncing = self.sync_clock.read(env.now_us).saturating_sub(passage.syncing);
        if waiter.waits_for_isr {
            let after = self.replicating.partition_point(|other| other.end <= waiter.end);
            self.replicating.insert(after, waiter);
        } else {
            waiter.acknowledge(env);
        }
    }

    pub(super) fn written(&mut self, write: Write, outcome: Result<(), WriteError>, env: &mut Env) {
        let log = self.storage.log_mut().expect("a log stays open while it is written");
        let old_end = log.end();
        self.sync_clock.stop(env.now_us);
        if let Err(error) = log.end_write(write, outcome) {
            return self.write_failed(&error, env);
        }
        let now_ms = env.now.steady_ms;
        if log.synced_end() == log.end() {
            self.flush_at = None;
        } else if self.flush_at.is_none() && self.config.flush_ms < i64::MAX {
            self.flush_at = Some(now_ms.saturating_add(self.config.flush_ms as u64));
        }
        if let Role::Leader(leader) = &mut self.role {
            leader.appended(old_end, now_ms);
        }
        let mut writing = std::mem::take(&mut self.writing);
        writing.drain(..).for_each(|waiter| self.pass_on(waiter, env));
        self.writing = writing;
    }

    /// Refuses the batches behind the failed ones too, so that none overtakes them.
    pub(super) fn write_failed(&mut self, error: &StorageError, env: &mut Env) {
        const RETRY_MS: Millis = 1000;
        env.storage_failed(error);
        for waiter in std::mem::take(&mut self.writing) {
            self.refuse(waiter.ticket, waiter.sequenced, ErrorCode::KafkaStorageError, env);
        }
        self.refuse_queue(ErrorCode::KafkaStorageError, env);
        let retry_at = env.now.steady_ms + RETRY_MS;
        // Once for each state of the partition, so that one it has rejoined is left again.
        let state = Some(self.state.partition_epoch);
        if self.is_one_of_several_in_sync(env)
            && std::mem::replace(&mut self.reported_unwritable, state) != state
        {
            env.unwritable_replicas.push(self.id);
        }
        self.flush_at = self.flush_at.map(|due| due.max(retry_at));
        if let Role::Follower(follower) = &mut self.role {
            follower.back_off(env);
        }
    }
}

/// `earlier` is the code that a batch before this one was refused with, if that has not come again.
fn refusal(
    verdict: SequenceCheck,
    batch: &Sequenced,
    earlier: Option<ErrorCode>,
) -> Option<ApiError> {
    let Sequenced { producer, first, .. } = batch;
    match (verdict, earlier) {
        (
            SequenceCheck::ExpiredProducer
            | SequenceCheck::UnknownProducer
            | SequenceCheck::OutOfOrder { .. },
            Some(code),
        ) => Some(code.because(format!(
            "an earlier batch of producer {producer} was refused, and must be sent again first"
        ))),
        (SequenceCheck::OutOfOrder { expected }, None) => {
            Some(ErrorCode::OutOfOrderSequenceNumber.because(format!(
                "producer {producer} sent sequence {first}, and {expected} is next"
            )))
        }
        (SequenceCheck::Fenced { epoch }, _) => {
            Some(ErrorCode::InvalidProducerEpoch.because(format!(
                "producer {producer} sent epoch {}, and has since written in {epoch}",
                batch.epoch
            )))
        }
        (
            SequenceCheck::Next
            | SequenceCheck::ExpiredProducer
            | SequenceCheck::UnknownProducer
            | SequenceCheck::Duplicate(_),
            _,
        ) => None,
    }
}
