//! Tells which batches of a fetch response belong to aborted transactions.

use std::cmp::Reverse;
use std::collections::HashSet;

use kafka_protocol::messages::fetch_response::PartitionData;
use penstock_core::batch::{Header, Marker};
use penstock_core::{Offset, ProducerId};

#[derive(Default)]
pub struct AbortedTransactions {
    /// The aborted transactions not yet reached, with the nearest last. A broker lists them only
    /// under [`Isolation::Committed`](super::Isolation::Committed).
    ahead: Vec<(Offset, ProducerId)>,
    /// The producers whose aborted transaction spans the current offset.
    aborting: HashSet<ProducerId>,
}

impl AbortedTransactions {
    pub fn of(data: &PartitionData) -> Self {
        let listed = data.aborted_transactions.iter().flatten();
        Self::new(listed.map(|one| (ProducerId(one.producer_id.0), Offset(one.first_offset))))
    }

    /// Takes each aborted transaction's producer and first offset.
    pub(crate) fn new(aborted: impl IntoIterator<Item = (ProducerId, Offset)>) -> Self {
        let mut ahead =
            Vec::from_iter(aborted.into_iter().map(|(producer, first)| (first, producer)));
        ahead.sort_by_key(|(first, _)| Reverse(*first));
        Self { ahead, aborting: HashSet::new() }
    }

    /// Whether a batch belongs to an aborted transaction. This must be called for every batch, in
    /// order.
    pub fn includes(&mut self, header: &Header, records: &[u8]) -> bool {
        while let Some((_, producer)) = self.ahead.pop_if(|next| next.0 <= header.last_offset()) {
            self.aborting.insert(producer);
        }
        if let Some(marker) = Marker::read(header, records).filter(|marker| !marker.commits) {
            self.aborting.remove(&marker.producer);
        }
        header.is_transactional()
            && header.producer().is_some_and(|(producer, _)| self.aborting.contains(&producer))
    }
}
