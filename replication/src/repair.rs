//! What one replica asks another about damage and compaction. Postcard knows these fields and variants by
//! position, and they are sent only from feature level 2 on.

use std::ops::Range;

use bytes::Bytes;
use penstock_core::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RepairRequest {
    /// Asks for intact batches from the start of these offsets.
    Excerpt(Range<Offset>),
    /// A follower was sent a bad batch, a gap or `CORRUPT_MESSAGE` for this offset. The leader
    /// verifies that segment before it serves the segment again.
    Recheck(Offset),
    /// Asks whether the log is compacted up to this offset. A replica that answers `Missing` compacts
    /// that far soon.
    Compact(Offset),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RepairResponse {
    /// The answering replica neither knows nor suspects any damage in its log.
    pub is_intact: bool,
    /// Any offset gaps in that log are below this offset.
    pub gaps_below: Offset,
    pub holding: RangeStatus,
}

/// What a replica has of the offsets that it was asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RangeStatus {
    Missing,
    Damaged {
        until: Offset,
    },
    /// The fields of an [`Excerpt`](penstock_storage::log::Excerpt).
    Intact {
        batches: Bytes,
        reached: Offset,
        epoch_after: LeaderEpoch,
    },
    /// In answer to a recheck: the fields of a [`Lost`](penstock_storage::log::Lost).
    Lost {
        until: Offset,
        bytes: u32,
        epoch: LeaderEpoch,
    },
    Compacted,
}
