//! Checks that an idempotent producer's records are in the log once each and in order, and that its
//! oldest batch is never rejected as out of order, which real clients treat as fatal.

use std::collections::BTreeMap;

use penstock_core::batch::{Header, Sequenced};

use super::{CheckResult, Checker};

/// If the log `is_whole`, each producer must start at sequence 0.
pub fn is_dense(index: usize, log: &[Header], is_whole: bool) -> CheckResult {
    let mut next = BTreeMap::new();
    for batch in log.iter().filter(|batch| !batch.is_transactional()) {
        let Some(Sequenced { producer, first, last, .. }) = batch.sequenced() else { continue };
        let expected = next.insert(producer, last + 1).unwrap_or(if is_whole { 0 } else { first });
        if first != expected {
            return Checker::Sequence.fails(format!(
                "offset {} of partition {index} has sequence {first} of producer {producer}, \
                 where {expected} was next",
                batch.base_offset()
            ));
        }
    }
    Ok(())
}

pub fn out_of_order(index: usize, batch: &Header) -> CheckResult {
    let Sequenced { producer, first, .. } = batch.sequenced().expect("the batch is idempotent");
    Checker::Sequence.fails(format!(
        "partition {index} refused sequence {first} of producer {producer} as out of order, \
         though all before it were acknowledged"
    ))
}
