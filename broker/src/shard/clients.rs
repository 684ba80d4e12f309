//! A shard's client connections, and their deadlines.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::SocketAddr;

use bytes::Bytes;
use foldhash::HashMap;
use penstock_controller::{Outcome, Response};
use penstock_core::{ErrorCode, Millis};
use penstock_protocol::ConnectionId;
use penstock_protocol::ReadInterest;

use super::Env;
use super::client::Client;
use crate::api::produce::Admitted;
use crate::fetch::SessionBudget;
use crate::message::{Answer, Caller, Ticket};
use crate::metrics::Micros;
use crate::node::ConnectionSerial;
use crate::outbox::Network;

#[derive(Default)]
pub(crate) struct Clients {
    entries: HashMap<ConnectionId, Entry>,
    /// Those to advance before the turn ends.
    stirred: Vec<ConnectionId>,
    timers: BTreeSet<(Millis, ConnectionId)>,
    sessions: SessionBudget,
    next_relief_ms: Millis,
}

struct Entry {
    client: Client,
    peer: SocketAddr,
    is_stirred: bool,
    timer: Option<Millis>,
}

pub(super) fn report_fault(peer: SocketAddr, fault: &dyn Display, env: &mut Env) {
    env.counts.events.connection_faults += 1;
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    env.complain(
        |log| &mut log.connections,
        format_args!("closed the connection from {peer}: {fault}"),
    );
}

impl Clients {
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn add(
        &mut self,
        connection: ConnectionId,
        listener: usize,
        peer: SocketAddr,
        serial: ConnectionSerial,
        env: &Env,
    ) {
        let caller = Caller { shard: env.out.shard, connection };
        let client = Client::new(caller, listener, peer.ip(), serial, env);
        self.entries.insert(connection, Entry { client, peer, is_stirred: false, timer: None });
    }

    pub fn remove(&mut self, id: ConnectionId, fault: Option<&dyn Display>, env: &mut Env) {
        let Some(Entry { client, peer, timer, .. }) = self.entries.remove(&id) else { return };
        timer.map(|due| self.timers.remove(&(due, id)));
        client.end(&mut self.sessions, env);
        if let Some(fault) = fault {
            report_fault(peer, fault, env);
        }
    }

    pub fn appetite(&self, id: ConnectionId) -> Option<ReadInterest> {
        Some(self.entries.get(&id)?.client.appetite())
    }

    pub fn listener(&self, id: ConnectionId) -> Option<usize> {
        Some(self.entries.get(&id)?.client.listener)
    }

    pub fn identify(&mut self, id: ConnectionId, principal: &str, env: &Env) {
        self.entries.entry(id).and_modify(|entry| entry.client.identify(principal, env));
    }

    /// `None` unless it is a client of the listener that brokers use.
    pub fn permit_errand(&self, id: ConnectionId, env: &Env) -> Option<Result<(), String>> {
        let (client, config) = (&self.entries.get(&id)?.client, &env.node.config);
        (config.listeners[client.listener].name == config.inter_broker_listener)
            .then(|| client.permit_errand(env))
    }

    fn stir(&mut self, id: ConnectionId) -> Option<(&mut Client, &mut SessionBudget)> {
        let entry = self.entries.get_mut(&id)?;
        if !std::mem::replace(&mut entry.is_stirred, true) {
            self.stirred.push(id);
        }
        Some((&mut entry.client, &mut self.sessions))
    }

    /// Gives the frame back if the connection is not a client's.
    pub fn frame(
        &mut self,
        id: ConnectionId,
        frame: Bytes,
        read_at: Micros,
        env: &mut Env,
    ) -> Result<(), Bytes> {
        let Some((client, sessions)) = self.stir(id) else { return Err(frame) };
        client.frame(frame, read_at, sessions, env);
        Ok(())
    }

    pub fn answer(&mut self, ticket: Ticket, answer: Answer, env: &mut Env) {
        if let Some((client, _)) = self.stir(ticket.caller.connection) {
            client.answer(ticket, answer, env);
        }
    }

    pub fn relayed(&mut self, ticket: Ticket, outcome: Result<u64, ErrorCode>) {
        if let Some((client, _)) = self.stir(ticket.caller.connection) {
            client.relayed(ticket, outcome);
        }
    }

    pub fn reply(&mut self, ticket: Ticket, reply: Outcome<Response>, env: &mut Env) {
        if let Some((client, sessions)) = self.stir(ticket.caller.connection) {
            client.reply(ticket, reply, sessions, env);
        }
    }

    pub fn admitted(&mut self, ticket: Ticket, batches: Vec<Admitted>, env: &mut Env) {
        if let Some((client, _)) = self.stir(ticket.caller.connection) {
            client.admitted(ticket, batches, env);
        }
    }

    pub fn resume(&mut self, ticket: Ticket, resumption: crate::api::Resumption) {
        if let Some((client, _)) = self.stir(ticket.caller.connection) {
            client.resume(ticket, resumption);
        }
    }

    pub fn sent(&mut self, id: ConnectionId, env: &mut Env) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.client.sent(env);
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.timers.first().map(|timer| timer.0)
    }

    pub fn tick(&mut self, env: &Env) {
        const RELIEF_MS: Millis = 100;
        if env.pressure.is_short_of_memory && self.next_relief_ms <= env.now.steady_ms {
            self.next_relief_ms = env.now.steady_ms + RELIEF_MS;
            let holders = self.entries.iter().filter(|(_, entry)| entry.client.holds_a_request());
            for id in holders.map(|(id, _)| *id).collect::<BTreeSet<_>>() {
                self.stir(id);
            }
        }
        while let Some(&(_, id)) = self.timers.first().filter(|timer| timer.0 <= env.now.steady_ms)
        {
            self.timers.pop_first();
            self.stir(id);
        }
    }

    /// Sends the responses that are ready, and tells whether any client had news.
    pub fn advance(&mut self, env: &mut Env) -> bool {
        if self.stirred.is_empty() {
            return false;
        }
        let mut stirred = std::mem::take(&mut self.stirred);
        for id in stirred.drain(..) {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.is_stirred = false;
            if let Err(fault) = entry.client.advance(&mut self.sessions, env) {
                env.out.network.push(Network::Close(id));
                self.remove(id, fault.as_ref().map(|fault| fault as _), env);
                continue;
            }
            let due = entry.client.deadline();
            if due != entry.timer {
                std::mem::replace(&mut entry.timer, due).map(|old| self.timers.remove(&(old, id)));
                self.timers.extend(due.map(|due| (due, id)));
            }
        }
        self.stirred = stirred;
        true
    }
}
