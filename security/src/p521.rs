//! ECDSA on the curve P-521, which ring lacks. This code runs only in handshakes that use such a
//! key.

use std::sync::{Arc, LazyLock};

use p521::ecdsa::signature::Signer as _;
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{Signature, VerifyingKey};
use p521::pkcs8::DecodePrivateKey;
use p521::{SecretKey, ecdsa};
use ring::digest;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm,
    SubjectPublicKeyInfoDer, alg_id,
};
use rustls::sign::{Signer, SigningKey, public_key_to_spki};
use rustls::{Error, SignatureAlgorithm, SignatureScheme};

const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP521_SHA512;

type Algorithm = &'static dyn SignatureVerificationAlgorithm;

/// The signature algorithms of ring, followed by those for P-521.
pub(crate) static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(|| {
    static SHA256: Verification = Verification(&digest::SHA256, alg_id::ECDSA_SHA256);
    static SHA384: Verification = Verification(&digest::SHA384, alg_id::ECDSA_SHA384);
    static SHA512: Verification = Verification(&digest::SHA512, alg_id::ECDSA_SHA512);
    let of_ring = crate::crypto::ring_provider().signature_verification_algorithms;
    // TLS 1.3 takes only a scheme's first algorithm. In TLS 1.2 a scheme does not fix the curve.
    let extended = |(scheme, algorithms): (SignatureScheme, &[Algorithm])| {
        let more: &[Algorithm] = match scheme {
            SignatureScheme::ECDSA_NISTP256_SHA256 => &[&SHA256],
            SignatureScheme::ECDSA_NISTP384_SHA384 => &[&SHA384],
            SCHEME => &[&SHA512],
            _ => &[],
        };
        // The list is leaked once, into a table that lasts as long as the process.
        (scheme, &*[algorithms, more].concat().leak())
    };
    let mapping = of_ring.mapping.iter().copied().chain([(SCHEME, &[][..])]).map(extended);
    WebPkiSupportedAlgorithms {
        all: [of_ring.all, &[&SHA256, &SHA384, &SHA512]].concat().leak(),
        mapping: mapping.collect::<Vec<_>>().leak(),
    }
});

#[derive(Debug)]
struct Verification(&'static digest::Algorithm, AlgorithmIdentifier);

impl SignatureVerificationAlgorithm for Verification {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let verify = || {
            let (hash, signature) =
                (digest::digest(self.0, message), Signature::from_der(signature)?);
            // The library rejects a hash as short as SHA-256, so it is padded with leading zeros,
            // which do not change its value.
            let padded = [&[0; 64][hash.as_ref().len()..], hash.as_ref()].concat();
            VerifyingKey::from_sec1_bytes(key)?.verify_prehash(&padded, &signature)
        };
        verify().map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.1
    }
}

#[derive(Clone, Debug)]
struct Key(ecdsa::SigningKey);

/// Loads a P-521 key. Returns `None` for any other kind of key.
pub(crate) fn signing_key(key: &PrivateKeyDer) -> Option<Arc<dyn SigningKey>> {
    let secret = match key {
        PrivateKeyDer::Sec1(key) => SecretKey::from_sec1_der(key.secret_sec1_der()).ok()?,
        other => SecretKey::from_pkcs8_der(other.secret_der()).ok()?,
    };
    Some(Arc::new(Key(secret.into())))
}

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(public_key_to_spki(&alg_id::ECDSA_P521, self.0.verifying_key().to_sec1_point(false)))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature: Signature =
            self.0.try_sign(message).map_err(|error| Error::General(error.to_string()))?;
        Ok(signature.to_der().as_bytes().into())
    }

    fn scheme(&self) -> SignatureScheme {
        SCHEME
    }
}
