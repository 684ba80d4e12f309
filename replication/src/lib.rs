//! Leader, controller and Raft quorum as plain state machines: no I/O and no clocks.
