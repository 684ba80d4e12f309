//! SaslHandshake and SaslAuthenticate. Their state is the connection's, so the work is there.

use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};

use crate::api::{Call, Handler, Step};
use crate::shard::Move;
use penstock_protocol::bounded_name;
use penstock_protocol::shape::{Field, TEXT};

impl Handler for SaslHandshakeRequest {
    const SHAPE: &'static [Field] = &[TEXT];

    fn handle(self, _: &mut Call) -> Step {
        Step::Sasl(Move::Handshake(bounded_name(&self.mechanism).into()))
    }
}

impl Handler for SaslAuthenticateRequest {
    const SHAPE: &'static [Field] = &[Field::Blob];

    fn handle(self, call: &mut Call) -> Step {
        // A connection that has logged in before is no longer held to small frames.
        match self.auth_bytes.len() > call.env.node.config.security.max_login_bytes {
            true => Step::Close("its token is larger than sasl.server.max.receive.size".into()),
            false => Step::Sasl(Move::Token(self.auth_bytes)),
        }
    }
}
