//! Checks that a log start offset passes only records that DeleteRecords or retention may remove.

use penstock_core::Offset;
use penstock_core::batch::Header;

use super::durability::CommittedBatches;
use super::{CheckResult, Checker};
use crate::plan::{Deletion, Plan};

pub struct Deletions {
    kind: Deletion,
    /// By partition, the highest offset that a DeleteRecords has named.
    pub requested: Vec<Offset>,
    /// By partition, the size of all batches that producers have made.
    pub bytes_made: Vec<usize>,
}

impl Deletions {
    pub fn new(plan: &Plan) -> Self {
        Self {
            kind: plan.deletion,
            requested: vec![Offset(0); plan.partitions],
            bytes_made: vec![0; plan.partitions],
        }
    }

    /// Whether a batch may have been deleted by now, if it was written at `lowest` or above.
    pub fn may_have_removed(
        &self,
        index: usize,
        lowest: Offset,
        batch: &Header,
        wall_ms: i64,
    ) -> bool {
        lowest < self.requested[index]
            || match self.kind {
                Deletion::RetentionMs(limit) => batch.max_timestamp() + limit < wall_ms,
                Deletion::RetentionBytes(_) => true,
                Deletion::Never | Deletion::DeleteRecords => false,
            }
    }

    pub(super) fn check_start(
        &self,
        (index, start): (usize, Offset),
        committed: &CommittedBatches,
        wall_ms: i64,
    ) -> CheckResult {
        let Some((at, batch)) = committed.last_below(index, start) else { return Ok(()) };
        let is_due = match self.kind {
            Deletion::RetentionBytes(limit) => {
                self.bytes_made[index] >= committed.bytes_up_to(index, at) + limit
            }
            _ => self.may_have_removed(index, at, batch, wall_ms),
        };
        if is_due {
            return Ok(());
        }
        Checker::Durability.fails(format!(
            "partition {index} starts at offset {start}, though offset {at} is to be kept"
        ))
    }
}
