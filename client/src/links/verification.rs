//! Compares a linked partition with its source, record by record, as `read_committed` consumers see
//! them. The source is read through a broker, which has the link's credentials.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use penstock_core::Offset;
use penstock_core::link_messages::{LinkAnswer, LinkQuery, SourceRead};

use crate::records::{Fetched, Isolation, Record};
use crate::{Client, Error, Result, TopicPartition};

const FETCH_BYTES: i32 = 4 << 20;
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verified {
    /// The offsets that both sides had when the comparison began.
    pub offsets: std::ops::Range<Offset>,
    /// How many records were the same on both sides.
    pub records: u64,
    /// The first difference, at which the comparison ended.
    pub difference: Option<(Offset, Difference)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    OnlyHere,
    OnlyOnSource,
    Changed,
}

/// One side's records, in order.
struct Side {
    is_source: bool,
    next: Offset,
    /// The log start offset, as last seen.
    start: Offset,
    end: Offset,
    records: VecDeque<(Offset, Record)>,
    fetched: Fetched,
}

impl Side {
    fn new(is_source: bool, start: Offset, end: Offset) -> Self {
        Self {
            is_source,
            next: start,
            start,
            end,
            records: VecDeque::new(),
            fetched: Fetched::default(),
        }
    }

    /// The offset of the next record, which is read if need be.
    fn peek(&mut self, id: &TopicPartition, client: &mut Client) -> Result<Option<Offset>> {
        let mut asked: Option<(Offset, Instant)> = None;
        while self.records.is_empty() && self.next < self.end {
            match self.fetched.next_batch(id, &mut self.next)? {
                Some(records) => {
                    self.records.extend(records.into_iter().filter(|it| it.0 < self.end))
                }
                None => match asked.filter(|it| it.0 == self.next) {
                    None => {
                        asked = Some((self.next, Instant::now()));
                        self.fetch(id, client)?;
                    }
                    // A broker answers with nothing while it loads records from its disk or bucket.
                    Some((_, since)) if since.elapsed() < client.timeout() / 3 => {
                        std::thread::sleep(POLL);
                        self.fetch(id, client)?;
                    }
                    // Compaction may have left nothing before the last stable offset.
                    Some(_) => self.end = self.next,
                },
            }
        }
        Ok(self.records.front().map(|record| record.0))
    }

    fn fetch(&mut self, id: &TopicPartition, client: &mut Client) -> Result<()> {
        if self.is_source {
            let read = client.read_source(id, self.next)?;
            (self.start, self.fetched) = (read.log_start, Fetched::of_source(read));
        } else {
            let at = BTreeMap::from([(id.clone(), self.next)]);
            match client
                .fetch(&at, Isolation::Committed, FETCH_BYTES, Duration::ZERO)?
                .remove(id)
                .flatten()
            {
                Some(fetched) => self.fetched = fetched,
                None => self.start = client.bounds(std::slice::from_ref(id))?[id].start,
            }
        }
        self.next = self.next.max(self.start);
        Ok(())
    }
}

impl Client {
    fn read_source(&mut self, id: &TopicPartition, offset: Offset) -> Result<SourceRead> {
        let query = LinkQuery::ReadSource { topic: id.topic.clone(), partition: id.index, offset };
        match self.retry(|client| client.query_links(None, &query))? {
            LinkAnswer::Read(read) => Ok(read),
            _ => Err(Error::omitted("the source's records")),
        }
    }

    /// Compares the records below `copied`. In a compacted topic, a side may lack a record that a later
    /// one of its key has replaced, and a tombstone whose key that side no longer has.
    pub fn verify_link(
        &mut self,
        id: &TopicPartition,
        copied: Offset,
        is_compacted: bool,
    ) -> Result<Verified> {
        let ids = std::slice::from_ref(id);
        let (start, end) = (self.bounds(ids)?[id].start, self.stable_ends(ids)?[id].min(copied));
        let mut first = self.read_source(id, start)?;
        if first.log_start > start {
            first = self.read_source(id, first.log_start)?;
        }
        // A promotion has aborted the transactions that may still be open on the source.
        let end =
            if first.last_stable < first.high_watermark { end.min(first.last_stable) } else { end };
        let offsets = start.max(first.log_start).min(end)..end;
        // The source's records past the copy's end may replace earlier ones.
        let mut theirs = Side::new(true, offsets.start, first.last_stable);
        let mut ours = Side::new(false, offsets.start, end);
        theirs.fetched = Fetched::of_source(first);
        let (mut records, mut unmatched) = (0, HashMap::<Bytes, (Offset, Difference)>::new());
        let difference = loop {
            let next = [ours.peek(id, self)?, theirs.peek(id, self)?];
            let offset = next.into_iter().flatten().min();
            let Some(offset) = offset.filter(|offset| *offset < end || !unmatched.is_empty())
            else {
                // The copy may have been compacted by records that came after the comparison began.
                break self.first_unreplaced(id, end, unmatched)?;
            };
            let is_kept = offset >= ours.start.max(theirs.start) && offset < end;
            let [own, other] = [&mut ours, &mut theirs]
                .map(|it| it.records.pop_front_if(|it| it.0 == offset).map(|it| it.1));
            let (record, kind) = match (own, other) {
                (Some(own), Some(other)) if own != other => {
                    break Some((offset, Difference::Changed));
                }
                (Some(record), Some(_)) => (record, None),
                (Some(record), None) => (record, Some(Difference::OnlyHere)),
                (None, record) => {
                    (record.expect("one side has the offset"), Some(Difference::OnlyOnSource))
                }
            };
            records += u64::from(kind.is_none());
            match (record.key.filter(|_| is_compacted), kind.filter(|_| is_kept)) {
                (Some(key), Some(kind)) if record.value.is_some() => {
                    unmatched.insert(Bytes::copy_from_slice(&key), (offset, kind));
                }
                (Some(key), _) => _ = unmatched.remove(&key),
                (None, Some(kind)) => break Some((offset, kind)),
                (None, None) => {}
            }
        };
        Ok(Verified { offsets, records, difference })
    }

    /// The first of the `unmatched` records whose key has no record from `from` on in the copy.
    fn first_unreplaced(
        &mut self,
        id: &TopicPartition,
        from: Offset,
        mut unmatched: HashMap<Bytes, (Offset, Difference)>,
    ) -> Result<Option<(Offset, Difference)>> {
        let mut later = Side::new(false, from, self.stable_ends(std::slice::from_ref(id))?[id]);
        while !unmatched.is_empty() && later.peek(id, self)?.is_some() {
            later
                .records
                .drain(..)
                .filter_map(|it| it.1.key)
                .for_each(|key| _ = unmatched.remove(&key));
        }
        Ok(unmatched.into_values().min_by_key(|it| it.0))
    }
}
