//! Leader, controller and Raft quorum as plain state machines: no I/O and no clocks.

mod contest;
mod controller;
mod leader;
mod log_end;
mod plane;
mod port;
mod quorum;
mod request;
pub mod sabotage;

pub use controller::{MAX_NAME_BYTES, MAX_PARTITIONS, check_topic_name};
pub use leader::{Leader, Situation};
pub use log_end::LogEnd;
pub use plane::{ControlPlane, FirstAccess};
pub use port::{Input, LinkId, MAX_FRAME_BYTES, Output, Status};
pub use request::*;
