//! The cluster's metadata: the records of the controllers' Raft log, and the image they add up to.

mod image;
mod raft_state;
mod record;

pub use image::{Broker, Image, Load, MIN_ISR, Member, Nodes, Partition, Topic, TopicChange};
pub use raft_state::{Entry, RaftId, RaftState, Snapshot};
pub use record::{FORMAT_VERSION, FormatError, Record, decode, encode, encoded_len};
