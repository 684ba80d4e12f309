//! TCP between the hosts. A connection keeps its order and loses nothing: a packet that meets a cut
//! link arrives once the link is back. There is no order between connections.

use std::collections::VecDeque;

use bytes::Bytes;
use penstock_core::Millis;
use penstock_core::batch::crc32c;

use super::{Environment, Event};
use crate::actor::{Actor, Incarnation};
use crate::plan::{BROKER_PORTS, MAX_NODES};

/// One host for each node, and two for clients.
pub const HOSTS: usize = MAX_NODES + 2;

/// One end of a connection. The dialling end has an even number, and its peer has the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Socket(usize);

pub enum Packet {
    Connected,
    Refused,
    /// A frame without its length prefix.
    Frame(Bytes),
    Closed,
    /// A TCP reset, which discards the frames that have not been read.
    Reset,
}

#[derive(Default)]
struct End {
    host: usize,
    /// `None` before the connection is accepted, and after it is closed.
    owner: Option<Actor>,
    accepted_by: Incarnation,
    /// The port on which this end was dialled.
    port: u16,
    unread: VecDeque<Packet>,
    last_arrival: Millis,
}

#[derive(Default)]
pub struct Network {
    ends: Vec<End>,
    /// When each cut link comes back, by sender and then by receiver.
    cut_until: [[Millis; HOSTS]; HOSTS],
    pub trace_hash: u64,
}

impl Socket {
    fn peer(self) -> Self {
        Self(self.0 ^ 1)
    }

    pub fn number(self) -> u64 {
        self.0 as u64
    }
}

impl Network {
    pub fn cut(&mut self, from: usize, to: usize, until: Millis) {
        self.cut_until[from][to] = self.cut_until[from][to].max(until);
    }

    pub fn peek(&self, socket: Socket) -> Option<&Packet> {
        self.ends[socket.0].unread.front()
    }

    pub fn read(&mut self, socket: Socket) -> Option<Packet> {
        self.ends[socket.0].unread.pop_front()
    }

    /// The process at the far end of a dialled socket.
    pub fn server(&self, socket: Socket) -> Incarnation {
        self.ends[socket.peer().0].accepted_by
    }

    pub fn is_accepted(&self, socket: Socket) -> bool {
        self.ends[socket.peer().0].owner.is_some()
    }

    /// The port that a socket dialled, or zero if it was accepted.
    pub fn port(&self, socket: Socket) -> u16 {
        self.ends[socket.peer().0].port
    }

    pub fn open_sockets(&self, host: usize) -> Vec<Socket> {
        let ends = self.ends.iter().enumerate();
        let open = ends.filter(|(_, end)| end.host == host && end.owner.is_some());
        open.map(|(position, _)| Socket(position)).collect()
    }

    /// Closes a socket silently. The peer finds out when it next sends.
    pub fn abandon(&mut self, socket: Socket) {
        let end = &mut self.ends[socket.0];
        (end.owner, end.unread) = (None, VecDeque::new());
    }
}

impl Environment {
    /// Opens a connection. Frames may be sent at once, and arrive after the handshake.
    pub fn dial(&mut self, owner: Actor, port: u16) -> Socket {
        let socket = Socket(self.network.ends.len());
        let near = End { host: owner.host(), owner: Some(owner), ..End::default() };
        let far = End { host: usize::from(port % BROKER_PORTS), port, ..End::default() };
        self.network.ends.extend([near, far]);
        let at = self.arrival(socket);
        self.clock.schedule(at, Event::Dial(socket.peer(), port));
        socket
    }

    pub fn accept(&mut self, socket: Socket, owner: Actor, incarnation: Incarnation) {
        let end = &mut self.network.ends[socket.0];
        (end.owner, end.accepted_by) = (Some(owner), incarnation);
        self.send(socket, Packet::Connected);
    }

    /// Gives a socket to another thread of its process.
    pub fn hand_over(&mut self, socket: Socket, to: Actor) {
        self.network.ends[socket.0].owner = Some(to);
    }

    pub fn send(&mut self, from: Socket, packet: Packet) {
        let at = self.arrival(from);
        self.clock.schedule(at, Event::Packet(from.peer(), packet));
    }

    pub fn close(&mut self, socket: Socket) {
        self.network.abandon(socket);
        self.send(socket, Packet::Closed);
    }

    /// Resets both ends of a connection, each after its own delay.
    pub fn reset(&mut self, socket: Socket) {
        self.send(socket, Packet::Reset);
        self.send(socket.peer(), Packet::Reset);
    }

    /// Resets only the sender's end, as a proxy might. The peer still gets the frame, `delay_ms` later.
    pub fn send_after_reset(&mut self, from: Socket, frame: Bytes, delay_ms: Millis) {
        self.send(from.peer(), Packet::Reset);
        let far = &mut self.network.ends[from.peer().0];
        far.last_arrival = far.last_arrival.max(self.clock.now + delay_ms);
        self.send(from, Packet::Frame(frame));
        // The end of the connection follows the frame only after the broker has read that frame.
        self.network.ends[from.peer().0].last_arrival += 200;
    }

    fn arrival(&mut self, from: Socket) -> Millis {
        let delay = self.delay(self.plan.network_ms);
        let sender = self.network.ends[from.0].host;
        let end = &mut self.network.ends[from.peer().0];
        let leaves = self.clock.now.max(self.network.cut_until[sender][end.host]);
        end.last_arrival = end.last_arrival.max(leaves + delay);
        end.last_arrival
    }

    pub fn arrive(&mut self, socket: Socket, packet: Packet) {
        let (now, network) = (self.clock.now, &mut self.network);
        let end = &mut network.ends[socket.0];
        let Some(owner) = end.owner else {
            if matches!(packet, Packet::Frame(_) | Packet::Connected) {
                self.send(socket, Packet::Reset);
            }
            return;
        };
        match &packet {
            Packet::Frame(frame) => {
                let mark = (now << 44) ^ (socket.number() << 32) ^ u64::from(crc32c(frame));
                network.trace_hash = (network.trace_hash ^ mark).wrapping_mul(0x100_0000_01b3);
            }
            Packet::Reset => end.unread.retain(|unread| matches!(unread, Packet::Refused)),
            _ => {}
        }
        end.unread.push_back(packet);
        self.clock.wake(owner, now);
    }
}
