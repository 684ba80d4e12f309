//! A blocking Kafka client: routing, producing, consuming and admin calls. It uses only Kafka's
//! protocol, so it works with any broker.

mod acls;
mod adoption;
mod cache_reports;
mod client;
mod configs;
mod cordon;
mod elections;
mod error;
mod features;
pub mod groups;
pub mod links;
mod log_dir_moves;
mod log_dirs;
mod metadata;
mod node_reports;
mod offsets;
pub mod plan;
mod quorum;
mod quota_values;
mod quotas;
mod reassignment;
pub mod records;
mod registrations;
mod status;
mod topics;
pub mod transactions;
pub mod units;
mod usage;
mod users;
mod voters;

use std::time::Duration;

use jiff::Timestamp;
use kafka_protocol::protocol::StrBytes;
pub use penstock_security::Dialer;

pub use adoption::{Adoption, LostTopic};
use client::by_topic;
pub use client::{Client, Connection, Versions, api_name, dial, parse_address};
pub use configs::{Config, ConfigChange, Resource, Source, is_compact_only};
pub use cordon::Cordon;
pub use error::{Error, Result};
use error::{check, ignore_code, sole_result};
pub use features::{Features, NodeFeatures};
pub use log_dirs::{LogDir, Sizes, Space};
pub use metadata::{Broker, Metadata, Partition, Topic, TopicPartition};
use offsets::Offsets;
pub use offsets::{Bounds, Position};
pub use quorum::{Quorum, Voter, VoterState};
pub use quota_values::QuotaValues;
pub use quotas::Limits;
pub use reassignment::{Plan, Progress};
pub use status::{BrokerState, BrokerStatus, Controller, Damage, Status};
pub use topics::NewTopic;
pub use users::{Credentials, ExportedCredentials};

/// Converts a string to any of the string types that requests use.
fn text<T: From<StrBytes>>(text: &str) -> T {
    penstock_protocol::text(text).into()
}

/// The time since a Unix timestamp in milliseconds, by this machine's clock.
fn age(since_ms: i64) -> Duration {
    Duration::from_millis(Timestamp::now().as_millisecond().saturating_sub(since_ms).max(0) as u64)
}
