//! A host and port.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    /// A host name or an address. An IPv6 address has no brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Reads `HOST:PORT`, with an IPv6 host in brackets or not. The host may be empty.
    pub fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        let is_ipv6 =
            |host: &str| host.split('%').next().is_some_and(|it| it.parse::<Ipv6Addr>().is_ok());
        let host = match host.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']').filter(|host| is_ipv6(host))?,
            None if is_ipv6(host) => host,
            None if host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b)) => host,
            None => return None,
        };
        Some(Self { host: host.into(), port: port.parse().ok()? })
    }

    /// Whether the host means "every interface", and so cannot be connected to.
    pub fn is_wildcard(&self) -> bool {
        self.host.is_empty() || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
