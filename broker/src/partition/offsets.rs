//! Look-ups of a partition's offsets: its ends, the end of a leader epoch, and the record at a time.

use penstock_core::{ErrorCode, LeaderEpoch, Offset};
use penstock_storage::log::{Log, LookupResult, TimestampAndOffset};

use super::{Replica, Role};
use crate::context::Context;
use crate::message::{
    OffsetQuery, OffsetSpec, PartitionRequest, Pool, QueryOutcome, QueryResult, ReplicaJobResult,
    ReplyTo, ShardResponse,
};

pub(super) fn end_of_epoch(
    log: &Log,
    epoch: LeaderEpoch,
    current: LeaderEpoch,
) -> (LeaderEpoch, Offset) {
    // The log does not know the current epoch until a batch has been written in it.
    if epoch == current { (epoch, log.end()) } else { log.epochs().end_of(epoch, log.end()) }
}

pub(super) fn found(offset: Offset, leader_epoch: LeaderEpoch) -> QueryResult {
    QueryResult::Offset(TimestampAndOffset { offset, timestamp: -1, leader_epoch })
}

impl Replica {
    /// Returns `None` if the response comes later.
    pub(super) fn look_up(
        &mut self,
        reply_to: ReplyTo,
        query: OffsetQuery,
        ctx: &mut Context,
    ) -> Result<Option<QueryResult>, ErrorCode> {
        self.check_leader(query.leader_epoch, ctx.me())?;
        let needs_disk =
            matches!(query.spec, OffsetSpec::Timestamp(..) | OffsetSpec::MaxTimestamp(_));
        let is_guess = match (query.spec, self.log()) {
            (OffsetSpec::EndOfEpoch(epoch), Some(log)) => {
                let (_, end) = end_of_epoch(log, epoch, self.state.leader_epoch);
                self.is_epoch_end_guessed(end, None)
            }
            _ => false,
        };
        if is_guess || (needs_disk && self.has_overdue_io(ctx)) {
            return Err(ErrorCode::KafkaStorageError);
        }
        if matches!(self.role, Role::Leader(_)) && self.look_up_remotely(reply_to, query, ctx) {
            return Ok(None);
        }
        let (no_match, visible_end) = (self.no_match(), self.visible_end(query.isolation));
        let (start, uploaded) = (self.log().map(|log| self.log_start(log)), self.remote_offsets());
        let (Role::Leader(leader), Some(log)) = (&self.role, self.storage.log_mut()) else {
            self.early_requests.push((reply_to, PartitionRequest::Offset(query)));
            return Ok(None);
        };
        let (current, interval_bytes) = (leader.isr.epoch(), self.config.index_interval_bytes);
        let work = match query.spec {
            OffsetSpec::Timestamp(time, from) => log.find_time(time, from, interval_bytes),
            OffsetSpec::MaxTimestamp(from) => log.find_greatest_time(from, interval_bytes),
            in_memory => {
                let at = |offset| {
                    found(
                        offset,
                        if offset == log.end() { current } else { log.epochs().at(offset) },
                    )
                };
                return Ok(Some(match in_memory {
                    OffsetSpec::Earliest if let Some(start) = start => at(start),
                    OffsetSpec::EarliestLocal => at(log.start()),
                    OffsetSpec::LatestTiered if let Some(offsets) = uploaded => {
                        at(offsets.end + -1)
                    }
                    OffsetSpec::EarliestPendingUpload if self.config.remote.is_enabled => {
                        at(uploaded.map_or(log.start(), |offsets| offsets.end.max(log.start())))
                    }
                    OffsetSpec::LogEnd => found(log.end(), current),
                    OffsetSpec::Latest => no_match.map(|_| found(visible_end, current))?,
                    OffsetSpec::EndOfEpoch(epoch)
                        if (LeaderEpoch(0)..=current).contains(&epoch) =>
                    {
                        let (epoch, end) = end_of_epoch(log, epoch, current);
                        found(end, epoch)
                    }
                    _ => QueryResult::NoMatch,
                }));
            }
        };
        let Some(work) = work else { return no_match.map(Some) };
        let generation = log.generation();
        let run = move || ReplicaJobResult::LookedUp(reply_to, query, generation, work.run());
        self.run(Pool::Urgent, ctx, run);
        Ok(None)
    }

    /// A new leader can say that no committed record matches only once it knows its high watermark.
    fn no_match(&self) -> QueryOutcome {
        match self.may_show_high_watermark() {
            true => Ok(QueryResult::NoMatch),
            false => Err(ErrorCode::OffsetNotAvailable),
        }
    }

    /// Takes a worker thread's search of one segment. `None` means that the result was stale.
    pub(super) fn looked_up(
        &mut self,
        reply_to: ReplyTo,
        mut query: OffsetQuery,
        outcome: Option<penstock_storage::Result<LookupResult>>,
        ctx: &mut Context,
    ) {
        let outcome = match outcome {
            Some(Err(error)) => {
                self.read_failed(&error, ctx);
                Err(ErrorCode::KafkaStorageError)
            }
            Some(Ok(LookupResult::Damaged)) => Err(ErrorCode::KafkaStorageError),
            Some(Ok(LookupResult::Found(record))) if matches!(self.role, Role::Leader(_)) => {
                match record.offset < self.visible_end(query.isolation) {
                    true => Ok(QueryResult::Offset(record)),
                    false => self.no_match(),
                }
            }
            unfinished => {
                if let Some(Ok(LookupResult::TryFrom(next))) = unfinished
                    && let OffsetSpec::Timestamp(_, from) | OffsetSpec::MaxTimestamp(from) =
                        &mut query.spec
                {
                    *from = next;
                }
                self.handle(reply_to, PartitionRequest::Offset(query), ctx);
                return;
            }
        };
        ctx.out.respond(reply_to, ShardResponse::Query(outcome));
    }
}
