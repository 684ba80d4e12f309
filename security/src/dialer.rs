//! Secures a new connection with a blocking TLS handshake and SASL authentication.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use penstock_config::{Outgoing, SaslCredentials};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};

use crate::channel::{Channel, refusal};
use crate::oauth::TokenSource;
use crate::sasl::{self, Dialect};

/// How to secure outgoing connections. The default is plaintext, without SASL.
#[derive(Clone, Debug, Default)]
pub struct Dialer {
    tls: Option<Arc<ClientConfig>>,
    credentials: Option<Arc<SaslCredentials>>,
    tokens: Arc<TokenSource>,
}

pub struct SecuredChannel {
    pub channel: Channel,
    /// The SASL session's lifetime, if the server limits it.
    pub session: Option<Duration>,
}

impl Dialer {
    /// Reads the key and trust stores.
    pub fn new(settings: &Outgoing) -> Result<Self, String> {
        let tls = settings.tls.as_ref().map(crate::tls::client).transpose()?;
        Ok(Self {
            tls,
            credentials: settings.credentials.clone().map(Arc::new),
            tokens: Arc::default(),
        })
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn has_client_certificate(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.client_auth_cert_resolver.has_certs())
    }

    pub fn has_sasl(&self) -> bool {
        self.credentials.is_some()
    }

    pub fn credentials(&self) -> Option<&SaslCredentials> {
        self.credentials.as_deref()
    }

    pub fn is_plain(&self) -> bool {
        self.tls.is_none() && self.credentials.is_none()
    }

    /// Runs the TLS handshake and SASL authentication. Each read and write is limited to `timeout`,
    /// which stays set on the socket. A rejection by either side has the kind `PermissionDenied`.
    pub fn secure(
        &self,
        socket: TcpStream,
        host: &str,
        dialect: Dialect,
        timeout: Duration,
    ) -> io::Result<SecuredChannel> {
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let start = |config: &Arc<ClientConfig>| {
            let name = ServerName::try_from(host.to_string()).map_err(|_| {
                let cause = format!("no certificate can name the host {host:?}");
                io::Error::new(ErrorKind::PermissionDenied, cause)
            })?;
            ClientConnection::new(config.clone(), name).map_err(|error| refusal(&error))
        };
        let mut channel = Channel { socket, tls: self.tls.as_ref().map(start).transpose()? };
        channel.handshake()?;
        let session = match &self.credentials {
            Some(credentials) if let Some(endpoint) = &credentials.token_endpoint => {
                let token = self.tokens.token(credentials, endpoint);
                let password =
                    token.map_err(|why| io::Error::new(ErrorKind::PermissionDenied, why))?;
                let with_token =
                    SaslCredentials { password, ..SaslCredentials::clone(credentials) };
                sasl::authenticate(&mut channel, &with_token, dialect)?
            }
            Some(credentials) => sasl::authenticate(&mut channel, credentials, dialect)?,
            None => None,
        };
        Ok(SecuredChannel { channel, session })
    }
}
