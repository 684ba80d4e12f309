//! Logs on disk. Nothing here knows sockets or other nodes.

pub mod data_dirs;
pub mod disk;
mod error;
pub mod raft_log;

pub use error::{AtPath, Result, StorageError};
