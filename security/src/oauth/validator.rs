//! Checks a client's token: its signature, its lifetime, its issuer and its audience.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, AlgorithmFamily, Validation};
use penstock_config::{Secret, TokenValidation};
use penstock_core::Millis;
use penstock_core::access::Scram;
use serde_json::{Map, Value};

use super::key_set::KeySet;
use super::signatures;

type Claims = Map<String, Value>;

/// One listener's rules for tokens, and its provider's keys.
pub struct TokenValidator {
    settings: TokenValidation,
    key_set: KeySet,
}

pub struct TokenCheck {
    validator: Arc<TokenValidator>,
    token: Secret,
    /// The user that the client asks to be, if it names one.
    acting_as: Option<String>,
    /// When the known keys failed to verify the token, if they have.
    missed_at: Option<Instant>,
}

pub(crate) enum Verdict {
    /// The user, and for how long the token is valid.
    Valid(String, Millis),
    /// The known keys do not verify the token. This check fetches the keys first.
    Undecided(TokenCheck),
    Invalid(String),
}

impl fmt::Debug for TokenValidator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.jwks.fmt(f)
    }
}

impl TokenValidator {
    /// `copy` is the file in which fetched keys are kept. No provider is asked until
    /// [`refresh`](Self::refresh) is called.
    pub fn open(settings: &TokenValidation, copy: PathBuf) -> Result<Arc<Self>, String> {
        signatures::install();
        let key_set = KeySet::open(settings.clone(), copy)?;
        Ok(Arc::new(Self { settings: settings.clone(), key_set }))
    }

    /// Fetches the keys, which blocks, and returns how long to wait before the next call.
    pub fn refresh(&self) -> Duration {
        self.key_set.refresh()
    }

    /// Reads a client's first message. Returns `None` if the message is malformed.
    pub(crate) fn check(self: &Arc<Self>, message: &str) -> Option<TokenCheck> {
        let (header, pairs) = message.strip_suffix("\x01\x01")?.split_once(",\x01")?;
        let acting_as = match header.strip_prefix("n,")? {
            "" => None,
            named => Some(named.strip_prefix("a=")?.replace("=2C", ",").replace("=3D", "=")),
        };
        let auth = pairs.split('\x01').find_map(|pair| pair.strip_prefix("auth="))?;
        let (_, token) = auth.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("bearer"))?;
        let token = token.trim().to_string().into();
        Some(TokenCheck { validator: self.clone(), token, acting_as, missed_at: None })
    }

    fn rules(&self, algorithm: Algorithm) -> Validation {
        let TokenValidation { issuer, audiences, skew_seconds, .. } = &self.settings;
        let mut rules = Validation::new(algorithm);
        (rules.leeway, rules.validate_nbf) = ((*skew_seconds).min(now_ms() / 1000), true);
        if let Some(issuer) = issuer {
            rules.set_issuer(&[issuer]);
            rules.required_spec_claims.insert("iss".into());
        }
        if !audiences.is_empty() {
            rules.set_audience(audiences);
            rules.required_spec_claims.insert("aud".into());
        }
        rules
    }

    /// The claims of a valid token, or `None` if no known key verifies its signature.
    fn claims(&self, token: &str) -> Result<Option<Claims>, String> {
        let header = jsonwebtoken::decode_header(token).ok();
        let header = header.filter(|it| it.alg.family() != AlgorithmFamily::Hmac);
        let header =
            header.ok_or("the token is not a JWT that is signed with a public-key algorithm")?;
        let (rules, keys) = (self.rules(header.alg), self.key_set.keys());
        for key in keys.iter().filter(|key| header.kid.is_none() || key.id == header.kid) {
            let error = match jsonwebtoken::decode(token, &key.key, &rules) {
                Ok(verified) => return Ok(Some(verified.claims)),
                Err(error) => error.into_kind(),
            };
            return Err(match error {
                ErrorKind::InvalidSignature => continue,
                ErrorKind::ExpiredSignature => "the token has expired".into(),
                ErrorKind::ImmatureSignature => "the token is not valid yet".into(),
                ErrorKind::InvalidIssuer => {
                    "the token's issuer is not sasl.oauthbearer.expected.issuer".into()
                }
                ErrorKind::InvalidAudience => {
                    "the token's audience is not in sasl.oauthbearer.expected.audience".into()
                }
                ErrorKind::MissingRequiredClaim(name) => {
                    format!("the token has no valid {name} claim")
                }
                _ => "the token is malformed".into(),
            });
        }
        Ok(None)
    }

    /// The user that verified claims name, and for how long they are valid.
    fn user_and_lifetime(&self, claims: &Claims) -> Result<(String, Millis), String> {
        let TokenValidation { subject_claim, scope_claim, skew_seconds, .. } = &self.settings;
        let user = claims.get(subject_claim).and_then(Value::as_str).map(str::trim);
        let user = user.filter(|user| (1..=Scram::MAX_TEXT_BYTES).contains(&user.len()));
        let user =
            user.ok_or_else(|| format!("the token's {subject_claim} claim names no user"))?;
        match claims.get(scope_claim) {
            None | Some(Value::String(_)) => {}
            Some(Value::Array(scopes)) if scopes.iter().all(Value::is_string) => {}
            Some(_) => return Err(format!("the token's {scope_claim} claim is not text")),
        }
        let expires_ms = (claims.get("exp").and_then(Value::as_f64).unwrap_or(0.0) * 1e3) as Millis;
        // A token that only the clock skew keeps valid lasts until the end of that allowance.
        let now_ms = now_ms();
        let grace_ms = if expires_ms > now_ms { 0 } else { skew_seconds * 1000 };
        Ok((user.into(), expires_ms.saturating_add(grace_ms).saturating_sub(now_ms).max(1)))
    }
}

pub(super) fn now_ms() -> Millis {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as Millis)
}

impl TokenCheck {
    pub(crate) fn asks_provider(&self) -> bool {
        self.missed_at.is_some()
    }

    pub(crate) fn run(self) -> Verdict {
        let validator = &self.validator;
        if let Some(since) = self.missed_at {
            // A fetch that is under way may bring the key, and spare the token a second wait.
            validator.key_set.await_fetch();
            if let Ok(None) = validator.claims(self.token.expose()) {
                validator.key_set.refresh_after(since);
            }
        }
        let outcome = match validator.claims(self.token.expose()) {
            Ok(None) if self.missed_at.is_none() => {
                return Verdict::Undecided(Self { missed_at: Some(Instant::now()), ..self });
            }
            Ok(None) if validator.key_set.keys().is_empty() => {
                Err("the broker has none of the identity provider's keys; its log says why".into())
            }
            Ok(None) => {
                Err("none of the identity provider's keys verifies the token's signature".into())
            }
            Ok(Some(claims)) => validator.user_and_lifetime(&claims),
            Err(cause) => Err(cause),
        };
        match outcome {
            Ok((user, _)) if self.acting_as.is_some_and(|named| named != user) => {
                Verdict::Invalid("a user cannot act as another".into())
            }
            Ok((user, lifetime_ms)) => Verdict::Valid(user, lifetime_ms),
            Err(cause) => Verdict::Invalid(cause),
        }
    }
}
