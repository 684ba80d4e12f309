//! ListPartitionReassignments: the reassignments in progress, as this node's metadata has them.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use penstock_core::metadata::Topic;
use penstock_protocol::error_message;

use super::alter_partition_reassignments::throttle_field;
use super::broker_ids;
use crate::api::prelude::*;

impl Handler for ListPartitionReassignmentsRequest {
    const SHAPE: &'static [Field] = &[INT32, Each(&Struct(&[TEXT, Each(&INT32)]))];

    fn handle(self, call: &mut Call) -> Step {
        if let Err(refusal) = call.auth().require(Operation::Describe, CLUSTER) {
            let response =
                ListPartitionReassignmentsResponse::default().with_error_code(refusal.code.into());
            return call.reply(&response.with_error_message(error_message(&refusal)));
        }
        let items = match &self.topics {
            Some(topics) => topics.iter().map(|topic| 1 + topic.partition_indexes.len()).sum(),
            None => call.ctx.view.partition_count(),
        };
        call.reply_with(items, move |snapshot| {
            let image = &snapshot.view.image;
            let topics = match &self.topics {
                None => (image.topics.values())
                    .filter_map(|topic| ongoing(topic, 0..topic.partitions.len() as i32))
                    .collect(),
                Some(topics) => {
                    let mut asked = BTreeMap::<&str, BTreeSet<i32>>::new();
                    topics.iter().for_each(|t| {
                        asked.entry(&t.name).or_default().extend(&t.partition_indexes)
                    });
                    let describe = |(name, indexes)| ongoing(image.topic_named(name)?, indexes);
                    asked.into_iter().filter_map(describe).collect()
                }
            };
            ListPartitionReassignmentsResponse::default()
                .with_error_message(None)
                .with_topics(topics)
        })
    }
}

fn ongoing(
    topic: &Topic,
    indexes: impl IntoIterator<Item = i32>,
) -> Option<OngoingTopicReassignment> {
    let partitions = indexes.into_iter().filter_map(|index| {
        let state = topic.partition(index).filter(|state| state.is_reassigning())?;
        Some(
            OngoingPartitionReassignment::default()
                .with_partition_index(index)
                .with_replicas(broker_ids(&state.replicas))
                .with_adding_replicas(broker_ids(&state.adding))
                .with_removing_replicas(broker_ids(&state.removing))
                .with_unknown_tagged_fields(
                    state.throttle.map(throttle_field).into_iter().collect(),
                ),
        )
    });
    let partitions = Some(partitions.collect::<Vec<_>>()).filter(|all| !all.is_empty())?;
    Some(
        OngoingTopicReassignment::default()
            .with_name(text(&topic.name).into())
            .with_partitions(partitions),
    )
}
