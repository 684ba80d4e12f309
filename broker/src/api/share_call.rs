//! A ShareFetch or a ShareAcknowledge that has been checked, in the one form that a session takes.

use std::collections::BTreeMap;

use kafka_protocol::protocol::StrBytes;
use penstock_coordinator::share::{Acknowledgements, RecordLimit};
use penstock_core::{ApiError, Millis, PartitionId};

pub(crate) struct ShareCall {
    /// The group id and the member id are parts of the request's frame.
    pub group: StrBytes,
    pub member: StrBytes,
    pub epoch: i32,
    /// The partitions that the request lists, each with its acknowledgements or with their fault.
    pub partitions: BTreeMap<PartitionId, Result<Acknowledgements, ApiError>>,
    pub forgotten: Vec<PartitionId>,
    /// `None` for a ShareAcknowledge.
    pub limits: Option<FetchLimits>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct FetchLimits {
    pub max_wait_ms: Millis,
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub records: RecordLimit,
}

impl ShareCall {
    pub fn has_acknowledgements(&self) -> bool {
        self.partitions.values().any(|listed| !listed.as_ref().is_ok_and(Vec::is_empty))
    }
}
