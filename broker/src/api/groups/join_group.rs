//! JoinGroup, which is answered when the classic group's next generation begins.

use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use penstock_coordinator::{Join, Joined, Request, Response};
use penstock_core::Millis;

use super::{ask_group, client, code, identity, owned};
use crate::api::prelude::*;
use crate::api::snapshot::BYTES_PER_ITEM;

impl Handler for JoinGroupRequest {
    const SHAPE: &'static [Field] = &[
        TEXT,
        INT32,
        since(1, &INT32),
        TEXT,
        since(5, &TEXT),
        TEXT,
        Each(&Struct(&[TEXT, Blob])),
        since(8, &TEXT),
    ];

    fn handle(self, call: &mut Call) -> Step {
        let version = call.header.version;
        let session_timeout_ms = self.session_timeout_ms.max(0) as Millis;
        let protocols =
            self.protocols.iter().map(|it| (it.name.to_string(), it.metadata.to_vec().into()));
        let join = Join {
            identity: identity(&self.member_id, &self.group_instance_id, -1),
            client: client(call),
            session_timeout_ms,
            rebalance_timeout_ms: self
                .rebalance_timeout_ms
                .try_into()
                .unwrap_or(session_timeout_ms),
            protocol_type: self.protocol_type.to_string(),
            protocols: protocols.collect(),
            reason: owned(&self.reason),
            requires_known_member_id: version >= 4,
            can_skip_assignment: version >= 9,
        };
        let refusal = JoinGroupResponse::default()
            .with_member_id(text(&self.member_id))
            .with_protocol_name((version < 7).then(Default::default));
        ask_group(&self.group_id, Ok(Request::Join(Box::new(join))), call, |call, reply| {
            call.reply(&match reply {
                Ok(Response::Joined(joined)) => {
                    let items = joined.members.iter().map(|it| 1 + it.2.len() / BYTES_PER_ITEM);
                    return call.reply_with(items.sum(), |_| response(joined));
                }
                Ok(Response::MemberIdRequired(id)) => refusal
                    .with_error_code(ErrorCode::MemberIdRequired.into())
                    .with_member_id(id.into()),
                refused => refusal.with_error_code(code(&refused)),
            })
        })
    }
}

fn response(joined: Joined) -> JoinGroupResponse {
    let members = joined.members.into_iter().map(|(id, instance, metadata)| {
        JoinGroupResponseMember::default()
            .with_member_id(id.into())
            .with_group_instance_id(instance.map(Into::into))
            .with_metadata(metadata)
    });
    JoinGroupResponse::default()
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(joined.protocol_type.into()))
        .with_protocol_name(Some(joined.protocol.into()))
        .with_leader(joined.leader.into())
        .with_skip_assignment(joined.skip_assignment)
        .with_member_id(joined.member.into())
        .with_members(members.collect())
}
