//! Repeats or delays the requests of transactional producers, and the transaction RPCs between
//! nodes. Nobody reads a late request's response.
//!
//! A request of transactions v2 may arrive at any time and on any connection.
//!
//! In the first protocol, an EndTxn or a TxnOffsetCommit does not say which transaction of an epoch
//! it is for. One that is delayed on its own connection may arrive at any time, and the broker must
//! notice. One that comes on a new connection cannot be told from a current one, so it must not land
//! in the next transaction: it waits until the epoch is over, and a producer with such a request
//! still in transit bumps its epoch before it begins again.

use bytes::Bytes;
use penstock_core::Millis;

use super::{Environment, Event, Packet, Socket};
use crate::actor::{Actor, CLIENTS};
use crate::check::atomicity::TxnNumber;
use crate::plan::pick;

/// The owner of the late requests' connections, which ignores its turns.
pub const LATE_SENDER: Actor = Actor::Client(CLIENTS - 1);
const RPC_API_KEY: [u8; 2] = 10_000i16.to_be_bytes();
const POSTPONEMENT_MS: Millis = 100;

pub struct LateRequest {
    port: u16,
    frame: Bytes,
    /// The request's transaction, if the request must not land in the next one.
    txn: Option<TxnNumber>,
}

pub fn is_rpc(frame: &[u8]) -> bool {
    frame.starts_with(&RPC_API_KEY)
}

impl Environment {
    /// Sends a request on a dialled socket. Occasionally the request is repeated, or its connection
    /// breaks and the request arrives later.
    pub fn send_unreliably(&mut self, from: Socket, frame: Bytes, txn: Option<TxnNumber>) {
        if self.faults_are_over() || self.rng.u32(..self.plan.late_request_odds) > 0 {
            return self.send(from, Packet::Frame(frame));
        }
        if let Some(txn) = txn.filter(|_| self.network.is_accepted(from) && self.rng.bool()) {
            self.totals.add("faults: requests delayed on their connection", 1);
            self.checks.transactions[txn].unanswered_requests -= 1;
            let delay_ms = self.rng.u64(..600);
            return self.send_after_reset(from, frame, delay_ms);
        }
        let is_late = self.rng.u8(..4) == 0;
        let what = match (is_rpc(&frame), is_late) {
            (true, true) => "faults: RPCs delayed",
            (true, false) => "faults: RPCs repeated",
            (false, true) => "faults: requests delayed",
            (false, false) => "faults: requests repeated",
        };
        self.totals.add(what, 1);
        if is_late {
            self.reset(from);
        } else {
            self.send(from, Packet::Frame(frame.clone()));
        }
        let longest_ms = pick(&mut self.rng, &[10, 100, 400, 1500]);
        let (at, port) = (self.clock.now + self.rng.u64(..longest_ms), self.network.port(from));
        self.clock.schedule(at, Event::LateRequest(LateRequest { port, frame, txn }));
    }

    pub fn send_late(&mut self, request: LateRequest) {
        if self.faults_are_over() {
            return;
        }
        let now = self.clock.now;
        if let Some(txn) = request.txn {
            let transaction = &mut self.checks.transactions[txn];
            if transaction.has_next_in_epoch
                && !self.checks.fences.is_superseded(transaction.id_and_epoch)
            {
                return self.clock.schedule(now + POSTPONEMENT_MS, Event::LateRequest(request));
            }
            transaction.unanswered_requests += 1;
            self.totals.add(
                "late requests in a later transaction of v2",
                transaction.has_next_by_bump.into(),
            );
        }
        let key = i16::from_be_bytes([request.frame[0], request.frame[1]]);
        tracing::info!("LATE request with key {key} to port {}, {:?}", request.port, request.txn);
        let socket = self.dial(LATE_SENDER, request.port);
        self.send(socket, Packet::Frame(request.frame));
        let longest_ms = pick(&mut self.rng, &[20, 1000, 1000]);
        self.clock.schedule(now + self.rng.u64(..longest_ms), Event::HangUp(socket));
    }
}
