//! Reads a partition of an internal topic into a coordinator, up to where the log ended when the
//! load began, and waits for all of that to commit. A worker thread does the decoding,
//! and starts the coordinator.

use penstock_core::batch::{Batch, Records, decompress};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, Offset};
use penstock_protocol::fetch_response::PartitionState;
use penstock_replication::FetchPosition;
use penstock_storage::log::Slice;

use super::shard::PartitionHandle;
use super::state_machine::StateMachine;
use crate::context::Context;
use crate::message::{
    Fetched, IsolationLevel, OffsetQuery, OffsetSpec, PartitionRequest, Pool, QueryResult, Read,
    ShardResponse,
};

const READ_BYTES: usize = 1 << 20;
/// Far more than any batch that a coordinator writes.
const MAX_BATCH_BYTES: usize = 256 << 20;
/// The longest pause between two checks of a high watermark that has not reached that end.
const LONGEST_PAUSE_MS: Millis = 100;

/// The coordinator, once it is fully loaded and started.
pub(super) type Progress = Result<Option<StateMachine>, ApiError>;
/// The coordinator, back from a worker thread, and the offset that it has reached.
type Replayed = Result<(StateMachine, Offset), String>;

pub(super) struct Load {
    /// `None` while a worker thread has the coordinator.
    coordinator: Option<StateMachine>,
    end: Option<Offset>,
    next: Offset,
    has_records: bool,
    pause_ms: Millis,
    resume_ms: Option<Millis>,
}

fn look_up(spec: OffsetSpec, handle: PartitionHandle, ctx: &mut Context) {
    handle.send(PartitionRequest::Offset(OffsetQuery::uncommitted(handle.epoch, spec)), ctx);
}

impl Load {
    pub fn start(handle: PartitionHandle, ctx: &mut Context) -> Self {
        look_up(OffsetSpec::LogEnd, handle, ctx);
        let coordinator = StateMachine::new(handle.kind, handle.epoch, ctx);
        Self {
            coordinator: Some(coordinator),
            end: None,
            next: Offset(0),
            has_records: false,
            pause_ms: 1,
            resume_ms: None,
        }
    }

    pub fn handle_response(
        &mut self,
        response: ShardResponse,
        handle: PartitionHandle,
        ctx: &mut Context,
    ) -> Progress {
        match response {
            ShardResponse::Query(Ok(QueryResult::Offset(found))) if self.end.is_none() => {
                self.end = Some(found.offset);
                look_up(OffsetSpec::Earliest, handle, ctx);
            }
            ShardResponse::Query(Ok(QueryResult::Offset(start))) => {
                return self.continue_from(start.offset, handle, ctx);
            }
            ShardResponse::Fetched(Fetched { slice, .. }) if slice.records.size() > 0 => {
                let (mut coordinator, from) =
                    (self.coordinator.take().expect("it is back"), self.next);
                ctx.offload(Pool::Urgent, handle.reply_to, move || {
                    let reached = replay(&mut coordinator, &slice, from);
                    Box::<Replayed>::new(reached.map(|next| (coordinator, next)))
                });
            }
            ShardResponse::Job(started) if started.is::<StateMachine>() => {
                return Ok(started.downcast().ok().map(|coordinator| *coordinator));
            }
            ShardResponse::Job(replayed) => {
                let replayed: Box<Replayed> = replayed.downcast().expect("the job is a replay");
                let (coordinator, next) = replayed.map_err(|cause| {
                    handle.send(PartitionRequest::Reverify(self.next), ctx);
                    ErrorCode::CorruptMessage.because(cause)
                })?;
                (self.coordinator, self.has_records) = (Some(coordinator), true);
                return self.continue_from(next, handle, ctx);
            }
            // Compaction has left nothing between here and the end.
            ShardResponse::Fetched(Fetched { state, slice, .. })
                if state.error.is_none()
                    && Some(state.high_watermark) >= self.end
                    && !slice.has_more =>
            {
                return Ok(self.finish(handle, ctx));
            }
            ShardResponse::Fetched(Fetched { state, .. })
                if matches!(state.error, None | Some(ErrorCode::OffsetNotAvailable)) =>
            {
                self.resume_ms = Some(ctx.now.steady_ms + self.pause_ms);
                self.pause_ms = (2 * self.pause_ms).min(LONGEST_PAUSE_MS);
            }
            ShardResponse::Query(Err(code))
            | ShardResponse::Fetched(Fetched {
                state: PartitionState { error: Some(code), .. },
                ..
            }) => {
                return Err(code.because(format!("it cannot be read: {code:?}")));
            }
            _ => unreachable!("a load only looks up offsets and reads"),
        }
        Ok(None)
    }

    fn continue_from(
        &mut self,
        next: Offset,
        handle: PartitionHandle,
        ctx: &mut Context,
    ) -> Progress {
        self.next = next;
        if Some(next) >= self.end {
            return Ok(self.finish(handle, ctx));
        }
        self.read(handle, ctx);
        Ok(None)
    }

    /// Starts the coordinator. An empty one is returned at once, and any other by a worker thread.
    fn finish(&mut self, handle: PartitionHandle, ctx: &mut Context) -> Option<StateMachine> {
        let mut coordinator = self.coordinator.take().expect("it is back");
        let (now, image) = (ctx.now, ctx.view.image.clone());
        let start = move || {
            coordinator.start(now, &image);
            coordinator
        };
        if !self.has_records {
            return Some(start());
        }
        ctx.offload(Pool::Compute, handle.reply_to, || Box::new(start()));
        None
    }

    fn read(&self, handle: PartitionHandle, ctx: &mut Context) {
        let position = FetchPosition {
            offset: self.next,
            last_epoch: LeaderEpoch::NONE,
            leader_epoch: handle.epoch,
            log_start: Offset::NONE,
        };
        let read = Read {
            reader: 0,
            position,
            follower: None,
            may_use_follower: false,
            nearest: None,
            isolation: IsolationLevel::ReadUncommitted,
            max_bytes: READ_BYTES,
            at_least_one: true,
            watch_below: 0,
            may_defer: false,
        };
        handle.send(PartitionRequest::Read(read), ctx);
    }

    pub fn advance(&mut self, handle: PartitionHandle, ctx: &mut Context) -> Option<Millis> {
        if self.resume_ms.take_if(|due| *due <= ctx.now.steady_ms).is_some() {
            self.read(handle, ctx);
        }
        self.resume_ms
    }
}

/// Replays the whole batches of a slice, and returns the offset after them. This blocks.
fn replay(
    coordinator: &mut StateMachine,
    slice: &Slice,
    mut next: Offset,
) -> Result<Offset, String> {
    let (mut bytes, mut scratch) =
        (slice.records.load().map_err(|error| error.to_string())?, Vec::new());
    let damaged = |at: Offset, cause: &dyn std::fmt::Display| {
        format!("the batch at offset {at} is unreadable: {cause}")
    };
    while let Some(Batch { header, records }) =
        Batch::split_from(&mut bytes).map_err(|cause| damaged(next, &cause))?
    {
        let at = header.base_offset();
        let codec = header.codec().ok_or_else(|| damaged(at, &"its codec is unknown"))?;
        let records = decompress(codec, &records, MAX_BATCH_BYTES, &mut scratch)
            .map_err(|cause| damaged(at, &cause))?;
        for record in Records::new(records) {
            let record = record.map_err(|cause| damaged(at, &cause))?;
            let replayed = coordinator.replay(record.key.unwrap_or_default(), record.value);
            replayed.map_err(|_| damaged(at, &"a record is damaged, or from a later release"))?;
        }
        next = header.next_offset();
    }
    Ok(next)
}
