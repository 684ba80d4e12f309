//! Leader, controller and Raft quorum as plain state machines: no I/O and no clocks.

mod port;
mod request;
pub mod sabotage;

pub use port::{Input, LinkId, MAX_FRAME_BYTES, Output, Status};
pub use request::*;
