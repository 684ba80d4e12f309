//! UnregisterBroker: forgets a broker that has left for good.

use penstock_controller::Request;

use super::ask_controller_if;
use crate::api::prelude::*;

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
