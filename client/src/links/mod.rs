//! Cluster links: changing, watching, promoting and verifying them, and being a link's source.

mod promotion;
mod requests;
mod source;
mod status;
mod verification;

pub use promotion::Promoted;
pub use source::KafkaSource;
pub use status::{LinkStatus, PartitionStatus, TopicStatus};
pub use verification::{Difference, Verified};
