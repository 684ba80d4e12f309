//! Checks that nothing committed is lost: a batch that was acknowledged under `acks=all`, or shown
//! to a consumer, stays at its offset until a deletion or retention is due to remove it. A batch is
//! identified by its checksum.

use std::collections::BTreeMap;
use std::ops::Range;

use penstock_core::Offset;
use penstock_core::batch::Header;

use super::{CheckResult, Checker};

/// Each committed batch and how a client learned of it, by partition and offset.
#[derive(Default)]
pub struct CommittedBatches(BTreeMap<(usize, Offset), (Header, &'static str)>);

impl CommittedBatches {
    pub fn add(
        &mut self,
        index: usize,
        at: Offset,
        batch: &Header,
        how: &'static str,
    ) -> CheckResult {
        let (known, first) = *self.0.entry((index, at)).or_insert((*batch, how));
        if known.crc() != batch.crc() {
            return Checker::Durability.fails(format!(
                "one batch was {first} at offset {at} of partition {index}, and another {how} there"
            ));
        }
        Ok(())
    }

    /// The last committed batch that lies wholly below `offset`, with its own offset.
    pub fn last_below(&self, index: usize, offset: Offset) -> Option<(Offset, &Header)> {
        let before = self.0.range((index, Offset(0))..(index, offset)).rev();
        before
            .map(|(key, it)| (key.1, &it.0))
            .find(|(at, it)| *at + it.record_count().into() <= offset)
    }

    pub fn bytes_up_to(&self, index: usize, offset: Offset) -> usize {
        self.0.range((index, Offset(0))..=(index, offset)).map(|(_, it)| it.0.size()).sum()
    }

    /// `starts` has the offset from which each of the `logs` is complete.
    pub fn is_within(&self, logs: &[Vec<Header>], starts: &[Offset]) -> CheckResult {
        for (&(index, offset), &(batch, how)) in self.0.iter().filter(|it| it.0.1 >= starts[it.0.0])
        {
            let found = logs[index].binary_search_by_key(&offset, Header::base_offset);
            if !found.is_ok_and(|position| logs[index][position].crc() == batch.crc()) {
                return Checker::Durability.fails(format!(
                    "the batch {how} at offset {offset} of partition {index} is gone"
                ));
            }
        }
        Ok(())
    }
}

/// `log` has only the batches that compaction must leave alone.
pub fn was_gap(index: usize, skipped: &Range<Offset>, log: &[Header]) -> CheckResult {
    match log.iter().find(|batch| skipped.contains(&batch.base_offset())) {
        Some(batch) => Checker::Durability.fails(format!(
            "a consumer of partition {index} was led past the batch at offset {}",
            batch.base_offset()
        )),
        None => Ok(()),
    }
}

pub fn read_is_gone(index: usize, offset: Offset) -> CheckResult {
    Checker::Durability
        .fails(format!("partition {index} no longer has what was consumed up to offset {offset}"))
}
