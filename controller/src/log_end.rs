//! How a log ends, in enough detail to rank logs and to tell whether one contains another.

use penstock_core::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

const MAX_EPOCHS: usize = 32;

/// A log's last leader epochs, each with its end offset, the newest first. The better log compares
/// as greater: by last epoch, then by length. The default is an empty log.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogEnd(Vec<(LeaderEpoch, Offset)>);

impl LogEnd {
    pub fn new(newest_first: impl IntoIterator<Item = (LeaderEpoch, Offset)>) -> Self {
        Self(newest_first.into_iter().take(MAX_EPOCHS).collect())
    }

    pub(crate) fn last(&self) -> (LeaderEpoch, Offset) {
        self.0.first().copied().unwrap_or((LeaderEpoch::NONE, Offset(0)))
    }

    /// Whether this log is known to hold every record of `other`.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        let Some((epoch, end)) = other.0.first() else { return true };
        self.0.iter().any(|own| own.0 == *epoch && own.1 >= *end)
    }
}
