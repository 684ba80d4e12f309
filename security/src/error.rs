//! Explains TLS errors to an operator.

use rustls::{AlertDescription, CertificateError, Error};

/// Describes a TLS error, with a hint at the setting to check.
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
            "it presented no client certificate, and ssl.client.auth requires one"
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
        Error::InvalidCertificate(CertificateError::InvalidPurpose) => {
            "its certificate's keyUsage or extendedKeyUsage forbids this use"
        }
        _ => return detail,
    };
    format!("{hint} ({detail})")
}
