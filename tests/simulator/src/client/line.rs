//! A client's connection: requests out, and their responses back in order or not at all.

use std::collections::VecDeque;

use bytes::Bytes;
use kafka_protocol::protocol::Request;
use penstock_core::Millis;
use penstock_protocol::{decode_response, encode_request, frame};

use crate::agenda::{Actor, Run};
use crate::check::atomicity::Number;
use crate::network::{Packet, Socket};
use crate::plan::{BROKER_PORTS, pick};
use crate::stage::Stage;

pub struct Line {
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

pub enum Heard {
    Reply(Reply),
    Lost,
}

pub struct Reply {
    pub from: Run,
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
            decode_response::<R>(&mut self.frame, version).expect("it decodes");
        assert_eq!(answered, id, "responses keep order");
        assert!(self.frame.is_empty(), "a response fills its frame");
        response
    }
}

impl Line {
    pub fn new(owner: Actor, stage: &mut Stage) -> Self {
        let timeout_ms = pick(&mut stage.rng, &[350, 600, 1200]);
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

    pub fn send<R: Request>(&mut self, node: usize, request: &R, version: i16, stage: &mut Stage) {
        let (socket, frame) = self.prepare(node, request, version, stage);
        stage.send(socket, Packet::Frame(frame));
    }

    /// The request may come late or twice, but not in the sequel to the transaction `tie`.
    pub fn send_with_echo<R: Request>(
        &mut self,
        node: usize,
        request: &R,
        version: i16,
        tie: Option<Number>,
        stage: &mut Stage,
    ) {
        let (socket, frame) = self.prepare(node, request, version, stage);
        stage.send_with_echo(socket, frame, tie);
    }

    fn prepare<R: Request>(
        &mut self,
        node: usize,
        request: &R,
        version: i16,
        stage: &mut Stage,
    ) -> (Socket, Bytes) {
        if let Some((_, socket)) = self.open.take_if(|open| open.0 != node) {
            assert!(self.is_idle(), "a client drains before it changes node");
            stage.close(socket);
        }
        let dial = || (node, stage.dial(self.owner, BROKER_PORTS + node as u16));
        let socket = self.open.get_or_insert_with(dial).1;
        self.last_id += 1;
        let frame = encode_request(request, version, self.last_id, "").expect("it encodes");
        let deadline = stage.agenda.now + self.timeout_ms;
        self.in_flight.push_back(Sent { key: R::KEY, version, id: self.last_id, deadline });
        (socket, frame.slice(frame::PREFIX_BYTES..))
    }

    pub fn poll(&mut self, stage: &mut Stage) -> Option<Heard> {
        let (_, socket) = self.open?;
        match stage.network.read(socket) {
            Some(Packet::Connected) => self.poll(stage),
            Some(Packet::Frame(frame)) => {
                let sent = self.in_flight.pop_front().expect("a response has a request");
                Some(Heard::Reply(Reply { from: stage.network.server(socket), sent, frame }))
            }
            None if stage.agenda.now < self.deadline() => None,
            _ => {
                stage.close(socket);
                self.open = None;
                self.in_flight.clear();
                Some(Heard::Lost)
            }
        }
    }
}
