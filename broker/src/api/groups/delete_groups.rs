//! DeleteGroups: forgets empty groups and their offsets.

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use penstock_coordinator::Request;

use super::{ask_groups, code};
use crate::api::prelude::*;

impl Handler for DeleteGroupsRequest {
    const NEWEST: i16 = 2;
    const SHAPE: &'static [Field] = &[Each(&TEXT)];

    fn handle(self, call: &mut Call) -> Step {
        ask_groups(
            self.groups_names.iter().map(|id| (id, Request::Delete)),
            call,
            |call, replies| {
                let results = replies.into_iter().map(|(id, reply)| {
                    DeletableGroupResult::default().with_group_id(id).with_error_code(code(&reply))
                });
                call.reply(&DeleteGroupsResponse::default().with_results(results.collect()))
            },
        )
    }
}
