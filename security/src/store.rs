//! Reads keys and certificates from PEM and PKCS#12, which it tells apart by their contents.

use std::fs::File;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use penstock_core::settings::{Store, Tls, read_whole};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{ASN1Time, FromDer, X509Certificate};

/// The first bytes of Java's JKS and JCEKS files.
const JAVA_MAGIC: [[u8; 4]; 2] = [[0xfe, 0xed, 0xfe, 0xed], [0xce; 4]];

type Certificates = Vec<CertificateDer<'static>>;

enum Contents {
    /// Each block's label and bytes.
    Pem(Vec<(String, Vec<u8>)>),
    Pkcs12(KeyStore),
}

/// `kind` is `keystore` or `truststore`, as in the settings' names.
fn about(store: &Store, kind: &str, problem: String) -> String {
    match &store.location {
        Some(path) => format!("cannot use {} (ssl.{kind}.location): {problem}", path.display()),
        None => format!("cannot use the PEM text in the ssl.{kind} settings: {problem}"),
    }
}

fn open(store: &Store, kind: &str, policy: Pkcs12ImportPolicy) -> Result<Contents, String> {
    let Some(path) = &store.location else { return pem(store.inline.expose()) };
    let bytes = File::open(path).and_then(read_whole).map_err(|error| error.to_string())?;
    if JAVA_MAGIC.iter().any(|magic| bytes.starts_with(magic)) {
        return Err(conversion(path));
    }
    let text = String::from_utf8_lossy(&bytes);
    if text.contains("-----BEGIN ") {
        return pem(&text);
    }
    match KeyStore::from_pkcs12(&bytes, store.password.expose(), policy) {
        Ok(store) => Ok(Contents::Pkcs12(store)),
        Err(p12_keystore::error::Error::MacError(_)) => {
            Err(format!("ssl.{kind}.password does not open it"))
        }
        Err(error) => Err(format!("it is neither PEM nor PKCS#12 that can be read ({error})")),
    }
}

fn conversion(path: &Path) -> String {
    format!(
        "it is in Java's JKS format. Convert it, and name the new file:\n    keytool -importkeystore \
         -srckeystore '{}' -destkeystore '{}' -deststoretype PKCS12",
        path.display(),
        path.with_extension("converted.p12").display()
    )
}

/// Line breaks do not matter, since a properties file loses them.
fn pem(text: &str) -> Result<Contents, String> {
    let block = |rest: &str| {
        let (label, rest) = rest.split_once("-----")?;
        let body: String = rest.split_once("-----END ")?.0.split_whitespace().collect();
        Some((label.into(), BASE64_STANDARD.decode(body).ok()?))
    };
    if text.contains("Proc-Type:") {
        return Err(
            "its key is encrypted in OpenSSL's old way. Convert it with `openssl pkcs8 -topk8`"
                .into(),
        );
    }
    let blocks = text.split("-----BEGIN ").skip(1).map(block).collect::<Option<_>>();
    blocks.map(Contents::Pem).ok_or("a PEM block in it is damaged or cut short".into())
}

fn certificates(blocks: &[(String, Vec<u8>)]) -> Certificates {
    let found = blocks.iter().filter(|block| block.0 == "CERTIFICATE");
    found.map(|block| block.1.clone().into()).collect()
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
        None => Err("it has no private key. Put the key and its certificates in one file".into()),
    }
}

/// The certificate chain and its key.
pub(crate) fn identity(tls: &Tls) -> Result<(Certificates, PrivateKeyDer<'static>), String> {
    let read = || {
        let (chain, key) = match open(&tls.keystore, "keystore", Pkcs12ImportPolicy::Strict)? {
            Contents::Pem(blocks) => {
                (certificates(&blocks), pem_key(&blocks, tls.key_password.expose())?)
            }
            Contents::Pkcs12(store) => {
                let (_, entry) =
                    store.private_key_chain().ok_or("it has no key with a certificate")?;
                let chain = entry.certs().iter().map(|one| one.as_der().to_vec().into());
                (chain.collect(), entry.key().as_der().into())
            }
        };
        if chain.is_empty() {
            return Err(
                "it has no certificate. Put the key and its certificates in one file".into()
            );
        }
        Ok((chain, PrivateKeyDer::try_from(key).map_err(|_| "its key is damaged")?))
    };
    read().map_err(|problem| about(&tls.keystore, "keystore", problem))
}

/// For a key store that is to replace one in use. One that cannot be read is left to its loading.
pub fn check_expiry(tls: &Tls) -> Result<(), String> {
    let Ok((chain, _)) = identity(tls) else { return Ok(()) };
    match X509Certificate::from_der(&chain[0]).map(|(_, own)| own.validity().not_after) {
        Ok(end) if end < ASN1Time::now() => {
            Err(about(&tls.keystore, "keystore", format!("its certificate expired on {end}")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn unusable_identity(tls: &Tls, error: &rustls::Error) -> String {
    about(&tls.keystore, "keystore", crate::tls::explain(error))
}

/// The system's, unless a store is set.
pub(crate) fn roots(store: &Store) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    if !store.is_set() {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let none = "the system trusts no certificates: set ssl.truststore.location";
        return if roots.is_empty() { Err(none.into()) } else { Ok(roots) };
    }
    let contents = open(store, "truststore", Pkcs12ImportPolicy::Raw);
    roots.add_parsable_certificates(
        match contents.map_err(|problem| about(store, "truststore", problem))? {
            Contents::Pem(blocks) => certificates(&blocks),
            Contents::Pkcs12(store) => {
                Vec::from_iter(store.entries().filter_map(|(_, entry)| match entry {
                    KeyStoreEntry::Certificate(one) => Some(one.as_der().to_vec().into()),
                    _ => None,
                }))
            }
        },
    );
    match roots.is_empty() {
        true => Err(about(store, "truststore", "it has no certificate".into())),
        false => Ok(roots),
    }
}
