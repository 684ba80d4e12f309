//! Tracks transactions during compaction. Aborted records are removed at once and supersede
//! nothing. A marker stays while its transaction has a record, and then for `delete.retention.ms`.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::batch::Header;
use penstock_core::{Offset, ProducerId};

use crate::transactions::AbortedTxn;

#[derive(Debug, Default)]
pub(super) struct AbortedRanges {
    /// The first offset of each aborted transaction, by producer and marker offset.
    aborted: BTreeMap<(ProducerId, Offset), Offset>,
}

/// The producers whose current transaction has retained a record, as a round moves through the log.
#[derive(Clone, Debug, Default)]
pub(super) struct RetainedTxns(BTreeSet<ProducerId>);

impl AbortedRanges {
    pub fn new<'a>(aborted: impl Iterator<Item = &'a AbortedTxn>) -> Self {
        Self { aborted: aborted.map(|one| ((one.producer, one.last), one.first)).collect() }
    }

    /// Whether consumers see the batch's records: the batch is neither aborted nor a control batch.
    pub fn is_visible(&self, header: &Header) -> bool {
        let Some((producer, _)) = header.producer().filter(|_| header.is_transactional()) else {
            return true;
        };
        let next = self.aborted.range((producer, header.base_offset())..).next();
        let is_aborted =
            next.is_some_and(|((by, _), first)| *by == producer && *first <= header.base_offset());
        !is_aborted && !header.is_control()
    }
}

impl RetainedTxns {
    /// Records a batch of which at least one record is retained.
    pub fn note(&mut self, header: &Header) {
        self.0.extend(header.producer().filter(|_| header.is_transactional()).map(|by| by.0));
    }

    /// Whether the transaction that `marker` ends has retained a record, and so needs the marker.
    pub fn needs_marker(&mut self, marker: &Header) -> bool {
        marker.producer().is_some_and(|(producer, _)| self.0.remove(&producer))
    }
}
