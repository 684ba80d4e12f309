//! Why a connection has ended.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum CloseCause {
    #[error("the peer closed it")]
    Hangup,
    #[error("{0}")]
    Io(io::Error),
    #[error("it announced a frame of {size} bytes, and the limit is {limit}")]
    Oversized { size: usize, limit: usize },
    #[error("it was idle for too long")]
    Idle,
    #[error("it stalled while holding memory or files that other connections needed")]
    Stalled,
    #[error("{0}")]
    Tls(rustls::Error),
    #[error("it did not finish its handshake or its authentication in time")]
    AuthTimeout,
}
