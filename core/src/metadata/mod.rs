//! The cluster's metadata: the records of the controllers' Raft log, and the image they add up to.

mod clean_shutdown;
pub mod cordon;
mod deleted_topics;
pub mod format;
mod image;
mod level;
mod link;
mod overrides;
mod raft_state;
mod record;
mod remote_log;

pub use clean_shutdown::CleanShutdown;
pub use deleted_topics::DeletedTopics;
pub use format::{FormatError, decode, encode, encoded_len};
pub use image::{
    Assignment, Broker, Image, Load, Member, NamedOverrides, Nodes, Partition, Topic, TopicChange,
};
pub use level::FeatureLevel;
pub use link::{
    CopyPhase, Link, LinkOptions, LinkSource, LinkState, LinkStop, PartitionLink, TopicLink,
};
pub use overrides::{MIN_ISR, Overrides, default_min_isr};
pub use raft_state::{Entry, RaftId, RaftState, Snapshot};
pub use record::Record;
pub use remote_log::{ManifestHead, ObjectId, RemoteLog, Span};
