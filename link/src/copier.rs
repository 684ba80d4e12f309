//! One linked partition's leader as a consumer of the source: where to fetch next, which batches to
//! accept, and when the two logs can no longer be the same.
//!
//! The copy has the local leader epochs, so a new leader does not know the source's. It fetches its last
//! batch again and compares. That also gives it the source's epoch, by which the source itself then
//! reports a truncation.

use std::collections::VecDeque;

use penstock_core::batch::{Batch, Header};
use penstock_core::link_messages::SourceRead;
use penstock_core::metadata::{CopyPhase, LinkStop, PartitionLink};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{LeaderEpoch, Offset};

use crate::lag::Lag;
use crate::{Fetched, ProducerIds, Result};

/// A segment counts offsets in 31 bits, so empty batches break up a gap that is wider than this.
const MAX_GAP: i32 = 1 << 30;
/// The highest offset that is accepted, and the widest gap.
const MAX_OFFSET: Offset = Offset(1 << 62);
const MAX_FILLED_GAP: i64 = 1 << 44;
/// The shortest lag in which the source is taken to have removed tombstones.
const MIN_TOMBSTONE_MS: i64 = 60_000;

/// Where a fetch from the source starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub offset: Offset,
    /// The source's leader epoch of the last batch, if it is known.
    pub last_epoch: LeaderEpoch,
}

/// One partition of the source's response, with its batches verified and their producer ids translated.
#[derive(Debug)]
pub struct Answer {
    fetched: Fetched,
    batches: Vec<Batch>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    GoOn,
    /// The copy is to begin at this offset, once the metadata says so.
    Begin(Offset),
    /// The copy cannot go on now, for this reason.
    Wait(String),
    Stop(LinkStop),
}

pub struct Copier {
    /// The accepted batches that have yet to be written.
    pub queue: VecDeque<Batch>,
    /// The offset after the last accepted batch.
    next: Offset,
    last: Option<Header>,
    last_epoch: LeaderEpoch,
    /// Whether the source's present leader is known to have the last batch.
    is_checked: bool,
    source_start: Offset,
    source_end: Option<Offset>,
    /// The last stable offset of the previous response.
    last_stable: Offset,
    /// No transaction that began below this offset is still open after the accepted batches.
    decided_below: Offset,
    /// When the source last answered.
    heard_ms: i64,
    lag: Lag,
    /// Whether an operator has accepted missed tombstones, which holds until the copy has caught up.
    is_skipping: bool,
    /// When the copy last had all that the source had, and an end of the source that it has yet to reach.
    caught_up_ms: Option<i64>,
    goal: Option<(Offset, i64)>,
}

impl Answer {
    /// Checks the batches up to the first that is bad, which is an error only if it is the very first.
    pub fn new(mut fetched: Fetched, ids: ProducerIds) -> Result<Self> {
        let mut batches = Vec::new();
        if let Fetched::OutOfRange(start) | Fetched::Records(SourceRead { log_start: start, .. }) =
            fetched
            && start > MAX_OFFSET
        {
            return Err(format!("the source says that its log starts at offset {start}"));
        }
        while let Fetched::Records(read) = &mut fetched {
            match Self::next_batch(read) {
                Ok(Some(mut batch)) => {
                    if let Some((producer, _)) = batch.header.producer() {
                        batch.set_producer_id(ids.translate(producer));
                    }
                    batches.push(batch);
                }
                Err(cause) if batches.is_empty() => {
                    return Err(format!("the source sent a bad batch: {cause}"));
                }
                _ => break,
            }
        }
        Ok(Self { fetched, batches })
    }

    fn next_batch(read: &mut SourceRead) -> Result<Option<Batch>> {
        let batch = Batch::split_from(&mut read.records).map_err(|fault| fault.to_string())?;
        let is_sound = |header: &Header| {
            (Offset(0)..MAX_OFFSET).contains(&header.base_offset())
                && (0..MAX_GAP).contains(&header.last_offset_delta())
                && (0..=header.last_offset_delta() + 1).contains(&header.record_count())
                && header.codec().is_some()
        };
        match batch {
            Some(batch) if !is_sound(&batch.header) => Err("its header is impossible".into()),
            batch => Ok(batch),
        }
    }

    pub fn bytes(&self) -> usize {
        self.batches.iter().map(Batch::size).sum()
    }
}

/// Whether two batches are the same, but for records that compaction has removed from either.
fn is_same(ours: &Header, theirs: &Header) -> bool {
    let shape = |it: &Header| (it.base_offset(), it.next_offset(), it.producer(), it.sequenced());
    let is_whole =
        |it: &Header| it.record_count() == it.last_offset_delta() + 1 && !it.has_delete_horizon();
    shape(ours) == shape(theirs)
        && (ours.crc() == theirs.crc() || !is_whole(ours) || !is_whole(theirs))
}

fn truncated(evidence: String) -> Verdict {
    let cause = format!("the source has truncated records that were copied: {evidence}");
    Verdict::Stop(LinkStop { cause, is_skippable: false })
}

fn deleted(cause: String) -> Verdict {
    Verdict::Stop(LinkStop { cause, is_skippable: true })
}

impl Copier {
    /// For a log that ends at `end` with the batch `last`, and has no record that was copied before
    /// `since_ms`.
    pub fn new(end: Offset, last: Option<Header>, since_ms: i64) -> Self {
        let complete_ms = since_ms.max(last.map_or(0, |it| it.max_timestamp()));
        Self {
            queue: VecDeque::new(),
            next: end,
            last,
            last_epoch: LeaderEpoch::NONE,
            is_checked: false,
            source_start: Offset(0),
            source_end: None,
            last_stable: Offset(0),
            decided_below: Offset(0),
            heard_ms: complete_ms,
            lag: Lag::since(complete_ms),
            is_skipping: false,
            caught_up_ms: None,
            goal: None,
        }
    }

    pub fn position(&self) -> Position {
        let overlaps = !self.is_checked && self.last.is_some() && !is_removed(Rule::LinkOverlap);
        let offset = (self.next + -i64::from(overlaps)).max(self.source_start);
        let last_epoch = if offset > self.next { LeaderEpoch::NONE } else { self.last_epoch };
        Position { offset, last_epoch }
    }

    /// The source's leader may have changed, so the last batch is to be compared again.
    pub fn recheck(&mut self) {
        (self.is_checked, self.last_stable) = (false, Offset(0));
    }

    pub fn source_start(&self) -> Offset {
        self.source_start
    }

    pub fn source_end(&self) -> Option<Offset> {
        self.source_end
    }

    /// Takes the answer to a fetch from the present [`position`](Self::position). `tombstone_ms` is how
    /// long the source keeps a tombstone, if the topic is compacted.
    pub fn answered(
        &mut self,
        answer: Answer,
        link: &PartitionLink,
        tombstone_ms: Option<i64>,
        wall_ms: i64,
    ) -> Verdict {
        let (asked, next) = (self.position().offset, self.next);
        let read = match answer.fetched {
            Fetched::Records(read) => read,
            Fetched::Nothing => return Verdict::GoOn,
            Fetched::OutOfRange(start) if start > asked || asked > next => {
                self.source_start = start;
                return Verdict::GoOn;
            }
            Fetched::OutOfRange(_) => {
                return truncated(format!("its log ends below offset {next}"));
            }
            Fetched::Diverged(end) => {
                return truncated(format!("its log differs from offset {end} on, or earlier"));
            }
        };
        self.heard_ms = wall_ms;
        self.is_skipping |= link.phase == CopyPhase::Skipping;
        // An empty copy has no key that a tombstone could delete.
        if self.last.is_none() {
            self.lag = Lag::since(wall_ms);
        }
        (self.source_start, self.source_end) =
            (self.source_start.max(read.log_start), Some(read.high_watermark));
        self.goal.get_or_insert((read.high_watermark, wall_ms));
        // A full response may have had no room for this partition.
        let first = answer.batches.first().map(|batch| batch.header.base_offset());
        let Some(first) = first.or((read.high_watermark <= asked).then_some(asked)) else {
            return Verdict::GoOn;
        };
        let available = first.min(asked).max(next);
        if !link.has_begun() {
            return Verdict::Begin(if available > next { available } else { link.start });
        } else if available > next {
            let last = available + -1;
            return deleted(format!(
                "the source deleted offsets {next} to {last} before they were copied"
            ));
        } else if answer.batches.is_empty() && read.high_watermark < next {
            let end = read.high_watermark;
            return Verdict::Wait(format!(
                "the source's log ends at offset {end}, and the copy at {next}"
            ));
        }
        let retention_ms = tombstone_ms.unwrap_or(0).max(MIN_TOMBSTONE_MS);
        let may_miss_tombstones =
            tombstone_ms.is_some() && !self.is_skipping && self.lag.ms(wall_ms) > retention_ms;
        for batch in answer.batches {
            match self.accept(batch, may_miss_tombstones) {
                Verdict::GoOn => {}
                verdict => return verdict,
            }
        }
        self.is_checked = true;
        self.lag.update(self.next, read.high_watermark, retention_ms, wall_ms);
        // A response's last stable offset may be later than its high watermark's time, so the
        // previous response's counts.
        let earlier_stable = std::mem::replace(&mut self.last_stable, read.last_stable);
        if self.next >= read.high_watermark {
            self.decided_below = earlier_stable.min(read.last_stable);
            self.is_skipping = false;
        }
        Verdict::GoOn
    }

    fn accept(&mut self, batch: Batch, may_miss_tombstones: bool) -> Verdict {
        let (header, next) = (batch.header, self.next);
        let base = header.base_offset();
        if base < next {
            if !self.last.is_some_and(|last| is_same(&last, &header)) {
                return truncated(format!(
                    "its batch at offset {base} is not the one that was copied"
                ));
            }
            self.last_epoch = header.leader_epoch();
            return Verdict::GoOn;
        } else if base - next > MAX_FILLED_GAP {
            return Verdict::Wait(format!("the source skips from offset {next} to {base}"));
        } else if (base > next || header.record_count() <= header.last_offset_delta())
            && may_miss_tombstones
        {
            return deleted(format!(
                "the source has compacted its log from offset {next} on, and the copy is further behind \
                 than delete.retention.ms, so it may keep keys that were deleted"
            ));
        }
        while base - self.next > MAX_GAP.into() {
            let mut filler = Batch::empty(MAX_GAP);
            filler.header.assign(self.next, LeaderEpoch::NONE);
            self.next = filler.header.next_offset();
            self.queue.push_back(filler);
        }
        (self.next, self.last, self.last_epoch) =
            (header.next_offset(), Some(header), header.leader_epoch());
        self.queue.push_back(batch);
        Verdict::GoOn
    }

    /// Checks the oldest open transaction of a log that has every accepted batch.
    pub fn check_open(&self, first_offset: Offset) -> Option<LinkStop> {
        (first_offset.max(self.source_start) < self.decided_below).then(|| LinkStop {
            cause: format!(
                "the source has ended the transaction that began at offset {first_offset}, and removed \
                 its marker before that was copied"
            ),
            is_skippable: false,
        })
    }

    /// Notes that the copy is committed up to `offset`.
    pub fn committed(&mut self, offset: Offset) {
        if self.source_end.is_some_and(|end| end <= offset) && self.is_checked {
            (self.caught_up_ms, self.goal) = (Some(self.heard_ms), None);
        } else if let Some((_, seen_ms)) = self.goal.take_if(|goal| goal.0 <= offset) {
            self.caught_up_ms = Some(seen_ms);
        }
    }

    /// When the copy last had all that the source had. Until it first catches up, that is reckoned by
    /// its last batch's timestamp.
    pub fn caught_up_ms(&self) -> i64 {
        let dated = self.last.map(|it| it.max_timestamp()).filter(|ms| *ms >= 0);
        let first_seen = self.goal.map_or(self.heard_ms, |goal| goal.1);
        self.caught_up_ms.unwrap_or(dated.map_or(first_seen, |ms| ms.min(first_seen)))
    }
}
