//! Decodes the records that a fetch returned for one partition, and drops aborted records.

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::PartitionData;
use penstock_core::Offset;
use penstock_core::batch::Batch;

use super::{AbortedTransactions, Record, batch};
use crate::{Error, Result, TopicPartition};

#[derive(Default)]
pub(super) struct Fetched {
    batches: Bytes,
    aborted: AbortedTransactions,
}

impl Fetched {
    pub fn new(data: PartitionData) -> Self {
        Self { aborted: AbortedTransactions::of(&data), batches: data.records.unwrap_or_default() }
    }

    /// Takes the next whole batch, returns its records from `position` on, and advances `position`
    /// past the batch.
    pub fn next_batch(
        &mut self,
        id: &TopicPartition,
        position: &mut Offset,
    ) -> Result<Option<Vec<(Offset, Record)>>> {
        let from = *position;
        let damaged = |cause| Error::Invalid(format!("cannot read {id} at offset {from}: {cause}"));
        let batch =
            Batch::split_from(&mut self.batches).map_err(|fault| damaged(fault.to_string()))?;
        let Some(batch) = batch else { return Ok(None) };
        let mut records = match self.aborted.includes(&batch.header, &batch.records) {
            true => Vec::new(),
            false => batch::decode(&batch).map_err(damaged)?,
        };
        records.retain(|(offset, _)| *offset >= from);
        *position = from.max(batch.header.next_offset());
        Ok(Some(records))
    }
}
