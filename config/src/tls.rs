//! The TLS settings of one side of a connection, which brokers and clients share.

use std::path::PathBuf;

use super::setting::items;
use super::{Overrides, Secret};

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
