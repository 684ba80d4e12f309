//! A consumer of one topic, which reads each partition in order. It joins no group and commits no
//! offsets.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use penstock_core::Offset;

use super::fetched::Fetched;
use super::{Isolation, Record};
use crate::{Bounds, Client, Error, Offsets, Position, Result, TopicPartition};

const PARTITION_BYTES: i32 = 1 << 20;
const IDLE_WAIT: Duration = Duration::from_millis(250);
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

/// Where to start in each partition. An offset outside the log is clamped to the log's start or
/// end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    At(Position),
    Offset(Offset),
    /// This many offsets before the end.
    Last(i64),
}

pub struct Consumer {
    client: Client,
    isolation: Isolation,
    /// The next offset of each partition that has more to give.
    positions: Offsets,
    /// The offset to stop at in each partition, or `None` when following new records.
    ends: Option<Offsets>,
    /// When following a whole topic, the topic's name and the time of the last check for new
    /// partitions.
    watched: Option<(String, Instant)>,
    fetched: VecDeque<(TopicPartition, Fetched)>,
    /// When the current run of empty fetches began.
    idle_since: Option<Instant>,
}

/// The result of one poll.
pub enum Polled {
    Records(TopicPartition, Vec<(Offset, Record)>),
    /// These offsets were deleted before they could be read.
    Missed(TopicPartition, std::ops::Range<Offset>),
    /// There are no records yet, so the caller should poll again.
    Nothing,
    End,
}

impl Consumer {
    /// Reads these partitions, or all if none is named. Without `follow`, the consumer stops at the
    /// current high watermarks, or at the last stable offsets for `read_committed`.
    pub fn new(
        mut client: Client,
        topic: &str,
        partitions: &[i32],
        start: Start,
        follow: bool,
        isolation: Isolation,
    ) -> Result<Self> {
        let ids = client.topic(topic)?.select(partitions)?;
        let bounds = client.bounds(&ids)?;
        let ends = match isolation {
            Isolation::Committed => client.stable_ends(&ids)?,
            Isolation::Uncommitted => {
                bounds.iter().map(|(id, log)| (id.clone(), log.end)).collect()
            }
        };
        let wanted = |id: &TopicPartition, log: &Bounds| match start {
            Start::At(Position::Earliest) => log.start,
            Start::Offset(offset) => offset,
            Start::Last(count) => Offset(ends[id].0.saturating_sub(count)),
            Start::At(_) => ends[id],
        };
        let positions = match start {
            Start::At(time @ Position::Time(_)) => client.list_offsets(&ids, time)?,
            _ => {
                bounds.iter().map(|(id, log)| (id.clone(), log.nearest(wanted(id, log)))).collect()
            }
        };
        Ok(Self {
            client,
            isolation,
            positions,
            ends: (!follow).then_some(ends),
            watched: (follow && partitions.is_empty()).then(|| (topic.into(), Instant::now())),
            fetched: VecDeque::new(),
            idle_since: None,
        })
    }

    /// Whether the next poll goes to the brokers, and so may wait.
    pub fn is_drained(&self) -> bool {
        self.fetched.is_empty()
    }

    /// Returns the records of at most one batch.
    pub fn poll(&mut self) -> Result<Polled> {
        let Some((id, batches)) = self.fetched.front_mut() else { return self.fetch() };
        let position = self.positions.get_mut(id).expect("only open partitions are fetched");
        let Some(mut records) = batches.next_batch(id, position)? else {
            self.fetched.pop_front();
            return Ok(Polled::Nothing);
        };
        self.idle_since = None;
        records.retain(|(offset, _)| self.ends.as_ref().is_none_or(|ends| *offset < ends[id]));
        Ok(Polled::Records(id.clone(), records))
    }

    fn fetch(&mut self) -> Result<Polled> {
        if let Some(ends) = &self.ends {
            self.positions.retain(|id, position| *position < ends[id]);
            let Some((id, position)) = self.positions.first_key_value() else {
                return Ok(Polled::End);
            };
            if self.idle_since.is_some_and(|since| since.elapsed() > self.client.timeout()) {
                let cause = format!("{id} gives nothing from offset {position} to {}", ends[id]);
                return Err(Error::Unavailable(cause));
            }
        }
        self.discover()?;
        // While any leader has records, a long poll on an idle leader would delay them.
        let wait = if self.idle_since.is_some() { IDLE_WAIT } else { Duration::ZERO };
        self.idle_since.get_or_insert_with(Instant::now);
        for (id, batches) in
            self.client.fetch(&self.positions, self.isolation, PARTITION_BYTES, wait)?
        {
            match batches {
                Some(batches) => self.fetched.push_back((id, batches)),
                None => return self.skip_deleted(id),
            }
        }
        Ok(Polled::Nothing)
    }

    fn discover(&mut self) -> Result<()> {
        if let Some((topic, checked_at)) = &mut self.watched
            && checked_at.elapsed() > DISCOVERY_INTERVAL
        {
            *checked_at = Instant::now();
            for partition in self.client.topic(topic)?.partitions {
                self.positions.entry(partition.id).or_insert(Offset(0));
            }
        }
        Ok(())
    }

    fn skip_deleted(&mut self, id: TopicPartition) -> Result<Polled> {
        let (log, position) =
            (self.client.bounds(std::slice::from_ref(&id))?[&id], self.positions[&id]);
        if position > log.end {
            return Err(Error::Invalid(format!(
                "{id} now ends at offset {}, before the {position} that was reached. It has been \
                 truncated or created anew",
                log.end
            )));
        }
        self.positions.insert(id.clone(), log.nearest(position));
        let missed = position..log.start;
        Ok(if missed.is_empty() { Polled::Nothing } else { Polled::Missed(id, missed) })
    }
}
