//! Logging in on `https.listener`. A user is who a client of its Kafka listener would be: by a password
//! if that listener has SASL, and otherwise by the client certificate.

mod attempts;
mod sessions;

use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Instant;

use hyper::StatusCode;
use penstock_core::access::{ANONYMOUS, Scram};
use penstock_core::metadata::Image;
use penstock_security::audit::Event;
use penstock_security::sasl::{Realm, scram};

use crate::http::HttpError;
use crate::http::viewer::{User, Viewer};
use crate::inspector::Inspector;
use attempts::Attempts;
use sessions::{LIFETIME, Salts, Sessions};

pub(crate) struct Login {
    inspector: Inspector,
    /// The index of the Kafka listener.
    listener: usize,
    /// Browsers share cookies between a host's ports, so each node has a name of its own.
    cookie_name: String,
    attempts: Mutex<Attempts>,
    sessions: Mutex<Sessions>,
    /// The secret behind unknown users' salts. The lock lets one password be hashed at a time.
    pepper: Mutex<String>,
}

#[derive(serde::Deserialize)]
pub(crate) struct Credentials {
    user: String,
    password: String,
}

/// A user's SCRAM salts, which change whenever the password does.
fn salts(image: &Image, user: &str) -> Salts {
    Scram::ALL.map(|scram| image.access.credential(user, scram).map(|it| it.salt.clone()))
}

impl Login {
    pub fn new(inspector: Inspector, listener: usize) -> Self {
        let cookie_name = format!("__Host-penstock-{}", inspector.node().config.node_id);
        let (attempts, sessions, pepper) =
            (Mutex::default(), Mutex::default(), scram::random_text().into());
        Self { inspector, listener, cookie_name, attempts, sessions, pepper }
    }

    /// Records a login's outcome: the principal, or else the claimed user and the cause.
    pub fn audit(&self, address: IpAddr, outcome: Result<&str, (Option<&str>, &str)>) {
        let node = self.inspector.node();
        let listener = &node.config.listeners[self.listener].name;
        node.audit(|| Event::login(listener, "console", address, outcome));
    }

    /// Records a new connection as a login, if its client certificate is what names the user.
    pub fn audit_certificate(&self, address: IpAddr, certificate: Option<&[u8]>) {
        match self.inspector.principal(self.listener, certificate) {
            Some(Ok(principal)) if principal != ANONYMOUS => self.audit(address, Ok(&principal)),
            Some(Err(cause)) => self.audit(address, Err((None, &cause))),
            _ => {}
        }
    }

    /// The viewer of a request that came with this client certificate and these `Cookie` headers.
    pub fn viewer(
        &self,
        address: IpAddr,
        certificate: Option<&[u8]>,
        cookies: &str,
    ) -> Result<Viewer, HttpError> {
        let (image, named) = (
            self.inspector.node_status().0.image,
            self.inspector.principal(self.listener, certificate),
        );
        let has_session = named.is_none();
        let principal = match named {
            Some(named) => named.map_err(|why| HttpError(StatusCode::FORBIDDEN, why))?,
            None => {
                let mut sessions = self.sessions.lock().expect("a panic ends the process");
                let find =
                    |token| sessions.principal(token, Instant::now(), |user| salts(&image, user));
                let missing = || HttpError(StatusCode::UNAUTHORIZED, "log in first".into());
                self.token(cookies).and_then(find).ok_or_else(missing)?
            }
        };
        let (node, address) = (self.inspector.node(), address.to_canonical());
        let acls = node.config.security.authorizer.clone().map(|it| (it, image));
        let audit_log = node.audit_log.clone();
        Ok(Viewer(Some(User { principal, address, has_session, acls, audit_log })))
    }

    /// Checks a password, which takes milliseconds, and returns the `Set-Cookie` of a new session.
    pub fn log_in(
        &self,
        address: IpAddr,
        Credentials { user, password }: &Credentials,
    ) -> Result<String, HttpError> {
        let settings = self.inspector.node().config.listeners[self.listener].security.sasl.as_ref();
        let no_passwords = || {
            HttpError(StatusCode::BAD_REQUEST, "users are known by their certificates here".into())
        };
        let (settings, image) =
            (settings.ok_or_else(no_passwords)?, self.inspector.node_status().0.image);
        let attempts = || self.attempts.lock().expect("a panic ends the process");
        attempts().begin(address, user, Instant::now()).map_err(|wait| {
            self.audit(address, Err((Some(user), "too many failed attempts")));
            let why = format!("too many failed attempts. Try again in {} s", wait.as_secs() + 1);
            HttpError(StatusCode::TOO_MANY_REQUESTS, why)
        })?;
        let pepper = self.pepper.lock().expect("a panic ends the process");
        let realm =
            Realm { settings, access: &image.access, pepper: pepper.as_bytes(), tokens: None };
        let principal = realm.principal(user, password);
        let outcome = principal.as_deref().ok_or((Some(&**user), "invalid user name or password"));
        self.audit(address, outcome);
        let Some(principal) = principal else {
            tracing::info!(
                "a login to the console as {:?} from {address} failed",
                &user[..user.floor_char_boundary(100)]
            );
            return Err(HttpError(
                StatusCode::UNAUTHORIZED,
                "invalid user name or password".into(),
            ));
        };
        attempts().forgive(address, user);
        tracing::info!("{principal:?} has logged in to the console from {address}");
        let mut sessions = self.sessions.lock().expect("a panic ends the process");
        let token = sessions.open(user, principal, salts(&image, user), Instant::now());
        Ok(self.cookie(&token, LIFETIME.as_secs()))
    }

    /// Ends the session of these cookies, and returns the `Set-Cookie` that removes it.
    pub fn log_out(&self, cookies: &str) -> String {
        self.token(cookies)
            .into_iter()
            .for_each(|it| self.sessions.lock().expect("a panic ends the process").close(it));
        self.cookie("", 0)
    }

    fn cookie(&self, token: &str, seconds: u64) -> String {
        format!(
            "{}={token}; Max-Age={seconds}; Path=/; Secure; HttpOnly; SameSite=Strict",
            self.cookie_name
        )
    }

    fn token<'a>(&self, cookies: &'a str) -> Option<&'a str> {
        cookies
            .split(';')
            .find_map(|it| it.trim().strip_prefix(&self.cookie_name)?.strip_prefix('='))
    }
}
