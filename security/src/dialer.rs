//! Secures a connection that has just been made: the TLS handshake, then the login. It blocks.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use penstock_config::{Login, Outgoing};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};

use crate::Channel;
use crate::sasl::{self, Dialect};

/// The default is plaintext, with no login.
#[derive(Clone, Debug, Default)]
pub struct Dialer {
    tls: Option<Arc<ClientConfig>>,
    login: Option<Arc<Login>>,
}

pub struct Greeted {
    pub channel: Channel,
    /// How long the login lasts, if the other side limits that.
    pub session: Option<Duration>,
}

impl Dialer {
    /// Reads the key and trust stores.
    pub fn new(settings: &Outgoing) -> Result<Self, String> {
        let tls = settings.tls.as_ref().map(crate::tls::client).transpose()?;
        Ok(Self { tls, login: settings.login.clone().map(Arc::new) })
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn has_login(&self) -> bool {
        self.login.is_some()
    }

    pub fn is_plain(&self) -> bool {
        self.tls.is_none() && self.login.is_none()
    }

    /// No read or write waits longer than `patience`, which stays set on the socket. A refusal by
    /// either side has the kind `PermissionDenied`.
    pub fn greet(
        &self,
        socket: TcpStream,
        host: &str,
        dialect: Dialect,
        patience: Duration,
    ) -> io::Result<Greeted> {
        socket.set_read_timeout(Some(patience))?;
        socket.set_write_timeout(Some(patience))?;
        let start = |config: &Arc<ClientConfig>| {
            let name = ServerName::try_from(host.to_string()).map_err(|_| {
                io::Error::new(
                    ErrorKind::PermissionDenied,
                    format!("no certificate can name the host {host:?}"),
                )
            })?;
            ClientConnection::new(config.clone(), name)
                .map_err(|error| crate::channel::refusal(&error))
        };
        let mut channel = Channel { socket, tls: self.tls.as_ref().map(start).transpose()? };
        channel.shake_hands()?;
        let session = self.login.as_ref().map(|login| sasl::log_in(&mut channel, login, dialect));
        Ok(Greeted { session: session.transpose()?.flatten(), channel })
    }
}
