//! The latest offset of each key, in fixed memory.
//!
//! Keys are identified by a randomly seeded 128-bit hash, so a producer cannot force a collision.

use penstock_core::Offset;
use siphasher::sip128::SipHasher13;

const SLOT_BYTES: usize = size_of::<Slot>();
/// The fewest slots, so that compaction makes progress however low the memory setting is.
const MIN_SLOTS: usize = 16;

/// A key's hash, and the key's offset plus one. Zero marks a free slot.
type Slot = ([u64; 2], i64);

#[derive(Debug)]
pub(super) struct KeyMap {
    hasher: SipHasher13,
    slots: Vec<Slot>,
    room: usize,
}

impl KeyMap {
    /// Creates a map with room for `keys` keys, or as many as `max_bytes` allows.
    pub fn new(keys: usize, max_bytes: usize, seed: u128) -> std::io::Result<Self> {
        let size = keys.saturating_mul(2).min(max_bytes / SLOT_BYTES).max(MIN_SLOTS);
        let mut slots = Vec::new();
        slots.try_reserve_exact(size)?;
        slots.resize(size, Slot::default());
        let hasher = SipHasher13::new_with_key(&seed.to_be_bytes());
        Ok(Self { hasher, slots, room: size / 8 * 7 })
    }

    /// Returns the key's hash, and the slot that holds the key or would hold it.
    fn find(&self, key: &[u8]) -> ([u64; 2], usize) {
        let hash = <[u64; 2]>::from(self.hasher.hash(key).as_u64());
        let first = (hash[0] % self.slots.len() as u64) as usize;
        let ends_search = |at: &usize| self.slots[*at].1 == 0 || self.slots[*at].0 == hash;
        let at = (first..self.slots.len()).chain(0..first).find(ends_search);
        (hash, at.expect("some slots always stay free"))
    }

    /// Records the key's latest offset. Returns false if the key is new and the map is full.
    pub fn put(&mut self, key: &[u8], offset: Offset) -> bool {
        let (hash, at) = self.find(key);
        if self.slots[at].1 == 0 {
            let Some(room) = self.room.checked_sub(1) else { return false };
            self.room = room;
        }
        self.slots[at] = (hash, offset.0 + 1);
        true
    }

    /// Whether the key has a record after `offset`.
    pub fn supersedes(&self, key: &[u8], offset: Offset) -> bool {
        self.slots[self.find(key).1].1 - 1 > offset.0
    }
}
