//! ShareGroupDescribe: a share group's members and their partitions.

use kafka_protocol::messages::share_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use penstock_coordinator::{DescribedMember, Description, Request};
use penstock_core::metadata::Image;
use penstock_core::protocol::LAST_REBALANCE_TAG;

use super::{ask_groups, described, described_items, last_rebalance, operations, unless_hidden};
use crate::api::coordinated::by_topic;
use crate::api::prelude::*;

impl Handler for ShareGroupDescribeRequest {
    const SHAPE: &'static [Field] = &[Each(&TEXT), INT8];

    fn handle(self, call: &mut Call) -> Step {
        let wants_cause = self.unknown_tagged_fields.contains_key(&LAST_REBALANCE_TAG);
        let wants_operations = self.include_authorized_operations;
        let describe = move |(id, reply): (GroupId, _), snapshot: &Snapshot| {
            let group = described(reply, "share").and_then(|it| unless_hidden(it, snapshot));
            let (code, cause) = error_fields(&group);
            let result = group
                .map_or_else(|_| DescribedGroup::default(), |it| fill(it, wants_cause, snapshot));
            let result =
                result.with_authorized_operations(operations(wants_operations, &id, snapshot));
            result.with_group_id(id).with_error_code(code).with_error_message(cause)
        };
        let asked = self.group_ids.iter().map(|id| (id, Request::Describe));
        ask_groups(asked, call, move |call, replies| {
            call.reply_with(described_items(&replies), move |snapshot| {
                let groups = replies.into_iter().map(|reply| describe(reply, snapshot));
                ShareGroupDescribeResponse::default().with_groups(groups.collect())
            })
        })
    }
}

fn fill(group: Description, wants_cause: bool, snapshot: &Snapshot) -> DescribedGroup {
    let tags = last_rebalance(&group, wants_cause);
    let members = group.members.into_iter().map(|one| member(one, &snapshot.view.image));
    DescribedGroup::default()
        .with_members(members.collect())
        .with_group_state(group.listing.state.into())
        .with_assignor_name(group.protocol.into())
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.epoch)
        .with_unknown_tagged_fields(tags)
}

fn member(member: DescribedMember, image: &Image) -> Member {
    let topics = by_topic(&member.assigned).into_iter().filter_map(|(id, indexes)| {
        let name = text(&image.topics.get(&id)?.name).into();
        Some(
            TopicPartitions::default()
                .with_topic_id(id.0.into())
                .with_topic_name(name)
                .with_partitions(indexes),
        )
    });
    let names = member.topics.iter().map(|name| TopicName(text(name)));
    Member::default()
        .with_assignment(Assignment::default().with_topic_partitions(topics.collect()))
        .with_subscribed_topic_names(names.collect())
        .with_member_id(member.id.into())
        .with_member_epoch(member.epoch)
        .with_rack_id(member.rack.map(Into::into))
        .with_client_id(member.client.id.into())
        .with_client_host(member.client.host.into())
}
