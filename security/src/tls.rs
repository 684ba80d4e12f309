//! Builds rustls configurations from Kafka's `ssl.` settings, and reads the stores that they name.

use std::sync::Arc;

use penstock_config::{ClientAuth, Tls};
use rustls::crypto::CryptoProvider;
use rustls::server::NoServerSessionStorage;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, Error, ServerConfig, SupportedCipherSuite, SupportedProtocolVersion};

use crate::crypto::ring_provider;
pub use crate::error::explain;
use crate::store;
use crate::trust::TrustVerifier;

fn provider(tls: &Tls) -> Arc<CryptoProvider> {
    let mut provider = ring_provider();
    let is_listed = |suite: &SupportedCipherSuite| {
        tls.suites.contains(&format!("{:?}", suite.suite()).replace("TLS13_", "TLS_"))
    };
    provider.cipher_suites.retain(|suite| tls.suites.is_empty() || is_listed(suite));
    Arc::new(provider)
}

fn versions(tls: &Tls) -> Vec<&'static SupportedProtocolVersion> {
    let all = [("TLSv1.3", &rustls::version::TLS13), ("TLSv1.2", &rustls::version::TLS12)];
    let is_listed = |name| tls.protocols.is_empty() || tls.protocols.iter().any(|it| it == name);
    all.into_iter().filter(|one| is_listed(one.0)).map(|one| one.1).collect()
}

fn no_overlap(_: Error) -> String {
    "ssl.enabled.protocols and ssl.cipher.suites leave no usable cipher suite. Penstock has TLSv1.3, and \
     TLSv1.2 with ECDHE and AES-GCM or ChaCha20"
        .into()
}

pub fn server(tls: &Tls) -> Result<Arc<ServerConfig>, String> {
    let builder = ServerConfig::builder_with_provider(provider(tls));
    let builder = builder.with_protocol_versions(&versions(tls)).map_err(no_overlap)?;
    let builder = match tls.client_auth {
        ClientAuth::None => builder.with_no_client_auth(),
        _ => builder.with_client_cert_verifier(TrustVerifier::new(tls)?),
    };
    let mut config =
        builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(store::identity(tls)?)));
    // A resumed session would skip certificate verification, and the session cache would be a
    // shared lock.
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok(Arc::new(config))
}

pub(crate) fn client(tls: &Tls) -> Result<Arc<ClientConfig>, String> {
    let builder = ClientConfig::builder_with_provider(provider(tls));
    let builder = builder.with_protocol_versions(&versions(tls)).map_err(no_overlap)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(TrustVerifier::new(tls)?);
    let mut config = if tls.keystore.is_set() {
        builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(store::identity(tls)?)))
    } else {
        builder.with_no_client_auth()
    };
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}
