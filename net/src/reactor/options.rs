//! A new connection's TLS, and its limits until it has authenticated.

use std::sync::Arc;
use std::time::Duration;

use super::{ConnectionId, Event, Reactor};

/// The default is a plaintext connection that needs no authentication.
#[derive(Default)]
pub struct ConnectionOptions {
    pub tls: Option<rustls::Connection>,
    pub pre_auth: Option<PreAuthLimits>,
    /// The permit is dropped when the connection ends.
    pub permit: Option<Arc<()>>,
}

/// Limits that last until [`Reactor::mark_authenticated`].
#[derive(Clone, Copy)]
pub struct PreAuthLimits {
    pub max_frame_bytes: usize,
    /// A connection that has not authenticated within this time is closed.
    pub timeout: Duration,
}

impl<F> Reactor<F> {
    pub fn mark_authenticated(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.pre_auth = None;
        }
    }

    /// Takes the next step of a TLS handshake. No frame is read in the turn that ends the
    /// handshake, so the caller gets [`Event::Secured`] first.
    pub(super) fn continue_handshake(&mut self, id: ConnectionId) {
        let connection = self.connections.get_mut(&id).expect("it was just looked at");
        let tls = connection.tls.as_mut().expect("only TLS has a handshake");
        match tls.continue_handshake(&connection.socket, &mut self.scratch) {
            Ok(may_have_more) => connection.readable = may_have_more,
            Err(cause) => connection.fault = Some(cause),
        }
        if !tls.is_handshaking() && connection.fault.is_none() {
            self.events.push_back(Event::Secured(id, tls.certificate()));
        }
    }
}
