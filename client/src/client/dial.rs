//! Opens and secures a socket, and says why that or its later use failed.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use penstock_core::Endpoint;
use penstock_security::sasl::Dialect;
use penstock_security::{Dialer, Greeted};

use crate::{Error, Result};

const CLOSED: &str = "it closed the connection";

/// Blocks until TLS and the login are done. The broker's certificate must be for `name`.
pub fn dial(
    address: &Endpoint,
    name: &str,
    dialer: &Dialer,
    patience: Duration,
) -> Result<Greeted> {
    connect(address, patience)
        .and_then(|socket| dialer.greet(socket, name, Dialect::Broker, patience))
        .map_err(|cause| lost(address, &cause))
}

/// Tries each address of the host. Of their errors, the last is given.
fn connect(address: &Endpoint, patience: Duration) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("the host has no address");
    for candidate in (address.host.as_str(), address.port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&candidate, patience) {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

pub(super) fn lost(address: &Endpoint, cause: &io::Error) -> Error {
    let cause = match cause.kind() {
        // The kernel's own refusals, as by a firewall, are faults of the network.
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

/// A listener that wants more than a new client offers just hangs up on it.
pub(super) fn explain_first_failure(mut error: Error, dialer: &Dialer) -> Error {
    let wanted = match (dialer.has_tls(), dialer.has_login()) {
        (false, false) => "TLS or a SASL login",
        (false, true) => "TLS",
        (true, false) => "a SASL login",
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
