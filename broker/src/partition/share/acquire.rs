//! Reads a share partition's next records and locks them for a member. A read that needs the disk
//! goes on apart from any session, and its result is offered to the first in the queue.

use std::ops::Range;
use std::sync::Arc;

use penstock_coordinator::share::{AcquiredRecords, ShareMember, SharePartition, record_count};
use penstock_core::{ErrorCode, LeaderEpoch, Offset};
use penstock_replication::FetchPosition;
use penstock_storage::log::{BatchLimits, ReadRequest, Slice, WholeBatches};

use super::{Phase, Replica, ShareLeader};
use crate::context::Context;
use crate::message::{Acquire, Fetched, IsolationLevel, Read, ReplyTo, ShareResponse};

/// The most reads for one acquisition. Only aborted or compacted records make it need a second.
const MAX_READS: usize = 16;
/// The most bytes that are read from a segment whose index is not in memory.
const UNINDEXED_BYTES: usize = 1 << 20;

/// A read's offset and isolation level, and the log's generation when the read began.
type Place = (Offset, IsolationLevel, u64);

#[derive(Default)]
pub(super) enum ColdRead {
    #[default]
    None,
    Running(Place),
    Done(Place, Box<Fetched>),
}

impl ColdRead {
    pub fn is_running(&self) -> bool {
        matches!(self, Self::Running(_))
    }

    pub fn finished(&mut self, fetched: Fetched) {
        if let Self::Running(place) = *self {
            *self = Self::Done(place, Box::new(fetched));
        }
    }

    pub fn drop_result(&mut self) {
        if !self.is_running() {
            *self = Self::None;
        }
    }

    /// The result, if it has records from that place, or an error that another read would meet too.
    fn take(&mut self, wanted: Place) -> Option<Result<Slice, ErrorCode>> {
        let Self::Done(place, fetched) = std::mem::take(self) else { return None };
        let result = fetched.state.error.map_or(Ok(fetched.slice), Err);
        let is_void = match &result {
            Ok(slice) => slice.records.size() == 0,
            Err(code) => *code == ErrorCode::OffsetNotAvailable,
        };
        (place == wanted && !is_void).then_some(result)
    }
}

impl Acquire {
    fn is_too_large(&self, slice: &Slice) -> bool {
        slice.first_batch_bytes > self.max_bytes && !self.at_least_one
    }
}

impl ShareLeader {
    fn isolation(&self) -> IsolationLevel {
        IsolationLevel::of(self.settings.read_committed.into(), true)
    }

    /// The offsets that a fetch of `max_records` would read now, if any.
    fn wanted(&self, max_records: i64, replica: &Replica) -> Option<Range<Offset>> {
        let Phase::Active(_, partition) = &self.phase else { return None };
        replica.log().filter(|_| {
            !(self.cold_read.is_running() || self.awaits_chunk || self.store.is_failing())
        })?;
        partition.wanted(max_records, replica.visible_end(self.isolation()), &self.settings)
    }

    /// Makes an offer to the first session in the queue, if there is something to acquire.
    pub(super) fn offer(&mut self, replica: &Replica, ctx: &mut Context) {
        if self.queue.may_offer() && self.wanted(1, replica).is_some() {
            self.queue.offer(replica.id, ctx);
        }
    }

    pub(super) fn acquire(
        &mut self,
        session: ReplyTo,
        member: &Arc<ShareMember>,
        acquire: Acquire,
        replica: &mut Replica,
        ctx: &mut Context,
    ) -> ShareResponse {
        let has_turn = self.queue.take_turn(session);
        match &self.phase {
            Phase::Refused(error, _) => return ShareResponse::Failed(error.clone()),
            // An operator may have changed the offsets while the group was empty. The coordinator
            // then refuses this write, and the state is read again.
            Phase::Active(..) => self.store.is_dirty |= acquire.is_first,
            _ => {}
        }
        let mut reads = 0;
        while has_turn && let Some(wanted) = self.wanted(acquire.limit.max_records, replica) {
            if reads == MAX_READS {
                self.queue.pause(ctx.now.steady_ms);
                break;
            }
            reads += 1;
            match self.acquire_from(wanted.clone(), member, acquire, replica, ctx) {
                Ok(None) => {}
                Ok(Some(response)) => {
                    if let ShareResponse::Acquired(_, acquired) = &response {
                        ctx.counts.shares.acquired += record_count(acquired) as u64;
                        self.store.await_write(
                            session,
                            Some((member.clone(), acquired.clone())),
                            ctx,
                        );
                    }
                    return response;
                }
                Err(code) => {
                    let cause = format!("the log cannot be read from offset {}", wanted.start);
                    return ShareResponse::Failed(code.because(cause));
                }
            }
        }
        self.queue.join(session, reads > 0);
        ShareResponse::Watching
    }

    /// Returns `None` if the offsets have no record to deliver, or a worker thread must read them.
    fn acquire_from(
        &mut self,
        wanted: Range<Offset>,
        member: &Arc<ShareMember>,
        acquire: Acquire,
        replica: &mut Replica,
        ctx: &mut Context,
    ) -> Result<Option<ShareResponse>, ErrorCode> {
        let (isolation, offset) = (self.isolation(), wanted.start);
        let finds_aborted = isolation == IsolationLevel::ReadCommitted;
        let limits = BatchLimits { end: wanted.end, max_bytes: acquire.max_bytes, finds_aborted };
        if !replica.is_remote(offset) {
            return self.acquire_from_log(offset, limits, member, acquire, replica, ctx);
        }
        let chunk = replica.remote_chunk(offset, ctx)?;
        self.awaits_chunk = chunk.is_none();
        Ok(chunk.and_then(|chunk| match chunk.read_whole_batches(offset, limits) {
            (slice, _) if acquire.is_too_large(&slice) => Some(ShareResponse::TooLarge),
            (slice, batches) => {
                let acquired = self.lock(offset, batches, member, acquire, ctx);
                (!acquired.is_empty()).then_some(ShareResponse::Acquired(slice, acquired))
            }
        }))
    }

    fn active(&mut self) -> &mut SharePartition {
        let Phase::Active(_, partition) = &mut self.phase else {
            unreachable!("records are wanted")
        };
        self.store.is_dirty = true;
        partition
    }

    /// Locks the available records of the batches that were read from `offset`.
    fn lock(
        &mut self,
        offset: Offset,
        batches: WholeBatches,
        member: &Arc<ShareMember>,
        acquire: Acquire,
        ctx: &Context,
    ) -> AcquiredRecords {
        let (settings, partition) = (self.settings, self.active());
        partition.skip(offset..batches.offsets.start);
        partition.acquire(
            (batches.offsets, batches.aborted),
            acquire.limit,
            member,
            ctx.now.steady_ms,
            &settings,
        )
    }

    fn acquire_from_log(
        &mut self,
        offset: Offset,
        limits: BatchLimits,
        member: &Arc<ShareMember>,
        acquire: Acquire,
        replica: &mut Replica,
        ctx: &mut Context,
    ) -> Result<Option<ShareResponse>, ErrorCode> {
        let isolation = self.isolation();
        let below = replica.decided_end(offset, replica.visible_end(isolation), isolation)?;
        let log = replica.log().expect("records are wanted from an open log");
        if offset < log.start() {
            // The metadata has yet to show the upload that covers this offset.
            return Err(ErrorCode::KafkaStorageError);
        }
        let place = (offset, isolation, log.generation());
        let max_bytes = log
            .bytes_to_cover(&(offset..limits.end))
            .unwrap_or(UNINDEXED_BYTES)
            .min(acquire.max_bytes);
        let none = LeaderEpoch::NONE;
        let read = Read {
            // The members read on from one another, so they share one read-ahead.
            reader: 1 << 63 | u64::from(self.key),
            position: FetchPosition {
                leader_epoch: none,
                offset,
                last_epoch: none,
                log_start: Offset::NONE,
            },
            follower: None,
            may_use_follower: false,
            nearest: None,
            isolation,
            max_bytes,
            at_least_one: true,
            watch_below: 0,
            may_defer: false,
        };
        let request = ReadRequest { offset, below, max_bytes, at_least_one: true };
        let (loaded, reply_to) =
            (self.cold_read.take(place).transpose()?, self.reply_to(replica, ctx));
        let is_recorded = loaded.is_some();
        let Some(mut slice) = loaded.or_else(|| replica.read_cached(reply_to, read, request, ctx))
        else {
            self.cold_read = ColdRead::Running(place);
            return Ok(None);
        };
        let size = slice.records.size();
        if size == 0 {
            // Compaction has left no batch below the high watermark.
            self.active().skip(offset..below);
            return Ok(None);
        } else if acquire.is_too_large(&slice) {
            return Ok(Some(ShareResponse::TooLarge));
        } else if size < acquire.min_bytes && !slice.has_more && limits.end == below {
            return Ok(Some(ShareResponse::TooFew(size)));
        }
        let log = replica.storage.log_mut().expect("it has just been read");
        let Ok(batches) = log
            .keep_whole_batches(&mut slice, BatchLimits { end: limits.end.min(below), ..limits })
        else {
            log.mark_unverified(offset);
            return Err(ErrorCode::KafkaStorageError);
        };
        let acquired = self.lock(offset, batches, member, acquire, ctx);
        if !is_recorded {
            replica.record_read(&read, &mut slice, ctx);
        }
        Ok((!acquired.is_empty()).then_some(ShareResponse::Acquired(slice, acquired)))
    }
}
