//! The cryptography provider that every TLS configuration starts from.

use rustls::crypto::CryptoProvider;

pub(crate) fn ring_provider() -> CryptoProvider {
    // The other provider adds post-quantum key exchange, and minutes to every build.
    #[allow(deprecated)]
    rustls::crypto::ring::default_provider()
}
