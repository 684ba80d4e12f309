//! What a log remembers of each idempotent producer: its epoch and its last five batches.

use std::collections::BTreeMap;

use penstock_core::batch::{Header, Sequenced};
use penstock_core::{Offset, ProducerId};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// How many batches are remembered per producer, which is as many as a producer may have in flight.
const RETAINED_BATCHES: usize = 5;
/// Past this many producers, the longest idle quarter expires early. A leader admits far fewer, so
/// this bounds only a recovery or a replay, which meets every producer in the log.
const MAX_PRODUCERS: usize = 200_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producers {
    known: BTreeMap<ProducerId, Box<Producer>>,
    /// The greatest id that has expired. Ids are allocated in rising blocks, so an unknown producer
    /// with a higher id has never written here.
    greatest_expired: Option<ProducerId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    pub epoch: i16,
    pub next_sequence: i32,
    /// When the producer last wrote, by the broker's clock, so that old timestamps do not expire a
    /// live producer.
    pub last_write_ms: i64,
    pub batches: SmallVec<[BatchMetadata; RETAINED_BATCHES]>,
}

/// One of a producer's recent batches, for detecting duplicates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchMetadata {
    pub first_sequence: i32,
    pub records: i32,
    pub base_offset: Offset,
    pub max_timestamp: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequenceCheck {
    /// The batch is the producer's next.
    Next,
    /// The batch has a sequence above 0, and its producer's state may have expired.
    ExpiredProducer,
    /// The batch has a sequence above 0, and its producer has never written to this log. The
    /// producer's earlier batches went to another leader or were lost.
    UnknownProducer,
    /// The batch repeats this recent one.
    Duplicate(BatchMetadata),
    /// The batch's first sequence is not the producer's next.
    OutOfOrder { expected: i32 },
    /// The producer has already written in this later epoch.
    Fenced { epoch: i16 },
}

/// What a producer's entry was before a write, in case the write fails.
pub(crate) type Undo = (ProducerId, Option<Producer>);

impl Producers {
    /// Checks a batch's epoch and sequence. A producer that has not written since
    /// `expired_before_ms` counts as expired.
    pub fn check(&self, batch: &Sequenced, expired_before_ms: i64) -> SequenceCheck {
        let known = self.known.get(&batch.producer);
        let may_have_expired = known.is_some() || Some(batch.producer) <= self.greatest_expired;
        let Some(known) = known.filter(|known| known.last_write_ms >= expired_before_ms) else {
            return match batch.first {
                0 => SequenceCheck::Next,
                _ if may_have_expired => SequenceCheck::ExpiredProducer,
                _ => SequenceCheck::UnknownProducer,
            };
        };
        if batch.epoch < known.epoch {
            return SequenceCheck::Fenced { epoch: known.epoch };
        }
        let same_epoch = batch.epoch == known.epoch;
        let expected = if same_epoch { known.next_sequence } else { 0 };
        let repeats = |recent: &&BatchMetadata| {
            let last = recent.first_sequence.wrapping_add(recent.records - 1) & i32::MAX;
            same_epoch && (recent.first_sequence, last) == (batch.first, batch.last)
        };
        match known.batches.iter().find(repeats) {
            Some(recent) => SequenceCheck::Duplicate(*recent),
            None if batch.first == expected => SequenceCheck::Next,
            None => SequenceCheck::OutOfOrder { expected },
        }
    }

    /// Records a batch that has its offsets. Leaders, followers and recovery all call this method.
    pub(crate) fn add(&mut self, header: &Header, wall_ms: i64) -> Option<Undo> {
        let batch = header.sequenced()?;
        if self.known.len() >= MAX_PRODUCERS && !self.known.contains_key(&batch.producer) {
            self.expire_longest_idle();
        }
        let before = self.known.get(&batch.producer).map(|known| Producer::clone(known));
        let continued =
            |known: &&Producer| known.epoch == batch.epoch && known.next_sequence == batch.first;
        let earlier = before.as_ref().filter(continued).map_or(&[][..], |known| &known.batches);
        let mut batches =
            SmallVec::from_slice(&earlier[earlier.len().saturating_sub(RETAINED_BATCHES - 1)..]);
        batches.push(BatchMetadata {
            first_sequence: batch.first,
            records: header.last_offset_delta() + 1,
            base_offset: header.base_offset(),
            max_timestamp: header.max_timestamp(),
        });
        let next_sequence = batch.last.wrapping_add(1) & i32::MAX;
        let after = Producer { epoch: batch.epoch, next_sequence, last_write_ms: wall_ms, batches };
        self.restore((batch.producer, Some(after)));
        Some((batch.producer, before))
    }

    pub(crate) fn restore(&mut self, (id, state): Undo) {
        match (self.known.get_mut(&id), state) {
            (Some(known), Some(state)) => **known = state,
            (None, Some(state)) => drop(self.known.insert(id, Box::new(state))),
            (_, None) => drop(self.known.remove(&id)),
        }
    }

    /// Forgets the batches from `end` on. Older batches need not be reloaded: a producer that sent
    /// five batches had already received the response to every earlier one.
    pub(crate) fn truncate(&mut self, end: Offset) {
        for producer in self.known.values_mut() {
            if let Some(first) = producer.batches.iter().position(|it| it.base_offset >= end) {
                producer.next_sequence = producer.batches[first].first_sequence;
                producer.batches.truncate(first);
            }
        }
    }

    /// The producers that have a batch below `offset`, as they were at that offset.
    pub(crate) fn below(&self, offset: Offset) -> Self {
        let mut earlier = self.clone();
        earlier.truncate(offset);
        earlier.known.retain(|_, producer| !producer.batches.is_empty());
        earlier
    }

    /// Merges the producers of a replay. A producer whose batches are all deleted is unchanged.
    pub(crate) fn merge(&mut self, replayed: Self) {
        self.known.extend(replayed.known);
        while self.known.len() > MAX_PRODUCERS {
            self.expire_longest_idle();
        }
    }

    pub(crate) fn expire(&mut self, before_ms: i64) {
        let expired = self.known.extract_if(.., |_, producer| producer.last_write_ms < before_ms);
        self.greatest_expired = self.greatest_expired.max(expired.map(|(id, _)| id).max());
    }

    pub(crate) fn expire_longest_idle(&mut self) {
        let mut by_age: Vec<_> =
            self.known.iter().map(|(id, producer)| (producer.last_write_ms, *id)).collect();
        if by_age.is_empty() {
            return;
        }
        let (idle, ..) = by_age.select_nth_unstable(self.known.len() / 4);
        self.greatest_expired = self.greatest_expired.max(idle.iter().map(|(_, id)| *id).max());
        idle.iter().for_each(|(_, id)| drop(self.known.remove(id)));
    }

    pub(crate) fn count(&self) -> usize {
        self.known.len()
    }

    pub fn get(&self, id: ProducerId) -> Option<&Producer> {
        self.known.get(&id).map(|known| &**known)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ProducerId, &Producer)> {
        self.known.iter().map(|(id, producer)| (*id, &**producer))
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::batch::BatchBuilder;
    use penstock_core::{Codec, LeaderEpoch};

    use super::*;

    fn header(producer: i64, epoch: i16, sequence: i32, offset: i64) -> Header {
        let builder = BatchBuilder::idempotent(ProducerId(producer), epoch, sequence);
        let mut header = builder.record(0, None, None).build(Codec::None).header;
        header.assign(Offset(offset), LeaderEpoch(0));
        header
    }

    fn check(producers: &Producers, epoch: i16, sequence: i32) -> SequenceCheck {
        producers.check(&header(1, epoch, sequence, 0).sequenced().unwrap(), 0)
    }

    fn wrote(sequences: impl IntoIterator<Item = i32>) -> Producers {
        let mut producers = Producers::default();
        for (offset, sequence) in (0..).zip(sequences) {
            producers.add(&header(1, 3, sequence, offset), 100);
        }
        producers
    }

    #[test]
    fn the_last_five_batches_are_known_again() {
        let producers = wrote(0..7);
        for sequence in 2..7 {
            let SequenceCheck::Duplicate(recent) = check(&producers, 3, sequence) else { panic!() };
            assert_eq!(recent.base_offset, Offset(sequence.into()));
        }
        assert_eq!(check(&producers, 3, 1), SequenceCheck::OutOfOrder { expected: 7 });
        assert_eq!(check(&producers, 3, 7), SequenceCheck::Next);
        assert_eq!(check(&producers, 3, 8), SequenceCheck::OutOfOrder { expected: 7 });
    }

    #[test]
    fn a_new_epoch_starts_at_zero_and_an_old_one_is_fenced() {
        let producers = wrote(0..2);
        assert_eq!(check(&producers, 4, 0), SequenceCheck::Next);
        assert_eq!(check(&producers, 4, 2), SequenceCheck::OutOfOrder { expected: 0 });
        assert_eq!(check(&producers, 2, 2), SequenceCheck::Fenced { epoch: 3 });
    }

    #[test]
    fn zero_follows_the_greatest_sequence() {
        assert_eq!(check(&wrote([i32::MAX]), 3, 0), SequenceCheck::Next);
    }

    #[test]
    fn an_expired_producer_resumes_anywhere() {
        let batch = header(1, 3, 50, 0).sequenced().unwrap();
        let mut producers = wrote(0..2);
        assert_eq!(producers.check(&batch, 101), SequenceCheck::ExpiredProducer);
        producers.expire(101);
        assert_eq!(producers.check(&batch, 101), SequenceCheck::ExpiredProducer);
        assert_eq!(Producers::default().check(&batch, 101), SequenceCheck::UnknownProducer);
    }

    #[test]
    fn a_truncated_batch_is_expected_again() {
        let mut producers = wrote(0..7);
        producers.truncate(Offset(2));
        assert_eq!(check(&producers, 3, 2), SequenceCheck::Next);
        assert_eq!(check(&producers, 3, 3), SequenceCheck::OutOfOrder { expected: 2 });
    }

    #[test]
    fn made_up_producers_cannot_fill_memory() {
        let mut producers = Producers::default();
        for id in 0..=MAX_PRODUCERS as i64 {
            producers.add(&header(id, 0, 0, id), id);
        }
        assert_eq!(producers.iter().count(), MAX_PRODUCERS / 4 * 3 + 1);
        assert_eq!(producers.iter().next().unwrap().0, ProducerId(MAX_PRODUCERS as i64 / 4));
    }
}
