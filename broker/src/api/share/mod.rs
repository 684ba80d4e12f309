//! ShareFetch and ShareAcknowledge (KIP-932). Both belong to a share session, which its connection
//! keeps. The APIs that a share group's coordinator serves are with those of the other groups.

mod fetch;
mod request;
mod response;
mod session;

pub(crate) use fetch::ShareFetches;
pub(crate) use session::ShareSession;
