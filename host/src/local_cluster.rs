//! Runs a cluster's nodes as child processes of this binary, for `start --nodes`, the benchmark and
//! the drills. No node outlives the thread that spawned it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use nix::sched::sched_setaffinity;
pub use nix::sys::signal::Signal;
use nix::sys::signal::kill;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpid, getppid};

use crate::cpus;
use crate::signals::{on_stop_signal, spawn_thread};

/// More voters would slow every metadata commit, and on one machine would survive no more faults.
pub const MAX_VOTERS: usize = 5;

pub type Properties = Vec<(String, String)>;

pub fn properties<const N: usize>(pairs: [(&str, &str); N]) -> Properties {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}

/// The settings that make node `id`, counted from 1, a member of a cluster. Every node is a broker,
/// and the first nodes are also the controllers.
pub fn member_properties(
    id: usize,
    brokers: &[impl Display],
    controllers: &[impl Display],
) -> Properties {
    let voters = (1..).zip(controllers).map(|(id, address)| format!("{id}@{address}"));
    let (mut roles, mut listeners) = ("broker", format!("PLAINTEXT://{}", brokers[id - 1]));
    if let Some(address) = controllers.get(id - 1) {
        roles = "broker,controller";
        listeners += &format!(",CONTROLLER://{address}");
    }
    properties([
        ("process.roles", roles),
        ("node.id", &id.to_string()),
        ("listeners", &listeners),
        ("controller.listener.names", "CONTROLLER"),
        ("controller.quorum.voters", &voters.collect::<Vec<_>>().join(",")),
        ("min.insync.replicas", if brokers.len() >= 3 { "2" } else { "1" }),
    ])
}

/// `penstock start`, as a child that is killed if the calling thread ends. The child has its own
/// process group, so that Ctrl-C reaches only the parent. With `cpus`, it runs only on those CPUs.
pub fn node_command(cpus: Option<&[usize]>) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe().context("cannot find penstock")?);
    command.arg("start").stdin(Stdio::null()).process_group(0);
    let (parent, affinity) = (getpid(), cpus.map(cpus::mask).transpose()?);
    let prepare = move || {
        affinity.iter().try_for_each(|mask| sched_setaffinity(Pid::from_raw(0), mask))?;
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have died before the death signal was set.
        if getppid() == parent { Ok(()) } else { Err(nix::Error::ESRCH.into()) }
    };
    // SAFETY: between fork and exec the closure only makes system calls. It neither allocates nor
    // takes a lock.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}

pub enum Event {
    /// Every node that has been spawned is ready.
    Ready,
    /// A node has exited. The cause is the error that it printed, or else its exit status.
    Exited { id: usize, status: ExitStatus, cause: String },
    /// This process was told to stop, after [`LocalCluster::forward_signals`].
    Signal(Signal),
}

/// What the background threads report. A node is named by its process id, which tells a restarted
/// node from its earlier process.
enum Message {
    Ready(u32),
    LogClosed(u32, Option<String>),
    Signal(Signal),
}

/// The running nodes. Dropping the cluster kills them.
pub struct LocalCluster {
    /// The children that have not been reaped, so their process ids cannot have been reused.
    children: BTreeMap<usize, Child>,
    starting: BTreeSet<u32>,
    sender: Sender<Message>,
    receiver: Receiver<Message>,
}

impl Default for LocalCluster {
    fn default() -> Self {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Self { children: BTreeMap::new(), starting: BTreeSet::new(), sender, receiver }
    }
}

impl LocalCluster {
    /// Turns stop signals into events. Children inherit the blocked signals, so a node that is told
    /// to stop while it starts still does a controlled shutdown.
    pub fn forward_signals(&self) -> Result<()> {
        let sender = self.sender.clone();
        on_stop_signal(move |signal| _ = sender.send(Message::Signal(signal)))
    }

    /// Starts a [`node_command`]. Another thread passes each line of the node's log to `on_log`.
    pub fn spawn(
        &mut self,
        id: usize,
        mut command: Command,
        mut on_log: impl FnMut(&str) + Send + 'static,
    ) -> Result<()> {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot start node {id}"))?;
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let (pid, on_ready, on_close) = (child.id(), self.sender.clone(), self.sender.clone());
        self.children.insert(id, child);
        self.starting.insert(pid);
        spawn_thread(move || {
            // A node's only output is the banner that it prints once it is ready.
            if lines(stdout).next().is_some() {
                let _ = on_ready.send(Message::Ready(pid));
            }
        })?;
        spawn_thread(move || {
            let mut error: Option<String> = None;
            for line in lines(stderr).inspect(|line| on_log(line)) {
                if let Some(first_line) = line.strip_prefix("error: ") {
                    error = Some(first_line.into());
                } else if let Some(error) = &mut error {
                    *error += &format!("\n{line}");
                }
            }
            let _ = on_close.send(Message::LogClosed(pid, error));
        })
    }

    /// Waits for the next event. Returns `None` if there is none within `timeout`.
    pub fn next_event(&mut self, timeout: Duration) -> Result<Option<Event>> {
        let started = Instant::now();
        while let Ok(message) =
            self.receiver.recv_timeout(timeout.saturating_sub(started.elapsed()))
        {
            match message {
                Message::Signal(signal) => return Ok(Some(Event::Signal(signal))),
                Message::Ready(pid) if self.starting.remove(&pid) && self.starting.is_empty() => {
                    return Ok(Some(Event::Ready));
                }
                Message::Ready(_) => {}
                Message::LogClosed(pid, error) => {
                    let exited = self.children.extract_if(.., |_, child| child.id() == pid).next();
                    let Some((id, mut child)) = exited else { continue };
                    let status =
                        child.wait().with_context(|| format!("cannot wait for node {id}"))?;
                    let cause = error.unwrap_or(status.to_string());
                    return Ok(Some(Event::Exited { id, status, cause }));
                }
            }
        }
        Ok(None)
    }

    /// The ids of the running nodes, in order.
    pub fn ids(&self) -> Vec<usize> {
        self.children.keys().copied().collect()
    }

    /// The process ids of the running nodes, in order of node id.
    pub fn pids(&self) -> Vec<i32> {
        self.children.values().map(|child| child.id().cast_signed()).collect()
    }

    pub fn pid(&self, id: usize) -> Option<Pid> {
        self.children.get(&id).map(|child| Pid::from_raw(child.id().cast_signed()))
    }

    /// Signals a node. A node that has already exited is not an error.
    pub fn signal(&self, id: usize, signal: Signal) {
        let _ = self.pid(id).map(|pid| kill(pid, signal));
    }

    /// Suspends a node, and returns once all its threads have stopped or it has exited.
    pub fn freeze(&self, id: usize) {
        self.signal(id, Signal::SIGSTOP);
        let changes = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        let _ = self.pid(id).map(|pid| waitid(Id::Pid(pid), changes));
    }

    /// Signals a node and waits for it to exit. No event reports this exit.
    pub fn terminate(&mut self, id: usize, signal: Signal) -> Option<ExitStatus> {
        self.signal(id, signal);
        let mut child = self.children.remove(&id)?;
        self.starting.remove(&child.id());
        child.wait().ok()
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        self.ids().into_iter().for_each(|id| _ = self.terminate(id, Signal::SIGKILL));
    }
}

fn lines(pipe: impl Read) -> impl Iterator<Item = String> {
    let lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
    lines.map(|line| String::from_utf8_lossy(&line).into())
}
