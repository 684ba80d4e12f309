//! A partition's leader, as a plain state machine: no I/O and no clocks.

mod leader;

pub use leader::{Leader, LeaderContext};
