//! What a log knows of transactions: those that are open, each producer's last marker, and the
//! ranges that were aborted. All of it follows from the batches, on leaders and followers alike.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use penstock_core::batch::{Header, Marker};
use penstock_core::{Offset, ProducerId};
use serde::{Deserialize, Serialize};

/// Of producers' last markers. Past this many, the older half is forgotten.
const MAX_MARKS: usize = 100_000;
/// Only a scan of a whole log, which knows no high watermark, comes near this.
const MAX_UNSETTLED: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transactions {
    open: BTreeMap<ProducerId, Open>,
    /// The first offsets of those.
    firsts: BTreeSet<Offset>,
    marks: BTreeMap<ProducerId, Mark>,
    /// Markers that may not be replicated yet, in order. They still hold readers back, and a
    /// truncation can take them back.
    unsettled: VecDeque<Ending>,
    /// The offset after the last marker that has left that list.
    settled_to: Offset,
    /// In the order of their markers.
    aborted: Vec<Aborted>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Open {
    pub epoch: i16,
    pub first: Offset,
    /// When this replica took its first batch, by the broker's clock.
    pub since_ms: i64,
}

/// A producer's last marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub offset: Offset,
    pub epoch: i16,
    pub coordinator_epoch: i32,
    /// The greatest of any of its markers here.
    pub serial: u64,
    pub wall_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Ending {
    producer: ProducerId,
    offset: Offset,
    ended: Option<Open>,
    replaced: Option<Mark>,
}

/// An entry of Kafka's `.txnindex`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aborted {
    pub producer: ProducerId,
    pub first: Offset,
    /// Its marker's.
    pub last: Offset,
    /// No transaction that ends later begins before this.
    pub last_stable: Offset,
}

impl Transactions {
    pub fn open_by(&self, producer: ProducerId) -> Option<&Open> {
        self.open.get(&producer)
    }

    pub fn open(&self) -> impl Iterator<Item = (ProducerId, &Open)> {
        self.open.iter().map(|(producer, open)| (*producer, open))
    }

    pub fn mark(&self, producer: ProducerId) -> Option<&Mark> {
        self.marks.get(&producer)
    }

    pub fn marks(&self) -> impl Iterator<Item = (ProducerId, &Mark)> {
        self.marks.iter().map(|(producer, mark)| (*producer, mark))
    }

    /// Every transaction with a record below this has a marker below the high watermark.
    pub fn last_stable(&self, high_watermark: Offset) -> Offset {
        let unsettled = self.unsettled.iter().filter(|ending| ending.offset >= high_watermark);
        let firsts = unsettled.filter_map(|ending| Some(ending.ended?.first));
        firsts.chain(self.firsts.first().copied()).fold(high_watermark, Offset::min)
    }

    /// Those that may have a record from `from` up to `to`.
    pub(crate) fn aborted_between(
        &self,
        from: Offset,
        to: Offset,
    ) -> impl Iterator<Item = &Aborted> {
        let mut is_complete = false;
        let candidates = self.ending_between(from, Offset(i64::MAX)).iter();
        candidates
            .take_while(move |one| !std::mem::replace(&mut is_complete, one.last_stable >= to))
            .filter(move |one| one.first < to)
    }

    /// Those whose markers lie from `from` up to `to`.
    pub(crate) fn ending_between(&self, from: Offset, to: Offset) -> &[Aborted] {
        let at = |offset| self.aborted.partition_point(|one| one.last < offset);
        &self.aborted[at(from)..at(to)]
    }

    /// Notes a batch that has its offsets. Only a control batch's records are looked at.
    #[inline]
    pub(crate) fn add(&mut self, header: &Header, records: &[u8], wall_ms: i64) {
        let Some((producer, epoch)) = header.producer().filter(|_| header.is_transactional())
        else {
            return;
        };
        let first = header.base_offset();
        if let Some(marker) = Marker::read(header, records) {
            self.end(&marker, first, wall_ms);
        // Compaction may leave an empty header after it has removed the marker.
        } else if !header.is_control()
            && header.record_count() > 0
            && !self.open.contains_key(&producer)
        {
            self.begin(producer, Open { epoch, first, since_ms: wall_ms });
        }
    }

    fn begin(&mut self, producer: ProducerId, open: Open) {
        self.firsts.insert(open.first);
        self.open.insert(producer, open);
    }

    fn end(&mut self, marker: &Marker, offset: Offset, wall_ms: i64) {
        let Marker { producer, epoch, coordinator_epoch, .. } = *marker;
        let ended = self.open.remove(&producer);
        if let Some(Open { first, .. }) = ended {
            self.firsts.remove(&first);
            let last_stable = self.firsts.first().copied().unwrap_or(offset + 1);
            let aborted = Aborted { producer, first, last: offset, last_stable };
            self.aborted.extend((!marker.commits).then_some(aborted));
        }
        if self.marks.len() >= MAX_MARKS {
            let mut offsets: Vec<_> = self.marks.values().map(|mark| mark.offset).collect();
            let median = *offsets.select_nth_unstable(MAX_MARKS / 2).1;
            self.marks.retain(|_, mark| mark.offset >= median);
        }
        let serial = marker.serial.max(self.mark(producer).map(|mark| mark.serial)).unwrap_or(0);
        let replaced =
            self.marks.insert(producer, Mark { offset, epoch, coordinator_epoch, serial, wall_ms });
        self.unsettled.push_back(Ending { producer, offset, ended, replaced });
        if self.unsettled.len() > MAX_UNSETTLED {
            self.settle(self.unsettled[0].offset + 1);
        }
    }

    pub(crate) fn settle(&mut self, high_watermark: Offset) {
        while let Some(ending) = self.unsettled.pop_front_if(|first| first.offset < high_watermark)
        {
            self.settled_to = ending.offset + 1;
        }
    }

    /// Whether [`truncate`](Self::truncate) can go back that far. If not, the log must be read anew.
    pub(crate) fn remembers(&self, end: Offset) -> bool {
        end >= self.settled_to
    }

    /// Takes back the batches from `end` on.
    pub(crate) fn truncate(&mut self, end: Offset) {
        self.firsts.split_off(&end);
        self.open.retain(|_, open| open.first < end);
        self.aborted.truncate(self.aborted.partition_point(|one| one.last < end));
        while let Some(ending) = self.unsettled.pop_back_if(|last| last.offset >= end) {
            match ending.replaced {
                Some(mark) => self.marks.insert(ending.producer, mark),
                None => self.marks.remove(&ending.producer),
            };
            if let Some(open) = ending.ended.filter(|open| open.first < end) {
                self.begin(ending.producer, open);
            }
        }
    }

    /// Gives the first offset of those that were open.
    pub(crate) fn forget_open(&mut self) -> Option<Offset> {
        self.open.clear();
        std::mem::take(&mut self.firsts).pop_first()
    }

    /// Adds to a replay what `earlier` knew from the deleted batches below `start`.
    pub(crate) fn merge_earlier(&mut self, earlier: &Self, start: Offset) {
        for (producer, open) in earlier.open().filter(|(_, open)| open.first < start) {
            if !self.marks.contains_key(&producer) {
                self.open.remove(&producer).map(|later| self.firsts.remove(&later.first));
                self.begin(producer, *open);
            }
        }
        for (producer, mark) in earlier.marks() {
            self.marks.entry(producer).or_insert(*mark);
        }
    }

    /// Forgets the aborted ranges whose markers have left the log. A reader that was told of one
    /// would drop the producer's records until it met that marker.
    pub(crate) fn forget_aborted(&mut self, has_left: impl Fn(Offset) -> bool) {
        self.aborted.retain(|one| !has_left(one.last));
    }

    pub(crate) fn expire(&mut self, before_ms: i64) {
        self.marks
            .retain(|producer, mark| mark.wall_ms >= before_ms || self.open.contains_key(producer));
    }
}
