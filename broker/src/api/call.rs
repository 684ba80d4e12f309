//! What a handler is given, and what it returns.

use std::rc::Rc;

use anyhow::Context as _;
use bytes::Bytes;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use penstock_core::Millis;
use penstock_protocol::{ConnectionId, encode_response};
use penstock_security::sasl::SaslStep;

use super::Gather;
use super::old_versions::OldVersion;
use super::produce::ProduceState;
use super::share_call::ShareCall;
use crate::context::{AuthHelper, Context, RequestContext};
use crate::message::ReplyTo;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Header {
    pub key: i16,
    pub version: i16,
    pub correlation_id: i32,
    /// The version that the client sent, if it is older than the one that the handler sees.
    pub old: Option<&'static OldVersion>,
}

/// One request, as its handler sees it.
pub(crate) struct Call<'a> {
    pub ctx: &'a mut Context,
    pub header: Header,
    pub connection: ConnectionId,
    /// An index into the `listeners` setting.
    pub listener: usize,
    pub client: Rc<RequestContext>,
    pub reply_to: ReplyTo,
}

/// What a handler wants its connection to do next.
pub(crate) enum Step {
    Reply(Bytes),
    /// Closes the connection, for this reason.
    Close(String),
    DelayedClose(DelayedClose),
    Sasl(SaslInput),
    Produce(ProduceState),
    Fetch(Box<FetchRequest>),
    Share(Box<ShareCall>),
    Gather(Gather),
}

/// A response that is sent at `at_ms`, after which the connection closes.
pub(crate) struct DelayedClose {
    pub at_ms: Millis,
    pub response: Bytes,
    pub cause: String,
}

pub(crate) enum SaslInput {
    /// The name of a mechanism.
    Handshake(String),
    Token(Bytes),
    /// The result of a password check on a worker thread.
    Checked(SaslStep),
}

impl Call<'_> {
    pub fn auth(&self) -> AuthHelper<'_> {
        AuthHelper { ctx: self.ctx, client: &self.client }
    }

    pub fn listener_name(&self) -> &str {
        &self.ctx.node.config.listeners[self.listener].name
    }

    pub fn reply<R: Encodable + HeaderVersion>(&self, response: &R) -> Step {
        self.header.encode(response).map_or_else(Step::Close, Step::Reply)
    }
}

impl Header {
    /// The frame of the response to this request. An error is why the connection must close.
    pub fn encode<R: Encodable + HeaderVersion>(self, response: &R) -> Result<Bytes, String> {
        let Self { version, correlation_id, old, .. } = self;
        let frame =
            encode_response(response, version, correlation_id).and_then(|frame| match old {
                Some(old) => old.response(&frame).context("it does not fit the old version"),
                None => Ok(frame),
            });
        frame.map_err(|cause| format!("its response cannot be encoded: {cause}"))
    }
}
