//! DescribeTopicPartitions: topics in the order of their names, a page of partitions at a time.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use penstock_controller::check_topic_name;
use penstock_core::metadata::{Partition, Topic};
use penstock_core::protocol::INTERNAL_TOPICS;

use super::broker_ids;
use crate::api::prelude::*;

impl Handler for DescribeTopicPartitionsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[TEXT])), INT32, Maybe(&Struct(&[TEXT, INT32]))];

    fn handle(self, call: &mut Call) -> Step {
        let image = &call.ctx.view.image;
        let cursor = self.cursor.as_ref();
        let from = cursor.map_or(("", 0), |it| (&**it.topic_name, it.partition_index));
        let names: BTreeSet<&str> = match &self.topics[..] {
            [] => {
                let names = image.names.keys().map(|name| &**name);
                names.filter(|name| call.auth().may_describe_topic(name)).collect()
            }
            topics => topics.iter().map(|topic| &**topic.name).collect(),
        };
        let is_lost = from.1 < 0
            || (self.cursor.is_some() && !self.topics.is_empty() && !names.contains(from.0));
        let most = call.ctx.node.config.partitions_per_page;
        let mut room = (self.response_partition_limit.max(1) as usize).min(most);
        let mut response = DescribeTopicPartitionsResponse::default();
        for name in names.into_iter().filter(|name| is_lost || *name >= from.0) {
            let listed =
                DescribeTopicPartitionsResponseTopic::default().with_name(Some(text(name).into()));
            if let Err(refusal) =
                call.auth().require(Operation::Describe, (ResourceType::Topic, name))
            {
                response.topics.push(listed.with_error_code(refusal.code.into()));
                continue;
            }
            let Some(topic) = image.topic_named(name).filter(|_| !is_lost) else {
                let unknown = check_topic_name(name)
                    .map_or_else(|error| error.code, |()| ErrorCode::UnknownTopicOrPartition);
                response.topics.push(listed.with_error_code(
                    if is_lost { ErrorCode::InvalidRequest } else { unknown }.into(),
                ));
                continue;
            };
            let first = if name == from.0 { from.1 as usize } else { 0 };
            if room > 0 {
                response.topics.push(describe(listed, topic, first, room, call));
            }
            let left = topic.partitions.len().saturating_sub(first);
            if left > room {
                let cursor = Cursor::default().with_topic_name(text(name).into());
                response.next_cursor = Some(cursor.with_partition_index((first + room) as i32));
                break;
            }
            room -= left;
        }
        call.reply(&response)
    }
}

fn describe(
    listed: DescribeTopicPartitionsResponseTopic,
    topic: &Topic,
    first: usize,
    most: usize,
    call: &Call,
) -> DescribeTopicPartitionsResponseTopic {
    let partition = |(index, state): (i32, &Partition)| {
        let is_offline =
            |node: &NodeId| !call.ctx.view.image.is_active(*node) || state.damaged.contains(node);
        let offline: Vec<_> = state.replicas.iter().copied().filter(is_offline).collect();
        DescribeTopicPartitionsResponsePartition::default()
            .with_partition_index(index)
            .with_leader_id(state.leader.map_or(-1, |leader| leader.0).into())
            .with_leader_epoch(state.leader_epoch.0)
            .with_replica_nodes(broker_ids(&state.replicas))
            .with_isr_nodes(broker_ids(&state.isr))
            .with_eligible_leader_replicas(Some(broker_ids(&state.elr)))
            .with_last_known_elr(Some(Vec::new()))
            .with_offline_replicas(broker_ids(&offline))
    };
    let partitions =
        topic.iter().skip(first).take(most).map(|(id, state)| partition((id.index, state)));
    listed
        .with_topic_id(topic.id.0.into())
        .with_is_internal(INTERNAL_TOPICS.contains(&&*topic.name))
        .with_topic_authorized_operations(
            call.auth().operations(true, (ResourceType::Topic, &topic.name)),
        )
        .with_partitions(partitions.collect())
}
