//! Reads one page of records from several partitions, forwards or backwards, in order of time.
//!
//! Timestamps need not rise within a partition, so a record is ranked by the furthest timestamp that
//! its partition has reached. A page then takes an unbroken run from each partition, and paging skips
//! and repeats nothing.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use penstock_client::records::{Record, TxnState};
use penstock_client::{Client, Result, TopicPartition};
use penstock_core::Offset;
use serde_json::Value;

use super::{Filter, Shower};

/// How long a search reads before it reports its progress. Its partitions share this time.
const SEARCH_TIME: Duration = Duration::from_millis(400);
/// After this long, no further partition is read.
const MAX_TIME: Duration = Duration::from_secs(5);
/// How long a fetch's records may take past their deadline. A record can be slow to decode, as when
/// it names a schema that the registry must be asked for.
const MAX_OVERRUN: Duration = Duration::from_millis(500);
const PAGE_FETCH_BYTES: i32 = 128 << 10;
const SEARCH_FETCH_BYTES: i32 = 1 << 20;
/// The log is read only forwards, so going back means reading windows of offsets, each larger than
/// the last up to this size.
const MAX_WINDOW: i64 = 1 << 20;
/// A fetch does not stop at its window's end, so a small window asks for this much for each offset.
const BYTES_PER_OFFSET: i64 = 1 << 10;

/// One partition's part of a reading.
pub(crate) struct Cursor {
    pub id: TopicPartition,
    /// The offsets that are left to read. Reading takes them from the start, or backwards from the end.
    pub left: Range<Offset>,
}

pub(crate) struct Reading<'a> {
    pub filter: &'a Filter<'a>,
    pub shower: &'a Shower<'a>,
    pub is_backward: bool,
    pub count: usize,
}

/// The best records so far, by their rank, their cursor's index and their offset. Reading backwards,
/// ranks and offsets are negated.
type Best = BTreeMap<(i64, usize, i64), Value>;

/// Calls `visit` with each record of `offsets` until it returns false, or `deadline` has passed and
/// a fetch is used up or has overrun. Returns the first offset that was not accepted.
fn visit_records(
    client: &mut Client,
    (id, offsets): (&TopicPartition, Range<Offset>),
    (bytes, deadline): (i32, Option<Instant>),
    mut visit: impl FnMut(Offset, Record, Option<TxnState>) -> bool,
) -> Result<Offset> {
    let mut position = offsets.start;
    let is_late = |by| deadline.is_some_and(|deadline| deadline.elapsed() > by);
    while position < offsets.end {
        let (before, mut inspected) = (position, client.inspect(id, position, bytes)?);
        while position < offsets.end
            && let Some(batch) = inspected.next_batch(id, &mut position)?
        {
            for (offset, record) in batch.records {
                if offset >= offsets.end || !visit(offset, record, batch.transaction) {
                    return Ok(offset.min(offsets.end));
                } else if is_late(MAX_OVERRUN) {
                    return Ok(offset + 1);
                }
            }
        }
        if position == before || is_late(Duration::ZERO) {
            break;
        }
    }
    Ok(position.min(offsets.end))
}

/// The record at exactly this offset, if there is one.
pub(crate) fn read_one(
    client: &mut Client,
    id: &TopicPartition,
    offset: Offset,
) -> Result<Option<(Record, Option<TxnState>)>> {
    let mut found = None;
    visit_records(client, (id, offset..offset + 1), (1, None), |_, record, state| {
        found = Some((record, state));
        true
    })?;
    Ok(found)
}

impl Reading<'_> {
    /// Returns the records oldest first, and takes what it has read off the cursors.
    pub fn run(&self, client: &mut Client, cursors: &mut [Cursor]) -> Result<Vec<Value>> {
        let (began, mut best) = (Instant::now(), Best::new());
        let unread = Vec::from_iter((0..cursors.len()).filter(|at| !cursors[*at].left.is_empty()));
        let share = if self.filter.is_empty() {
            MAX_TIME
        } else {
            SEARCH_TIME / unread.len().max(1) as u32
        };
        for at in unread.into_iter().take_while(|_| began.elapsed() < MAX_TIME) {
            let bytes = if self.filter.is_empty() { PAGE_FETCH_BYTES } else { SEARCH_FETCH_BYTES };
            let budget = (bytes, Instant::now() + share);
            match self.is_backward {
                true => self.backward(client, (at, &mut cursors[at]), budget, &mut best)?,
                false => self.forward(client, (at, &mut cursors[at]), budget, &mut best)?,
            }
            // The records that this partition has displaced are left to read again.
            while best.len() > self.count
                && let Some(((_, at, offset), _)) = best.pop_last()
            {
                let left = &mut cursors[at].left;
                if self.is_backward {
                    left.end = Offset(1 - offset)
                } else {
                    left.start = Offset(offset)
                }
            }
        }
        let mut records: Vec<_> = best.into_values().collect();
        if self.is_backward {
            records.reverse();
        }
        Ok(records)
    }

    /// Whether a record of this rank, in the partition being read, would be on the page.
    fn has_room(&self, best: &Best, rank: i64) -> bool {
        self.count
            .checked_sub(1)
            .is_some_and(|last| best.keys().nth(last).is_none_or(|worst| rank < worst.0))
    }

    fn forward(
        &self,
        client: &mut Client,
        (at, cursor): (usize, &mut Cursor),
        (bytes, deadline): (i32, Instant),
        best: &mut Best,
    ) -> Result<()> {
        let (id, mut rank, budget) = (&cursor.id, i64::MIN, (bytes, Some(deadline)));
        cursor.left.start =
            visit_records(client, (id, cursor.left.clone()), budget, |offset, record, state| {
                rank = rank.max(record.timestamp_ms);
                let has_room = self.has_room(best, rank);
                if has_room && self.filter.matches(&record) {
                    best.insert(
                        (rank, at, offset.0),
                        self.shower.record(id.index, offset, &record, state),
                    );
                }
                has_room
            })?;
        Ok(())
    }

    fn backward(
        &self,
        client: &mut Client,
        (at, Cursor { id, left }): (usize, &mut Cursor),
        (bytes, deadline): (i32, Instant),
        best: &mut Best,
    ) -> Result<()> {
        // The first window is always read whole, so that every reading makes progress.
        let (mut size, mut window_deadline) = (self.count as i64 + 1, None);
        let mut rank = i64::MIN;
        while left.start < left.end
            && (rank == i64::MIN || self.has_room(best, rank) || self.filter.is_empty())
        {
            let window = left.start.max(left.end + -size)..left.end;
            let (mut matches, mut oldest) = (VecDeque::new(), i64::MIN);
            let reached = visit_records(
                client,
                (id, window.clone()),
                ((size * BYTES_PER_OFFSET).min(bytes.into()) as i32, window_deadline),
                |offset, record, state| {
                    let own_rank = record.timestamp_ms.saturating_neg();
                    oldest = oldest.max(own_rank);
                    if self.filter.matches(&record) {
                        matches.drain(..matches.len().saturating_sub(self.count));
                        matches.push_back((
                            own_rank,
                            offset,
                            self.shower.record(id.index, offset, &record, state),
                        ));
                    }
                    true
                },
            )?;
            if reached < window.end {
                break;
            }
            for (own_rank, offset, shown) in matches.into_iter().rev() {
                rank = rank.max(own_rank);
                if !self.has_room(best, rank) {
                    left.end = offset + 1;
                    return Ok(());
                }
                best.insert((rank, at, -offset.0), shown);
            }
            (left.end, rank) = (window.start, rank.max(oldest));
            (size, window_deadline) = ((size * 4).min(MAX_WINDOW), Some(deadline));
            if Instant::now() > deadline {
                break;
            }
        }
        Ok(())
    }
}
