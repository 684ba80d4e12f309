//! Supervises the local nodes: relays their logs, reports their exits, and stops them on a signal.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use penstock_host::local_cluster::{Event, LocalCluster, Signal, node_command};

use super::layout::{HTTP_LISTENER, Layout, settings_file, start_command};

/// This is well past the longest controlled shutdown, so that only a stuck node is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// Runs until a signal arrives, a node fails to start, or no node is left. `banner` is given each
/// node's process id. Only the main thread may call this: children die with their parent thread.
pub fn run(layout: &Layout, banner: impl Fn(&[i32]) -> String) -> Result<()> {
    let mut cluster = LocalCluster::default();
    cluster.forward_signals()?;
    let spawned = layout.ids().try_for_each(|id| spawn(&mut cluster, layout, id));
    let outcome = spawned.and_then(|()| watch(&mut cluster, banner));
    outcome.and(stop(&mut cluster))
}

fn spawn(cluster: &mut LocalCluster, layout: &Layout, id: u16) -> Result<()> {
    let mut command = node_command(None)?;
    command.arg(settings_file(id));
    // The overrides are in the file too, but there a KAFKA_* variable would outrank them.
    let common = layout.overrides.iter().filter(|(key, _)| key.trim() != HTTP_LISTENER);
    command.args(common.map(|(key, value)| format!("--override={key}={value}")));
    cluster.spawn(id.into(), command, move |line| {
        let _ = io::stderr().write_all(format!("[node {id}] {line}\n").as_bytes());
    })
}

fn watch(cluster: &mut LocalCluster, banner: impl Fn(&[i32]) -> String) -> Result<()> {
    let mut is_ready = false;
    while let Some(event) = cluster.next_event(Duration::MAX)? {
        match event {
            Event::Ready => {
                is_ready = true;
                // A closed standard output is no reason to stop the cluster.
                let _ = io::stdout().write_all(banner(&cluster.pids()).as_bytes());
            }
            Event::Exited { id, cause, .. } if !is_ready => {
                // The node's own advice names a setting that --nodes reserves.
                let cause = cause.replace("in `listeners`", "with --port");
                bail!("node {id} did not start: {cause}");
            }
            Event::Exited { .. } if cluster.ids().is_empty() => break,
            Event::Exited { id, status, .. } => tracing::warn!(
                "node {id} has ended ({status}); the others keep running. To start it again, run \
                 this in the same directory: {}",
                start_command(id as u16)
            ),
            Event::Signal(signal) => {
                tracing::info!("stopping every node on {signal}; SIGTERM or SIGINT now kills them");
                return Ok(());
            }
        }
    }
    bail!("every node started here has ended")
}

fn stop(cluster: &mut LocalCluster) -> Result<()> {
    // SIGCONT wakes any node that the user has frozen as an experiment.
    for signal in [Signal::SIGTERM, Signal::SIGCONT] {
        cluster.ids().into_iter().for_each(|id| cluster.signal(id, signal));
    }
    let (deadline, mut exits) = (Instant::now() + STOP_TIMEOUT, Vec::new());
    while !cluster.ids().is_empty() {
        match cluster.next_event(deadline.duration_since(Instant::now()))? {
            // A terminal that closes may send two hangups.
            Some(Event::Ready | Event::Signal(Signal::SIGHUP)) => {}
            Some(Event::Exited { id, status, .. }) => exits.push((id, status)),
            Some(Event::Signal(_)) | None => {
                for id in cluster.ids() {
                    exits.extend(cluster.terminate(id, Signal::SIGKILL).map(|status| (id, status)));
                }
            }
        }
    }
    exits.retain(|(_, status)| !status.success());
    let failures: Vec<_> =
        exits.iter().map(|(id, status)| format!("node {id} ({status})")).collect();
    ensure!(failures.is_empty(), "these did not stop cleanly: {}", failures.join(", "));
    Ok(())
}
