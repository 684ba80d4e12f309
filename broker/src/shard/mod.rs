//! One core's part of a node: the partitions that it owns and the connections that it serves. This
//! file runs a shard's turn.

mod dispatch;
mod io;

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use penstock_core::{Millis, Now, PartitionId};
use penstock_protocol::{ConnectionId, ReadInterest};
use penstock_replication::Fetchers;
use penstock_storage::log::{Checkpoint, Write, WriteError};
use penstock_storage::partition_dir;

use crate::connection::{self, Connections, MovedConnection};
use crate::context::{Context, Warning};
use crate::coordinator::Coordinators;
use crate::link::{LinkFetchers, Surveys};
use crate::message::{JobResult, Pool, ReplicaChange, ShardMessage, Slot};
use crate::metrics::{Counts, Micros, Served};
use crate::node::{ConnectionNumber, Node};
use crate::outbox::Outbound;
use crate::partition::{PartitionStats, Replicas};
use crate::rpc::RpcChannel;
use crate::view::View;
pub use io::{Frame, ShardIo, Written};

/// A turn that takes this long counts as a stall.
const STALL_US: Micros = 50_000;

pub struct Shard {
    ctx: Context,
    connections: Connections,
    replicas: Replicas,
    fetchers: Fetchers<Slot>,
    coordinators: Coordinators,
    rpcs: RpcChannel,
    link_fetchers: LinkFetchers,
    surveys: Surveys,
    phase: Phase,
    /// Trades places with the outbox's writes in each turn, so that neither list is reallocated.
    writes: Vec<(Slot, usize, Write)>,
    /// The changes of the present view that have yet to be applied. A turn applies only so many.
    changes: std::vec::IntoIter<ReplicaChange>,
    /// The control thread's messages that wait for those changes.
    from_control: VecDeque<ShardMessage>,
}

/// The steps of a shard's shutdown.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// No new request is read, and the batches that are already here are being written.
    Draining,
    /// Every role has ended, and the shard waits for its jobs.
    AwaitingJobs,
    Syncing,
}

impl Shard {
    pub fn new(node: Arc<Node>, index: u16, seed: u64, now: Now) -> Self {
        let (connections, replicas, fetchers, coordinators, rpcs, writes, changes, from_control) =
            Default::default();
        let (ctx, phase) = (Context::new(node, index, seed, now), Phase::Serving);
        Self {
            ctx,
            connections,
            replicas,
            fetchers,
            coordinators,
            rpcs,
            link_fetchers: LinkFetchers::default(),
            surveys: Surveys::default(),
            phase,
            writes,
            changes,
            from_control,
        }
    }

    /// Handles all input that is waiting, and carries out everything that follows from it. Returns
    /// the latest time for the next turn. `started_us` is `now` by [`ShardIo::clock_us`].
    pub fn turn(&mut self, now: Now, started_us: Micros, io: &mut impl ShardIo) -> Millis {
        (self.ctx.now, self.ctx.now_us) = (now, started_us);
        self.ctx.measure_load(|| io.cpu_us());
        self.continue_view();
        io.deliver(self);
        while let Some(frame) = io.next_frame(self) {
            self.handle_frame(frame);
        }
        self.ctx.now_us = io.clock_us();
        self.replicas.run_tasks(&mut self.ctx);
        self.replicas.tick(&mut self.ctx);
        self.connections.tick(&self.ctx);
        self.advance();
        while self.start_writes(io) {
            self.advance();
        }
        self.end_turn();

        let (out, events) = (&mut self.ctx.out, &mut self.ctx.counts.events);
        events.turns += 1;
        out.network.drain(..).for_each(|action| io.network(action));
        for (id, to, state) in self.connections.leaving.drain(..) {
            io.move_connection(id, to.into(), state);
        }
        out.jobs.drain(..).filter(|_| !self.ctx.has_failed_sync).for_each(|job| io.run(job));
        out.take_messages(|to, messages| {
            events.cross_core_messages += messages.len() as u64;
            io.post(to, messages)
        });
        if !out.control.is_empty() {
            io.tell_control(std::mem::take(&mut out.control));
        }
        self.ctx.pressure = io.flush();
        self.ctx.now_us = io.clock_us();
        io.drained().iter().for_each(|id| self.connections.sent(*id, &mut self.ctx));
        self.ctx.request_time.end_turn(self.ctx.now_us - started_us, now.steady_ms);
        if let took @ STALL_US.. = self.ctx.now_us - started_us {
            self.ctx.counts.events.stalls += 1;
            self.ctx.counts.events.stalled_us += took;
        }
        self.next_deadline()
    }

    /// Returns true if any write has completed already.
    fn start_writes(&mut self, io: &mut impl ShardIo) -> bool {
        let mut writes = std::mem::take(&mut self.writes);
        std::mem::swap(&mut writes, &mut self.ctx.out.writes);
        let mut is_any_done = false;
        for (slot, log_dir, write) in writes.drain(..) {
            if !self.ctx.has_failed_sync
                && let Some(Written { write, outcome, done_us }) = io.write(slot, log_dir, write)
            {
                (self.ctx.now_us, is_any_done) = (done_us, true);
                self.written(slot, write, outcome);
            }
        }
        self.writes = writes;
        is_any_done
    }

    fn next_deadline(&self) -> Millis {
        let others = [
            self.connections.next_deadline(),
            self.fetchers.next_deadline(),
            self.coordinators.next_deadline(),
            self.rpcs.next_deadline(),
            self.link_fetchers.next_deadline(),
            self.surveys.next_deadline(),
            self.ctx.io_check_ms,
            self.can_continue_view().then_some(0),
        ];
        others.into_iter().flatten().fold(self.replicas.next_deadline(), Millis::min)
    }

    /// Runs everything that follows from the input and the timers.
    fn advance(&mut self) {
        loop {
            while let Some(message) = self.ctx.out.local.pop_front() {
                self.handle(message);
            }
            // Connections come last, so that one response holds everything that this turn did.
            if !(self.replicas.advance(&mut self.fetchers, &mut self.ctx)
                || self.coordinators.advance(&mut self.ctx)
                || self.rpcs.advance(&mut self.ctx)
                || self.link_fetchers.advance(&mut self.replicas, &mut self.ctx)
                || self.surveys.advance(&mut self.ctx)
                || self.connections.advance(&mut self.ctx)
                || self.advance_shutdown())
            {
                break;
            }
        }
    }

    /// Sends what gathers over a whole turn: fetches, warnings and requests to the controller.
    fn end_turn(&mut self) {
        let ctx = &mut self.ctx;
        self.fetchers.advance(&mut ctx.fetcher_context());
        for warning in self.fetchers.warnings.drain(..) {
            ctx.warn_throttled(Warning::Replication, format_args!("{warning}"));
        }
        if let Some((count, first)) = ctx.denials.take() {
            ctx.counts.events.denials += count;
            ctx.warn_throttled(Warning::Denial, format_args!("refused a request: {first}"));
        }
        ctx.tell_controller();
    }

    fn handle_frame(&mut self, Frame { connection, body, read_us }: Frame) {
        let ctx = &mut self.ctx;
        ctx.request_time.count(body.len());
        match ctx.out.outbound.get(&connection).copied() {
            None => {
                if let Some(connection) = self.connections.wake(connection) {
                    connection.handle_frame(body, read_us.unwrap_or(ctx.now_us), ctx);
                }
            }
            Some(Outbound::Rpc(node)) => self.rpcs.handle_frame(node, &body, ctx),
            Some(Outbound::Fetcher(source)) => {
                let fetched = self.fetchers.handle_frame(source, body, &mut ctx.fetcher_context());
                if let Some([requests, time_us]) = self.fetchers.produce_times.take() {
                    ctx.load.leaders_produces += Served { requests, time_us };
                }
                for (id, fetched) in fetched {
                    if let Some(replica) = self.replicas.wake_partition(id) {
                        replica.fetched_from_leader(source.leader, fetched, ctx);
                    }
                }
            }
        }
    }

    /// A replica's write has reached its fdatasync.
    pub fn syncing(&mut self, slot: Slot) {
        self.replicas.syncing(slot, &self.ctx);
    }

    pub fn written(&mut self, slot: Slot, write: Write, outcome: Result<(), WriteError>) {
        self.replicas.written(slot, write, outcome, &mut self.ctx);
    }

    /// Takes on a client's connection. `listener` is an index into the `listeners` setting.
    pub fn accept(
        &mut self,
        listener: usize,
        peer: SocketAddr,
        number: ConnectionNumber,
    ) -> ConnectionId {
        self.connections.add(listener, peer, number, &mut self.ctx)
    }

    /// Takes on a client's connection that another shard has served until now.
    pub fn adopt(&mut self, connection: MovedConnection) -> ConnectionId {
        self.connections.adopt(connection, &mut self.ctx)
    }

    /// Counts and logs a connection that was closed as soon as it was accepted.
    pub fn rejected(&mut self, peer: SocketAddr, cause: &str) {
        connection::report_fault(peer, &cause, &mut self.ctx);
    }

    /// A client has finished its TLS handshake. `principal` is given the index of the client's
    /// listener, and returns `None` if SASL is yet to say who the client is.
    pub fn secured(
        &mut self,
        id: ConnectionId,
        principal: impl FnOnce(usize) -> Option<Result<String, String>>,
    ) {
        let Some(connection) = self.connections.wake(id) else { return };
        match principal(connection.listener) {
            Some(Ok(principal)) => connection.authenticate_as(&principal, &mut self.ctx),
            Some(Err(cause)) => self.connections.close(id, Some(&cause), &mut self.ctx),
            None => {}
        }
    }

    pub fn connected(&mut self, id: ConnectionId) {
        match self.ctx.out.outbound.get(&id).copied() {
            Some(Outbound::Fetcher(source)) => {
                self.fetchers.connected(source, &self.ctx.fetcher_context())
            }
            Some(Outbound::Rpc(node)) => self.rpcs.connected(node, &mut self.ctx),
            None => {}
        }
    }

    /// A connection has ended. If it was a client's, the cause is logged only if `is_fault`.
    pub fn closed(&mut self, id: ConnectionId, cause: &dyn Display, is_fault: bool) {
        let ctx = &mut self.ctx;
        match ctx.out.outbound.get(&id).copied() {
            Some(Outbound::Fetcher(source)) => {
                self.fetchers.fail(source, cause, &mut ctx.fetcher_context())
            }
            Some(Outbound::Rpc(node)) => self.rpcs.disconnect(node, ctx),
            None => self.connections.remove(id, is_fault.then_some(cause), ctx),
        }
    }

    pub fn read_interest(&self, id: ConnectionId) -> ReadInterest {
        match self.phase {
            Phase::Serving => self.connections.read_interest(id).unwrap_or(ReadInterest::Idle),
            _ => ReadInterest::Muted,
        }
    }

    pub fn view(&self) -> &Arc<View> {
        &self.ctx.view
    }

    pub fn counts(&self) -> &Counts {
        &self.ctx.counts
    }

    pub fn connection_count(&self) -> usize {
        self.connections.count()
    }

    pub fn replica_count(&self) -> usize {
        self.replicas.count()
    }

    /// Each replica that has damage, with how many offsets are damaged.
    pub fn damage(&self) -> Vec<(PartitionId, i64)> {
        self.replicas.damage()
    }

    pub fn partition_stats(&self, ids: &[PartitionId]) -> Vec<PartitionStats> {
        ids.iter().filter_map(|id| self.replicas.get(*id)?.stats(self.ctx.now)).collect()
    }

    /// Takes the next step of a shutdown, and returns true if there was one.
    fn advance_shutdown(&mut self) -> bool {
        match self.phase {
            Phase::Draining if !self.replicas.is_writing() => {
                self.replicas.end_roles(&mut self.ctx);
                self.phase = Phase::AwaitingJobs;
            }
            Phase::AwaitingJobs if let Some(checkpoints) = self.replicas.last_checkpoints() => {
                let (disk, dirs) = (self.ctx.node.disk.clone(), self.replicas.open_dirs());
                self.ctx.run(Pool::Background, 0, None, move || {
                    // The next start sets aside a directory whose topic id is missing. The empty
                    // log that then takes its place must not pass for a cleanly stopped one.
                    let confirm =
                        |(dir, topic): &(Arc<_>, _)| partition_dir::confirm(&*disk, dir, *topic);
                    let synced = Checkpoint::run_all(checkpoints)
                        .and_then(|_| dirs.iter().try_for_each(confirm));
                    let synced = synced.inspect_err(|error| tracing::error!("{error}"));
                    JobResult::Stopped { is_clean: synced.is_ok() }
                });
                self.phase = Phase::Syncing;
            }
            _ => return false,
        }
        true
    }
}
