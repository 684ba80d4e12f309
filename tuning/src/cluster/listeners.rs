//! Checks for listeners beyond loopback that allow unauthenticated clients or send passwords in
//! cleartext.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use penstock_client::{Client, Metadata, Resource};
use penstock_config::{items, parse_voters};
use penstock_core::{Endpoint, NodeId};

use super::{Check, Cluster};
use crate::quoted;
use crate::report::CheckResults;
use crate::report::Severity::Warning;
use crate::text::some_of;

#[derive(Default)]
pub struct ExposedListeners {
    /// The listeners beyond loopback, each with the brokers that have it and their addresses.
    exposed: BTreeMap<Listener, Vec<String>>,
    /// Why some nodes' listeners are unknown.
    gaps: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Listener {
    name: String,
    protocol: String,
    requires_certificate: bool,
    has_plain: bool,
    /// The node's whole protocol map, which a fix must repeat.
    protocols: BTreeMap<String, String>,
}

type Settings = BTreeMap<String, String>;

pub fn find_exposed(
    metadata: &Metadata,
    unreachable: &BTreeMap<NodeId, String>,
    client: &mut Client,
) -> ExposedListeners {
    let (mut all, mut voters) = (ExposedListeners::default(), BTreeSet::new());
    for id in metadata.brokers.iter().map(|broker| broker.id) {
        let mut ask = || {
            ensure!(!unreachable.contains_key(&id), "cannot reach broker {id}");
            let configs = client.configs(Resource::Broker(id))?.into_iter();
            let settings = Settings::from_iter(configs.filter_map(|it| Some((it.name, it.value?))));
            let listed = settings.get("controller.quorum.voters").and_then(|it| parse_voters(it));
            voters.extend(listed.into_iter().flatten().map(|(id, _)| id));
            read(&settings).with_context(|| format!("broker {id} does not describe its listeners"))
        };
        match ask() {
            Ok(listeners) => listeners.into_iter().for_each(|(listener, at)| {
                all.exposed.entry(listener).or_default().push(format!("{at} on broker {id}"));
            }),
            Err(cause) => all.gaps.push(format!("{cause:#}")),
        }
    }
    voters.retain(|id| !metadata.is_live(*id));
    if !voters.is_empty() {
        let ids = some_of(voters);
        all.gaps.push(format!("cannot ask a controller that is no live broker: node {ids}"));
    }
    if metadata.brokers.is_empty() {
        all.gaps.push("the cluster names no live broker".into());
    }
    all
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

/// Reads one node's listeners that are not bound to loopback.
fn read(settings: &Settings) -> Option<Vec<(Listener, Endpoint)>> {
    let map = settings.get("listener.security.protocol.map")?.to_uppercase();
    let pairs = items(&map).filter_map(|pair| pair.split_once(':'));
    let mut protocols: BTreeMap<String, String> =
        pairs.map(|(name, protocol)| (name.trim().into(), protocol.trim().into())).collect();
    let controllers = settings.get("controller.listener.names").map_or("", String::as_str);
    for name in items(controllers) {
        protocols.entry(name.to_uppercase()).or_insert("PLAINTEXT".into());
    }
    let mut found = Vec::new();
    for item in items(settings.get("listeners")?) {
        let (name, address) = item.split_once("://")?;
        let (name, address) = (name.to_uppercase(), Endpoint::parse(address)?);
        let has = |key: &str, word: &str| {
            let own = settings.get(&format!("listener.name.{}.{key}", name.to_lowercase()));
            let value = own.or(settings.get(key)).map_or("", String::as_str);
            items(value).any(|item| item.eq_ignore_ascii_case(word))
        };
        let listener = Listener {
            requires_certificate: has("ssl.client.auth", "required"),
            has_plain: has("sasl.enabled.mechanisms", "PLAIN"),
            protocol: protocols.get(&name)?.clone(),
            protocols: protocols.clone(),
            name,
        };
        found.extend((!is_loopback(&address.host)).then_some((listener, address)));
    }
    Some(found)
}

fn restart_with(setting: &str, remark: &str) -> String {
    format!("penstock start ... --override {}  # {remark}", quoted(setting))
}

impl Listener {
    fn own_setting(&self, setting: &str) -> String {
        format!("listener.name.{}.{setting}", self.name.to_lowercase())
    }

    fn secure_fully(&self) -> String {
        let pairs = Vec::from_iter(self.protocols.iter().map(|(name, protocol)| {
            format!("{name}:{}", if *name == self.name { "SASL_SSL" } else { protocol })
        }));
        let setting = format!("listener.security.protocol.map={}", pairs.join(","));
        restart_with(&setting, "with keys and users, as in docs/security.md")
    }
}

/// Reports on every exposed listener. `judge` returns what is wrong with a listener, and the fix.
fn conclude(
    ExposedListeners { exposed, gaps }: &ExposedListeners,
    results: &mut CheckResults,
    all_is_well: &str,
    judge: impl Fn(&Listener) -> Option<(&'static str, [String; 2])>,
) -> Result<()> {
    let mut is_well = gaps.is_empty();
    for (listener, places) in exposed {
        let Some((fault, fix)) = judge(listener) else { continue };
        let found = format!("the listener {} {fault}, at {}", listener.name, some_of(places));
        results.find(Warning, found, fix);
        is_well = false;
    }
    gaps.iter().for_each(|gap| results.unchecked(gap));
    if is_well {
        results.pass(all_is_well);
    }
    Ok(())
}

pub const UNAUTHENTICATED: Check = Check {
    id: "unauthenticated-listener",
    why: "Whoever reaches it is User:ANONYMOUS. Unless ACLs forbid it, they can read, write and \
          delete any topic, and on a controller's listener they can pose as a node.",
    run: unauthenticated,
};

fn unauthenticated(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    let well = "no listener beyond loopback accepts a connection without SASL or mTLS";
    conclude(&cluster.listeners, results, well, |listener| match &*listener.protocol {
        "PLAINTEXT" => {
            let near = format!("# or in listeners, bind {} to localhost", listener.name);
            Some(("takes anyone, in plaintext", [listener.secure_fully(), near]))
        }
        "SSL" if !listener.requires_certificate => {
            let setting = listener.own_setting("ssl.client.auth=required");
            let fix = [restart_with(&setting, "or else:"), listener.secure_fully()];
            Some(("has TLS, but takes clients without a certificate", fix))
        }
        _ => None,
    })
}

pub const CLEAR_PASSWORDS: Check = Check {
    id: "cleartext-password",
    why: "PLAIN sends the password itself, so whoever can watch the network can impersonate that user.",
    run: clear_passwords,
};

fn clear_passwords(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    let well = "no listener beyond loopback takes PLAIN without TLS";
    conclude(&cluster.listeners, results, well, |listener| {
        (listener.protocol == "SASL_PLAINTEXT" && listener.has_plain).then(|| {
            let setting =
                listener.own_setting("sasl.enabled.mechanisms=SCRAM-SHA-256,SCRAM-SHA-512");
            let fix = [restart_with(&setting, "or else:"), listener.secure_fully()];
            ("takes PLAIN without TLS", fix)
        })
    })
}
