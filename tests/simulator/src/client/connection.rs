//! A client's connection, whose responses arrive in order or not at all.

use std::collections::VecDeque;

use bytes::Bytes;
use kafka_protocol::protocol::Request;
use penstock_core::Millis;
use penstock_protocol::{decode_response, encode_request, frame};

use crate::actor::{Actor, Incarnation};
use crate::check::atomicity::TxnNumber;
use crate::environment::{Environment, Packet, Socket};
use crate::plan::{BROKER_PORTS, Workload, pick};

pub struct Connection {
    pub owner: Actor,
    timeout_ms: Millis,
    open: Option<(usize, Socket)>,
    in_flight: VecDeque<Sent>,
    last_id: i32,
}

struct Sent {
    key: i16,
    version: i16,
    id: i32,
    deadline: Millis,
}

pub enum Polled {
    Reply(Reply),
    Disconnected,
}

pub struct Reply {
    pub from: Incarnation,
    sent: Sent,
    frame: Bytes,
}

impl Reply {
    pub fn is<R: Request>(&self) -> bool {
        self.sent.key == R::KEY
    }

    pub fn decode<R: Request>(mut self) -> R::Response {
        let Sent { version, id, .. } = self.sent;
        let (answered, response) =
            decode_response::<R>(&mut self.frame, version).expect("the response decodes");
        assert_eq!(answered, id, "responses keep order");
        assert!(self.frame.is_empty(), "a response fills its frame");
        response
    }
}

impl Connection {
    pub fn new(owner: Actor, env: &mut Environment) -> Self {
        let is_liveness = env.plan.workload == Workload::Liveness;
        let timeout_ms = pick(&mut env.rng, if is_liveness { &[350] } else { &[350, 600, 1200] });
        Self { owner, timeout_ms, open: None, in_flight: VecDeque::new(), last_id: 0 }
    }

    pub fn node(&self) -> Option<usize> {
        self.open.map(|open| open.0)
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn deadline(&self) -> Millis {
        self.in_flight.front().map_or(Millis::MAX, |sent| sent.deadline)
    }

    pub fn send<R: Request>(
        &mut self,
        node: usize,
        request: &R,
        version: i16,
        env: &mut Environment,
    ) {
        let (socket, frame) = self.prepare(node, request, version, env);
        env.send(socket, Packet::Frame(frame));
    }

    /// Sends a request that may arrive late or twice, but not in the transaction that follows
    /// `txn`.
    pub fn send_unreliably<R: Request>(
        &mut self,
        node: usize,
        request: &R,
        version: i16,
        txn: Option<TxnNumber>,
        env: &mut Environment,
    ) {
        let (socket, frame) = self.prepare(node, request, version, env);
        env.send_unreliably(socket, frame, txn);
    }

    fn prepare<R: Request>(
        &mut self,
        node: usize,
        request: &R,
        version: i16,
        env: &mut Environment,
    ) -> (Socket, Bytes) {
        if let Some((_, socket)) = self.open.take_if(|open| open.0 != node) {
            assert!(self.is_idle(), "a client drains before it changes node");
            env.close(socket);
        }
        let dial = || (node, env.dial(self.owner, BROKER_PORTS + node as u16));
        let socket = self.open.get_or_insert_with(dial).1;
        self.last_id += 1;
        let frame =
            encode_request(request, version, self.last_id, "").expect("the request encodes");
        let deadline = env.clock.now + self.timeout_ms;
        self.in_flight.push_back(Sent { key: R::KEY, version, id: self.last_id, deadline });
        (socket, frame.slice(frame::PREFIX_BYTES..))
    }

    pub fn poll(&mut self, env: &mut Environment) -> Option<Polled> {
        let (_, socket) = self.open?;
        match env.network.read(socket) {
            Some(Packet::Connected) => self.poll(env),
            Some(Packet::Frame(frame)) => {
                let sent = self.in_flight.pop_front().expect("a response has a request");
                Some(Polled::Reply(Reply { from: env.network.server(socket), sent, frame }))
            }
            None if env.clock.now < self.deadline() => None,
            _ => {
                env.close(socket);
                self.open = None;
                self.in_flight.clear();
                Some(Polled::Disconnected)
            }
        }
    }
}
