//! Drives [`Control`] apart from the shards, so that their load causes no election. The Raft log is
//! written by a thread of its own, so that a slow disk causes none either.

use std::net::TcpListener;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use nix::sys::signal::Signal;
use penstock_controller::{Input, LinkId, MAX_FRAME_BYTES, Output};
use penstock_core::Now;
use penstock_core::metadata::RaftState;
use penstock_net::{Chunk, CloseCause, Event, Limits, Reactor, ThreadPool};
use penstock_protocol::ConnectionId;
use penstock_protocol::ReadInterest;
use penstock_security::sasl::{Dialect, SaslStep};
use penstock_storage::clean_stop;
use penstock_storage::raft_log::RaftLog;

use super::gate::{Gate, Scene, Verdict};
use super::postbox::{Postboxes, RETRY};
use super::shard_thread::ShardLetter;
use super::{Shared, explain};
use crate::{Control, ControlOutput, Stage, ToControl};

const MEMORY_BYTES: usize = 64 << 20;
/// How often to say that the node is still waiting for its cluster.
const REMINDER_MS: u64 = 10_000;

pub(super) enum ControlLetter {
    FromShard(Vec<ToControl>),
    Persisted(u64),
    /// The verdict on a password.
    Checked(ConnectionId, SaslStep),
    Signal(Signal),
    Fatal(String),
}

struct ControlThread<R> {
    shared: Arc<Shared>,
    control: Control,
    reactor: Reactor<()>,
    /// Until the node stops, only the writer's one thread takes the lock.
    raft_log: Option<(Arc<Mutex<RaftLog>>, ThreadPool)>,
    to_shards: Postboxes<ShardLetter>,
    gate: Gate,
    /// Each listening socket's place in the settings' list.
    listeners: Vec<usize>,
    last_accepted: u64,
    ready: Option<R>,
    remind_at: u64,
    is_stopping: bool,
}

fn connection(link: LinkId) -> ConnectionId {
    match link {
        LinkId::Dialled(number) => ConnectionId(number * 2),
        LinkId::Accepted(number) => ConnectionId(number * 2 + 1),
    }
}

fn link(ConnectionId(id): ConnectionId) -> LinkId {
    if id % 2 == 0 { LinkId::Dialled(id / 2) } else { LinkId::Accepted(id / 2) }
}

pub(super) fn run(
    shared: Arc<Shared>,
    control: Control,
    raft_log: Option<RaftLog>,
    sockets: Vec<(usize, TcpListener)>,
    ready: impl FnOnce(),
) -> Result<()> {
    let limits = Limits {
        max_frame_bytes: MAX_FRAME_BYTES,
        memory_bytes: MEMORY_BYTES,
        pinned_files: usize::MAX,
        max_idle: None,
    };
    let mut reactor = Reactor::new(shared.control.doorbell().clone(), limits, None)?;
    let (listeners, sockets): (_, Vec<_>) = sockets.into_iter().unzip();
    sockets.into_iter().try_for_each(|socket| reactor.listen(socket)).context("cannot listen")?;
    let writer =
        |log| ThreadPool::start("raft-log", 1).map(|thread| (Arc::new(Mutex::new(log)), thread));
    let mut thread = ControlThread {
        control,
        raft_log: raft_log.map(writer).transpose().context("cannot start a thread")?,
        to_shards: Postboxes::new(shared.shards.len()),
        gate: Gate::new(shared.clone()),
        listeners,
        last_accepted: 0,
        ready: Some(ready),
        is_stopping: false,
        remind_at: shared.now(reactor.now()).steady_ms + REMINDER_MS,
        reactor,
        shared,
    };
    loop {
        let now = thread.shared.now(thread.reactor.now());
        thread.take_input(now)?;
        let flow = thread.give_output(now);
        let dismissal = thread.gate.tick(&mut thread.reactor, now.steady_ms).unwrap_or(u64::MAX);
        thread.reactor.flush();
        if flow?.is_break() {
            return Ok(());
        }
        thread.publish();
        let mut timeout = Duration::from_millis(
            thread.control.next_deadline().min(dismissal).saturating_sub(now.steady_ms),
        );
        if !thread.to_shards.deliver(&thread.shared.shards) {
            timeout = timeout.min(RETRY);
        }
        thread.reactor.wait(timeout);
    }
}

impl<R: FnOnce()> ControlThread<R> {
    fn publish(&self) {
        let standing = self.control.standing(match self.ready {
            _ if self.is_stopping => Stage::Stopping,
            Some(_) => Stage::Joining,
            None => Stage::Open,
        });
        let mut published = self.shared.standing.lock().expect("a panic ends the process");
        *published = (standing, self.reactor.now());
    }

    fn take_input(&mut self, now: Now) -> Result<()> {
        let max_links = self.shared.node.capacity.connections / 10;
        while let Some((place, socket, peer)) =
            self.reactor.accept(|_| self.gate.count() < max_links)
        {
            self.last_accepted += 1;
            let (id, listener) =
                (connection(LinkId::Accepted(self.last_accepted)), self.listeners[place]);
            self.reactor.adopt(
                id,
                socket,
                self.shared.keys.terms(listener, &self.shared.node.config),
            );
            self.at_gate(id, now, |gate, scene| gate.arrived(id, listener, peer.ip(), scene));
        }
        self.take_events(now);
        while let Some((id, bytes)) = self.reactor.next_frame(|_| ReadInterest::Idle) {
            let is_dialled = matches!(link(id), LinkId::Dialled(_));
            if is_dialled || self.at_gate(id, now, |gate, scene| gate.frame(id, &bytes, scene)) {
                // What it keeps must not hold a read buffer.
                let bytes = Bytes::copy_from_slice(&bytes);
                self.control.handle(Input::Received { link: link(id), bytes }, now);
            }
        }
        self.reactor.sweep(|_| false);
        for letter in self.shared.clone().control.drain() {
            match letter {
                ControlLetter::FromShard(reports) => {
                    reports.into_iter().for_each(|report| self.control.receive(report, now));
                }
                ControlLetter::Persisted(seq) => self.control.handle(Input::Persisted { seq }, now),
                ControlLetter::Checked(id, turn) => {
                    self.at_gate(id, now, |gate, scene| gate.checked(id, turn, scene));
                }
                ControlLetter::Signal(signal) => {
                    tracing::info!("stopping on {signal}");
                    self.is_stopping = true;
                    self.control.handle(Input::Shutdown, now);
                }
                ControlLetter::Fatal(reason) => return Err(anyhow!(reason)),
            }
        }
        if self.ready.is_some() && self.remind_at <= now.steady_ms {
            self.remind_at = now.steady_ms + REMINDER_MS;
            tracing::warn!(
                "waiting for an active controller. A new cluster needs all its voters up, and an \
                 existing one a majority that have kept their logs, at the addresses in the settings"
            );
        }
        Ok(())
    }

    fn take_events(&mut self, now: Now) {
        while let Some(event) = self.reactor.next_event() {
            let input = match event {
                Event::Connected(id) => Input::Connected { link: link(id) },
                Event::Closed(id, cause) => {
                    self.gate.forget(id);
                    if let Some(fault) = explain(&cause, &self.shared.node.config) {
                        let way = if let LinkId::Dialled(_) = link(id) {
                            "to a controller"
                        } else {
                            "to this controller"
                        };
                        self.gate.complain(
                            format_args!("a connection {way} has ended: {fault}"),
                            now.steady_ms,
                        );
                    }
                    let refused = matches!(cause, CloseCause::Io(error) if error.kind() == std::io::ErrorKind::ConnectionRefused);
                    Input::Closed { link: link(id), refused }
                }
                Event::Secured(id, certificate) => {
                    self.at_gate(id, now, |gate, scene| gate.secured(id, certificate, scene));
                    continue;
                }
                Event::Completed { .. } => unreachable!("this thread submits nothing"),
            };
            self.control.handle(input, now);
        }
    }

    /// Acts on the gate's verdict, and tells whether it passed a frame.
    fn at_gate(
        &mut self,
        id: ConnectionId,
        now: Now,
        ask: impl FnOnce(&mut Gate, Scene) -> Verdict,
    ) -> bool {
        let scene = Scene {
            reactor: &mut self.reactor,
            access: self.control.access(),
            metadata_log_id: self.control.image().metadata_log_id,
            now_ms: now.steady_ms,
        };
        match ask(&mut self.gate, scene) {
            Verdict::Nothing => {}
            Verdict::Passed => return true,
            Verdict::Admitted => self.control.handle(Input::Accepted { link: link(id) }, now),
            Verdict::Expelled => {
                self.gate.forget(id);
                self.reactor.close(id);
                self.control.handle(Input::Closed { link: link(id), refused: false }, now);
            }
        }
        false
    }

    fn give_output(&mut self, now: Now) -> Result<ControlFlow<()>> {
        while let Some(output) = self.control.poll(now) {
            match output {
                ControlOutput::Plane(output) => self.for_plane(output),
                ControlOutput::Shard(shard, message) => {
                    self.to_shards.push(shard.into(), ShardLetter::One(message));
                }
                ControlOutput::Ready => {
                    self.to_shards.push_to_all(|| ShardLetter::Listen);
                    let ready = self.ready.take();
                    self.publish();
                    ready.into_iter().for_each(|ready| ready());
                }
                ControlOutput::Leaving => {
                    self.to_shards.push_to_all(|| ShardLetter::StopListening);
                    self.reactor.stop_listening();
                }
                ControlOutput::Stopped(stop) => {
                    let node = &self.shared.node;
                    if let Some(stop) = stop {
                        clean_stop::mark(&*node.disk, &node.config.log_dirs, stop)?;
                    }
                    if let Some((log, _)) = &self.raft_log {
                        log.lock().expect("a panic ends the process").sync_recovery_point()?;
                    }
                    tracing::info!("node {} has stopped", node.config.node_id);
                    return Ok(ControlFlow::Break(()));
                }
                ControlOutput::Fatal(reason) => return Err(anyhow!(reason)),
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn for_plane(&mut self, output: Output) {
        match output {
            Output::Connect { link, endpoint, is_probe } => {
                let greeting = self
                    .shared
                    .keys
                    .greeting(Dialect::Controller, &endpoint.host)
                    .filter(|_| !is_probe);
                self.reactor.connect(connection(link), endpoint.host, endpoint.port, greeting)
            }
            Output::Send { link, bytes } => {
                let prefix = Bytes::copy_from_slice(&(bytes.len() as u32).to_be_bytes());
                [prefix, bytes]
                    .into_iter()
                    .for_each(|part| self.reactor.send(connection(link), Chunk::Memory(part)));
            }
            Output::Close { link } => {
                self.gate.forget(connection(link));
                self.reactor.close(connection(link));
            }
            Output::Persist { seq, write } => self.persist(seq, write),
            _ => unreachable!("the rest is not passed on"),
        }
    }

    fn persist(&self, seq: u64, write: RaftState) {
        let (log, writer) = self.raft_log.as_ref().expect("only a controller persists");
        let (log, shared) = (log.clone(), self.shared.clone());
        writer.run(move || {
            shared.control.post(
                match log.lock().expect("a panic ends the process").write(&write) {
                    Ok(()) => ControlLetter::Persisted(seq),
                    Err(error) => ControlLetter::Fatal(format!(
                        "{error}. A controller cannot go on without its log"
                    )),
                },
            );
        });
    }
}
