//! Logs on disk. Nothing here knows sockets or other nodes.

pub mod clean_stop;
pub mod data_dirs;
pub mod disk;
pub mod dump;
pub mod epochs;
mod error;
mod index;
pub mod inline;
pub mod log;
pub mod metadata_log_id;
pub mod partition_dir;
pub mod producers;
pub mod raft_log;
pub mod ring;
mod sealed;
mod segment;
pub mod transactions;
mod verify;

pub use error::{AtPath, Result, StorageError};
