//! Joins logs, replication and sockets into a node.
//!
//! [`Shard`] and [`Control`] are plain values that do no I/O and read no clock. Only [`runtime`]
//! gives them threads, rings and sockets, so the simulator runs the code that ships.

mod api;
mod control;
mod coordinators;
mod fetch;
mod fetcher;

mod message;
pub mod metrics;
mod node;
mod outbox;
mod quota;
mod relay;
mod replica;
pub mod runtime;
mod shard;
mod throttle;
mod view;

pub use control::{Control, ControlOutput, Stage, Standing};
pub use message::{Message, ToControl};
pub use node::{Capacity, Node};
pub use outbox::{Job, Lane, Network, Outbox};
pub use replica::{Outline, Slot};
pub use shard::Shard;
