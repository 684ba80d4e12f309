//! What a plan weighs besides counts: the partitions' sizes and traffic, and the brokers' disks.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use penstock_core::NodeId;

use crate::{Space, TopicPartition};

/// What is known of a cluster's load. Whatever is missing weighs nothing, and has no limit.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub weights: HashMap<TopicPartition, Weight>,
    /// The log directories in which each broker may put new replicas, by path.
    pub log_dirs: BTreeMap<NodeId, BTreeMap<String, Space>>,
    pub cordoned: BTreeSet<NodeId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Weight {
    pub bytes: u64,
    /// The bytes a second that have lately been produced.
    pub traffic: u64,
}

/// How many bytes a plan may copy to one broker. Space that the plan frees does not count, since it
/// returns only when the moves have ended.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    pub total_bytes: u64,
    /// The limit for moves that merely improve the balance.
    pub ample: u64,
    /// The limit for moves that the goal needs.
    pub most: u64,
    /// The largest replica that fits into one log directory.
    pub largest: u64,
}

impl Space {
    /// What can be copied here while a tenth of the disk stays free. A disk that is fuller than that
    /// still takes replicas that are tiny beside its free space.
    pub(crate) fn ample_room(self) -> u64 {
        self.free_bytes.saturating_sub(self.total_bytes / 10).max(self.free_bytes / 100)
    }

    /// The most that is ever copied here, which leaves producers a tenth of the free space.
    pub(crate) fn most_room(self) -> u64 {
        (self.free_bytes / 10 * 9).max(self.ample_room())
    }
}

impl Usage {
    pub fn weight(&self, id: &TopicPartition) -> Weight {
        self.weights.get(id).copied().unwrap_or_default()
    }

    pub(super) fn room(&self, broker: NodeId) -> Room {
        let Some(dirs) = self.log_dirs.get(&broker) else {
            return Room {
                total_bytes: u64::MAX,
                ample: u64::MAX,
                most: u64::MAX,
                largest: u64::MAX,
            };
        };
        let each = |of: fn(Space) -> u64| dirs.values().copied().map(of);
        let sum = |of| each(of).fold(0, u64::saturating_add);
        Room {
            total_bytes: sum(|space| space.total_bytes),
            ample: sum(Space::ample_room),
            most: sum(Space::most_room),
            largest: each(Space::most_room).max().unwrap_or(0),
        }
    }
}
