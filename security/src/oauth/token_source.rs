//! A client's token, from a file or by the client credentials grant (RFC 6749, section 4.4).

use std::fs::File;
use std::sync::Mutex;

use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_config::{SaslCredentials, Secret, TokenEndpoint, Url, read_whole};
use penstock_core::Millis;
use serde_json::Value;

use super::validator::now_ms;
use super::web;

/// The lifetime assumed of a token whose provider states none.
const DEFAULT_LIFETIME_MS: Millis = 60_000;
/// How long an aging token is used after a failure to renew it, before the next attempt.
const RETRY_MS: Millis = 30_000;

/// The last token, which all of a client's connections share.
#[derive(Debug, Default)]
pub(crate) struct TokenSource(Mutex<Option<Cached>>);

#[derive(Debug)]
struct Cached {
    token: Secret,
    renew_ms: Millis,
    expires_ms: Millis,
}

impl TokenSource {
    /// A token that is valid now. It is renewed after three quarters of its lifetime, which is before
    /// a connection is, and stays in use until it expires if the provider fails.
    pub fn token(
        &self,
        credentials: &SaslCredentials,
        endpoint: &TokenEndpoint,
    ) -> Result<Secret, String> {
        let url = match &endpoint.url {
            Url::Web(url) => url,
            Url::File(path) => {
                let bytes = File::open(path).and_then(read_whole);
                let bytes =
                    bytes.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
                let text = String::from_utf8_lossy(&bytes);
                return Ok(text.trim_start_matches('\u{feff}').trim().to_string().into());
            }
        };
        let mut cached = self.0.lock().expect("a panic ends the process");
        if cached.as_ref().is_none_or(|it| it.renew_ms <= now_ms()) {
            match (request(url, credentials, endpoint), cached.as_mut()) {
                (Ok(fresh), _) => *cached = Some(fresh),
                (Err(_), Some(old)) if now_ms() < old.expires_ms => {
                    old.renew_ms = old.expires_ms.min(now_ms() + RETRY_MS);
                }
                (Err(why), _) => return Err(format!("cannot get a token from {url}: {why}")),
            }
        }
        Ok(cached.as_ref().expect("a token was kept or fetched").token.clone())
    }
}

fn request(
    url: &str,
    credentials: &SaslCredentials,
    endpoint: &TokenEndpoint,
) -> Result<Cached, String> {
    let encoded = |text: &str| match endpoint.urlencodes {
        true => form_urlencoded::byte_serialize(text.as_bytes()).collect(),
        false => text.to_string(),
    };
    let pair = format!("{}:{}", encoded(&credentials.user), encoded(credentials.password.expose()));
    let scope = endpoint.scope.as_deref().map(|scope| ("scope", scope));
    let asked_ms = now_ms();
    let response = web::agent(&endpoint.truststore)?
        .post(url)
        .header("Authorization", format!("Basic {}", BASE64_STANDARD.encode(pair)))
        .header("Accept", "application/json")
        .send_form([("grant_type", "client_credentials")].into_iter().chain(scope));
    let (status, body) = web::status_and_body(response)?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let Some(token) = body["access_token"].as_str().filter(|_| status.is_success()) else {
        let error = body["error"].as_str().unwrap_or("no access_token");
        return Err(format!(
            "it answers {status}, with {:?}",
            &error[..error.floor_char_boundary(100)]
        ));
    };
    // The broker goes by the token's own claim, which a provider need not repeat in its response.
    let claimed = jsonwebtoken::dangerous::insecure_decode_claims::<Value>(token).ok();
    let expires_ms = match (claimed.and_then(|it| it["exp"].as_u64()), body["expires_in"].as_u64())
    {
        (Some(seconds), _) => seconds.saturating_mul(1000),
        (None, Some(seconds)) => asked_ms.saturating_add(seconds.saturating_mul(1000)),
        (None, None) => asked_ms + DEFAULT_LIFETIME_MS,
    };
    let renew_ms = asked_ms + expires_ms.saturating_sub(asked_ms) / 4 * 3;
    Ok(Cached { token: token.to_string().into(), renew_ms, expires_ms })
}
