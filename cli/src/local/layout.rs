//! Each local node's ports, cores, paths and settings.

use std::net::TcpListener;
use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};
use penstock_config::DEFAULT_HTTP_LISTENER;
use penstock_core::Endpoint;
use penstock_host::local_cluster::{MAX_VOTERS, Properties, member_properties, properties};

pub const ROOT: &str = "penstock-data";

/// The settings that identify or connect the nodes, so that one override cannot apply to all of
/// them.
pub const RESERVED: [&str; 12] = [
    "advertised.listeners",
    "broker.id",
    "controller.listener.names",
    "controller.quorum.bootstrap.servers",
    "controller.quorum.voters",
    "inter.broker.listener.name",
    "listeners",
    "log.dir",
    "log.dirs",
    "metadata.log.dir",
    "node.id",
    "process.roles",
];

pub const HTTP_LISTENER: &str = "http.listener";

pub struct Layout<'a> {
    pub nodes: u16,
    pub overrides: &'a [(String, String)],
    first_port: u16,
    cpus: Vec<usize>,
    /// The first node's HTTP listener. The other nodes count up from its port.
    console: Option<Endpoint>,
}

pub fn data_dir(id: u16) -> String {
    format!("{ROOT}/node-{id}")
}

pub fn settings_file(id: u16) -> String {
    format!("{}.properties", data_dir(id))
}

/// The command that starts one node. It names the program as the user did, since it may not be on
/// the `PATH`.
pub fn start_command(id: u16) -> String {
    let program = std::env::args_os().next().unwrap_or_else(|| "penstock".into());
    format!("{} start {}", program.display(), settings_file(id))
}

/// The first node's HTTP listener: the override if there is one, or else the first that leaves a free
/// port for each node. The search begins at the default, or with `--port` after the cluster's ports.
fn first_console(
    nodes: u16,
    taken: RangeInclusive<u16>,
    overrides: &[(String, String)],
) -> Result<Option<Endpoint>> {
    ensure!(
        std::env::var_os("KAFKA_HTTP_LISTENER").is_none_or(|value| value.is_empty()),
        "variable KAFKA_HTTP_LISTENER would give every node the same port. With --nodes, use \
         --override {HTTP_LISTENER}=HOST:PORT, from which they count up"
    );
    let Some((_, given)) = overrides.iter().rfind(|(key, _)| key.trim() == HTTP_LISTENER) else {
        let usual = Endpoint::parse(DEFAULT_HTTP_LISTENER).expect("the default is an address");
        let from = if *taken.start() == super::DEFAULT_PORT { usual.port } else { *taken.end() };
        let is_free =
            |port: u16| !taken.contains(&port) && TcpListener::bind((&*usual.host, port)).is_ok();
        let mut firsts = (from..=u16::MAX - nodes).chain(usual.port..from.min(u16::MAX - nodes));
        let port = firsts.find(|first| (*first..first + nodes).all(is_free));
        return Ok(port.map(|port| Endpoint { port, ..usual }));
    };
    let first = Endpoint::parse(given.trim());
    let fits = |first: &Endpoint| first.port > 0 && first.port.checked_add(nodes - 1).is_some();
    ensure!(
        first.as_ref().is_none_or(fits),
        "--override: {HTTP_LISTENER} needs {nodes} ports, one for each node, between 1 and 65535"
    );
    Ok(first)
}

impl<'a> Layout<'a> {
    pub fn new(
        nodes: u16,
        first_port: u16,
        cpus: Vec<usize>,
        overrides: &'a [(String, String)],
    ) -> Result<Self> {
        let ports = nodes + nodes.min(MAX_VOTERS as u16);
        ensure!(
            first_port.checked_add(ports - 1).is_some(),
            "--nodes {nodes} needs {ports} ports from {first_port} on, and they end at 65535. \
             Choose a lower --port"
        );
        for key in RESERVED {
            let variable = format!("KAFKA_{}", key.replace('.', "_").to_uppercase());
            let origin = if overrides.iter().any(|(given, _)| given.trim() == key) {
                "--override".into()
            } else if std::env::var_os(&variable).is_some() {
                format!("variable {variable}")
            } else {
                continue;
            };
            bail!(
                "{origin}: {key} cannot be set with --nodes, which chooses it for each node. \
                 --port moves the ports, and the data goes under the working directory"
            );
        }
        let console = first_console(nodes, first_port..=first_port + (ports - 1), overrides)?;
        Ok(Self { nodes, overrides, first_port, cpus, console })
    }

    pub fn console(&self, id: u16) -> Option<Endpoint> {
        self.console.clone().map(|first| Endpoint { port: first.port + (id - 1), ..first })
    }

    pub fn ids(&self) -> RangeInclusive<u16> {
        1..=self.nodes
    }

    pub fn address(&self, id: u16) -> String {
        format!("127.0.0.1:{}", self.first_port + (id - 1))
    }

    /// A node's CPUs. CPUs are assigned round-robin, and shared only if there are fewer than nodes.
    fn cpus_of(&self, id: u16) -> impl Iterator<Item = &usize> {
        self.cpus.iter().skip(usize::from(id - 1) % self.cpus.len()).step_by(self.nodes.into())
    }

    /// All of a node's settings, so that its file alone can start the node again.
    pub fn settings(&self, id: u16) -> Properties {
        let brokers: Vec<_> = self.ids().map(|id| self.address(id)).collect();
        let controllers = self.ids().take(MAX_VOTERS).map(|id| self.address(self.nodes + id));
        let cpus: Vec<_> = self.cpus_of(id).map(usize::to_string).collect();
        let mut settings = member_properties(id.into(), &brokers, &Vec::from_iter(controllers));
        settings.extend(properties([
            ("log.dirs", &data_dir(id)),
            ("shard.cpus", &cpus.join(",")),
            ("default.replication.factor", &self.nodes.min(3).to_string()),
        ]));
        for (key, value) in self.overrides {
            settings.retain(|(earlier, _)| earlier != key.trim());
            settings.push((key.trim().into(), value.trim().into()));
        }
        if let Some(address) = self.console(id) {
            settings.retain(|(key, _)| key != HTTP_LISTENER);
            settings.push((HTTP_LISTENER.into(), address.to_string()));
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::Layout;

    #[test]
    fn nodes_share_a_core_only_when_there_are_too_few() {
        let deal = |nodes, cpus: &[usize]| -> Vec<Vec<usize>> {
            let layout =
                Layout { console: None, nodes, overrides: &[], first_port: 1, cpus: cpus.into() };
            layout.ids().map(|id| layout.cpus_of(id).copied().collect()).collect()
        };
        assert_eq!(deal(3, &[4, 6]), [[4], [6], [4]]);
        assert_eq!(deal(2, &[0, 1, 2, 3, 4]), [vec![0, 2, 4], vec![1, 3]]);
        assert_eq!(deal(1, &[0, 1]), [[0, 1]]);
    }
}
