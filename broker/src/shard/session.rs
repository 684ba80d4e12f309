//! A connection's login: which requests it may send before, the exchange itself, and its expiry.

use bytes::Bytes;
use kafka_protocol::messages::{ApiKey, SaslAuthenticateResponse, SaslHandshakeResponse};
use penstock_config::Listener;
use penstock_core::access::Mechanism;
use penstock_core::{ErrorCode, Millis};
use penstock_security::sasl::{Exchange, Realm, SaslStep};

use crate::Lane;
use crate::api::{Call, Step};
use crate::metrics::api_name;
use crate::outbox::Network;
use penstock_protocol as wire;

/// Of password checks, on one shard.
const MAX_WAITING: usize = 2000;

/// What a SASL request brings.
pub(crate) enum Move {
    Handshake(String),
    Token(Bytes),
    Checked(SaslStep),
}

pub(super) struct Session {
    is_open: bool,
    /// Set by the first handshake. A later login must be by the same, and as the same user.
    mechanism: Option<Mechanism>,
    has_logged_in: bool,
    exchange: Option<Exchange>,
    /// After a handshake of version 0, tokens come and go with no header.
    is_bare: bool,
    expires_ms: Millis,
}

impl Session {
    pub fn new(listener: &Listener) -> Self {
        let is_open = listener.security.sasl.is_none();
        Self {
            is_open,
            mechanism: None,
            has_logged_in: false,
            exchange: None,
            is_bare: false,
            expires_ms: Millis::MAX,
        }
    }

    pub fn expects_bare_token(&self) -> bool {
        self.is_bare && self.exchange.is_some()
    }

    /// The error is why a connection that sends this request now must close.
    pub fn admit(&self, key: i16, now_ms: Millis) -> Result<(), String> {
        if self.is_open && now_ms < self.expires_ms {
            return Ok(());
        }
        match ApiKey::try_from(key) {
            Ok(ApiKey::SaslHandshake | ApiKey::SaslAuthenticate) => Ok(()),
            Ok(ApiKey::ApiVersions) if self.mechanism.is_none() => Ok(()),
            _ if self.is_open => Err("its login has run out (connections.max.reauth.ms)".into()),
            _ => Err(format!(
                "it sent {} before logging in; check its security.protocol",
                api_name(key)
            )),
        }
    }

    pub fn play(&mut self, asked: Move, call: &mut Call) -> Step {
        let node = call.env.node.clone();
        let Some(settings) = &node.config.listeners[call.listener].security.sasl else {
            let code = ErrorCode::IllegalSaslState;
            return match asked {
                Move::Handshake(_) => {
                    call.reply(&SaslHandshakeResponse::default().with_error_code(code.into()))
                }
                _ => self.answer(Err(code.because("this listener takes no logins")), call),
            };
        };
        let turn = match (asked, &mut self.exchange) {
            (Move::Handshake(name), _) => {
                return self.shake_hands(&name, &settings.mechanisms, call);
            }
            (Move::Token(token), Some(exchange)) => {
                let image = &call.env.view.image;
                exchange.step(
                    &token,
                    Realm { settings, access: &image.access, pepper: &image.metadata_log_id.0 },
                )
            }
            (Move::Checked(turn), _) => turn,
            (Move::Token(_), None) => {
                let error = ErrorCode::IllegalSaslState.because("SaslHandshake must come first");
                return refuse(self.answer(Err(error.clone()), call), error.message, call);
            }
        };
        self.follow(turn, settings.session_ms, call)
    }

    fn shake_hands(&mut self, name: &str, enabled: &[Mechanism], call: &mut Call) -> Step {
        let names = enabled.iter().map(|mechanism| mechanism.name().into());
        let response = SaslHandshakeResponse::default().with_mechanisms(names.collect());
        let asked = Mechanism::named(name).filter(|asked| enabled.contains(asked));
        let (code, cause) = match asked {
            None => (
                ErrorCode::UnsupportedSaslMechanism,
                format!("it asked for {name:.40?}, which sasl.enabled.mechanisms lacks"),
            ),
            Some(_) if self.exchange.is_some() => {
                (ErrorCode::IllegalSaslState, "it began a login in the middle of one".into())
            }
            Some(asked) if *self.mechanism.get_or_insert(asked) != asked => {
                (ErrorCode::IllegalSaslState, "it changed its mechanism".into())
            }
            Some(asked) => {
                (self.is_open, self.is_bare) = (false, call.header.version == 0);
                self.exchange = Some(Exchange::new(asked));
                return call.reply(&response);
            }
        };
        refuse(call.reply(&response.with_error_code(code.into())), cause, call)
    }

    fn follow(&mut self, turn: SaslStep, session_ms: Option<Millis>, call: &mut Call) -> Step {
        match turn {
            SaslStep::Challenge(token) => self.answer(Ok((token, 0)), call),
            SaslStep::Check(_) if call.env.jobs_waiting(Lane::Passwords) >= MAX_WAITING => {
                Step::Close("too many logins are waiting".into())
            }
            SaslStep::Check(check) => Step::offload(
                Lane::Passwords,
                || check.run(),
                |_, turn| Step::Sasl(Move::Checked(turn)),
            ),
            SaslStep::Accepted { principal, .. }
                if self.has_logged_in && *principal != *call.origin.principal =>
            {
                self.follow(
                    SaslStep::refusal("a connection cannot change its user"),
                    session_ms,
                    call,
                )
            }
            SaslStep::Accepted { principal, token } => {
                (self.is_open, self.has_logged_in, self.exchange) = (true, true, None);
                self.expires_ms =
                    session_ms.map_or(Millis::MAX, |ms| call.env.now.steady_ms.saturating_add(ms));
                call.origin = call.origin.known_as(&principal, &call.env.node);
                call.env.out.network.push(Network::Trust(call.ticket.caller.connection));
                self.answer(Ok((token, session_ms.unwrap_or(0))), call)
            }
            SaslStep::Refused { cause, user } => {
                let mechanism = self.mechanism.map_or("SASL", Mechanism::name);
                let error = ErrorCode::SaslAuthenticationFailed
                    .because(format!("Authentication failed with {mechanism}: {cause}"));
                let user = user.map_or(String::new(), |user| {
                    format!(" as {:?}", penstock_protocol::bounded_name(&user))
                });
                refuse(
                    self.answer(Err(error), call),
                    format!("its {mechanism} login{user} failed: {cause}"),
                    call,
                )
            }
        }
    }

    /// A success is a token, and how long the login lasts.
    fn answer(
        &self,
        outcome: Result<(Vec<u8>, Millis), penstock_core::ApiError>,
        call: &Call,
    ) -> Step {
        let (code, cause) = wire::error_fields(&outcome);
        match (outcome, self.is_bare) {
            (Ok((token, _)), true) => {
                Step::Reply([&(token.len() as u32).to_be_bytes()[..], &token].concat().into())
            }
            (Err(_), true) => Step::Reply(Bytes::new()),
            (outcome, false) => {
                let (token, lifetime_ms) = outcome.unwrap_or_default();
                let response = SaslAuthenticateResponse::default()
                    .with_error_code(code)
                    .with_error_message(cause);
                call.reply(
                    &response
                        .with_auth_bytes(token.into())
                        .with_session_lifetime_ms(lifetime_ms as i64),
                )
            }
        }
    }
}

fn refuse(reply: Step, cause: String, call: &mut Call) -> Step {
    call.env.counts.events.failed_logins += 1;
    let Step::Reply(last_words) = reply else { return reply };
    let at_ms = call.env.now.steady_ms + call.env.node.config.security.failure_delay_ms;
    Step::Dismiss(Dismissal { at_ms, last_words, cause })
}

/// An answer that waits, and after which the connection closes.
pub(crate) struct Dismissal {
    pub at_ms: Millis,
    pub last_words: Bytes,
    pub cause: String,
}
