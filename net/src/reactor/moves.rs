//! Moves a connection to another thread's reactor, with its unread and unsent bytes.

use std::os::fd::AsFd;

use bytes::Bytes;

use super::{CONNECTION, Connection, ConnectionId, Reactor};
use crate::tls::PIECE_BYTES;
use crate::{Chunk, CloseCause};

/// A connection between two reactors. Dropping it closes the socket.
pub struct Detached<F>(Connection<F>);

impl<F> Reactor<F> {
    /// Returns `None` if the connection has ended.
    pub fn detach(&mut self, id: ConnectionId) -> Option<Detached<F>> {
        let connection = self.connections.remove(&id)?;
        self.memory.forget(id, &connection);
        self.driver.unwatch(connection.socket.as_fd(), CONNECTION | id.0);
        Some(Detached(connection))
    }

    pub fn attach(&mut self, id: ConnectionId, Detached(mut connection): Detached<F>) {
        if let Err(cause) = connection.inbound.change_pool(&mut self.pool) {
            connection.fault = Some(cause);
        }
        if connection.tls.is_some() {
            self.scratch.resize(PIECE_BYTES, 0);
        }
        // A new watch reports a socket that is ready already, so no event is lost on the way.
        if let Err(error) = self.watch(id, &connection.socket) {
            connection.fault = Some(CloseCause::Io(error));
        }
        (connection.in_reading, connection.in_flushing) = (false, false);
        self.memory.take_on(&connection);
        self.connections.insert(id, connection);
        self.send(id, Chunk::Memory(Bytes::new()));
    }
}
