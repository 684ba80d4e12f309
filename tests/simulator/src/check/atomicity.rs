//! A transaction is all or nothing. Every sign of how it ended must agree: the answer to its EndTxn,
//! each batch that a reader of committed records keeps or drops, and its offsets. One that committed
//! is visible whole, once and in order, and none commits unless its producer asked for that.

use std::ops::{Index, IndexMut};

use penstock_core::Offset;

use super::fencing::Holder;
use super::{Checker, Verdict};

/// Of a transaction, in the order that they began. Its records and its offsets carry it.
pub type Number = usize;

#[derive(Default)]
pub struct Transactions(Vec<Transaction>);

pub struct Transaction {
    /// Which transactional id it is of, and so which group its offsets are for.
    pub id: usize,
    pub holder: Holder,
    pub has_offsets: bool,
    /// Its producer asked to commit it, before any successor had an epoch.
    pub may_commit: bool,
    /// Its producer has begun another in the same epoch.
    pub has_sequel: bool,
    /// Of its EndTxn and TxnOffsetCommit, whose answers its producer has not had.
    pub loose_copies: u32,
    /// Whether it committed, and the first sign of that.
    outcome: Option<(bool, &'static str)>,
    /// Each one's partition, and where it has been visible.
    batches: Vec<(usize, Option<Offset>)>,
}

impl Transaction {
    pub fn is_committed(&self) -> bool {
        matches!(self.outcome, Some((true, _)))
    }

    /// Gives the batch's place in the transaction.
    pub fn add_batch(&mut self, partition: usize) -> usize {
        self.batches.push((partition, None));
        self.batches.len() - 1
    }
}

impl Transactions {
    pub fn begin(&mut self, id: usize, holder: Holder) -> Number {
        let (has_offsets, may_commit, has_sequel, loose_copies, outcome, batches) =
            Default::default();
        self.0.push(Transaction {
            id,
            holder,
            has_offsets,
            may_commit,
            has_sequel,
            loose_copies,
            outcome,
            batches,
        });
        self.0.len() - 1
    }

    pub fn all(&self) -> &[Transaction] {
        &self.0
    }

    pub fn ended(&mut self, number: Number, commits: bool, sign: &'static str) -> Verdict {
        let Transaction { holder, may_commit, outcome, .. } = &mut self.0[number];
        let (committed, first) = *outcome.get_or_insert((commits, sign));
        let contradiction = match commits {
            _ if committed != commits => first,
            true if !*may_commit => "no rightful producer asked to commit it",
            _ => return Ok(()),
        };
        Checker::Atomicity
            .fails(format!("of transaction {number} by {holder:?}, {contradiction}, and {sign}"))
    }

    /// A reader of committed records kept this batch.
    pub fn visible(&mut self, number: Number, place: usize, offset: Offset) -> Verdict {
        self.ended(number, true, "a batch was visible")?;
        let (partition, seen) = &mut self.0[number].batches[place];
        match *seen.get_or_insert(offset) {
            first if first == offset => Ok(()),
            first => Checker::Atomicity.fails(format!(
                "batch {place} of transaction {number} is visible at offsets {first} and {offset} \
                 of partition {partition}"
            )),
        }
    }

    /// Once the readers have read everything.
    pub(super) fn are_whole(&self) -> Verdict {
        for (number, transaction) in self.0.iter().enumerate() {
            let Transaction { outcome: Some((true, sign)), batches, .. } = transaction else {
                continue;
            };
            for (place, &(partition, seen)) in batches.iter().enumerate() {
                let before = batches[..place].iter().rfind(|other| other.0 == partition);
                if seen <= before.and_then(|other| other.1) {
                    return Checker::Atomicity.fails(format!(
                        "of transaction {number}, {sign}, and batch {place} is missing or out of \
                         order: {batches:?}"
                    ));
                }
            }
        }
        Ok(())
    }
}

impl Index<Number> for Transactions {
    type Output = Transaction;

    fn index(&self, number: Number) -> &Transaction {
        &self.0[number]
    }
}

impl IndexMut<Number> for Transactions {
    fn index_mut(&mut self, number: Number) -> &mut Transaction {
        &mut self.0[number]
    }
}
