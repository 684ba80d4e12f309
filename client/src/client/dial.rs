//! Opens and authenticates a socket, and explains connection failures.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use penstock_core::Endpoint;
use penstock_security::sasl::Dialect;
use penstock_security::{Dialer, SecuredChannel};

use crate::{Error, Result};

const CLOSED: &str = "it closed the connection";

/// Connects, and blocks until the TLS handshake and SASL authentication are done. The broker's
/// certificate must be valid for `name`.
pub fn dial(
    address: &Endpoint,
    name: &str,
    dialer: &Dialer,
    timeout: Duration,
) -> Result<SecuredChannel> {
    connect(address, timeout)
        .and_then(|socket| dialer.secure(socket, name, Dialect::Broker, timeout))
        .map_err(|cause| connection_error(address, &cause))
}

/// Tries each address of the host. If all fail, returns the last error.
fn connect(address: &Endpoint, timeout: Duration) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("the host has no address");
    for candidate in (address.host.as_str(), address.port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&candidate, timeout) {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

pub(super) fn connection_error(address: &Endpoint, cause: &io::Error) -> Error {
    let cause = match cause.kind() {
        // A permission error from the kernel, as caused by a firewall, is a network error.
        ErrorKind::PermissionDenied if cause.raw_os_error().is_none() => {
            return Error::Denied { address: address.clone(), cause: cause.to_string() };
        }
        ErrorKind::WouldBlock | ErrorKind::TimedOut => "timed out".into(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => CLOSED.into(),
        ErrorKind::ConnectionRefused => "connection refused".into(),
        _ => cause.to_string(),
    };
    Error::Network { address: address.clone(), cause }
}

/// Adds a hint to a closed connection, which is how a listener treats a client that lacks TLS or
/// SASL.
pub(super) fn explain_first_failure(mut error: Error, dialer: &Dialer) -> Error {
    let wanted = match (dialer.has_tls(), dialer.has_sasl()) {
        (false, false) => "TLS or SASL",
        (false, true) => "TLS",
        (true, false) => "SASL",
        (true, true) => return error,
    };
    let all = match &mut error {
        Error::Several(all) => &mut all[..],
        one => std::slice::from_mut(one),
    };
    let closed = all.iter_mut().rev().find_map(|error| match error {
        Error::Network { cause, .. } if cause == CLOSED => Some(cause),
        _ => None,
    });
    if let Some(cause) = closed {
        *cause += &format!(
            ". If the listener wants {wanted}, set security.protocol in a --command-config file"
        );
    }
    error
}
