//! Checks that a linked partition holds only what its source has held at some time: each batch unchanged
//! and at its offset, and after the batch that it followed there.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::Offset;
use penstock_core::batch::Batch;

use super::{CheckResult, Checker};

/// The source's serial numbers stay below this, and the cluster's own timestamps above.
const SERIALS: i64 = 1 << 32;

/// A batch's offset and timestamp.
type Name = (Offset, i64);

#[derive(Default)]
pub struct Lineage {
    /// Every batch that the source has had, with the one before it.
    known: BTreeMap<Name, (Batch, Option<Name>)>,
    compacted: BTreeSet<Name>,
    serial: i64,
}

pub fn name(batch: &Batch) -> Name {
    (batch.header.base_offset(), batch.header.max_timestamp())
}

/// Whether the batch was first written in the cluster, rather than on the source.
pub fn is_own(batch: &Batch) -> bool {
    batch.header.max_timestamp() > SERIALS
}

impl Lineage {
    pub fn next_serial(&mut self) -> i64 {
        self.serial += 1;
        self.serial
    }

    pub fn add(&mut self, batch: &Batch, previous: Option<&Batch>) {
        self.known.insert(name(batch), (batch.clone(), previous.map(name)));
    }

    pub fn compact(&mut self, batch: &Batch) {
        self.compacted.insert(name(batch));
    }

    /// Checks a batch that a consumer has read right after `previous`.
    pub fn check(&self, batch: &Batch, previous: Option<&Batch>) -> CheckResult {
        let at = batch.header.base_offset();
        let Some((original, before)) = self.known.get(&name(batch)).filter(|_| !is_own(batch))
        else {
            return match is_own(batch) {
                true => Ok(()),
                false => Checker::Link.fails(format!("the source never had offset {at}")),
            };
        };
        let producer = |it: &Batch| it.header.producer().map(|it| it.0);
        if original.records != batch.records || producer(batch).is_some_and(|it| it.0 < SERIALS) {
            return Checker::Link
                .fails(format!("offset {at} has other records, or a local producer id"));
        }
        let mut earlier = std::iter::successors(*before, |it| self.known[it].1);
        let Some(previous) = previous.map(name) else { return Ok(()) };
        match earlier.find(|it| *it == previous || !self.compacted.contains(it)) {
            found if found == Some(previous) || self.compacted.contains(&previous) => Ok(()),
            found => {
                Checker::Link.fails(format!("offset {at} follows {previous:?}, and not {found:?}"))
            }
        }
    }
}
