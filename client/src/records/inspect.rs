//! Reads every record of a partition, each with what has become of its transaction.

use std::collections::BTreeMap;
use std::time::Duration;

use penstock_core::{Offset, ProducerId};

use super::fetched::Fetched;
use super::{Isolation, Record};
use crate::{Client, Error, Result, TopicPartition};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TxnState {
    Committed,
    Aborted,
    Open,
    /// The transaction has ended, but an earlier one is open, so the broker does not tell how.
    Unstable,
}

pub struct InspectedBatch {
    /// `None` for a batch outside transactions.
    pub transaction: Option<TxnState>,
    pub records: Vec<(Offset, Record)>,
}

/// The batches of one fetch.
pub struct Inspected {
    fetched: Fetched,
    /// For batches past the last stable offset: where each open transaction began.
    open: Option<BTreeMap<ProducerId, Offset>>,
}

impl Client {
    /// Fetches about `bytes` from `offset` on, and at least one batch if there is any.
    pub fn inspect(
        &mut self,
        id: &TopicPartition,
        offset: Offset,
        bytes: i32,
    ) -> Result<Inspected> {
        let wanted = BTreeMap::from([(id.clone(), offset)]);
        let mut fetch = |isolation| {
            let fetched =
                self.fetch(&wanted, isolation, bytes, Duration::ZERO)?.remove(id).flatten();
            fetched
                .ok_or_else(|| Error::Unavailable(format!("offset {offset} is no longer in {id}")))
        };
        let stable = fetch(Isolation::Committed)?;
        if !stable.is_empty() {
            return Ok(Inspected { fetched: stable, open: None });
        }
        let fetched = fetch(Isolation::Uncommitted)?;
        let open =
            self.open_in(std::slice::from_ref(id))?.into_iter().map(|it| (it.producer, it.start));
        Ok(Inspected { fetched, open: Some(open.collect()) })
    }
}

impl Inspected {
    /// Takes the next whole batch, returns its records from `position` on, and advances `position`.
    pub fn next_batch(
        &mut self,
        id: &TopicPartition,
        position: &mut Offset,
    ) -> Result<Option<InspectedBatch>> {
        let Some(batch) = self.fetched.next_any(id, position, true)? else { return Ok(None) };
        let is_open = |open: &BTreeMap<_, Offset>, producer| {
            open.get(&producer).is_some_and(|start| start < position)
        };
        let transaction = batch.transaction_of.map(|producer| match &self.open {
            None if batch.is_aborted => TxnState::Aborted,
            None => TxnState::Committed,
            Some(open) if is_open(open, producer) => TxnState::Open,
            Some(_) => TxnState::Unstable,
        });
        Ok(Some(InspectedBatch { transaction, records: batch.records }))
    }
}
