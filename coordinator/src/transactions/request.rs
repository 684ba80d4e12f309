//! What can be asked about a transactional id, and the answers.

use std::collections::BTreeSet;
use std::sync::Arc;

use penstock_core::batch::Marker;
use penstock_core::{PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use crate::Partitions;

/// Whoever holds a transactional id's latest epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducerIdAndEpoch {
    pub producer: ProducerId,
    pub epoch: i16,
}

#[derive(Clone, Debug)]
pub enum Request {
    /// Answered by [`Response::Initialised`].
    Init {
        timeout_ms: i32,
        /// A producer that wants its own epoch raised says who it is. A new one fences the old.
        holder: Option<ProducerIdAndEpoch>,
        /// An id that nobody has, should one be needed.
        fresh: ProducerId,
    },
    /// Begins a transaction if none is open. Answered as done.
    Add(ProducerIdAndEpoch, Partitions),
    /// Commits or aborts. Answered as done, once the decision is stored.
    End(ProducerIdAndEpoch, bool),
    /// Whether the partition is in the open transaction. Answered by [`Response::Verified`].
    Verify(ProducerIdAndEpoch, PartitionId),
    /// Answered by [`Response::Described`].
    Describe,
    /// Of every id. Answered by [`Response::Listed`].
    List(Arc<Filter>),
}

impl Request {
    /// The producer that it is made for.
    pub(super) fn holder(&self) -> Option<ProducerIdAndEpoch> {
        match *self {
            Self::Init { holder, .. } => holder,
            Self::Add(holder, _) | Self::End(holder, _) | Self::Verify(holder, _) => Some(holder),
            Self::Describe | Self::List(_) => None,
        }
    }
}

/// The default passes everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// An empty set passes nothing.
    pub states: Option<BTreeSet<String>>,
    /// An empty set passes all.
    pub producers: BTreeSet<ProducerId>,
    /// Only those whose last transaction began longer ago.
    pub older_than_ms: Option<i64>,
    /// Matched against the whole id.
    pub pattern: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    Initialised(ProducerIdAndEpoch),
    /// With the transaction's serial.
    Verified(u64),
    Described(Description),
    /// Each id with its producer and its state.
    Listed(Vec<(String, ProducerId, &'static str)>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub holder: ProducerIdAndEpoch,
    pub state: &'static str,
    pub timeout_ms: i32,
    pub started_ms: Option<i64>,
    /// Once it is decided, those that still lack their marker.
    pub partitions: Partitions,
}

/// A marker that is to be tried until its partition has it, or is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TxnMarker {
    pub id: String,
    pub partition: PartitionId,
    pub marker: Marker,
    /// The partition was in the metadata at this index. Older metadata cannot say that it is gone.
    pub metadata_index: u64,
}
