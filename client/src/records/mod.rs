//! Writing records to a topic and reading them back.

mod aborted;
mod batch;
mod consumer;
mod fetch;
mod fetched;
mod inspect;
mod producer;
mod trim;

use bytes::Bytes;

pub use crate::offsets::Isolation;
pub use aborted::AbortedTransactions;
pub use consumer::{Consumer, Polled, Start};
pub(crate) use fetched::Fetched;
pub use inspect::{Inspected, InspectedBatch, TxnState};
pub use producer::Producer;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// Unix time in milliseconds, or negative for no timestamp.
    pub timestamp_ms: i64,
    pub key: Option<Bytes>,
    /// The value, or `None` for a tombstone.
    pub value: Option<Bytes>,
    /// The headers, in order. A name may repeat.
    pub headers: Vec<(Bytes, Option<Bytes>)>,
}
