//! Drives a [`Shard`], a turn at a time.

use std::net::{Ipv4Addr, SocketAddr};

use bytes::{Buf, Bytes};
use penstock_broker::{Network, Shard};
use penstock_protocol::ConnectionId;
use penstock_protocol::ReadInterest;

use super::process::Shared;
use super::{DiskWork, Letter};
use crate::agenda::Actor;
use crate::echo;
use crate::network::{Packet, Socket};
use crate::stage::Stage;

pub struct ShardThread {
    pub mailbox: Vec<Letter>,
    me: Actor,
    shard: Shard,
    connections: Vec<Connection>,
}

struct Connection {
    id: ConnectionId,
    socket: Socket,
    /// Its appetite was full, and it is not read again until the shard says so.
    is_held: bool,
    /// The start of a frame that is being sent in pieces.
    partial: Vec<u8>,
}

impl Connection {
    fn new(id: ConnectionId, socket: Socket) -> Self {
        Self { id, socket, is_held: false, partial: Vec::new() }
    }

    fn send(&mut self, piece: Bytes, stage: &mut Stage) {
        let is_whole = |mut bytes: &[u8]| bytes.try_get_u32() == Ok(bytes.len() as u32);
        if self.partial.is_empty() && is_whole(&piece) {
            let frame = piece.slice(4..);
            return match echo::is_errand(&frame) && stage.network.port(self.socket) > 0 {
                true => stage.send_with_echo(self.socket, frame, None),
                false => stage.send(self.socket, Packet::Frame(frame)),
            };
        }
        self.partial.extend_from_slice(&piece);
        if is_whole(&self.partial) {
            let frame = Bytes::from(std::mem::take(&mut self.partial));
            stage.send(self.socket, Packet::Frame(frame.slice(4..)));
        }
    }

    /// Tells whether it is still open.
    fn read(&mut self, shard: &mut Shard, stage: &mut Stage) -> bool {
        while let Some(next) = stage.network.peek(self.socket) {
            if matches!(next, Packet::Frame(_)) {
                self.is_held |= shard.appetite(self.id) == ReadInterest::Muted;
                if self.is_held {
                    break;
                }
            }
            match stage.network.read(self.socket).expect("it was just seen") {
                Packet::Connected => shard.connected(self.id),
                Packet::Frame(frame) => shard.frame(self.id, frame, None),
                Packet::Refused | Packet::Closed | Packet::Reset => {
                    shard.closed(self.id, &"the connection is gone", false);
                    stage.network.abandon(self.socket);
                    return false;
                }
            }
        }
        true
    }
}

impl ShardThread {
    pub fn new(me: Actor, shard: Shard) -> Self {
        Self { mailbox: Vec::new(), me, shard, connections: Vec::new() }
    }

    pub fn turn(&mut self, shared: &mut Shared, stage: &mut Stage) {
        self.shard.set_time(shared.now(stage));
        self.take_letters();
        self.connections.retain_mut(|connection| connection.read(&mut self.shard, stage));
        self.shard.end_turn();

        let mut actions = std::mem::take(&mut self.shard.outbox().network);
        actions.drain(..).for_each(|action| self.carry_out(action, stage));
        let (me, node, outbox) = (self.me, shared.run.node, self.shard.outbox());
        outbox.network = actions;
        let writes = outbox.writes.drain(..).map(|(slot, write)| DiskWork::Write(slot, write));
        for work in writes.chain(outbox.jobs.drain(..).map(DiskWork::Job)) {
            shared.submit(me, work, stage);
        }
        outbox.take_messages(|to, messages| {
            let letter = Letter::Messages(std::mem::take(messages));
            shared.post(me, Actor::Shard(node, to), letter, stage);
        });
        if !outbox.control.is_empty() {
            let letter = Letter::Reports(std::mem::take(&mut outbox.control));
            shared.post(me, Actor::Control(node), letter, stage);
        }
        shared.wake(me, self.shard.next_deadline(), stage);
    }

    fn take_letters(&mut self) {
        for letter in self.mailbox.drain(..) {
            match letter {
                Letter::Messages(all) => all.into_iter().for_each(|one| self.shard.receive(one)),
                Letter::Written(slot, write, outcome) => self.shard.written(slot, write, outcome),
                Letter::Connection(socket, serial) => {
                    let id =
                        self.shard.accept(0, SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), serial);
                    self.connections.push(Connection::new(id, socket));
                }
                _ => unreachable!("it is for the control thread"),
            }
        }
    }

    fn carry_out(&mut self, action: Network, stage: &mut Stage) {
        let (Network::Send(id, ..)
        | Network::Resume(id)
        | Network::Trust(id)
        | Network::Close(id)
        | Network::Connect(id, _)) = action;
        let place = self.connections.iter().position(|connection| connection.id == id);
        match (action, place) {
            (Network::Connect(_, endpoint), _) => {
                self.connections.push(Connection::new(id, stage.dial(self.me, endpoint.port)));
            }
            (Network::Trust(_), _) | (_, None) => {}
            (Network::Send(_, bytes, slice), Some(place)) => {
                let records = slice.map(|slice| slice.records);
                self.connections[place].send(bytes, stage);
                match records.map(|records| records.load()) {
                    Some(Ok(records)) => self.connections[place].send(records, stage),
                    // A range that a truncation has cut short ends its connection.
                    Some(Err(cause)) => {
                        stage.close(self.connections.remove(place).socket);
                        self.shard.closed(id, &cause, false);
                        stage.agenda.wake(self.me, stage.agenda.now);
                    }
                    None => {}
                }
            }
            (Network::Resume(_), Some(place)) => {
                self.connections[place].is_held = false;
                stage.agenda.wake(self.me, stage.agenda.now);
            }
            (Network::Close(_), Some(place)) => stage.close(self.connections.remove(place).socket),
        }
    }
}
