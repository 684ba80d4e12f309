//! The security settings of a node's listeners, and of its connections to other nodes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use penstock_core::Millis;
use penstock_core::access::{Authorizer, Mechanism};

use super::channel::{Outgoing, SaslCredentials, mechanism};
use super::setting::{Conflict, Values, items};
use super::syntax::{
    ADDRESS_LIMITS, CONTROLLER_NAMES, MAP, PROTOCOLS, controller_names, has_host_names,
    named_listeners, parse_address_limits, parse_protocol_map,
};
use super::tls::{ClientAuth, Tls};
use super::{Host, Overrides, Secret, TokenValidation, broker_table, jaas};

const JAAS: &str = "sasl.jaas.config";
const ENABLED: &str = "sasl.enabled.mechanisms";

#[derive(Clone, Debug)]
pub struct SecurityConfig {
    pub authorizer: Option<Authorizer>,
    pub to_brokers: Outgoing,
    /// The controller listener's name, and how to connect to it.
    pub to_controllers: (String, Outgoing),
    pub auth_timeout_ms: Millis,
    pub max_pre_auth_bytes: usize,
    pub failure_delay_ms: Millis,
    /// Whether any listener authenticates clients, or ACLs are enabled.
    pub is_secured: bool,
    pub has_console: bool,
    /// `None` if the node keeps no audit log.
    pub audit: Option<AuditConfig>,
}

#[derive(Clone, Debug)]
pub struct AuditConfig {
    /// The directory, if it is not the default.
    pub dir: Option<PathBuf>,
    pub max_bytes: u64,
}

/// The TLS and SASL settings of one listener.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Incoming {
    pub tls: Option<Tls>,
    pub sasl: Option<Sasl>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sasl {
    /// The enabled mechanisms, of which there is at least one.
    pub mechanisms: Vec<Mechanism>,
    /// The passwords that the settings give for PLAIN, by user.
    pub plain_users: BTreeMap<String, Secret>,
    /// The shortest `connections.max.reauth.ms` among the enabled mechanisms.
    pub session_ms: Option<Millis>,
    /// Set if OAUTHBEARER is enabled.
    pub oauth: Option<TokenValidation>,
}

impl Sasl {
    /// Whether PLAIN also accepts the passwords of SCRAM users. As in Kafka, a listener that lists
    /// its PLAIN users and does not enable SCRAM accepts only the listed users.
    pub fn plain_takes_scram_users(&self) -> bool {
        self.plain_users.is_empty()
            || self.mechanisms.iter().any(|it| matches!(it, Mechanism::Scram(_)))
    }
}

impl Incoming {
    fn authenticates(&self) -> bool {
        self.sasl.is_some()
            || self.tls.as_ref().is_some_and(|tls| tls.client_auth != ClientAuth::None)
    }

    pub fn protocol(&self) -> &'static str {
        PROTOCOLS[2 * usize::from(self.sasl.is_some()) + usize::from(self.tls.is_some())]
    }
}

/// The settings as one listener sees them: its own, then the node's, then the defaults.
pub(super) struct ListenerSettings<'a> {
    listener: &'a str,
    protocol: String,
    /// The settings as given, including secrets.
    set: &'a Overrides,
}

impl<'a> ListenerSettings<'a> {
    /// Finds a listener's protocol. `key` is the setting that names the listener, for errors.
    pub fn new(
        key: &'static str,
        listener: &'a str,
        values: &impl Values,
        set: &'a Overrides,
    ) -> Result<Self, Conflict> {
        let map = parse_protocol_map(&values.get::<String>(MAP)).unwrap_or_default();
        let is_controller = controller_names(values).iter().any(|name| name == listener);
        // Anyone who reaches a controller listener can change anything, so it defaults to plaintext
        // only if every listener is plaintext.
        let is_all_plaintext = || match set.contains_key(MAP) {
            true => map.values().all(|protocol| protocol == "PLAINTEXT"),
            false => {
                named_listeners(set).iter().all(|it| map.get(it).is_none_or(|it| it == "PLAINTEXT"))
            }
        };
        let protocol = match map.get(listener) {
            Some(protocol) => protocol.clone(),
            None if is_controller && !PROTOCOLS.contains(&listener) && is_all_plaintext() => {
                "PLAINTEXT".into()
            }
            None => {
                let is_unnamed = listener == "CONTROLLER" && !is_controller;
                let place = if is_unnamed { CONTROLLER_NAMES } else { MAP };
                let problem =
                    format!("{key} names {listener}, which has no protocol: add it to {place}");
                return Err((key, problem));
            }
        };
        Ok(Self { listener, protocol, set })
    }

    fn own_key(&self, name: &str) -> String {
        format!("listener.name.{}.{name}", self.listener.to_lowercase())
    }

    fn get(&self, name: &str) -> Option<String> {
        let set = self.set.get(&self.own_key(name)).or(self.set.get(name));
        set.map(|value| value.trim()).or(broker_table::ALL[name].default).map(String::from)
    }

    /// A mechanism's value for a setting, with the key that gives the value or that should give it.
    fn for_mechanism(&self, mechanism: Mechanism, name: &str) -> (String, String) {
        let key = self.own_key(&format!("{}.{name}", mechanism.name().to_lowercase()));
        let keys = [key.clone(), self.own_key(name), name.into()];
        let found = keys.into_iter().find_map(|key| Some((self.set.get(&key)?.trim().into(), key)));
        found.map_or((key, String::new()), |(value, key)| (key, value))
    }

    /// An OAuth setting, which may have the mechanism in its prefix too.
    fn get_for_oauth(&self, name: &str) -> Option<String> {
        let (key, value) = self.for_mechanism(Mechanism::OAuthBearer, name);
        let default = || broker_table::ALL.get(name)?.default.map(String::from);
        self.set.contains_key(&key).then_some(value).or_else(default)
    }

    fn tls(&self) -> Result<Option<Tls>, Conflict> {
        if !self.protocol.ends_with("SSL") {
            return Ok(None);
        }
        let mut tls = Tls::read(&|name| self.get(name))
            .map_err(|why| ("", format!("for the listener {}, {why}", self.listener)))?;
        if self.protocol == "SASL_SSL" && !self.set.contains_key(&self.own_key("ssl.client.auth")) {
            tls.client_auth = ClientAuth::None;
        }
        Ok(Some(tls))
    }

    /// The SASL settings, without `oauth`, which only the serving side needs.
    fn sasl(&self) -> Result<Option<Sasl>, Conflict> {
        if !self.protocol.starts_with("SASL") {
            return Ok(None);
        }
        let refusal =
            |why| (ENABLED, format!("for the listener {}, {ENABLED} {why}", self.listener));
        let enabled = self.get(ENABLED).unwrap_or_default();
        let mechanisms =
            items(&enabled).map(mechanism).collect::<Result<Vec<_>, _>>().map_err(refusal)?;
        if mechanisms.is_empty() {
            return Err(refusal("cannot be empty".into()));
        }
        let mut plain_users = BTreeMap::new();
        for mechanism in &mechanisms {
            let (key, entry) = self.for_mechanism(*mechanism, JAAS);
            let options = jaas::options(&entry).map_err(|why| (JAAS, format!("{key} {why}")))?;
            let user =
                |(key, secret): (String, _)| Some((key.strip_prefix("user_")?.into(), secret));
            let users = options.into_iter().filter_map(user);
            plain_users.extend(users.filter(|_| *mechanism == Mechanism::Plain));
        }
        let reauth_ms =
            |it: &Mechanism| self.for_mechanism(*it, "connections.max.reauth.ms").1.parse().ok();
        let session_ms = mechanisms.iter().filter_map(reauth_ms).filter(|ms| *ms > 0).min();
        Ok(Some(Sasl { mechanisms, plain_users, session_ms, oauth: None }))
    }

    fn token_validation(&self) -> Result<TokenValidation, Conflict> {
        let options = jaas::options(&self.for_mechanism(Mechanism::OAuthBearer, JAAS).1);
        options
            .and_then(|options| TokenValidation::read(&|name| self.get_for_oauth(name), &options))
            .map_err(|why| (ENABLED, format!("for the listener {}, {why}", self.listener)))
    }

    pub fn incoming(&self) -> Result<Incoming, Conflict> {
        let mut incoming = Incoming { tls: self.tls()?, sasl: self.sasl()? };
        if let Some(sasl) = &mut incoming.sasl
            && sasl.mechanisms.contains(&Mechanism::OAuthBearer)
        {
            sasl.oauth = Some(self.token_validation()?);
        }
        let lacks = |key, what: &str| {
            Err(("listeners", format!("the listener {} {what}: set {key}", self.listener)))
        };
        match &incoming.tls {
            Some(tls) if !tls.keystore.is_set() => {
                lacks("ssl.keystore.location", "uses TLS, and has no key")
            }
            // Without a trust store, any public CA could issue a client certificate for any user.
            Some(tls) if tls.client_auth != ClientAuth::None && !tls.truststore.is_set() => {
                lacks("ssl.truststore.location", "asks for certificates, and trusts none")
            }
            _ => Ok(incoming),
        }
    }

    /// How to connect to this listener. `key` is the setting that picks the SASL mechanism.
    fn outgoing(&self, key: &'static str, is_served_here: bool) -> Result<Outgoing, Conflict> {
        let credentials = |sasl: Sasl| {
            let named = self.get(key).filter(|name| !name.is_empty()).map(|name| mechanism(&name));
            // Replication should not depend on an identity provider unless the operator says so.
            let default = sasl.mechanisms.iter().min_by_key(|it| **it == Mechanism::OAuthBearer);
            let default = *default.expect("a mechanism is enabled");
            let chosen = named.unwrap_or(Ok(default)).map_err(|why| format!("{key} {why}"))?;
            if is_served_here && !sasl.mechanisms.contains(&chosen) {
                let (name, listener) = (chosen.name(), self.listener);
                return Err(format!(
                    "{key} is {name}, which {ENABLED} lacks for the listener {listener}"
                ));
            }
            let (key, entry) = self.for_mechanism(chosen, JAAS);
            SaslCredentials::read(chosen, &entry, &key, &|name| self.get_for_oauth(name))
                .map_err(|why| format!("nodes authenticate to each other, so {why}"))
        };
        let credentials =
            self.sasl()?.map(credentials).transpose().map_err(|problem| (key, problem))?;
        Ok(Outgoing { tls: self.tls()?, credentials })
    }
}

impl SecurityConfig {
    pub(super) fn read(
        values: &impl Values,
        set: &Overrides,
        listeners: &BTreeMap<&str, &Incoming>,
        inter_broker_listener: &str,
    ) -> Result<Self, Conflict> {
        let is_here = |name: &str| listeners.contains_key(name);
        let outgoing = |named_by, name: &str, key| {
            ListenerSettings::new(named_by, name, values, set)?.outgoing(key, is_here(name))
        };
        let to_brokers = is_here(inter_broker_listener).then(|| {
            outgoing("listeners", inter_broker_listener, "sasl.mechanism.inter.broker.protocol")
        });
        // A broker without a controller listener still connects to controllers, under the first
        // controller listener name.
        let to_controllers = controller_names(values).into_iter().next().map(|name| {
            outgoing(CONTROLLER_NAMES, &name, "sasl.mechanism.controller.protocol")
                .map(|how| (name.clone(), how))
        });
        let authorizer =
            values.text("authorizer.class.name").map(|_| authorizer(values)).transpose()?;
        let is_secured = authorizer.is_some() || listeners.values().any(|it| it.authenticates());
        let audits =
            values.text("audit.log.enable").map_or(is_secured, |_| values.flag("audit.log.enable"));
        Ok(Self {
            audit: audits.then(|| AuditConfig {
                dir: values.optional("audit.log.dir"),
                max_bytes: values.get("audit.log.max.bytes"),
            }),
            authorizer,
            to_brokers: to_brokers.transpose()?.unwrap_or_default(),
            to_controllers: to_controllers.transpose()?.unwrap_or_default(),
            auth_timeout_ms: values.get("authentication.timeout.ms"),
            max_pre_auth_bytes: values.get("sasl.server.max.receive.size"),
            failure_delay_ms: values.get("connection.failed.authentication.delay.ms"),
            is_secured,
            has_console: values
                .text("http.console.enable")
                .map_or(!is_secured, |_| values.flag("http.console.enable")),
        })
    }
}

fn authorizer(values: &impl Values) -> Result<Authorizer, Conflict> {
    const KEY: &str = "super.users";
    let listed = values.get::<String>(KEY);
    let users = listed.split(';').map(str::trim).filter(|user| !user.is_empty());
    match users.clone().find(|user| !user.contains(':') || user.contains(",User:")) {
        Some(user) => {
            Err((KEY, format!("{KEY} cannot have {user:?}: write it as User:alice;User:bob")))
        }
        None => Ok(Authorizer {
            super_users: users.map(String::from).collect(),
            allows_if_no_acl: values.flag("allow.everyone.if.no.acl.found"),
        }),
    }
}

/// Replaces each host name in `max.connections.per.ip.overrides` with its IP addresses.
pub(super) fn resolve_limited_hosts(set: &mut Overrides, host: &dyn Host) -> Result<(), Conflict> {
    let text = set.get_mut(ADDRESS_LIMITS).filter(|text| has_host_names(text));
    let Some(text) = text else { return Ok(()) };
    let mut limits = Vec::new();
    for (name, limit) in parse_address_limits(text).unwrap_or_default() {
        let addresses = name.parse().map(|address| vec![address]).or_else(|_| host.addresses(name));
        let addresses = addresses.map_err(|error| {
            (ADDRESS_LIMITS, format!("{ADDRESS_LIMITS} has {name}, which has no address: {error}"))
        })?;
        limits.extend(addresses.iter().map(|address| format!("{address}:{limit}")));
    }
    limits.dedup();
    *text = limits.join(",");
    Ok(())
}
