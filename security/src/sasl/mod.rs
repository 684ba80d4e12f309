//! SASL PLAIN (RFC 4616), SCRAM (RFC 5802) and OAUTHBEARER (RFC 7628), as Kafka implements them:
//! passwords are not normalised, and there is no channel binding.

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
pub use server::{Check, Realm, SaslStep};
