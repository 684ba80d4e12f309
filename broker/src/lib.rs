//! A node's logic: its connections, partitions and coordinators, and its part in the cluster.
//!
//! [`Shard`] and [`Control`] are plain values that own no thread or socket and read no clock. Their
//! `turn` methods reach the outside through [`ShardIo`] and [`ControlIo`], so the server, the
//! simulator and the fuzz rig all run the same code.
//!
//! Each module uses only those that come before it in this order: `view`, `message`, `context`,
//! then `partition`, `coordinator` and `rpc`, then `api`, `connection`, `link` and `shard`.

mod api;
mod capacity;
mod connection;
mod context;
mod control;
mod coordinator;
mod link;
mod link_sources;
mod load;
mod message;
pub mod metrics;
mod node;
mod outbox;
mod pacer;
mod partition;
mod rpc;
mod semaphore;
mod shard;
pub mod telemetry;
mod throttle;
mod view;

pub use capacity::{Capacity, Resources};
pub use connection::MovedConnection;
pub use context::{CLUSTER, MAX_LINK_JOBS, Pressure};
pub use control::{Control, ControlIo, NodeState, NodeStatus};
pub use message::{Message, Pool, Slot, ToControl};
pub use node::{ConnectionNumber, Node, Reporter};
pub use outbox::{Job, Network};
pub use partition::PartitionStats;
pub use shard::{Frame, Shard, ShardIo, Written};
pub use throttle::Throttle;
pub use view::{View, layers};
