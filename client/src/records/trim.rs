//! Deleting the oldest records of partitions.

use std::collections::BTreeMap;

use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};

use crate::{Client, Offsets, Result, TopicPartition, by_topic, check};

impl Client {
    /// Advances each partition's log start offset with DeleteRecords.
    pub fn trim(&mut self, starts: &Offsets) -> Result<()> {
        let trimmed = self.call_leaders(starts.keys(), |client, leader, led| {
            let topics = by_topic(
                led.iter().copied(),
                |id| {
                    let wanted = DeleteRecordsPartition::default();
                    wanted.with_partition_index(id.index).with_offset(starts[id].0)
                },
                |name, all| DeleteRecordsTopic::default().with_name(name).with_partitions(all),
            );
            let request = DeleteRecordsRequest::default()
                .with_topics(topics)
                .with_timeout_ms(client.broker_timeout_ms());
            let mut outcomes = BTreeMap::new();
            for topic in client.call(leader, &request)?.topics {
                for result in topic.partitions {
                    let id = TopicPartition::new(&topic.name, result.partition_index);
                    let outcome = check(result.error_code, None, format_args!("cannot trim {id}"));
                    outcomes.insert(id, outcome);
                }
            }
            Ok(outcomes)
        });
        trimmed.map(drop)
    }
}
