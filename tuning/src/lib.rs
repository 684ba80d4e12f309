//! Checks of a host and of a cluster, tuning, and profiles of disk against page cache.

pub mod cache;
pub mod cluster;
pub mod disk;
pub mod host;
pub mod report;
pub mod tune;
mod words;

pub use words::quoted;
