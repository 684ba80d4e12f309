//! DescribeGroups, for classic groups.

use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use penstock_coordinator::{Description, Reply, Request};
use penstock_core::protocol::LAST_REBALANCE_TAG;
use penstock_protocol::error_message;

use super::{ask_groups, described, described_items, last_rebalance, operations};
use crate::api::prelude::*;

impl Handler for DescribeGroupsRequest {
    const SHAPE: &'static [Field] = &[Each(&TEXT), since(3, &INT8)];

    fn handle(self, call: &mut Call) -> Step {
        let wants_operations = self.include_authorized_operations;
        let wants_cause = self.unknown_tagged_fields.contains_key(&LAST_REBALANCE_TAG);
        let describe = move |(id, reply): (GroupId, Reply), snapshot: &Snapshot| {
            let result = DescribedGroup::default()
                .with_authorized_operations(operations(wants_operations, &id, snapshot))
                .with_group_id(id);
            match described(reply, "classic") {
                Ok(group) => {
                    let cause = last_rebalance(&group, wants_cause);
                    fill(result.with_unknown_tagged_fields(cause), group)
                }
                Err(error) if error.code == ErrorCode::GroupIdNotFound && snapshot.version < 6 => {
                    result.with_group_state("Dead".into())
                }
                Err(error) => result
                    .with_error_code(error.code.into())
                    .with_error_message(error_message(&error).filter(|_| snapshot.version >= 6)),
            }
        };
        let asked = self.groups.iter().map(|id| (id, Request::Describe));
        ask_groups(asked, call, move |call, replies| {
            call.reply_with(described_items(&replies), move |snapshot| {
                let groups = replies.into_iter().map(|reply| describe(reply, snapshot));
                DescribeGroupsResponse::default().with_groups(groups.collect())
            })
        })
    }
}

fn fill(result: DescribedGroup, group: Description) -> DescribedGroup {
    let members = group.members.into_iter().map(|member| {
        DescribedGroupMember::default()
            .with_member_id(member.id.into())
            .with_group_instance_id(member.instance.map(Into::into))
            .with_client_id(member.client.id.into())
            .with_client_host(member.client.host.into())
            .with_member_metadata(member.metadata)
            .with_member_assignment(member.assignment)
    });
    result
        .with_group_state(group.listing.state.into())
        .with_protocol_type(group.listing.protocol_type.into())
        .with_protocol_data(group.protocol.into())
        .with_members(members.collect())
}
