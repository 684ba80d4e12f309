//! The member epoch in which a member was given each of its partitions (KIP-1251). A commit from an
//! older epoch is still valid for a partition that the member has held ever since.

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_core::PartitionId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct AssignmentEpochs {
    /// The epoch of every partition that `later` lacks.
    first: i32,
    later: Arc<BTreeMap<PartitionId, i32>>,
}

impl AssignmentEpochs {
    pub fn all_in(epoch: i32) -> Self {
        Self { first: epoch, later: Arc::default() }
    }

    /// The epoch of a partition that the member holds.
    pub fn of(&self, partition: &PartitionId) -> i32 {
        *self.later.get(partition).unwrap_or(&self.first)
    }

    pub fn add(&mut self, partitions: &[PartitionId], epoch: i32) {
        if !partitions.is_empty() {
            Arc::make_mut(&mut self.later).extend(partitions.iter().map(|id| (*id, epoch)));
        }
    }

    pub fn remove(&mut self, partition: &PartitionId) {
        if self.later.contains_key(partition) {
            Arc::make_mut(&mut self.later).remove(partition);
        }
    }
}
