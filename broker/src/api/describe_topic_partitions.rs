//! DescribeTopicPartitions: topics in the order of their names, a page of partitions at a time.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_topic_partitions_request::TopicRequest;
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
        let view = &call.ctx.view;
        let named_items = |topic: &TopicRequest| {
            // A denial is logged and counted here, and `page` puts it into the response.
            _ = call.auth().require(Operation::Describe, (ResourceType::Topic, &topic.name));
            1 + view.named(&topic.name).map_or(0, |found| found.topic.partitions.len())
        };
        let items = match &self.topics[..] {
            [] => view.image.topics.len() + view.partition_count(),
            topics => topics.iter().map(named_items).sum(),
        };
        call.reply_with(items, move |snapshot| page(&self, snapshot))
    }
}

fn page(
    request: &DescribeTopicPartitionsRequest,
    snapshot: &Snapshot,
) -> DescribeTopicPartitionsResponse {
    let image = &snapshot.view.image;
    let cursor = request.cursor.as_ref();
    let from = cursor.map_or(("", 0), |it| (&**it.topic_name, it.partition_index));
    let most = snapshot.node.config.partitions_per_page;
    let names: BTreeSet<&str> = match &request.topics[..] {
        [] => {
            // Each topic has a partition, so a page and the next cursor need no more names.
            let names = image.names.keys().map(|name| &**name);
            let names = names.skip_while(|name| from.1 >= 0 && *name < from.0);
            let count = if from.1 >= 0 { most.saturating_add(2) } else { usize::MAX };
            names.filter(|name| snapshot.may_describe_topic(name)).take(count).collect()
        }
        topics => topics.iter().map(|topic| &**topic.name).collect(),
    };
    let is_lost =
        from.1 < 0 || (cursor.is_some() && !request.topics.is_empty() && !names.contains(from.0));
    let mut room = (request.response_partition_limit.max(1) as usize).min(most);
    let mut response = DescribeTopicPartitionsResponse::default();
    for name in names.into_iter().filter(|name| is_lost || *name >= from.0) {
        let listed =
            DescribeTopicPartitionsResponseTopic::default().with_name(Some(text(name).into()));
        if !snapshot.may_describe_topic(name) {
            response
                .topics
                .push(listed.with_error_code(ErrorCode::TopicAuthorizationFailed.into()));
            continue;
        }
        let Some(topic) = image.topic_named(name).filter(|_| !is_lost) else {
            let unknown = check_topic_name(name)
                .map_or_else(|error| error.code, |()| ErrorCode::UnknownTopicOrPartition);
            response.topics.push(
                listed.with_error_code(
                    if is_lost { ErrorCode::InvalidRequest } else { unknown }.into(),
                ),
            );
            continue;
        };
        let first = if name == from.0 { from.1 as usize } else { 0 };
        if room > 0 {
            response.topics.push(describe(listed, topic, first, room, snapshot));
        }
        let left = topic.partitions.len().saturating_sub(first);
        if left > room {
            let cursor = Cursor::default().with_topic_name(text(name).into());
            response.next_cursor = Some(cursor.with_partition_index((first + room) as i32));
            break;
        }
        room -= left;
    }
    response
}

fn describe(
    listed: DescribeTopicPartitionsResponseTopic,
    topic: &Topic,
    first: usize,
    most: usize,
    snapshot: &Snapshot,
) -> DescribeTopicPartitionsResponseTopic {
    let partition = |(index, state): (i32, &Partition)| {
        let is_offline =
            |node: &NodeId| !snapshot.view.image.is_active(*node) || state.damaged.contains(node);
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
            snapshot.operations(true, (ResourceType::Topic, &topic.name)),
        )
        .with_partitions(partitions.collect())
}
