//! One core's part of a node: the partitions that it owns and the connections that it serves.
//!
//! Its driver sets the time, hands it frames, messages and completed writes, calls
//! [`end_turn`](Shard::end_turn), and carries out what it finds in the [`Outbox`].

mod client;
mod clients;
mod env;
mod guard;
mod origin;
mod pending;
mod refusals;
mod session;
mod space;
mod timing;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use penstock_controller::Request;
use penstock_core::{Millis, Now, PartitionId};
use penstock_protocol::ConnectionId;
use penstock_protocol::ReadInterest;
use penstock_storage::log::{Checkpoint, Write, WriteError};
use penstock_storage::partition_dir;

pub(crate) use env::{Env, Pressure, backoff_ms};
pub(crate) use guard::{CLUSTER, Guard};
pub(crate) use origin::Origin;
pub(crate) use session::{Dismissal, Move};

use crate::Lane;
use crate::coordinators::{self, Coordinators};
use crate::fetcher::Fetchers;
use crate::message::{Asker, Content, Report, Work};
use crate::metrics::{Counts, Micros};
use crate::node::ConnectionSerial;
use crate::outbox::Network;
use crate::relay::{self, Relay, Sender};
use crate::replica::Replicas;
use crate::{Message, Node, Outbox, Outline, Slot};
use clients::Clients;

/// The controller takes this many ISR changes in one request.
const ISR_CHANGES_PER_REQUEST: usize = 2000;

/// A turn that takes this long counts as a stall.
const STALL_US: Micros = 50_000;

pub struct Shard {
    env: Env,
    clients: Clients,
    replicas: Replicas,
    fetchers: Fetchers,
    coordinators: Coordinators,
    relay: Relay,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// No new request is taken, and the batches already here are being written.
    Draining,
    /// Every role has ended, and jobs are coming back.
    Settling,
    Syncing,
}

impl Shard {
    pub fn new(node: Arc<Node>, index: u16, seed: u64, now: Now) -> Self {
        let (clients, replicas, fetchers, coordinators, relay) = Default::default();
        Self {
            env: Env::new(node, index, seed, now),
            clients,
            replicas,
            fetchers,
            coordinators,
            relay,
            phase: Phase::Serving,
        }
    }

    pub fn set_time(&mut self, now: Now) {
        (self.env.now, self.env.now_us) = (now, now.steady_ms * 1000);
    }

    /// The steady clock in microseconds, which only times requests. It may move within a turn.
    pub(crate) fn set_fine_time(&mut self, now_us: Micros) {
        self.env.now_us = now_us;
    }

    /// Ends the timing of a turn, and of the requests of the connections that it has `drained`.
    pub(crate) fn flushed(&mut self, drained: &[ConnectionId], turn: std::ops::Range<Micros>) {
        self.env.now_us = turn.end;
        drained.iter().for_each(|id| self.clients.sent(*id, &mut self.env));
        if let took @ STALL_US.. = turn.end - turn.start {
            self.env.counts.events.stalls += 1;
            self.env.counts.events.stalled_us += took;
        }
    }

    pub(crate) fn counts(&self) -> &Counts {
        &self.env.counts
    }

    pub(crate) fn replica_count(&self) -> usize {
        self.replicas.count()
    }

    /// Each replica that has damage, with how many offsets are damaged.
    pub(crate) fn damage(&self) -> Vec<(PartitionId, i64)> {
        self.replicas.damage()
    }

    pub(crate) fn outlines(&self, ids: &[PartitionId]) -> Vec<Outline> {
        ids.iter().filter_map(|id| self.replicas.outline(*id)).collect()
    }

    pub(crate) fn set_pressure(&mut self, pressure: Pressure) {
        self.env.pressure = pressure;
    }

    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.env.out
    }

    pub(crate) fn view(&self) -> &crate::view::View {
        &self.env.view
    }

    /// Of a client, as a place in the settings' list.
    pub(crate) fn listener(&self, id: ConnectionId) -> Option<usize> {
        self.clients.listener(id)
    }

    /// A connection was closed as soon as it was accepted.
    pub(crate) fn turned_away(&mut self, peer: SocketAddr, cause: &str) {
        clients::report_fault(peer, &cause, &mut self.env);
    }

    /// A connection's certificate, or its lack of one, makes it this principal, unless it is refused.
    pub(crate) fn secured(&mut self, id: ConnectionId, principal: Result<String, String>) {
        match principal {
            Ok(principal) => {
                self.clients.identify(id, &principal, &self.env);
                self.env.out.network.push(Network::Trust(id));
            }
            Err(cause) => self.expel(id, &cause),
        }
    }

    fn expel(&mut self, id: ConnectionId, cause: &str) {
        self.env.out.network.push(Network::Close(id));
        self.clients.remove(id, Some(&cause), &mut self.env);
    }

    /// `listener` is a place in the settings' list.
    pub fn accept(
        &mut self,
        listener: usize,
        peer: SocketAddr,
        serial: ConnectionSerial,
    ) -> ConnectionId {
        let id = self.env.new_connection();
        self.clients.add(id, listener, peer, serial, &self.env);
        id
    }

    pub fn connected(&mut self, id: ConnectionId) {
        self.fetchers.connected(id);
        self.relay.connected(id, &mut self.env);
    }

    /// The connection has gone, for a cause that is worth a log line if `is_fault`.
    pub fn closed(&mut self, id: ConnectionId, cause: &dyn std::fmt::Display, is_fault: bool) {
        self.fetchers.closed(id, cause, &mut self.env);
        self.relay.closed(id, &mut self.env);
        self.clients.remove(id, is_fault.then_some(cause), &mut self.env);
    }

    pub(crate) fn client_count(&self) -> usize {
        self.clients.count()
    }

    pub fn appetite(&self, id: ConnectionId) -> ReadInterest {
        match self.phase {
            Phase::Serving => self.clients.appetite(id).unwrap_or(ReadInterest::Idle),
            _ => ReadInterest::Muted,
        }
    }

    /// Takes one frame from a connection whose [`appetite`](Self::appetite) is not full. It was
    /// read at the fine time given, or else just now.
    pub fn frame(&mut self, id: ConnectionId, frame: Bytes, read_at: Option<Micros>) {
        let read_at = read_at.unwrap_or(self.env.now_us);
        if relay::is_errand(&frame)
            && let Some(permitted) = self.clients.permit_errand(id, &self.env)
        {
            let served =
                permitted.and_then(|()| Ok(self.relay.serve(id, &frame, &mut self.env)?));
            if let Err(fault) = served {
                self.expel(id, &fault);
            }
        } else if let Err(frame) = self.clients.frame(id, frame, read_at, &mut self.env)
            && let Err(frame) = self.relay.frame(id, frame, &mut self.env)
        {
            let replicas = &mut self.replicas;
            let copied =
                |id, leader, copied, env: &mut Env| replicas.copied(id, leader, copied, env);
            self.fetchers.frame(id, frame, &mut self.env, copied);
        }
    }

    /// The write in flight has come to its fdatasync.
    pub(crate) fn syncing(&mut self, slot: Slot) {
        self.replicas.syncing(slot, &self.env);
    }

    pub fn written(&mut self, slot: Slot, write: Write, outcome: Result<(), WriteError>) {
        self.replicas.written(slot, write, outcome, &mut self.env);
    }

    pub fn receive(&mut self, message: Message) {
        self.take(message.0);
    }

    fn take(&mut self, content: Content) {
        let env = &mut self.env;
        match content {
            Content::Ask(ticket, id, ask) => self.replicas.ask(ticket, id, ask, env),
            Content::Coordinate(ticket, id, question, connection) => {
                let standing = self.replicas.check_writable(id, question.needs_min_isr(), env);
                self.coordinators.ask(ticket, id, (*question, connection), standing, env);
            }
            Content::Answer(ticket, answer)
                if ticket.caller.connection == coordinators::CONNECTION =>
            {
                self.coordinators.answer(ticket, answer, env)
            }
            Content::Answer(ticket, answer) if relay::awaits(ticket) => {
                self.relay.answer(ticket, answer, env)
            }
            Content::Answer(ticket, answer) => self.clients.answer(ticket, answer, env),
            Content::Relayed(sender, errand, outcome) => match sender {
                Sender::Client(ticket) => self.clients.relayed(ticket, outcome),
                Sender::Seat(ticket) => self.coordinators.relayed(ticket, errand, outcome, env),
                Sender::Replica(slot, producer) => {
                    self.replicas.verified(slot, producer, errand, outcome, env)
                }
                Sender::Repair(_) => unreachable!("a repair's errand has a message of its own"),
            },
            Content::RepairAnswered(slot, errand, response) => {
                env.repair_requests_out -= 1;
                self.replicas.repair_answered(slot, errand, response, env);
            }
            Content::FollowerSeen(node) => env.saw_follower(node),
            Content::Done(lane, work) => {
                env.job_returned(lane);
                self.work_done(*work);
            }
            Content::View(view, changes) => {
                env.preview(view.clone());
                env.view = view;
                changes.into_iter().for_each(|change| self.replicas.change(change, env));
                self.coordinators.follow_view(env);
                self.relay.follow_view(env);
                if env.counts.topics.len() > 2 * env.view.by_id.len() {
                    env.counts.topics.retain(|id, _| env.view.by_id.contains_key(id));
                }
            }
            Content::Preview(view) => env.preview(view),
            Content::Reply(Asker::Client(ticket), reply) => self.clients.reply(ticket, *reply, env),
            Content::Reply(Asker::Leaders(asked), _) => {
                for (id, partition_epoch) in asked {
                    self.replicas.isr_answered(id, partition_epoch, env);
                }
            }
            Content::Reply(Asker::Nobody, _) => {}
            Content::QueryLogEnds(query, ids) => {
                let ends = ids.into_iter().map(|id| (id, self.replicas.log_end(id))).collect();
                env.out.report(Report::LogEnds(query, ends));
            }
            Content::Ping(number) => env.out.report(Report::Pong(number)),
            Content::Visit(visit) => visit(self),
            Content::Stop => self.phase = Phase::Draining,
        }
    }

    fn work_done(&mut self, work: Work) {
        let env = &mut self.env;
        match work {
            Work::Replica(slot, finished) => self.replicas.finished(slot, finished, env),
            Work::Retired(dir, trash) => self.replicas.retired(dir, trash, env),
            Work::Admitted(ticket, batches) => self.clients.admitted(ticket, batches, env),
            Work::Resume(ticket, resumption) => self.clients.resume(ticket, resumption),
            Work::Replayed(ticket, replayed) => self.coordinators.replayed(ticket, replayed, env),
            Work::Stopped { is_clean } => env.out.report(Report::Stopped { is_clean }),
            Work::Nothing => {}
        }
    }

    /// The latest time at which [`end_turn`](Self::end_turn) must be called again.
    pub fn next_deadline(&self) -> Millis {
        let others = [
            self.clients.next_deadline(),
            self.fetchers.next_deadline(),
            self.coordinators.next_deadline(),
            self.relay.next_deadline(),
        ];
        others.into_iter().flatten().fold(self.replicas.next_deadline(), Millis::min)
    }

    /// Runs the timers that are due, and all that follows from them and from this turn's input.
    pub fn end_turn(&mut self) {
        self.replicas.tick(&mut self.env);
        self.clients.tick(&self.env);
        loop {
            while let Some(content) = self.env.out.local.pop_front() {
                self.take(content);
            }
            // Clients come last, so that one response holds all the news of this turn.
            if !(self.replicas.advance(&mut self.fetchers, &mut self.env)
                || self.coordinators.advance(&mut self.env)
                || self.relay.advance(&mut self.env)
                || self.clients.advance(&mut self.env)
                || self.wind_down())
            {
                break;
            }
        }
        self.fetchers.advance(&mut self.env);
        if let Some((count, first)) = self.env.denials.take() {
            self.env.counts.events.denials += count;
            self.env.complain(|log| &mut log.denials, format_args!("refused a request: {first}"));
        }
        self.tell_controller();
    }

    fn tell_controller(&mut self) {
        let env = &mut self.env;
        let Some(broker_epoch) = env.view.status.broker_epoch else { return };
        let mut ask = |asker, request| {
            env.out.report(Report::Request { asker, request, timeout_ms: Millis::MAX });
        };
        for changes in std::mem::take(&mut env.isr_changes).chunks(ISR_CHANGES_PER_REQUEST) {
            let asked = changes.iter().map(|change| (change.partition, change.partition_epoch));
            ask(
                Asker::Leaders(asked.collect()),
                Request::AlterIsr { broker_epoch, changes: changes.into() },
            );
        }
        if !env.unwritable_replicas.is_empty() {
            let partitions = std::mem::take(&mut env.unwritable_replicas);
            ask(Asker::Nobody, Request::ReplicaUnwritable { broker_epoch, partitions });
        }
        if !env.outrun_epochs.is_empty() {
            ask(Asker::Nobody, Request::RaiseLeaderEpochs(std::mem::take(&mut env.outrun_epochs)));
        }
        if !env.damaged_replicas.is_empty() {
            let partitions = std::mem::take(&mut env.damaged_replicas);
            ask(Asker::Nobody, Request::ReplicaDamaged { broker_epoch, partitions });
        }
        if !env.failed_replicas.is_empty() {
            let partitions = std::mem::take(&mut env.failed_replicas);
            ask(Asker::Nobody, Request::ReplicaFailed { broker_epoch, partitions });
        }
    }

    /// Takes the next step of stopping, and tells whether there was one.
    fn wind_down(&mut self) -> bool {
        match self.phase {
            Phase::Draining if !self.replicas.is_writing() => {
                self.replicas.stand_down(&mut self.env);
                self.phase = Phase::Settling;
            }
            Phase::Settling if let Some(checkpoints) = self.replicas.last_checkpoints() => {
                let (disk, dirs) = (self.env.node.disk.clone(), self.replicas.open_dirs());
                self.env.run(Lane::Background, move || {
                    // A start sets aside a directory that it does not know, and must not pass the
                    // empty log that takes its place for a whole one.
                    let confirm =
                        |(dir, topic): &(Arc<_>, _)| partition_dir::confirm(&*disk, dir, *topic);
                    let synced = Checkpoint::run_all(checkpoints)
                        .and_then(|_| dirs.iter().try_for_each(confirm));
                    let synced = synced.inspect_err(|error| tracing::error!("{error}"));
                    Work::Stopped { is_clean: synced.is_ok() }
                });
                self.phase = Phase::Syncing;
            }
            _ => return false,
        }
        true
    }
}
