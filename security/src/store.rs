//! Reads keys and certificates from PEM, PKCS#12 and JKS, which it tells apart by their contents.

use std::fs::File;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use penstock_config::{Store, Tls, read_whole};
use penstock_core::metadata::Overrides;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::prelude::{ASN1Time, FromDer, X509Certificate};

use crate::jks::{self, Fault, Jks};
use crate::leaf::Leaf;

/// The first bytes of Java's JCEKS files.
const JCEKS_MAGIC: [u8; 4] = [0xce; 4];

type Certificates = Vec<Vec<u8>>;

enum Contents {
    /// Each PEM block's label and bytes.
    Pem(Vec<(String, Vec<u8>)>),
    Pkcs12(KeyStore),
    Jks(Jks),
}

fn about(store: &Store, problem: &str) -> String {
    match &store.location {
        Some(path) => format!("cannot use {} ({}): {problem}", path.display(), store.setting),
        None => format!("cannot use the PEM text in {}: {problem}", store.setting),
    }
}

/// Reads a store. `kind` is `keystore` or `truststore`, as in the name of the password's setting.
fn open(store: &Store, kind: &str) -> Result<Contents, String> {
    let Some(path) = &store.location else {
        return match store.inline.expose() {
            text if text.contains("-----BEGIN ") => pem(text),
            _ => {
                Err("it has no PEM block. Files go in ssl.key.location, ssl.certificate.location \
                      and ssl.truststore.location"
                    .into())
            }
        };
    };
    let bytes = File::open(path).and_then(read_whole).map_err(|error| error.to_string())?;
    let (password, wrong) =
        (store.password.expose(), format!("ssl.{kind}.password does not open it"));
    if bytes.starts_with(&JCEKS_MAGIC) {
        return Err(conversion(path));
    }
    if bytes.starts_with(&jks::MAGIC) {
        return Jks::read(&bytes, password).map(Contents::Jks).map_err(|fault| match fault {
            Fault::Damaged => "it is a JKS file that is damaged or truncated".into(),
            Fault::WrongPassword => wrong,
        });
    }
    let text = String::from_utf8_lossy(&bytes);
    if text.contains("-----BEGIN ") {
        return pem(&text);
    }
    if X509Certificate::from_der(&bytes).is_ok() {
        return Ok(Contents::Pem(vec![("CERTIFICATE".into(), bytes)]));
    }
    // The strict policy reads what Java reads: keys with their chains, and the certificates marked
    // as trusted. OpenSSL marks no certificate, so if that finds nothing, all entries are read.
    let read = |policy| KeyStore::from_pkcs12(&bytes, password, policy);
    let store = read(Pkcs12ImportPolicy::Strict).and_then(|store| match store.entries_len() {
        0 => read(Pkcs12ImportPolicy::Raw),
        _ => Ok(store),
    });
    match store {
        Ok(store) => Ok(Contents::Pkcs12(store)),
        Err(p12_keystore::error::Error::MacError(_)) => Err(wrong),
        Err(error) => Err(format!("it is no PEM, JKS or PKCS#12 that can be read ({error})")),
    }
}

fn conversion(path: &Path) -> String {
    format!(
        "it is in Java's JCEKS format. Convert it, and name the new file:\n    keytool -importkeystore \
         -srckeystore '{}' -srcstoretype JCEKS -destkeystore '{}' -deststoretype PKCS12",
        path.display(),
        path.with_extension("converted.p12").display()
    )
}

/// Parses PEM blocks. Line breaks are optional, since a properties file drops them.
fn pem(text: &str) -> Result<Contents, String> {
    let block = |rest: &str| {
        let (label, rest) = rest.split_once("-----")?;
        let body: String = rest.split_once("-----END ")?.0.split_whitespace().collect();
        Some((label.into(), BASE64_STANDARD.decode(body).ok()?))
    };
    if text.contains("Proc-Type:") {
        let problem =
            "its key is encrypted in OpenSSL's old way. Convert it with `openssl pkcs8 -topk8`";
        return Err(problem.into());
    }
    let blocks = text.split("-----BEGIN ").skip(1).map(block).collect::<Option<_>>();
    blocks.map(Contents::Pem).ok_or("a PEM block in it is damaged or truncated".into())
}

fn certificates(blocks: &[(String, Vec<u8>)]) -> Certificates {
    let found = blocks.iter().filter(|block| block.0 == "CERTIFICATE");
    found.map(|block| block.1.clone()).collect()
}

fn pem_key(blocks: &[(String, Vec<u8>)], password: &str) -> Result<Vec<u8>, String> {
    match blocks.iter().find(|block| block.0.ends_with("PRIVATE KEY")) {
        Some((label, bytes)) if label.starts_with("ENCRYPTED") => {
            let sealed = pkcs8::EncryptedPrivateKeyInfoRef::try_from(&bytes[..]).map_err(|error| {
                format!("its key's encryption is unknown ({error}). Convert it with `openssl pkcs8 -topk8 -v2 aes256`")
            })?;
            let key =
                sealed.decrypt(password).map_err(|_| "ssl.key.password does not open its key")?;
            Ok(key.as_bytes().into())
        }
        Some((_, bytes)) => Ok(bytes.clone()),
        None => Err("it has no private key. Name the key's file in ssl.key.location".into()),
    }
}

impl Contents {
    /// The key's certificate chain, with the leaf certificate first.
    fn chain(&self) -> Certificates {
        match self {
            Self::Pem(blocks) => certificates(blocks),
            Self::Jks(store) => store.keys.first().map_or(Vec::new(), |key| key.chain.clone()),
            Self::Pkcs12(store) => {
                let chain = store.private_key_chain().into_iter().flat_map(|(_, key)| key.certs());
                chain.map(|one| one.as_der().into()).collect()
            }
        }
    }

    fn key(&self, tls: &Tls) -> Result<Vec<u8>, String> {
        const NO_KEY: &str = "it has no key with a certificate";
        match (self, tls.key_password.expose()) {
            (Self::Pem(blocks), password) => pem_key(blocks, password),
            (Self::Pkcs12(store), _) => {
                Ok(store.private_key_chain().ok_or(NO_KEY)?.1.key().as_der().into())
            }
            (Self::Jks(store), own) => {
                let password = if own.is_empty() { tls.keystore.password.expose() } else { own };
                let key = store.keys.first().ok_or(NO_KEY)?.decrypt(password);
                key.ok_or("ssl.key.password does not open its key".into())
            }
        }
    }

    /// The certificates that the store trusts. Of a key's chain, Java trusts only the leaf
    /// certificate.
    fn trusted(self) -> Certificates {
        match self {
            Self::Pem(blocks) => certificates(&blocks),
            Self::Jks(Jks { keys, trusted }) => {
                let leaves = keys.into_iter().filter_map(|key| key.chain.into_iter().next());
                leaves.chain(trusted).collect()
            }
            Self::Pkcs12(store) => {
                let found = store.entries().filter_map(|(_, entry)| match entry {
                    KeyStoreEntry::Certificate(one) => Some(one),
                    KeyStoreEntry::PrivateKeyChain(key) => key.certs().first(),
                    KeyStoreEntry::Secret(_) => None,
                });
                found.map(|one| one.as_der().into()).collect()
            }
        }
    }
}

/// Replaces the stores in a client's properties with their contents as PEM text, so that the properties
/// work on any machine.
pub fn inline_stores(tls: &Tls, properties: &mut Overrides) -> Result<(), String> {
    let block = |label: &str, der: &[u8]| {
        format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", BASE64_STANDARD.encode(der))
    };
    let blocks = |all: &[CertificateDer]| all.iter().map(|it| block("CERTIFICATE", it)).collect();
    let prefixes = ["ssl.key", "ssl.truststore.", "ssl.certificate.", "ssl.ca."];
    properties.retain(|key, _| !prefixes.iter().any(|prefix| key.starts_with(prefix)));
    if tls.truststore.is_set() {
        properties.insert("ssl.truststore.certificates".into(), blocks(&trusted(&tls.truststore)?));
    }
    if tls.keystore.is_set() {
        properties.insert("ssl.keystore.certificate.chain".into(), blocks(&identity(tls)?.cert));
        let store = if tls.separate_key.is_set() { &tls.separate_key } else { &tls.keystore };
        properties.insert(
            "ssl.keystore.key".into(),
            block("PRIVATE KEY", &open(store, "keystore")?.key(tls)?),
        );
    }
    Ok(())
}

/// Loads the key store's certificate chain and private key.
pub(crate) fn identity(tls: &Tls) -> Result<CertifiedKey, String> {
    let refusal = |problem: &str| about(&tls.keystore, problem);
    let contents = open(&tls.keystore, "keystore").map_err(|problem| refusal(&problem))?;
    let (source, key) = match &tls.separate_key {
        own if own.is_set() => (own, open(own, "keystore").and_then(|it| it.key(tls))),
        _ => (&tls.keystore, contents.key(tls)),
    };
    let key = key.and_then(|key| {
        let key = PrivateKeyDer::try_from(key).map_err(|_| "its key is damaged")?;
        let of_ring = crate::crypto::ring_provider().key_provider.load_private_key(key.clone_key());
        of_ring.ok().or_else(|| crate::p521::signing_key(&key)).ok_or(
            "its key is none of RSA with 2048 to 4096 bits, P-256, P-384, P-521 and Ed25519".into(),
        )
    });
    let (key, chain) = (key.map_err(|problem: String| about(source, &problem))?, contents.chain());
    let own = chain.first().ok_or_else(|| {
        refusal("it has no certificate. Name their file in ssl.certificate.location, and the key's in ssl.key.location")
    })?;
    let own = Leaf::new(own, None).ok_or_else(|| refusal("its certificate is damaged"))?;
    let matched = CertifiedKey::new(vec![own.copy], key.clone()).keys_match();
    matched.map_err(|error| refusal(&crate::error::explain(&error)))?;
    Ok(CertifiedKey::new(chain.into_iter().map(Into::into).collect(), key))
}

/// Rejects a replacement key store whose certificate has expired. An unreadable store passes here,
/// and fails when it is loaded.
pub fn check_expiry(tls: &Tls) -> Result<(), String> {
    let Ok(identity) = identity(tls) else { return Ok(()) };
    match X509Certificate::from_der(&identity.cert[0]).map(|(_, own)| own.validity().not_after) {
        Ok(end) if end < ASN1Time::now() => {
            Err(about(&tls.keystore, &format!("its certificate expired on {end}")))
        }
        _ => Ok(()),
    }
}

/// The certificates of a trust store, or the system's certificates if no store is set.
pub(crate) fn trusted(store: &Store) -> Result<Vec<CertificateDer<'static>>, String> {
    if !store.is_set() {
        let found = rustls_native_certs::load_native_certs().certs;
        let none = "the system trusts no certificates: set ssl.truststore.location";
        return if found.is_empty() { Err(none.into()) } else { Ok(found) };
    }
    let mut found = open(store, "truststore").map_err(|problem| about(store, &problem))?.trusted();
    found.retain(|der| X509Certificate::from_der(der).is_ok());
    match found.is_empty() {
        true => Err(about(store, "it has no certificate")),
        false => Ok(found.into_iter().map(Into::into).collect()),
    }
}
