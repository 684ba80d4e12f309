//! How many partitions there are, and how many are offline or short of replicas.

use std::collections::BTreeMap;

use penstock_core::NodeId;
use penstock_core::metadata::{Image, Partition, Topic};

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub partitions: usize,
    pub offline: usize,
    pub under_replicated: usize,
    pub under_min_isr: usize,
}

impl Tally {
    pub fn add(&mut self, image: &Image, topic: &Topic, partition: &Partition) {
        self.partitions += 1;
        if partition.leader.is_none() {
            self.offline += 1;
            return;
        }
        // A replica that a move is still filling does not count as missing.
        let wanted = partition.replicas.len() - partition.adding.len();
        self.under_replicated += usize::from(partition.isr.len() < wanted);
        self.under_min_isr += usize::from(partition.isr.len() < image.min_isr(topic, partition));
    }

    pub fn by_leader(image: &Image) -> BTreeMap<Option<NodeId>, Self> {
        let mut tallies = BTreeMap::<_, Self>::new();
        for topic in image.topics.values() {
            for (_, partition) in topic.iter() {
                tallies.entry(partition.leader).or_default().add(image, topic, partition);
            }
        }
        tallies
    }
}
