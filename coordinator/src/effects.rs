//! The output of either coordinator, which its caller appends to the log or sends.

use crate::record::Record;
use crate::request::transactions::TxnMarker;
use crate::request::{Reply, Token};

#[derive(Default)]
pub struct Effects {
    /// The records to append, in order.
    pub records: Vec<Record>,
    pub replies: Vec<(Token, Reply)>,
    pub markers: Vec<TxnMarker>,
}
