//! How to secure an outgoing connection, for brokers and clients alike.

use penstock_core::access::Mechanism;

use super::tls::{Lookup, Tls};
use super::{Overrides, Secret, TokenEndpoint, jaas, oauth};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SaslCredentials {
    pub mechanism: Mechanism,
    /// For OAUTHBEARER, `user` and `password` are the client's id and secret at `token_endpoint`.
    pub user: String,
    pub password: Secret,
    pub token_endpoint: Option<TokenEndpoint>,
}

/// How to secure an outgoing connection. The default is plaintext, without SASL.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outgoing {
    pub tls: Option<Tls>,
    pub credentials: Option<SaslCredentials>,
}

/// Parses a SASL mechanism. The error is a sentence that lacks the setting's name at its start.
pub(super) fn mechanism(name: &str) -> Result<Mechanism, String> {
    Mechanism::named(&name.to_uppercase()).ok_or_else(|| {
        format!(
            "cannot have {name:?}: Penstock has PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 and OAUTHBEARER"
        )
    })
}

impl SaslCredentials {
    /// Reads credentials from a JAAS entry. `key` names the entry's setting in errors.
    pub(super) fn read(
        mechanism: Mechanism,
        entry: &str,
        key: &str,
        get: Lookup,
    ) -> Result<Self, String> {
        let mut options = jaas::options(entry).map_err(|why| format!("{key} {why}"))?;
        if mechanism == Mechanism::OAuthBearer {
            let (endpoint, user, password) = TokenEndpoint::read(get, &options, key)?;
            return Ok(Self { mechanism, user, password, token_endpoint: Some(endpoint) });
        }
        let module = jaas::module_for(mechanism);
        match (options.remove("username"), options.remove("password")) {
            (Some(Secret(user)), Some(password)) => {
                Ok(Self { mechanism, user, password, token_endpoint: None })
            }
            _ => Err(format!(
                "{key} must give a username and a password, as in: {module} required \
                 username=\"NAME\" password=\"SECRET\";"
            )),
        }
    }
}

impl Outgoing {
    /// Reads the properties of a cluster link. They may name no file, since a client chooses them and a
    /// broker would read it.
    pub fn for_link(properties: &Overrides) -> Result<Self, String> {
        let (outgoing, _) = Self::for_client(properties)?;
        let endpoint = outgoing.credentials.as_ref().and_then(|it| it.token_endpoint.as_ref());
        let stores =
            outgoing.tls.iter().flat_map(|it| [&it.keystore, &it.separate_key, &it.truststore]);
        let file = stores.chain(endpoint.map(|it| &it.truststore)).find(|it| it.location.is_some());
        match file {
            Some(store) => Err(format!("a link reads no file, and {} names one", store.setting)),
            None if endpoint.is_some_and(|it| matches!(it.url, oauth::Url::File(_))) => {
                Err("a link reads no file, and the token endpoint is one".into())
            }
            None => Ok(outgoing),
        }
    }

    /// Reads a client's properties. Also returns the keys that are not security settings.
    pub fn for_client(properties: &Overrides) -> Result<(Self, Vec<&str>), String> {
        let get = |name: &str| properties.get(name).map(|value| value.trim().to_string());
        let protocol = get("security.protocol").unwrap_or("PLAINTEXT".into()).to_uppercase();
        if !super::syntax::PROTOCOLS.contains(&&*protocol) {
            return Err(format!(
                "security.protocol cannot be {protocol:?}: it must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"
            ));
        }
        let credentials = || {
            let missing =
                "sasl.mechanism is not set. Use Java's names, with the user in sasl.jaas.config";
            let named = mechanism(&get("sasl.mechanism").ok_or(missing)?);
            let named = named.map_err(|why| format!("sasl.mechanism {why}"))?;
            let entry = get("sasl.jaas.config").unwrap_or_default();
            SaslCredentials::read(named, &entry, "sasl.jaas.config", &get)
        };
        let outgoing = Self {
            tls: protocol.ends_with("SSL").then(|| Tls::read(&get)).transpose()?,
            credentials: protocol.starts_with("SASL").then(credentials).transpose()?,
        };
        let unread = properties.keys().map(String::as_str).filter(|key| !is_client_key(key));
        Ok((outgoing, unread.collect()))
    }
}

/// Whether a client property is one of the security settings that are read.
pub(super) fn is_client_key(key: &str) -> bool {
    ["security.protocol", "sasl.mechanism", oauth::LOGIN_HANDLER].contains(&key)
        || super::security_table::is_by_listener(key)
}
