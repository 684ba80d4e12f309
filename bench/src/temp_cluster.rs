//! A local cluster in a temporary directory. Dropping it removes its processes and files.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use penstock_core::{Endpoint, Uuid};
use penstock_host::local_cluster::{
    Event, LocalCluster, MAX_VOTERS, Properties, member_properties, node_command,
};
use tempfile::TempDir;

use crate::cores;

pub(crate) const HOST: &str = "127.0.0.1";
const START_TIMEOUT: Duration = Duration::from_secs(60);
const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// These ports are below the ephemeral range, so the kernel gives none away while its node is down.
const PORTS: std::ops::Range<u16> = 10_000..32_000;

/// Nodes are numbered from 1, in the order in which they were added.
pub(crate) struct TempCluster {
    /// Declared before `dir`, so that the nodes are killed before their files are removed.
    pub processes: LocalCluster,
    nodes: Vec<Node>,
    id: Uuid,
    dir: TempDir,
}

struct Node {
    properties: Properties,
    cpus: Option<Vec<usize>>,
}

pub(crate) fn is_on_tmpfs(dir: &Path) -> bool {
    statfs(dir).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
}

/// `$TMPDIR`, or else a temporary directory that is on a disk: many systems keep `/tmp` in memory.
pub fn default_data_dir() -> PathBuf {
    let (usual, on_disk) = (std::env::temp_dir(), Path::new("/var/tmp"));
    let is_chosen = std::env::var_os("TMPDIR").is_some();
    if !is_chosen && is_on_tmpfs(&usual) && on_disk.is_dir() { on_disk.into() } else { usual }
}

pub(crate) fn free_addresses(count: usize) -> Result<Vec<Endpoint>> {
    let candidates = std::iter::repeat_with(|| fastrand::u16(PORTS)).take(1000 + count);
    let bound = candidates.filter_map(|port| Some((TcpListener::bind((HOST, port)).ok()?, port)));
    let bound: Vec<_> = bound.take(count).collect();
    ensure!(bound.len() == count, "cannot find {count} free ports on {HOST}");
    Ok(bound.iter().map(|(_, port)| Endpoint { host: HOST.into(), port: *port }).collect())
}

impl TempCluster {
    pub fn empty(parent: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("penstock-").tempdir_in(parent);
        let dir = dir.map_err(|error| {
            anyhow!("cannot make a directory in {}: {}", parent.display(), error.kind())
        })?;
        let id = Uuid::random(&mut fastrand::Rng::new());
        Ok(Self { processes: LocalCluster::default(), nodes: Vec::new(), id, dir })
    }

    /// Starts combined broker and controller nodes that share `cpus`, and returns their addresses.
    pub fn start_combined(
        &mut self,
        count: usize,
        cpus: &[usize],
        overrides: &[(String, String)],
    ) -> Result<Vec<Endpoint>> {
        let mut brokers = free_addresses(count + count.min(MAX_VOTERS))?;
        let controllers = brokers.split_off(count);
        for id in 1..=count {
            let properties = [&member_properties(id, &brokers, &controllers), overrides].concat();
            self.add(properties, Some(cores::share(cpus, id - 1, count).into()));
        }
        self.start(&Vec::from_iter(1..=count))?;
        Ok(brokers)
    }

    pub fn add(&mut self, properties: Properties, cpus: Option<Vec<usize>>) {
        self.nodes.push(Node { properties, cpus });
        let id = self.nodes.len();
        self.set(id, "node.id", &id.to_string());
        self.set(id, "log.dirs", &format!("node-{id}"));
    }

    /// Changes a setting for the node's next start.
    pub fn set(&mut self, id: usize, key: &str, value: &str) {
        self.nodes[id - 1].properties.push((key.into(), value.into()));
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn file(&self, id: usize, extension: &str) -> PathBuf {
        self.dir().join(format!("node-{id}.{extension}"))
    }

    /// Starts these nodes, and returns once all of them are ready.
    pub fn start(&mut self, ids: &[usize]) -> Result<()> {
        ids.iter().try_for_each(|id| self.spawn(*id))?;
        let started = Instant::now();
        loop {
            penstock_host::check_interrupt()?;
            match self.processes.next_event(INTERRUPT_CHECK_INTERVAL)? {
                Some(Event::Ready) => return Ok(()),
                Some(Event::Exited { id, cause, .. }) => bail!("node {id} did not start: {cause}"),
                _ => ensure!(
                    started.elapsed() < START_TIMEOUT,
                    "nodes {ids:?} are not all ready after a minute"
                ),
            }
        }
    }

    fn spawn(&mut self, id: usize) -> Result<()> {
        let create =
            |path: &Path| File::create(path).with_context(|| format!("cannot start node {id}"));
        // A properties file, even an empty one, turns off the defaults for a single local node.
        create(&self.file(id, "properties"))?;
        let mut command = node_command(self.nodes[id - 1].cpus.as_deref())?;
        self.add_settings(id, &mut command)?;
        command.env("CLUSTER_ID", self.id.to_string());
        let mut log = create(&self.file(id, "log"))?;
        self.processes.spawn(id, command, move |line| _ = writeln!(log, "{line}"))
    }

    /// Makes a stopped node the only voter.
    pub fn recover_quorum(&self, id: usize) -> Result<()> {
        let mut command = Command::new(std::env::current_exe().context("cannot find penstock")?);
        self.add_settings(id, command.args(["storage", "recover-quorum", "--yes", "--config"]))?;
        let output = command.output().context("cannot run recover-quorum")?;
        let cause = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "recover-quorum has failed on node {id}: {cause}");
        Ok(())
    }

    /// Gives a command the node's properties file as its next argument, and then the node's settings.
    fn add_settings(&self, id: usize, command: &mut Command) -> Result<()> {
        command.arg(std::path::absolute(self.file(id, "properties"))?).current_dir(self.dir());
        let properties = self.nodes[id - 1].properties.iter();
        command.args(properties.map(|(key, value)| format!("--override={key}={value}")));
        // The caller's variables are meant for another broker, and could name its directories.
        let names = std::env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"KAFKA_")) {
            command.env_remove(name);
        }
        Ok(())
    }

    /// The messages in the first node's log that mention any of these settings.
    pub fn log_messages_about(&self, keys: &[&str]) -> Vec<String> {
        let log = fs::read_to_string(self.file(1, "log")).unwrap_or_default();
        let lines = log.lines().filter(|line| keys.iter().any(|key| line.contains(key)));
        let text =
            |line: &str| Some(line.split_once(" WARN ").or(line.split_once(" INFO "))?.1.into());
        lines.filter_map(text).collect()
    }

    /// The id of a node that has exited by itself since the last call, with the cause.
    pub fn next_exit(&mut self) -> Result<Option<(usize, String)>> {
        Ok(match self.processes.next_event(Duration::ZERO)? {
            Some(Event::Exited { id, cause, .. }) => Some((id, cause)),
            _ => None,
        })
    }
}
