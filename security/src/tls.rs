//! Turns Kafka's `ssl.` settings into rustls configurations. Building one reads its files.

use std::sync::Arc;

use penstock_core::settings::{ClientAuth, Tls};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, Error, ServerConfig,
    SignatureScheme, SupportedCipherSuite, SupportedProtocolVersion,
};

use crate::store;

fn provider(tls: &Tls) -> Arc<CryptoProvider> {
    // The other provider adds post-quantum key exchange, and minutes to every build.
    #[allow(deprecated)]
    let mut provider = rustls::crypto::ring::default_provider();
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
    "ssl.enabled.protocols and ssl.cipher.suites leave nothing to speak. Penstock has TLSv1.3, and \
     TLSv1.2 with ECDHE and AES-GCM or ChaCha20"
        .into()
}

pub fn server(tls: &Tls) -> Result<Arc<ServerConfig>, String> {
    let provider = provider(tls);
    let builder = ServerConfig::builder_with_provider(provider.clone());
    let builder = builder.with_protocol_versions(&versions(tls)).map_err(no_overlap)?;
    let builder = if tls.client_auth == ClientAuth::None {
        builder.with_no_client_auth()
    } else {
        let roots = store::roots(&tls.truststore)?.into();
        let mut verifier = WebPkiClientVerifier::builder_with_provider(roots, provider);
        if tls.client_auth == ClientAuth::Requested {
            verifier = verifier.allow_unauthenticated();
        }
        builder.with_client_cert_verifier(verifier.build().map_err(|error| error.to_string())?)
    };
    let (chain, key) = store::identity(tls)?;
    let mut config = builder
        .with_single_cert(chain, key)
        .map_err(|error| store::unusable_identity(tls, &error))?;
    // A resumed session would skip the check of a certificate, and its cache would be a shared lock.
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok(Arc::new(config))
}

pub(crate) fn client(tls: &Tls) -> Result<Arc<ClientConfig>, String> {
    let provider = provider(tls);
    let verifier = WebPkiServerVerifier::builder_with_provider(
        store::roots(&tls.truststore)?.into(),
        provider.clone(),
    );
    let verifier = verifier.build().map_err(|error| error.to_string())?;
    let builder = ClientConfig::builder_with_provider(provider);
    let builder = builder.with_protocol_versions(&versions(tls)).map_err(no_overlap)?;
    let builder = match tls.verifies_host {
        true => builder.with_webpki_verifier(verifier),
        false => builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyHost(verifier))),
    };
    let mut config = if tls.keystore.is_set() {
        let (chain, key) = store::identity(tls)?;
        builder
            .with_client_auth_cert(chain, key)
            .map_err(|error| store::unusable_identity(tls, &error))?
    } else {
        builder.with_no_client_auth()
    };
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}

/// What went wrong, in words that say where to look.
pub fn explain(error: &Error) -> String {
    use AlertDescription as Alert;
    let detail = error.to_string();
    let hint = match error {
        Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => "its certificate is not from an authority in the trust store",
        Error::InvalidMessage(_) => {
            "it does not speak TLS here; check security.protocol on both sides"
        }
        Error::NoCertificatesPresented => {
            "it showed no certificate, and ssl.client.auth requires one"
        }
        Error::AlertReceived(Alert::CertificateRequired) => {
            "it requires a certificate; set ssl.keystore.location"
        }
        Error::AlertReceived(Alert::HandshakeFailure) => {
            "it requires a certificate (ssl.keystore.location), or has no cipher suite of ours"
        }
        Error::AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            "it does not trust the authority of our certificate"
        }
        Error::AlertReceived(Alert::CertificateExpired) => {
            "it finds that our certificate has expired"
        }
        Error::InconsistentKeys(_) => "the key is not the first certificate's",
        _ if detail.contains("UnsupportedCertVersion") => {
            "the certificate is X.509 version 1; issue it again with a subjectAltName"
        }
        _ if detail.contains("CaUsedAsEndEntity") => {
            "the certificate is an authority's; issue one from it, with CA:FALSE"
        }
        _ => return detail,
    };
    format!("{hint} ({detail})")
}

/// Checks all but the name in a server's certificate, which is the last thing checked.
#[derive(Debug)]
struct AnyHost(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyHost {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        issuers: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        match self.0.verify_server_cert(own, issuers, name, ocsp, now) {
            Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
