//! What a log knows from its batches below some offset. A replica of a tiered partition starts above
//! offset 0, and gets this from its leader in place of those batches.

use penstock_core::{Offset, ProducerId};
use serde::{Deserialize, Serialize};

use super::Log;
use crate::epochs::Epochs;
use crate::producers::Producers;
use crate::transactions::LastMarker;

/// An inter-node format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub(super) epochs: Epochs,
    pub(super) producers: Producers,
    pub(super) last_markers: Vec<(ProducerId, LastMarker)>,
}

impl Log {
    pub fn history_below(&self, offset: Offset) -> History {
        History {
            epochs: self.epochs.between(Offset(0), offset),
            producers: self.producers.below(offset),
            last_markers: self.transactions.last_markers_below(offset),
        }
    }

    /// Adds the leader epochs that a log lacks because it was started above offset 0.
    pub fn add_earlier_epochs(&mut self, earlier: &Epochs) {
        self.epoch_file.is_stale |= self.epochs.prepend(earlier);
    }
}
