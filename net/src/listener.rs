//! Listening sockets. An accepted socket inherits their options.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use socket2::{Domain, Socket, Type};

#[derive(Clone, Copy, Debug)]
pub struct SocketOptions {
    /// `None` leaves the size to the kernel's autotuning.
    pub send_buffer_bytes: Option<usize>,
    pub receive_buffer_bytes: Option<usize>,
    pub backlog: i32,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}. {}", self.fix())]
pub struct ListenError {
    address: String,
    pub cause: io::Error,
}

impl ListenError {
    fn fix(&self) -> &'static str {
        match self.cause.kind() {
            io::ErrorKind::AddrInUse => {
                "Stop the process that has the port (`ss -ltnp` names it), or choose another port \
                 in `listeners`"
            }
            io::ErrorKind::PermissionDenied => "Choose a port above 1023 in `listeners`",
            _ => {
                "Name one of this host's own addresses in `listeners`, or none to take them all; \
                 the address that clients use goes in `advertised.listeners`"
            }
        }
    }
}

/// A socket that has its port, and refuses connections until it listens.
pub struct BoundSocket {
    socket: Socket,
    address: SocketAddr,
    backlog: i32,
}

impl BoundSocket {
    pub fn listen(self) -> Result<TcpListener, ListenError> {
        let failed = |cause| ListenError { address: self.address.to_string(), cause };
        self.socket.listen(self.backlog).map_err(failed)?;
        Ok(self.socket.into())
    }
}

pub fn listen(
    host: &str,
    port: u16,
    options: SocketOptions,
) -> Result<Vec<TcpListener>, ListenError> {
    bind(host, port, options)?.into_iter().map(BoundSocket::listen).collect()
}

/// Binds each of the host's addresses that this machine has. An empty host means every address.
pub fn bind(
    host: &str,
    port: u16,
    options: SocketOptions,
) -> Result<Vec<BoundSocket>, ListenError> {
    let failed = |cause| {
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        ListenError { address: format!("{host}:{port}"), cause }
    };
    let is_absent = |error: &io::Error| {
        matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT))
    };
    if host.is_empty() {
        return match bind_one((Ipv6Addr::UNSPECIFIED, port).into(), options) {
            Err(error) if is_absent(&error) => {
                bind_one((Ipv4Addr::UNSPECIFIED, port).into(), options)
            }
            other => other,
        }
        .map(|listener| vec![listener])
        .map_err(failed);
    }
    let mut addresses: Vec<_> = (host, port).to_socket_addrs().map_err(failed)?.collect();
    addresses.sort();
    addresses.dedup();
    let (mut listeners, mut absent) = (Vec::new(), io::Error::other("it has no address"));
    for address in addresses {
        match bind_one(address, options) {
            Ok(listener) => listeners.push(listener),
            Err(error) if is_absent(&error) => absent = error,
            Err(error) => return Err(failed(error)),
        }
    }
    if listeners.is_empty() { Err(failed(absent)) } else { Ok(listeners) }
}

fn bind_one(address: SocketAddr, options: SocketOptions) -> io::Result<BoundSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_keepalive(true)?;
    if let Some(bytes) = options.send_buffer_bytes {
        socket.set_send_buffer_size(bytes)?;
    }
    if let Some(bytes) = options.receive_buffer_bytes {
        socket.set_recv_buffer_size(bytes)?;
    }
    socket.bind(&address.into())?;
    Ok(BoundSocket { socket, address, backlog: options.backlog })
}
