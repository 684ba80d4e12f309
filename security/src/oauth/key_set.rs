//! An identity provider's signing keys (RFC 7517). The last keys that were fetched stay in use until a
//! fetch succeeds, and are kept on disk, so that a node can restart while the provider is down.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey};
use penstock_config::{TokenValidation, Url, read_whole};
use serde::Deserialize;
use serde_json::Value;

use super::web;

/// The least time between two fetches that tokens cause, and the time between two reads of a file.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// The first word of the copy on disk, with its version.
const COPY_MAGIC: &str = "penstock-jwks-1";
const NO_KEYS: &str = "it has no RSA, EC or Ed25519 key for signatures";

pub(super) struct Key {
    pub id: Option<String>,
    pub key: DecodingKey,
}

pub(super) struct KeySet {
    settings: TokenValidation,
    copy: PathBuf,
    keys: Mutex<Arc<[Key]>>,
    /// Held for the length of a fetch.
    last_fetch: Mutex<LastFetch>,
}

struct LastFetch {
    started: Option<Instant>,
    /// The last document that was a key set.
    document: Vec<u8>,
    failures: u32,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

/// The keys that can verify a signature. A key of an unknown kind spoils no other. A document without
/// any is still a key set: it withdraws the last key.
fn parse(document: &[u8]) -> Result<Arc<[Key]>, String> {
    #[derive(Deserialize)]
    struct Listed {
        keys: Vec<Value>,
    }
    let document = document.strip_prefix("\u{feff}".as_bytes()).unwrap_or(document);
    let listed: Listed =
        serde_json::from_slice(document).map_err(|error| format!("it is no key set: {error}"))?;
    let usable = |value| {
        let jwk: Jwk = serde_json::from_value(value).ok()?;
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        let signs = matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature));
        (signs && key.family() != AlgorithmFamily::Hmac)
            .then_some(Key { id: jwk.common.key_id, key })
    };
    Ok(listed.keys.into_iter().filter_map(usable).collect())
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    File::open(path).and_then(read_whole)
}

impl KeySet {
    /// Reads a key file, or else the `copy` that an earlier run has kept. This asks no provider.
    pub fn open(settings: TokenValidation, copy: PathBuf) -> Result<Self, String> {
        let document = match &settings.jwks {
            Url::File(path) => {
                let document = read_file(path).map_err(|error| error.to_string());
                let checked = document.and_then(|it| match parse(&it)?.is_empty() {
                    true => Err(NO_KEYS.into()),
                    false => Ok(it),
                });
                checked
                    .map_err(|why| format!("cannot use the keys in {}: {why}", path.display()))?
            }
            Url::Web(url) => {
                web::agent(&settings.truststore)?;
                let kept = read_file(&copy).unwrap_or_default();
                kept.strip_prefix(copy_header(url).as_bytes()).unwrap_or_default().into()
            }
        };
        let keys = Mutex::new(parse(&document).unwrap_or_default());
        let last_fetch = Mutex::new(LastFetch { started: None, document, failures: 0 });
        Ok(Self { settings, copy, keys, last_fetch })
    }

    pub fn keys(&self) -> Arc<[Key]> {
        lock(&self.keys).clone()
    }

    /// Returns once no fetch is under way.
    pub fn await_fetch(&self) {
        drop(lock(&self.last_fetch));
    }

    /// Returns once a fetch that began after `since` has ended. Callers that wait together share one.
    pub fn refresh_after(&self, since: Instant) {
        let mut last = lock(&self.last_fetch);
        if last.started.is_none_or(|started| started < since) {
            let elapsed = last.started.map_or(MIN_INTERVAL, |started| started.elapsed());
            std::thread::sleep(MIN_INTERVAL.saturating_sub(elapsed));
            self.fetch(&mut last);
        }
    }

    /// Fetches the keys, and returns how long to wait before the next call.
    pub fn refresh(&self) -> Duration {
        let (mut last, (first_ms, longest_ms)) = (lock(&self.last_fetch), self.settings.backoff_ms);
        self.fetch(&mut last);
        match (&self.settings.jwks, last.failures) {
            (Url::File(_), _) => MIN_INTERVAL,
            (_, 0) => Duration::from_millis(self.settings.refresh_ms),
            (_, failures) => Duration::from_millis(
                first_ms.saturating_mul(1 << (failures - 1).min(32)).min(longest_ms),
            ),
        }
    }

    fn fetch(&self, last: &mut LastFetch) {
        last.started = Some(Instant::now());
        let (place, document) = match &self.settings.jwks {
            Url::File(path) => {
                (path.display().to_string(), read_file(path).map_err(|it| it.to_string()))
            }
            Url::Web(url) => (url.clone(), self.download(url)),
        };
        match document.and_then(|document| Ok((parse(&document)?, document))) {
            Ok((keys, document)) => {
                if std::mem::take(&mut last.failures) > 0 || document != last.document {
                    match keys.len() {
                        0 => tracing::warn!("{place} verifies no OAuth token: {NO_KEYS}"),
                        count => tracing::info!("OAuth signing keys loaded from {place}: {count}"),
                    }
                }
                *lock(&self.keys) = keys;
                if document != last.document
                    && let Err(error) = self.keep_copy(&document)
                {
                    tracing::warn!("cannot write {}: {error}", self.copy.display());
                }
                last.document = document;
            }
            Err(why) => {
                last.failures = last.failures.saturating_add(1);
                if last.failures.is_power_of_two() {
                    let known = self.keys().len();
                    tracing::warn!(
                        "cannot load OAuth signing keys from {place}: {why}. Tokens are checked \
                         against the {known} known before"
                    );
                }
            }
        }
    }

    fn download(&self, url: &str) -> Result<Vec<u8>, String> {
        let (status, body) =
            web::status_and_body(web::agent(&self.settings.truststore)?.get(url).call())?;
        if status.is_success() { Ok(body) } else { Err(format!("it answers {status}")) }
    }

    fn keep_copy(&self, document: &[u8]) -> io::Result<()> {
        let Url::Web(url) = &self.settings.jwks else { return Ok(()) };
        let draft = self.copy.with_added_extension("tmp");
        let mut file = File::create(&draft)?;
        file.write_all(&[copy_header(url).as_bytes(), document].concat())?;
        file.sync_all()?;
        fs::rename(draft, &self.copy)
    }
}

/// The copy names its URL, so that it is not trusted once the settings name another provider.
fn copy_header(url: &str) -> String {
    format!("{COPY_MAGIC} {url}\n")
}
