//! The records in what a fetch brought from one partition, without those that were aborted.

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
    /// The aborted transactions that have not been reached, the nearest last. A broker names
    /// them only under [`Isolation::Committed`](super::Isolation::Committed).
    aborted: Vec<(Offset, ProducerId)>,
    /// The producers that are inside one.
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

    /// Takes a whole batch, gives its records from `position` on, and moves that past it.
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

    /// Must see every batch, in order.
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
