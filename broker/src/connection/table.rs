//! A shard's client connections, with their timers and the list of those that have work to do.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::SocketAddr;

use foldhash::HashMap;
use penstock_core::Millis;
use penstock_protocol::{ConnectionId, ReadInterest};

use super::{Connection, MovedConnection};
use crate::context::{Context, Warning};
use crate::message::Recipient;
use crate::node::ConnectionNumber;
use crate::view::ShardId;

/// While memory is short, connections that hold a frame are looked at this often.
const MEMORY_CHECK_MS: Millis = 100;

#[derive(Default)]
pub(crate) struct Connections {
    entries: HashMap<ConnectionId, Entry>,
    /// The connections to advance before the turn ends.
    woken: Vec<ConnectionId>,
    timers: BTreeSet<(Millis, ConnectionId)>,
    next_memory_check_ms: Millis,
    /// The connections that leave at the end of this turn, each with its new shard.
    pub leaving: Vec<(ConnectionId, ShardId, MovedConnection)>,
}

struct Entry {
    connection: Connection,
    is_woken: bool,
    timer: Option<Millis>,
}

pub(crate) fn report_fault(peer: SocketAddr, fault: &dyn Display, ctx: &mut Context) {
    ctx.counts.events.connection_faults += 1;
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    let text = format_args!("closed the connection from {peer}: {fault}");
    ctx.warn_throttled(Warning::Connection, text);
}

impl Connections {
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn add(
        &mut self,
        listener: usize,
        peer: SocketAddr,
        number: ConnectionNumber,
        ctx: &mut Context,
    ) -> ConnectionId {
        let id = ctx.out.new_connection();
        let connection = Connection::new(id, listener, peer, number, ctx);
        self.entries.insert(id, Entry { connection, is_woken: false, timer: None });
        id
    }

    pub fn adopt(&mut self, moved: MovedConnection, ctx: &mut Context) -> ConnectionId {
        let id = ctx.out.new_connection();
        let connection = Connection::arrive(id, moved, ctx);
        self.entries.insert(id, Entry { connection, is_woken: false, timer: None });
        self.wake(id).expect("it was just added").was_muted = true;
        ctx.counts.events.connections_moved += 1;
        id
    }

    fn send_away(&mut self, id: ConnectionId, to: ShardId, ctx: &mut Context) {
        let Entry { connection, timer, .. } = self.entries.remove(&id).expect("it has advanced");
        timer.map(|due| self.timers.remove(&(due, id)));
        self.leaving.push((id, to, connection.leave(ctx)));
    }

    pub fn close(&mut self, id: ConnectionId, fault: Option<&dyn Display>, ctx: &mut Context) {
        ctx.out.close(id);
        self.remove(id, fault, ctx);
    }

    pub fn remove(&mut self, id: ConnectionId, fault: Option<&dyn Display>, ctx: &mut Context) {
        let Some(Entry { mut connection, timer, .. }) = self.entries.remove(&id) else { return };
        timer.map(|due| self.timers.remove(&(due, id)));
        connection.fetches.end_session(id, ctx);
        connection.shares.end_session(ctx.out.reply_to(Recipient::Connection(id), 0), ctx);
        connection.unsent.sent(&connection.client, ctx);
        let Some(fault) = fault else { return };
        report_fault(connection.peer, fault, ctx);
        if connection.sasl.is_login_open() {
            let (at, address) = ((&*ctx.node, connection.listener), connection.peer.ip());
            connection.sasl.audit(at, address, Err((None, &fault.to_string())));
        }
    }

    pub fn read_interest(&self, id: ConnectionId) -> Option<ReadInterest> {
        Some(self.entries.get(&id)?.connection.read_interest())
    }

    /// Returns a connection, and has it advanced before the turn ends.
    pub fn wake(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        let entry = self.entries.get_mut(&id)?;
        if !std::mem::replace(&mut entry.is_woken, true) {
            self.woken.push(id);
        }
        Some(&mut entry.connection)
    }

    /// Ends the timing of a connection's requests, now that its socket has taken every response.
    pub fn sent(&mut self, id: ConnectionId, ctx: &mut Context) {
        if let Some(Entry { connection, .. }) = self.entries.get_mut(&id) {
            connection.unsent.sent(&connection.client, ctx);
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.timers.first().map(|timer| timer.0)
    }

    pub fn tick(&mut self, ctx: &Context) {
        let now_ms = ctx.now.steady_ms;
        if ctx.pressure.is_short_of_memory && self.next_memory_check_ms <= now_ms {
            self.next_memory_check_ms = now_ms + MEMORY_CHECK_MS;
            let holders = self.entries.iter().filter(|(_, entry)| entry.connection.held.is_some());
            for id in holders.map(|(id, _)| *id).collect::<BTreeSet<_>>() {
                self.wake(id);
            }
        }
        while let Some(&(_, id)) = self.timers.first().filter(|timer| timer.0 <= now_ms) {
            self.timers.pop_first();
            self.entries.get_mut(&id).expect("a timer goes with its connection").timer = None;
            self.wake(id);
        }
    }

    /// Advances every connection that was woken, and returns true if there was one.
    pub fn advance(&mut self, ctx: &mut Context) -> bool {
        if self.woken.is_empty() {
            return false;
        }
        let mut woken = std::mem::take(&mut self.woken);
        for id in woken.drain(..) {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.is_woken = false;
            match entry.connection.advance(ctx) {
                Err(fault) => self.close(id, fault.as_ref().map(|fault| fault as _), ctx),
                Ok(Some(shard)) => self.send_away(id, shard, ctx),
                // An earlier timer is left in place, so that most long polls set none.
                Ok(None) => {
                    let is_sooner = |due: &Millis| entry.timer.is_none_or(|set| *due < set);
                    if let Some(due) = entry.connection.deadline().filter(is_sooner) {
                        entry.timer.replace(due).map(|later| self.timers.remove(&(later, id)));
                        self.timers.insert((due, id));
                    }
                }
            }
        }
        self.woken = woken;
        true
    }
}
