//! Partition logs, the Raft log and data directories. This crate knows nothing of the network.

pub mod adoption;
pub mod clean_shutdown;
pub mod data_dirs;
pub mod disk;
pub mod dump;
pub mod envelope;
pub mod epochs;
mod error;
pub mod future_dir;
mod index;
pub mod inline;
pub mod log;
pub mod metadata_log_id;
pub mod partition_dir;
pub mod producers;
pub mod raft_log;
pub mod recoveries;
pub mod ring;
mod segment;
pub mod transactions;
mod verify;

pub use error::{AtPath, Result, StorageError};
