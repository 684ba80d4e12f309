//! A shard's thread: simulated sockets, disk and mailboxes, behind [`ShardIo`]. As on a real host,
//! some writes complete within their turn, and some turns meet backpressure.

use std::net::{Ipv4Addr, SocketAddr};

use bytes::{Bytes, BytesMut};
use penstock_broker::{
    Frame, Job, Message, MovedConnection, Network, Pressure, Shard, ShardIo, Slot, ToControl,
    Written,
};
use penstock_core::Millis;
use penstock_protocol::{ConnectionId, ReadInterest, frame};
use penstock_storage::log::Write;

use super::process::Shared;
use crate::actor::Actor;
use crate::environment::{DiskWork, Envelope, Environment, Packet, Socket, is_rpc};
use crate::plan::pick;

pub struct ShardThread {
    pub mailbox: Vec<Envelope>,
    me: Actor,
    shard: Shard,
    connections: Vec<Connection>,
    cpu: Cpu,
}

/// A made-up CPU time. The shard's load changes at random, so connections and replicas keep moving.
#[derive(Default)]
struct Cpu {
    used_us: u64,
    read_at_ms: Millis,
    percent: u64,
}

struct Connection {
    id: ConnectionId,
    socket: Socket,
    /// The shard muted the connection, which is not read again until the shard resumes it.
    is_muted: bool,
    /// A send has failed, and the shard has not been told yet.
    is_broken: bool,
    /// The start of a frame that is being sent in pieces.
    partial: BytesMut,
}

struct Io<'a> {
    me: Actor,
    mailbox: &'a mut Vec<Envelope>,
    connections: &'a mut Vec<Connection>,
    cpu: &'a mut Cpu,
    shared: &'a mut Shared,
    env: &'a mut Environment,
    /// In this turn no socket is read, and memory and descriptors are short.
    has_backpressure: bool,
}

impl Connection {
    fn new(id: ConnectionId, socket: Socket) -> Self {
        Self { id, socket, is_muted: false, is_broken: false, partial: BytesMut::new() }
    }

    fn send(&mut self, piece: Bytes, env: &mut Environment) {
        self.partial.extend_from_slice(&piece);
        let Some(frame) = frame::split(&mut self.partial) else { return };
        match is_rpc(&frame) && env.network.port(self.socket) > 0 {
            true => env.send_unreliably(self.socket, frame, None),
            false => env.send(self.socket, Packet::Frame(frame)),
        }
    }
}

impl ShardThread {
    pub fn new(me: Actor, shard: Shard) -> Self {
        Self { mailbox: Vec::new(), me, shard, connections: Vec::new(), cpu: Cpu::default() }
    }

    pub fn turn(&mut self, shared: &mut Shared, env: &mut Environment) {
        let (Self { mailbox, me, shard, connections, cpu }, now) = (self, shared.now(env));
        let has_backpressure = env.rng.u32(..env.plan.backpressure_odds) == 0;
        if has_backpressure {
            env.totals.add("turns with backpressure", 1);
            env.clock.wake(*me, env.clock.now + 1);
        }
        let mut io = Io { me: *me, mailbox, connections, cpu, shared, env, has_backpressure };
        let moved_before = shard.counts().events.replicas_moved;
        let deadline_ms = shard.turn(now, now.steady_ms * 1000, &mut io);
        if let moved @ 1.. = shard.counts().events.replicas_moved - moved_before {
            env.totals.add("replicas moved between shards", moved);
        }
        shared.wake(*me, deadline_ms, env);
    }
}

impl Io<'_> {
    fn wake_again(&mut self) {
        self.env.clock.wake(self.me, self.env.clock.now);
    }
}

impl ShardIo for Io<'_> {
    fn clock_us(&self) -> u64 {
        self.shared.now(self.env).steady_ms * 1000
    }

    fn cpu_us(&mut self) -> u64 {
        let (cpu, now) = (&mut *self.cpu, self.env.clock.now);
        cpu.used_us += (now - std::mem::replace(&mut cpu.read_at_ms, now)) * 10 * cpu.percent;
        if self.env.rng.u8(..20) == 0 {
            cpu.percent = pick(&mut self.env.rng, &[0, 10, 60, 100]);
        }
        cpu.used_us
    }

    fn deliver(&mut self, shard: &mut Shard) {
        for envelope in self.mailbox.drain(..) {
            match envelope {
                Envelope::ToShard(all) => all.into_iter().for_each(|one| shard.receive(one)),
                Envelope::Written(slot, write, outcome) => shard.written(slot, write, outcome),
                Envelope::Connection(socket, serial) => {
                    let id = shard.accept(0, SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), serial);
                    self.connections.push(Connection::new(id, socket));
                }
                Envelope::Moved(socket, state) => {
                    self.connections.push(Connection::new(shard.adopt(*state), socket));
                }
                _ => unreachable!("the other envelopes are for the control thread"),
            }
        }
        self.connections.retain(|&Connection { id, socket, is_broken, .. }| {
            let network = &mut self.env.network;
            if let Some(Packet::Connected) = network.peek(socket) {
                network.read(socket);
                shard.connected(id);
            }
            let is_open =
                !is_broken && matches!(network.peek(socket), None | Some(Packet::Frame(_)));
            if !is_open {
                shard.closed(id, &"the connection is gone", false);
                network.abandon(socket);
            }
            is_open
        });
    }

    fn next_frame(&mut self, shard: &Shard) -> Option<Frame> {
        for connection in self.connections.iter_mut().filter(|_| !self.has_backpressure) {
            match self.env.network.peek(connection.socket) {
                Some(Packet::Frame(_)) => {
                    connection.is_muted |=
                        shard.read_interest(connection.id) == ReadInterest::Muted;
                    if !connection.is_muted
                        && let Some(Packet::Frame(body)) = self.env.network.read(connection.socket)
                    {
                        return Some(Frame { connection: connection.id, body, read_us: None });
                    }
                }
                // The end of a connection that follows its frames is delivered in the next turn.
                Some(_) => self.env.clock.wake(self.me, self.env.clock.now),
                None => {}
            }
        }
        None
    }

    /// As on a real node, only a broker with one log directory writes within the turn.
    fn write(&mut self, slot: Slot, log_dir: usize, write: Write) -> Option<Written> {
        let (work, plan) = (DiskWork::Write(slot, log_dir, write), &self.env.plan);
        let is_inline = plan.log_dirs == 1 && self.env.rng.u8(..100) < plan.inline_write_percent;
        let hangs_until = self.shared.hangs.until(&work);
        if is_inline && hangs_until > self.env.clock.now {
            self.env.totals.add("shards blocked by a write", 1);
            self.env.clock.pause(self.me, hangs_until);
        }
        let write = match work {
            DiskWork::Write(.., write) if is_inline && hangs_until <= self.env.clock.now => write,
            work => {
                self.shared.submit(self.me, work, self.env);
                return None;
            }
        };
        self.env.totals.add("writes completed within their turn", 1);
        Some(Written { outcome: write.run(), write, done_us: self.clock_us() })
    }

    fn network(&mut self, action: Network) {
        let (Network::Send(id, ..)
        | Network::Resume(id)
        | Network::Authenticated(id)
        | Network::Close(id)
        | Network::Connect(id, _)) = action;
        let index = self.connections.iter().position(|it| it.id == id && !it.is_broken);
        match (action, index) {
            (Network::Connect(_, endpoint), _) => {
                self.connections.push(Connection::new(id, self.env.dial(self.me, endpoint.port)));
            }
            (Network::Authenticated(_), _) | (_, None) => {}
            (Network::Send(_, bytes, slice), Some(index)) => {
                let connection = &mut self.connections[index];
                connection.send(bytes, self.env);
                match slice.map(|slice| slice.records.load()) {
                    Some(Ok(records)) => connection.send(records, self.env),
                    // A range that a truncation has cut short ends its connection.
                    Some(Err(_)) => {
                        connection.is_broken = true;
                        self.env.close(connection.socket);
                        self.wake_again();
                    }
                    None => {}
                }
            }
            (Network::Resume(_), Some(index)) => {
                self.connections[index].is_muted = false;
                self.wake_again();
            }
            (Network::Close(_), Some(index)) => {
                self.env.close(self.connections.remove(index).socket)
            }
        }
    }

    fn move_connection(&mut self, id: ConnectionId, to: usize, state: MovedConnection) {
        let at = self.connections.iter().position(|it| it.id == id && !it.is_broken);
        let Some(Connection { socket, .. }) = at.map(|at| self.connections.remove(at)) else {
            return;
        };
        let to = Actor::Shard(self.shared.incarnation.node, to);
        self.env.totals.add("connections moved between shards", 1);
        self.env.hand_over(socket, to);
        self.shared.post(self.me, to, Envelope::Moved(socket, Box::new(state)), self.env);
    }

    fn run(&mut self, job: Job) {
        self.shared.submit(self.me, DiskWork::Job(job), self.env);
    }

    fn post(&mut self, to: usize, messages: &mut Vec<Message>) {
        let (to, messages) =
            (Actor::Shard(self.shared.incarnation.node, to), std::mem::take(messages));
        self.shared.post(self.me, to, Envelope::ToShard(messages), self.env);
    }

    fn tell_control(&mut self, messages: Vec<ToControl>) {
        let to = Actor::Control(self.shared.incarnation.node);
        self.shared.post(self.me, to, Envelope::ToControl(messages), self.env);
    }

    fn flush(&mut self) -> Pressure {
        let short =
            Pressure { is_short_of_memory: true, has_memory_to_spare: false, files_to_spare: 1 };
        if self.has_backpressure { short } else { Pressure::default() }
    }

    fn drained(&self) -> &[ConnectionId] {
        &[]
    }
}
