//! Batches that were refused and will come again.
//!
//! A log takes a producer that it does not know at any sequence. If that producer's second batch
//! landed after its first was refused, the first could never succeed. So a refusal is remembered,
//! and the batches pipelined behind it get the same answer.

use std::collections::BTreeMap;

use penstock_core::batch::Sequenced;
use penstock_core::{ErrorCode, Millis, ProducerId};

use penstock_protocol::TopicKey;

const MAX_ENTRIES: usize = 20_000;
/// The retry may go through another shard or node, and so never clear the entry.
const MAX_AGE_MS: Millis = 60_000;
/// A producer that starts over this often without the refused batch has had it taken elsewhere.
/// Once proves nothing, since a connection that it has given up may still deliver.
const MAX_FRESH_STARTS: u8 = 8;

pub(crate) struct Refusals {
    entries: BTreeMap<(ProducerId, i32, TopicKey), Refusal>,
    max_age_ms: Millis,
}

#[derive(Clone, Copy)]
struct Refusal {
    epoch: i16,
    sequence: i32,
    code: ErrorCode,
    at_ms: Millis,
    /// The sequence of the latest batch behind it, and how often that has failed to rise.
    behind: (i32, u8),
}

fn is_ahead(sequence: i32, of: i32) -> bool {
    (1..i32::MAX / 2).contains(&(sequence.wrapping_sub(of) & i32::MAX))
}

impl Refusal {
    fn is_before(&self, batch: &Sequenced) -> bool {
        batch.epoch == self.epoch && is_ahead(batch.first, self.sequence)
    }
}

impl Refusals {
    /// An entry does not outlast its producer, which may then resume at any sequence.
    pub fn new(producer_expiration_ms: i64) -> Self {
        Self { entries: BTreeMap::new(), max_age_ms: MAX_AGE_MS.min(producer_expiration_ms as u64) }
    }

    /// `code` is what the batches behind this one are to be answered with.
    pub fn note(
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
            let mut times: Vec<_> = self.entries.values().map(|refusal| refusal.at_ms).collect();
            let median = *times.select_nth_unstable(MAX_ENTRIES / 2).1;
            self.entries.retain(|_, refusal| refusal.at_ms > median);
        }
        let refusal = Refusal {
            epoch: batch.epoch,
            sequence: batch.first,
            code,
            at_ms,
            behind: (batch.first, 0),
        };
        let earliest =
            self.entries.entry((batch.producer, index, topic.clone())).or_insert(refusal);
        if !earliest.is_before(batch) || earliest.at_ms + self.max_age_ms < at_ms {
            *earliest = refusal;
        }
    }

    /// The code of a refusal that `batch` would overtake. The refused batch itself clears it.
    pub fn overtaken(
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
        let refusal = self.entries.get_mut(&key)?;
        let fresh_starts = refusal.behind.1 + u8::from(!is_ahead(batch.first, refusal.behind.0));
        refusal.behind = (batch.first, fresh_starts);
        let is_current =
            fresh_starts < MAX_FRESH_STARTS && now_ms <= refusal.at_ms + self.max_age_ms;
        let code = (is_current && refusal.is_before(batch)).then_some(refusal.code);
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
    fn a_refusal_holds_back_any_pipeline_but_not_a_producer_that_has_moved_on() {
        let (topic, code) = (TopicKey::Name("t".into()), ErrorCode::NotLeaderOrFollower);
        let batch = |first| Sequenced { producer: ProducerId(1), epoch: 0, first, last: first };
        let mut refusals = Refusals::new(i64::MAX);
        refusals.note(&topic, 0, &batch(0), code, 0);
        let mut is_held = |first| refusals.overtaken(&topic, 0, &batch(first), 0) == Some(code);
        assert!((1..100).all(&mut is_held));
        let held_rounds = (0..100).take_while(|_| is_held(35) && is_held(36)).count();
        assert_eq!(held_rounds, usize::from(MAX_FRESH_STARTS) - 1);
    }
}
