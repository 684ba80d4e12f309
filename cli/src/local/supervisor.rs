//! Runs the local nodes as child processes, relays their logs, and sees that none outlives it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::layout::{Layout, settings_file, start_command};

/// Well past a node's own bounds on handing over, so that only a stuck one is killed.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

enum Event {
    Ready(u16),
    /// With the error that the node printed last, if any.
    Ended(u16, Option<String>),
    Signal(Signal),
}

struct Supervisor {
    /// Those not yet waited for, whose process ids therefore cannot have been reused.
    children: BTreeMap<u16, Child>,
    events: Receiver<Event>,
}

/// Runs until a signal comes, a node fails to start, or none is left. `banner` is given each
/// node's process id. Only the main thread may call this: children die with their parent thread.
pub fn run(layout: &Layout, banner: impl Fn(&[u32]) -> String) -> Result<()> {
    let (sender, events) = mpsc::channel();
    forward_signals(sender.clone())?;
    let mut supervisor = Supervisor { children: BTreeMap::new(), events };
    let outcome = (layout.ids())
        .try_for_each(|id| supervisor.spawn(layout, id, &sender))
        .and_then(|()| supervisor.watch(banner));
    outcome.and(supervisor.stop())
}

impl Supervisor {
    fn spawn(&mut self, layout: &Layout, id: u16, events: &Sender<Event>) -> Result<()> {
        let mut command = penstock_bench::node_command()?;
        command.arg(settings_file(id));
        // They are in the file too, but there a KAFKA_* variable would outrank them.
        let common =
            layout.overrides.iter().filter(|(key, _)| key.trim() != super::layout::HTTP_LISTENER);
        command.args(common.map(|(k, v)| format!("--override={k}={v}")));
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot start node {id}"))?;
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        self.children.insert(id, child);

        let (on_ready, on_end) = (events.clone(), events.clone());
        in_thread(move || {
            // A node prints nothing here but its banner, once it is ready.
            if lines(stdout).next().is_some() {
                let _ = on_ready.send(Event::Ready(id));
            }
        })?;
        in_thread(move || _ = on_end.send(Event::Ended(id, relay(id, stderr))))
    }

    fn watch(&mut self, banner: impl Fn(&[u32]) -> String) -> Result<()> {
        let mut starting: BTreeSet<u16> = self.children.keys().copied().collect();
        while !self.children.is_empty() {
            match self.events.recv()? {
                Event::Ready(id) => {
                    starting.remove(&id);
                    if starting.is_empty() {
                        let pids: Vec<_> = self.children.values().map(Child::id).collect();
                        // Nobody may be reading.
                        let _ = io::stdout().write_all(banner(&pids).as_bytes());
                    }
                }
                Event::Ended(id, error) => {
                    let status = self.reap(id)?;
                    if !starting.is_empty() {
                        let cause = error.unwrap_or(status.to_string());
                        // The node's own advice names a setting that --nodes reserves.
                        let cause = cause.replace("in `listeners`", "with --port");
                        bail!("node {id} did not start: {cause}");
                    }
                    if !self.children.is_empty() {
                        tracing::warn!(
                            "node {id} has ended ({status}); the others keep running. To start it \
                             again, run this in the same directory: {}",
                            start_command(id)
                        );
                    }
                }
                Event::Signal(signal) => {
                    tracing::info!(
                        "stopping every node on {signal}; SIGTERM or SIGINT now kills them"
                    );
                    return Ok(());
                }
            }
        }
        bail!("every node started here has ended")
    }

    fn stop(&mut self) -> Result<()> {
        self.signal_all(Signal::SIGTERM);
        // Someone may have frozen a node, to see what happens.
        self.signal_all(Signal::SIGCONT);
        let deadline = Instant::now() + STOP_PATIENCE;
        let mut failures = Vec::new();
        while !self.children.is_empty() {
            let ended = match self.events.recv_timeout(deadline.duration_since(Instant::now())) {
                // A terminal that closes may send two hangups.
                Ok(Event::Ready(_) | Event::Signal(Signal::SIGHUP)) => continue,
                Ok(Event::Ended(id, _)) => vec![id],
                Ok(Event::Signal(_)) | Err(_) => {
                    self.signal_all(Signal::SIGKILL);
                    self.children.keys().copied().collect()
                }
            };
            for id in ended {
                let status = self.reap(id)?;
                if !status.success() {
                    failures.push(format!("node {id} ({status})"));
                }
            }
        }
        ensure!(failures.is_empty(), "these did not stop cleanly: {}", failures.join(", "));
        Ok(())
    }

    fn signal_all(&self, signal: Signal) {
        for child in self.children.values() {
            // One that has just ended needs no signal.
            let _ = kill(Pid::from_raw(child.id().cast_signed()), signal);
        }
    }

    fn reap(&mut self, id: u16) -> Result<ExitStatus> {
        let mut child = self.children.remove(&id).expect("a node ends once");
        child.wait().with_context(|| format!("cannot wait for node {id}"))
    }
}

/// Children inherit the mask, so one that is told to stop while it starts still stops in order.
fn forward_signals(events: Sender<Event>) -> Result<()> {
    let signals = penstock_host::stop_signals();
    signals.thread_block().context("cannot block signals")?;
    in_thread(move || {
        while let Ok(signal) = signals.wait() {
            let _ = events.send(Event::Signal(signal));
        }
    })
}

/// Copies a node's log to ours until it ends, and returns its closing error.
fn relay(id: u16, log: impl Read) -> Option<String> {
    let mut error: Option<String> = None;
    for line in lines(log) {
        let _ = io::stderr().write_all(format!("[node {id}] {line}\n").as_bytes());
        if let Some(first_line) = line.strip_prefix("error: ") {
            error = Some(first_line.into());
        } else if let Some(error) = &mut error {
            *error += &format!("\n{line}");
        }
    }
    error
}

fn lines(pipe: impl Read) -> impl Iterator<Item = String> {
    let lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
    lines.map(|line| String::from_utf8_lossy(&line).into())
}

fn in_thread(work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().spawn(work).map(drop).context("cannot start a thread")
}
