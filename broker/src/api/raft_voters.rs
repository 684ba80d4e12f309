//! AddRaftVoter and RemoveRaftVoter. A voter is named by its node id alone, so a directory id is not
//! looked at: the quorum itself replaces a voter whose disk was emptied.

use kafka_protocol::protocol::StrBytes;
use penstock_controller::{Request, VoterChange};
use penstock_core::Endpoint;

use super::ask_controller;
use crate::api::prelude::*;

/// The longest name that DNS allows.
const MAX_HOST_BYTES: usize = 253;

impl Handler for AddRaftVoterRequest {
    const SHAPE: &'static [Field] =
        &[TEXT, INT32, INT32, UUID, Each(&Struct(&[TEXT, TEXT, INT16])), since(1, &INT8)];

    /// The response always follows the commit, though version 1 may allow an earlier one.
    fn handle(self, call: &mut Call) -> Step {
        let change = checked_voter(self.cluster_id.as_ref(), self.voter_id, call)
            .and_then(|node| Ok(VoterChange::Add(node, endpoint(&self)?)));
        ask(change, self.timeout_ms, call, |call, (code, cause)| {
            let response = AddRaftVoterResponse::default().with_error_code(code);
            call.reply(&response.with_error_message(cause))
        })
    }
}

impl Handler for RemoveRaftVoterRequest {
    const SHAPE: &'static [Field] = &[TEXT, INT32, UUID];

    fn handle(self, call: &mut Call) -> Step {
        let node = checked_voter(self.cluster_id.as_ref(), self.voter_id, call);
        ask(node.map(VoterChange::Remove), 0, call, |call, (code, cause)| {
            let response = RemoveRaftVoterResponse::default().with_error_code(code);
            call.reply(&response.with_error_message(cause))
        })
    }
}

fn checked_voter(cluster_id: Option<&StrBytes>, id: i32, call: &Call) -> Outcome<NodeId> {
    call.auth().require(Operation::Alter, CLUSTER)?;
    let own = &call.ctx.node.cluster_id;
    if cluster_id.is_some_and(|given| **given != **own) {
        return Err(ErrorCode::InconsistentClusterId.because(format!("This is cluster {own}.")));
    }
    if id < 0 {
        return Err(ErrorCode::InvalidRequest.because(format!("{id} is not a node id.")));
    }
    Ok(NodeId(id))
}

/// The first listener, which Kafka's tool takes from the first of `controller.listener.names`.
fn endpoint(request: &AddRaftVoterRequest) -> Outcome<Endpoint> {
    let is_host = |host: &str| {
        (1..=MAX_HOST_BYTES).contains(&host.len()) && host.bytes().all(|it| it.is_ascii_graphic())
    };
    let listener = request.listeners.first().filter(|it| is_host(&it.host) && it.port != 0);
    let missing = || ErrorCode::InvalidRequest.because("The voter needs a host and a port.");
    listener.map(|it| Endpoint { host: it.host.to_string(), port: it.port }).ok_or_else(missing)
}

fn ask(
    change: Outcome<VoterChange>,
    timeout_ms: i32,
    call: &mut Call,
    reply: fn(&mut Call, (i16, Option<StrBytes>)) -> Step,
) -> Step {
    match change {
        Ok(change) => {
            ask_controller(Request::ChangeVoters(change), timeout_ms, move |call, outcome| {
                reply(call, error_fields(&outcome))
            })
        }
        refused => reply(call, error_fields(&refused)),
    }
}
