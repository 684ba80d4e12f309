//! The requests that brokers send each other, apart from a follower's Fetch.

use penstock_coordinator::LinkedOffset;
use penstock_coordinator::share::{ShareState, StateEpoch, StateRequest};
use penstock_coordinator::transactions::ProducerIdAndEpoch;
use penstock_core::batch::Marker;
use penstock_core::metadata::Image;
use penstock_core::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use penstock_replication::{RepairRequest, RepairResponse};
use penstock_storage::log::History;
use serde::{Deserialize, Serialize};

/// Postcard sends variants by position, so a new one goes last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Rpc {
    /// Asks a coordinator whether a partition is in the open transaction of a transactional id. The
    /// response has that transaction's serial.
    VerifyTxn(String, ProducerIdAndEpoch, PartitionId),
    /// Has a leader append a transaction's marker, or a group coordinator apply it to its pending
    /// offsets. The response follows the commit.
    WriteMarker(Marker),
    /// Asks the replica on the given node about damage or compaction.
    Repair(NodeId, RepairRequest),
    /// As `VerifyTxn`, but adds the partition, which exists at the given metadata index. This variant
    /// and the later ones need feature level 2.
    AddToTxn(String, ProducerIdAndEpoch, PartitionId, u64),
    /// As `WriteMarker`, for an operator's marker of transactions v2, which must bump the epoch.
    WriteBumpingMarker(Marker),
    /// Asks the coordinator of a share group to read or write the group's state in a partition.
    ShareState(String, PartitionId, StateRequest),
    /// Asks a leader for its high watermark.
    HighWatermark,
    /// Asks the leader of this epoch for what its log knows from below an offset.
    History(LeaderEpoch, Offset),
    /// Has a group's coordinator commit the offsets that the given broker has read from a link's source.
    CommitLinked(NodeId, String, Vec<LinkedOffset>),
}

impl Rpc {
    /// The request that precedes a transaction's first write to a partition of `image`. A write of
    /// transactions v2 adds the partition, and any other has it verified.
    pub fn before_write(
        id: String,
        by: ProducerIdAndEpoch,
        partition: PartitionId,
        is_v2: bool,
        image: &Image,
    ) -> Self {
        match is_v2 {
            true => Self::AddToTxn(id, by, partition, image.index),
            false => Self::VerifyTxn(id, by, partition),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RpcResponse {
    /// A transaction's serial, or 0 for any other success that has no value.
    Serial(u64),
    Repair(Box<RepairResponse>),
    ShareState(StateEpoch, Option<ShareState>),
    HighWatermark(Offset),
    History(Box<History>),
}

pub(crate) type RpcOutcome = Result<RpcResponse, ErrorCode>;

/// A response of the wrong kind can come only from another node, so it is an error, not a panic.
impl RpcResponse {
    pub fn serial(self) -> Result<u64, ErrorCode> {
        if let Self::Serial(serial) = self { Ok(serial) } else { Err(ErrorCode::InvalidRequest) }
    }

    pub fn repair(self) -> Result<Box<RepairResponse>, ErrorCode> {
        if let Self::Repair(response) = self {
            Ok(response)
        } else {
            Err(ErrorCode::InvalidRequest)
        }
    }
}
