//! SASL PLAIN (RFC 4616) and SCRAM (RFC 5802), as Kafka implements them: passwords are not
//! normalised, and there is no channel binding.

mod authenticator;
mod client;
pub mod controller;
pub mod scram;
mod server;
#[cfg(test)]
mod tests;

pub use authenticator::Authenticator;
pub use client::Dialect;
pub(crate) use client::authenticate;
pub use server::{PasswordCheck, Realm, SaslStep};
