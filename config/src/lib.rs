//! Kafka's settings. Each is declared once, in one of the tables; parsing, validation,
//! DescribeConfigs and the reference page all derive from that declaration.
//!
//! A setting that Penstock does not support is never accepted silently: it is rejected, or logged
//! as having no effect.

mod alter;
mod broker_table;
mod channel;
mod client_metrics;
mod cluster_wide;
mod consistency;
mod environment;
mod group_settings;
mod group_table;
mod groups;
mod host;
mod ignored_table;
mod jaas;
mod jvm_flags;
mod layers;
mod listeners;
mod load;
mod memory;
mod node;
mod oauth;
mod properties;
mod providers;
#[cfg(test)]
mod reference;
mod remote;
mod secret;
mod security;
mod security_table;
mod setting;
mod sources;
mod syntax;
#[cfg(test)]
mod tests;
mod tls;
mod topic;
mod topic_table;
mod transactions;

use penstock_core::Endpoint;
use penstock_core::metadata::Overrides;

pub use alter::{
    AlterOp, Resource, alter_overrides, is_public_setting, overrides_without_effect,
    validate_broker_overrides, validate_client_metrics, validate_group_overrides,
    validate_topic_overrides,
};
pub use channel::{Outgoing, SaslCredentials};
pub use client_metrics::{DEFAULT_PUSH_INTERVAL_MS, Subscription};
pub use cluster_wide::{
    CLUSTER_WIDE, ClusterConfig, REPLICATION_FACTORS, UNCLEAN_ELECTION, default_replication_factor,
    merge_cluster_wide,
};
pub use group_settings::{GroupDefaults, GroupSettings, ShareSettings};
pub use group_table::OffsetReset;
pub use groups::GroupConfig;
pub use host::{Host, Isolated};
pub use layers::{Described, DynamicConfig, Layers, Source, Synonym, describe_client_metrics};
pub use listeners::Listener;
pub use load::{Loaded, SettingsError, load};
pub use node::{DEFAULT_HTTP_LISTENER, IoBackend, MAX_CONTROLLERS, NodeConfig, SendPath};
pub use oauth::{TokenEndpoint, TokenValidation, Url};
pub use properties::{Property, PropertyError, parse_properties, read_whole};
pub use providers::resolve_for_client;
pub use remote::{
    CLEANUP_POLICY_DEFAULT, DELETE_ON_DISABLE, REMOTE_STORAGE, RemoteConfig, STORAGE_URL,
    TIERED_STORAGE, TopicRemoteConfig, is_set, parse_storage_url,
};
pub use secret::Secret;
pub use security::{AuditConfig, Incoming, Sasl, SecurityConfig};
pub use setting::{ValueType, items};
pub use sources::{Inputs, Notice, shown_key};
pub use syntax::parse_voters;
pub use tls::{ClientAuth, Store, Tls};
pub use topic::{Retention, ThrottledReplicas, TopicConfig};
pub use transactions::TransactionConfig;
