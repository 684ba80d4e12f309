//! Checks that a fenced producer writes nothing. No epoch is given out twice, no log goes back to
//! an older epoch, and no log holds a batch that was built after InitProducerId gave out a later
//! epoch.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::ProducerId;
use penstock_core::batch::Header;

use super::{CheckResult, Checker};

pub type ProducerIdAndEpoch = (ProducerId, i16);

#[derive(Default)]
pub struct Fences {
    granted: BTreeSet<ProducerIdAndEpoch>,
    /// The epochs that EndTxn gave out. Their markers follow, so they fence no batch yet.
    bumped: BTreeSet<ProducerIdAndEpoch>,
    /// The producer, partition and first sequence of each batch that was built by a fenced
    /// producer.
    zombie_batches: BTreeSet<(ProducerIdAndEpoch, usize, i32)>,
}

impl Fences {
    /// Records a successful InitProducerId.
    pub fn granted(&mut self, id_and_epoch: ProducerIdAndEpoch) -> CheckResult {
        self.check_unused(id_and_epoch).map(|()| _ = self.granted.insert(id_and_epoch))
    }

    /// Records the epoch that an EndTxn of transactions v2 returned.
    pub fn bumped(&mut self, id_and_epoch: ProducerIdAndEpoch) -> CheckResult {
        self.check_unused(id_and_epoch).map(|()| _ = self.bumped.insert(id_and_epoch))
    }

    fn check_unused(&self, id_and_epoch: ProducerIdAndEpoch) -> CheckResult {
        match self.granted.contains(&id_and_epoch) || self.bumped.contains(&id_and_epoch) {
            true => Checker::Fencing.fails(format!("{id_and_epoch:?} was given out twice")),
            false => Ok(()),
        }
    }

    pub fn is_superseded(&self, (producer, epoch): ProducerIdAndEpoch) -> bool {
        self.granted.range((producer, epoch + 1)..=(producer, i16::MAX)).next().is_some()
    }

    /// Records a new batch. Returns true if its producer is already fenced.
    pub fn record_batch(
        &mut self,
        id_and_epoch: ProducerIdAndEpoch,
        partition: usize,
        sequence: i32,
    ) -> bool {
        self.is_superseded(id_and_epoch)
            && self.zombie_batches.insert((id_and_epoch, partition, sequence))
    }

    pub(super) fn check_log(&self, index: usize, log: &[Header]) -> CheckResult {
        let mut epochs = BTreeMap::new();
        for batch in log {
            let Some(id_and_epoch @ (producer, epoch)) = batch.producer() else { continue };
            let is_from_zombie = batch
                .sequenced()
                .is_some_and(|it| self.zombie_batches.contains(&(id_and_epoch, index, it.first)));
            if epochs.insert(producer, epoch) > Some(epoch) || is_from_zombie {
                return Checker::Fencing.fails(format!(
                    "offset {} of partition {index} is from epoch {epoch} of producer {producer}, \
                     which was over",
                    batch.base_offset()
                ));
            }
        }
        Ok(())
    }
}

/// With verification removed, another checker nearly always fails before this one can.
#[cfg(test)]
mod tests {
    use penstock_core::batch::BatchBuilder;
    use penstock_core::{Codec, ProducerId};

    use super::*;

    #[test]
    fn a_batch_from_an_epoch_that_was_over_fails_the_check() {
        let producer = ProducerId(7);
        let batch = |epoch, sequence| {
            let builder = BatchBuilder::transactional(producer, epoch, sequence);
            builder.record(0, None, Some(b"v")).build(Codec::None).header
        };
        let mut fences = Fences::default();
        assert!(!fences.record_batch((producer, 0), 0, 0));
        fences.granted((producer, 1)).unwrap();
        assert!(fences.record_batch((producer, 0), 0, 1));
        assert!(fences.check_log(0, &[batch(0, 0), batch(1, 0)]).is_ok());
        assert!(fences.check_log(0, &[batch(1, 0), batch(0, 0)]).is_err());
        assert!(fences.check_log(0, &[batch(0, 0), batch(0, 1)]).is_err());
    }
}
