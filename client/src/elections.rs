//! Preferred leader election.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ElectLeadersRequest;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;

use crate::metadata::topics_of;
use crate::{Client, Result, TopicPartition, by_topic, check, ignore_code};

impl Client {
    /// Makes each partition's first replica its leader, waiting for it to be in sync.
    pub(crate) fn elect_preferred_leaders(&mut self, partitions: &[TopicPartition]) -> Result<()> {
        if partitions.is_empty() {
            return Ok(());
        }
        let topics = by_topic(
            partitions,
            |id| id.index,
            |name, all| TopicPartitions::default().with_topic(name).with_partitions(all),
        );
        let request = ElectLeadersRequest::default()
            .with_topic_partitions(Some(topics))
            .with_timeout_ms(self.broker_timeout_ms());
        self.retry(|client| {
            let response = client.call_controller(&request)?;
            check(response.error_code, None, "cannot elect leaders")?;
            for topic in response.replica_election_results {
                for result in topic.partition_result {
                    let id = TopicPartition::new(&topic.topic, result.partition_id);
                    let subject = format_args!("cannot elect the preferred leader of {id}");
                    let outcome = check(result.error_code, result.error_message.as_ref(), subject);
                    ignore_code(outcome, ResponseError::ElectionNotNeeded)?;
                }
            }
            Ok(())
        })?;
        let topics = topics_of(partitions.iter());
        self.await_metadata(&topics, |seen| {
            let mut elected = partitions.iter().filter_map(|id| seen.partition(id));
            elected.all(|partition| partition.leader.as_ref() == partition.replicas.first())
        });
        Ok(())
    }
}
