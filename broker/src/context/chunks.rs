//! A shard's cache of chunks from the bucket.

use std::sync::Arc;

use penstock_core::{Offset, PartitionId};
use penstock_remote::{Cache, Chunk};

/// A partition, its manifest's lineage, and a chunk's last offset.
type Key = (PartitionId, u64, Offset);

pub(crate) struct Chunks(Cache<Key, Arc<Chunk>>);

impl Chunks {
    pub fn new(max_bytes: usize) -> Self {
        Self(Cache::new(max_bytes))
    }

    fn find(&self, id: PartitionId, lineage: u64, offset: Offset) -> Option<Key> {
        let (key, chunk) = self.0.first_from(&(id, lineage, offset))?;
        ((key.0, key.1) == (id, lineage) && chunk.offsets.contains(&offset)).then_some(*key)
    }

    pub fn get(&mut self, id: PartitionId, lineage: u64, offset: Offset) -> Option<Arc<Chunk>> {
        let key = self.find(id, lineage, offset)?;
        self.0.get(&key).cloned()
    }

    /// Chunks that are loaded ahead and are still unread may take half of the cache, with the
    /// `loading_bytes` that are on their way.
    pub fn should_load_ahead(
        &self,
        id: PartitionId,
        lineage: u64,
        offset: Offset,
        loading_bytes: usize,
    ) -> bool {
        self.0.room_ahead() > loading_bytes && self.find(id, lineage, offset).is_none()
    }

    pub fn insert(&mut self, id: PartitionId, lineage: u64, chunk: Arc<Chunk>) {
        let (key, bytes) = ((id, lineage, chunk.offsets.end + -1), chunk.size());
        self.0.insert(key, chunk, bytes);
    }
}
