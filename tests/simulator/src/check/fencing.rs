//! A fenced producer writes nothing. No epoch is given out twice, no log goes back to an older one,
//! and no log holds a batch that was made after a later epoch had been given out.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::ProducerId;
use penstock_core::batch::Header;

use super::{Checker, Verdict};

/// A producer and its epoch.
pub type Holder = (ProducerId, i16);

#[derive(Default)]
pub struct Fences {
    granted: BTreeSet<Holder>,
    /// Each with its partition and its first sequence.
    too_late: BTreeSet<(Holder, usize, i32)>,
}

impl Fences {
    /// An InitProducerId was answered.
    pub fn granted(&mut self, holder: Holder) -> Verdict {
        match self.granted.insert(holder) {
            true => Ok(()),
            false => Checker::Fencing.fails(format!("{holder:?} was given out twice")),
        }
    }

    pub fn is_superseded(&self, (producer, epoch): Holder) -> bool {
        self.granted.range((producer, epoch + 1)..=(producer, i16::MAX)).next().is_some()
    }

    /// Notes a new batch, and tells whether it is too late.
    pub fn made(&mut self, holder: Holder, partition: usize, sequence: i32) -> bool {
        self.is_superseded(holder) && self.too_late.insert((holder, partition, sequence))
    }

    pub(super) fn hold_in(&self, index: usize, log: &[Header]) -> Verdict {
        let mut epochs = BTreeMap::new();
        for batch in log {
            let Some(holder @ (producer, epoch)) = batch.producer() else { continue };
            let is_too_late = batch
                .sequenced()
                .is_some_and(|it| self.too_late.contains(&(holder, index, it.first)));
            if epochs.insert(producer, epoch) > Some(epoch) || is_too_late {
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
        assert!(!fences.made((producer, 0), 0, 0));
        fences.granted((producer, 1)).unwrap();
        assert!(fences.made((producer, 0), 0, 1));
        assert!(fences.hold_in(0, &[batch(0, 0), batch(1, 0)]).is_ok());
        assert!(fences.hold_in(0, &[batch(1, 0), batch(0, 0)]).is_err());
        assert!(fences.hold_in(0, &[batch(0, 0), batch(0, 1)]).is_err());
    }
}
