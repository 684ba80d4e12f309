//! What a broker and the owner of its sockets tell each other about a connection.

/// Names a connection on one thread. An id is below 2^62, and is never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// Whether a broker will take a connection's next frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadInterest {
    /// No request is in progress, so a small one is read even when memory is short.
    Idle,
    Busy,
    /// A long poll is in progress. Its response is no reason to keep a half-closed connection.
    Polling,
    /// The connection is not read until it is resumed, or until something is sent on it.
    Muted,
}
