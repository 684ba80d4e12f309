//! When the certificates of a key store and a trust store expire.

use penstock_config::{Store, Tls};
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::store;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Expiry {
    /// `keystore` or `truststore`.
    pub store: &'static str,
    /// The store's file, or the setting that has its PEM text.
    pub location: String,
    pub subject: String,
    /// The serial number in hex, as OpenSSL prints it.
    pub serial: String,
    /// The end of the validity period, in seconds since 1970.
    pub not_after_seconds: i64,
}

/// The expiry of each certificate in the key store's chain and in the trust store. The system's
/// certificate authorities are left out, and so is a store that does not load.
pub fn expiries(tls: &Tls) -> Vec<Expiry> {
    let chain = store::identity(tls).map(|identity| identity.cert);
    let trusted = tls.truststore.is_set().then(|| store::trusted(&tls.truststore).ok()).flatten();
    let own = chain.iter().flatten().map(|der| expiry("keystore", &tls.keystore, der));
    let others = trusted.iter().flatten().map(|der| expiry("truststore", &tls.truststore, der));
    own.chain(others).flatten().collect()
}

fn expiry(kind: &'static str, store: &Store, der: &CertificateDer) -> Option<Expiry> {
    let (_, certificate) = X509Certificate::from_der(der).ok()?;
    let serial = certificate.serial.to_bytes_be();
    Some(Expiry {
        store: kind,
        location: store
            .location
            .as_ref()
            .map_or(store.setting.into(), |it| it.display().to_string()),
        subject: certificate.subject().to_string(),
        serial: serial.iter().map(|byte| format!("{byte:02X}")).collect(),
        not_after_seconds: certificate.validity().not_after.timestamp(),
    })
}
