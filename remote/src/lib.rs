//! Tiered storage: partitions' older records in a bucket.
//!
//! No object is ever changed. A leader [updates](update) a partition by writing new objects and a new
//! manifest, which counts only once the controller has committed its head. Every method of [`Remote`]
//! blocks, and is for a worker thread.

mod backup;
mod bucket;
mod cache;
mod chunk;
mod format;
mod memory;
mod read;
mod sweep;
#[cfg(test)]
mod tests;
mod update;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

pub use backup::Backup;
pub use bucket::{Bucket, Parts, RemoteError, Result};
pub use cache::Cache;
pub use chunk::Chunk;
pub use format::TopicInfo;
pub use memory::MemoryBucket;
pub use read::RUN_CHUNKS;
pub use update::{Expiry, Update, Updated};

/// The memory for manifests, pages and segments' indexes, by their sizes in the bucket.
const METADATA_CACHE_BYTES: usize = 8 << 20;

/// A node's access to its cluster's part of the bucket.
pub struct Remote {
    bucket: Arc<dyn Bucket>,
    metadata: Mutex<Cache<String, Arc<dyn std::any::Any + Send + Sync>>>,
    counts: RemoteCounts,
    /// A chunk ends with the first batch that takes it to this size.
    pub chunk_bytes: usize,
    /// How many segments a page lists.
    pub page_segments: usize,
}

#[derive(Debug, Default)]
struct RemoteCounts {
    uploaded_bytes: AtomicU64,
    downloaded_bytes: AtomicU64,
}

impl Remote {
    pub fn new(bucket: Arc<dyn Bucket>) -> Self {
        Self {
            bucket,
            metadata: Mutex::new(Cache::new(METADATA_CACHE_BYTES)),
            counts: RemoteCounts::default(),
            chunk_bytes: 1 << 20,
            page_segments: 256,
        }
    }

    /// The bytes of records that have been uploaded, and those that have been downloaded.
    pub fn transferred_bytes(&self) -> [u64; 2] {
        [&self.counts.uploaded_bytes, &self.counts.downloaded_bytes]
            .map(|count| count.load(Relaxed))
    }
}

impl std::fmt::Debug for Remote {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Remote")
    }
}
