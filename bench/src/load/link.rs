//! A client's requests to one broker, over a socket that is opened again whenever it fails. Each
//! request comes back once, in order, as an answer or a failure.

use std::collections::VecDeque;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use bytes::Bytes;
use kafka_protocol::protocol::Request;
use penstock_client::Dialer;
use penstock_protocol::{decode_response, encode_request_header, frame};

use super::opening::{Opening, Progress};
use super::routes::Routes;
use super::socket::Socket;
use super::worker::Turn;
use super::{BACKOFF, CLIENT_ID, MS, Nanos};

/// The shares of a login after which another is begun, and after which nothing more is sent.
const RENEW_AT: f64 = 0.5;
const DRAIN_AT: f64 = 0.75;

pub(super) struct Link<T> {
    node: i32,
    state: State,
    pending: VecDeque<Pending<T>>,
    last_id: i32,
    /// To replace an open socket whose login is running out.
    successor: Option<Opening>,
    is_draining: bool,
    /// Its last request gets no answer, so the broker may be yet to read it.
    is_unconfirmed: bool,
    held_until: Nanos,
}

enum State {
    Closed { until: Nanos },
    Opening(Opening),
    Open(Box<Socket>),
}

struct Pending<T> {
    token: T,
    id: i32,
    version: i16,
    deadline: Nanos,
    /// For a request that gets no answer: where it ends in the socket's output.
    done_at_byte: Option<u64>,
}

pub(super) enum Outcome<R> {
    Answered(R),
    /// The socket has taken a request that gets no answer.
    Written,
    Failed,
}

impl<T> Link<T> {
    pub fn closed(node: i32) -> Self {
        Self {
            node,
            state: State::Closed { until: 0 },
            pending: VecDeque::new(),
            last_id: 0,
            successor: None,
            is_draining: false,
            is_unconfirmed: false,
            held_until: 0,
        }
    }

    /// Blocks, so that a run starts with its connections made.
    pub fn open(node: i32, routes: &Routes, dialer: &Dialer) -> Result<Self> {
        let address = routes.address(node).with_context(|| format!("broker {node} is down"))?;
        let socket = Socket::open(address, dialer)
            .with_context(|| format!("cannot reach broker {node} where it advertises itself"))?;
        Ok(Self { state: State::Open(socket.into()), ..Self::closed(node) })
    }

    pub fn node(&self) -> i32 {
        self.node
    }

    pub fn socket(&self) -> Option<&Socket> {
        if let State::Open(socket) = &self.state { Some(socket) } else { None }
    }

    pub fn socket_mut(&mut self) -> Option<&mut Socket> {
        if let State::Open(socket) = &mut self.state { Some(socket) } else { None }
    }

    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    /// Whether a request may be sent, as of the last `reopen`.
    pub fn is_ready(&self, now: Nanos) -> bool {
        self.socket().is_some() && !self.is_draining && self.held_until <= now
    }

    /// Then a request should ask for an answer, or the next socket's might overtake it.
    pub fn is_renewing(&self) -> bool {
        self.successor.is_some()
    }

    /// Sends nothing for as long as a quota asks.
    pub fn throttle(&mut self, ms: i32, now: Nanos) {
        if ms > 0 {
            self.held_until = now + ms as Nanos * MS;
        }
    }

    /// Takes the next step towards an open socket with a good login, and tells whether the socket
    /// is a new one. It fails only if a login or a certificate is refused.
    pub fn reopen(&mut self, turn: &mut Turn) -> Result<bool> {
        if turn.now < self.held_until {
            turn.wake_by(self.held_until);
        }
        match &mut self.state {
            State::Open(socket) => {
                if let Some(wear) = socket.wear().filter(|wear| *wear >= RENEW_AT) {
                    let is_idle = self.pending.is_empty() && !socket.has_unsent();
                    return self.renew(wear, is_idle, turn);
                }
            }
            State::Closed { until } if turn.now < *until => turn.wake_by(*until),
            State::Closed { .. } => match Opening::start(self.node, turn) {
                Some(opening) => self.state = State::Opening(opening),
                None => self.close(None, turn),
            },
            State::Opening(opening) => match opening.poll(turn)? {
                Progress::Waiting => {
                    // A frozen broker accepts and never answers, while its partitions move away.
                    turn.shared.router.doubt();
                }
                Progress::Opened(socket) => {
                    self.state = State::Open(socket);
                    return Ok(true);
                }
                Progress::Failed => self.close(Some("BrokerUnreachable"), turn),
            },
        }
        Ok(false)
    }

    /// The old socket works on while its successor logs in, and gives way once it is idle.
    fn renew(&mut self, wear: f64, is_idle: bool, turn: &mut Turn) -> Result<bool> {
        if self.successor.is_none() {
            self.successor = Opening::start(self.node, turn);
        }
        let has_ended = self.successor.as_mut().is_none_or(|it| it.has_ended(turn));
        self.is_draining = (has_ended && !self.is_unconfirmed) || wear >= DRAIN_AT;
        if !(has_ended && self.is_draining && is_idle) {
            return Ok(false);
        }
        let successor = self.successor.take();
        self.is_draining = false;
        self.state = successor.map_or(State::Closed { until: 0 }, State::Opening);
        let is_new = self.reopen(turn)?;
        // A successor that has waited long may itself be worn.
        self.is_draining = self.socket().and_then(Socket::wear).is_some_and(|it| it >= DRAIN_AT);
        Ok(is_new)
    }

    fn close(&mut self, error: Option<&str>, turn: &mut Turn) {
        self.state = State::Closed { until: turn.now + BACKOFF };
        (self.successor, self.is_draining) = (None, false);
        error.into_iter().for_each(|name| turn.shared.board.note_error(name));
        turn.shared.router.doubt();
        // Its requests are yet to be handed back.
        turn.wake_by(turn.now);
    }

    /// The socket must be open.
    pub fn send<R: Request>(
        &mut self,
        version: i16,
        body: Vec<Bytes>,
        is_answered: bool,
        token: T,
        turn: &mut Turn,
    ) {
        self.last_id = self.last_id.wrapping_add(1);
        self.is_unconfirmed = !is_answered;
        let header = encode_request_header::<R>(version, self.last_id, CLIENT_ID);
        let header = frame::finish(header, body.iter().map(Bytes::len).sum());

        let socket = self.socket_mut().expect("the caller has seen it open");
        [header].into_iter().chain(body).for_each(|piece| socket.queue(piece));
        let done_at_byte = (!is_answered).then_some(socket.queued_bytes);
        let deadline = turn.now + turn.shared.request_timeout;
        self.pending.push_back(Pending {
            token,
            id: self.last_id,
            version,
            deadline,
            done_at_byte,
        });
    }

    pub fn flush(&mut self, turn: &mut Turn) {
        let Some(socket) = self.socket_mut() else { return };
        if socket.flush().is_err() {
            self.close(Some("Disconnected"), turn);
        } else if self.oldest_is_written() {
            turn.wake_by(turn.now);
        }
    }

    fn oldest_is_written(&self) -> bool {
        let end = self.pending.front().and_then(|oldest| oldest.done_at_byte);
        end.zip(self.socket()).is_some_and(|(end, socket)| socket.written_bytes >= end)
    }

    /// The oldest request, if its outcome is known. It brings the turn's time up to date.
    pub fn next<R: Request>(&mut self, turn: &mut Turn) -> Option<(T, Outcome<R::Response>)> {
        let outcome = if self.oldest_is_written() {
            Outcome::Written
        } else {
            match self.answer::<R>(turn.now) {
                Ok(Some(response)) => Outcome::Answered(response),
                Ok(None) if self.socket().is_some() => return None,
                Ok(None) => Outcome::Failed,
                Err(name) => {
                    self.close(Some(name), turn);
                    Outcome::Failed
                }
            }
        };
        turn.now = turn.shared.board.now();
        Some((self.pending.pop_front()?.token, outcome))
    }

    fn answer<R: Request>(&mut self, now: Nanos) -> Result<Option<R::Response>, &'static str> {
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
