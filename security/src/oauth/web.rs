//! Requests to an identity provider.

use std::sync::Arc;
use std::time::Duration;

use penstock_config::Store;
use rustls::pki_types::CertificateDer;
use ureq::http::{Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The limit on a key set or a token response, far above any real one.
pub(super) const MAX_BYTES: u64 = 1 << 20;

/// A client that trusts this store, or the system's authorities if the store is not set.
pub(super) fn agent(truststore: &Store) -> Result<Agent, String> {
    let roots = match truststore.is_set() {
        true => crate::store::trusted(truststore)?,
        false => rustls_native_certs::load_native_certs().certs,
    };
    Ok(http_agent(&roots, TIMEOUT))
}

/// An HTTP client that uses no proxy, follows no redirect, and returns a response of any status.
pub fn http_agent(roots: &[CertificateDer], timeout: Duration) -> Agent {
    let roots = Vec::from_iter(roots.iter().map(|it| Certificate::from_der(it).to_owned()));
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(crate::ring_provider()))
        .root_certs(RootCerts::new_with_certs(&roots));
    let settings = Agent::config_builder().proxy(None).max_redirects(0).tls_config(tls.build());
    settings.timeout_global(Some(timeout)).http_status_as_error(false).build().new_agent()
}

pub(super) fn status_and_body(
    outcome: Result<Response<Body>, ureq::Error>,
) -> Result<(StatusCode, Vec<u8>), String> {
    let read = |mut response: Response<Body>| {
        Ok((response.status(), response.body_mut().with_config().limit(MAX_BYTES).read_to_vec()?))
    };
    outcome.and_then(read).map_err(|error| error.to_string())
}
