//! The transaction coordinator's requests and responses.

use std::collections::BTreeSet;
use std::sync::Arc;

use penstock_core::batch::Marker;
use penstock_core::{PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use super::{Page, Partitions};

/// A producer id with one of its epochs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducerIdAndEpoch {
    pub producer: ProducerId,
    pub epoch: i16,
}

impl ProducerIdAndEpoch {
    /// The last epoch that a producer is given. The next one is reserved for fencing the producer.
    pub const LAST_EPOCH: i16 = i16::MAX - 1;

    /// Whether a bump of this epoch takes a new producer id.
    pub fn is_last(self) -> bool {
        self.epoch >= Self::LAST_EPOCH
    }
}

#[derive(Clone, Debug)]
pub enum Request {
    /// InitProducerId, answered by [`Response::Initialized`].
    Init {
        timeout_ms: i32,
        /// The current id and epoch of a producer that bumps its own epoch. A new producer sends
        /// none, and fences the old one.
        id_and_epoch: Option<ProducerIdAndEpoch>,
        /// An unused producer id, in case one is needed.
        fresh: ProducerId,
    },
    /// Adds partitions to the transaction, beginning one if none is open. The reply has no data.
    Add(ProducerIdAndEpoch, Partitions),
    /// Commits if true, and otherwise aborts. The reply is sent once the decision is stored.
    End(ProducerIdAndEpoch, bool),
    /// EndTxn of transactions v2, which also bumps the epoch. Answered by [`Response::Initialized`].
    EndAndBump {
        id_and_epoch: ProducerIdAndEpoch,
        commits: bool,
        /// An unused producer id, which is needed if the epoch [`is_last`](ProducerIdAndEpoch::is_last).
        fresh: Option<ProducerId>,
    },
    /// Adds the partition of a write of transactions v2, answered by [`Response::Verified`].
    AddImplicitly {
        id_and_epoch: ProducerIdAndEpoch,
        partition: PartitionId,
        /// A metadata index at which the partition exists, which the coordinator may not have yet.
        metadata_index: u64,
    },
    /// Checks that the partition is in the open transaction, answered by [`Response::Verified`].
    Verify(ProducerIdAndEpoch, PartitionId),
    /// Describes the transactional id, answered by [`Response::Described`].
    Describe,
    /// Lists a page of the transactional ids, answered by [`Response::Listed`].
    List {
        filter: Arc<Filter>,
        /// The lowest transactional id to list.
        from: String,
    },
}

impl Request {
    /// The producer that the request is for.
    pub(crate) fn id_and_epoch(&self) -> Option<ProducerIdAndEpoch> {
        match *self {
            Self::Init { id_and_epoch, .. } => id_and_epoch,
            Self::Add(id, _) | Self::End(id, _) | Self::Verify(id, _) => Some(id),
            Self::EndAndBump { id_and_epoch, .. } | Self::AddImplicitly { id_and_epoch, .. } => {
                Some(id_and_epoch)
            }
            Self::Describe | Self::List { .. } => None,
        }
    }

    /// Whether the request may change the transactional id's state.
    pub fn is_change(&self) -> bool {
        !matches!(self, Self::Verify(..) | Self::Describe | Self::List { .. })
    }
}

/// The filter of ListTransactions. The default matches everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The states to match, or `None` for all. An empty set matches nothing.
    pub states: Option<BTreeSet<String>>,
    /// The producers to match. An empty set matches all.
    pub producers: BTreeSet<ProducerId>,
    /// Matches only the ids whose last transaction began longer ago than this.
    pub older_than_ms: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    /// The id and epoch that the producer is to use from now on.
    Initialized(ProducerIdAndEpoch),
    /// The partition is in the open transaction, which has this serial.
    Verified(u64),
    Described(Description),
    Listed(Page<Listing>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub id: Arc<str>,
    pub producer: ProducerId,
    pub state: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub id_and_epoch: ProducerIdAndEpoch,
    pub state: &'static str,
    pub timeout_ms: i32,
    pub started_ms: Option<i64>,
    /// The transaction's partitions. In a prepare state, only those that still lack their marker.
    pub partitions: Partitions,
}

/// A marker to write, which is retried until it commits or its partition is deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TxnMarker {
    pub id: String,
    pub partition: PartitionId,
    pub marker: Marker,
    /// A metadata index at which the partition existed. Older metadata cannot prove it deleted.
    pub metadata_index: u64,
}
