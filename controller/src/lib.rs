//! The controller, its Raft quorum and each node's control plane, as plain state machines: no I/O and no clocks.

mod control_plane;
mod controller;
mod duplicate_id;
mod io;
mod log_end;
mod quorum;
mod recovery;
mod request;

pub use control_plane::{ControlPlane, StartupAccess};
pub use controller::{MAX_PARTITIONS, check_topic_name};
pub use io::{Input, LinkId, MAX_FRAME_BYTES, Output, Status, Transport};
pub use log_end::LogEnd;
pub use recovery::Survivor;
pub use request::*;
