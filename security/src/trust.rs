//! Verifies a peer's certificate as Java does: the certificate must be in the trust store, or have
//! a path to a CA in the store. A certificate in the store that is not a CA validates only itself.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use penstock_config::{ClientAuth, Tls};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, TrustAnchor, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::prelude::{ASN1Time, FromDer, X509Certificate, X509Version};

use crate::leaf::{Leaf, OverOriginal, common_name_host};
use crate::p521::ALGORITHMS;

#[derive(Debug)]
pub(crate) struct TrustVerifier {
    certificates: Vec<CertificateDer<'static>>,
    authorities: Vec<TrustAnchor<'static>>,
    /// The issuer names sent to mTLS clients, which present only a certificate from one of these
    /// issuers.
    hints: Vec<DistinguishedName>,
    requires_client: bool,
    verifies_host: bool,
}

/// Whether a certificate is a CA. Version 1 has no CA flag, so a self-issued version 1 certificate
/// counts as one.
fn is_authority(certificate: &X509Certificate) -> bool {
    let may_sign =
        certificate.key_usage().is_ok_and(|it| it.is_none_or(|it| it.value.key_cert_sign()));
    match certificate.version() {
        X509Version::V1 => certificate.subject().as_raw() == certificate.issuer().as_raw(),
        _ => certificate.is_ca() && may_sign,
    }
}

fn parse<'a>(certificate: &'a [u8]) -> Result<X509Certificate<'a>, CertificateError> {
    X509Certificate::from_der(certificate).map(|it| it.1).or(Err(CertificateError::BadEncoding))
}

fn leaf(certificate: &[u8], host: Option<&str>) -> Result<Leaf, CertificateError> {
    Leaf::new(certificate, host).ok_or(CertificateError::BadEncoding)
}

impl TrustVerifier {
    /// Reads the trust store.
    pub fn new(tls: &Tls) -> Result<Arc<Self>, String> {
        let certificates = crate::store::trusted(&tls.truststore)?;
        let (mut authorities, mut hints) = (Vec::new(), BTreeSet::new());
        for (der, certificate) in certificates.iter().filter_map(|it| Some((it, parse(it).ok()?))) {
            let is_authority = is_authority(&certificate);
            let anchor = webpki::anchor_from_trusted_cert(der).ok().filter(|_| is_authority);
            authorities.extend(anchor.map(|anchor| anchor.to_owned()));
            let hint = if is_authority { certificate.subject() } else { certificate.issuer() };
            hints.insert(hint.as_raw().to_vec());
        }
        Ok(Arc::new(Self {
            hints: hints.into_iter().map(Into::into).collect(),
            certificates,
            authorities,
            requires_client: tls.client_auth == ClientAuth::Required,
            verifies_host: tls.verifies_host,
        }))
    }

    fn is_in_store(&self, certificate: &CertificateDer) -> bool {
        self.certificates.iter().any(|trusted| trusted[..] == certificate[..])
    }

    fn verify(
        &self,
        (own, leaf): (&CertificateDer, &Leaf),
        issuers: &[CertificateDer],
        usage: KeyUsage,
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        if self.is_in_store(own) {
            return check_validity(&parse(own)?, now);
        }
        let algorithms: Vec<_> =
            ALGORITHMS.all.iter().map(|&algorithm| OverOriginal { leaf, algorithm }).collect();
        let algorithms: Vec<_> =
            algorithms.iter().map(|it| it as &dyn SignatureVerificationAlgorithm).collect();
        let copy = EndEntityCert::try_from(&leaf.copy).map_err(path_error)?;
        // webpki does not look at an issuer's key usage.
        let may_issue = |issuer: &&CertificateDer| parse(issuer).is_ok_and(|it| is_authority(&it));
        let issuers: Vec<_> = issuers.iter().filter(may_issue).cloned().collect();
        copy.verify_for_usage(&algorithms, &self.authorities, &issuers, now, usage, None, None)
            .map(drop)
            .map_err(path_error)
    }
}

fn check_validity(certificate: &X509Certificate, time: UnixTime) -> Result<(), CertificateError> {
    let unix = |at: ASN1Time| {
        UnixTime::since_unix_epoch(Duration::from_secs(at.timestamp().max(0) as u64))
    };
    let validity = certificate.validity();
    match (unix(validity.not_before), unix(validity.not_after)) {
        (not_before, _) if time < not_before => {
            Err(CertificateError::NotValidYetContext { time, not_before })
        }
        (_, not_after) if time > not_after => {
            Err(CertificateError::ExpiredContext { time, not_after })
        }
        _ => Ok(()),
    }
}

/// Converts webpki's error. The variant decides which TLS alert the peer is sent.
fn path_error(error: webpki::Error) -> CertificateError {
    use webpki::Error::*;
    match error {
        BadDer | BadDerTime | TrailingData(_) => CertificateError::BadEncoding,
        CertNotValidYet { time, not_before } => {
            CertificateError::NotValidYetContext { time, not_before }
        }
        CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
        UnknownIssuer => CertificateError::UnknownIssuer,
        InvalidSignatureForPublicKey => CertificateError::BadSignature,
        RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
        other => CertificateError::Other(OtherError(Arc::new(other))),
    }
}

/// Both of rustls's verifier traits have these methods.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            own: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, &leaf(own, None)?.copy, signature, &ALGORITHMS)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            own: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, &leaf(own, None)?.copy, signature, &ALGORITHMS)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            ALGORITHMS.supported_schemes()
        }
    };
}

impl ServerCertVerifier for TrustVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        issuers: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let is_named = self.verifies_host && matches!(name, ServerName::DnsName(_));
        let leaf = leaf(own, common_name_host(own).filter(|_| is_named).as_deref())?;
        self.verify((own, &leaf), issuers, KeyUsage::server_auth(), now)?;
        if self.verifies_host {
            verify_server_name(&ParsedCertificate::try_from(&leaf.copy)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    handshake_signatures!();
}

impl ClientCertVerifier for TrustVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.requires_client
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer,
        issuers: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify((own, &leaf(own, None)?), issuers, KeyUsage::client_auth(), now)?;
        // A client authenticates by signing, so its key usage must allow that. webpki does not
        // check this.
        let certificate = parse(own)?;
        let usage = certificate.key_usage();
        let may_sign = usage.is_ok_and(|it| it.is_none_or(|it| it.value.digital_signature()));
        match may_sign || self.is_in_store(own) {
            true => Ok(ClientCertVerified::assertion()),
            false => Err(CertificateError::InvalidPurpose.into()),
        }
    }

    handshake_signatures!();
}
