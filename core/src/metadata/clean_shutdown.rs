//! What a broker stores about a clean shutdown, which is one with every log synced.

use crate::BrokerEpoch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CleanShutdown {
    pub epoch: BrokerEpoch,
    /// The last metadata entry that the broker applied, or zero at feature level 1. Metadata that
    /// ends before it is from an older backup, whose ISRs say nothing of the broker's logs.
    pub metadata_index: u64,
}
