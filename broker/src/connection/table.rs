//! A shard's client connections, with their timers and the list of those that have work to do.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::SocketAddr;

use foldhash::HashMap;
use penstock_core::Millis;
use penstock_protocol::{ConnectionId, ReadInterest};

use super::Connection;
use crate::context::{Context, Warning};
use crate::node::ConnectionNumber;

/// While memory is short, connections that hold a frame are looked at this often.
const MEMORY_CHECK_MS: Millis = 100;

#[derive(Default)]
pub(crate) struct Connections {
    entries: HashMap<ConnectionId, Entry>,
    /// The connections to advance before the turn ends.
    woken: Vec<ConnectionId>,
    timers: BTreeSet<(Millis, ConnectionId)>,
    next_memory_check_ms: Millis,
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

    pub fn close(&mut self, id: ConnectionId, fault: Option<&dyn Display>, ctx: &mut Context) {
        ctx.out.close(id);
        self.remove(id, fault, ctx);
    }

    pub fn remove(&mut self, id: ConnectionId, fault: Option<&dyn Display>, ctx: &mut Context) {
        let Some(Entry { mut connection, timer, .. }) = self.entries.remove(&id) else { return };
        timer.map(|due| self.timers.remove(&(due, id)));
        connection.fetches.end_session(id, ctx);
        connection.unsent.sent(&connection.client, ctx);
        fault.into_iter().for_each(|fault| report_fault(connection.peer, fault, ctx));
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
            if let Err(fault) = entry.connection.advance(ctx) {
                self.close(id, fault.as_ref().map(|fault| fault as _), ctx);
                continue;
            }
            let due = entry.connection.deadline();
            if due != entry.timer {
                std::mem::replace(&mut entry.timer, due).map(|old| self.timers.remove(&(old, id)));
                self.timers.extend(due.map(|due| (due, id)));
            }
        }
        self.woken = woken;
        true
    }
}
