//! FindCoordinator. There are no groups or transactions to coordinate, but librdkafka uses lz4
//! only with a broker that lists this API.

use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use penstock_core::ErrorCode;

use super::{Call, Handler, Step};
use crate::wire::shape::Field::Each;
use crate::wire::shape::{Field, INT8, TEXT, since, until};
use crate::wire::text;

impl Handler for FindCoordinatorRequest {
    const SHAPE: &'static [Field] = &[until(3, &TEXT), since(1, &INT8), since(4, &Each(&TEXT))];

    fn handle(self, call: &mut Call) -> Step {
        let code = ErrorCode::CoordinatorNotAvailable.into();
        let cause = Some(text("Penstock has no consumer groups or transactions"));
        let response = FindCoordinatorResponse::default();
        if call.header.version < 4 {
            let response = response.with_error_code(code).with_error_message(cause);
            return call.reply(&response.with_node_id((-1).into()).with_port(-1));
        }
        let none = Coordinator::default().with_error_code(code).with_error_message(cause);
        let none = none.with_node_id((-1).into()).with_port(-1);
        let coordinators = self.coordinator_keys.into_iter().map(|key| none.clone().with_key(key));
        call.reply(&response.with_coordinators(coordinators.collect()))
    }
}
