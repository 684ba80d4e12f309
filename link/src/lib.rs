//! Cluster links, without I/O or clocks: what a link asks of its [`Source`], and the [`Copier`] that
//! decides which of a partition's batches to accept.

mod copier;
mod lag;
mod producer_ids;
mod source;
#[cfg(test)]
mod tests;

pub use copier::{Answer, Copier, Position, Verdict};
pub use producer_ids::ProducerIds;
pub use source::*;
