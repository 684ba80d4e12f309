//! Offsets that were committed in a transaction and wait for its marker. They are stored by
//! producer, and become the group's committed offsets only when the transaction commits.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::batch::Marker;
use penstock_core::metadata::FeatureLevel;
use penstock_core::{ApiError, ErrorCode, ProducerId};
use serde::{Deserialize, Serialize};

use crate::request::offsets::{Committed, MAP_BYTES};
use crate::request::transactions::ProducerIdAndEpoch;
use crate::work::PIECE;
use crate::{MAX_STORED_BYTES, NamedPartition, Record, api_error};

/// How long a producer's last marker is remembered, to detect a late marker or offset commit.
const PRODUCER_EXPIRY_MS: i64 = 86_400_000;
/// The memory of a producer that has no offsets pending.
const PRODUCER_BYTES: usize = 128;

#[derive(Default)]
pub(crate) struct PendingOffsets {
    producers: BTreeMap<ProducerId, PendingTxnOffsets>,
    /// The producers that have offsets pending for each group.
    by_group: BTreeMap<String, BTreeSet<ProducerId>>,
    last_order: u64,
    /// The memory that `producers` counts as.
    bytes: usize,
}

/// One producer's pending offsets and last marker in this partition of the offsets topic.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct PendingTxnOffsets {
    /// The greatest producer epoch seen.
    epoch: i16,
    /// The serial of the producer's last marker.
    serial: u64,
    updated_ms: i64,
    /// The offsets by group, each with its order among all commits. The later commit wins,
    /// whichever transaction ends first.
    offsets: BTreeMap<String, BTreeMap<NamedPartition, (u64, Committed)>>,
}

impl PendingTxnOffsets {
    /// The size of the strings in the records that a commit would write, each with its group name.
    fn committed_bytes(&self) -> usize {
        let sizes = self.offsets.iter().flat_map(|(group, offsets)| {
            offsets.iter().map(|(at, (_, one))| one.position.stored_bytes(group, at))
        });
        sizes.sum()
    }

    /// The memory that the producer counts as, which covers what its commit would add to groups.
    fn bytes(&self) -> usize {
        let groups = self.offsets.iter().filter(|(_, offsets)| !offsets.is_empty());
        let sizes = groups.map(|(group, offsets)| {
            let each = offsets.iter().map(|(at, (_, one))| one.bytes(group, at));
            2 * (MAP_BYTES + group.len()) + each.sum::<usize>()
        });
        PRODUCER_BYTES + sizes.sum::<usize>()
    }
}

impl PendingOffsets {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn replay(&mut self, producer: ProducerId, txn: Option<PendingTxnOffsets>) {
        self.take(producer);
        let Some(txn) = txn else { return };
        for (group, offsets) in &txn.offsets {
            self.by_group.entry(group.clone()).or_default().insert(producer);
            self.last_order = offsets.values().map(|one| one.0).fold(self.last_order, u64::max);
        }
        self.bytes += txn.bytes();
        self.producers.insert(producer, txn);
    }

    fn take(&mut self, producer: ProducerId) -> PendingTxnOffsets {
        let Some(txn) = self.producers.remove(&producer) else { return Default::default() };
        self.bytes -= txn.bytes();
        for group in txn.offsets.keys() {
            let producers = self.by_group.get_mut(group).expect("every producer is indexed");
            producers.remove(&producer);
            if producers.is_empty() {
                self.by_group.remove(group);
            }
        }
        txn
    }

    fn store(&mut self, id: ProducerId, mut txn: PendingTxnOffsets, records: &mut Vec<Record>) {
        txn.offsets.retain(|_, offsets| !offsets.is_empty());
        records.push(Record::pending_offsets(id, Some(&txn)));
        self.replay(id, Some(txn));
    }

    /// The partitions of a group whose committed offset may be about to change.
    pub fn unstable(&self, group: &str) -> impl Iterator<Item = &NamedPartition> {
        let producers = self.by_group.get(group).into_iter().flatten();
        producers.flat_map(move |producer| self.producers[producer].offsets[group].keys())
    }

    /// Adds pending offsets. `serial` is that of the open transaction, if it was verified with the
    /// transaction coordinator. `admit` may refuse the bytes by which the memory would grow.
    pub fn add(
        &mut self,
        group: &str,
        (id_and_epoch, serial): (ProducerIdAndEpoch, Option<u64>),
        offsets: Vec<(NamedPartition, Committed)>,
        wall_ms: i64,
        records: &mut Vec<Record>,
        admit: impl FnOnce(usize) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let mut txn = self.producers.get(&id_and_epoch.producer).cloned().unwrap_or_default();
        if id_and_epoch.epoch < txn.epoch {
            return Err(api_error(ErrorCode::InvalidProducerEpoch));
        }
        if serial.is_some_and(|serial| serial <= txn.serial) {
            let cause = "the transaction has ended meanwhile";
            return Err(ErrorCode::CoordinatorNotAvailable.because(cause));
        }
        (txn.epoch, txn.updated_ms) = (id_and_epoch.epoch, wall_ms);
        let ordered = offsets.into_iter().map(|(at, one)| (at, (self.last_order + 1, one)));
        txn.offsets.entry(group.into()).or_default().extend(ordered);
        let record = Record::pending_offsets(id_and_epoch.producer, Some(&txn));
        let stored = record.value.map_or(0, |it| it.len());
        if stored.max(txn.committed_bytes()) > MAX_STORED_BYTES {
            return Err(api_error(ErrorCode::InvalidCommitOffsetSize));
        }
        let before = self.producers.get(&id_and_epoch.producer).map_or(0, PendingTxnOffsets::bytes);
        admit(txn.bytes().saturating_sub(before))?;
        self.store(id_and_epoch.producer, txn, records);
        Ok(())
    }

    /// Drops a group's pending offsets that `is_superseded` picks by partition and commit order.
    pub fn drop_where(
        &mut self,
        group: &str,
        is_superseded: impl Fn(&NamedPartition, u64) -> bool,
        records: &mut Vec<Record>,
    ) {
        for producer in self.by_group.get(group).cloned().unwrap_or_default() {
            let offsets = &self.producers[&producer].offsets[group];
            if offsets.iter().any(|(at, one)| is_superseded(at, one.0)) {
                let mut txn = self.take(producer);
                let offsets = txn.offsets.get_mut(group).expect("it was just looked at");
                offsets.retain(|at, one| !is_superseded(at, one.0));
                self.store(producer, txn, records);
            }
        }
    }

    /// Ends a transaction, and calls `apply` with each offset that commits. The committed offsets
    /// are stored before the pending ones are cleared, so a marker that a failover interrupts has
    /// the same effect when it is retried.
    pub fn end(
        &mut self,
        marker: &Marker,
        wall_ms: i64,
        level: FeatureLevel,
        records: &mut Vec<Record>,
        mut apply: impl FnMut(&str, NamedPartition, Committed),
    ) {
        let last = self.producers.get(&marker.producer).map_or(0, |txn| txn.serial);
        if marker.serial.is_some_and(|serial| serial <= last) {
            return;
        }
        let mut txn = self.take(marker.producer);
        let pending = std::mem::take(&mut txn.offsets);
        for (group, offsets) in pending.into_iter().filter(|_| marker.commits) {
            let is_superseded =
                |at: &_, order| offsets.get(at).is_some_and(|one: &(u64, _)| one.0 > order);
            self.drop_where(&group, is_superseded, records);
            for (at, (_, committed)) in offsets {
                records.push(Record::offset(&group, &at, &committed, level));
                apply(&group, at, committed);
            }
        }
        (txn.epoch, txn.serial) = (txn.epoch.max(marker.epoch), marker.serial.unwrap_or(last));
        self.store(marker.producer, PendingTxnOffsets { updated_ms: wall_ms, ..txn }, records);
    }

    /// Expires the idle producers in a piece that starts at `from`, and returns where any next
    /// piece starts. Offsets whose marker was lost expire when committed offsets would.
    pub fn expire(
        &mut self,
        from: ProducerId,
        wall_ms: i64,
        retention_ms: i64,
        records: &mut Vec<Record>,
    ) -> Option<ProducerId> {
        let is_old = |txn: &PendingTxnOffsets| {
            let kept_ms = if txn.offsets.is_empty() { 0 } else { retention_ms };
            wall_ms - txn.updated_ms > kept_ms.max(PRODUCER_EXPIRY_MS)
        };
        let next = self.producers.range(from..).nth(PIECE).map(|(producer, _)| *producer);
        let old = self.producers.range(from..).take(PIECE).filter(|(_, txn)| is_old(txn));
        for producer in old.map(|(producer, _)| *producer).collect::<Vec<_>>() {
            self.take(producer);
            records.push(Record::pending_offsets::<PendingTxnOffsets>(producer, None));
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::{LeaderEpoch, Offset, TopicId};

    use super::*;
    use crate::OffsetAndMetadata;

    const PRODUCER: ProducerIdAndEpoch = ProducerIdAndEpoch { producer: ProducerId(7), epoch: 0 };

    fn add(
        pending: &mut PendingOffsets,
        group: &str,
        serial: u64,
        partitions: i32,
    ) -> Option<ErrorCode> {
        let position = OffsetAndMetadata {
            offset: Offset(5),
            leader_epoch: LeaderEpoch(0),
            metadata: String::new(),
        };
        let topic = TopicId(Default::default());
        let committed = Committed { position, topic, wall_ms: 0, retention_ms: None };
        let offsets = (0..partitions).map(|index| (("t".into(), index), committed.clone()));
        let by = (PRODUCER, Some(serial));
        let outcome = pending.add(group, by, offsets.collect(), 0, &mut vec![], |_| Ok(()));
        outcome.err().map(|error| error.code)
    }

    /// Applies a commit marker, and returns how many offsets it commits.
    fn commit(pending: &mut PendingOffsets, serial: u64) -> usize {
        let (ProducerIdAndEpoch { producer, epoch }, serial, mut count) =
            (PRODUCER, Some(serial), 0);
        let marker = Marker { producer, epoch, commits: true, coordinator_epoch: 0, serial };
        pending.end(&marker, 0, FeatureLevel::NEWEST, &mut Vec::new(), |_, _, _| count += 1);
        count
    }

    #[test]
    fn offsets_that_arrive_after_their_marker_are_rejected() {
        let pending = &mut PendingOffsets::default();
        assert_eq!(commit(pending, 1), 0);
        assert_eq!(add(pending, "g", 1, 1), Some(ErrorCode::CoordinatorNotAvailable));
        assert_eq!(pending.unstable("g").count(), 0);
    }

    #[test]
    fn a_repeated_marker_does_not_end_the_next_transaction() {
        let pending = &mut PendingOffsets::default();
        assert_eq!((add(pending, "g", 1, 1), commit(pending, 1)), (None, 1));
        assert_eq!((add(pending, "g", 2, 3), commit(pending, 1)), (None, 0));
        assert_eq!((pending.unstable("g").count(), commit(pending, 2)), (3, 3));
    }

    #[test]
    fn offsets_are_bounded_by_what_their_commit_would_write() {
        let (pending, long) =
            (&mut PendingOffsets::default(), |letter: &str| letter.repeat(32_000));
        assert_eq!(add(pending, &long("a"), 1, 300), None);
        assert_eq!(add(pending, &long("b"), 1, 300), Some(ErrorCode::InvalidCommitOffsetSize));
        assert_eq!(commit(pending, 1), 300);
    }
}
