//! The output of either coordinator, which its caller appends to the log or sends.

use crate::record::Record;
use crate::request::transactions::TxnMarker;
use crate::request::{Reply, Token};
use crate::work::Work;

#[derive(Default)]
pub struct Effects {
    /// The records to append, in order.
    pub records: Vec<Record>,
    pub replies: Vec<(Token, Reply)>,
    pub markers: Vec<TxnMarker>,
    /// The work that the coordinator did, apart from encoding `records`.
    pub work: Work,
    /// A warning for the log, about a refusal whose cause the client may not be told.
    pub refusal: Option<String>,
}

impl Effects {
    /// A measure of the work so far, which tells a long task when to pause.
    pub(crate) fn progress(&self) -> Work {
        self.work + self.records.len()
    }
}
