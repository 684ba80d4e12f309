//! Drives a [`Shard`] on its core. Each turn waits once in the shard's ring, which is also when the
//! last turn's writes are submitted.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use penstock_config::SendPath;
use penstock_net::{Chunk, ConnectionOptions, Event, FileSender, Limits, Parking, Reactor};
use penstock_protocol::ReadInterest;
use penstock_security::sasl::Dialect;
use penstock_storage::disk::File;
use penstock_storage::inline::InlineWrites;
use penstock_storage::log::{Records, Slice, Write};
use penstock_storage::ring::RingWrites;

use super::acceptor::{Accepted, Acceptor};
use super::control_thread::ControlLetter;
use super::postbox::{Postbox, Postboxes, RETRY};
use super::{Shared, explain};
use crate::shard::Pressure;
use crate::{Message, Network, Shard, Slot};

const ACCEPTS_PER_TURN: usize = 64;

pub(super) enum ShardLetter {
    One(Message),
    Several(Vec<Message>),
    Connection(Accepted),
    Listen,
    StopListening,
}

struct ShardThread {
    shared: Arc<Shared>,
    index: usize,
    shard: Shard,
    reactor: Reactor<File>,
    writes: RingWrites<Slot>,
    inline: InlineWrites,
    /// Emptied within each turn, and kept for its memory.
    to_write: Vec<(Slot, Write)>,
    acceptor: Option<Acceptor>,
    /// As last added to the node's count.
    clients: usize,
    to_shards: Postboxes<ShardLetter>,
    to_control: Postbox<ControlLetter>,
}

pub(super) fn spawn(
    shared: Arc<Shared>,
    index: u16,
    cpu: usize,
    seed: u64,
    acceptor: Option<Acceptor>,
) -> io::Result<()> {
    let for_failure = shared.clone();
    let failed = move |reason| for_failure.control.post(ControlLetter::Fatal(reason));
    let main = async move || {
        let (node, doorbell) = (&shared.node, shared.shards[usize::from(index)].doorbell());
        let limits = Limits {
            max_frame_bytes: node.capacity.request_bytes,
            memory_bytes: node.capacity.request_memory_per_shard,
            pinned_files: node.capacity.open_files_per_shard.div_ceil(2),
            max_idle: node.config.connections_max_idle_ms.map(Duration::from_millis),
        };
        let mut reactor = match Reactor::new(doorbell.clone(), limits, Some(cpu)) {
            Ok(reactor) => reactor,
            Err(refusal) => return shared.control.post(ControlLetter::Fatal(refusal.to_string())),
        };
        match node.config.send_path {
            SendPath::Sendfile => {}
            SendPath::Copy => reactor.send_files_by(FileSender::copying()),
            SendPath::Splice => match FileSender::splicing() {
                Ok(sender) => reactor.send_files_by(sender),
                Err(error) => {
                    let reason = format!("cannot make a pipe for fetch.send.path=splice: {error}");
                    return shared.control.post(ControlLetter::Fatal(reason));
                }
            },
        }
        let mut thread = ShardThread {
            index: index.into(),
            shard: Shard::new(node.clone(), index, seed, shared.now(reactor.now())),
            inline: InlineWrites::new(reactor.now()),
            to_write: Vec::new(),
            reactor,
            writes: RingWrites::default(),
            acceptor,
            clients: 0,
            to_shards: Postboxes::new(shared.shards.len()),
            to_control: Postbox::default(),
            shared,
        };
        let parking = Parking::new(&thread.reactor);
        loop {
            let timeout = thread.turn();
            parking.wait(&mut thread.reactor, timeout).await;
        }
    };
    penstock_net::spawn_shard(format!("shard-{index}"), cpu, main, failed).map(drop)
}

impl ShardThread {
    /// Returns how long the next wait may last.
    fn turn(&mut self) -> Duration {
        let now = self.shared.now(self.reactor.now());
        let started_us = self.shared.micros(self.reactor.now());
        self.shard.set_time(now);
        self.shard.set_fine_time(started_us);
        self.take_events();
        self.take_letters();
        self.accept();
        while let Some((id, frame)) = self.reactor.next_frame(|id| self.shard.appetite(id)) {
            let read_at = Some(self.reactor.frame_read_at()).filter(|at| *at != self.reactor.now());
            self.shard.frame(id, frame, read_at.map(|at| self.shared.micros(at)));
        }
        self.reactor.sweep(|id| self.shard.appetite(id) != ReadInterest::Idle);
        self.shard.set_fine_time(self.shared.micros(Instant::now()));
        self.shard.end_turn();
        while self.write() {
            self.shard.end_turn();
        }
        self.carry_out();
        let is_delivered = self.post();
        self.reactor.pause_reading(!is_delivered);
        self.reactor.flush();
        self.shard.flushed(self.reactor.drained(), started_us..self.shared.micros(Instant::now()));
        self.shard.set_pressure(Pressure {
            is_short_of_memory: self.reactor.is_short_of_memory(),
            files_to_spare: self.reactor.files_to_spare(),
        });
        let closed = self.clients - self.shard.client_count();
        if closed > 0 {
            self.clients -= closed;
            self.shared.connections.closed(self.index, closed);
        }
        let timeout =
            Duration::from_millis(self.shard.next_deadline().saturating_sub(now.steady_ms));
        if is_delivered { timeout } else { timeout.min(RETRY) }
    }

    fn take_events(&mut self) {
        while let Some(event) = self.reactor.next_event() {
            match event {
                Event::Connected(id) => self.shard.connected(id),
                Event::Secured(id, certificate) => {
                    let (keys, config) = (&self.shared.keys, &self.shared.node.config);
                    let principal = self
                        .shard
                        .listener(id)
                        .and_then(|it| keys.principal(it, certificate, config));
                    principal.into_iter().for_each(|principal| self.shard.secured(id, principal));
                }
                Event::Closed(id, cause) => match explain(&cause, &self.shared.node.config) {
                    Some(fault) => self.shard.closed(id, &fault, true),
                    None => self.shard.closed(id, &cause, false),
                },
                Event::Completed { tag, result } => {
                    let done = self.writes.complete(tag, result, submitter(&mut self.reactor));
                    if let Some((slot, write, outcome)) = done {
                        self.shard.written(slot, write, outcome);
                    } else if let Some(slot) = self.writes.syncing(tag) {
                        self.shard.syncing(*slot);
                    }
                }
            }
        }
    }

    fn take_letters(&mut self) {
        for letter in self.shared.shards[self.index].drain() {
            match (letter, &mut self.acceptor) {
                (ShardLetter::One(message), _) => self.shard.receive(message),
                (ShardLetter::Several(all), _) => {
                    all.into_iter().for_each(|one| self.shard.receive(one))
                }
                (
                    ShardLetter::Connection(Accepted { listener, socket, peer, serial, keepsake }),
                    _,
                ) => {
                    let terms = self.shared.keys.terms(listener, &self.shared.node.config);
                    self.clients += 1;
                    self.reactor.adopt(
                        self.shard.accept(listener, peer, serial),
                        socket,
                        ConnectionOptions { keepsake: Some(keepsake), ..terms },
                    );
                }
                (ShardLetter::Listen, Some(acceptor)) => {
                    if let Err(error) = acceptor.open(&mut self.reactor) {
                        self.to_control
                            .push(ControlLetter::Fatal(format!("cannot listen: {error}")));
                    }
                }
                (ShardLetter::StopListening, Some(acceptor)) => acceptor.close(&mut self.reactor),
                (ShardLetter::Listen | ShardLetter::StopListening, None) => {}
            }
        }
    }

    fn accept(&mut self) {
        let Some(acceptor) = &mut self.acceptor else { return };
        for _ in 0..ACCEPTS_PER_TURN {
            match acceptor.accept(&mut self.reactor, self.shard.view(), &self.shared) {
                Some(Ok((shard, accepted))) => {
                    self.to_shards.push(shard, ShardLetter::Connection(accepted))
                }
                Some(Err((peer, cause))) => self.shard.turned_away(peer, &cause),
                None => break,
            }
        }
    }

    /// Starts the shard's writes, and tells whether any is done already.
    fn write(&mut self) -> bool {
        let mut is_any_done = false;
        std::mem::swap(&mut self.to_write, &mut self.shard.outbox().writes);
        for (slot, mut write) in self.to_write.drain(..) {
            if let Some(writeback) = write.take_writeback() {
                self.shared.writeback.run(writeback);
            }
            if let Some(allocation) = write.take_allocation() {
                self.shared.allocation.run(allocation);
            }
            if let Some(done) = self.inline.try_write(&write) {
                self.shard.set_fine_time(self.shared.micros(done));
                self.shard.written(slot, write, Ok(()));
                is_any_done = true;
            } else {
                self.writes.start(slot, write, submitter(&mut self.reactor));
            }
        }
        is_any_done
    }

    fn carry_out(&mut self) {
        let (outbox, reactor) = (self.shard.outbox(), &mut self.reactor);
        for action in outbox.network.drain(..) {
            match action {
                Network::Send(id, bytes, slice) => {
                    reactor.send(id, Chunk::Memory(bytes));
                    slice.into_iter().for_each(|slice| reactor.send(id, chunk(slice)));
                }
                Network::Resume(id) => reactor.resume(id),
                Network::Close(id) => reactor.close(id),
                Network::Trust(id) => reactor.trust(id),
                Network::Connect(id, endpoint) => {
                    let greeting = self.shared.keys.greeting(Dialect::Broker, &endpoint.host);
                    reactor.connect(id, endpoint.host, endpoint.port, greeting);
                }
            }
        }
        for job in outbox.jobs.drain(..) {
            let (shared, index) = (self.shared.clone(), self.index);
            let pool = &self.shared.helpers[job.lane as usize];
            pool.run(move || shared.shards[index].post(ShardLetter::One((job.run)())));
        }
    }

    /// Sends one letter to each thread that has messages waiting, and tells whether all fitted.
    fn post(&mut self) -> bool {
        let outbox = self.shard.outbox();
        outbox.take_messages(|to, messages| {
            let letter = match messages.len() {
                1 => ShardLetter::One(messages.swap_remove(0)),
                _ => ShardLetter::Several(messages.split_off(0)),
            };
            self.to_shards.push(to, letter);
        });
        if !outbox.control.is_empty() {
            self.to_control.push(ControlLetter::FromShard(std::mem::take(&mut outbox.control)));
        }
        self.to_shards.deliver(&self.shared.shards) & self.to_control.deliver(&self.shared.control)
    }
}

fn submitter(reactor: &mut Reactor<File>) -> impl FnMut(io_uring::squeue::Entry, u64) {
    // SAFETY: the entries come from `RingWrites`, which keeps their memory until `take_events`
    // hands it the completion with the same tag, and leaks it rather than free it sooner.
    |entry, tag| unsafe { reactor.submit(entry, tag) }
}

fn chunk(slice: Slice) -> Chunk<File> {
    match slice.records {
        Records::Copied(bytes) => Chunk::Memory(bytes),
        Records::Range { file, position, size } => {
            let descriptor = file.descriptor().expect("a running node's files are real");
            Chunk::File { file, descriptor, position, size, is_bulk: slice.disk_bytes > 0 }
        }
    }
}
