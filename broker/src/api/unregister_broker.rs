//! UnregisterBroker: forgets a broker that has left for good.

use kafka_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};
use penstock_controller::Request;
use penstock_core::NodeId;
use penstock_core::access::Operation;

use super::{Call, Handler, Step, ask_controller_if};
use penstock_protocol::error_fields;
use penstock_protocol::shape::{Field, INT32};

impl Handler for UnregisterBrokerRequest {
    const SHAPE: &'static [Field] = &[INT32];

    fn handle(self, call: &mut Call) -> Step {
        ask_controller_if(
            Operation::Alter,
            Request::UnregisterBroker(NodeId(self.broker_id.0)),
            0,
            call,
            |call, reply| {
                let (code, cause) = error_fields(&reply);
                call.reply(
                    &UnregisterBrokerResponse::default()
                        .with_error_code(code)
                        .with_error_message(cause),
                )
            },
        )
    }
}
