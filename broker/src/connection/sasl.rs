//! SASL on a client's connection: which requests may come before authentication, and how the
//! exchange is carried in Kafka's messages.

use std::net::IpAddr;

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, SaslAuthenticateResponse, SaslHandshakeResponse};
use penstock_config::{Listener, Sasl};
use penstock_core::access::{ANONYMOUS, Mechanism};
use penstock_core::{ApiError, ErrorCode, Millis};
use penstock_protocol::{bounded_name, error_fields, frame};
use penstock_security::audit::Event;
use penstock_security::sasl::{Authenticator, Realm, SaslStep};

use crate::api::{Call, DelayedClose, SaslInput, Step};
use crate::message::Pool;
use crate::metrics::api_name;
use crate::node::Node;
use crate::outbox::Network;

/// The most password checks that may wait on one shard.
const MAX_WAITING: usize = 2000;

pub(super) struct SaslSession {
    is_required: bool,
    authenticator: Authenticator,
    /// After a SaslHandshake of version 0, tokens come and go with no request header.
    is_bare: bool,
    /// Whether the listener authenticates, and the audit log has no outcome for this connection yet.
    is_login_open: bool,
}

impl SaslSession {
    pub fn new(listener: &Listener) -> Self {
        let is_required = listener.security.sasl.is_some();
        Self {
            is_required,
            authenticator: Authenticator::default(),
            is_bare: false,
            is_login_open: is_required || listener.security.tls.is_some(),
        }
    }

    /// Records a login's outcome: the principal, or else the claimed user and the cause.
    pub fn audit(
        &mut self,
        (node, listener): (&Node, usize),
        address: IpAddr,
        outcome: Result<&str, (Option<&str>, &str)>,
    ) {
        self.is_login_open = false;
        let listener = &node.config.listeners[listener];
        let mechanism =
            self.authenticator.mechanism().map_or(listener.security.protocol(), Mechanism::name);
        // A TLS client without a certificate has not logged in, but a SASL user of that name has.
        if outcome != Ok(ANONYMOUS) || self.is_required {
            node.audit(|| Event::login(&listener.name, mechanism, address, outcome));
        }
    }

    pub fn is_login_open(&self) -> bool {
        self.is_login_open
    }

    pub fn expects_bare_token(&self) -> bool {
        self.is_bare && self.authenticator.is_exchanging()
    }

    /// Checks that a request with this API key may be sent now. An error closes the connection.
    pub fn check_request(&self, key: i16, now_ms: Millis) -> Result<(), String> {
        let expires_ms = self.authenticator.expires_ms();
        if !self.is_required || expires_ms.is_some_and(|expires_ms| now_ms < expires_ms) {
            return Ok(());
        }
        match ApiKey::try_from(key) {
            Ok(ApiKey::SaslHandshake | ApiKey::SaslAuthenticate) => Ok(()),
            Ok(ApiKey::ApiVersions) if self.authenticator.mechanism().is_none() => Ok(()),
            _ if expires_ms.is_some() => {
                Err("its SASL session has expired (connections.max.reauth.ms, or its token)".into())
            }
            _ => Err(format!(
                "it sent {} before authenticating; check its security.protocol",
                api_name(key)
            )),
        }
    }

    pub fn handle(&mut self, input: SaslInput, call: &mut Call) -> Step {
        let (node, now_ms) = (call.ctx.node.clone(), call.ctx.now.steady_ms);
        let illegal = ErrorCode::IllegalSaslState;
        let Some(settings) = &node.config.listeners[call.listener].security.sasl else {
            return match input {
                SaslInput::Handshake(_) => {
                    call.reply(&SaslHandshakeResponse::default().with_error_code(illegal.into()))
                }
                _ => self.respond(Err(illegal.because("this listener does not use SASL")), call),
            };
        };
        let step = match input {
            SaslInput::Handshake(name) => return self.handshake(&name, settings, call),
            SaslInput::Token(_) if !self.authenticator.is_exchanging() => {
                let error = illegal.because("SaslHandshake must come first");
                let reply = self.respond(Err(error.clone()), call);
                return self.refuse(reply, error.message, call);
            }
            SaslInput::Token(token) => {
                let image = &call.ctx.view.image;
                let (pepper, tokens) =
                    (&image.metadata_log_id.0, node.token_validators.get(&call.listener));
                let realm = Realm { settings, access: &image.access, pepper, tokens };
                self.authenticator.step(&token, realm, now_ms)
            }
            SaslInput::Checked(step) => self.authenticator.resume(step, settings, now_ms),
        };
        self.carry_out(step, call)
    }

    fn handshake(&mut self, name: &str, settings: &Sasl, call: &mut Call) -> Step {
        let names = settings.mechanisms.iter().map(|mechanism| mechanism.name().into());
        let response = SaslHandshakeResponse::default().with_mechanisms(names.collect());
        if let Err(ApiError { code, message }) = self.authenticator.begin(name, settings) {
            return self.refuse(call.reply(&response.with_error_code(code.into())), message, call);
        }
        self.is_bare = call.header.version == 0;
        call.reply(&response)
    }

    /// Fails a login that has broken the protocol's rules.
    fn refuse(&mut self, reply: Step, cause: String, call: &mut Call) -> Step {
        self.audit((&call.ctx.node, call.listener), call.client.address, Err((None, &cause)));
        fail(reply, cause, call)
    }

    fn carry_out(&mut self, step: SaslStep, call: &mut Call) -> Step {
        match step {
            SaslStep::Challenge(token) => self.respond(Ok((token, 0)), call),
            SaslStep::Check(check)
                if call.ctx.jobs_waiting(Pool::of_check(&check)) >= MAX_WAITING =>
            {
                Step::Close("too many authentications are waiting".into())
            }
            SaslStep::Check(check) => {
                let checked = |_: &mut Call, step| Step::Sasl(SaslInput::Checked(step));
                Step::offload(Pool::of_check(&check), || check.run(), checked)
            }
            SaslStep::Accepted { principal, token, lifetime_ms } => {
                self.audit((&call.ctx.node, call.listener), call.client.address, Ok(&principal));
                call.client = call.client.with_principal(&principal, &call.ctx.node);
                call.ctx.out.network.push(Network::Authenticated(call.connection));
                self.respond(Ok((token, lifetime_ms.unwrap_or(0).min(i64::MAX as Millis))), call)
            }
            SaslStep::Refused { cause, user } => {
                let mechanism = self.authenticator.mechanism().map_or("SASL", Mechanism::name);
                let error = ErrorCode::SaslAuthenticationFailed
                    .because(format!("Authentication failed with {mechanism}: {cause}"));
                let shown =
                    user.as_ref().map_or(String::new(), |it| format!(" as {:?}", bounded_name(it)));
                let logged = format!("its {mechanism} authentication{shown} failed: {cause}");
                self.audit(
                    (&call.ctx.node, call.listener),
                    call.client.address,
                    Err((user.as_deref(), &cause)),
                );
                fail(self.respond(Err(error), call), logged, call)
            }
        }
    }

    /// A successful outcome is a token and the session's lifetime.
    fn respond(&self, outcome: Result<(Vec<u8>, Millis), ApiError>, call: &Call) -> Step {
        let (code, message) = error_fields(&outcome);
        match (outcome, self.is_bare) {
            (Ok((token, _)), true) => Step::Reply(frame::of(&[&token])),
            (Err(_), true) => Step::Reply(Bytes::new()),
            (outcome, false) => {
                let (token, lifetime_ms) = outcome.unwrap_or_default();
                let response = SaslAuthenticateResponse::default()
                    .with_error_code(code)
                    .with_error_message(message)
                    .with_auth_bytes(token.into())
                    .with_session_lifetime_ms(lifetime_ms as i64);
                call.reply(&response)
            }
        }
    }
}

/// Sends `reply` only after `connection.failed.authentication.delay.ms`, and then closes.
fn fail(reply: Step, cause: String, call: &mut Call) -> Step {
    call.ctx.counts.events.failed_logins += 1;
    let Step::Reply(response) = reply else { return reply };
    let at_ms = call.ctx.now.steady_ms + call.ctx.node.config.security.failure_delay_ms;
    Step::DelayedClose(DelayedClose { at_ms, response, cause })
}
