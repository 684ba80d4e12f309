//! A transactional producer that behaves like Java's. It retries a request until it is answered,
//! and retries batches with the same sequences. If it gives up on a write, it aborts and bumps its
//! epoch. When fenced or killed in mid-transaction, it restarts after a while as a new instance.
//!
//! With each InitProducerId it chooses between the first protocol and transactions v2, if the
//! cluster's `transaction.version` allows both.

mod requests;
mod script;

use std::collections::VecDeque;

use kafka_protocol::messages::{
    EndTxnRequest, FindCoordinatorRequest, InitProducerIdRequest, ProduceRequest,
};
use penstock_core::batch::{Batch, BatchBuilder};
use penstock_core::protocol::TRANSACTION_V2;
use penstock_core::{Codec, ErrorCode, Millis, Offset, ProducerId};

use super::connection::Reply;
use super::coordinators::{Coordinators, Key};
use super::{NetworkClient, Role};
use crate::check::atomicity::TxnNumber;
use crate::check::fencing::ProducerIdAndEpoch;
use crate::check::{CheckResult, Checker};
use crate::environment::Environment;
use crate::plan::pick;
pub use requests::read_label;
use script::Step;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Behavior {
    /// The producer is done once it has committed after the faults.
    Normal,
    /// The producer shares a normal producer's id, so each fences the other, until the faults end.
    Competing,
    /// The producer leaves its last transaction open, and only the timeout can abort it.
    Abandoning,
    /// The producer also writes to partitions that it has not added, and after its transactions
    /// end.
    Misbehaving,
}

pub struct TransactionalProducer {
    id: usize,
    behavior: Behavior,
    /// The longest pause between two steps.
    gap_ms: Millis,
    coordinators: Coordinators,
    id_and_epoch: Option<ProducerIdAndEpoch>,
    is_v2: bool,
    /// The epoch that the last EndTxn returned, which the next transaction begins in.
    bumped: Option<ProducerIdAndEpoch>,
    /// The next sequence of each partition.
    sequences: Vec<i32>,
    /// The producer's latest transaction in this epoch.
    transaction: Option<TxnNumber>,
    script: VecDeque<Step>,
    /// The present step's batches that are not acknowledged.
    window: VecDeque<Batch>,
    /// A request was rejected, so the responses to the other requests in flight are ignored.
    is_draining: bool,
    next_at: Millis,
    has_committed_after_faults: bool,
    is_done: bool,
}

impl TransactionalProducer {
    pub fn new(id: usize, behavior: Behavior, env: &mut Environment) -> Self {
        env.busy_txn_producers += 1;
        Self {
            id,
            behavior,
            gap_ms: pick(&mut env.rng, &[2, 10, 60]),
            coordinators: Coordinators::default(),
            id_and_epoch: None,
            is_v2: false,
            bumped: None,
            sequences: Vec::new(),
            transaction: None,
            script: VecDeque::new(),
            window: VecDeque::new(),
            is_draining: false,
            next_at: if behavior == Behavior::Competing { env.rng.u64(..3000) } else { 0 },
            has_committed_after_faults: false,
            is_done: false,
        }
    }

    /// Draws the steps of the next transaction, unless the producer is done.
    fn plan(&mut self, env: &mut Environment) {
        let is_finished = match self.behavior {
            Behavior::Competing => env.faults_are_over(),
            _ => self.has_committed_after_faults,
        };
        if is_finished && (self.behavior != Behavior::Abandoning || self.id_and_epoch.is_none()) {
            self.is_done = true;
            env.busy_txn_producers -= 1;
            return;
        }
        let transactions = &mut env.checks.transactions;
        if let (Some(next), Some(last)) = (self.bumped, self.transaction) {
            transactions[last].has_next_by_bump = true;
            self.begin_epoch(next, env.plan.partitions);
        }
        let may_follow = |last| !self.is_v2 && transactions[last].unanswered_requests == 0;
        let is_clear = self.transaction.is_none_or(may_follow);
        let Some(id_and_epoch) = self.id_and_epoch.filter(|_| is_clear) else {
            return self.script.push_back(Step::Init);
        };
        if let Some(last) = self.transaction.replace(transactions.begin(self.id, id_and_epoch)) {
            transactions[last].has_next_in_epoch = true;
            env.totals.add("transactions in the same epoch as the last", 1);
        }
        self.script = script::draw(self.behavior == Behavior::Misbehaving, self.is_v2, env);
        if is_finished {
            *self.script.back_mut().expect("a script has an end") = Step::Die;
        }
    }

    fn begin_epoch(&mut self, id_and_epoch: ProducerIdAndEpoch, partitions: usize) {
        (self.id_and_epoch, self.transaction, self.bumped) = (Some(id_and_epoch), None, None);
        self.sequences = vec![0; partitions];
    }

    fn restart(&mut self, env: &mut Environment) {
        self.bumped = None;
        (self.id_and_epoch, self.transaction, self.script, self.window) = Default::default();
        let longest_ms = match self.behavior {
            _ if env.faults_are_over() => 50,
            Behavior::Competing => 3000,
            _ => pick(&mut env.rng, &[50, 300, 1500]),
        };
        self.next_at = env.clock.now + env.rng.u64(1..longest_ms);
    }

    fn next_step(&mut self, env: &mut Environment) {
        self.script.pop_front();
        self.window.clear();
        let gap_ms = if env.faults_are_over() { 1 } else { self.gap_ms };
        self.next_at = env.clock.now + env.rng.u64(..gap_ms);
    }

    fn abort(&mut self, env: &mut Environment) {
        env.totals.add("transactions given up", 1);
        self.script = [Step::End(false)].into();
        self.script.extend((!self.is_v2).then_some(Step::Init));
        self.window.clear();
    }

    fn make_batch(&mut self, number: TxnNumber, partition: usize, env: &mut Environment) {
        let transaction = &mut env.checks.transactions[number];
        let (id_and_epoch, sequence) = (transaction.id_and_epoch, self.sequences[partition]);
        let label = requests::label(number, transaction.add_batch(partition));
        let mut builder = BatchBuilder::transactional(id_and_epoch.0, id_and_epoch.1, sequence);
        for _ in 0..env.rng.u8(1..3) {
            builder = builder.record(env.wall_ms(), None, Some(&label));
            self.sequences[partition] += 1;
        }
        let is_from_zombie = env.checks.fences.record_batch(id_and_epoch, partition, sequence);
        env.totals.add("batches from zombies", is_from_zombie.into());
        self.window.push_back(builder.build(Codec::None));
    }

    /// Sends the current step's requests, or a request that finds their destination.
    fn send(
        &mut self,
        step: &Step,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> Option<()> {
        let node = match *step {
            Step::Write(partition) | Step::StrayWrite(partition, _) => {
                network.leader(partition, env)?
            }
            Step::CommitOffsets => self.coordinators.find(Key::Group(self.id), network, env)?,
            _ => self.coordinators.find(Key::Id(self.id), network, env)?,
        };
        let (id, connection) = (self.id, &mut network.connection);
        if *step == Step::Init {
            let timeouts: &[i32] =
                if env.faults_are_over() { &[1500] } else { &[300, 1500, 3000, 5000] };
            let request = requests::init(id, self.id_and_epoch, pick(&mut env.rng, timeouts));
            connection.send_unreliably(node, &request, 4, None, env);
            return Some(());
        }
        let number = self.transaction.expect("a script begins one");
        let transaction = &mut env.checks.transactions[number];
        let id_and_epoch = transaction.id_and_epoch;
        match *step {
            Step::Add(ref partitions) => {
                connection.send_unreliably(
                    node,
                    &requests::add(id, id_and_epoch, partitions),
                    3,
                    None,
                    env,
                );
            }
            Step::AddOffsets => {
                connection.send_unreliably(
                    node,
                    &requests::add_offsets(id, id_and_epoch),
                    3,
                    None,
                    env,
                );
            }
            Step::CommitOffsets => {
                transaction.has_offsets = true;
                transaction.unanswered_requests += 1;
                let (partitions, topic) = (env.plan.partitions, env.checks.partition_id(0).topic);
                let request = requests::commit_offsets(id, id_and_epoch, number, partitions, topic);
                let version = if self.is_v2 { pick(&mut env.rng, &[5, 6]) } else { 3 };
                connection.send_unreliably(node, &request, version, Some(number), env);
            }
            Step::End(commits) => {
                transaction.may_commit |= commits && !env.checks.fences.is_superseded(id_and_epoch);
                transaction.unanswered_requests += 1;
                connection.send_unreliably(
                    node,
                    &requests::end(id, id_and_epoch, commits),
                    if self.is_v2 { 5 } else { 4 },
                    Some(number),
                    env,
                );
            }
            Step::Write(partition) if self.window.is_empty() => {
                for _ in 0..pick(&mut env.rng, &[1, 1, 2, 5]) {
                    self.make_batch(number, partition, env);
                }
            }
            Step::StrayWrite(partition, may_commit) if self.window.is_empty() => {
                let stray = env.checks.transactions.begin(id, id_and_epoch);
                env.checks.transactions[stray].may_commit = may_commit;
                self.make_batch(stray, partition, env);
                env.totals.add("batches outside transactions", 1);
            }
            _ => {}
        }
        if let Step::Write(partition) | Step::StrayWrite(partition, _) = *step {
            let timeout_ms = pick(&mut env.rng, &[100, 5000]);
            for batch in &self.window {
                let request = requests::produce(id, partition, batch.to_vec().into(), timeout_ms);
                connection.send_unreliably(
                    node,
                    &request,
                    if self.is_v2 { 12 } else { 9 },
                    None,
                    env,
                );
            }
        }
        Some(())
    }

    /// Applies a response if it is successful, and returns its error code.
    fn apply_reply(
        &mut self,
        step: &Step,
        reply: Reply,
        env: &mut Environment,
    ) -> CheckResult<i16> {
        match *step {
            Step::Init => {
                let response = reply.decode::<InitProducerIdRequest>();
                if response.error_code == 0 {
                    let id_and_epoch =
                        (ProducerId(response.producer_id.0), response.producer_epoch);
                    let result = env.checks.fences.granted(id_and_epoch);
                    env.checks.if_durable(result)?;
                    env.totals.add(
                        "epochs bumped by their producers",
                        self.id_and_epoch.is_some().into(),
                    );
                    self.begin_epoch(id_and_epoch, env.plan.partitions);
                    self.is_v2 =
                        env.checks.newest.transaction_version() == TRANSACTION_V2 && env.rng.bool();
                }
                Ok(response.error_code)
            }
            Step::Write(partition) | Step::StrayWrite(partition, _) => {
                let response = reply.decode::<ProduceRequest>();
                let answer = &response.responses[0].partition_responses[0];
                if answer.error_code == 0 {
                    let batch = self.window.pop_front().expect("a response has a request");
                    let offset = Offset(answer.base_offset);
                    env.checks.committed(partition, offset, &batch.header, "acknowledged")?;
                }
                Ok(answer.error_code)
            }
            _ => {
                let number = self.transaction.expect("a transaction is open");
                let code = match step {
                    Step::End(_) => self.apply_bump(reply, env)?,
                    _ => requests::code(reply),
                };
                if let Step::End(_) | Step::CommitOffsets = step {
                    env.checks.transactions[number].unanswered_requests -= 1;
                }
                if let (&Step::End(commits), 0) = (step, code) {
                    let evidence =
                        if commits { "commits acknowledged" } else { "aborts acknowledged" };
                    env.totals.add(evidence, 1);
                    let evidence =
                        if commits { "its commit was acknowledged" } else { "it was aborted" };
                    let result = env.checks.transactions.ended(number, commits, evidence);
                    env.checks.if_durable(result)?;
                    self.has_committed_after_faults |= commits && env.faults_are_over();
                }
                Ok(code)
            }
        }
    }

    /// Takes the next epoch from the response to an EndTxn, and returns the response's error code.
    fn apply_bump(&mut self, reply: Reply, env: &mut Environment) -> CheckResult<i16> {
        let response = reply.decode::<EndTxnRequest>();
        let next = (ProducerId(response.producer_id.0), response.producer_epoch);
        // A broker that has yet to learn of feature level 2 ends a transaction without a bump.
        let is_excused = env.plan.has_old_nodes && next.1 < 0;
        if self.is_v2 && response.error_code == 0 && !is_excused {
            if !env.plan.has_old_nodes {
                let by = self.id_and_epoch.expect("a transaction has a producer");
                let result = env.checks.epoch_bumps.ended(by, next);
                env.checks.if_durable(result)?;
            }
            let result = env.checks.fences.bumped(next);
            env.checks.if_durable(result)?;
            env.totals.add("epochs bumped by EndTxn", 1);
            self.bumped = Some(next);
        }
        Ok(response.error_code)
    }

    fn handle_error(&mut self, step: &Step, code: ErrorCode, env: &mut Environment) -> CheckResult {
        let is_zombie = self.id_and_epoch.is_some_and(|it| env.checks.fences.is_superseded(it));
        let is_write = matches!(step, Step::Write(_) | Step::CommitOffsets);
        match code {
            ErrorCode::NotCoordinator
            | ErrorCode::CoordinatorNotAvailable
            | ErrorCode::CoordinatorLoadInProgress
            | ErrorCode::ConcurrentTransactions
            | ErrorCode::NotLeaderOrFollower
            | ErrorCode::UnknownTopicOrPartition
            | ErrorCode::UnknownTopicId
            | ErrorCode::NotEnoughReplicas
            | ErrorCode::NotEnoughReplicasAfterAppend
            | ErrorCode::RequestTimedOut
            | ErrorCode::KafkaStorageError => {}
            _ if matches!(step, Step::StrayWrite(..)) => self.next_step(env),
            // Java gives up here, but the protocol lets a producer abort and go on.
            ErrorCode::ProducerFenced if self.is_v2 && *step == Step::End(true) && !is_zombie => {
                env.totals.add("commits of v2 that were fenced, and aborted", 1);
                self.abort(env);
            }
            ErrorCode::ProducerFenced | ErrorCode::InvalidProducerEpoch => {
                env.totals.add("requests fenced", 1);
                match step {
                    // The zombie ignores the error, as when an application's other threads keep
                    // sending.
                    _ if is_zombie && self.script.len() > 1 && env.rng.u8(..4) > 0 => {
                        self.next_step(env);
                    }
                    _ if is_write => self.abort(env),
                    _ => self.restart(env),
                }
            }
            // A broker that has yet to learn of feature level 2 serves the first protocol.
            ErrorCode::TransactionAbortable if env.plan.has_old_nodes => self.abort(env),
            ErrorCode::InvalidTxnState if self.is_v2 && env.plan.has_old_nodes => self.restart(env),
            // A replaced coordinator may verify from stale state, and a log accepts an unknown
            // producer at any sequence. Either costs only an abort.
            ErrorCode::InvalidTxnState
            | ErrorCode::InvalidProducerIdMapping
            | ErrorCode::OutOfOrderSequenceNumber
                if is_write =>
            {
                let what = match code {
                    ErrorCode::OutOfOrderSequenceNumber => "transactional writes out of order",
                    _ => "valid writes rejected",
                };
                env.totals.add(what, (!env.plan.allows_data_loss).into());
                self.abort(env);
            }
            _ => {
                let what = format!("{step:?} of id {} was answered with {code:?}", self.id);
                env.checks.if_durable(Checker::Protocol.fails(what))?;
                self.restart(env);
            }
        }
        Ok(())
    }
}

impl Role for TransactionalProducer {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() || self.is_done {
            return Millis::MAX;
        }
        if env.clock.now < self.next_at {
            return self.next_at;
        }
        if self.script.is_empty() {
            self.plan(env);
        }
        match self.script.front().cloned() {
            Some(Step::Die) => {
                env.totals.add("producers killed", 1);
                self.restart(env);
                return self.next_at;
            }
            Some(step) => drop(self.send(&step, network, env)),
            None => {}
        }
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        if reply.is::<FindCoordinatorRequest>() {
            self.coordinators.handle_reply(reply, network, env);
        } else if !self.is_draining {
            let (step, node) = (self.script[0].clone(), reply.from.node);
            let code = Some(self.apply_reply(&step, reply, env)?).filter(|code| *code != 0);
            let (code, Self { id, id_and_epoch, transaction, .. }) =
                (code.map(ErrorCode::from), &self);
            tracing::info!(
                "node {node} answers {step:?} of id {id}, {id_and_epoch:?}, {transaction:?}: {code:?}"
            );
            if let Some(code) = code {
                self.is_draining = true;
                network.back_off(env);
                self.handle_error(&step, code, env)?;
            } else if self.window.is_empty() {
                self.next_step(env);
            }
        }
        Ok(())
    }

    fn forget_in_flight(&mut self, env: &mut Environment) {
        self.coordinators.forget();
        self.is_draining = false;
        // The batches may have reached their delivery timeout.
        match self.script.front() {
            _ if self.window.is_empty() || env.faults_are_over() || env.rng.u8(..4) > 0 => {}
            Some(Step::Write(_)) => self.abort(env),
            _ => self.next_step(env),
        }
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        let Self { id, script, is_done, .. } = self;
        (!is_done).then(|| format!("a producer with id {id} has yet to do {script:?}"))
    }
}
