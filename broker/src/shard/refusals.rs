//! Batches that were refused and will come again.
//!
//! A log takes a producer that it does not know at any sequence. If that producer's second batch
//! landed after its first was refused, the first could never succeed. So a refusal is remembered,
//! and the batches pipelined behind it get the same answer.

use std::collections::BTreeMap;

use penstock_core::batch::Sequenced;
use penstock_core::{ErrorCode, Millis, ProducerId};

use crate::view::TopicKey;

const MAX_ENTRIES: usize = 20_000;
/// The retry may go through another shard or node, and so never clear the entry.
const MAX_AGE_MS: Millis = 60_000;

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
}

impl Refusal {
    fn is_before(&self, batch: &Sequenced) -> bool {
        let ahead = batch.first.wrapping_sub(self.sequence) & i32::MAX;
        batch.epoch == self.epoch && (1..i32::MAX / 2).contains(&ahead)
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
        let refusal = Refusal { epoch: batch.epoch, sequence: batch.first, code, at_ms };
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
        let code = Some(self.entries.get(&key)?)
            .filter(|refusal| refusal.is_before(batch) && now_ms <= refusal.at_ms + self.max_age_ms)
            .map(|r| r.code);
        if code.is_none() {
            self.entries.remove(&key);
        }
        code
    }
}
