//! A leader's part in transactions. The leader accepts a transaction's first batch only once the
//! coordinator has verified that the partition is in that transaction. So no transaction is opened
//! that no marker will close. In transactions v2 the same request adds the partition.
//!
//! The coordinator's response names the transaction's serial, and so does its marker. Whatever is
//! delayed or repeated on the way, the log's last marker therefore tells which came first.

use penstock_coordinator::transactions::ProducerIdAndEpoch;
use penstock_core::batch::{Marker, Sequenced};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, Offset, ProducerId};
use penstock_storage::log::Log;

use super::leader::{QueuedAppend, reject_append};
use super::{Replica, Role};
use crate::context::Context;
use crate::message::{
    Append, ProducerState, Recipient, ReplyTo, Rpc, ShardResponse, TxnVerification,
};
use crate::view::CoordinatorType;

/// A producer's batches that wait for its coordinator. The first is the batch being verified.
pub(super) struct Verifying {
    rpc: u64,
    pub held: Vec<QueuedAppend>,
}

/// What may be done with a batch whose sequence is in order.
pub(super) enum AppendCheck {
    Write,
    Verify,
    Reject(ApiError),
    /// The producer must send the batch again.
    Retry,
}

/// What to do with a marker.
pub(super) enum MarkerCheck {
    Write,
    /// The marker is a duplicate. It is acknowledged once the log has committed up to this offset.
    AwaitCommit(Offset),
    Reject(ApiError),
}

/// The epoch that a marker or an open transaction has raised a producer to.
pub(super) fn transactional_epoch(log: &Log, producer: ProducerId) -> Option<i16> {
    let known = log.transactions();
    let marked = known.last_marker(producer).map(|marker| marker.epoch);
    marked.max(known.open_by(producer).map(|open| open.epoch))
}

pub(super) fn check_append(log: &Log, append: &Append, ctx: &Context) -> AppendCheck {
    let Some((producer, epoch)) = append.batch.header.producer() else { return AppendCheck::Write };
    let known = log.transactions();
    let verifies = ctx.node.config.transactions.verifies && !is_removed(Rule::Verification);
    match (append.verification.as_deref(), known.open_by(producer)) {
        (None, Some(open)) => AppendCheck::Reject(ErrorCode::InvalidTxnState.because(format!(
            "producer {producer} has a transaction open from offset {}, and this batch is not part of it",
            open.first
        ))),
        (None, None) => AppendCheck::Write,
        (_, Some(open)) if open.epoch == epoch => AppendCheck::Write,
        _ if !verifies && !append.is_txn_v2 => AppendCheck::Write,
        (Some(TxnVerification { serial: None, .. }), _) => AppendCheck::Verify,
        (Some(TxnVerification { serial, .. }), _) if known.last_marker(producer).map(|mark| mark.serial) < *serial => AppendCheck::Write,
        _ => AppendCheck::Retry,
    }
}

/// An operator's marker that `must_bump` needs an epoch above that of the open transaction.
pub(super) fn check_marker(log: &Log, marker: &Marker, must_bump: bool) -> MarkerCheck {
    let is_stale = |open: i16| marker.epoch < open.saturating_add(must_bump.into());
    let (known, producer) = (log.transactions(), marker.producer);
    let last = known.last_marker(producer);
    let done = MarkerCheck::AwaitCommit(last.map_or(Offset(0), |last| last.offset + 1));
    match (marker.serial, known.open_by(producer)) {
        (Some(_), _) if is_removed(Rule::MarkerSerial) => MarkerCheck::Write,
        (Some(serial), _) if last.is_some_and(|last| serial <= last.serial) => done,
        (Some(_), _) => MarkerCheck::Write,
        (None, None) => done,
        (None, Some(open)) if is_stale(open.epoch) => MarkerCheck::Reject(
            ErrorCode::InvalidProducerEpoch
                .because(format!("producer {producer} is in epoch {}", open.epoch)),
        ),
        (None, _) if last.is_some_and(|last| marker.coordinator_epoch < last.coordinator_epoch) => {
            let cause = "a later coordinator has written here";
            MarkerCheck::Reject(ErrorCode::TransactionCoordinatorFenced.because(cause))
        }
        (None, _) => MarkerCheck::Write,
    }
}

/// The state of each producer that the log knows, in order of producer id.
pub(super) fn producers(log: &Log) -> Vec<ProducerState> {
    let known = log.transactions();
    let writers = log.producers().iter().map(|(id, _)| id);
    let ids =
        writers.chain(known.last_markers().map(|(id, _)| id)).chain(known.open().map(|(id, _)| id));
    let state = |producer| {
        let (writer, mark, open) =
            (log.producers().get(producer), known.last_marker(producer), known.open_by(producer));
        let epoch =
            writer.map(|writer| writer.epoch).max(transactional_epoch(log, producer)).unwrap_or(-1);
        let in_epoch = writer.filter(|writer| writer.epoch == epoch && !writer.batches.is_empty());
        let times = [
            writer.map(|it| it.last_write_ms),
            mark.map(|it| it.wall_ms),
            open.map(|it| it.since_ms),
        ];
        ProducerState {
            id: ProducerIdAndEpoch { producer, epoch },
            last_sequence: in_epoch
                .map_or(-1, |writer| writer.next_sequence.wrapping_sub(1) & i32::MAX),
            last_ms: times.into_iter().flatten().max().unwrap_or(-1),
            coordinator_epoch: mark.map_or(-1, |mark| mark.coordinator_epoch),
            open: open.copied(),
        }
    };
    ids.collect::<std::collections::BTreeSet<_>>().into_iter().map(state).collect()
}

impl Replica {
    /// Holds a batch, and its producer's later batches, until the coordinator has responded.
    pub(super) fn verify(&mut self, queued: QueuedAppend, ctx: &mut Context) {
        let header = queued.append.batch.header;
        let id = &queued.append.verification.as_ref().expect("the batch is transactional").id;
        let (producer, epoch) = header.producer().expect("the batch has been validated");
        let Some(coordinator) = CoordinatorType::Transaction.partition(id, &ctx.view) else {
            return self.reject_unverified(queued.reply_to, header.sequenced(), ctx);
        };
        let (by, is_v2) = (ProducerIdAndEpoch { producer, epoch }, queued.append.is_txn_v2);
        let rpc = Rpc::before_write(id.to_string(), by, self.id, is_v2, &ctx.view.image);
        let reply_to = ctx.out.reply_to(Recipient::Verification(self.slot), producer.0 as u64);
        let verifying =
            Verifying { rpc: ctx.send_rpc(reply_to, coordinator, rpc), held: vec![queued] };
        self.role.expect_leader().verifying.insert(producer, verifying);
    }

    /// Takes the coordinator's response, which is about the first held batch alone. The batches
    /// behind that one may belong to a later transaction, so they are checked again.
    pub fn verified(
        &mut self,
        producer: ProducerId,
        rpc: u64,
        outcome: Result<u64, ErrorCode>,
        ctx: &mut Context,
    ) {
        let Role::Leader(leader) = &mut self.role else { return };
        let is_awaited = |_: &_, verifying: &mut Verifying| verifying.rpc == rpc;
        let Some((_, Verifying { mut held, .. })) =
            leader.verifying.extract_if(producer..=producer, is_awaited).next()
        else {
            return;
        };
        match outcome {
            Ok(serial) => {
                let verification = held[0].append.verification.as_mut();
                verification.expect("the batch is transactional").serial = Some(serial);
            }
            Err(code) => {
                let QueuedAppend { reply_to, append, .. } = held.remove(0);
                match self.coordinator_error(producer, code) {
                    Some(error) => ctx.out.respond(reply_to, ShardResponse::Appended(Err(error))),
                    None => self.reject_unverified(reply_to, append.batch.header.sequenced(), ctx),
                }
            }
        }
        held.into_iter().rev().for_each(|queued| self.queue.push_front(queued));
    }

    /// Rejects a batch whose transaction could not be verified. Kafka uses the same error code,
    /// because it is the one that every client retries.
    pub(super) fn reject_unverified(
        &self,
        reply_to: ReplyTo,
        sequenced: Option<Sequenced>,
        ctx: &mut Context,
    ) {
        let error = ErrorCode::NotEnoughReplicas
            .because("the transaction's coordinator cannot verify it now");
        reject_append(self.id, reply_to, sequenced, error, ctx);
    }

    /// The error for the producer, if `code` is the coordinator's own rejection and not a failure
    /// to reach the coordinator.
    fn coordinator_error(&self, producer: ProducerId, code: ErrorCode) -> Option<ApiError> {
        let name = self.name();
        Some(match code {
            ErrorCode::InvalidTxnState => ErrorCode::TransactionAbortable.because(format!(
                "producer {producer} has not added {name} to an open transaction"
            )),
            ErrorCode::InvalidProducerIdMapping => {
                code.because(format!("producer {producer} does not have this transactional id"))
            }
            ErrorCode::ProducerFenced => ErrorCode::InvalidProducerEpoch
                .because(format!("producer {producer} has been fenced, or has timed out")),
            ErrorCode::PolicyViolation => code.because(format!(
                "the coordinator cannot add {name} within transaction.memory.max.bytes"
            )),
            _ => return None,
        })
    }
}
