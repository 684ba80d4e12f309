//! Rewrites a peer's leaf certificate into a form that webpki accepts.
//!
//! Java and OpenSSL accept three kinds of leaf that webpki rejects: X.509 version 1, one marked
//! `CA:TRUE`, and one that names its host only in its common name. So webpki makes every check on a
//! copy that is version 3, has no basic constraints and lists that name. Only the issuer's
//! signature is checked against the original bytes.

use pkcs8::der::asn1::{Any, ObjectIdentifier};
use pkcs8::der::{self, Decode, Encode, Tag, TagNumber, Tagged};
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, DnsName, InvalidSignature, SignatureVerificationAlgorithm,
};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

const BASIC_CONSTRAINTS: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.19");
const SUBJECT_ALT_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.17");
const VERSION: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(0) };
const EXTENSIONS: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(3) };
const DNS_NAME: Tag = Tag::ContextSpecific { constructed: false, number: TagNumber(2) };
/// X.509 encodes version 3 as the number 2.
const VERSION_3: u8 = 2;

#[derive(Debug)]
pub(crate) struct Leaf {
    pub copy: CertificateDer<'static>,
    /// The signed part (`tbsCertificate`) of the original certificate, and of the copy.
    signed: Vec<u8>,
    signed_in_copy: Vec<u8>,
}

impl Leaf {
    /// Makes the copy, with `host` added to its names. Returns `None` if the certificate is
    /// malformed.
    pub fn new(certificate: &[u8], host: Option<&str>) -> Option<Self> {
        let mut parts = Vec::<Any>::from_der(certificate).ok()?;
        let signed = parts.first()?.to_der().ok()?;
        let signed_in_copy = rewritten(&signed, host).ok()?;
        parts[0] = Any::from_der(&signed_in_copy).ok()?;
        Some(Self { copy: parts.to_der().ok()?.into(), signed, signed_in_copy })
    }
}

/// The certificate's common name as a host name. It counts only if the certificate lists no DNS
/// name.
pub(crate) fn common_name_host(certificate: &[u8]) -> Option<String> {
    let (_, certificate) = X509Certificate::from_der(certificate).ok()?;
    let listed = certificate.subject_alternative_name().ok()?;
    let mut listed = listed.iter().flat_map(|extension| &extension.value.general_names);
    let name = crate::principal::text(certificate.subject().iter_common_name().last()?)?;
    let is_host = DnsName::try_from(name.strip_prefix("*.").unwrap_or(&name)).is_ok();
    (is_host && !listed.any(|it| matches!(it, GeneralName::DNSName(_)))).then_some(name)
}

fn rewritten(signed: &[u8], host: Option<&str>) -> der::Result<Vec<u8>> {
    let mut fields = Vec::<Any>::from_der(signed)?;
    if fields.first().is_some_and(|field| field.tag() == VERSION) {
        fields.remove(0);
    }
    fields.insert(0, Any::new(VERSION, VERSION_3.to_der()?)?);
    // Each extension is a sequence of its id, an optional critical flag, and its value.
    let mut extensions = match fields.pop_if(|field| field.tag() == EXTENSIONS) {
        Some(field) => Vec::<Vec<Any>>::from_der(field.value())?,
        None => Vec::new(),
    };
    let is = |extension: &[Any], id: ObjectIdentifier| {
        extension.first().is_some_and(|first| first.value() == id.as_bytes())
    };
    extensions.retain(|extension| !is(extension, BASIC_CONSTRAINTS));
    if let Some(host) = host {
        let listed = extensions.extract_if(.., |it| is(it, SUBJECT_ALT_NAME)).next();
        let listed = listed.and_then(|mut extension| extension.pop());
        let mut names = listed.map_or(Ok(Vec::new()), |it| Vec::<Any>::from_der(it.value()))?;
        names.push(Any::new(DNS_NAME, host.as_bytes())?);
        let value = Any::new(Tag::OctetString, names.to_der()?)?;
        extensions.push(vec![Any::encode_from(&SUBJECT_ALT_NAME)?, value]);
    }
    if !extensions.is_empty() {
        fields.push(Any::new(EXTENSIONS, extensions.to_der()?)?);
    }
    fields.to_der()
}

/// An algorithm that checks the copy's signature against the original bytes.
#[derive(Debug)]
pub(crate) struct OverOriginal<'a> {
    pub leaf: &'a Leaf,
    pub algorithm: &'a dyn SignatureVerificationAlgorithm,
}

impl SignatureVerificationAlgorithm for OverOriginal<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        // An intermediate certificate with the copy's bytes gains nothing: the copy has no basic
        // constraints, so it cannot be a CA.
        let Leaf { signed, signed_in_copy, .. } = self.leaf;
        let message = if message == signed_in_copy { signed } else { message };
        self.algorithm.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}
