//! Logs on disk. Nothing here knows sockets or other nodes.

pub mod disk;
mod error;

pub use error::{AtPath, Result, StorageError};
