//! Keeps appends from filling a disk, without asking the filesystem before each one.

use std::io;
use std::path::Path;

use penstock_core::Millis;
use penstock_storage::{AtPath, Result};

use crate::node::Node;

/// How long a reading of free space is used, since other programs may fill or free the same disk.
const TRUSTED_MS: Millis = 200;

/// What one shard may still write to one data directory before it looks again.
#[derive(Clone, Copy, Default)]
pub(crate) struct DiskBudget {
    bytes: u64,
    until_ms: Millis,
}

impl DiskBudget {
    /// Coordinators and markers may use a quarter of the reserve, so that consumers can join and
    /// drain a full disk.
    pub fn take(
        &mut self,
        bytes: usize,
        is_privileged: bool,
        log_dir: &Path,
        node: &Node,
        now_ms: Millis,
    ) -> Result<()> {
        let bytes = bytes as u64;
        if self.bytes < bytes || self.until_ms <= now_ms {
            let space = node.disk.space(log_dir)?;
            let kept = space.reserve_bytes() / 4 * if is_privileged { 3 } else { 4 };
            let usable = space.free_bytes.saturating_sub(kept);
            if usable < bytes {
                self.bytes = 0;
                let cause = format!(
                    "its disk has {} bytes free, and keeps {} in reserve. Writes resume when \
                     retention or a deletion frees space",
                    space.free_bytes, kept
                );
                return Err(io::Error::new(io::ErrorKind::StorageFull, cause))
                    .at("write to", log_dir);
            }
            // Each shard takes a small share, since writes in flight are not yet counted as used
            // space.
            let share = usable / 4 / node.capacity.shards as u64;
            *self = Self { bytes: share.max(bytes), until_ms: now_ms + TRUSTED_MS };
        }
        self.bytes -= bytes;
        Ok(())
    }
}
