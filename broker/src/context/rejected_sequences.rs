//! Keeps a producer's batches in order behind one that was rejected and will be retried.
//!
//! A log takes an unknown producer at any sequence. If that producer's second batch landed after
//! its first was rejected, the first could never succeed. So a rejection is remembered, and the
//! batches pipelined behind it get the same error.

use std::collections::BTreeMap;

use penstock_core::batch::Sequenced;
use penstock_core::{ErrorCode, Millis, ProducerId};
use penstock_protocol::TopicKey;

const MAX_ENTRIES: usize = 20_000;
/// Entries expire, because the retry may go through another shard or node and so never clear them.
const MAX_AGE_MS: Millis = 60_000;
/// If a producer restarts its pipeline this often without the rejected batch, that batch was
/// accepted elsewhere. One restart proves nothing, since an abandoned connection may still deliver.
const MAX_FRESH_STARTS: u8 = 8;

pub(crate) struct RejectedSequences {
    entries: BTreeMap<(ProducerId, i32, TopicKey), Rejection>,
    max_age_ms: Millis,
    /// How many rejections have been recorded.
    pub recorded: u64,
}

#[derive(Clone, Copy)]
struct Rejection {
    epoch: i16,
    sequence: i32,
    code: ErrorCode,
    at_ms: Millis,
    /// The sequence of the producer's latest batch since the rejection, and how often that sequence
    /// has failed to rise.
    behind: (i32, u8),
}

fn is_ahead(sequence: i32, of: i32) -> bool {
    (1..i32::MAX / 2).contains(&(sequence.wrapping_sub(of) & i32::MAX))
}

impl Rejection {
    fn is_before(&self, batch: &Sequenced) -> bool {
        batch.epoch == self.epoch && is_ahead(batch.first, self.sequence)
    }
}

impl RejectedSequences {
    /// An entry does not outlast its producer id, since an expired producer may resume at any
    /// sequence.
    pub fn new(producer_expiration_ms: i64) -> Self {
        let max_age_ms = MAX_AGE_MS.min(producer_expiration_ms as u64);
        Self { entries: BTreeMap::new(), max_age_ms, recorded: 0 }
    }

    /// When a rejection that is recorded now holds back no more batches.
    pub fn expiry_ms(&self, now_ms: Millis) -> Millis {
        now_ms + self.max_age_ms
    }

    /// Takes out one partition's entries.
    pub fn split_off(&mut self, topic: &TopicKey, index: i32) -> Self {
        let entries = self.entries.extract_if(.., |key, _| key.1 == index && key.2 == *topic);
        Self { entries: entries.collect(), ..*self }
    }

    pub fn merge(&mut self, other: Self) {
        self.entries.extend(other.entries);
    }

    /// Records that `batch` was rejected. The producer's later batches will be rejected with
    /// `code`.
    pub fn record(
        &mut self,
        topic: &TopicKey,
        index: i32,
        batch: &Sequenced,
        code: ErrorCode,
        at_ms: Millis,
    ) {
        if !topic.could_exist() {
            return;
        }
        if self.entries.len() >= MAX_ENTRIES {
            let mut times: Vec<_> =
                self.entries.values().map(|rejection| rejection.at_ms).collect();
            let median = *times.select_nth_unstable(MAX_ENTRIES / 2).1;
            self.entries.retain(|_, rejection| rejection.at_ms > median);
        }
        self.recorded += 1;
        let rejection = Rejection {
            epoch: batch.epoch,
            sequence: batch.first,
            code,
            at_ms,
            behind: (batch.first, 0),
        };
        let earliest =
            self.entries.entry((batch.producer, index, topic.clone())).or_insert(rejection);
        if !earliest.is_before(batch) || earliest.at_ms + self.max_age_ms < at_ms {
            *earliest = rejection;
        }
    }

    /// Whether `batch` is the retry of the producer's earliest rejected batch.
    pub fn is_retry(&self, topic: &TopicKey, index: i32, batch: &Sequenced) -> bool {
        let rejection = self.entries.get(&(batch.producer, index, topic.clone()));
        rejection.is_some_and(|it| (it.epoch, it.sequence) == (batch.epoch, batch.first))
    }

    /// The error code of a rejected batch that `batch` would overtake. The retry of the rejected
    /// batch clears the entry.
    pub fn earlier_rejection(
        &mut self,
        topic: &TopicKey,
        index: i32,
        batch: &Sequenced,
        now_ms: Millis,
    ) -> Option<ErrorCode> {
        if self.entries.is_empty() || !topic.could_exist() {
            return None;
        }
        let key = (batch.producer, index, topic.clone());
        let rejection = self.entries.get_mut(&key)?;
        let fresh_starts =
            rejection.behind.1 + u8::from(!is_ahead(batch.first, rejection.behind.0));
        rejection.behind = (batch.first, fresh_starts);
        let is_current =
            fresh_starts < MAX_FRESH_STARTS && now_ms <= rejection.at_ms + self.max_age_ms;
        let code = (is_current && rejection.is_before(batch)).then_some(rejection.code);
        if code.is_none() {
            self.entries.remove(&key);
        }
        code
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rejection_holds_back_any_pipeline_but_not_a_producer_that_has_moved_on() {
        let (topic, code) = (TopicKey::Name("t".into()), ErrorCode::NotLeaderOrFollower);
        let batch = |first| Sequenced { producer: ProducerId(1), epoch: 0, first, last: first };
        let mut rejections = RejectedSequences::new(i64::MAX);
        rejections.record(&topic, 0, &batch(0), code, 0);
        let mut is_held =
            |first| rejections.earlier_rejection(&topic, 0, &batch(first), 0) == Some(code);
        assert!((1..100).all(&mut is_held));
        let held_rounds = (0..100).take_while(|_| is_held(35) && is_held(36)).count();
        assert_eq!(held_rounds, usize::from(MAX_FRESH_STARTS) - 1);
    }
}
