//! Drives [`Control`] apart from the shards, so that their load causes no election. The Raft log is
//! written by a thread of its own, so that a slow disk causes no election either.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use penstock_broker::{Control, ControlIo, Message, NodeState};
use penstock_controller::{Input, LinkId, MAX_FRAME_BYTES, Transport};
use penstock_core::metadata::RaftState;
use penstock_core::{Endpoint, Now};
use penstock_net::{Chunk, CloseCause, Driver, Event, Limits, Reactor, ThreadPool};
use penstock_protocol::{ConnectionId, ReadInterest, frame};
use penstock_security::sasl::Dialect;
use penstock_storage::raft_log::RaftLog;

use crate::controller_authenticator::{AuthContext, ControllerAuthenticator, Decision};
use crate::io_backend::or_epoll;
use crate::send_queue::{RETRY, SendQueues};
use crate::shared::{ControlEnvelope, PortState, ShardEnvelope, Shared};

const MEMORY_BYTES: usize = 64 << 20;
/// How often to say that the node is still waiting for its cluster.
const REMINDER_MS: u64 = 10_000;

struct ControlThread {
    shared: Arc<Shared>,
    reactor: Reactor<()>,
    /// Until the node stops, only the writer's one thread takes the lock.
    raft_log: Option<(Arc<Mutex<RaftLog>>, ThreadPool)>,
    to_shards: SendQueues<ShardEnvelope>,
    authenticator: ControllerAuthenticator,
    /// Each listening socket's index in the `listeners` setting.
    listeners: Vec<usize>,
    last_accepted: u64,
    has_seen_quorum: bool,
    is_listening: bool,
    is_stopping: bool,
    remind_at: u64,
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
    mut control: Control,
    raft_log: Option<RaftLog>,
    sockets: Vec<(usize, TcpListener)>,
    ready: impl FnOnce(),
) -> Result<()> {
    let limits = Limits::alone(MAX_FRAME_BYTES, MEMORY_BYTES);
    let driver = or_epoll(shared.io.try_ring(|| Driver::ring(None))?)?;
    let mut reactor = Reactor::new(shared.control.doorbell().clone(), limits, driver)
        .context("cannot watch an eventfd")?;
    let (listeners, sockets): (_, Vec<_>) = sockets.into_iter().unzip();
    sockets.into_iter().try_for_each(|socket| reactor.listen(socket)).context("cannot listen")?;
    let writer =
        |log| ThreadPool::start("raft-log", 1).map(|thread| (Arc::new(Mutex::new(log)), thread));
    let mut thread = ControlThread {
        raft_log: raft_log.map(writer).transpose().context("cannot start a thread")?,
        to_shards: SendQueues::new(shared.shards.len()),
        authenticator: ControllerAuthenticator::new(shared.clone()),
        listeners,
        last_accepted: 0,
        has_seen_quorum: false,
        is_listening: false,
        is_stopping: false,
        remind_at: shared.now(reactor.now()).steady_ms + REMINDER_MS,
        reactor,
        shared,
    };
    let mut ready = Some(ready);
    loop {
        let now = thread.shared.now(thread.reactor.now());
        thread.deliver(&mut control, now)?;
        let turn = control.turn(now, &mut thread);
        let next_close = thread.authenticator.tick(&mut thread.reactor, now.steady_ms);
        thread.reactor.flush();
        let Some(deadline_ms) = turn.map_err(|reason| anyhow!(reason))? else {
            if let Some((log, _)) = &thread.raft_log {
                log.lock().expect("a panic ends the process").sync_recovery_point()?;
            }
            tracing::info!("node {} has stopped", thread.shared.node.config.node_id);
            return Ok(());
        };
        thread.publish(&control);
        ready.take_if(|_| thread.is_listening).into_iter().for_each(|ready| ready());
        let deadline_ms = deadline_ms.min(next_close.unwrap_or(u64::MAX));
        let mut timeout = Duration::from_millis(deadline_ms.saturating_sub(now.steady_ms));
        if !thread.to_shards.deliver(&thread.shared.shards) {
            timeout = timeout.min(RETRY);
        }
        thread.reactor.wait(timeout);
    }
}

impl ControlThread {
    fn publish(&mut self, control: &Control) {
        let status = control.node_status(match self.is_listening {
            _ if self.is_stopping => NodeState::Stopping,
            true => NodeState::Open,
            false => NodeState::Joining,
        });
        if !self.has_seen_quorum && status.status.active_controller.is_some() {
            self.has_seen_quorum = true;
            self.to_shards.push_to_all(|| ShardEnvelope::Ports(PortState::Listening));
        }
        *self.shared.status.lock().expect("a panic ends the process") =
            (status, self.reactor.now());
    }

    /// Gives `control` all the input that is waiting.
    fn deliver(&mut self, control: &mut Control, now: Now) -> Result<()> {
        let shared = self.shared.clone();
        let max_links = shared.node.capacity.connections / 10;
        while let Some((index, socket, peer)) =
            self.reactor.accept(|_| self.authenticator.count() < max_links)
        {
            self.last_accepted += 1;
            let (id, listener) =
                (connection(LinkId::Accepted(self.last_accepted)), self.listeners[index]);
            let options = shared.certificates.options(listener, &shared.node.config);
            self.reactor.adopt(id, socket, options);
            self.authenticate(id, control, now, |it, ctx| {
                it.accepted(id, listener, peer.ip(), ctx)
            });
        }
        self.deliver_events(control, now);
        while let Some((id, bytes)) = self.reactor.next_frame(|_| ReadInterest::Idle) {
            let is_dialled = matches!(link(id), LinkId::Dialled(_));
            if is_dialled
                || self.authenticate(id, control, now, |it, ctx| it.frame(id, &bytes, ctx))
            {
                // The control plane may keep the frame, which must not hold a read buffer.
                let bytes = Bytes::copy_from_slice(&bytes);
                control.handle(Input::Received { link: link(id), bytes }, now);
            }
        }
        self.reactor.sweep(|_| false);
        for envelope in shared.control.drain() {
            match envelope {
                ControlEnvelope::FromShard(messages) => {
                    messages.into_iter().for_each(|message| control.receive(message, now));
                }
                ControlEnvelope::Persisted(seq) => control.handle(Input::Persisted { seq }, now),
                ControlEnvelope::PasswordChecked(id, step) => {
                    self.authenticate(id, control, now, |it, ctx| it.checked(id, step, ctx));
                }
                ControlEnvelope::Signal(signal) => {
                    tracing::info!("stopping on {signal}");
                    self.is_stopping = true;
                    control.handle(Input::Shutdown, now);
                }
                ControlEnvelope::Fatal(reason) => return Err(anyhow!(reason)),
            }
        }
        if !self.is_listening && self.remind_at <= now.steady_ms {
            self.remind_at = now.steady_ms + REMINDER_MS;
            tracing::warn!(
                "waiting for an active controller. A new cluster needs all its voters up, and an \
                 existing one a majority that have kept their logs, at the addresses in the settings"
            );
        }
        Ok(())
    }

    fn deliver_events(&mut self, control: &mut Control, now: Now) {
        while let Some(event) = self.reactor.next_event() {
            match event {
                Event::Connected(id) => control.handle(Input::Connected { link: link(id) }, now),
                Event::Closed(id, cause) => {
                    if let Some(fault) = self.shared.explain(&cause) {
                        self.authenticator.failed(id, &fault);
                        let to = if let LinkId::Dialled(_) = link(id) { "a" } else { "this" };
                        let text =
                            format_args!("a connection to {to} controller has ended: {fault}");
                        self.authenticator.warn_throttled(text, now.steady_ms);
                    }
                    self.authenticator.forget(id);
                    let refused = matches!(cause, CloseCause::Io(it) if it.kind() == ErrorKind::ConnectionRefused);
                    control.handle(Input::Closed { link: link(id), refused }, now);
                }
                Event::Secured(id, certificate) => {
                    self.authenticate(id, control, now, |it, ctx| it.secured(id, certificate, ctx));
                }
                Event::Completed { .. } => unreachable!("this thread submits nothing"),
            }
        }
    }

    /// Runs one step of the authenticator and acts on its decision. Returns true if that step
    /// passed a frame on to the control plane.
    fn authenticate(
        &mut self,
        id: ConnectionId,
        control: &mut Control,
        now: Now,
        step: impl FnOnce(&mut ControllerAuthenticator, AuthContext) -> Decision,
    ) -> bool {
        let ctx = AuthContext {
            reactor: &mut self.reactor,
            access: control.access(),
            metadata_log_id: control.image().metadata_log_id,
            now_ms: now.steady_ms,
        };
        match step(&mut self.authenticator, ctx) {
            Decision::Wait => {}
            Decision::PassFrame => return true,
            Decision::Accept => control.handle(Input::Accepted { link: link(id) }, now),
            Decision::Close => {
                self.close(link(id));
                control.handle(Input::Closed { link: link(id), refused: false }, now);
            }
        }
        false
    }
}

impl Transport for ControlThread {
    fn connect(&mut self, link: LinkId, Endpoint { host, port }: Endpoint, is_probe: bool) {
        let handshake = self.shared.certificates.handshake(Dialect::Controller, &host);
        self.reactor.connect(connection(link), host, port, handshake.filter(|_| !is_probe));
    }

    fn send(&mut self, link: LinkId, bytes: Bytes) {
        for part in [Bytes::copy_from_slice(&frame::prefix(bytes.len())), bytes] {
            self.reactor.send(connection(link), Chunk::Memory(part));
        }
    }

    fn close(&mut self, link: LinkId) {
        self.authenticator.forget(connection(link));
        self.reactor.close(connection(link));
    }

    fn persist(&mut self, seq: u64, write: RaftState) {
        let (log, writer) = self.raft_log.as_ref().expect("only a controller persists");
        let (log, shared) = (log.clone(), self.shared.clone());
        writer.run(move || {
            let outcome = log.lock().expect("a panic ends the process").write(&write);
            shared.control.post(match outcome {
                Ok(()) => ControlEnvelope::Persisted(seq),
                Err(error) => ControlEnvelope::Fatal(format!(
                    "{error}. A controller cannot go on without its log"
                )),
            });
        });
    }
}

impl ControlIo for ControlThread {
    fn post(&mut self, shard: usize, message: Message) {
        self.to_shards.push(shard, ShardEnvelope::One(message));
    }

    fn start_listening(&mut self) {
        self.to_shards.push_to_all(|| ShardEnvelope::Ports(PortState::Accepting));
        self.is_listening = true;
    }

    fn stop_listening(&mut self) {
        self.to_shards.push_to_all(|| ShardEnvelope::Ports(PortState::Closed));
        self.reactor.stop_listening();
    }
}
