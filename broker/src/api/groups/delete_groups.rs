//! DeleteGroups: forgets empty groups and their offsets.

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use penstock_coordinator::Request;

use super::ask_groups;
use crate::api::prelude::*;

impl Handler for DeleteGroupsRequest {
    const SHAPE: &'static [Field] = &[Each(&TEXT)];

    fn handle(self, call: &mut Call) -> Step {
        ask_groups(
            self.groups_names.iter().map(|id| (id, Request::Delete)),
            call,
            |call, replies| {
                let results = replies.into_iter().map(|(id, reply)| {
                    let (code, cause) = error_fields(&reply);
                    let result = DeletableGroupResult::default().with_group_id(id);
                    result.with_error_code(code).with_error_message(cause)
                });
                call.reply(&DeleteGroupsResponse::default().with_results(results.collect()))
            },
        )
    }
}
