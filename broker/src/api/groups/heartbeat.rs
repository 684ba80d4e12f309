//! Heartbeat, of a classic group's member.

use penstock_coordinator::Request;

use super::{ask_group, identity};
use crate::api::prelude::*;

impl Handler for HeartbeatRequest {
    const SHAPE: &'static [Field] = &[TEXT, INT32, TEXT, since(3, &TEXT)];

    fn handle(self, call: &mut Call) -> Step {
        let identity = identity(&self.member_id, &self.group_instance_id, self.generation_id);
        ask_group(&self.group_id, Ok(Request::Heartbeat(identity)), call, |call, reply| {
            // No session times out while the coordinator loads, so the member need do nothing.
            let code = reply.err().map(|error| error.code);
            let code = code.filter(|code| *code != ErrorCode::CoordinatorLoadInProgress);
            call.reply(&HeartbeatResponse::default().with_error_code(code.map_or(0, i16::from)))
        })
    }
}
