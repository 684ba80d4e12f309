//! The replication of one partition, as plain state machines with no I/O and no clock: the leader's
//! ISR and high watermark, a follower's handling of fetched batches, and the fetcher that joins them.

mod fetcher;
mod follower;
mod isr;
mod repair;
mod timing;

pub use fetcher::{FetcherContext, FetcherNetwork, Fetchers, Source};
pub use follower::{
    FetchFault, FetchPosition, FetchState, FetchedPartition, Follower, Recheck, Truncation,
};
pub use isr::{IsrTracker, LeaderContext};
pub use repair::{RangeStatus, RepairRequest, RepairResponse};
pub use timing::{backoff_ms, renewal_ms};
