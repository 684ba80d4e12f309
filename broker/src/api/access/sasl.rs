//! SaslHandshake and SaslAuthenticate. The connection keeps their state and does their work.

use penstock_protocol::bounded_name;

use crate::api::SaslInput;
use crate::api::prelude::*;

impl Handler for SaslHandshakeRequest {
    const SHAPE: &'static [Field] = &[TEXT];

    fn handle(self, _: &mut Call) -> Step {
        Step::Sasl(SaslInput::Handshake(bounded_name(&self.mechanism).into()))
    }
}

impl Handler for SaslAuthenticateRequest {
    const SHAPE: &'static [Field] = &[Field::Blob];

    fn handle(self, call: &mut Call) -> Step {
        // A connection that re-authenticates is no longer held to small frames, so the size is
        // checked here.
        match self.auth_bytes.len() > call.ctx.node.config.security.max_pre_auth_bytes {
            true => Step::Close("its token is larger than sasl.server.max.receive.size".into()),
            false => Step::Sasl(SaslInput::Token(self.auth_bytes)),
        }
    }
}
