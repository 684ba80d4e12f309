//! Checks that in transactions v2 each transaction has an epoch to itself. An EndTxn returns the
//! next epoch, and in every log the marker that follows the transaction's batches has that epoch.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::batch::Header;

use super::fencing::ProducerIdAndEpoch;
use super::{CheckResult, Checker};

#[derive(Default)]
pub struct EpochBumps {
    /// The epochs whose EndTxn was acknowledged with a bump.
    ended: BTreeSet<ProducerIdAndEpoch>,
}

impl EpochBumps {
    /// Records the response to an EndTxn. No run is long enough to use up a producer's epochs.
    pub fn ended(&mut self, by: ProducerIdAndEpoch, next: ProducerIdAndEpoch) -> CheckResult {
        self.ended.insert(by);
        match next == (by.0, by.1 + 1) {
            true => Ok(()),
            false => Checker::EpochBump.fails(format!("an EndTxn by {by:?} returned {next:?}")),
        }
    }

    pub(super) fn check_log(&self, index: usize, log: &[Header]) -> CheckResult {
        let mut open = BTreeMap::new();
        for batch in log.iter().filter(|batch| batch.is_transactional()) {
            let (producer, epoch) = batch.producer().expect("the batch is transactional");
            let expected = open.remove(&producer).map(|it| it + i16::from(batch.is_control()));
            if expected.is_some_and(|expected| expected != epoch) {
                return Checker::EpochBump.fails(format!(
                    "offset {} of partition {index} is from epoch {epoch} of producer {producer}, \
                     where {expected:?} was next",
                    batch.base_offset()
                ));
            }
            if !batch.is_control() && self.ended.contains(&(producer, epoch)) {
                open.insert(producer, epoch);
            }
        }
        Ok(())
    }
}

/// With the bump removed, the check of the response fails before that of a log can.
#[cfg(test)]
mod tests {
    use penstock_core::batch::{BatchBuilder, Marker};
    use penstock_core::{Codec, ProducerId};

    use super::*;

    #[test]
    fn a_marker_without_the_bumped_epoch_fails_the_check() {
        let producer = ProducerId(7);
        let batch = |epoch| {
            let builder = BatchBuilder::transactional(producer, epoch, 0);
            builder.record(0, None, Some(b"v")).build(Codec::None).header
        };
        let marker = |epoch| {
            Marker { producer, epoch, commits: true, coordinator_epoch: 0, serial: None }
                .batch(0)
                .header
        };
        let mut bumps = EpochBumps::default();
        bumps.ended((producer, 0), (producer, 1)).unwrap();
        assert!(bumps.check_log(0, &[batch(0), batch(0), marker(1), batch(1), marker(1)]).is_ok());
        assert!(bumps.check_log(0, &[batch(0), marker(0)]).is_err());
        assert!(bumps.check_log(0, &[batch(0), batch(1), marker(1)]).is_err());
    }
}
