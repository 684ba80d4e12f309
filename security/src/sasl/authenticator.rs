//! The server's side of SASL on one connection, through re-authentications and until expiry. Client
//! listeners and controller listeners both use it, and differ only in how they frame the tokens.

use penstock_config::Sasl;
use penstock_core::access::Mechanism;
use penstock_core::{ApiError, ErrorCode, Millis};

use super::server::{Exchange, Realm, SaslStep};

#[derive(Default)]
pub struct Authenticator {
    /// A re-authentication must use the same mechanism, and yield the same principal.
    mechanism: Option<Mechanism>,
    principal: Option<String>,
    exchange: Option<Exchange>,
    expires_ms: Option<Millis>,
}

impl Authenticator {
    pub fn mechanism(&self) -> Option<Mechanism> {
        self.mechanism
    }

    pub fn is_exchanging(&self) -> bool {
        self.exchange.is_some()
    }

    /// When the session expires. `None` until an exchange has succeeded, and during the next one.
    #[inline]
    pub fn expires_ms(&self) -> Option<Millis> {
        self.expires_ms
    }

    /// Begins an exchange by the mechanism that the client has named.
    pub fn begin(&mut self, name: &str, settings: &Sasl) -> Result<(), ApiError> {
        let Some(named) = Mechanism::named(name).filter(|it| settings.mechanisms.contains(it))
        else {
            return Err(ErrorCode::UnsupportedSaslMechanism.because(format!(
                "it asked for {name:.40?}, which sasl.enabled.mechanisms lacks"
            )));
        };
        if self.is_exchanging() {
            return Err(ErrorCode::IllegalSaslState.because("it began a second SASL exchange"));
        }
        if *self.mechanism.get_or_insert(named) != named {
            return Err(ErrorCode::IllegalSaslState.because("it changed its mechanism"));
        }
        (self.exchange, self.expires_ms) = (Some(Exchange::new(named)), None);
        Ok(())
    }

    /// Takes the client's next token.
    pub fn step(&mut self, token: &[u8], realm: Realm, now_ms: Millis) -> SaslStep {
        let step = match &mut self.exchange {
            Some(exchange) => exchange.step(token, realm),
            None => SaslStep::refusal("it named no mechanism"),
        };
        self.resume(step, realm.settings, now_ms)
    }

    /// Goes on with the result of a [`SaslStep::Check`].
    pub fn resume(&mut self, mut step: SaslStep, settings: &Sasl, now_ms: Millis) -> SaslStep {
        if let SaslStep::Accepted { principal, lifetime_ms, .. } = &mut step {
            if self.principal.get_or_insert_with(|| principal.clone()) != principal {
                return SaslStep::refusal("a connection cannot change its user");
            }
            *lifetime_ms = lifetime_ms.iter().copied().chain(settings.session_ms).min();
            let expires_ms = now_ms.saturating_add(lifetime_ms.unwrap_or(Millis::MAX));
            (self.exchange, self.expires_ms) = (None, Some(expires_ms));
        }
        step
    }
}
