//! A shard's thread: its sockets, its writes and its mailbox, behind [`ShardIo`]. Between two turns
//! the thread waits once: in its ring, which also submits the last turn's writes, or in epoll.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::time::ClockId;
use penstock_broker::{
    Frame, Job, Message, MovedConnection, Network, Node, Pressure, Shard, ShardIo, Slot, ToControl,
    Written,
};
use penstock_config::SendPath;
use penstock_host::numa;
use penstock_net::{
    Budget, Chunk, ConnectionOptions, Driver, Event, Executor, FileSender, Limits, Reactor,
};
use penstock_protocol::{ConnectionId, ReadInterest};
use penstock_security::sasl::Dialect;
use penstock_storage::disk::File;
use penstock_storage::inline::InlineWrites;
use penstock_storage::log::{Records, Slice, Write};
use penstock_storage::ring::RingWrites;

use crate::acceptor::Acceptor;
use crate::io_backend::or_epoll;
use crate::send_queue::{RETRY, SendQueue, SendQueues};
use crate::shared::{Accepted, ControlEnvelope, ShardEnvelope, Shared};

const ACCEPTS_PER_TURN: usize = 64;
/// The kernel workers that write for the ring run on the shard's core, and copy about this fast.
const RING_BYTES_PER_US: u64 = 3000;
const MAX_UNDELIVERED: usize = 100_000;

struct ShardThread {
    shared: Arc<Shared>,
    index: usize,
    reactor: Reactor<File>,
    writes: RingWrites<Slot>,
    /// How many bytes the shard has written through the ring.
    ring_bytes: u64,
    inline: InlineWrites,
    /// Only the first shard accepts connections.
    acceptor: Option<Acceptor>,
    /// How many of this shard's connections the node's count includes.
    counted_connections: usize,
    to_shards: SendQueues<ShardEnvelope>,
    to_control: SendQueue<ControlEnvelope>,
    /// Another thread's mailbox was full at the last flush.
    is_backed_up: bool,
}

/// Starts a shard's thread, which is pinned if there is a `cpu`.
pub(super) fn spawn(
    shared: Arc<Shared>,
    (index, cpu): (u16, Option<usize>),
    limits: Limits,
    seed: u64,
    acceptor: Option<Acceptor>,
) -> io::Result<()> {
    let main = move || {
        if let Err(error) = run(shared.clone(), (index, cpu), limits, seed, acceptor) {
            shared.control.post(ControlEnvelope::Fatal(format!("{error:#}")));
        }
    };
    std::thread::Builder::new().name(format!("shard-{index}")).spawn(main).map(drop)
}

/// Returns only if the shard cannot start.
fn run(
    shared: Arc<Shared>,
    (index, cpu): (u16, Option<usize>),
    limits: Limits,
    seed: u64,
    acceptor: Option<Acceptor>,
) -> Result<()> {
    penstock_host::wake_promptly();
    cpu.map_or(Ok(()), |cpu| penstock_host::cpus::set_affinity(&[cpu]))?;
    numa::prefer(shared.memory_nodes[usize::from(index)]);
    let (executor, ring) =
        shared.io.try_ring(|| Ok((Executor::new(cpu)?, Driver::ring(cpu)?)))?.unzip();
    let reactor = reactor(&shared, index.into(), or_epoll(ring)?, limits)?;
    let mut shard = Shard::new(shared.node.clone(), index, seed, shared.now(reactor.now()));
    let mut thread = ShardThread {
        index: index.into(),
        inline: InlineWrites::new(reactor.now()),
        reactor,
        writes: RingWrites::default(),
        ring_bytes: 0,
        acceptor,
        counted_connections: 0,
        to_shards: SendQueues::new(shared.shards.len()),
        to_control: SendQueue::default(),
        is_backed_up: false,
        shared,
    };
    match executor {
        Some(executor) => executor.run(
            &mut thread,
            |thread| &mut thread.reactor,
            |thread| thread.turn(&mut shard),
        ),
        None => loop {
            let timeout = thread.turn(&mut shard);
            thread.reactor.wait(timeout);
        },
    }
}

/// One shard's limits. Its clones share the node's budgets.
pub(super) fn limits(Node { capacity, config, .. }: &Node) -> Limits {
    Limits {
        max_frame_bytes: capacity.request_bytes,
        requests: Budget::new(capacity.request_memory, capacity.shards),
        responses: Budget::new(capacity.request_memory, capacity.shards),
        spare_bytes: capacity.spare_buffer_bytes,
        pinned_files: capacity.open_files_per_shard.div_ceil(2),
        max_idle: config.connections_max_idle_ms.map(Duration::from_millis),
    }
}

fn reactor(shared: &Shared, index: usize, driver: Driver, limits: Limits) -> Result<Reactor<File>> {
    let (node, doorbell) = (&shared.node, shared.shards[index].doorbell().clone());
    let mut reactor = Reactor::new(doorbell, limits, driver).context("cannot watch an eventfd")?;
    reactor.send_files_by(match node.config.send_path {
        SendPath::Sendfile => FileSender::default(),
        SendPath::Copy => FileSender::copying(),
        SendPath::Splice => {
            FileSender::splicing().context("cannot make a pipe for fetch.send.path=splice")?
        }
    });
    Ok(reactor)
}

impl ShardThread {
    /// Returns how long the next wait may last.
    fn turn(&mut self, shard: &mut Shard) -> Duration {
        let (now, now_us) =
            (self.shared.now(self.reactor.now()), self.shared.micros(self.reactor.now()));
        let deadline_ms = shard.turn(now, now_us, self);
        let closed = self.counted_connections - shard.connection_count();
        if closed > 0 {
            self.counted_connections -= closed;
            self.shared.connections[self.index].fetch_sub(closed, Relaxed);
        }
        let timeout = Duration::from_millis(deadline_ms.saturating_sub(now.steady_ms));
        if self.is_backed_up { timeout.min(RETRY) } else { timeout }
    }

    fn deliver_events(&mut self, shard: &mut Shard) {
        let Shared { certificates, node, .. } = &*self.shared;
        while let Some(event) = self.reactor.next_event() {
            match event {
                Event::Connected(id) => shard.connected(id),
                Event::Secured(id, certificate) => shard.secured(id, |listener| {
                    certificates.principal(listener, certificate, &node.config)
                }),
                Event::Closed(id, cause) => match self.shared.explain(&cause) {
                    Some(fault) => shard.closed(id, &fault, true),
                    None => shard.closed(id, &cause, false),
                },
                Event::Completed { tag, result } => {
                    let done = self.writes.complete(tag, result, submitter(&mut self.reactor));
                    if let Some((slot, write, outcome)) = done {
                        shard.written(slot, write, outcome);
                    } else if let Some(slot) = self.writes.syncing(tag) {
                        shard.syncing(*slot);
                    }
                }
            }
        }
    }

    fn deliver_envelopes(&mut self, shard: &mut Shard) {
        for envelope in self.shared.shards[self.index].drain() {
            match (envelope, &mut self.acceptor) {
                (ShardEnvelope::One(message), _) => shard.receive(message),
                (ShardEnvelope::Several(all), _) => {
                    all.into_iter().for_each(|it| shard.receive(it))
                }
                (ShardEnvelope::Syncing(slot), _) => shard.syncing(slot),
                (ShardEnvelope::Written(done), _) => shard.written(done.0, done.1, done.2),
                (ShardEnvelope::Inspect(inspect), _) => inspect(shard),
                (ShardEnvelope::Connection(accepted), _) => {
                    let Accepted { listener, socket, peer, number, permit } = accepted;
                    let options =
                        self.shared.certificates.options(listener, &self.shared.node.config);
                    let options = ConnectionOptions { permit: Some(permit), ..options };
                    self.counted_connections += 1;
                    self.reactor.adopt(shard.accept(listener, peer, number), socket, options);
                }
                (ShardEnvelope::Moved(moved), _) => {
                    self.counted_connections += 1;
                    self.reactor.attach(shard.adopt(moved.0), moved.1);
                }
                (ShardEnvelope::Ports(state), Some(acceptor)) => {
                    if let Err(error) = acceptor.set_state(state, &mut self.reactor) {
                        self.to_control.push(ControlEnvelope::Fatal(format!("{error:#}")));
                    }
                }
                (ShardEnvelope::Ports(_), None) => {}
            }
        }
    }

    fn accept(&mut self, shard: &mut Shard) {
        let Some(acceptor) = &mut self.acceptor else { return };
        for _ in 0..ACCEPTS_PER_TURN {
            match acceptor.accept(&mut self.reactor, shard.view(), &self.shared) {
                Some(Ok((to, accepted))) => {
                    self.to_shards.push(to, ShardEnvelope::Connection(accepted))
                }
                Some(Err((peer, cause))) => shard.rejected(peer, &cause),
                None => break,
            }
        }
    }
}

impl ShardIo for ShardThread {
    fn clock_us(&self) -> u64 {
        self.shared.micros(Instant::now())
    }

    fn cpu_us(&mut self) -> u64 {
        let own = ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default();
        own.as_micros() as u64 + self.ring_bytes / RING_BYTES_PER_US
    }

    fn deliver(&mut self, shard: &mut Shard) {
        self.deliver_events(shard);
        self.deliver_envelopes(shard);
        self.accept(shard);
    }

    fn next_frame(&mut self, shard: &Shard) -> Option<Frame> {
        let Some((connection, body)) = self.reactor.next_frame(|id| shard.read_interest(id)) else {
            self.reactor.sweep(|id| shard.read_interest(id) != ReadInterest::Idle);
            return None;
        };
        let read_at = Some(self.reactor.frame_read_at()).filter(|at| *at != self.reactor.now());
        Some(Frame { connection, body, read_us: read_at.map(|at| self.shared.micros(at)) })
    }

    /// With one log directory, a small write is made at once while the device keeps up, and any other
    /// goes to the ring, or without a ring to the directory's threads. With several, every write goes
    /// to its directory's threads.
    fn write(&mut self, slot: Slot, log_dir: usize, mut write: Write) -> Option<Written> {
        let pools = &self.shared.pools.dirs[log_dir];
        if let Some(writeback) = write.take_writeback() {
            pools.writeback.run(writeback);
        }
        if let Some(allocation) = write.take_allocation() {
            pools.allocation.run(allocation);
        }
        let is_only_dir = self.shared.pools.dirs.len() == 1;
        if is_only_dir && let Some(done) = self.inline.try_write(&write) {
            return Some(Written { write, outcome: Ok(()), done_us: self.shared.micros(done) });
        }
        if is_only_dir && self.reactor.has_ring() {
            self.ring_bytes += write.size() as u64;
            self.writes.start(slot, write, submitter(&mut self.reactor));
            return None;
        }
        let (shared, index) = (self.shared.clone(), self.index);
        pools.writers.as_ref().expect("only a lone directory on io_uring has no writers").run(
            move || {
                numa::prefer(shared.memory_nodes[index]);
                let mailbox = &shared.shards[index];
                let outcome = write.run_noting_sync(|| mailbox.post(ShardEnvelope::Syncing(slot)));
                mailbox.post(ShardEnvelope::Written(Box::new((slot, write, outcome))));
            },
        );
        None
    }

    fn network(&mut self, action: Network) {
        let reactor = &mut self.reactor;
        match action {
            Network::Send(id, bytes, slice) => {
                reactor.send(id, Chunk::Memory(bytes));
                slice.into_iter().for_each(|slice| reactor.send(id, chunk(slice)));
            }
            Network::Resume(id) => reactor.resume(id),
            Network::Close(id) => reactor.close(id),
            Network::Authenticated(id) => reactor.mark_authenticated(id),
            Network::Connect(id, endpoint) => {
                let handshake = self.shared.certificates.handshake(Dialect::Broker, &endpoint.host);
                reactor.connect(id, endpoint.host, endpoint.port, handshake);
            }
        }
    }

    fn move_connection(&mut self, id: ConnectionId, to: usize, state: MovedConnection) {
        if let Some(socket) = self.reactor.detach(id) {
            self.shared.connections[to].fetch_add(1, Relaxed);
            self.to_shards.push(to, ShardEnvelope::Moved(Box::new((state, socket))));
        }
    }

    fn run(&mut self, job: Job) {
        let (shared, index) = (self.shared.clone(), self.index);
        let pool = self.shared.pools.get(job.pool, job.log_dir);
        pool.run(move || {
            numa::prefer(shared.memory_nodes[index]);
            shared.shards[index].post(ShardEnvelope::One((job.run)()))
        });
    }

    fn post(&mut self, to: usize, messages: &mut Vec<Message>) {
        let envelope = match messages.len() {
            1 => ShardEnvelope::One(messages.swap_remove(0)),
            _ => ShardEnvelope::Several(messages.split_off(0)),
        };
        self.to_shards.push(to, envelope);
    }

    fn tell_control(&mut self, messages: Vec<ToControl>) {
        self.to_control.push(ControlEnvelope::FromShard(messages));
    }

    /// A connection may have only so many requests in flight, so those that feed a slow shard stop by
    /// themselves. Every socket is paused only if envelopes pile up all the same.
    fn flush(&mut self) -> Pressure {
        let Shared { shards, control, .. } = &*self.shared;
        self.is_backed_up = !(self.to_shards.deliver(shards) & self.to_control.deliver(control));
        self.reactor.pause_reading(self.to_shards.len() + self.to_control.len() > MAX_UNDELIVERED);
        self.reactor.flush();
        Pressure {
            is_short_of_memory: self.reactor.is_short_of_memory(),
            has_memory_to_spare: self.reactor.has_memory_to_spare(),
            files_to_spare: self.reactor.files_to_spare(),
        }
    }

    fn drained(&self) -> &[ConnectionId] {
        self.reactor.drained()
    }
}

fn submitter(reactor: &mut Reactor<File>) -> impl FnMut(io_uring::squeue::Entry, u64) {
    // SAFETY: the entries come from `RingWrites`, which keeps their memory until `deliver_events`
    // hands it the completion with the same tag, and leaks that memory rather than free it sooner.
    |entry, tag| unsafe { reactor.submit(entry, tag) }
}

/// A file range leaves by zero-copy, straight from the page cache.
fn chunk(slice: Slice) -> Chunk<File> {
    match slice.records {
        Records::Copied(bytes) => Chunk::Memory(bytes),
        Records::Range { file, position, size, in_memory } => {
            let descriptor = file.descriptor().expect("a running node's files are real");
            let (is_bulk, in_memory) = (slice.disk_bytes > 0, in_memory.into_vec());
            Chunk::File { file, descriptor, position, size, is_bulk, in_memory }
        }
    }
}
