//! The server's side of one SASL exchange. An unknown user gets the same challenges as a known one.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_config::{Sasl, Secret};
use penstock_core::Millis;
use penstock_core::access::{Access, Credential, Mechanism, Scram};

use super::scram::{self, are_equal, attribute, binary_attribute};
use crate::oauth::{TokenCheck, TokenValidator, Verdict};

/// Everything that a client's credentials are checked against.
#[derive(Clone, Copy)]
pub struct Realm<'a> {
    pub settings: &'a Sasl,
    pub access: &'a Access,
    /// A secret from which unknown users' salts are drawn. Those salts pass for real ones only if
    /// this is the same on every node and after a restart.
    pub pepper: &'a [u8],
    /// Set if the listener takes OAuth tokens.
    pub tokens: Option<&'a Arc<TokenValidator>>,
}

pub(super) struct Exchange {
    mechanism: Mechanism,
    challenged: Option<Box<Challenged>>,
}

struct Challenged {
    user: String,
    credential: Arc<Credential>,
    /// The start of the client's first message, which its last must repeat.
    header: String,
    nonce: String,
    transcript: String,
}

pub enum SaslStep {
    /// Send this, and wait for another token.
    Challenge(Vec<u8>),
    Accepted {
        principal: String,
        token: Vec<u8>,
        /// How long the session may last, if that is limited.
        lifetime_ms: Option<Millis>,
    },
    /// Run this check where it delays nobody, and resume with its result.
    Check(Check),
    /// `cause` is for the client too, and `user` for the log alone.
    Refused { cause: String, user: Option<String> },
}

pub enum Check {
    Password(PasswordCheck),
    Token(TokenCheck),
}

pub struct PasswordCheck {
    user: String,
    password: Secret,
    /// The user's password in the settings, which overrides a stored credential.
    configured: Option<Secret>,
    stored: (Scram, Arc<Credential>),
}

impl SaslStep {
    pub fn refusal(cause: impl Into<String>) -> Self {
        Self::Refused { cause: cause.into(), user: None }
    }
}

fn conclude(user: String, token: Option<Vec<u8>>) -> SaslStep {
    match token {
        Some(token) => {
            SaslStep::Accepted { principal: format!("User:{user}"), token, lifetime_ms: None }
        }
        None => {
            SaslStep::Refused { cause: "invalid user name or password".into(), user: Some(user) }
        }
    }
}

impl Realm<'_> {
    /// The principal of a user whose password any enabled mechanism would accept. This hashes the
    /// password, which takes milliseconds.
    pub fn principal(&self, user: &str, password: &str) -> Option<String> {
        let check = |mechanism: &Mechanism| match *mechanism {
            Mechanism::Plain => plain(&format!("\0{user}\0{password}"), *self),
            Mechanism::Scram(scram) => Some(SaslStep::Check(Check::Password(PasswordCheck {
                user: user.into(),
                password: password.to_string().into(),
                configured: None,
                stored: (scram, self.credential(user, scram)),
            }))),
            Mechanism::OAuthBearer => None,
        };
        self.settings.mechanisms.iter().filter_map(check).find_map(|step| {
            let SaslStep::Check(check) = step else { return None };
            let SaslStep::Accepted { principal, .. } = check.run() else { return None };
            Some(principal)
        })
    }

    fn credential(&self, user: &str, scram: Scram) -> Arc<Credential> {
        self.access.credential(user, scram).cloned().unwrap_or(self.decoy(user, scram))
    }

    /// A credential that no password fits, for an unknown user.
    fn decoy(&self, user: &str, scram: Scram) -> Arc<Credential> {
        let salt = scram::sign(scram, self.pepper, user.as_bytes());
        let (salt, iterations) =
            (BASE64_STANDARD.encode(&salt[..24]).into(), *Scram::ITERATIONS.start());
        Arc::new(Credential { salt, iterations, stored_key: Vec::new(), server_key: Vec::new() })
    }
}

impl Exchange {
    pub fn new(mechanism: Mechanism) -> Self {
        Self { mechanism, challenged: None }
    }

    /// Takes the client's next token. No password is hashed here.
    pub fn step(&mut self, token: &[u8], realm: Realm) -> SaslStep {
        let read = |token| match (self.mechanism, self.challenged.take()) {
            (Mechanism::Plain, _) => plain(token, realm),
            (Mechanism::OAuthBearer, _) => {
                Some(SaslStep::Check(Check::Token(realm.tokens?.check(token)?)))
            }
            (Mechanism::Scram(scram), None) => self.challenge(scram, token, realm),
            (Mechanism::Scram(scram), Some(challenged)) => challenged.verify(scram, token),
        };
        let step = std::str::from_utf8(token).ok().and_then(read);
        step.unwrap_or_else(|| {
            SaslStep::refusal(format!("the {} message is malformed", self.mechanism.name()))
        })
    }

    fn challenge(&mut self, scram: Scram, first: &str, realm: Realm) -> Option<SaslStep> {
        let (acting_as, bare) =
            first.strip_prefix("n,").or(first.strip_prefix("y,"))?.split_once(',')?;
        let name = bare.strip_prefix("n=")?.split(',').next()?;
        if !acting_as.is_empty() && acting_as.strip_prefix("a=") != Some(name) {
            return Some(SaslStep::refusal("a user cannot act as another"));
        }
        if attribute(bare, "tokenauth") == Some("true") {
            return Some(SaslStep::refusal("Penstock has no delegation tokens"));
        }
        let user = name.replace("=2C", ",").replace("=3D", "=");
        let credential = realm.credential(&user, scram);
        let nonce = format!("{}{}", attribute(bare, "r")?, scram::random_text());
        let salt = BASE64_STANDARD.encode(&credential.salt);
        let challenge = format!("r={nonce},s={salt},i={}", credential.iterations);
        let (header, transcript) =
            (first[..first.len() - bare.len()].into(), format!("{bare},{challenge}"));
        self.challenged =
            Some(Box::new(Challenged { user, credential, header, nonce, transcript }));
        Some(SaslStep::Challenge(challenge.into()))
    }
}

impl Challenged {
    fn verify(self, scram: Scram, last: &str) -> Option<SaslStep> {
        let (bare, proof) = last.rsplit_once(",p=")?;
        // Before 2.6.1, librdkafka puts its own nonce in front once more.
        let is_fresh = attribute(bare, "r")?.ends_with(&self.nonce);
        (is_fresh && binary_attribute(bare, "c")? == self.header.as_bytes()).then_some(())?;
        let (transcript, keys) = (format!("{},{bare}", self.transcript), &self.credential);
        let sign = |key| scram::sign(scram, key, transcript.as_bytes());
        let client_key = scram::xor(&BASE64_STANDARD.decode(proof).ok()?, &sign(&keys.stored_key));
        let is_right = are_equal(&scram::hash(scram, &client_key), &keys.stored_key);
        let token = is_right
            .then(|| format!("v={}", BASE64_STANDARD.encode(sign(&keys.server_key))).into());
        Some(conclude(self.user, token))
    }
}

fn plain(token: &str, realm: Realm) -> Option<SaslStep> {
    let [acting_as, user, password] = token.split('\0').collect::<Vec<_>>()[..] else {
        return None;
    };
    (!user.is_empty() && !password.is_empty()).then_some(())?;
    if !acting_as.is_empty() && acting_as != user {
        return Some(SaslStep::refusal("a user cannot act as another"));
    }
    let has = |scram: &Scram| realm.access.credential(user, *scram).is_some();
    let scram = Scram::ALL.into_iter().rfind(has).unwrap_or(Scram::Sha512);
    let stored = match realm.settings.plain_takes_scram_users() {
        true => realm.credential(user, scram),
        false => realm.decoy(user, scram),
    };
    Some(SaslStep::Check(Check::Password(PasswordCheck {
        user: user.into(),
        password: password.to_string().into(),
        configured: realm.settings.plain_users.get(user).cloned(),
        stored: (scram, stored),
    })))
}

impl Check {
    /// Whether the check waits for the identity provider, and so must hold up no other check.
    pub fn asks_provider(&self) -> bool {
        matches!(self, Self::Token(check) if check.asks_provider())
    }

    pub fn run(self) -> SaslStep {
        match self {
            Self::Password(check) => check.run(),
            Self::Token(check) => match check.run() {
                Verdict::Valid(user, lifetime_ms) => {
                    let (principal, lifetime_ms) = (format!("User:{user}"), Some(lifetime_ms));
                    SaslStep::Accepted { principal, token: Vec::new(), lifetime_ms }
                }
                Verdict::Undecided(again) => SaslStep::Check(Self::Token(again)),
                Verdict::Invalid(cause) => SaslStep::refusal(cause),
            },
        }
    }
}

impl PasswordCheck {
    /// Takes milliseconds, unless the password is right and comes from the settings.
    fn run(self) -> SaslStep {
        let (password, (scram, stored)) = (self.password.expose().as_bytes(), &self.stored);
        let is_stored = || {
            let salted = scram::salted_password(*scram, password, &stored.salt, stored.iterations);
            are_equal(&scram::hash(*scram, &scram::client_key(*scram, &salted)), &stored.stored_key)
        };
        let is_configured =
            self.configured.map(|known| are_equal(known.expose().as_bytes(), password));
        let is_right = is_configured == Some(true) || (is_stored() && is_configured.is_none());
        conclude(self.user, is_right.then(Vec::new))
    }
}
