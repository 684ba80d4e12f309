//! What a broker remembers of a run that it ended with every log synced.

use crate::BrokerEpoch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CleanStop {
    pub epoch: BrokerEpoch,
    /// The last entry of the metadata log that the run applied, or zero at feature level 1.
    /// Metadata that ends before it is an older copy, whose ISRs say nothing of these logs.
    pub metadata_index: u64,
}
