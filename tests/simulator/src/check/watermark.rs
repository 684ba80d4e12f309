//! The high watermark never goes back: a consumer is never shown less than it was shown before, nor
//! less than any consumer had been shown in an earlier epoch by the time it asked.

use std::collections::BTreeMap;

use penstock_core::{LeaderEpoch, Offset};

use super::{Checker, Verdict};

pub struct Watermarks {
    /// By partition and epoch.
    highest: BTreeMap<(usize, LeaderEpoch), Offset>,
    may_lose_records: bool,
}

impl Watermarks {
    pub(super) fn new(may_lose_records: bool) -> Self {
        Self { highest: BTreeMap::new(), may_lose_records }
    }

    /// The least that a request sent now, in `epoch`, may be shown.
    pub fn floor(&self, index: usize, epoch: LeaderEpoch) -> Offset {
        let earlier = self.highest.range((index, LeaderEpoch::NONE)..(index, epoch));
        earlier.map(|(_, offset)| *offset).max().unwrap_or_default()
    }

    /// `floor` is the consumer's own, which this raises. A leader that does not know shows -1.
    pub fn shown(
        &mut self,
        index: usize,
        epoch: LeaderEpoch,
        offset: Offset,
        floor: &mut Offset,
    ) -> Verdict {
        if offset == Offset::NONE || self.may_lose_records {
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
