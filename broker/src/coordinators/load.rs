//! Reads a partition of an internal topic into a coordinator, up to where the log ended when the
//! load began. It waits for all of that to commit. A helper does the decoding.

use penstock_core::batch::{Batch, Records, decompress};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, Offset};
use penstock_protocol::fetch_response::PartitionState;
use penstock_storage::log::Slice;

use super::machine::Machine;
use super::seat::Line;
use crate::Lane;
use crate::message::{Answer, Ask, Fact, Fetched, Find, Position, Read, Target, Work};
use crate::shard::Env;

const READ_BYTES: usize = 1 << 20;
/// Far more than any batch that a coordinator writes.
const MAX_BATCH_BYTES: usize = 256 << 20;
/// Between looks at a high watermark that has not reached the end.
const LONGEST_PAUSE_MS: Millis = 100;

/// The coordinator, once it is whole.
pub(super) type Progress = Result<Option<Machine>, ApiError>;
/// The coordinator, back from a helper, and the offset that it has reached.
pub(crate) struct Replayed(Result<(Machine, Offset), String>);

pub(super) struct Load {
    /// `None` while a helper has it.
    coordinator: Option<Machine>,
    end: Option<Offset>,
    next: Offset,
    pause_ms: Millis,
    resume_ms: Option<Millis>,
}

fn find(target: Target, line: Line, env: &mut Env) {
    line.ask(Ask::Find(Find { leader_epoch: line.epoch, target, is_stable: false }), env);
}

impl Load {
    pub fn start(line: Line, env: &mut Env) -> Self {
        find(Target::LogEnd, line, env);
        let coordinator = Machine::new(line.kind, line.epoch, env);
        Self {
            coordinator: Some(coordinator),
            end: None,
            next: Offset(0),
            pause_ms: 1,
            resume_ms: None,
        }
    }

    pub fn answer(&mut self, answer: Answer, line: Line, env: &mut Env) -> Progress {
        match answer {
            Answer::Found(Ok(Fact::At(found))) if self.end.is_none() => {
                self.end = Some(found.offset);
                find(Target::Start, line, env);
            }
            Answer::Found(Ok(Fact::At(start))) => return self.go_on(start.offset, line, env),
            Answer::Read(Fetched { slice, .. }) if slice.records.size() > 0 => {
                let (mut coordinator, from) =
                    (self.coordinator.take().expect("it is back"), self.next);
                env.run(Lane::Urgent, move || {
                    let reached = replay(&mut coordinator, &slice, from);
                    Work::Replayed(line.ticket, Replayed(reached.map(|next| (coordinator, next))))
                });
            }
            // Compaction has left nothing between here and the end.
            Answer::Read(Fetched { state, slice, .. })
                if state.error.is_none()
                    && Some(state.high_watermark) >= self.end
                    && !slice.has_more =>
            {
                return Ok(self.coordinator.take());
            }
            Answer::Read(Fetched { state, .. })
                if matches!(state.error, None | Some(ErrorCode::OffsetNotAvailable)) =>
            {
                self.resume_ms = Some(env.now.steady_ms + self.pause_ms);
                self.pause_ms = (2 * self.pause_ms).min(LONGEST_PAUSE_MS);
            }
            Answer::Found(Err(code))
            | Answer::Read(Fetched { state: PartitionState { error: Some(code), .. }, .. }) => {
                return Err(code.because(format!("it cannot be read: {code:?}")));
            }
            _ => unreachable!("a load only finds ends and reads"),
        }
        Ok(None)
    }

    pub fn replayed(&mut self, replayed: Replayed, line: Line, env: &mut Env) -> Progress {
        let (coordinator, next) = replayed.0.map_err(|cause| {
            line.ask(Ask::Distrust(self.next), env);
            ErrorCode::CorruptMessage.because(cause)
        })?;
        self.coordinator = Some(coordinator);
        self.go_on(next, line, env)
    }

    fn go_on(&mut self, next: Offset, line: Line, env: &mut Env) -> Progress {
        self.next = next;
        if Some(next) >= self.end {
            return Ok(self.coordinator.take());
        }
        self.read(line, env);
        Ok(None)
    }

    fn read(&self, line: Line, env: &mut Env) {
        let position = Position {
            offset: self.next,
            last_epoch: LeaderEpoch::NONE,
            leader_epoch: line.epoch,
            log_start: Offset::NONE,
        };
        let read = Read {
            position,
            follower: None,
            takes_follower: false,
            nearest: None,
            is_stable: false,
            max_bytes: READ_BYTES,
            at_least_one: true,
            watch_below: 0,
        };
        line.ask(Ask::Read(read), env);
    }

    pub fn advance(&mut self, line: Line, env: &mut Env) -> Option<Millis> {
        if self.resume_ms.take_if(|due| *due <= env.now.steady_ms).is_some() {
            self.read(line, env);
        }
        self.resume_ms
    }
}

/// Takes in the whole batches of a slice, and gives the offset after them. This blocks.
fn replay(coordinator: &mut Machine, slice: &Slice, mut next: Offset) -> Result<Offset, String> {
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
