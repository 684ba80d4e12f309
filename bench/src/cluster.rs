//! A throw-away cluster: this binary as one child process a node, in a temporary directory. It
//! takes its processes and files with it when it is dropped.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpid, getppid};
use penstock_core::Endpoint;
use penstock_core::Uuid;
use tempfile::TempDir;

use crate::cores;

pub(crate) const HOST: &str = "127.0.0.1";
const START_PATIENCE: Duration = Duration::from_secs(60);
/// Below those that the kernel hands out, so that none is taken while its node is down.
const PORTS: std::ops::Range<u16> = 10_000..32_000;
const MAX_VOTERS: usize = 5;

pub(crate) type Properties = Vec<(String, String)>;

/// Nodes are numbered from 1, in the order added.
pub struct Cluster {
    nodes: Vec<Node>,
    id: Uuid,
    dir: TempDir,
}

struct Node {
    properties: Properties,
    cpus: Option<CpuSet>,
    /// Not yet waited for, so its process id cannot have been reused.
    child: Option<Child>,
}

/// `penstock start`, as a child that is killed if the calling thread ends. It has a process group
/// of its own, so that Ctrl-C reaches only its parent.
pub fn node_command() -> Result<Command> {
    let mut command = Command::new(std::env::current_exe().context("cannot find penstock")?);
    command.arg("start").stdin(Stdio::null()).process_group(0);
    let parent = getpid();
    let arrange = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have died before that took effect.
        if getppid() == parent { Ok(()) } else { Err(nix::Error::ESRCH.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls, and neither allocates nor
    // takes a lock.
    unsafe { command.pre_exec(arrange) };
    Ok(command)
}

pub(crate) fn is_on_tmpfs(dir: &Path) -> bool {
    statfs(dir).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
}

/// `$TMPDIR`, or else a temporary directory that is on a disk: many systems keep `/tmp` in memory.
pub fn default_data_dir() -> PathBuf {
    let (usual, lasting) = (std::env::temp_dir(), Path::new("/var/tmp"));
    let is_chosen = std::env::var_os("TMPDIR").is_some();
    if !is_chosen && is_on_tmpfs(&usual) && lasting.is_dir() { lasting.into() } else { usual }
}

pub fn free_addresses(count: usize) -> Result<Vec<Endpoint>> {
    let candidates = std::iter::repeat_with(|| fastrand::u16(PORTS)).take(1000 + count);
    let held = candidates.filter_map(|port| Some((TcpListener::bind((HOST, port)).ok()?, port)));
    let held: Vec<_> = held.take(count).collect();
    ensure!(held.len() == count, "cannot find {count} free ports on {HOST}");
    Ok(held.iter().map(|(_, port)| Endpoint { host: HOST.into(), port: *port }).collect())
}

pub(crate) fn properties<const N: usize>(pairs: [(&str, &str); N]) -> Properties {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}

impl Cluster {
    pub fn empty(parent: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("penstock-").tempdir_in(parent);
        let dir = dir.map_err(|error| {
            anyhow!("cannot make a directory in {}: {}", parent.display(), error.kind())
        })?;
        Ok(Self { nodes: Vec::new(), id: Uuid::random(&mut fastrand::Rng::new()), dir })
    }

    /// Starts brokers that share `cpus` and also vote, and returns where clients reach them.
    pub fn start_combined(
        &mut self,
        count: usize,
        cpus: &[usize],
        overrides: &[(String, String)],
    ) -> Result<Vec<Endpoint>> {
        let mut addresses = free_addresses(count + count.min(MAX_VOTERS))?;
        let controllers = addresses.split_off(count);
        let voters = (1..).zip(&controllers).map(|(id, address)| format!("{id}@{address}"));
        let voters = voters.collect::<Vec<_>>().join(",");
        for (index, address) in addresses.iter().enumerate() {
            let (roles, listeners) = match controllers.get(index) {
                Some(own) => {
                    ("broker,controller", format!("PLAINTEXT://{address},CONTROLLER://{own}"))
                }
                None => ("broker", format!("PLAINTEXT://{address}")),
            };
            let mut settings = properties([
                ("process.roles", roles),
                ("listeners", &listeners),
                ("controller.quorum.voters", &voters),
                ("min.insync.replicas", if count >= 3 { "2" } else { "1" }),
            ]);
            settings.extend_from_slice(overrides);
            self.add(settings, Some(cores::mask(cores::share(cpus, index, count))?));
        }
        self.start(&Vec::from_iter(1..=count))?;
        Ok(addresses)
    }

    pub fn add(&mut self, mut settings: Properties, cpus: Option<CpuSet>) {
        let id = self.nodes.len() + 1;
        settings.extend(properties([
            ("node.id", &id.to_string()),
            ("log.dirs", &format!("node-{id}")),
            ("controller.listener.names", "CONTROLLER"),
        ]));
        self.nodes.push(Node { properties: settings, cpus, child: None });
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn file(&self, id: usize, extension: &str) -> PathBuf {
        self.dir().join(format!("node-{id}.{extension}"))
    }

    /// Returns once they are all ready.
    pub fn start(&mut self, ids: &[usize]) -> Result<()> {
        for &id in ids {
            self.spawn(id).with_context(|| format!("cannot start node {id}"))?;
        }
        let started = Instant::now();
        // A node prints nothing there but its banner, once it is ready.
        let is_ready = |file: PathBuf| fs::metadata(file).is_ok_and(|file| file.len() > 0);
        while let Some(id) = ids.iter().find(|id| !is_ready(self.file(**id, "out"))) {
            crate::interrupt::check()?;
            if let Some((id, cause)) = ids.iter().find_map(|id| Some((id, self.ending(*id)?))) {
                bail!("node {id} did not start: {cause}");
            }
            ensure!(started.elapsed() < START_PATIENCE, "node {id} is not ready after a minute");
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn spawn(&mut self, id: usize) -> Result<()> {
        let mut command = node_command()?;
        // With a file, a node assumes none of the settings of a lone one.
        let (settings, node) = (self.file(id, "properties"), &self.nodes[id - 1]);
        File::create(&settings)?;
        command.arg(std::path::absolute(settings)?).current_dir(self.dir());
        command
            .args(node.properties.iter().map(|(key, value)| format!("--override={key}={value}")));
        // The caller's variables are meant for another broker, and could name its directories.
        let names = std::env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"KAFKA_")) {
            command.env_remove(name);
        }
        command.env("CLUSTER_ID", self.id.to_string());
        command.stdout(File::create(self.file(id, "out"))?);
        command.stderr(File::create(self.file(id, "log"))?);
        if let Some(cpus) = node.cpus {
            let confine = move || Ok(sched_setaffinity(Pid::from_raw(0), &cpus)?);
            // SAFETY: between fork and exec the closure makes one system call, and neither
            // allocates nor takes a lock.
            unsafe { command.pre_exec(confine) };
        }
        self.nodes[id - 1].child = Some(command.spawn()?);
        Ok(())
    }

    pub fn pids(&self) -> Vec<i32> {
        let children = self.nodes.iter().filter_map(|node| node.child.as_ref());
        children.map(|child| child.id().cast_signed()).collect()
    }

    /// What the nodes have said of the settings that they were given.
    pub(crate) fn remarks_on(&self, keys: &[&str]) -> Vec<String> {
        let log = fs::read_to_string(self.file(1, "log")).unwrap_or_default();
        let remarks = log.lines().filter(|line| keys.iter().any(|key| line.contains(key)));
        let text =
            |line: &str| Some(line.split_once(" WARN ").or(line.split_once(" INFO "))?.1.into());
        remarks.filter_map(text).collect()
    }

    /// Why the node has ended by itself, if it has. It is told once.
    fn ending(&mut self, id: usize) -> Option<String> {
        let status = self.nodes[id - 1].child.as_mut()?.try_wait().ok()??;
        self.nodes[id - 1].child = None;
        let log = fs::read_to_string(self.file(id, "log")).unwrap_or_default();
        let log = format!("\n{log}");
        Some(log.rsplit_once("\nerror: ").map_or(status.to_string(), |(_, e)| e.trim().into()))
    }

    /// A node that has ended by itself since the last call, and why.
    pub(crate) fn next_ending(&mut self) -> Option<(usize, String)> {
        (1..=self.nodes.len()).find_map(|id| Some((id, self.ending(id)?)))
    }

    fn signal(&self, id: usize, signal: Signal) {
        if let Some(child) = &self.nodes[id - 1].child {
            // One that has just ended needs no signal.
            let _ = kill(Pid::from_raw(child.id().cast_signed()), signal);
        }
    }

    /// Returns once every thread of the node has stopped, or it has ended.
    pub(crate) fn freeze(&self, id: usize) {
        self.signal(id, Signal::SIGSTOP);
        if let Some(child) = &self.nodes[id - 1].child {
            let changes = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
            let _ = waitid(Id::Pid(Pid::from_raw(child.id().cast_signed())), changes);
        }
    }

    pub(crate) fn thaw(&self, id: usize) {
        self.signal(id, Signal::SIGCONT);
    }

    /// Changes a setting for the node's next start.
    pub fn set(&mut self, id: usize, key: &str, value: &str) {
        self.nodes[id - 1].properties.push((key.into(), value.into()));
    }

    /// Returns once the node has stopped cleanly.
    pub fn stop(&mut self, id: usize) {
        self.end(id, Signal::SIGTERM);
    }

    pub(crate) fn kill(&mut self, id: usize) {
        self.end(id, Signal::SIGKILL);
    }

    fn end(&mut self, id: usize, signal: Signal) {
        self.signal(id, signal);
        let _ = self.nodes[id - 1].child.take().map(|mut child| child.wait());
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        (1..=self.nodes.len()).for_each(|id| self.kill(id));
    }
}
