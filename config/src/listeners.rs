//! Works out a node's listeners, and refuses those that it could not serve as asked.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::broker_table::PROTOCOLS;
use super::node::Conflict;
use super::security::Scope;
use super::setting::{Values, items};
use super::{Endpoint, Host, Incoming, NodeConfig, Overrides};

pub(super) const MAP: &str = "listener.security.protocol.map";
pub(super) const CONTROLLER_NAMES: &str = "controller.listener.names";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// In upper case.
    pub name: String,
    /// An empty host means every interface.
    pub bind: Endpoint,
    /// Always has a host that others can connect to.
    pub advertised: Endpoint,
    pub is_controller: bool,
    pub security: Incoming,
}

pub(super) fn parse_listeners(text: &str) -> Option<Vec<(String, Endpoint)>> {
    let listener = |item: &str| {
        let (name, endpoint) = item.split_once("://")?;
        let is_word = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        (!name.is_empty() && name.chars().all(is_word)).then_some(())?;
        Some((name.to_uppercase(), Endpoint::parse(endpoint)?))
    };
    items(text).map(listener).collect()
}

pub(super) fn parse_protocol_map(text: &str) -> Option<BTreeMap<String, String>> {
    let entry = |item: &str| {
        let (name, protocol) = item.split_once(':')?;
        let (name, protocol) = (name.trim().to_uppercase(), protocol.trim().to_uppercase());
        PROTOCOLS.contains(&protocol.as_str()).then_some((name, protocol))
    };
    let entries: Vec<_> = items(text).map(entry).collect::<Option<_>>()?;
    let map: BTreeMap<_, _> = entries.iter().cloned().collect();
    entries.iter().all(|(name, protocol)| map[name] == *protocol).then_some(map)
}

/// The listeners that a node serves or connects to, in upper case.
pub(super) fn named_listeners(set: &Overrides) -> Vec<String> {
    let text = |key: &str| set.get(key).map_or("", String::as_str);
    let listeners = set.get("listeners").map_or("PLAINTEXT://:9092", String::as_str);
    let served = parse_listeners(listeners).unwrap_or_default().into_iter().map(|it| it.0);
    served.chain(items(text(CONTROLLER_NAMES)).map(str::to_uppercase)).collect()
}

pub(super) fn controller_names(values: &impl Values) -> Vec<String> {
    values.list(CONTROLLER_NAMES).iter().map(|name| name.to_uppercase()).collect()
}

fn named(values: &impl Values, key: &'static str) -> Result<Vec<(String, Endpoint)>, Conflict> {
    let list = parse_listeners(&values.get::<String>(key)).unwrap_or_default();
    for (i, (name, _)) in list.iter().enumerate() {
        if list[..i].iter().any(|(earlier, _)| earlier == name) {
            return Err((key, format!("{key} names {name} twice: each needs a name of its own")));
        }
    }
    Ok(list)
}

/// `set` has the secrets.
pub(super) fn read(
    values: &impl Values,
    set: &Overrides,
    host: &dyn Host,
) -> Result<Vec<Listener>, Conflict> {
    const KEY: &str = "advertised.listeners";
    let (bound, advertised) = (named(values, "listeners")?, named(values, KEY)?);
    let controller_names = controller_names(values);
    for (name, endpoint) in &advertised {
        if !bound.iter().any(|(other, _)| other == name) && !controller_names.contains(name) {
            return Err((KEY, format!("{KEY} names {name}, which is not in listeners")));
        }
        if endpoint.is_wildcard() && !endpoint.host.is_empty() {
            let fix = "give a name or address that reaches this node";
            return Err((KEY, format!("{KEY} has {endpoint}, which nobody can connect to: {fix}")));
        }
    }
    let host_name = OnceCell::new();
    let listener = |(name, bind): (String, Endpoint)| {
        let given = advertised.iter().find(|(other, _)| *other == name);
        let mut advertised = given.map_or(&bind, |(_, endpoint)| endpoint).clone();
        if advertised.is_wildcard() {
            advertised.host = host_name.get_or_init(|| host.name()).clone();
        }
        let security = Scope::new("listeners", &name, values, set)?.incoming()?;
        Ok(Listener {
            is_controller: controller_names.contains(&name),
            name,
            bind,
            advertised,
            security,
        })
    };
    bound.into_iter().map(listener).collect()
}

pub(super) fn check(config: &NodeConfig) -> Result<(), Conflict> {
    check_ports(&config.listeners)?;
    check_roles(config)
}

fn check_ports(listeners: &[Listener]) -> Result<(), Conflict> {
    for (i, later) in listeners.iter().enumerate() {
        let clashes = |earlier: &&Listener| {
            let (a, b) = (&earlier.bind, &later.bind);
            let overlap = a.host == b.host || a.host.is_empty() || b.host.is_empty();
            a.port == b.port && a.port != 0 && overlap
        };
        if let Some(earlier) = listeners[..i].iter().find(clashes) {
            let (a, b, port) = (&earlier.name, &later.name, later.bind.port);
            return Err(("listeners", format!("listeners {a} and {b} cannot share port {port}")));
        }
    }
    Ok(())
}

fn check_roles(config: &NodeConfig) -> Result<(), Conflict> {
    let (controllers, brokers): (Vec<_>, Vec<_>) =
        config.listeners.iter().partition(|listener| listener.is_controller);
    let needs_controller_port = config.is_controller && !config.is_alone_by_default();
    let problem = match (controllers.first(), brokers.first()) {
        (None, _) if needs_controller_port => format!(
            "listeners has none for the controller: add one such as CONTROLLER://:9093, \
             and name it in {CONTROLLER_NAMES}"
        ),
        (_, None) if config.is_broker => {
            "listeners has none for clients: add one such as PLAINTEXT://:9092".into()
        }
        (Some(Listener { name, .. }), _) if !config.is_controller => format!(
            "listeners has the controller listener {name}, but process.roles lacks controller"
        ),
        (_, Some(Listener { name, .. })) if !config.is_broker => format!(
            "listeners has {name}, which is not in {CONTROLLER_NAMES}, \
             but process.roles lacks broker"
        ),
        _ => return check_inter_broker(config, &brokers),
    };
    Err(("listeners", problem))
}

fn check_inter_broker(config: &NodeConfig, brokers: &[&Listener]) -> Result<(), Conflict> {
    const KEY: &str = "inter.broker.listener.name";
    const PROTOCOL: &str = "security.inter.broker.protocol";
    let names: Vec<_> = brokers.iter().map(|listener| listener.name.as_str()).collect();
    let wanted = config.inter_broker_listener.as_str();
    let spoken = config.listener_for_brokers().map(|listener| listener.security.protocol());
    match (spoken, config.values.get(PROTOCOL)) {
        _ if !config.is_broker => Ok(()),
        _ if !names.contains(&wanted) => Err((
            KEY,
            format!("{KEY} cannot be {wanted:?}: it must be one of {}", names.join(", ")),
        )),
        (Some(spoken), Some(asked)) if spoken != asked && asked != "PLAINTEXT" => Err((
            PROTOCOL,
            format!("{PROTOCOL} is {asked}, but the brokers' listener {wanted} speaks {spoken}"),
        )),
        _ => Ok(()),
    }
}
