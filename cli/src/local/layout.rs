//! Each local node's ports, cores, paths and settings.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};

pub const ROOT: &str = "penstock-data";
/// More would slow every commit, for faults that one machine does not have.
const MAX_VOTERS: u16 = 5;

/// The settings that tell the nodes apart or join them, which no common value can replace.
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

pub struct Layout<'a> {
    pub nodes: u16,
    pub overrides: &'a [(String, String)],
    first_port: u16,
    cpus: Vec<usize>,
}

pub fn data_dir(id: u16) -> String {
    format!("{ROOT}/node-{id}")
}

pub fn settings_file(id: u16) -> String {
    format!("{}.properties", data_dir(id))
}

/// Names the program as the user did, since it may not be on their path.
pub fn start_command(id: u16) -> String {
    let program = std::env::args_os().next().unwrap_or_else(|| "penstock".into());
    format!("{} start {}", program.display(), settings_file(id))
}

impl<'a> Layout<'a> {
    pub fn new(
        nodes: u16,
        first_port: u16,
        cpus: Vec<usize>,
        overrides: &'a [(String, String)],
    ) -> Result<Self> {
        let ports = nodes + nodes.min(MAX_VOTERS);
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
        Ok(Self { nodes, overrides, first_port, cpus })
    }

    pub fn ids(&self) -> RangeInclusive<u16> {
        1..=self.nodes
    }

    pub fn address(&self, id: u16) -> String {
        format!("127.0.0.1:{}", self.first_port + (id - 1))
    }

    fn controller_address(&self, id: u16) -> String {
        self.address(self.nodes + id)
    }

    /// The cores are dealt out in turn, and shared only when there are fewer than nodes.
    fn cpus_of(&self, id: u16) -> impl Iterator<Item = &usize> {
        self.cpus.iter().skip(usize::from(id - 1) % self.cpus.len()).step_by(self.nodes.into())
    }

    /// All of a node's settings, so that its file alone starts it again.
    pub fn settings(&self, id: u16) -> Vec<(String, String)> {
        let voters = self.ids().take(MAX_VOTERS.into());
        let voters: Vec<_> =
            voters.map(|i| format!("{i}@{}", self.controller_address(i))).collect();
        let (mut roles, mut listeners) = ("broker", format!("PLAINTEXT://{}", self.address(id)));
        if id <= MAX_VOTERS {
            roles = "broker,controller";
            listeners += &format!(",CONTROLLER://{}", self.controller_address(id));
        }
        let cpus: Vec<_> = self.cpus_of(id).map(usize::to_string).collect();
        let own = [
            ("process.roles", roles.into()),
            ("node.id", id.to_string()),
            ("listeners", listeners),
            ("controller.listener.names", "CONTROLLER".into()),
            ("controller.quorum.voters", voters.join(",")),
            ("log.dirs", data_dir(id)),
            ("shard.cpus", cpus.join(",")),
            ("default.replication.factor", self.nodes.min(3).to_string()),
            ("min.insync.replicas", if self.nodes >= 3 { "2" } else { "1" }.into()),
        ];
        let mut settings = own.map(|(key, value)| (key.to_string(), value)).to_vec();
        for (key, value) in self.overrides {
            settings.retain(|(earlier, _)| earlier != key.trim());
            settings.push((key.trim().into(), value.trim().into()));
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
            let layout = Layout { nodes, overrides: &[], first_port: 1, cpus: cpus.into() };
            layout.ids().map(|id| layout.cpus_of(id).copied().collect()).collect()
        };
        assert_eq!(deal(3, &[4, 6]), [[4], [6], [4]]);
        assert_eq!(deal(2, &[0, 1, 2, 3, 4]), [vec![0, 2, 4], vec![1, 3]]);
        assert_eq!(deal(1, &[0, 1]), [[0, 1]]);
    }
}
