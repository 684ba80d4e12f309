//! FindCoordinator: the leader of the partition that a group or a transactional id is kept in.

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::protocol::StrBytes;

use super::internal_topics::with_topic;
use crate::api::prelude::*;
use crate::view::CoordinatorType;

impl Handler for FindCoordinatorRequest {
    const SHAPE: &'static [Field] = &[until(3, &TEXT), since(1, &INT8), since(4, &Each(&TEXT))];

    fn handle(self, call: &mut Call) -> Step {
        let alone = (call.header.version < 4).then_some(&self.key);
        let keys: Vec<_> = self.coordinator_keys.iter().chain(alone).map(|key| text(key)).collect();
        let kind = match self.key_type {
            0 => CoordinatorType::Group,
            1 => CoordinatorType::Transaction,
            _ => {
                let cause = "only groups and transactions have coordinators; a share group's own stores its state";
                return respond(keys, Err(ErrorCode::InvalidRequest.because(cause)), call);
            }
        };
        // Only a client that is authorized for some key causes the internal topic to be created.
        if !keys.iter().any(|key| call.auth().may(Operation::Describe, resource(kind, key))) {
            return respond(keys, Ok(kind), call);
        }
        with_topic(kind, call, move |call, readiness| respond(keys, readiness.map(|()| kind), call))
    }
}

fn resource(kind: CoordinatorType, key: &str) -> (ResourceType, &str) {
    match kind {
        CoordinatorType::Group => (ResourceType::Group, key),
        CoordinatorType::Transaction => (ResourceType::TransactionalId, key),
    }
}

fn unavailable(cause: &str) -> ApiError {
    ErrorCode::CoordinatorNotAvailable.because(cause)
}

fn locate(kind: CoordinatorType, name: &str, call: &Call) -> Option<Coordinator> {
    let view = &call.ctx.view;
    let leader = view.image.partition(kind.partition(name, view)?)?.1.leader?;
    let endpoint = view.image.brokers.get(&leader)?.endpoints.get(call.listener_name())?;
    Some(
        Coordinator::default()
            .with_node_id(leader.0.into())
            .with_host(text(&endpoint.host))
            .with_port(endpoint.port.into()),
    )
}

fn respond(keys: Vec<StrBytes>, readiness: Result<CoordinatorType, ApiError>, call: &Call) -> Step {
    let mut coordinators = keys.into_iter().map(|key| {
        let found = readiness.clone().and_then(|kind| {
            call.auth().require(Operation::Describe, resource(kind, &key))?;
            locate(kind, &key, call).ok_or_else(|| {
                unavailable(&format!("its partition of {} has no leader", kind.topic()))
            })
        });
        let (code, cause) = error_fields(&found);
        let found = found
            .unwrap_or_else(|_| Coordinator::default().with_node_id((-1).into()).with_port(-1));
        found.with_key(key).with_error_code(code).with_error_message(cause)
    });
    let response = FindCoordinatorResponse::default();
    if call.header.version >= 4 {
        return call.reply(&response.with_coordinators(coordinators.collect()));
    }
    let Coordinator { node_id, host, port, error_code, error_message, .. } =
        coordinators.next().expect("it asked for one");
    call.reply(
        &response
            .with_node_id(node_id)
            .with_host(host)
            .with_port(port)
            .with_error_code(error_code)
            .with_error_message(error_message),
    )
}
