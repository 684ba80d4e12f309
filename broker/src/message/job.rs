//! Blocking work that a shard hands to worker threads, and what comes back from them.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_controller::LogEnd;
use penstock_core::{Millis, Offset};
use penstock_storage::log::{
    CacheFill, Checkpointed, Compacted, Excerpt, Log, LookupResult, Opened, Prepared, Scrub, Slice,
};
use penstock_storage::{Result, StorageError};

use super::{OffsetQuery, ReplyTo, Slot};

/// Each pool has worker threads of its own, so that one kind of work cannot hold up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// Short work that a client is waiting for.
    Urgent,
    Background,
    /// Validation of produce requests that would take a shard too long.
    Validation,
    /// Disk reads for readers that have fallen out of the page cache.
    Cold,
    /// Hashing of SASL PLAIN passwords.
    Passwords,
}

pub(crate) enum JobResult {
    Replica(Slot, ReplicaJobResult),
    /// A directory's name is free. Its contents are now at the path, to be removed after the delay.
    Removed(Arc<Path>, Option<(PathBuf, Millis)>),
    /// The result of [`Context::offload`](crate::context::Context::offload).
    Offloaded(ReplyTo, Box<dyn Any + Send>),
    Stopped {
        is_clean: bool,
    },
    Nothing,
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
    Patched(Result<()>),
    ReadAhead(u64, CacheFill),
    SegmentOpened(ReplyTo, u64, Result<Opened>),
    Read(ReplyTo, u64, Result<(Slice, CacheFill)>),
    Excerpted(ReplyTo, u64, Result<std::result::Result<Excerpt, Offset>>),
    LookedUp(ReplyTo, OffsetQuery, u64, Result<(LookupResult, Opened)>),
}
