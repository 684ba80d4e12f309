//! How a connection comes in, and what it may do until it has shown who it is.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use super::{ConnectionId, Event, Reactor};

/// The default is a trusted connection in plaintext.
#[derive(Default)]
pub struct ConnectionOptions {
    pub tls: Option<rustls::Connection>,
    pub probation: Option<PreAuthLimits>,
    /// Dropped when the connection is.
    pub keepsake: Option<Arc<()>>,
}

/// Lasts until [`Reactor::trust`].
#[derive(Clone, Copy)]
pub struct PreAuthLimits {
    pub max_frame_bytes: usize,
    /// Then it is closed.
    pub patience: Duration,
}

/// Runs on the dialling thread, with the socket still blocking.
pub type Handshake = Box<dyn FnOnce(TcpStream) -> io::Result<Dialled> + Send>;
pub type Dialled = (TcpStream, Option<rustls::Connection>);

impl<F> Reactor<F> {
    pub fn trust(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.probation = None;
        }
    }

    /// No frame is read in the turn that ends it, so the caller hears of that first.
    pub(super) fn shake_hands(&mut self, id: ConnectionId) {
        let connection = self.connections.get_mut(&id).expect("it was just looked at");
        let tls = connection.tls.as_mut().expect("only TLS has a handshake");
        match tls.shake_hands(&connection.socket, &mut self.scratch) {
            Ok(may_have_more) => connection.readable = may_have_more,
            Err(cause) => connection.fault = Some(cause),
        }
        if !tls.is_handshaking() && connection.fault.is_none() {
            self.events.push_back(Event::Secured(id, tls.certificate()));
        }
    }
}
