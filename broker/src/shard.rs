//! One core's part of a node: the partitions that it owns and the connections that it serves. This
//! file runs a shard's turn, and routes each input to the part that handles it.

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use penstock_controller::Request;
use penstock_core::{ErrorCode, Millis, Now, PartitionId, ProducerId};
use penstock_protocol::{ConnectionId, ReadInterest};
use penstock_replication::Fetchers;
use penstock_storage::log::{Checkpoint, Write, WriteError};
use penstock_storage::partition_dir;

use crate::connection::{self, Connections, MovedConnection};
use crate::context::{Context, Lateness, Pressure, Warning};
use crate::coordinator::Coordinators;
use crate::link::{LinkFetchers, Surveys};
use crate::message::{
    ControlMessage, ControllerReplyTo, JobResult, Message, MoveMessage, Pool, Recipient,
    RemoteJobResult, ReplicaChange, ReplyTo, RpcResponse, ShardMessage, ShardResponse, Slot,
    ToControl,
};
use crate::metrics::{Counts, Micros, Served};
use crate::node::{ConnectionNumber, Node};
use crate::outbox::{Job, Network, Outbound};
use crate::partition::{PartitionStats, Replicas};
use crate::rpc::RpcChannel;
use crate::view::View;

/// The controller takes this many ISR changes in one request.
const ISR_CHANGES_PER_REQUEST: usize = 2000;
/// A turn that takes this long counts as a stall.
const STALL_US: Micros = 50_000;

/// The sockets, disks, worker threads and mailboxes that [`Shard::turn`] uses. A turn calls these
/// methods in the order in which they are declared.
pub trait ShardIo {
    /// The steady clock in microseconds, which is used only to time requests.
    fn clock_us(&self) -> Micros;
    /// The CPU time that the shard has used on its core, which is read a few times a second.
    fn cpu_us(&mut self) -> Micros;
    /// Gives the shard every input but frames: connection events, completed writes and messages.
    fn deliver(&mut self, shard: &mut Shard);
    /// The turn's next frame, from a connection whose [`Shard::read_interest`] is not muted.
    fn next_frame(&mut self, shard: &Shard) -> Option<Frame>;
    /// Starts a write in the directory with that index into `log.dirs`. A write that is not returned
    /// at once goes to [`Shard::written`] later.
    fn write(&mut self, slot: Slot, log_dir: usize, write: Write) -> Option<Written>;
    fn network(&mut self, action: Network);
    /// Takes a connection's socket, with all that is unread or unsent, to the shard with index `to`,
    /// and gives `state` to [`Shard::adopt`] there.
    fn move_connection(&mut self, id: ConnectionId, to: usize, state: MovedConnection);
    fn run(&mut self, job: Job);
    /// Takes all of `messages`, to deliver them in order to the shard with index `to`.
    fn post(&mut self, to: usize, messages: &mut Vec<Message>);
    fn tell_control(&mut self, messages: Vec<ToControl>);
    /// Sends what the turn has queued.
    fn flush(&mut self) -> Pressure;
    /// The connections whose sockets took the last of their output in that flush.
    fn drained(&self) -> &[ConnectionId];
}

pub struct Frame {
    pub connection: ConnectionId,
    /// The frame without its length prefix.
    pub body: Bytes,
    /// When the frame was read, if that was before this turn.
    pub read_us: Option<Micros>,
}

/// A write that completed within the turn that started it.
pub struct Written {
    pub write: Write,
    pub outcome: Result<(), WriteError>,
    pub done_us: Micros,
}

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
        self.tell_controller();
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

    pub fn receive(&mut self, message: Message) {
        self.handle(message.0);
    }

    fn handle(&mut self, message: ShardMessage) {
        let is_for_later = || self.is_applying_view() || !self.from_control.is_empty();
        let is_from_control = matches!(
            message,
            ShardMessage::View(..)
                | ShardMessage::IsrAnswered(_)
                | ShardMessage::QueryLogEnds(..)
                | ShardMessage::Ping(_)
                | ShardMessage::Stop
                | ShardMessage::Move(
                    MoveMessage::Depart(_) | MoveMessage::Await(_) | MoveMessage::Reroute(_)
                )
        );
        match is_from_control && is_for_later() {
            true => self.from_control.push_back(message),
            false => self.dispatch(message),
        }
    }

    fn dispatch(&mut self, message: ShardMessage) {
        let ctx = &mut self.ctx;
        match message {
            ShardMessage::Partition(reply_to, id, request) => {
                self.replicas.route(reply_to, id, request, ctx)
            }
            ShardMessage::Forwarded(reply_to, id, request) => {
                self.replicas.handle(reply_to, id, request, ctx)
            }
            ShardMessage::Move(message) => self.replicas.handle_move(message, ctx),
            ShardMessage::Coordinator(reply_to, id, request, connection) => {
                let writable = |waits_for_isr, ctx: &Context| {
                    self.replicas.check_writable(id, waits_for_isr, ctx)
                };
                self.coordinators.handle(reply_to, id, (*request, connection), writable, ctx);
            }
            ShardMessage::Response(reply_to, response) => self.handle_response(reply_to, response),
            ShardMessage::JobDone(number, result) => {
                let lateness = ctx.job_returned(number).lateness;
                self.handle_job_result(*result, lateness);
            }
            ShardMessage::DirHealth(log_dir) => self.replicas.dir_health_changed(log_dir, ctx),
            ShardMessage::View(view, changes) => {
                (ctx.view, self.changes) = (view, changes.into_iter());
                self.apply_changes();
                let ctx = &mut self.ctx;
                self.coordinators.follow_view(ctx);
                self.rpcs.follow_view(ctx);
                self.link_fetchers.follow_view(ctx);
                self.surveys.follow_view(ctx);
                if ctx.counts.topics.len() > 2 * ctx.view.by_id.len() {
                    ctx.counts.forget_topics(|id| !ctx.view.by_id.contains_key(id));
                }
            }
            ShardMessage::IsrAnswered(proposals) => {
                for (id, partition_epoch) in proposals {
                    if let Some(replica) = self.replicas.wake_partition(id) {
                        replica.isr_answered(partition_epoch, ctx);
                    }
                }
            }
            ShardMessage::QueryLogEnds(query, ids) => {
                let ends = ids.into_iter().map(|id| (id, self.replicas.log_end(id))).collect();
                ctx.out.tell_control(ControlMessage::LogEnds(query, ends));
            }
            ShardMessage::Ping(number) => ctx.out.tell_control(ControlMessage::Pong(number)),
            ShardMessage::Stop => self.phase = Phase::Draining,
        }
    }

    fn is_applying_view(&self) -> bool {
        self.changes.len() > 0 || self.replicas.awaits_arrival()
    }

    fn can_continue_view(&self) -> bool {
        self.changes.len() > 0 || !(self.from_control.is_empty() || self.replicas.awaits_arrival())
    }

    /// Applies a turn's share of the view's changes. Until its own change is applied, a replica acts
    /// as if the view had not arrived yet.
    fn apply_changes(&mut self) {
        let ctx = &mut self.ctx;
        let share = self.changes.by_ref().take(ctx.node.capacity.replicas_per_turn);
        share.for_each(|change| self.replicas.change(change, ctx));
        if self.changes.len() == 0 {
            self.changes = Default::default();
        }
    }

    fn continue_view(&mut self) {
        if self.changes.len() > 0 {
            self.apply_changes();
        }
        while !self.is_applying_view()
            && let Some(message) = self.from_control.pop_front()
        {
            self.dispatch(message);
        }
    }

    fn handle_response(&mut self, reply_to: ReplyTo, response: ShardResponse) {
        let ctx = &mut self.ctx;
        match (reply_to.address.recipient, response) {
            (Recipient::Connection(id), response) => {
                if let Some(connection) = self.connections.wake(id) {
                    connection.handle_response(reply_to, response, ctx);
                }
            }
            (Recipient::Coordinator, response) => {
                self.coordinators.handle_response(reply_to, response, ctx)
            }
            (Recipient::Rpc(caller), response) => {
                self.rpcs.served(caller, reply_to.request, response, ctx)
            }
            (Recipient::Verification(slot), ShardResponse::Rpc(number, outcome)) => {
                if let Some(replica) = self.replicas.wake(slot) {
                    let producer = ProducerId(reply_to.request as i64);
                    replica.verified(producer, number, outcome.and_then(RpcResponse::serial), ctx);
                }
            }
            (Recipient::Repair(slot), ShardResponse::Rpc(number, outcome)) => {
                ctx.repair_rpcs_in_flight -= 1;
                if let Some(replica) = self.replicas.wake(slot) {
                    replica.repair_answered(number, outcome.and_then(RpcResponse::repair), ctx);
                }
            }
            (Recipient::History(slot), ShardResponse::Rpc(_, outcome)) => {
                if let Some(replica) = self.replicas.wake(slot) {
                    replica.history_arrived(outcome, ctx);
                }
            }
            (Recipient::SharePartition(slot, key), response) => {
                if let Some(replica) = self.replicas.wake(slot) {
                    replica.share_response(key, response, ctx);
                }
            }
            (Recipient::LinkFetchers, ShardResponse::Job(result)) => {
                self.link_fetchers.job_done(reply_to.request, result, &mut self.replicas, ctx)
            }
            (Recipient::LinkSurvey, response) => {
                self.surveys.handle_response(reply_to, response, ctx)
            }
            (Recipient::Nobody, _) => {}
            _ => unreachable!("a replica sends nothing but RPCs"),
        }
    }

    fn handle_job_result(&mut self, result: JobResult, lateness: Lateness) {
        let ctx = &mut self.ctx;
        match result {
            JobResult::Replica(slot, result) => self.replicas.job_done(slot, result, lateness, ctx),
            JobResult::Measured(log_dir, space) => ctx
                .measured(log_dir, space)
                .into_iter()
                .for_each(|slot| _ = self.replicas.wake(slot)),
            JobResult::Copied(slot, copy, outcome) => match self.replicas.wake(slot) {
                Some(replica) => replica.copied(copy, outcome, ctx),
                None => ctx.remove_dir(copy.dir().into()),
            },
            JobResult::Remote(slot, result) => match (self.replicas.wake(slot), result) {
                (Some(replica), result) => replica.remote_job_done(result, ctx),
                (None, RemoteJobResult::LookedUp(reply_to, ..)) => ctx
                    .out
                    .respond(reply_to, ShardResponse::query_error(ErrorCode::NotLeaderOrFollower)),
                (None, _) => {}
            },
            JobResult::TopicsSwept(outcome) => ctx.topics_swept(outcome),
            JobResult::Probed(log_dir) => ctx.probed(log_dir),
            JobResult::Renamed(removal, outcome) => self.replicas.renamed(removal, outcome, ctx),
            JobResult::Offloaded(reply_to, result) => {
                self.handle_response(reply_to, ShardResponse::Job(result))
            }
            JobResult::Stopped { is_clean } => {
                ctx.out.tell_control(ControlMessage::Stopped { is_clean })
            }
            JobResult::Nothing => {}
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

    fn tell_controller(&mut self) {
        let Context { view, out, for_controller: updates, .. } = &mut self.ctx;
        let Some(broker_epoch) = view.status.broker_epoch else { return };
        let mut send = |reply_to, request| {
            out.tell_control(ControlMessage::Request {
                reply_to,
                request,
                timeout_ms: Millis::MAX,
            });
        };
        for changes in std::mem::take(&mut updates.isr_changes).chunks(ISR_CHANGES_PER_REQUEST) {
            let epochs = changes.iter().map(|change| (change.partition, change.partition_epoch));
            let request = Request::AlterPartition { broker_epoch, changes: changes.into() };
            send(ControllerReplyTo::Leaders(epochs.collect()), request);
        }
        let mut report = |request| send(ControllerReplyTo::Nobody, request);
        if let Some(partitions) = take_any(&mut updates.unwritable) {
            report(Request::ReplicaUnwritable { broker_epoch, partitions });
        }
        if let Some(epochs) = take_any(&mut updates.later_epochs) {
            report(Request::RaiseLeaderEpochs(epochs));
        }
        if let Some(commits) = take_any(&mut updates.remote_commits) {
            report(Request::CommitRemoteLogs(commits));
        }
        if let Some(commits) = take_any(&mut updates.link_commits) {
            report(Request::CommitLinkedLogs(commits));
        }
        if let Some(partitions) = take_any(&mut updates.damaged) {
            report(Request::ReplicaDamaged { broker_epoch, partitions });
        }
        if let Some(partitions) = take_any(&mut updates.failed) {
            report(Request::ReplicaFailed { broker_epoch, partitions });
        }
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

fn take_any<T>(items: &mut Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then(|| std::mem::take(items))
}
