//! A client's connection to one broker, which reconnects after any failure. Every request completes
//! exactly once and in order, with a response or a failure.

use std::collections::VecDeque;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use bytes::Bytes;
use kafka_protocol::protocol::Request;
use penstock_client::Dialer;
use penstock_protocol::{decode_response, encode_request_header, frame};

use super::pending_socket::{ConnectStatus, PendingSocket};
use super::routes::Routes;
use super::socket::Socket;
use super::worker::StepContext;
use super::{BACKOFF, CLIENT_ID, MS, Nanos};

/// The fractions of a SASL session's lifetime at which a replacement socket is opened, and at which
/// the old socket takes no more requests.
const RENEW_AT: f64 = 0.5;
const DRAIN_AT: f64 = 0.75;

pub(super) struct Connection<T> {
    pub node: i32,
    state: State,
    pending: VecDeque<Pending<T>>,
    last_id: i32,
    /// The socket being opened to replace one whose SASL session is about to expire.
    replacement: Option<PendingSocket>,
    is_draining: bool,
    /// Whether the last request was sent with `acks=0`, so that the broker may not have read it
    /// yet.
    is_unconfirmed: bool,
    held_until: Nanos,
}

enum State {
    Closed { until: Nanos },
    Opening(PendingSocket),
    Open(Box<Socket>),
}

struct Pending<T> {
    token: T,
    id: i32,
    version: i16,
    deadline: Nanos,
    /// For a request without a response, the position in the socket's output where the request
    /// ends.
    done_at_byte: Option<u64>,
}

pub(super) enum Outcome<R> {
    Response(R),
    /// An `acks=0` request has been written to the socket.
    Written,
    Failed,
}

impl<T> Connection<T> {
    pub fn closed(node: i32) -> Self {
        Self {
            node,
            state: State::Closed { until: 0 },
            pending: VecDeque::new(),
            last_id: 0,
            replacement: None,
            is_draining: false,
            is_unconfirmed: false,
            held_until: 0,
        }
    }

    /// Connects and blocks until that is done, so that a run starts with its connections made.
    pub fn open(&mut self, routes: &Routes, dialer: &Dialer) -> Result<()> {
        penstock_host::check_interrupt()?;
        let node = self.node;
        let address =
            routes.addresses.get(&node).with_context(|| format!("broker {node} is down"))?;
        let socket = Socket::open(address, dialer)
            .with_context(|| format!("cannot reach broker {node} where it advertises itself"))?;
        self.state = State::Open(socket.into());
        Ok(())
    }

    pub fn socket(&self) -> Option<&Socket> {
        if let State::Open(socket) = &self.state { Some(socket) } else { None }
    }

    pub fn socket_mut(&mut self) -> Option<&mut Socket> {
        if let State::Open(socket) = &mut self.state { Some(socket) } else { None }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed { .. })
    }

    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    /// Whether a request may be sent, as of the last `reopen`.
    pub fn is_ready(&self, now: Nanos) -> bool {
        self.socket().is_some() && !self.is_draining && self.held_until <= now
    }

    /// Whether a replacement socket is being opened. A request sent meanwhile should ask for a
    /// response, or requests on the new socket might overtake it.
    pub fn is_renewing(&self) -> bool {
        self.replacement.is_some()
    }

    /// Stops sending for the throttle time that a quota imposes.
    pub fn throttle(&mut self, ms: i32, now: Nanos) {
        if ms > 0 {
            self.held_until = now + ms as Nanos * MS;
        }
    }

    /// Makes progress towards an open, authenticated socket, and returns whether a new socket has
    /// opened. It fails only if authentication or the TLS handshake is rejected.
    pub fn reopen(&mut self, context: &mut StepContext) -> Result<bool> {
        if context.now < self.held_until {
            context.wake_by(self.held_until);
        }
        match &mut self.state {
            State::Open(socket) => {
                if let Some(progress) = socket.session_progress().filter(|it| *it >= RENEW_AT) {
                    let is_idle = self.pending.is_empty() && !socket.has_unsent();
                    return self.renew(progress, is_idle, context);
                }
            }
            State::Closed { until } if context.now < *until => context.wake_by(*until),
            State::Closed { .. } => match PendingSocket::start(self.node, context) {
                Some(pending_socket) => self.state = State::Opening(pending_socket),
                None => self.close(None, context),
            },
            State::Opening(pending_socket) => match pending_socket.poll(context)? {
                ConnectStatus::Waiting => {
                    // A frozen broker accepts connections and never responds, while its partitions
                    // get new leaders.
                    context.shared.router.request_refresh();
                }
                ConnectStatus::Opened(socket) => {
                    self.state = State::Open(socket);
                    return Ok(true);
                }
                ConnectStatus::Failed => self.close(Some("BrokerUnreachable"), context),
            },
        }
        Ok(false)
    }

    /// Keeps using the old socket while its replacement authenticates, and switches once the old
    /// socket is idle.
    fn renew(&mut self, progress: f64, is_idle: bool, context: &mut StepContext) -> Result<bool> {
        if self.replacement.is_none() {
            self.replacement = PendingSocket::start(self.node, context);
        }
        let has_ended = self.replacement.as_mut().is_none_or(|it| it.has_ended(context));
        self.is_draining = (has_ended && !self.is_unconfirmed) || progress >= DRAIN_AT;
        if !(has_ended && self.is_draining && is_idle) {
            return Ok(false);
        }
        let replacement = self.replacement.take();
        self.is_draining = false;
        self.state = replacement.map_or(State::Closed { until: 0 }, State::Opening);
        let is_new = self.reopen(context)?;
        // The replacement may have waited so long that its own session is about to expire.
        self.is_draining =
            self.socket().and_then(Socket::session_progress).is_some_and(|it| it >= DRAIN_AT);
        Ok(is_new)
    }

    fn close(&mut self, error: Option<&str>, context: &mut StepContext) {
        self.state = State::Closed { until: context.now + BACKOFF };
        (self.replacement, self.is_draining) = (None, false);
        error.into_iter().for_each(|name| context.shared.control.note_error(name));
        context.shared.router.request_refresh();
        // Wake at once, to fail the requests that were in flight.
        context.wake_by(context.now);
    }

    /// Queues a request. The socket must be open.
    pub fn send<R: Request>(
        &mut self,
        version: i16,
        body: Vec<Bytes>,
        expects_response: bool,
        token: T,
        context: &mut StepContext,
    ) {
        self.last_id = self.last_id.wrapping_add(1);
        self.is_unconfirmed = !expects_response;
        let header = encode_request_header::<R>(version, self.last_id, CLIENT_ID);
        let header = frame::finish(header, body.iter().map(Bytes::len).sum());

        let socket = self.socket_mut().expect("the caller has seen it open");
        [header].into_iter().chain(body).for_each(|piece| socket.queue(piece));
        let done_at_byte = (!expects_response).then_some(socket.queued_bytes);
        let (id, deadline) = (self.last_id, context.now + context.shared.request_timeout);
        self.pending.push_back(Pending { token, id, version, deadline, done_at_byte });
    }

    pub fn flush(&mut self, context: &mut StepContext) {
        let Some(socket) = self.socket_mut() else { return };
        if socket.flush().is_err() {
            self.close(Some("Disconnected"), context);
        } else if self.oldest_is_written() {
            context.wake_by(context.now);
        }
    }

    fn oldest_is_written(&self) -> bool {
        let end = self.pending.front().and_then(|oldest| oldest.done_at_byte);
        end.zip(self.socket()).is_some_and(|(end, socket)| socket.written_bytes >= end)
    }

    /// Completes the oldest request, if its outcome is known. This also refreshes `context.now`.
    pub fn next<R: Request>(
        &mut self,
        context: &mut StepContext,
    ) -> Option<(T, Outcome<R::Response>)> {
        let outcome = if self.oldest_is_written() {
            Outcome::Written
        } else {
            match self.read_response::<R>(context.now) {
                Ok(Some(response)) => Outcome::Response(response),
                Ok(None) if self.socket().is_some() => return None,
                Ok(None) => Outcome::Failed,
                Err(name) => {
                    self.close(Some(name), context);
                    Outcome::Failed
                }
            }
        };
        context.now = context.shared.control.now();
        Some((self.pending.pop_front()?.token, outcome))
    }

    fn read_response<R: Request>(
        &mut self,
        now: Nanos,
    ) -> Result<Option<R::Response>, &'static str> {
        const GARBLED: &str = "GarbledResponse";
        let Some(socket) = self.socket_mut() else { return Ok(None) };
        let frame = socket.next_frame().map_err(|error| match error.kind() {
            ErrorKind::InvalidData => GARBLED,
            _ => "Disconnected",
        })?;
        let (mut frame, oldest) = match (frame, self.pending.front()) {
            (Some(frame), Some(oldest)) => (frame, oldest),
            (Some(_), None) => return Err(GARBLED),
            (None, Some(oldest)) if oldest.deadline <= now => return Err("RequestTimedOut"),
            (None, _) => return Ok(None),
        };
        match decode_response::<R>(&mut frame, oldest.version) {
            Ok((id, response)) if id == oldest.id => Ok(Some(response)),
            _ => Err(GARBLED),
        }
    }
}
