//! The cluster's metadata: the records of the controllers' Raft log, and the image they add up to.

mod image;
mod level;
mod raft_state;
mod record;

pub use image::{Broker, Image, Load, MIN_ISR, Member, Nodes, Partition, Topic, TopicChange};
pub use level::FeatureLevel;
pub use raft_state::{Entry, RaftId, RaftState, Snapshot};
pub use record::{FORMAT_VERSION, FormatError, Record, decode, encode, encoded_len};
