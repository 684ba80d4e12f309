//! Writing records to a topic and reading them back.

mod batch;
mod consumer;
mod fetch;
mod fetched;
mod producer;
mod trim;

use bytes::Bytes;

pub use consumer::{Consumer, Polled, Start};
pub use producer::Producer;

/// Which records of transactions a reader gets. The numbers are the protocol's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// All, up to the high watermark.
    Uncommitted = 0,
    /// None that was aborted, and nothing past the last stable offset.
    Committed = 1,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// Milliseconds since 1970, or negative for none.
    pub timestamp_ms: i64,
    pub key: Option<Bytes>,
    /// `None` is a tombstone.
    pub value: Option<Bytes>,
    /// In order. A name may repeat.
    pub headers: Vec<(Bytes, Option<Bytes>)>,
}
