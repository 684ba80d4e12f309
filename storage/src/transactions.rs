//! A log's transaction state: open transactions, each producer's last marker, and aborted ranges.
//! All of the state derives from the batches, on leaders and followers alike.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use penstock_core::batch::{Header, Marker};
use penstock_core::{Offset, ProducerId};
use serde::{Deserialize, Serialize};

/// The most producers whose last marker is remembered. Past this many, the older half is forgotten.
const MAX_LAST_MARKERS: usize = 100_000;
/// The most unreplicated markers. Only a whole log's scan, which has no high watermark, nears it.
const MAX_UNREPLICATED: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transactions {
    open: BTreeMap<ProducerId, OpenTxn>,
    /// The first offset of each open transaction.
    firsts: BTreeSet<Offset>,
    last_markers: BTreeMap<ProducerId, LastMarker>,
    /// The markers that may not be replicated yet, in order. Their transactions still hold back the
    /// last stable offset, and a truncation can undo them.
    unreplicated: VecDeque<UnreplicatedTxn>,
    /// The offset after the last marker that was removed from `unreplicated`.
    replicated_to: Offset,
    /// The aborted transactions, in the order of their markers.
    aborted: Vec<AbortedTxn>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenTxn {
    pub epoch: i16,
    pub first: Offset,
    /// When this replica appended the transaction's first batch, by the broker's clock.
    pub since_ms: i64,
}

/// A producer's last marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastMarker {
    pub offset: Offset,
    pub epoch: i16,
    pub coordinator_epoch: i32,
    /// The greatest serial of any of the producer's markers in this log.
    pub serial: u64,
    pub wall_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct UnreplicatedTxn {
    producer: ProducerId,
    offset: Offset,
    ended: Option<OpenTxn>,
    replaced: Option<LastMarker>,
}

/// An entry of Kafka's `.txnindex`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AbortedTxn {
    pub producer: ProducerId,
    pub first: Offset,
    /// The offset of the abort marker.
    pub last: Offset,
    /// No transaction that ends later begins before this offset.
    pub last_stable: Offset,
}

impl Transactions {
    pub fn open_by(&self, producer: ProducerId) -> Option<&OpenTxn> {
        self.open.get(&producer)
    }

    pub fn open(&self) -> impl Iterator<Item = (ProducerId, &OpenTxn)> {
        self.open.iter().map(|(producer, open)| (*producer, open))
    }

    pub fn last_marker(&self, producer: ProducerId) -> Option<&LastMarker> {
        self.last_markers.get(&producer)
    }

    /// The state of a log that starts after these markers.
    pub(crate) fn after(last_markers: Vec<(ProducerId, LastMarker)>) -> Self {
        Self { last_markers: last_markers.into_iter().collect(), ..Self::default() }
    }

    /// Each producer's last marker, or the one before an unreplicated one, if that is below `offset`.
    pub(crate) fn last_markers_below(&self, offset: Offset) -> Vec<(ProducerId, LastMarker)> {
        let replaced =
            self.unreplicated.iter().filter_map(|txn| Some((txn.producer, txn.replaced?)));
        let all = replaced.chain(self.last_markers().map(|(producer, marker)| (producer, *marker)));
        all.filter(|(_, marker)| marker.offset < offset).collect()
    }

    pub(crate) fn last_marker_count(&self) -> usize {
        self.last_markers.len()
    }

    pub fn last_markers(&self) -> impl Iterator<Item = (ProducerId, &LastMarker)> {
        self.last_markers.iter().map(|(producer, last_marker)| (*producer, last_marker))
    }

    /// The last stable offset. Every transaction with a record below that offset has a marker below
    /// the high watermark.
    pub fn last_stable(&self, high_watermark: Offset) -> Offset {
        let unreplicated = self.unreplicated.iter().filter(|txn| txn.offset >= high_watermark);
        let firsts = unreplicated.filter_map(|txn| Some(txn.ended?.first));
        firsts.chain(self.firsts.first().copied()).fold(high_watermark, Offset::min)
    }

    /// The aborted transactions that may have a record from `from` up to `to`.
    pub(crate) fn aborted_between(
        &self,
        from: Offset,
        to: Offset,
    ) -> impl Iterator<Item = &AbortedTxn> {
        let mut is_complete = false;
        let candidates = self.ending_between(from, Offset(i64::MAX)).iter();
        candidates
            .take_while(move |one| !std::mem::replace(&mut is_complete, one.last_stable >= to))
            .filter(move |one| one.first < to)
    }

    /// The aborted transactions whose markers lie from `from` up to `to`.
    pub(crate) fn ending_between(&self, from: Offset, to: Offset) -> &[AbortedTxn] {
        let at = |offset| self.aborted.partition_point(|one| one.last < offset);
        &self.aborted[at(from)..at(to)]
    }

    /// Records a batch that has its offsets. `records` is read only for a control batch.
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
            self.begin(producer, OpenTxn { epoch, first, since_ms: wall_ms });
        }
    }

    fn begin(&mut self, producer: ProducerId, open: OpenTxn) {
        self.firsts.insert(open.first);
        self.open.insert(producer, open);
    }

    fn end(&mut self, marker: &Marker, offset: Offset, wall_ms: i64) {
        let Marker { producer, epoch, coordinator_epoch, .. } = *marker;
        let ended = self.open.remove(&producer);
        if let Some(OpenTxn { first, .. }) = ended {
            self.firsts.remove(&first);
            let last_stable = self.firsts.first().copied().unwrap_or(offset + 1);
            let aborted = AbortedTxn { producer, first, last: offset, last_stable };
            self.aborted.extend((!marker.commits).then_some(aborted));
        }
        if self.last_markers.len() >= MAX_LAST_MARKERS {
            let mut offsets: Vec<_> = self.last_markers.values().map(|it| it.offset).collect();
            let median = *offsets.select_nth_unstable(MAX_LAST_MARKERS / 2).1;
            self.last_markers.retain(|_, last_marker| last_marker.offset >= median);
        }
        let serial = marker.serial.max(self.last_marker(producer).map(|it| it.serial)).unwrap_or(0);
        let last_marker = LastMarker { offset, epoch, coordinator_epoch, serial, wall_ms };
        let replaced = self.last_markers.insert(producer, last_marker);
        self.unreplicated.push_back(UnreplicatedTxn { producer, offset, ended, replaced });
        if self.unreplicated.len() > MAX_UNREPLICATED {
            self.on_high_watermark(self.unreplicated[0].offset + 1);
        }
    }

    pub(crate) fn on_high_watermark(&mut self, high_watermark: Offset) {
        while let Some(txn) = self.unreplicated.pop_front_if(|it| it.offset < high_watermark) {
            self.replicated_to = txn.offset + 1;
        }
    }

    /// Whether [`truncate`](Self::truncate) can go back to `end`. If not, the log must be replayed.
    pub(crate) fn can_truncate_to(&self, end: Offset) -> bool {
        end >= self.replicated_to
    }

    /// Undoes the batches from `end` on.
    pub(crate) fn truncate(&mut self, end: Offset) {
        self.firsts.split_off(&end);
        self.open.retain(|_, open| open.first < end);
        self.aborted.truncate(self.aborted.partition_point(|one| one.last < end));
        while let Some(txn) = self.unreplicated.pop_back_if(|last| last.offset >= end) {
            match txn.replaced {
                Some(last_marker) => self.last_markers.insert(txn.producer, last_marker),
                None => self.last_markers.remove(&txn.producer),
            };
            if let Some(open) = txn.ended.filter(|open| open.first < end) {
                self.begin(txn.producer, open);
            }
        }
    }

    /// Forgets all open transactions, and returns the lowest of their first offsets.
    pub(crate) fn forget_open(&mut self) -> Option<Offset> {
        self.open.clear();
        std::mem::take(&mut self.firsts).pop_first()
    }

    /// Adds to a replay what `earlier` knew from the deleted batches below `start`.
    pub(crate) fn merge_earlier(&mut self, earlier: &Self, start: Offset) {
        for (producer, open) in earlier.open().filter(|(_, open)| open.first < start) {
            if !self.last_markers.contains_key(&producer) {
                self.open.remove(&producer).map(|later| self.firsts.remove(&later.first));
                self.begin(producer, *open);
            }
        }
        for (producer, last_marker) in earlier.last_markers() {
            self.last_markers.entry(producer).or_insert(*last_marker);
        }
    }

    /// Forgets the aborted ranges whose markers have left the log. A consumer that was told of such
    /// a range would drop the producer's records while it waited for the missing marker.
    pub(crate) fn forget_aborted(&mut self, has_left: impl Fn(Offset) -> bool) {
        self.aborted.retain(|one| !has_left(one.last));
    }

    pub(crate) fn expire(&mut self, before_ms: i64) {
        self.last_markers.retain(|producer, last_marker| {
            last_marker.wall_ms >= before_ms || self.open.contains_key(producer)
        });
    }
}
