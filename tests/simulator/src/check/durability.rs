//! Checks that nothing committed is lost: a batch that was acknowledged under `acks=all`, or shown
//! to a consumer, stays at its offset. A batch is identified by its checksum.

use std::collections::BTreeMap;
use std::ops::Range;

use penstock_core::Offset;
use penstock_core::batch::Header;

use super::{CheckResult, Checker};

/// The checksum of each committed batch and how a client learned of it, by partition and offset.
#[derive(Default)]
pub struct CommittedBatches(BTreeMap<(usize, Offset), (u32, &'static str)>);

impl CommittedBatches {
    pub fn add(
        &mut self,
        index: usize,
        at: Offset,
        batch: &Header,
        how: &'static str,
    ) -> CheckResult {
        let (crc, first) = *self.0.entry((index, at)).or_insert((batch.crc(), how));
        if crc != batch.crc() {
            return Checker::Durability.fails(format!(
                "one batch was {first} at offset {at} of partition {index}, and another {how} there"
            ));
        }
        Ok(())
    }

    pub fn is_within(&self, logs: &[Vec<Header>]) -> CheckResult {
        for (&(index, offset), &(crc, how)) in &self.0 {
            let found = logs[index].binary_search_by_key(&offset, Header::base_offset);
            if !found.is_ok_and(|position| logs[index][position].crc() == crc) {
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
