//! Which metadata log a controller has. Nodes of one cluster id can disagree on that: a quorum that
//! was recovered from one survivor leaves former voters behind, and a controller that was formatted
//! as the only voter founds a log of its own.

use std::sync::Arc;

use penstock_core::Uuid;
use penstock_core::metadata::Image;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct History {
    /// Zero if the log has had no election yet, or if its sender is at feature level 1.
    pub metadata_log_id: Uuid,
    pub recoveries: Arc<[Uuid]>,
}

impl History {
    pub fn of(image: &Image) -> Self {
        Self { metadata_log_id: image.metadata_log_id, recoveries: image.recoveries.clone() }
    }

    pub fn is_other_log(&self, own_log_id: Uuid) -> bool {
        let ids = [self.metadata_log_id, own_log_id];
        ids[0] != ids[1] && !ids.contains(&Uuid::ZERO)
    }

    /// Whether the log comes from a recovery that a node with the image `own` took no part in.
    pub fn supersedes(&self, own: &Image) -> bool {
        own.index > 0
            && !self.is_other_log(own.metadata_log_id)
            && self.recoveries.len() > own.recoveries.len()
            && self.recoveries.starts_with(&own.recoveries)
    }

    /// Whether a node with the image `own` takes a controller with this log seriously. A sole
    /// controller with a new log is heard, so that its brokers stop with the reason.
    pub fn is_heeded_by(&self, own: &Image) -> bool {
        self.recoveries.starts_with(&own.recoveries)
            && !(self.is_other_log(own.metadata_log_id) && own.quorum.len() > 1)
    }
}
