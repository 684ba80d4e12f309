//! How a log ends, in enough detail to rank logs and to tell whether one goes on from another.

use penstock_core::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

const MAX_EPOCHS: usize = 32;

/// A log's last leader epochs, each with the offset where it ends, the newest first. So the better
/// log is the greater: highest last epoch, then longest. The default is an empty log.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogEnd(Vec<(LeaderEpoch, Offset)>);

impl LogEnd {
    pub fn new(newest_first: impl IntoIterator<Item = (LeaderEpoch, Offset)>) -> Self {
        Self(newest_first.into_iter().take(MAX_EPOCHS).collect())
    }

    pub(crate) fn last(&self) -> (LeaderEpoch, Offset) {
        self.0.first().copied().unwrap_or((LeaderEpoch::NONE, Offset(0)))
    }

    /// Whether this log is known to hold all that `other` does.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        let Some((epoch, end)) = other.0.first() else { return true };
        self.0.iter().any(|own| own.0 == *epoch && own.1 >= *end)
    }
}
