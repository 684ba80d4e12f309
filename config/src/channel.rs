//! The TLS and SASL settings of one side of a connection, which brokers and clients share.

use std::path::PathBuf;

use penstock_core::access::Mechanism;

use super::setting::items;
use super::{Overrides, Secret, jaas};

/// Looks up a setting's value by name. The value may be empty.
pub(super) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Store {
    pub location: Option<PathBuf>,
    /// The setting that gives the store, for messages.
    pub setting: &'static str,
    pub password: Secret,
    /// PEM text, used if there is no location.
    pub inline: Secret,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAuth {
    None,
    Requested,
    Required,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    pub keystore: Store,
    /// The private key's own store, which is set only if the key is not in the key store.
    pub separate_key: Store,
    pub key_password: Secret,
    pub truststore: Store,
    /// The enabled TLS versions. Here and in `suites`, an empty list allows everything supported.
    pub protocols: Vec<String>,
    pub suites: Vec<String>,
    pub verifies_host: bool,
    pub client_auth: ClientAuth,
    pub mapping_rules: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SaslCredentials {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: Secret,
}

/// How to secure an outgoing connection. The default is plaintext, without SASL.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outgoing {
    pub tls: Option<Tls>,
    pub credentials: Option<SaslCredentials>,
}

impl Store {
    pub fn is_set(&self) -> bool {
        self.location.is_some() || !self.inline.0.trim().is_empty()
    }
}

/// The store locations that dynamic configuration may change for a listener.
pub(super) const DYNAMIC_LOCATIONS: [&str; 2] =
    ["ssl.keystore.location", "ssl.truststore.location"];

impl Tls {
    pub(super) fn read(get: Lookup) -> Result<Self, String> {
        let text = |name: &str| get(name).unwrap_or_default();
        let list = |name| items(&text(name)).map(String::from).collect();
        // Two sources for one store are an error, since either might be the one that was meant.
        let store = |sources: &[&'static str], password: &str| {
            let mut set = sources.iter().copied().filter(|name| !text(name).is_empty());
            let store = Store { password: Secret(text(password)), ..Store::default() };
            match (set.next(), set.next()) {
                (Some(one), Some(other)) => {
                    Err(format!("{one} and {other} are both set: empty one"))
                }
                (Some(setting), _) if setting.ends_with(".location") => {
                    Ok(Store { location: Some(text(setting).into()), setting, ..store })
                }
                (Some(setting), _) => Ok(Store { inline: Secret(text(setting)), setting, ..store }),
                (None, _) => Ok(store),
            }
        };
        let certificates =
            ["ssl.keystore.location", "ssl.certificate.location", "ssl.keystore.certificate.chain"];
        let trusted = ["ssl.truststore.location", "ssl.ca.location", "ssl.truststore.certificates"];
        let mut keystore = store(&certificates, "ssl.keystore.password")?;
        let mut separate_key =
            store(&["ssl.key.location", "ssl.keystore.key"], "ssl.keystore.password")?;
        if !keystore.is_set() {
            keystore = std::mem::take(&mut separate_key);
        }
        Ok(Self {
            keystore,
            separate_key,
            key_password: Secret(text("ssl.key.password")),
            truststore: store(&trusted, "ssl.truststore.password")?,
            protocols: list("ssl.enabled.protocols"),
            suites: list("ssl.cipher.suites"),
            verifies_host: get("ssl.endpoint.identification.algorithm")
                .is_none_or(|it| !it.is_empty()),
            client_auth: match &*text("ssl.client.auth") {
                "required" => ClientAuth::Required,
                "requested" => ClientAuth::Requested,
                _ => ClientAuth::None,
            },
            mapping_rules: get("ssl.principal.mapping.rules").unwrap_or("DEFAULT".into()),
        })
    }

    /// Applies the store locations that a broker's dynamic configuration sets for a listener.
    pub fn with_dynamic_locations(mut self, listener: &str, dynamic: &Overrides) -> Self {
        let prefix = format!("listener.name.{}", listener.to_lowercase());
        let stores = [&mut self.keystore, &mut self.truststore];
        for (name, store) in DYNAMIC_LOCATIONS.into_iter().zip(stores) {
            if let Some(path) = dynamic.get(&format!("{prefix}.{name}")) {
                (store.location, store.setting) = (Some(path.trim().into()), name);
                if name == DYNAMIC_LOCATIONS[0] {
                    self.separate_key = Store::default();
                }
            }
        }
        self
    }
}

/// Parses a SASL mechanism. The error is a sentence that lacks the setting's name at its start.
pub(super) fn mechanism(name: &str) -> Result<Mechanism, String> {
    Mechanism::named(&name.to_uppercase()).ok_or_else(|| {
        format!("cannot have {name:?}: Penstock has PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512")
    })
}

impl SaslCredentials {
    /// Reads credentials from a JAAS entry. `key` names the entry's setting in errors.
    pub(super) fn read(mechanism: Mechanism, entry: &str, key: &str) -> Result<Self, String> {
        let mut options = jaas::options(entry).map_err(|why| format!("{key} {why}"))?;
        let module = jaas::module_for(mechanism);
        match (options.remove("username"), options.remove("password")) {
            (Some(Secret(user)), Some(password)) => Ok(Self { mechanism, user, password }),
            _ => Err(format!(
                "{key} must give a username and a password, as in: {module} required \
                 username=\"NAME\" password=\"SECRET\";"
            )),
        }
    }
}

impl Outgoing {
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
            let named = mechanism(&get("sasl.mechanism").ok_or("sasl.mechanism is not set")?);
            let named = named.map_err(|why| format!("sasl.mechanism {why}"))?;
            let entry = get("sasl.jaas.config").unwrap_or_default();
            SaslCredentials::read(named, &entry, "sasl.jaas.config")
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
    ["security.protocol", "sasl.mechanism"].contains(&key)
        || super::security_table::BY_LISTENER.iter().any(|setting| setting.name == key)
}
