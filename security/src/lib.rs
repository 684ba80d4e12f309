//! Key stores, TLS settings and SASL mechanisms, for both ends of a connection, and the audit log.
//!
//! Errors are text for the operator, and never contain a password or a key.

pub mod audit;
mod channel;
mod crypto;
mod dialer;
mod error;
mod expiry;
mod jks;
mod leaf;
pub mod oauth;
mod p521;
mod principal;
pub mod sasl;
mod store;
pub mod tls;
mod trust;

pub use channel::Channel;
pub use crypto::ring_provider;
pub use dialer::{Dialer, SecuredChannel};
pub use expiry::{Expiry, expiries};
pub use principal::Mapper;
pub use store::{check_expiry, inline_stores};
