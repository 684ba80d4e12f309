//! What compaction needs of transactions. Aborted records go at once and supersede nothing. A marker
//! stays while its transaction has a record, and then for as long as a tombstone would.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::batch::Header;
use penstock_core::{Offset, ProducerId};

use crate::transactions::Aborted;

#[derive(Debug, Default)]
pub(super) struct Outcomes {
    /// By producer and the offset of its marker, the first offset of each aborted transaction.
    aborted: BTreeMap<(ProducerId, Offset), Offset>,
}

/// Follows a round through the log from its start.
#[derive(Clone, Debug, Default)]
pub(super) struct Survivors(BTreeSet<ProducerId>);

impl Outcomes {
    pub fn new<'a>(aborted: impl Iterator<Item = &'a Aborted>) -> Self {
        Self { aborted: aborted.map(|one| ((one.producer, one.last), one.first)).collect() }
    }

    /// Whether the batch has records that consumers are given.
    pub fn counts(&self, header: &Header) -> bool {
        let Some((producer, _)) = header.producer().filter(|_| header.is_transactional()) else {
            return true;
        };
        let next = self.aborted.range((producer, header.base_offset())..).next();
        let is_aborted =
            next.is_some_and(|((by, _), first)| *by == producer && *first <= header.base_offset());
        !is_aborted && !header.is_control()
    }
}

impl Survivors {
    /// Notes a batch that keeps a record.
    pub fn note(&mut self, header: &Header) {
        self.0.extend(header.producer().filter(|_| header.is_transactional()).map(|by| by.0));
    }

    /// Whether the transaction that this marker ends has kept any.
    pub fn need(&mut self, marker: &Header) -> bool {
        marker.producer().is_some_and(|(producer, _)| self.0.remove(&producer))
    }
}
