//! A connection that a node keeps to a peer, and dials again when it is lost. Followers, the RPC
//! channel and the control plane each keep their links in this state machine.

use crate::Millis;

/// `Id` names one connection.
#[derive(Debug)]
pub struct PeerLink<Id> {
    connection: Option<Id>,
    /// Set once the connection is established, to when it should be replaced by a new one.
    renewal_ms: Option<Millis>,
    failures: u32,
    redial_ms: Millis,
}

impl<Id> Default for PeerLink<Id> {
    fn default() -> Self {
        Self { connection: None, renewal_ms: None, failures: 0, redial_ms: 0 }
    }
}

impl<Id: Copy> PeerLink<Id> {
    /// The present connection, which may still be connecting.
    pub fn connection(&self) -> Option<Id> {
        self.connection
    }

    /// The present connection, if frames may be sent on it.
    pub fn established(&self) -> Option<Id> {
        self.renewal_ms.and(self.connection)
    }

    /// When to dial, if there is no connection.
    pub fn next_dial_ms(&self) -> Option<Millis> {
        self.connection.is_none().then_some(self.redial_ms)
    }

    pub fn is_dial_due(&self, now_ms: Millis) -> bool {
        self.next_dial_ms().is_some_and(|due| due <= now_ms)
    }

    pub fn is_renewal_due(&self, now_ms: Millis) -> bool {
        self.renewal_ms.is_some_and(|due| due <= now_ms)
    }

    /// How often the link has failed since it last worked.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn dialled(&mut self, connection: Id) {
        (self.connection, self.renewal_ms) = (Some(connection), None);
    }

    pub fn connected(&mut self, renewal_ms: Millis) {
        self.renewal_ms = Some(renewal_ms);
    }

    /// The peer has answered properly, so the next failure counts as the first.
    pub fn succeeded(&mut self) {
        self.failures = 0;
    }

    /// Cuts short the wait before the next dial.
    pub fn redial_at(&mut self, now_ms: Millis) {
        self.redial_ms = now_ms;
    }

    /// Gives up the connection, and returns it for the caller to close.
    pub fn close(&mut self) -> Option<Id> {
        self.renewal_ms = None;
        self.connection.take()
    }

    /// Gives up the connection after a failure. `backoff_ms` turns the number of failures in a row
    /// into the wait before the next dial.
    pub fn fail(&mut self, now_ms: Millis, backoff_ms: impl FnOnce(u32) -> Millis) -> Option<Id> {
        self.failures = self.failures.saturating_add(1);
        self.redial_ms = now_ms + backoff_ms(self.failures);
        self.close()
    }
}
