//! Distinguishes a restart from a second process with the same node id. A new process is a
//! duplicate only if the id's owner is still heard from long after the new one appeared, too long
//! for a delayed message.

use std::collections::BTreeMap;

use penstock_core::Millis;

pub(crate) struct DuplicateIdDetector<K> {
    grace_ms: Millis,
    first_seen: BTreeMap<K, Millis>,
}

impl<K: Ord> DuplicateIdDetector<K> {
    pub fn new(grace_ms: Millis) -> Self {
        Self { grace_ms, first_seen: BTreeMap::new() }
    }

    pub fn clear(&mut self) {
        self.first_seen.clear();
    }

    pub fn is_duplicate(&mut self, newcomer: K, owner_heard_at: Millis, now: Millis) -> bool {
        self.first_seen.retain(|_, since| now < *since + 10 * self.grace_ms);
        owner_heard_at > *self.first_seen.entry(newcomer).or_insert(now) + self.grace_ms
    }
}
