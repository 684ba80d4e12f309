//! Who is served, and which `Host` headers are this node's. A page elsewhere can point a name of
//! its own at this address, and the browser would then let it read whatever is served here.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hyper::http::uri::Authority;
use penstock_config::NodeConfig;

pub(crate) struct Guard {
    names: BTreeSet<String>,
    /// Then no scraper or probe comes by a name that this node cannot know.
    pub is_loopback: bool,
    has_console: bool,
    is_secured: bool,
}

fn plain(host: &str) -> String {
    host.trim_matches(['[', ']']).trim_end_matches('.').to_lowercase()
}

impl Guard {
    pub fn new(config: &NodeConfig, is_loopback: bool) -> Self {
        let machine = nix::unistd::gethostname().unwrap_or_default();
        let own = config.listeners.iter().map(|it| &it.advertised).chain(&config.http_listener);
        let names = own.map(|address| &address.host).chain(&config.http_allowed_hosts);
        let names = names.map(String::as_str).chain(machine.to_str()).chain(["localhost"]);
        let (has_console, is_secured) = (config.security.has_console, config.security.is_secured);
        Self {
            has_console,
            is_secured,
            names: names.map(plain).filter(|name| !name.is_empty()).collect(),
            is_loopback,
        }
    }

    /// The console shows any record to anyone who reaches it, whatever the ACLs say.
    pub fn opens_console(&self, local: IpAddr, peer: IpAddr) -> Result<(), &'static str> {
        let is_near = [local, peer].iter().all(|address| address.to_canonical().is_loopback());
        match (self.has_console, self.is_secured) {
            (false, _) => Err(
                "the console is off, as it is by default with authentication or ACLs. http.console.enable=true turns it on",
            ),
            (true, true) if !is_near => {
                Err("with authentication or ACLs on, the console answers on loopback only")
            }
            _ => Ok(()),
        }
    }

    /// `local` is the address that the request came to. Any port will do, since tunnels change it.
    pub fn admits(&self, header: &str, local: IpAddr) -> bool {
        let authority = header.parse::<Authority>().ok().filter(|_| !header.contains('@'));
        authority.map(|authority| plain(authority.host())).is_some_and(|host| {
            let is_here =
                |ip: IpAddr| ip.is_loopback() || ip.to_canonical() == local.to_canonical();
            self.names.contains(&host) || host.parse().is_ok_and(is_here)
        })
    }
}
