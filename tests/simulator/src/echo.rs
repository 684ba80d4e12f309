//! Requests that come again, or late: a transactional client's, and the relay's between nodes. Each
//! arrives on a connection of its own, whose answer nobody reads.
//!
//! Nothing in an EndTxn or a TxnOffsetCommit says which of an epoch's transactions it is for, so
//! none may land in the next. A copy that is due then waits until that epoch is over, and a
//! producer with a copy on its way raises its epoch before it begins again.

use bytes::Bytes;
use penstock_core::Millis;

use crate::agenda::{Actor, CLIENTS, Event};
use crate::check::atomicity::Number;
use crate::network::{Packet, Socket};
use crate::plan::pick;
use crate::stage::Stage;

/// Owns the connections, and does nothing.
pub const NOBODY: Actor = Actor::Client(CLIENTS - 1);
const RELAY_KEY: [u8; 2] = 10_000i16.to_be_bytes();
const POSTPONEMENT_MS: Millis = 100;

pub struct Echo {
    port: u16,
    frame: Bytes,
    /// The transaction whose sequel it must not land in.
    tie: Option<Number>,
}

pub fn is_errand(frame: &[u8]) -> bool {
    frame.starts_with(&RELAY_KEY)
}

impl Stage {
    /// Sends a request on a dialled socket. Now and then it comes again, or its connection breaks
    /// and it comes only later.
    pub fn send_with_echo(&mut self, from: Socket, frame: Bytes, tie: Option<Number>) {
        if self.is_calm() || self.rng.u32(..self.plan.echo_odds) > 0 {
            return self.send(from, Packet::Frame(frame));
        }
        let is_late = self.rng.u8(..4) == 0;
        let what = match (is_errand(&frame), is_late) {
            (true, true) => "faults: errands delayed",
            (true, false) => "faults: errands repeated",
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
        let (at, port) = (self.agenda.now + self.rng.u64(..longest_ms), self.network.port(from));
        self.agenda.schedule(at, Event::Echo(Echo { port, frame, tie }));
    }

    pub fn echo(&mut self, echo: Echo) {
        if self.is_calm() {
            return;
        }
        let now = self.agenda.now;
        if let Some(tie) = echo.tie {
            let transaction = &mut self.checks.transactions[tie];
            if transaction.has_sequel && !self.checks.fences.is_superseded(transaction.holder) {
                return self.agenda.schedule(now + POSTPONEMENT_MS, Event::Echo(echo));
            }
            transaction.loose_copies += 1;
        }
        let key = i16::from_be_bytes([echo.frame[0], echo.frame[1]]);
        tracing::info!("ECHO of a request with key {key} to port {}, {:?}", echo.port, echo.tie);
        let socket = self.dial(NOBODY, echo.port);
        self.send(socket, Packet::Frame(echo.frame));
        let longest_ms = pick(&mut self.rng, &[20, 1000, 1000]);
        self.agenda.schedule(now + self.rng.u64(..longest_ms), Event::HangUp(socket));
    }
}
