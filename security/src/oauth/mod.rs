//! OAuth for SASL/OAUTHBEARER (RFC 7628): a listener checks JSON Web Tokens against the identity
//! provider's keys, and a client gets its token by client credentials.

mod key_set;
mod signatures;
mod token_source;
mod validator;
mod web;

pub(crate) use token_source::TokenSource;
pub(crate) use validator::Verdict;
pub use validator::{TokenCheck, TokenValidator};
pub use web::http_agent;
