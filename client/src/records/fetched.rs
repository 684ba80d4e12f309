//! Decodes the records that a fetch returned for one partition, and drops aborted records.

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::PartitionData;
use penstock_core::Offset;
use penstock_core::batch::Batch;
use penstock_core::link_messages::SourceRead;

use super::{AbortedTransactions, Record, batch};
use crate::{Error, Result, TopicPartition};

#[derive(Default)]
pub(crate) struct Fetched {
    batches: Bytes,
    aborted: AbortedTransactions,
}

pub(crate) struct DecodedBatch {
    pub records: Vec<(Offset, Record)>,
    /// The producer whose transaction the batch is in.
    pub transaction_of: Option<penstock_core::ProducerId>,
    pub is_aborted: bool,
}

impl Fetched {
    pub fn new(data: PartitionData) -> Self {
        Self { aborted: AbortedTransactions::of(&data), batches: data.records.unwrap_or_default() }
    }

    pub fn of_source(read: SourceRead) -> Self {
        Self { aborted: AbortedTransactions::new(read.aborted), batches: read.records }
    }

    /// Takes the next whole batch, returns its records from `position` on, and advances `position`
    /// past the batch.
    pub fn next_batch(
        &mut self,
        id: &TopicPartition,
        position: &mut Offset,
    ) -> Result<Option<Vec<(Offset, Record)>>> {
        Ok(self.next_any(id, position, false)?.map(|batch| batch.records))
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Like `next_batch`, but an aborted batch has its records too if `keeps_aborted`.
    pub fn next_any(
        &mut self,
        id: &TopicPartition,
        position: &mut Offset,
        keeps_aborted: bool,
    ) -> Result<Option<DecodedBatch>> {
        let from = *position;
        let damaged = |cause| Error::Invalid(format!("cannot read {id} at offset {from}: {cause}"));
        let batch =
            Batch::split_from(&mut self.batches).map_err(|fault| damaged(fault.to_string()))?;
        let Some(batch) = batch else { return Ok(None) };
        let is_aborted = self.aborted.includes(&batch.header, &batch.records);
        let mut records = match is_aborted && !keeps_aborted {
            true => Vec::new(),
            false => batch::decode(&batch).map_err(damaged)?,
        };
        records.retain(|(offset, _)| *offset >= from);
        *position = from.max(batch.header.next_offset());
        let transaction_of =
            batch.header.producer().filter(|_| batch.header.is_transactional()).map(|it| it.0);
        Ok(Some(DecodedBatch { records, transaction_of, is_aborted }))
    }
}
