//! Checks that the high watermark never goes back: a consumer is never shown less than it was shown
//! before, nor less than any consumer had been shown in an earlier epoch by the time it asked.

use std::collections::BTreeMap;

use penstock_core::{LeaderEpoch, Offset};

use super::{CheckResult, Checker};

pub struct Watermarks {
    /// The highest high watermark that was shown, by partition and epoch.
    highest: BTreeMap<(usize, LeaderEpoch), Offset>,
    allows_data_loss: bool,
}

impl Watermarks {
    pub(super) fn new(allows_data_loss: bool) -> Self {
        Self { highest: BTreeMap::new(), allows_data_loss }
    }

    /// The lowest high watermark that a request sent now, in `epoch`, may be shown.
    pub fn floor(&self, index: usize, epoch: LeaderEpoch) -> Offset {
        let earlier = self.highest.range((index, LeaderEpoch::NONE)..(index, epoch));
        earlier.map(|(_, offset)| *offset).max().unwrap_or_default()
    }

    /// Checks a high watermark against the consumer's own `floor`, and raises that floor. A leader
    /// that does not know its high watermark shows -1.
    pub fn shown(
        &mut self,
        index: usize,
        epoch: LeaderEpoch,
        offset: Offset,
        floor: &mut Offset,
    ) -> CheckResult {
        if offset == Offset::NONE || self.allows_data_loss {
            return Ok(());
        }
        if offset < *floor {
            return Checker::HighWatermark.fails(format!(
                "partition {index} showed {floor}, then {offset} in epoch {epoch}"
            ));
        }
        *floor = offset;
        let highest = self.highest.entry((index, epoch)).or_default();
        *highest = offset.max(*highest);
        Ok(())
    }
}
