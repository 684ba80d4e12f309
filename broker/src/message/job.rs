//! Blocking work that a shard hands to worker threads, and what comes back from them.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_controller::LogEnd;
use penstock_core::batch::Header;
use penstock_core::metadata::ManifestHead;
use penstock_core::{Millis, Offset};
use penstock_remote::{Chunk, Result as RemoteResult, Updated};
use penstock_security::sasl::Check;
use penstock_storage::disk::Space;
use penstock_storage::epochs::Epochs;
use penstock_storage::log::{
    CacheFill, Checkpointed, Compacted, Excerpt, Log, LogCopy, LookupResult, Opened, Prepared,
    Scrub, Slice, Switched, TimestampAndOffset,
};
use penstock_storage::{Result, StorageError};

use super::{OffsetQuery, ReplyTo, Slot};

/// Each pool has worker threads of its own, so that one kind of work cannot hold up another. Each log
/// directory has its own urgent, background, cold, health and copy pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// Short work that a client is waiting for.
    Urgent,
    Background,
    /// Validation of produce requests that would take a shard too long, and of clients' metrics.
    Validation,
    /// Disk reads for readers that have fallen out of the page cache.
    Cold,
    /// Hashing of SASL PLAIN passwords, and checks of OAuth tokens against the known keys.
    Passwords,
    /// Checks of OAuth tokens that wait for the identity provider.
    Provider,
    /// Computing that grows with the cluster: responses, regex matches and assignments.
    Compute,
    /// Responses that take milliseconds to build, such as a large cluster's metadata.
    LargeResponses,
    /// Probes and measurements of free space, which must not wait behind a stuck file.
    Health,
    /// Page cache reports, which wait for a scan that itself sends requests to this node.
    Monitoring,
    /// Changes to the bucket of tiered storage.
    Upload,
    /// Reads from that bucket.
    Download,
    /// Requests to the sources of cluster links, most of which are long polls.
    Link,
    /// Copying a replica into the log directory from another.
    Copy,
}

impl Pool {
    /// The number of pools, of which `Copy` is the last.
    pub(crate) const COUNT: usize = Self::Copy as usize + 1;

    pub fn of_check(check: &Check) -> Self {
        if check.asks_provider() { Self::Provider } else { Self::Passwords }
    }
}

pub(crate) enum JobResult {
    Replica(Slot, ReplicaJobResult),
    /// A job on the bucket. The replica may be gone by now.
    Remote(Slot, RemoteJobResult),
    /// The objects of deleted topics have been removed from the bucket.
    TopicsSwept(RemoteResult<()>),
    /// A step of a move between log directories. The replica may be gone by now.
    Copied(Slot, Box<LogCopy>, Result<()>),
    /// The directory's new path, or `None` if there was no directory.
    Renamed(Removal, Result<Option<PathBuf>>),
    /// The result of [`Context::offload`](crate::context::Context::offload).
    Offloaded(ReplyTo, Box<dyn Any + Send>),
    /// The free space of the log directory with this index.
    Measured(usize, Result<Space>),
    /// The log directory with this index has answered a probe.
    Probed(usize),
    Stopped {
        is_clean: bool,
    },
    Nothing,
}

/// Each [`ManifestHead`] is the one that the job has read.
pub(crate) enum RemoteJobResult {
    Updated(RemoteResult<Box<Updated>>),
    Collected(RemoteResult<()>),
    Epochs(RemoteResult<Epochs>),
    Loaded(Offset, Box<ManifestHead>, RemoteResult<Vec<Chunk>>),
    LookedUp(ReplyTo, OffsetQuery, Box<ManifestHead>, RemoteResult<Option<TimestampAndOffset>>),
}

/// A partition's directory that must give up its name.
pub(crate) struct Removal {
    pub dir: Arc<Path>,
    /// The delay before the files are deleted. Without one, they are set aside and kept.
    pub delete_after: Option<Millis>,
    pub attempt: u32,
}

impl Removal {
    pub fn new(dir: Arc<Path>, delete_after: Option<Millis>) -> Self {
        Self { dir, delete_after, attempt: 1 }
    }
}

/// Each `u64` is the log's generation when the job started. If the generation has changed since,
/// segments were dropped or replaced, and the result is stale.
pub(crate) enum ReplicaJobResult {
    Opened(Result<Box<Log>>),
    /// The log did not open. Its checkpoint may still say where it ended.
    Unopened(StorageError, Option<LogEnd>),
    Prepared(Result<Prepared>),
    Checkpointed(Result<Checkpointed>),
    Compacted(Result<Box<Compacted>>),
    /// One step of a scrub, and whether that step was urgent.
    Scrubbed(bool, Result<Box<Scrub>>),
    /// Whether a damaged range has turned out to be intact.
    Rechecked(bool),
    /// The header of the batch that ends at this offset, for a link.
    LastBatch(Offset, Result<Option<Header>>),
    Patched(Result<()>),
    Switched(Switched),
    ReadAhead(u64, CacheFill),
    SegmentOpened(ReplyTo, u64, Result<Opened>),
    Read(ReplyTo, u64, Result<(Slice, CacheFill)>),
    Excerpted(ReplyTo, u64, Result<std::result::Result<Excerpt, Offset>>),
    LookedUp(ReplyTo, OffsetQuery, u64, Result<(LookupResult, Opened)>),
}
