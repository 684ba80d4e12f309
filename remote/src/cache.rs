//! An ordered map with a limit on its values' bytes, which evicts the least recently used.

use std::collections::BTreeMap;

#[derive(Debug)]
pub struct Cache<K, V> {
    entries: BTreeMap<K, Entry<V>>,
    by_use: BTreeMap<u64, K>,
    uses: u64,
    bytes: usize,
    /// The bytes of the values that have not been used since they were inserted.
    unused_bytes: usize,
    max_bytes: usize,
}

#[derive(Debug)]
struct Entry<V> {
    value: V,
    bytes: usize,
    last_use: u64,
    is_used: bool,
}

impl<K: Ord + Clone, V> Cache<K, V> {
    pub fn new(max_bytes: usize) -> Self {
        let (entries, by_use) = Default::default();
        Self { entries, by_use, uses: 0, bytes: 0, unused_bytes: 0, max_bytes }
    }

    /// How many more bytes may be loaded ahead of their use.
    pub fn room_ahead(&self) -> usize {
        (self.max_bytes / 2).saturating_sub(self.unused_bytes)
    }

    /// The new value stays, even if it alone exceeds the limit.
    pub fn insert(&mut self, key: K, value: V, bytes: usize) {
        self.remove(&key);
        while self.bytes + bytes > self.max_bytes
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.remove(&oldest);
        }
        self.uses += 1;
        (self.bytes, self.unused_bytes) = (self.bytes + bytes, self.unused_bytes + bytes);
        self.by_use.insert(self.uses, key.clone());
        self.entries.insert(key, Entry { value, bytes, last_use: self.uses, is_used: false });
    }

    fn remove(&mut self, key: &K) {
        if let Some(entry) = self.entries.remove(key) {
            self.by_use.remove(&entry.last_use);
            self.bytes -= entry.bytes;
            self.unused_bytes -= if entry.is_used { 0 } else { entry.bytes };
        }
    }

    /// The first entry at or after `key`, which does not count as a use.
    pub fn first_from(&self, key: &K) -> Option<(&K, &V)> {
        self.entries.range(key..).next().map(|(key, entry)| (key, &entry.value))
    }

    pub fn get(&mut self, key: &K) -> Option<&V> {
        let entry = self.entries.get_mut(key)?;
        self.uses += 1;
        let key = self.by_use.remove(&std::mem::replace(&mut entry.last_use, self.uses));
        self.by_use.insert(self.uses, key.expect("each entry has a last use"));
        self.unused_bytes -=
            if std::mem::replace(&mut entry.is_used, true) { 0 } else { entry.bytes };
        Some(&entry.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_values_make_room() {
        let mut cache = Cache::new(30);
        (1..=3).for_each(|key| cache.insert(key, (), 10));
        cache.get(&1);
        cache.insert(4, (), 15);
        assert_eq!((Vec::from_iter(cache.entries.keys()), cache.room_ahead()), (vec![&1, &4], 0));
        cache.get(&4);
        assert_eq!(cache.room_ahead(), 15);
        cache.insert(5, (), 100);
        assert_eq!((cache.first_from(&0), cache.bytes), (Some((&5, &())), 100));
    }
}
