//! What the host does to a broker: checks, tuning, and profiles of disk against page cache.

pub mod cache;
pub mod fetch;
