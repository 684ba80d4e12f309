//! The record of a flipped bit, which tells whether the damage has been repaired.

use std::path::PathBuf;

use penstock_core::{NodeId, Offset};
use penstock_storage::disk::MemoryDisk;

use super::Checks;

/// A flipped bit that may still be on its disk.
pub struct Flip {
    pub node: usize,
    pub partition: (&'static str, usize),
    pub path: PathBuf,
    /// The offset of the damaged batch. If `None`, the whole log may have to be replicated again.
    pub offset: Option<Offset>,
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

    /// Whether the two flips could damage one record on two replicas.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.partition == other.partition
            && self.node != other.node
            && (self.offset == other.offset || self.offset.is_none() || other.offset.is_none())
    }
}
