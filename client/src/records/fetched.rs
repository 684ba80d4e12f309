//! Decodes the records that a fetch returned for one partition, and drops aborted records.

use std::cmp::Reverse;
use std::collections::HashSet;

use bytes::Bytes;
use kafka_protocol::messages::fetch_response::PartitionData;
use penstock_core::batch::{Batch, Marker};
use penstock_core::{Offset, ProducerId};

use super::{Record, batch};
use crate::{Error, Result, TopicPartition};

#[derive(Default)]
pub(super) struct Fetched {
    batches: Bytes,
    /// The aborted transactions not yet reached, with the nearest last. A broker lists them only
    /// under [`Isolation::Committed`](super::Isolation::Committed).
    aborted: Vec<(Offset, ProducerId)>,
    /// The producers whose aborted transaction spans the current offset.
    aborting: HashSet<ProducerId>,
}

impl Fetched {
    pub fn new(data: PartitionData) -> Self {
        let mut aborted: Vec<_> = (data.aborted_transactions.iter().flatten())
            .map(|one| (Offset(one.first_offset), ProducerId(one.producer_id.0)))
            .collect();
        aborted.sort_by_key(|(first, _)| Reverse(*first));
        Self { batches: data.records.unwrap_or_default(), aborted, aborting: HashSet::new() }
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
        let mut records = match self.is_aborted(&batch) {
            true => Vec::new(),
            false => batch::decode(&batch).map_err(damaged)?,
        };
        records.retain(|(offset, _)| *offset >= from);
        *position = from.max(batch.header.next_offset());
        Ok(Some(records))
    }

    /// Whether a batch belongs to an aborted transaction. This must be called for every batch, in
    /// order.
    fn is_aborted(&mut self, Batch { header, records }: &Batch) -> bool {
        while let Some((_, producer)) = self.aborted.pop_if(|next| next.0 <= header.last_offset()) {
            self.aborting.insert(producer);
        }
        if let Some(marker) = Marker::read(header, records).filter(|marker| !marker.commits) {
            self.aborting.remove(&marker.producer);
        }
        header.is_transactional()
            && header.producer().is_some_and(|(producer, _)| self.aborting.contains(&producer))
    }
}
