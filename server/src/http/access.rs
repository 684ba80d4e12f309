//! Decides which clients may use the console, and which `Host` headers name this node. Checking the
//! header stops DNS rebinding, by which another site's page could read the console.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hyper::http::uri::Authority;
use penstock_config::NodeConfig;

pub(crate) struct AccessPolicy {
    names: BTreeSet<String>,
    /// The listener is on loopback, so no scraper or probe uses a name that this node cannot know.
    pub is_loopback: bool,
    has_console: bool,
    is_secured: bool,
}

fn normalize(host: &str) -> String {
    host.trim_matches(['[', ']']).trim_end_matches('.').to_lowercase()
}

impl AccessPolicy {
    pub fn new(config: &NodeConfig, is_loopback: bool) -> Self {
        let machine = nix::unistd::gethostname().unwrap_or_default();
        let own = config.listeners.iter().map(|it| &it.advertised).chain(&config.http_listener);
        let own = own.chain(config.https_listener.iter().map(|(address, _)| address));
        let names = own.map(|address| &address.host).chain(&config.http_allowed_hosts);
        let names = names.map(String::as_str).chain(machine.to_str()).chain(["localhost"]);
        let names = names.map(normalize).filter(|name| !name.is_empty()).collect();
        let (has_console, is_secured) = (config.security.has_console, config.security.is_secured);
        Self { names, is_loopback, has_console, is_secured }
    }

    /// Checks whether a client of `http.listener` may use the console, which shows any record regardless of ACLs.
    pub fn allows_console(&self, local: IpAddr, peer: IpAddr) -> Result<(), &'static str> {
        let is_local = [local, peer].iter().all(|address| address.to_canonical().is_loopback());
        match (self.has_console, self.is_secured) {
            (false, _) => Err(
                "the console is off, as it is by default with authentication or ACLs. https.listener serves it to users who log in, and http.console.enable=true turns it on for loopback",
            ),
            (true, true) if !is_local => {
                Err("with authentication or ACLs on, the console answers on loopback only")
            }
            _ => Ok(()),
        }
    }

    /// Whether a `Host` header names this node, which received the request at `local`. Any port is
    /// accepted, since tunnels change the port.
    pub fn allows_host(&self, header: &str, local: IpAddr) -> bool {
        let authority = header.parse::<Authority>().ok().filter(|_| !header.contains('@'));
        authority.map(|authority| normalize(authority.host())).is_some_and(|host| {
            let is_here =
                |ip: IpAddr| ip.is_loopback() || ip.to_canonical() == local.to_canonical();
            self.names.contains(&host) || host.parse().is_ok_and(is_here)
        })
    }
}
