//! A transactional producer, which does as Java's does. It repeats a request until it is answered,
//! and batches with the same sequences. If it gives up on a write, it aborts and raises its epoch.
//! Fenced, or killed in mid-transaction, it starts again after a while as a new instance.

mod requests;
mod script;

use std::collections::VecDeque;

use kafka_protocol::messages::{FindCoordinatorRequest, InitProducerIdRequest, ProduceRequest};
use penstock_core::batch::{Batch, BatchBuilder};
use penstock_core::{Codec, ErrorCode, Millis, Offset, ProducerId};

pub use requests::read_label;

use super::directory::{Directory, Key};
use super::line::Reply;
use super::{Link, Role};
use crate::check::atomicity::Number;
use crate::check::fencing::Holder;
use crate::check::{Checker, Verdict};
use crate::plan::pick;
use crate::stage::Stage;
use script::Step;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Character {
    /// It is done once it has committed in the calm.
    Steady,
    /// It shares a steady one's id, so each makes a zombie of the other. It retires in the calm.
    Rival,
    /// At the very end it leaves a transaction open, which only the time-out can abort.
    Mortal,
    /// It also writes to partitions that it has not added, and after its transactions have ended.
    Rogue,
}

pub struct Transactor {
    id: usize,
    character: Character,
    /// The longest pause between two steps.
    gap_ms: Millis,
    directory: Directory,
    holder: Option<Holder>,
    /// The next of each partition.
    sequences: Vec<i32>,
    /// Its latest in this epoch.
    transaction: Option<Number>,
    script: VecDeque<Step>,
    /// The present step's batches that are not acknowledged.
    window: VecDeque<Batch>,
    /// One of those was refused, so the answers to the rest say nothing.
    is_draining: bool,
    next_at: Millis,
    has_committed_in_calm: bool,
    is_done: bool,
}

impl Transactor {
    pub fn new(id: usize, character: Character, stage: &mut Stage) -> Self {
        stage.busy_transactors += 1;
        Self {
            id,
            character,
            gap_ms: pick(&mut stage.rng, &[2, 10, 60]),
            directory: Directory::default(),
            holder: None,
            sequences: Vec::new(),
            transaction: None,
            script: VecDeque::new(),
            window: VecDeque::new(),
            is_draining: false,
            next_at: if character == Character::Rival { stage.rng.u64(..3000) } else { 0 },
            has_committed_in_calm: false,
            is_done: false,
        }
    }

    /// Writes the next script, unless it is done.
    fn plan(&mut self, stage: &mut Stage) {
        let is_finished = match self.character {
            Character::Rival => stage.is_calm(),
            _ => self.has_committed_in_calm,
        };
        if is_finished && (self.character != Character::Mortal || self.holder.is_none()) {
            self.is_done = true;
            stage.busy_transactors -= 1;
            return;
        }
        let transactions = &mut stage.checks.transactions;
        let is_clear = self.transaction.is_none_or(|last| transactions[last].loose_copies == 0);
        let Some(holder) = self.holder.filter(|_| is_clear) else {
            return self.script.push_back(Step::Init);
        };
        if let Some(last) = self.transaction.replace(transactions.begin(self.id, holder)) {
            transactions[last].has_sequel = true;
            stage.totals.add("transactions in the same epoch as the last", 1);
        }
        self.script = script::draw(self.character == Character::Rogue, stage);
        if is_finished {
            *self.script.back_mut().expect("it has an end") = Step::Die;
        }
    }

    fn restart(&mut self, stage: &mut Stage) {
        (self.holder, self.transaction, self.script, self.window) = Default::default();
        let longest_ms = match self.character {
            _ if stage.is_calm() => 50,
            Character::Rival => 3000,
            _ => pick(&mut stage.rng, &[50, 300, 1500]),
        };
        self.next_at = stage.agenda.now + stage.rng.u64(1..longest_ms);
    }

    fn next_step(&mut self, stage: &mut Stage) {
        self.script.pop_front();
        self.window.clear();
        let gap_ms = if stage.is_calm() { 1 } else { self.gap_ms };
        self.next_at = stage.agenda.now + stage.rng.u64(..gap_ms);
    }

    fn abort(&mut self, stage: &mut Stage) {
        stage.totals.add("transactions given up", 1);
        self.script = [Step::End(false), Step::Init].into();
        self.window.clear();
    }

    fn make_batch(&mut self, number: Number, partition: usize, stage: &mut Stage) {
        let transaction = &mut stage.checks.transactions[number];
        let (holder, sequence) = (transaction.holder, self.sequences[partition]);
        let label = requests::label(number, transaction.add_batch(partition));
        let mut builder = BatchBuilder::transactional(holder.0, holder.1, sequence);
        for _ in 0..stage.rng.u8(1..3) {
            builder = builder.record(stage.wall_ms(), None, Some(&label));
            self.sequences[partition] += 1;
        }
        let is_too_late = stage.checks.fences.made(holder, partition, sequence);
        stage.totals.add("batches from zombies", is_too_late.into());
        self.window.push_back(builder.build(Codec::None));
    }

    /// Sends the present step's requests, or one that finds out where they go.
    fn send(&mut self, step: &Step, link: &mut Link, stage: &mut Stage) -> Option<()> {
        let node = match *step {
            Step::Write(partition) | Step::Trespass(partition, _) => {
                link.leader(partition, stage)?
            }
            Step::CommitOffsets => self.directory.find(Key::Group(self.id), link, stage)?,
            _ => self.directory.find(Key::Id(self.id), link, stage)?,
        };
        let (id, line) = (self.id, &mut link.line);
        if *step == Step::Init {
            let timeouts: &[i32] = if stage.is_calm() { &[1500] } else { &[300, 1500, 3000, 5000] };
            let request = requests::init(id, self.holder, pick(&mut stage.rng, timeouts));
            line.send_with_echo(node, &request, 4, None, stage);
            return Some(());
        }
        let number = self.transaction.expect("a script begins one");
        let transaction = &mut stage.checks.transactions[number];
        let holder = transaction.holder;
        match *step {
            Step::Add(ref partitions) => {
                line.send_with_echo(node, &requests::add(id, holder, partitions), 3, None, stage);
            }
            Step::AddOffsets => {
                line.send_with_echo(node, &requests::add_offsets(id, holder), 3, None, stage);
            }
            Step::CommitOffsets => {
                transaction.has_offsets = true;
                transaction.loose_copies += 1;
                let request = requests::commit_offsets(id, holder, number, stage.plan.partitions);
                line.send_with_echo(node, &request, 3, Some(number), stage);
            }
            Step::End(commits) => {
                transaction.may_commit |= commits && !stage.checks.fences.is_superseded(holder);
                transaction.loose_copies += 1;
                line.send_with_echo(
                    node,
                    &requests::end(id, holder, commits),
                    4,
                    Some(number),
                    stage,
                );
            }
            Step::Write(partition) if self.window.is_empty() => {
                for _ in 0..pick(&mut stage.rng, &[1, 1, 2, 5]) {
                    self.make_batch(number, partition, stage);
                }
            }
            Step::Trespass(partition, may_commit) if self.window.is_empty() => {
                let apart = stage.checks.transactions.begin(id, holder);
                stage.checks.transactions[apart].may_commit = may_commit;
                self.make_batch(apart, partition, stage);
                stage.totals.add("batches outside transactions", 1);
            }
            _ => {}
        }
        if let Step::Write(partition) | Step::Trespass(partition, _) = *step {
            let timeout_ms = pick(&mut stage.rng, &[100, 5000]);
            for batch in &self.window {
                let request = requests::produce(id, partition, batch.to_vec().into(), timeout_ms);
                line.send_with_echo(node, &request, 9, None, stage);
            }
        }
        Some(())
    }

    /// Takes in what an answer gives, if it is no refusal, and gives its code.
    fn take(&mut self, step: &Step, reply: Reply, stage: &mut Stage) -> Verdict<i16> {
        match *step {
            Step::Init => {
                let response = reply.decode::<InitProducerIdRequest>();
                if response.error_code == 0 {
                    let holder = (ProducerId(response.producer_id.0), response.producer_epoch);
                    let verdict = stage.checks.fences.granted(holder);
                    stage.checks.if_durable(verdict)?;
                    stage
                        .totals
                        .add("epochs raised by their holders", self.holder.is_some().into());
                    (self.holder, self.transaction) = (Some(holder), None);
                    self.sequences = vec![0; stage.plan.partitions];
                }
                Ok(response.error_code)
            }
            Step::Write(partition) | Step::Trespass(partition, _) => {
                let response = reply.decode::<ProduceRequest>();
                let answer = &response.responses[0].partition_responses[0];
                if answer.error_code == 0 {
                    let batch = self.window.pop_front().expect("a response has a request");
                    let offset = Offset(answer.base_offset);
                    stage.checks.committed(partition, offset, &batch.header, "acknowledged")?;
                }
                Ok(answer.error_code)
            }
            _ => {
                let (code, number) = (requests::code(reply), self.transaction.expect("it has one"));
                if let Step::End(_) | Step::CommitOffsets = step {
                    stage.checks.transactions[number].loose_copies -= 1;
                }
                if let (&Step::End(commits), 0) = (step, code) {
                    let sign = if commits { "commits acknowledged" } else { "aborts acknowledged" };
                    stage.totals.add(sign, 1);
                    let sign =
                        if commits { "its commit was acknowledged" } else { "it was aborted" };
                    let verdict = stage.checks.transactions.ended(number, commits, sign);
                    stage.checks.if_durable(verdict)?;
                    self.has_committed_in_calm |= commits && stage.is_calm();
                }
                Ok(code)
            }
        }
    }

    fn refused(&mut self, step: &Step, code: ErrorCode, stage: &mut Stage) -> Verdict {
        let is_zombie = self.holder.is_some_and(|it| stage.checks.fences.is_superseded(it));
        let is_write = matches!(step, Step::Write(_) | Step::CommitOffsets);
        match code {
            ErrorCode::NotCoordinator
            | ErrorCode::CoordinatorNotAvailable
            | ErrorCode::CoordinatorLoadInProgress
            | ErrorCode::ConcurrentTransactions
            | ErrorCode::NotLeaderOrFollower
            | ErrorCode::UnknownTopicOrPartition
            | ErrorCode::NotEnoughReplicas
            | ErrorCode::NotEnoughReplicasAfterAppend
            | ErrorCode::RequestTimedOut
            | ErrorCode::KafkaStorageError => {}
            _ if matches!(step, Step::Trespass(..)) => self.next_step(stage),
            ErrorCode::ProducerFenced | ErrorCode::InvalidProducerEpoch => {
                stage.totals.add("requests fenced", 1);
                match step {
                    // It has yet to notice, as when other threads of it go on sending.
                    _ if is_zombie && self.script.len() > 1 && stage.rng.u8(..4) > 0 => {
                        self.next_step(stage);
                    }
                    _ if is_write => self.abort(stage),
                    _ => self.restart(stage),
                }
            }
            // A coordinator that has been replaced may verify from what it last knew, and a log
            // takes a producer that it has never seen at any sequence. Both only cost an abort.
            ErrorCode::InvalidTxnState
            | ErrorCode::InvalidProducerIdMapping
            | ErrorCode::OutOfOrderSequenceNumber
                if is_write =>
            {
                let what = match code {
                    ErrorCode::OutOfOrderSequenceNumber => "transactional writes out of order",
                    _ => "rightful writes denied",
                };
                stage.totals.add(what, (!stage.plan.is_reckless).into());
                self.abort(stage);
            }
            _ => {
                let what = format!("{step:?} of id {} was answered with {code:?}", self.id);
                stage.checks.if_durable(Checker::Protocol.fails(what))?;
                self.restart(stage);
            }
        }
        Ok(())
    }
}

impl Role for Transactor {
    fn act(&mut self, link: &mut Link, stage: &mut Stage) -> Millis {
        if !link.line.is_idle() || self.is_done {
            return Millis::MAX;
        }
        if stage.agenda.now < self.next_at {
            return self.next_at;
        }
        if self.script.is_empty() {
            self.plan(stage);
        }
        match self.script.front().cloned() {
            Some(Step::Die) => {
                stage.totals.add("producers killed", 1);
                self.restart(stage);
                return self.next_at;
            }
            Some(step) => drop(self.send(&step, link, stage)),
            None => {}
        }
        Millis::MAX
    }

    fn hear(&mut self, reply: Reply, link: &mut Link, stage: &mut Stage) -> Verdict {
        if reply.is::<FindCoordinatorRequest>() {
            self.directory.hear(reply, link, stage);
        } else if !self.is_draining {
            let (step, node) = (self.script[0].clone(), reply.from.node);
            let code = Some(self.take(&step, reply, stage)?).filter(|code| *code != 0);
            let (code, Self { id, holder, transaction, .. }) = (code.map(ErrorCode::from), &self);
            tracing::info!(
                "node {node} answers {step:?} of id {id}, {holder:?}, {transaction:?}: {code:?}"
            );
            if let Some(code) = code {
                self.is_draining = true;
                link.back_off(stage);
                self.refused(&step, code, stage)?;
            } else if self.window.is_empty() {
                self.next_step(stage);
            }
        }
        Ok(())
    }

    fn start_over(&mut self, stage: &mut Stage) {
        self.directory.forget();
        self.is_draining = false;
        // Its time to deliver the batches may be up.
        match self.script.front() {
            _ if self.window.is_empty() || stage.is_calm() || stage.rng.u8(..4) > 0 => {}
            Some(Step::Write(_)) => self.abort(stage),
            _ => self.next_step(stage),
        }
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        let Self { id, script, is_done, .. } = self;
        (!is_done).then(|| format!("a producer with id {id} has yet to do {script:?}"))
    }
}
