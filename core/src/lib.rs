//! The types that Penstock's crates share. Nothing here does I/O, reads a clock or uses a runtime.

pub mod access;
pub mod batch;
mod codec;
mod endpoint;
mod error;
mod ids;
pub mod link_messages;
pub mod metadata;
mod peer_link;
pub mod protocol;
pub mod sabotage;
pub mod tag_values;
mod time;

pub use codec::Codec;
pub use endpoint::Endpoint;
pub use error::{ApiError, ErrorCode};
pub use ids::{
    BadUuid, BrokerEpoch, LeaderEpoch, NodeId, Offset, PartitionId, ProducerId, TopicId, Uuid,
};
pub use peer_link::PeerLink;
pub use time::{Millis, Now};
