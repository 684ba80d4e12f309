//! The groups and transactions that a shard coordinates: those stored in the partitions of the two
//! internal topics that it owns and leads. It reads and writes them as any client would.

mod late_requests;
mod load;
mod machine;
mod markers;
mod seat;
mod serving;

use std::collections::BTreeMap;

use penstock_coordinator::{Reply, Request, transactions};
use penstock_core::{ErrorCode, Millis, PartitionId};
use penstock_protocol::ConnectionId;

pub(crate) use load::Replayed;
pub(crate) use machine::Kind;

use crate::message::{Answer, Ticket};
use crate::node::ConnectionSerial;
use crate::shard::Env;
use machine::elsewhere;
use seat::Seat;

/// The caller in the tickets of the seats' own reads and writes. No socket has this id.
pub(crate) const CONNECTION: ConnectionId = ConnectionId(0);

/// A request, with the group or the transactional id that it is for.
pub(crate) enum Question {
    Group(String, Request),
    Transaction(String, transactions::Request),
}

#[derive(Default)]
pub(crate) struct Coordinators {
    /// By the part in their tickets.
    seats: BTreeMap<u32, Seat>,
    /// Numbers every attempt to load, so that an answer to an abandoned one is known for that.
    attempts: u64,
    /// When a seat next has something to do.
    due_ms: Option<Millis>,
}

impl Question {
    fn kind(&self) -> Kind {
        if let Self::Group(..) = self { Kind::Groups } else { Kind::Transactions }
    }

    /// Whether it is refused at once by a partition that is short of replicas.
    pub fn needs_min_isr(&self) -> bool {
        use transactions::Request::{Add, End, Init};
        matches!(
            self,
            Self::Group(
                _,
                Request::Commit { .. } | Request::TxnOffsetCommit { .. } | Request::Mark(_)
            ) | Self::Transaction(_, Init { .. } | Add(..) | End(..))
        )
    }
}

fn seat_number(kind: Kind, index: i32) -> u32 {
    (index as u32) << 1 | kind as u32
}

/// The partition that Kafka keeps a group or a transactional id in: by Java's hash of its name.
fn partition_of(name: &str, partitions: usize) -> i32 {
    let hash = name
        .encode_utf16()
        .fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) % partitions as i32
}

fn answer(ticket: Ticket, reply: Reply, env: &mut Env) {
    env.out.answer(ticket, Answer::Coordinated(Box::new(reply)));
}

impl Coordinators {
    /// Takes up and gives up partitions, as the present view has it.
    pub fn follow_view(&mut self, env: &mut Env) {
        let mut led = BTreeMap::new();
        for kind in Kind::ALL {
            for route in kind.routes_here(env).filter(|route| route.shard == env.out.shard) {
                let (_, state) = env.view.image.partition(route.partition).expect("it is led here");
                led.insert(route.partition, (kind, state.leader_epoch));
            }
        }
        let is_over = |_: &_, seat: &mut Seat| {
            let goes_on = led.get(&seat.partition) == Some(&(seat.kind, seat.epoch));
            !(goes_on && led.remove(&seat.partition).is_some())
        };
        for (_, mut seat) in self.seats.extract_if(.., is_over) {
            seat.give_up(&elsewhere(), env);
        }
        for (partition, (kind, epoch)) in led {
            self.seats
                .insert(seat_number(kind, partition.index), Seat::new(kind, partition, epoch, env));
            self.due_ms = Some(0);
        }
    }

    fn stir(&mut self, number: u32) -> Option<&mut Seat> {
        self.due_ms = Some(0);
        self.seats.get_mut(&number)
    }

    /// `standing` is what a write to the partition would meet with now.
    pub fn ask(
        &mut self,
        ticket: Ticket,
        partition: PartitionId,
        (question, connection): (Question, ConnectionSerial),
        standing: Result<(), ErrorCode>,
        env: &mut Env,
    ) {
        match self
            .stir(seat_number(question.kind(), partition.index))
            .filter(|seat| seat.partition == partition)
        {
            Some(seat) => seat.ask(ticket, (question, connection), standing, env),
            None => answer(ticket, Err(elsewhere()), env),
        }
    }

    fn awaiting(&mut self, ticket: Ticket) -> Option<&mut Seat> {
        self.stir(ticket.part).filter(|seat| seat.attempt == ticket.request)
    }

    pub fn answer(&mut self, ticket: Ticket, answer: Answer, env: &mut Env) {
        if let Some(seat) = self.awaiting(ticket) {
            seat.answer(answer, env);
        }
    }

    pub fn replayed(&mut self, ticket: Ticket, replayed: Replayed, env: &mut Env) {
        if let Some(seat) = self.awaiting(ticket) {
            seat.replayed(replayed, env);
        }
    }

    pub fn relayed(
        &mut self,
        ticket: Ticket,
        errand: u64,
        outcome: Result<u64, ErrorCode>,
        env: &mut Env,
    ) {
        if let Some(seat) = self.awaiting(ticket) {
            seat.relayed(errand, outcome, env);
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.due_ms
    }

    /// Does what is due, and tells whether anything was.
    pub fn advance(&mut self, env: &mut Env) -> bool {
        if self.due_ms.is_none_or(|due| due > env.now.steady_ms) {
            return false;
        }
        let deadlines =
            self.seats.values_mut().filter_map(|seat| seat.advance(&mut self.attempts, env));
        self.due_ms = deadlines.min().map(|due| due.max(env.now.steady_ms + 1));
        true
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_group_is_kept_where_kafka_keeps_it() {
        // Java's hashes are 99162322, -782153044, i32::MIN and, of two UTF-16 units, 1772899.
        let names = ["hello", "Hello, World!!", "polygenelubricants", "\u{1f600}"];
        assert_eq!(names.map(|name| super::partition_of(name, 50)), [22, 44, 0, 49]);
    }
}
