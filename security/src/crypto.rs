//! The cryptography provider that every TLS configuration starts from.

use rustls::crypto::CryptoProvider;

pub fn ring_provider() -> CryptoProvider {
    // rustls's other provider would add post-quantum key exchange, but also minutes to every build.
    #[allow(deprecated)]
    rustls::crypto::ring::default_provider()
}
