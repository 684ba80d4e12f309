//! SyncGroup, which is answered when the leader's assignment has been stored.

use penstock_coordinator::{Request, Response};

use super::{ask_group, code, identity, owned};
use crate::api::prelude::*;

impl Handler for SyncGroupRequest {
    const SHAPE: &'static [Field] = &[
        TEXT,
        INT32,
        TEXT,
        since(3, &TEXT),
        since(5, &TEXT),
        since(5, &TEXT),
        Each(&Struct(&[TEXT, Blob])),
    ];

    fn handle(self, call: &mut Call) -> Step {
        let assignments = self
            .assignments
            .iter()
            .map(|it| (it.member_id.to_string(), it.assignment.to_vec().into()));
        let request = Request::Sync {
            identity: identity(&self.member_id, &self.group_instance_id, self.generation_id),
            protocol_type: owned(&self.protocol_type),
            protocol: owned(&self.protocol_name),
            assignments: assignments.collect(),
        };
        ask_group(&self.group_id, Ok(request), call, |call, reply| {
            let response = SyncGroupResponse::default();
            call.reply(&match reply {
                Ok(Response::Synced { protocol_type, protocol, assignment }) => response
                    .with_protocol_type(Some(protocol_type.into()))
                    .with_protocol_name(Some(protocol.into()))
                    .with_assignment(assignment),
                // Clients do not expect COORDINATOR_LOAD_IN_PROGRESS from SyncGroup.
                Err(error) if error.code == ErrorCode::CoordinatorLoadInProgress => {
                    response.with_error_code(ErrorCode::RebalanceInProgress.into())
                }
                refused => response.with_error_code(code(&refused)),
            })
        })
    }
}
