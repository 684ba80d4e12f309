//! ConsumerGroupDescribe, for groups on the consumer protocol.

use kafka_protocol::messages::consumer_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use penstock_coordinator::{DescribedMember, Partitions, Request};
use penstock_core::metadata::Image;
use penstock_core::protocol::LAST_REBALANCE_TAG;

use super::{ask_groups, described, described_items, last_rebalance, operations, unless_hidden};
use crate::api::coordinated::by_topic;
use crate::api::prelude::*;

const CLASSIC_MEMBER: i8 = 0;
const CONSUMER_MEMBER: i8 = 1;

impl Handler for ConsumerGroupDescribeRequest {
    const SHAPE: &'static [Field] = &[Each(&TEXT), INT8];

    fn handle(self, call: &mut Call) -> Step {
        let wants_cause = self.unknown_tagged_fields.contains_key(&LAST_REBALANCE_TAG);
        let wants_operations = self.include_authorized_operations;
        ask_groups(
            self.group_ids.iter().map(|id| (id, Request::Describe)),
            call,
            move |call, replies| {
                call.reply_with(described_items(&replies), move |snapshot| {
                    let groups = replies.into_iter().map(|(id, reply)| {
                        let group = described(reply, "consumer")
                            .and_then(|group| unless_hidden(group, snapshot));
                        let (code, cause) = error_fields(&group);
                        let result = DescribedGroup::default()
                            .with_authorized_operations(operations(wants_operations, &id, snapshot))
                            .with_group_id(id)
                            .with_error_code(code)
                            .with_error_message(cause);
                        let Ok(group) = group else { return result };
                        result
                            .with_unknown_tagged_fields(last_rebalance(&group, wants_cause))
                            .with_group_state(group.listing.state.into())
                            .with_group_epoch(group.epoch)
                            .with_assignment_epoch(group.epoch)
                            .with_assignor_name(group.protocol.into())
                            .with_members(
                                group
                                    .members
                                    .into_iter()
                                    .map(|one| member(one, &snapshot.view.image))
                                    .collect(),
                            )
                    });
                    ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
                })
            },
        )
    }
}

fn member(member: DescribedMember, image: &Image) -> Member {
    Member::default()
        .with_member_id(member.id.into())
        .with_instance_id(member.instance.map(Into::into))
        .with_rack_id(member.rack.map(Into::into))
        .with_member_epoch(member.epoch)
        .with_client_id(member.client.id.into())
        .with_client_host(member.client.host.into())
        .with_subscribed_topic_names(
            member.topics.iter().map(|name| TopicName(text(name))).collect(),
        )
        .with_subscribed_topic_regex(member.regex.as_deref().map(text))
        .with_assignment(assignment(&member.assigned, image))
        .with_target_assignment(assignment(&member.target, image))
        .with_member_type(if member.is_classic { CLASSIC_MEMBER } else { CONSUMER_MEMBER })
}

/// The assignment leaves out topics that have been deleted.
fn assignment(partitions: &Partitions, image: &Image) -> Assignment {
    let topics = by_topic(partitions).into_iter().filter_map(|(id, indexes)| {
        let topic = TopicPartitions::default().with_topic_id(id.0.into()).with_partitions(indexes);
        Some(topic.with_topic_name(text(&image.topics.get(&id)?.name).into()))
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
