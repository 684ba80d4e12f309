//! A leader's part in transactions. It takes a transaction's first batch only once the coordinator
//! has said that the partition is in it, so none is opened that nobody will close.
//!
//! The coordinator's word names the transaction's serial, and so does its marker. Whatever is
//! delayed or repeated on the way, the log's last marker therefore tells which came first.

use penstock_coordinator::transactions::ProducerIdAndEpoch;
use penstock_core::batch::{Header, Marker};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, Offset, ProducerId};
use penstock_storage::log::Log;

use super::Replica;
use super::append::Queued;
use crate::coordinators::Kind;
use crate::message::{Answer, Claim, ProducerState};
use crate::relay::{Errand, Sender};
use crate::shard::Env;

/// A producer's batches that wait for its coordinator, the one that was asked about first.
pub(super) struct Verifying {
    errand: u64,
    pub held: Vec<Queued>,
}

/// What may be done with a batch whose sequence is in order.
pub(super) enum Clearance {
    Write,
    Verify,
    Refuse(ApiError),
    /// The producer is to send it again.
    Retry,
}

/// What a marker has left to do.
pub(super) enum Marking {
    Write,
    /// Nothing, once the log has committed up to here.
    Await(Offset),
    Refuse(ApiError),
}

/// The epoch that a marker or an open transaction has raised a producer to.
pub(super) fn transactional_epoch(log: &Log, producer: ProducerId) -> Option<i16> {
    let known = log.transactions();
    known.mark(producer).map(|mark| mark.epoch).max(known.open_by(producer).map(|open| open.epoch))
}

pub(super) fn clearance(log: &Log, header: &Header, claim: Option<&Claim>, env: &Env) -> Clearance {
    let Some((producer, epoch)) = header.producer() else { return Clearance::Write };
    let known = log.transactions();
    match (claim, known.open_by(producer)) {
        (None, Some(open)) => Clearance::Refuse(ErrorCode::InvalidTxnState.because(format!(
            "producer {producer} has a transaction open from offset {}, and this batch is not part of it",
            open.first
        ))),
        (None, None) => Clearance::Write,
        (_, Some(open)) if open.epoch == epoch => Clearance::Write,
        _ if !env.node.config.transactions.verifies || is_removed(Rule::Verification) => Clearance::Write,
        (Some(Claim { serial: None, .. }), _) => Clearance::Verify,
        (Some(Claim { serial, .. }), _) if known.mark(producer).map(|mark| mark.serial) < *serial => Clearance::Write,
        _ => Clearance::Retry,
    }
}

pub(super) fn marking(log: &Log, marker: &Marker) -> Marking {
    let (known, producer) = (log.transactions(), marker.producer);
    let last = known.mark(producer);
    let done = Marking::Await(last.map_or(Offset(0), |last| last.offset + 1));
    match (marker.serial, known.open_by(producer)) {
        (Some(_), _) if is_removed(Rule::MarkerSerial) => Marking::Write,
        (Some(serial), _) if last.is_some_and(|last| serial <= last.serial) => done,
        (Some(_), _) => Marking::Write,
        (None, None) => done,
        (None, Some(open)) if marker.epoch < open.epoch => Marking::Refuse(
            ErrorCode::InvalidProducerEpoch
                .because(format!("producer {producer} is in epoch {}", open.epoch)),
        ),
        (None, _) if last.is_some_and(|last| marker.coordinator_epoch < last.coordinator_epoch) => {
            Marking::Refuse(
                ErrorCode::TransactionCoordinatorFenced
                    .because("a later coordinator has written here"),
            )
        }
        (None, _) => Marking::Write,
    }
}

/// In order of id.
pub(super) fn producers(log: &Log) -> Vec<ProducerState> {
    let known = log.transactions();
    let writers = log.producers().iter().map(|(id, _)| id);
    let ids = writers.chain(known.marks().map(|(id, _)| id)).chain(known.open().map(|(id, _)| id));
    let state = |producer| {
        let (writer, mark, open) =
            (log.producers().get(producer), known.mark(producer), known.open_by(producer));
        let epoch =
            writer.map(|writer| writer.epoch).max(transactional_epoch(log, producer)).unwrap_or(-1);
        let in_epoch = writer.filter(|writer| writer.epoch == epoch && !writer.batches.is_empty());
        let times = [
            writer.map(|it| it.last_write_ms),
            mark.map(|it| it.wall_ms),
            open.map(|it| it.since_ms),
        ];
        ProducerState {
            holder: ProducerIdAndEpoch { producer, epoch },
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
    /// Holds the batch, and those of its producer that follow, until the coordinator has answered.
    pub(super) fn verify(&mut self, queued: Queued, env: &mut Env) {
        let Queued::Produced(ticket, append, _) = &queued else {
            unreachable!("copies need no word")
        };
        let (header, claim) =
            (&append.batch.header, append.claim.as_ref().expect("it is transactional"));
        let (producer, epoch) = header.producer().expect("it has been admitted");
        let Some(coordinator) = Kind::Transactions.partition(&claim.id, &env.view) else {
            return self.refuse_unverified(*ticket, header.sequenced(), env);
        };
        let errand =
            Errand::Verify(claim.id.to_string(), ProducerIdAndEpoch { producer, epoch }, self.id);
        let errand = env.send_errand(Sender::Replica(self.slot, producer), coordinator, errand);
        self.verifying.insert(producer, Verifying { errand, held: vec![queued] });
    }

    /// The answer is about the first batch alone. Those behind it may be of a later transaction.
    pub(super) fn verified(
        &mut self,
        producer: ProducerId,
        errand: u64,
        outcome: Result<u64, ErrorCode>,
        env: &mut Env,
    ) {
        let is_awaited = |_: &_, verifying: &mut Verifying| verifying.errand == errand;
        let Some((_, Verifying { mut held, .. })) =
            self.verifying.extract_if(producer..=producer, is_awaited).next()
        else {
            return;
        };
        let Queued::Produced(ticket, first, _) = &mut held[0] else {
            unreachable!("copies need no word")
        };
        match outcome {
            Ok(serial) => first.claim.as_mut().expect("it is transactional").serial = Some(serial),
            Err(code) => {
                match self.verdict(producer, code) {
                    Some(error) => env.out.answer(*ticket, Answer::Appended(Err(error))),
                    // Those behind it are now refused as any would be that overtook it.
                    None => self.refuse_unverified(*ticket, first.batch.header.sequenced(), env),
                }
                held.remove(0);
            }
        }
        held.into_iter().rev().for_each(|queued| self.queue.push_front(queued));
    }

    /// What the producer is told, if `code` is its coordinator's refusal and not a failure to ask.
    fn verdict(&self, producer: ProducerId, code: ErrorCode) -> Option<ApiError> {
        let name = self.name();
        Some(match code {
            ErrorCode::InvalidTxnState => code.because(format!(
                "producer {producer} has not added {name} to an open transaction"
            )),
            ErrorCode::InvalidProducerIdMapping => {
                code.because(format!("producer {producer} does not have this transactional id"))
            }
            ErrorCode::ProducerFenced => ErrorCode::InvalidProducerEpoch
                .because(format!("producer {producer} has been fenced, or has timed out")),
            _ => return None,
        })
    }
}
