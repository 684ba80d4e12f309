//! Counts the partitions that are offline, under-replicated or below the minimum ISR.

use std::collections::BTreeMap;

use penstock_core::NodeId;
use penstock_core::metadata::{Image, Partition, Topic};

#[derive(Clone, Copy, Default)]
pub(crate) struct PartitionCounts {
    pub partitions: usize,
    pub offline: usize,
    pub under_replicated: usize,
    pub under_min_isr: usize,
}

impl PartitionCounts {
    pub fn add(&mut self, image: &Image, topic: &Topic, partition: &Partition) {
        self.partitions += 1;
        if partition.leader.is_none() {
            self.offline += 1;
            return;
        }
        // A replica that a reassignment is still adding does not count as missing.
        let wanted = partition.replicas.len() - partition.adding.len();
        self.under_replicated += usize::from(partition.isr.len() < wanted);
        self.under_min_isr += usize::from(partition.isr.len() < image.min_isr(topic, partition));
    }

    pub fn by_leader(image: &Image) -> BTreeMap<Option<NodeId>, Self> {
        let mut by_leader = BTreeMap::<_, Self>::new();
        for topic in image.topics.values() {
            for (_, partition) in topic.iter() {
                by_leader.entry(partition.leader).or_default().add(image, topic, partition);
            }
        }
        by_leader
    }
}
