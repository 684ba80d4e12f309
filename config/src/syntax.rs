//! Parses the settings whose values have a syntax of their own: endpoints, voters, listeners, CPUs
//! and per-address limits.

use std::collections::BTreeMap;
use std::net::IpAddr;

use penstock_core::{Endpoint, NodeId};

use super::Overrides;
use super::setting::{Values, items};

pub(super) const PROTOCOLS: &[&str] = &["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];
pub(super) const MAP: &str = "listener.security.protocol.map";
pub(super) const CONTROLLER_NAMES: &str = "controller.listener.names";
pub(super) const ADDRESS_LIMITS: &str = "max.connections.per.ip.overrides";
/// The size of the kernel's default CPU set.
const MAX_CPUS: usize = 1024;

fn parse_remote(text: &str) -> Option<Endpoint> {
    Endpoint::parse(text).filter(|endpoint| !endpoint.host.is_empty())
}

pub(super) fn parse_endpoints(text: &str) -> Option<Vec<Endpoint>> {
    // A listener name before the address is a common habit, and is ignored.
    items(text).map(|item| parse_remote(item.rsplit("://").next()?)).collect()
}

/// Reads `ID@HOST:PORT,...`, in order of id.
pub fn parse_voters(text: &str) -> Option<Vec<(NodeId, Endpoint)>> {
    let voter = |item: &str| {
        let (id, endpoint) = item.split_once('@')?;
        Some((NodeId(id.parse().ok().filter(|&id| id >= 0)?), parse_remote(endpoint)?))
    };
    let mut voters = items(text).map(voter).collect::<Option<Vec<_>>>()?;
    voters.sort();
    voters.windows(2).all(|pair| pair[0].0 != pair[1].0).then_some(voters)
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

/// Reads a list such as `0,2-3`.
pub(super) fn parse_cpus(text: &str) -> Option<Vec<usize>> {
    let cpu = |text: &str| text.trim().parse().ok().filter(|&cpu| cpu < MAX_CPUS);
    let mut cpus = Vec::new();
    for item in items(text) {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = cpu(first)?..=cpu(last)?;
        if range.is_empty() || cpus.iter().any(|earlier| range.contains(earlier)) {
            return None;
        }
        cpus.extend(range);
    }
    Some(cpus)
}

/// Reads a list such as `10.0.0.1:100,[::1]:5,gateway:50`.
pub(super) fn parse_address_limits(text: &str) -> Option<Vec<(&str, usize)>> {
    let limits = items(text).map(|item| {
        let (host, count) = item.rsplit_once(':')?;
        let host = host.trim().trim_matches(['[', ']']);
        (!host.is_empty()).then_some((host, count.trim().parse().ok()?))
    });
    limits.collect()
}

/// Whether a list of per-address limits has a host name rather than an IP address.
pub(super) fn has_host_names(text: &str) -> bool {
    let limits = parse_address_limits(text).unwrap_or_default();
    limits.iter().any(|(host, _)| host.parse::<IpAddr>().is_err())
}

pub(super) fn address_limits(values: &impl Values) -> BTreeMap<IpAddr, usize> {
    let text = values.get::<String>(ADDRESS_LIMITS);
    let limits = parse_address_limits(&text).unwrap_or_default().into_iter();
    let each = limits
        .filter_map(|(host, limit)| Some((host.parse::<IpAddr>().ok()?.to_canonical(), limit)));
    each.collect()
}
