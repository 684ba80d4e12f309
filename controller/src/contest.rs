//! Tells a restart from a second process with the same id. The newcomer is a duplicate only if the
//! id's holder is still heard from long after it appeared, too long for a message merely delayed.

use std::collections::BTreeMap;

use penstock_core::Millis;

pub(crate) struct Contests<K> {
    patience_ms: Millis,
    first_seen: BTreeMap<K, Millis>,
}

impl<K: Ord> Contests<K> {
    pub fn new(patience_ms: Millis) -> Self {
        Self { patience_ms, first_seen: BTreeMap::new() }
    }

    pub fn clear(&mut self) {
        self.first_seen.clear();
    }

    pub fn is_duplicate(&mut self, newcomer: K, holder_heard_at: Millis, now: Millis) -> bool {
        self.first_seen.retain(|_, since| now < *since + 10 * self.patience_ms);
        holder_heard_at > *self.first_seen.entry(newcomer).or_insert(now) + self.patience_ms
    }
}
