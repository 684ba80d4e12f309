//! Hands frames to the caller as fast as it wants them, one read per connection per turn.

use bytes::Bytes;

use super::{CloseCause, ConnectionId, Reactor, ReadInterest};

/// A connection is not read while this much of its output is unsent.
const BACKLOG_BYTES: usize = 64 << 10;

enum Step {
    Frame(Bytes),
    /// A read was made, which may have completed frames.
    Read,
    /// More may be read next turn.
    Later,
    /// Something else must happen first.
    Done,
}

impl<F> Reactor<F> {
    /// Reads a connection again after it was [`ReadInterest::Muted`].
    pub fn resume(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let has_input = connection.readable
            || connection.fault.is_some()
            || !connection.inbound.frames.is_empty();
        if has_input && !std::mem::replace(&mut connection.in_reading, true) {
            self.reading.push_back(id);
        }
    }

    /// While reading is paused no socket is read, which is backpressure on every peer.
    pub fn pause_reading(&mut self, paused: bool) {
        self.paused = paused;
    }

    /// This turn's next frame, without its length prefix. Call until it returns `None`.
    pub fn next_frame(
        &mut self,
        mut interest: impl FnMut(ConnectionId) -> ReadInterest,
    ) -> Option<(ConnectionId, Bytes)> {
        while self.reads_left > 0 && !self.paused {
            let id = self.reading[0];
            let again = match self.step(id, interest(id)) {
                Step::Frame(frame) => return Some((id, frame)),
                Step::Read => continue,
                Step::Later => true,
                Step::Done => false,
            };
            (self.reads_left, self.has_read) = (self.reads_left - 1, false);
            self.reading.pop_front();
            if again {
                self.reading.push_back(id);
            } else if let Some(connection) = self.connections.get_mut(&id) {
                connection.in_reading = false;
            }
        }
        None
    }

    /// The start of the turn in which the last frame given out was read.
    pub fn frame_read_at(&self) -> std::time::Instant {
        self.frame_read_at
    }

    fn step(&mut self, id: ConnectionId, interest: ReadInterest) -> Step {
        let Some(connection) = self.connections.get_mut(&id) else { return Step::Done };
        let backed_up = connection.outbound.unsent_bytes > BACKLOG_BYTES && !connection.is_outbound;
        if interest == ReadInterest::Muted || backed_up || connection.closing {
            return Step::Done;
        }
        if let Some(frame) = connection.inbound.frames.pop_front() {
            self.frame_read_at = connection.read_at;
            return Step::Frame(frame);
        }
        // Requests that precede the end of input or an oversized frame get their responses.
        let owes_answers = interest == ReadInterest::Busy
            || connection.outbound.unsent_bytes > 0
            || connection.has_tls_output();
        match connection.fault.take() {
            Some(cause @ (CloseCause::Oversized { .. } | CloseCause::Hangup)) if owes_answers => {
                connection.fault = Some(cause);
                return Step::Done;
            }
            Some(cause) => {
                self.remove(id, cause);
                return Step::Done;
            }
            None if !connection.readable => return Step::Done,
            None if self.has_read => return Step::Later,
            None => {}
        }
        let has_tls = connection.tls.is_some();
        if connection.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
            self.continue_handshake(id);
        } else {
            let Some(target) = self.allowance(id, interest) else { return Step::Done };
            self.read(id, target);
        }
        self.has_read = true;
        if has_tls && self.connections[&id].has_tls_output() {
            self.send(id, crate::Chunk::Memory(Bytes::new()));
        }
        Step::Read
    }

    fn read(&mut self, id: ConnectionId, target: usize) {
        let connection = self.connections.get_mut(&id).expect("it was just looked at");
        let limit =
            if connection.is_outbound { i32::MAX as usize } else { self.limits.max_frame_bytes };
        let limit = connection.pre_auth.map_or(limit, |it| it.0.max_frame_bytes.min(limit));
        let pool = if connection.is_outbound { &mut self.own_pool } else { &mut self.pool };
        let before = connection.budgeted_bytes();
        let tls = connection.tls.as_deref_mut().map(|tls| (tls, &mut self.scratch[..]));
        match connection.inbound.receive(&connection.socket, tls, pool, target, limit) {
            Ok(received) => {
                connection.readable = !received.drained || connection.hung_up;
                connection.activity.moved(received.bytes, self.now);
            }
            Err(cause) => connection.fault = Some(cause),
        }
        connection.read_at = self.now;
        self.memory.was_read(id, before, connection);
    }
}
