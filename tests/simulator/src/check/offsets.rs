//! Checks that offsets commit with their transaction. A transaction commits its own number as the
//! offset of every partition, so a stable offset names a transaction. That transaction must have
//! committed, and be no older than any other that is known to have committed.

use super::atomicity::{Transaction, Transactions};
use super::{CheckResult, Checker};

/// The lowest stable offset that a fetch sent now may return for the id.
pub fn floor(transactions: &Transactions, id: usize) -> i64 {
    let counts = |it: &Transaction| it.id == id && it.has_offsets && it.is_committed();
    transactions.all().iter().rposition(counts).map_or(-1, |number| number as i64)
}

pub fn fetched(
    transactions: &mut Transactions,
    id: usize,
    offsets: &[i64],
    floor: i64,
) -> CheckResult {
    let offset = offsets[0];
    let named = usize::try_from(offset).ok().and_then(|number| transactions.all().get(number));
    let is_known = offset == -1 || named.is_some_and(|it| it.id == id && it.has_offsets);
    if !is_known || offset < floor || offsets.iter().any(|other| *other != offset) {
        return Checker::Atomicity.fails(format!(
            "the stable offsets of id {id} were {offsets:?}, after transaction {floor} committed"
        ));
    }
    match usize::try_from(offset) {
        Ok(number) => transactions.ended(number, true, "its offsets were fetched"),
        Err(_) => Ok(()),
    }
}
