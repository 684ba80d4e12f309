//! LeaveGroup: a classic member leaves, or an operator removes members of either protocol.

use kafka_protocol::messages::leave_group_response::MemberResponse;
use penstock_coordinator::Request;

use super::{ask_group, code, codes, identity, owned};
use crate::api::prelude::*;

impl Handler for LeaveGroupRequest {
    const SHAPE: &'static [Field] =
        &[TEXT, until(2, &TEXT), since(3, &Each(&Struct(&[TEXT, TEXT, since(5, &TEXT)])))];

    fn handle(self, call: &mut Call) -> Step {
        let alone = (call.header.version < 3).then(|| (identity(&self.member_id, &None, -1), None));
        let listed = self
            .members
            .iter()
            .map(|one| (identity(&one.member_id, &one.group_instance_id, -1), owned(&one.reason)));
        let request = Request::Leave(listed.chain(alone).collect());
        let members = self.members.iter().map(|one| {
            MemberResponse::default()
                .with_member_id(text(&one.member_id))
                .with_group_instance_id(one.group_instance_id.as_deref().map(text))
        });
        let members: Vec<_> = members.collect();
        ask_group(&self.group_id, Ok(request), call, |call, reply| {
            let response = LeaveGroupResponse::default().with_error_code(code(&reply));
            if call.header.version < 3 {
                return call
                    .reply(&response.with_error_code(codes(reply).next().unwrap_or_default()));
            }
            let members =
                std::iter::zip(members, codes(reply)).map(|(it, code)| it.with_error_code(code));
            call.reply(&response.with_members(members.collect()))
        })
    }
}
