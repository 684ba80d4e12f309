//! The checks of `doctor`, the changes of `tune`, and the disk and page cache profiles.

pub mod cache;
pub mod cluster;
pub mod disk;
pub mod host;
pub mod report;
mod text;
pub mod tune;

pub use text::quoted;
