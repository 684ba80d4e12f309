//! SASL PLAIN (RFC 4616) and SCRAM (RFC 5802), as Kafka speaks them: passwords are taken as they
//! are, and there is no channel binding.

mod authenticator;
mod client;
pub mod controller;
pub mod scram;
mod server;
#[cfg(test)]
mod tests;

pub use authenticator::Authenticator;
pub use client::Dialect;
pub(crate) use client::log_in;
pub use server::{PasswordCheck, Realm, SaslStep};
