//! Checks that a transaction is all or nothing. All evidence of its outcome must agree: the
//! response to its EndTxn, each batch that a `read_committed` consumer keeps or drops, and its
//! offsets. A committed transaction is visible whole, once and in order, and no transaction commits
//! unless its producer asked for that.

use std::ops::{Index, IndexMut};

use penstock_core::Offset;

use super::fencing::ProducerIdAndEpoch;
use super::{CheckResult, Checker};

/// Numbers the transactions in the order that they began. Their records and offsets carry the
/// number.
pub type TxnNumber = usize;

#[derive(Default)]
pub struct Transactions(Vec<Transaction>);

pub struct Transaction {
    /// The index of the transactional id, which also selects the group of the offsets.
    pub id: usize,
    pub id_and_epoch: ProducerIdAndEpoch,
    pub has_offsets: bool,
    /// The producer asked to commit before it was fenced.
    pub may_commit: bool,
    /// The producer has begun another transaction in the same epoch.
    pub has_next_in_epoch: bool,
    /// The producer has begun another transaction in the epoch that this one's EndTxn returned.
    pub has_next_by_bump: bool,
    /// The EndTxn and TxnOffsetCommit requests whose responses the producer has not seen.
    pub unanswered_requests: u32,
    /// Whether the transaction committed, and the first evidence of that.
    outcome: Option<(bool, &'static str)>,
    /// Each batch's partition, and the offset at which the batch has been visible.
    batches: Vec<(usize, Option<Offset>)>,
}

impl Transaction {
    pub fn is_committed(&self) -> bool {
        matches!(self.outcome, Some((true, _)))
    }

    /// Returns the batch's position in the transaction.
    pub fn add_batch(&mut self, partition: usize) -> usize {
        self.batches.push((partition, None));
        self.batches.len() - 1
    }
}

impl Transactions {
    pub fn begin(&mut self, id: usize, id_and_epoch: ProducerIdAndEpoch) -> TxnNumber {
        let (has_offsets, may_commit, has_next_in_epoch, unanswered_requests, outcome, batches) =
            Default::default();
        self.0.push(Transaction {
            id,
            id_and_epoch,
            has_offsets,
            may_commit,
            has_next_in_epoch,
            has_next_by_bump: false,
            unanswered_requests,
            outcome,
            batches,
        });
        self.0.len() - 1
    }

    pub fn all(&self) -> &[Transaction] {
        &self.0
    }

    pub fn ended(
        &mut self,
        number: TxnNumber,
        commits: bool,
        evidence: &'static str,
    ) -> CheckResult {
        let Transaction { id_and_epoch, may_commit, outcome, .. } = &mut self.0[number];
        let (committed, first) = *outcome.get_or_insert((commits, evidence));
        let contradiction = match commits {
            _ if committed != commits => first,
            true if !*may_commit => "no unfenced producer asked to commit it",
            _ => return Ok(()),
        };
        Checker::Atomicity.fails(format!(
            "of transaction {number} by {id_and_epoch:?}, {contradiction}, and {evidence}"
        ))
    }

    /// Records that a `read_committed` consumer kept a batch.
    pub fn visible(&mut self, number: TxnNumber, position: usize, offset: Offset) -> CheckResult {
        self.ended(number, true, "a batch was visible")?;
        let (partition, seen) = &mut self.0[number].batches[position];
        match *seen.get_or_insert(offset) {
            first if first == offset => Ok(()),
            first => Checker::Atomicity.fails(format!(
                "batch {position} of transaction {number} is visible at offsets {first} and {offset} \
                 of partition {partition}"
            )),
        }
    }

    /// The partition and the offset of each batch that a `read_committed` consumer kept.
    pub(super) fn visible_batches(&self) -> std::collections::BTreeSet<(usize, Offset)> {
        let batches = self.0.iter().flat_map(|transaction| &transaction.batches);
        batches.filter_map(|(partition, seen)| Some((*partition, (*seen)?))).collect()
    }

    /// Checks every committed transaction, once the consumers have read everything.
    pub(super) fn check_committed(&self) -> CheckResult {
        for (number, transaction) in self.0.iter().enumerate() {
            let Transaction { outcome: Some((true, evidence)), batches, .. } = transaction else {
                continue;
            };
            for (position, &(partition, seen)) in batches.iter().enumerate() {
                let before = batches[..position].iter().rfind(|other| other.0 == partition);
                if seen <= before.and_then(|other| other.1) {
                    return Checker::Atomicity.fails(format!(
                        "of transaction {number}, {evidence}, and batch {position} is missing or out of \
                         order: {batches:?}"
                    ));
                }
            }
        }
        Ok(())
    }
}

impl Index<TxnNumber> for Transactions {
    type Output = Transaction;

    fn index(&self, number: TxnNumber) -> &Transaction {
        &self.0[number]
    }
}

impl IndexMut<TxnNumber> for Transactions {
    fn index_mut(&mut self, number: TxnNumber) -> &mut Transaction {
        &mut self.0[number]
    }
}
