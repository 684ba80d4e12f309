//! One thread's sockets, watched through its own ring or through epoll.
//!
//! The driver reports readiness, and the thread then calls `recv` and `sendfile` itself, so the
//! kernel holds no buffer of an idle connection. A turn is: [`wait`](Reactor::wait), take events
//! and frames, queue output, [`flush`](Reactor::flush).

mod accept;
mod limits;
mod moves;
mod options;
mod receive;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use io_uring::squeue;
use penstock_protocol::{ConnectionId, ReadInterest};

use crate::buffers::Pool;
use crate::dial::{Dialled, Handshake};
use crate::driver::{Completion, Driver};
use crate::inbound::Inbound;
use crate::outbound::{Flushed, Outbound};
use crate::ring::Ring;
use crate::tls::{PIECE_BYTES, Tls};
use crate::{Chunk, CloseCause, Doorbell, FileSender, Mailbox};
pub use limits::Limits;
pub use moves::Detached;
pub use options::{ConnectionOptions, PreAuthLimits};

/// The top two bits of a tag say what kind of watch or entry it is.
const KIND: u64 = 3 << 62;
const FOREIGN: u64 = 0;
const CONNECTION: u64 = 1 << 62;
const LISTENERS: u64 = 2 << 62;
const DOORBELL: u64 = 3 << 62;

const SOCKET_EVENTS: i16 = libc::POLLIN | libc::POLLOUT | libc::POLLRDHUP;
/// How soon to look again at what waits for memory, or for room to accept.
const RETRY: Duration = Duration::from_millis(2);

#[derive(Debug)]
pub enum Event {
    /// A connection that [`Reactor::connect`] started is established.
    Connected(ConnectionId),
    /// An accepted connection has finished its TLS handshake, with this certificate.
    Secured(ConnectionId, Option<Vec<u8>>),
    /// A connection has ended. This is not reported for a connection that the caller closed.
    Closed(ConnectionId, CloseCause),
    /// An entry given to [`Reactor::submit`] has completed.
    Completed { tag: u64, result: i32 },
}

struct Connection<F> {
    socket: TcpStream,
    tls: Option<Box<Tls>>,
    /// The limits until authentication, and when the connection began.
    pre_auth: Option<(PreAuthLimits, Instant)>,
    _permit: Option<Arc<()>>,
    inbound: Inbound,
    outbound: Outbound<F>,
    /// This node dialled the connection, so it carries responses, outside the memory budget.
    is_outbound: bool,
    readable: bool,
    writable: bool,
    /// The peer is gone, so a short read does not mean that the end has been seen.
    hung_up: bool,
    /// Why the connection must close, once the frames before the fault have been taken.
    fault: Option<CloseCause>,
    /// The caller has closed the connection, which stays only to send what is queued.
    closing: bool,
    in_reading: bool,
    in_flushing: bool,
    /// When the frames in `inbound` were read.
    read_at: Instant,
    activity: limits::Activity,
}

/// `F` is whatever keeps a file open while a range of it is queued.
pub struct Reactor<F> {
    driver: Driver,
    reaped: Vec<Completion>,
    doorbell: Arc<Doorbell>,
    limits: Limits,
    pool: Pool,
    /// The buffers of the connections that this node dialled.
    own_pool: Pool,
    connections: HashMap<ConnectionId, Connection<F>>,
    listeners: accept::Listeners,
    dialling: Vec<ConnectionId>,
    dialled: Arc<Mailbox<(ConnectionId, io::Result<Dialled>)>>,
    events: VecDeque<Event>,
    reading: VecDeque<ConnectionId>,
    /// How many connections in `reading` have yet to be read this turn.
    reads_left: usize,
    /// The first connection in `reading` has had its read.
    has_read: bool,
    paused: bool,
    flushing: Vec<ConnectionId>,
    /// The connections whose output the last flush emptied.
    drained: Vec<ConnectionId>,
    files: FileSender,
    /// The buffer for TLS, which is empty until a connection uses TLS.
    scratch: Vec<u8>,
    frame_read_at: Instant,
    memory: limits::Memory,
    now: Instant,
}

impl<F> Reactor<F> {
    pub fn new(doorbell: Arc<Doorbell>, limits: Limits, mut driver: Driver) -> io::Result<Self> {
        driver.watch(doorbell.descriptor(), libc::POLLIN, DOORBELL)?;
        let now = Instant::now();
        Ok(Self {
            driver,
            reaped: Vec::new(),
            dialled: Arc::new(Mailbox::new(64, doorbell.clone())),
            doorbell,
            pool: Pool::new(limits.spare_bytes),
            own_pool: Pool::new(limits.spare_bytes),
            limits,
            connections: HashMap::default(),
            listeners: accept::Listeners::default(),
            dialling: Vec::new(),
            events: VecDeque::new(),
            reading: VecDeque::new(),
            reads_left: 0,
            has_read: false,
            paused: false,
            flushing: Vec::new(),
            drained: Vec::new(),
            files: FileSender::default(),
            scratch: Vec::new(),
            frame_read_at: now,
            memory: limits::Memory::new(now),
            now,
        })
    }

    pub fn has_ring(&self) -> bool {
        matches!(self.driver, Driver::Ring(_))
    }

    pub(crate) fn ring(&mut self) -> &mut Ring {
        match &mut self.driver {
            Driver::Ring(ring) => ring,
            Driver::Epoll(_) => panic!("only a reactor that has a ring is asked for it"),
        }
    }

    /// Sends file ranges by `sender`, in place of `sendfile`.
    pub fn send_files_by(&mut self, sender: FileSender) {
        self.files = sender;
    }

    /// When the last wait ended.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// Queues an entry for the next turn's one submission. `tag` is below 2^62, and the reactor must
    /// have a ring.
    ///
    /// # Safety
    /// Whatever `entry` points to must stay valid until its [`Event::Completed`].
    pub unsafe fn submit(&mut self, entry: squeue::Entry, tag: u64) {
        assert_eq!(tag & KIND, FOREIGN);
        // SAFETY: the caller has promised the same.
        unsafe { self.ring().push(entry.user_data(tag)) };
    }

    /// Takes on an accepted socket, which may come from another thread's reactor.
    pub fn adopt(&mut self, id: ConnectionId, socket: TcpStream, options: ConnectionOptions) {
        self.add(id, socket, options, false);
    }

    /// Starts to connect, and ends in [`Event::Connected`] or [`Event::Closed`]. Nothing may be
    /// sent before then.
    pub fn connect(
        &mut self,
        id: ConnectionId,
        host: String,
        port: u16,
        handshake: Option<Handshake>,
    ) {
        let dialled = self.dialled.clone();
        match crate::dial::dial(host, port, handshake, move |outcome| dialled.post((id, outcome))) {
            Ok(()) => self.dialling.push(id),
            Err(error) => self.events.push_back(Event::Closed(id, CloseCause::Io(error))),
        }
    }

    fn add(
        &mut self,
        id: ConnectionId,
        socket: TcpStream,
        options: ConnectionOptions,
        is_outbound: bool,
    ) {
        if let Err(error) = socket.set_nonblocking(true).and_then(|()| self.watch(id, &socket)) {
            return self.events.push_back(Event::Closed(id, CloseCause::Io(error)));
        }
        if options.tls.is_some() {
            self.scratch.resize(PIECE_BYTES, 0);
        }
        let connection = Connection {
            socket,
            // The handshake may have left bytes buffered in TLS.
            readable: options.tls.is_some(),
            tls: options.tls.map(Tls::new),
            pre_auth: options.pre_auth.map(|pre_auth| (pre_auth, self.now)),
            _permit: options.permit,
            inbound: Inbound::new(is_outbound),
            outbound: Outbound::new(),
            is_outbound,
            writable: true,
            hung_up: false,
            fault: None,
            closing: false,
            in_reading: false,
            in_flushing: false,
            read_at: self.now,
            activity: limits::Activity::new(self.now),
        };
        self.connections.insert(id, connection);
        if is_outbound {
            self.events.push_back(Event::Connected(id));
        }
    }

    fn watch(&mut self, id: ConnectionId, socket: &TcpStream) -> io::Result<()> {
        self.driver.watch(socket.as_fd(), SOCKET_EVENTS, CONNECTION | id.0)
    }

    /// Output for a connection that has gone is dropped.
    pub fn send(&mut self, id: ConnectionId, chunk: Chunk<F>) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if connection.outbound.unsent_bytes == 0 && connection.inbound.partial_bytes() == 0 {
            connection.activity.restart_stride(self.now);
        }
        let before = connection.outbound.memory_bytes;
        connection.outbound.push(chunk, &mut self.memory.pinned);
        self.memory.unsent_bytes += connection.outbound.memory_bytes - before;
        if !std::mem::replace(&mut connection.in_flushing, true) {
            self.flushing.push(id);
        }
    }

    /// Closes a connection at the next flush, after sending what its socket will take.
    pub fn close(&mut self, id: ConnectionId) {
        self.dialling.retain(|dialling| *dialling != id);
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.closing = true;
            self.send(id, Chunk::Memory(bytes::Bytes::new()));
        }
    }

    fn remove(&mut self, id: ConnectionId, cause: CloseCause) {
        let Some(connection) = self.connections.remove(&id) else { return };
        self.memory.forget(id, &connection);
        self.driver.unwatch(connection.socket.as_fd(), CONNECTION | id.0);
        if !connection.closing {
            self.events.push_back(Event::Closed(id, cause));
        }
    }

    /// The connections whose sockets took the last of their output in the last flush.
    pub fn drained(&self) -> &[ConnectionId] {
        &self.drained
    }

    pub fn flush(&mut self) {
        self.drained.clear();
        let mut flushing = std::mem::take(&mut self.flushing);
        flushing.retain(|&id| {
            let goes_on = self.flush_one(id).unwrap_or_else(|cause| {
                self.remove(id, cause);
                false
            });
            self.resume(id);
            goes_on
        });
        self.flushing = flushing;
        self.shed_slow_readers();
    }

    /// Returns true if there is more to send next turn.
    fn flush_one(&mut self, id: ConnectionId) -> Result<bool, CloseCause> {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(false) };
        let outbound = &mut connection.outbound;
        let (unsent, in_memory) = (outbound.unsent_bytes, outbound.memory_bytes);
        let (socket, pinned) = (&connection.socket, &mut self.memory.pinned);
        let flushed = match &mut connection.tls {
            _ if !connection.writable => Ok(Flushed::UntilSocketFull),
            None => outbound.flush(socket, &mut self.files, pinned),
            Some(tls) => outbound.flush_tls(socket, tls, &mut self.scratch, pinned),
        };
        outbound.drop_copies();
        self.memory.unsent_bytes -= in_memory - outbound.memory_bytes;
        connection.activity.moved(unsent - outbound.unsent_bytes, self.now);
        let flushed = flushed.map_err(CloseCause::Io)?;
        if connection.closing {
            connection.tls.iter_mut().for_each(|tls| tls.close_notify(socket));
            return Err(CloseCause::Hangup);
        }
        self.drained.extend((flushed == Flushed::All).then_some(id));
        connection.writable = flushed != Flushed::UntilSocketFull;
        connection.in_flushing = flushed == Flushed::ForThisTurn;
        Ok(connection.in_flushing)
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Submits what was queued, and sleeps until there is work, the doorbell rings or time is up.
    pub fn wait(&mut self, timeout: Duration) {
        let timeout = self.begin_wait(timeout);
        self.poll(timeout);
        self.end_wait();
    }

    pub(crate) fn begin_wait(&mut self, timeout: Duration) -> Duration {
        let has_work = !self.events.is_empty()
            || !self.flushing.is_empty()
            || (!self.reading.is_empty() && !self.paused);
        if has_work || timeout.is_zero() || !self.doorbell.fall_asleep() {
            Duration::ZERO
        } else if self.memory.is_short() || self.listeners.are_waiting() {
            timeout.min(RETRY)
        } else {
            timeout.min(self.memory.until_sweep(self.now))
        }
    }

    /// Returns true if anything completed.
    pub(crate) fn poll(&mut self, timeout: Duration) -> bool {
        let mut reaped = std::mem::take(&mut self.reaped);
        self.driver.turn(timeout, &mut reaped);
        let any = !reaped.is_empty();
        reaped.drain(..).for_each(|entry| self.completed(entry));
        self.reaped = reaped;
        any
    }

    pub(crate) fn end_wait(&mut self) {
        self.doorbell.wake();
        self.now = Instant::now();
        if !self.dialled.is_empty() {
            for (id, outcome) in self.dialled.clone().drain() {
                let Some(at) = self.dialling.iter().position(|one| *one == id) else { continue };
                self.dialling.swap_remove(at);
                match outcome {
                    Ok((socket, tls)) => {
                        let options = ConnectionOptions { tls, ..ConnectionOptions::default() };
                        self.add(id, socket, options, true);
                    }
                    Err(error) => self.events.push_back(Event::Closed(id, CloseCause::Io(error))),
                }
            }
        }
        self.resume_starved();
        self.reads_left = self.reading.len();
    }

    fn completed(&mut self, Completion { tag, result, is_last }: Completion) {
        let still_watched = match (tag & KIND, tag & !KIND) {
            (FOREIGN, _) => return self.events.push_back(Event::Completed { tag, result }),
            (CONNECTION, id) => self.became_ready(ConnectionId(id), result),
            (LISTENERS, _) => self.listeners.became_ready(),
            _ => (tag == DOORBELL).then(|| (self.doorbell.descriptor().as_raw_fd(), libc::POLLIN)),
        };
        if let Some((descriptor, events)) = still_watched.filter(|_| is_last) {
            self.ring().watch(descriptor, events, tag);
        }
    }

    fn became_ready(&mut self, id: ConnectionId, result: i32) -> Option<(RawFd, i16)> {
        let connection = self.connections.get_mut(&id)?;
        let events = if result < 0 { libc::POLLIN | libc::POLLOUT } else { result as i16 };
        connection.hung_up |= events & (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) != 0;
        connection.readable |= events & libc::POLLIN != 0 || connection.hung_up;
        let unblocked = !connection.writable && (events & libc::POLLOUT != 0 || connection.hung_up);
        let descriptor = connection.socket.as_raw_fd();
        if unblocked {
            connection.writable = true;
            self.send(id, Chunk::Memory(bytes::Bytes::new()));
        }
        self.resume(id);
        Some((descriptor, SOCKET_EVENTS))
    }
}
