//! Offsets that were committed in a transaction, and wait for its marker. They are stored by
//! producer, and become a group's own only when it commits.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::batch::Marker;
use penstock_core::metadata::FeatureLevel;
use penstock_core::{ApiError, ErrorCode, ProducerId};
use serde::{Deserialize, Serialize};

use crate::offsets::Committed;
use crate::transactions::ProducerIdAndEpoch;
use crate::{MAX_STORED_BYTES, NamedPartition, Record, refusal};

/// A producer's last marker is remembered this long, to know a late marker or commit by.
const MEMORY_MS: i64 = 86_400_000;

#[derive(Default)]
pub(crate) struct Pending {
    producers: BTreeMap<ProducerId, Stake>,
    /// The producers that have offsets pending for each group.
    by_group: BTreeMap<String, BTreeSet<ProducerId>>,
    last_order: u64,
}

/// One producer's part in this partition of the offsets topic.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Stake {
    /// The greatest that it has been seen in.
    epoch: i16,
    /// Of its last marker.
    serial: u64,
    updated_ms: i64,
    /// By group, each with its place among all commits: a later one wins, whichever ends first.
    offsets: BTreeMap<String, BTreeMap<NamedPartition, (u64, Committed)>>,
}

impl Stake {
    /// Of the texts in the records that a commit makes of it, each of which repeats its group's name.
    fn committed_bytes(&self) -> usize {
        let sizes = self.offsets.iter().flat_map(|(group, offsets)| {
            offsets.iter().map(|(at, (_, one))| one.position.stored_bytes(group, at))
        });
        sizes.sum()
    }
}

impl Pending {
    pub fn replay(&mut self, producer: ProducerId, stake: Option<Stake>) {
        self.take(producer);
        let Some(stake) = stake else { return };
        for (group, offsets) in &stake.offsets {
            self.by_group.entry(group.clone()).or_default().insert(producer);
            self.last_order = offsets.values().map(|one| one.0).fold(self.last_order, u64::max);
        }
        self.producers.insert(producer, stake);
    }

    fn take(&mut self, producer: ProducerId) -> Stake {
        let stake = self.producers.remove(&producer).unwrap_or_default();
        for group in stake.offsets.keys() {
            let producers = self.by_group.get_mut(group).expect("every stake is listed");
            producers.remove(&producer);
            if producers.is_empty() {
                self.by_group.remove(group);
            }
        }
        stake
    }

    fn store(&mut self, producer: ProducerId, mut stake: Stake, records: &mut Vec<Record>) {
        stake.offsets.retain(|_, offsets| !offsets.is_empty());
        records.push(Record::stake(producer, Some(&stake)));
        self.replay(producer, Some(stake));
    }

    /// The partitions of a group whose committed offset may be about to change.
    pub fn unstable(&self, group: &str) -> impl Iterator<Item = &NamedPartition> {
        let producers = self.by_group.get(group).into_iter().flatten();
        producers.flat_map(move |producer| self.producers[producer].offsets[group].keys())
    }

    /// `serial` is that of the transaction which the coordinator said is open, if it was asked.
    pub fn add(
        &mut self,
        group: &str,
        (holder, serial): (ProducerIdAndEpoch, Option<u64>),
        offsets: Vec<(NamedPartition, Committed)>,
        wall_ms: i64,
        records: &mut Vec<Record>,
    ) -> Result<(), ApiError> {
        let mut stake = self.producers.get(&holder.producer).cloned().unwrap_or_default();
        if holder.epoch < stake.epoch {
            return Err(refusal(ErrorCode::InvalidProducerEpoch));
        }
        if serial.is_some_and(|serial| serial <= stake.serial) {
            return Err(
                ErrorCode::CoordinatorNotAvailable.because("the transaction has ended meanwhile")
            );
        }
        (stake.epoch, stake.updated_ms) = (holder.epoch, wall_ms);
        let ordered =
            offsets.into_iter().map(|(at, committed)| (at, (self.last_order + 1, committed)));
        stake.offsets.entry(group.into()).or_default().extend(ordered);
        let stored = Record::stake(holder.producer, Some(&stake)).value.map_or(0, |it| it.len());
        if stored.max(stake.committed_bytes()) > MAX_STORED_BYTES {
            return Err(refusal(ErrorCode::InvalidCommitOffsetSize));
        }
        self.store(holder.producer, stake, records);
        Ok(())
    }

    /// Drops the offsets of a group that `is_beaten` picks by their partition and their place.
    pub fn drop_where(
        &mut self,
        group: &str,
        is_beaten: impl Fn(&NamedPartition, u64) -> bool,
        records: &mut Vec<Record>,
    ) {
        for producer in self.by_group.get(group).cloned().unwrap_or_default() {
            if self.producers[&producer].offsets[group].iter().any(|(at, one)| is_beaten(at, one.0))
            {
                let mut stake = self.take(producer);
                let offsets = stake.offsets.get_mut(group).expect("it was just looked at");
                offsets.retain(|at, one| !is_beaten(at, one.0));
                self.store(producer, stake, records);
            }
        }
    }

    /// Gives `apply` each offset that commits. Those are stored before the stake lets go of them,
    /// so that a marker which is cut short by a failover has the same effect when it comes again.
    pub fn end(
        &mut self,
        marker: &Marker,
        wall_ms: i64,
        level: FeatureLevel,
        records: &mut Vec<Record>,
        mut apply: impl FnMut(&str, NamedPartition, Committed),
    ) {
        let last = self.producers.get(&marker.producer).map_or(0, |stake| stake.serial);
        if marker.serial.is_some_and(|serial| serial <= last) {
            return;
        }
        let mut stake = self.take(marker.producer);
        for (group, offsets) in
            std::mem::take(&mut stake.offsets).into_iter().filter(|_| marker.commits)
        {
            let is_beaten =
                |at: &_, order| offsets.get(at).is_some_and(|one: &(u64, _)| one.0 > order);
            self.drop_where(&group, is_beaten, records);
            for (at, (_, committed)) in offsets {
                records.push(Record::offset(&group, &at, &committed, level));
                apply(&group, at, committed);
            }
        }
        (stake.epoch, stake.serial) =
            (stake.epoch.max(marker.epoch), marker.serial.unwrap_or(last));
        self.store(marker.producer, Stake { updated_ms: wall_ms, ..stake }, records);
    }

    /// Offsets whose marker was lost with its coordinator's log go when committed ones would.
    pub fn expire(&mut self, wall_ms: i64, retention_ms: i64, records: &mut Vec<Record>) {
        let is_old = |stake: &Stake| {
            wall_ms - stake.updated_ms
                > if stake.offsets.is_empty() { MEMORY_MS } else { retention_ms.max(MEMORY_MS) }
        };
        let old = self.producers.iter().filter(|(_, stake)| is_old(stake));
        for producer in old.map(|(producer, _)| *producer).collect::<Vec<_>>() {
            self.take(producer);
            records.push(Record::stake(producer, None));
        }
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::{LeaderEpoch, Offset, TopicId};

    use super::*;
    use crate::Position;

    const HOLDER: ProducerIdAndEpoch = ProducerIdAndEpoch { producer: ProducerId(7), epoch: 0 };

    fn add(pending: &mut Pending, group: &str, serial: u64, partitions: i32) -> Option<ErrorCode> {
        let position =
            Position { offset: Offset(5), leader_epoch: LeaderEpoch(0), metadata: String::new() };
        let topic = TopicId(Default::default());
        let committed = Committed { position, topic, wall_ms: 0, retention_ms: None };
        let offsets = (0..partitions).map(|index| (("t".into(), index), committed.clone()));
        let outcome = pending.add(group, (HOLDER, Some(serial)), offsets.collect(), 0, &mut vec![]);
        outcome.err().map(|error| error.code)
    }

    /// How many offsets it commits.
    fn commit(pending: &mut Pending, serial: u64) -> usize {
        let (ProducerIdAndEpoch { producer, epoch }, serial, mut count) = (HOLDER, Some(serial), 0);
        let marker = Marker { producer, epoch, commits: true, coordinator_epoch: 0, serial };
        pending.end(&marker, 0, FeatureLevel::NEWEST, &mut Vec::new(), |_, _, _| count += 1);
        count
    }

    #[test]
    fn offsets_that_their_marker_has_overtaken_are_refused() {
        let pending = &mut Pending::default();
        assert_eq!(commit(pending, 1), 0);
        assert_eq!(add(pending, "g", 1, 1), Some(ErrorCode::CoordinatorNotAvailable));
        assert_eq!(pending.unstable("g").count(), 0);
    }

    #[test]
    fn a_repeated_marker_does_not_end_the_next_transaction() {
        let pending = &mut Pending::default();
        assert_eq!((add(pending, "g", 1, 1), commit(pending, 1)), (None, 1));
        assert_eq!((add(pending, "g", 2, 3), commit(pending, 1)), (None, 0));
        assert_eq!((pending.unstable("g").count(), commit(pending, 2)), (3, 3));
    }

    #[test]
    fn offsets_are_bounded_by_what_their_commit_would_write() {
        let (pending, long) = (&mut Pending::default(), |letter: &str| letter.repeat(32_000));
        assert_eq!(add(pending, &long("a"), 1, 300), None);
        assert_eq!(add(pending, &long("b"), 1, 300), Some(ErrorCode::InvalidCommitOffsetSize));
        assert_eq!(commit(pending, 1), 300);
    }
}
