//! The record of a flipped bit, which tells whether the damage has been repaired.

use std::path::PathBuf;

use penstock_core::{NodeId, Offset};
use penstock_storage::disk::MemoryDisk;

use super::Checks;
use crate::plan::TOPIC;

/// A flipped bit that may still be on its disk.
pub struct Flip {
    pub node: usize,
    pub partition: (&'static str, usize),
    pub path: PathBuf,
    /// The offset of the damaged batch, or the greatest offset if the file holds no batches.
    pub batch_offset: Offset,
    /// The repair may need the whole log to be replicated again.
    pub risks_whole_log: bool,
    /// The position and the mask of the bit.
    pub bit: (usize, u8),
    /// A position in the file, and the bytes that the flip left there.
    pub left: (usize, Vec<u8>),
}

impl Flip {
    pub fn is_on(&self, disk: &MemoryDisk) -> bool {
        let (position, bytes) = &self.left;
        let contents = disk.on_device(&self.path).unwrap_or_default();
        contents.get(*position..position + bytes.len()) == Some(bytes)
    }

    /// A flip may stay in a file that holds no batches, and in a replica that has moved away.
    pub fn needs_repair(&self, checks: &Checks) -> bool {
        let state = checks.partition_of(self.partition.0, self.partition.1);
        self.path.extension().is_some_and(|extension| extension == "log")
            && state.is_some_and(|state| state.replicas.contains(&NodeId(self.node as i32)))
    }

    /// Flips the bit back if its batch may have been deleted, since no node repairs such a batch and
    /// the checkers could not read past it.
    pub fn undo_if_deleted(&self, disk: &MemoryDisk, checks: &Checks) {
        let (topic, index) = self.partition;
        if topic == TOPIC
            && checks.deletions.requested[index] > self.batch_offset
            && self.is_on(disk)
        {
            disk.flip(&self.path, self.bit.0, self.bit.1);
        }
    }

    /// Whether this flip is in the checkpoint that alone can expose `other`: a flip of a base offset,
    /// which no checksum covers, and which compaction may have left room for.
    pub fn hides(&self, other: &Self) -> bool {
        let has_extension = |flip: &Self, it| flip.path.extension().is_some_and(|own| own == it);
        (self.node, self.partition) == (other.node, other.partition)
            && has_extension(self, "checkpoint")
            && has_extension(other, "log")
            && other.risks_whole_log
            && other.bit.0 - other.left.0 < size_of::<Offset>()
    }

    /// Whether the two flips could damage one record on two replicas.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.partition == other.partition
            && self.node != other.node
            && (self.batch_offset == other.batch_offset
                || self.risks_whole_log
                || other.risks_whole_log)
    }
}
