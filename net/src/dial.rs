//! Connects to another node. Name resolution and authentication block, so each dial has a thread.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(3);
const STACK_BYTES: usize = 512 << 10;

/// The error is `ConnectionRefused` only if every address of the host refused.
pub(crate) fn dial(
    host: String,
    port: u16,
    handshake: Option<Handshake>,
    done: impl FnOnce(io::Result<Dialled>) + Send + 'static,
) -> io::Result<()> {
    let thread = std::thread::Builder::new().name("dial".into()).stack_size(STACK_BYTES);
    let handshake = handshake.unwrap_or(Box::new(|socket| Ok((socket, None))));
    thread.spawn(move || done(connect(&host, port).and_then(handshake))).map(drop)
}

fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut failure: Option<io::Error> = None;
    for address in (host, port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, TIMEOUT) {
            // Dialling a free local port can be given that very port, and so reach itself.
            Ok(socket) if socket.local_addr()? == address => {
                socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
            }
            Ok(socket) => return socket.set_nodelay(true).map(|()| socket),
            Err(error) => {
                let refused = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
                failure = failure.filter(|earlier| !refused(earlier)).or(Some(error));
            }
        }
    }
    Err(failure.unwrap_or_else(|| io::Error::other("no address answers")))
}

/// The TLS and SASL handshake. It runs on the dialling thread, while the socket still blocks.
pub type Handshake = Box<dyn FnOnce(TcpStream) -> io::Result<Dialled> + Send>;
pub type Dialled = (TcpStream, Option<rustls::Connection>);
