//! How much each replica holds on disk.

use std::collections::{BTreeMap, HashMap};

use kafka_protocol::messages::DescribeLogDirsRequest;
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use penstock_core::NodeId;

use crate::client::by_topic;
use crate::error::check;
use crate::{Client, Partition, Result, TopicPartition};

/// Each live broker's replicas with their bytes, or why it did not say.
pub struct Sizes(pub BTreeMap<NodeId, Result<HashMap<TopicPartition, u64>>>);

impl Sizes {
    pub fn on(&self, broker: NodeId, id: &TopicPartition) -> Option<u64> {
        self.0.get(&broker)?.as_ref().ok()?.get(id).copied()
    }

    /// The size of the leader's copy.
    pub fn of(&self, partition: &Partition) -> Option<u64> {
        self.on(partition.leader?, &partition.id)
    }
}

impl Client {
    /// Asks each broker once. Sizes only inform, so no failure is an error.
    pub fn sizes<'a>(&mut self, partitions: impl IntoIterator<Item = &'a TopicPartition>) -> Sizes {
        let topics = by_topic(
            partitions,
            |id| id.index,
            |name, all| DescribableLogDirTopic::default().with_topic(name).with_partitions(all),
        );
        let request = DescribeLogDirsRequest::default().with_topics(Some(topics));
        let brokers: Vec<_> = self.brokers.keys().copied().collect();
        let mut ask = |broker| {
            let reply = self.call(broker, &request)?;
            check(reply.error_code, None, format_args!("broker {broker}"))?;
            let mut sizes = HashMap::new();
            for topic in reply.results.iter().flat_map(|dir| &dir.topics) {
                for replica in topic.partitions.iter().filter(|replica| !replica.is_future_key) {
                    let id = TopicPartition::new(&topic.name, replica.partition_index);
                    sizes.insert(id, replica.partition_size.max(0) as u64);
                }
            }
            Ok(sizes)
        };
        Sizes(brokers.into_iter().map(|broker| (broker, ask(broker))).collect())
    }
}
