//! The settings of SASL/OAUTHBEARER: how a listener checks tokens, and how a client gets one.

use std::net::IpAddr;
use std::path::PathBuf;

use penstock_core::Millis;

use super::setting::Effect::Supported;
use super::setting::Kind::{Bool, Custom, Int, List, Long, Text};
use super::setting::{INT, Kind, LONG, Setting, items, row};
use super::tls::{Lookup, Store, Tls};
use super::{Secret, jaas};

const JWKS_URL: &str = "sasl.oauthbearer.jwks.endpoint.url";
const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";
const CLIENT_ID: &str = "sasl.oauthbearer.client.credentials.client.id";
const CLIENT_SECRET: &str = "sasl.oauthbearer.client.credentials.client.secret";
pub(super) const LOGIN_HANDLER: &str = "sasl.login.callback.handler.class";
const KAFKA_PACKAGE: &str = "org.apache.kafka.common.security.oauthbearer.";
const URL_FORMS: &str = "an https: or file: URL, or http: on loopback";
const URL: Kind = Custom(URL_FORMS, |text| text.is_empty() || Url::parse(text).is_some());

/// The OAuth settings, each of which may also be set for one listener.
#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    row(Supported, JWKS_URL, URL, "", "Where the identity provider publishes the keys that sign its tokens."),
    row(Supported, "sasl.oauthbearer.jwks.endpoint.refresh.ms", Long(1, LONG), "3600000",
        "How often the keys are fetched. A token that no known key verifies has them fetched at once, and a file is read each second."),
    row(Supported, "sasl.oauthbearer.jwks.endpoint.retry.backoff.ms", Long(1, LONG), "100", "The wait after a failed fetch, which doubles with each failure."),
    row(Supported, "sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms", Long(1, LONG), "10000", "The longest wait after a failed fetch."),
    row(Supported, "sasl.oauthbearer.expected.issuer", Text, "", "The iss claim that a token must have."),
    row(Supported, "sasl.oauthbearer.expected.audience", List, "",
        "A token's aud claim must have one of these. If none is set, a token may name no audience."),
    row(Supported, "sasl.oauthbearer.sub.claim.name", Text, "sub", "The claim that names the user."),
    row(Supported, "sasl.oauthbearer.scope.claim.name", Text, "scope", "The claim that lists scopes. It must be text or a list of texts, and grants nothing."),
    row(Supported, "sasl.oauthbearer.clock.skew.seconds", Int(0, INT), "30", "How far the provider's clock may differ from this node's."),
    row(Supported, "sasl.server.callback.handler.class",
        Custom("empty or Kafka's OAuthBearerValidatorCallbackHandler, since Penstock cannot run Java classes", |text| is_kafkas(text, "OAuthBearerValidatorCallbackHandler")), "",
        "Accepted for files written for Kafka. Tokens are always validated."),
    row(Supported, TOKEN_URL, URL, "", "Where a command or a node gets its own token. A file holds the token itself."),
    row(Supported, CLIENT_ID, Text, "", "The client id for that endpoint, in place of the JAAS option clientId."),
    row(Supported, CLIENT_SECRET, Kind::Secret, "", "The client secret, in place of the JAAS option clientSecret."),
    row(Supported, "sasl.oauthbearer.scope", Text, "", "The scope to ask for, in place of the JAAS option scope."),
    row(Supported, "sasl.oauthbearer.header.urlencode", Bool, "false", "Whether the client id and secret are URL-encoded before they are sent."),
];

/// Whether a class name is empty, or names Kafka's class `name` in either of its packages.
fn is_kafkas(class: &str, name: &str) -> bool {
    let own = class.strip_prefix(KAFKA_PACKAGE);
    class.is_empty() || own.is_some_and(|own| own.trim_start_matches("secured.") == name)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Url {
    File(PathBuf),
    Web(String),
}

impl Url {
    /// Plain HTTP is refused off this machine, since whoever could answer would choose the keys.
    fn parse(text: &str) -> Option<Self> {
        let url = url::Url::parse(text).ok()?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_loopback =
            host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
        match url.scheme() {
            _ if !url.username().is_empty() || url.password().is_some() => None,
            "file" => url.to_file_path().ok().map(Self::File),
            "https" => Some(Self::Web(url.into())),
            "http" if is_loopback => Some(Self::Web(url.into())),
            _ => None,
        }
    }

    fn read(get: Lookup, key: &str) -> Result<Self, String> {
        let text = get(key).filter(|text| !text.is_empty());
        let text = text.ok_or_else(|| format!("OAUTHBEARER needs {key}"))?;
        Self::parse(&text).ok_or_else(|| format!("{key} must be {URL_FORMS}, without a password"))
    }
}

/// The identity provider's authorities, which Kafka takes from the options of the JAAS entry.
fn truststore(options: &jaas::Options) -> Result<Store, String> {
    Ok(Tls::read(&|name| options.get(name).map(|value| value.expose().into()))?.truststore)
}

/// How a listener checks tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenValidation {
    pub jwks: Url,
    /// The authorities of the provider's certificate. If unset, the system's are trusted.
    pub truststore: Store,
    pub refresh_ms: Millis,
    /// The first and the longest wait after a failed fetch.
    pub backoff_ms: (Millis, Millis),
    pub issuer: Option<String>,
    pub audiences: Vec<String>,
    pub subject_claim: String,
    pub scope_claim: String,
    pub skew_seconds: u64,
}

impl TokenValidation {
    /// `get` must give checked values, with their defaults.
    pub(super) fn read(get: Lookup, options: &jaas::Options) -> Result<Self, String> {
        let text = |name: &str| get(&format!("sasl.oauthbearer.{name}")).unwrap_or_default();
        let number = |name| text(name).parse().expect("the setting was checked");
        Ok(Self {
            jwks: Url::read(get, JWKS_URL)?,
            truststore: truststore(options)?,
            refresh_ms: number("jwks.endpoint.refresh.ms"),
            backoff_ms: (
                number("jwks.endpoint.retry.backoff.ms"),
                number("jwks.endpoint.retry.backoff.max.ms"),
            ),
            issuer: Some(text("expected.issuer")).filter(|issuer| !issuer.is_empty()),
            audiences: items(&text("expected.audience")).map(String::from).collect(),
            subject_claim: text("sub.claim.name"),
            scope_claim: text("scope.claim.name"),
            skew_seconds: number("clock.skew.seconds"),
        })
    }
}

/// Where a client gets its token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenEndpoint {
    pub url: Url,
    /// The authorities of the provider's certificate. If unset, the system's are trusted.
    pub truststore: Store,
    pub scope: Option<String>,
    pub urlencodes: bool,
    /// The SASL extensions, from the JAAS options `extension_NAME`.
    pub extensions: Vec<(String, Secret)>,
}

impl TokenEndpoint {
    /// Returns the endpoint with the client's id and secret. `key` names the JAAS setting in errors.
    pub(super) fn read(
        get: Lookup,
        options: &jaas::Options,
        key: &str,
    ) -> Result<(Self, String, Secret), String> {
        if !is_kafkas(&get(LOGIN_HANDLER).unwrap_or_default(), "OAuthBearerLoginCallbackHandler") {
            return Err(format!("{LOGIN_HANDLER} names a Java class that Penstock cannot load"));
        }
        let either = |setting, option| {
            let given = get(setting).filter(|value| !value.is_empty());
            given.or_else(|| options.get(option).map(|value| value.expose().into()))
        };
        let url = Url::read(get, TOKEN_URL)?;
        let (id, secret) =
            match (either(CLIENT_ID, "clientId"), either(CLIENT_SECRET, "clientSecret")) {
                (Some(id), Some(secret)) => (id, secret),
                _ if matches!(url, Url::File(_)) => Default::default(),
                _ => return Err(format!("{key} must give a clientId and a clientSecret")),
            };
        let extensions = options.iter().filter_map(|(name, value)| {
            Some((name.strip_prefix("extension_")?.into(), value.clone()))
        });
        let endpoint = Self {
            url,
            truststore: truststore(options)?,
            scope: either("sasl.oauthbearer.scope", "scope"),
            urlencodes: get("sasl.oauthbearer.header.urlencode")
                .is_some_and(|it| it.eq_ignore_ascii_case("true")),
            extensions: extensions.collect(),
        };
        Ok((endpoint, id, secret.into()))
    }
}
