//! What passes between a share session and the leaders of its partitions.
//!
//! An acquisition never waits. If it finds nothing, its session joins the share partition's queue, and
//! gets an [offer](ShareResponse::Offer) when its turn has come.

use penstock_coordinator::share::{Acknowledgements, AcquiredRecords, RecordLimit};
use penstock_core::ApiError;
use penstock_storage::log::Slice;

pub(crate) enum ShareRequest {
    Acquire(Acquire),
    /// Answered by [`ShareResponse::Acknowledged`], once the share partition's state is stored.
    Acknowledge(Acknowledgements),
    /// Leaves the queue and declines any offer. This gets no response.
    Unwatch,
    /// Leaves the queue, and releases the session's records. This gets no response.
    Release,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Acquire {
    pub limit: RecordLimit,
    pub max_bytes: usize,
    /// Whether the first batch is returned even if it exceeds `max_bytes`.
    pub at_least_one: bool,
    /// Nothing is acquired while the partition has fewer bytes than this to give.
    pub min_bytes: usize,
    /// Whether the partition is new to the session.
    pub is_first: bool,
}

pub(crate) enum ShareResponse {
    /// The records may be sent once [`Self::Stored`] has followed.
    Acquired(Slice, AcquiredRecords),
    /// Whether the acquisition was stored. If it was not, it has been undone.
    Stored(bool),
    /// Nothing is available, and the session has joined the queue.
    Watching,
    /// The partition has only this many bytes, fewer than `min_bytes`.
    TooFew(usize),
    /// The next batch exceeds `max_bytes`.
    TooLarge,
    Failed(ApiError),
    /// The session has left the queue, and must acquire or unwatch.
    Offer,
    Acknowledged(Result<(), ApiError>),
}

impl ShareRequest {
    /// The response that refuses the request, if the request gets one.
    pub fn refusal(&self, error: impl FnOnce() -> ApiError) -> Option<ShareResponse> {
        match self {
            Self::Acquire(_) => Some(ShareResponse::Failed(error())),
            Self::Acknowledge(_) => Some(ShareResponse::Acknowledged(Err(error()))),
            Self::Unwatch | Self::Release => None,
        }
    }
}
