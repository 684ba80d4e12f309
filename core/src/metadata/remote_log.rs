//! What the metadata says of a partition's records in tiered storage. Its size is fixed, since the list
//! of segments is in the bucket. Postcard encodes these types by position, in the bucket too.

use serde::{Deserialize, Serialize};

use crate::{LeaderEpoch, Offset};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteLog {
    /// No record below this offset is served, from either tier.
    pub start: Offset,
    pub manifest: ManifestHead,
}

/// Names a manifest in the bucket, and sums it up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ManifestHead {
    /// The serial is 0 before the first manifest.
    pub id: ObjectId,
    /// A random number that changes whenever the manifest has been empty. While it stays the same, so
    /// does the record at each offset.
    pub lineage: u64,
    /// The partition's start when the manifest was written.
    pub start: Offset,
    pub all: Span,
    /// The first segment, which retention looks at.
    pub oldest: Span,
    /// The leader epoch of the last batch.
    pub last_epoch: LeaderEpoch,
}

/// Names the objects of one attempt to change a manifest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectId {
    /// One more than the serial of the manifest that the attempt replaces.
    pub serial: u64,
    /// A random number, so that no attempt overwrites another's objects.
    pub tag: u64,
}

/// Sums up consecutive batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub base: Offset,
    pub end: Offset,
    pub bytes: u64,
    /// The greatest timestamp, or -1.
    pub max_timestamp: i64,
    /// The time from which retention counts the batches' age.
    pub newest_ms: i64,
}

impl Span {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// This span and the one that follows it, as one.
    pub fn join(self, next: Self) -> Self {
        Self {
            base: self.base,
            end: next.end,
            bytes: self.bytes + next.bytes,
            max_timestamp: self.max_timestamp.max(next.max_timestamp),
            newest_ms: self.newest_ms.max(next.newest_ms),
        }
    }
}

impl ManifestHead {
    /// Whether the numbers leave room to count on from them, for a head that a client has sent.
    pub fn is_plausible(&self) -> bool {
        const MOST: u64 = 1 << 62;
        let offsets = [self.start, self.all.base, self.all.end].map(|it| it.0 as u64);
        offsets.into_iter().chain([self.id.serial, self.all.bytes]).all(|it| it < MOST)
            && (-1..1 << 30).contains(&self.last_epoch.0)
    }
}

impl RemoteLog {
    /// The offset below which a leader may write nothing, since those offsets have been used.
    pub fn end(&self) -> Offset {
        self.start.max(self.manifest.all.end)
    }
}
