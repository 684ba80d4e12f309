//! The consumer groups that a shard coordinates: those stored in the partitions of
//! `__consumer_offsets` that it owns and leads. It reads and writes them as any client would.

mod load;
mod seat;
mod serving;

use std::collections::BTreeMap;

use penstock_coordinator::{Reply, Request};
use penstock_core::{ApiError, ErrorCode, Millis, PartitionId};
use penstock_net::ConnectionId;

pub(crate) use load::Replayed;

use crate::message::{Answer, Ticket};
use crate::shard::Env;
use crate::view::{Route, View};
use seat::Seat;

pub(crate) const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The caller in the tickets of the groups' own reads and writes. No socket has this id.
pub(crate) const CONNECTION: ConnectionId = ConnectionId(0);

/// A request, and the group that it is for.
pub(crate) struct Question {
    pub group: String,
    pub request: Request,
}

#[derive(Default)]
pub(crate) struct Groups {
    /// By partition index.
    seats: BTreeMap<i32, Seat>,
    /// Numbers every attempt to load, so that an answer to an abandoned one is known for that.
    attempts: u64,
    /// When a seat next has something to do.
    due_ms: Option<Millis>,
}

/// The partition that Kafka keeps a group in: by Java's hash of its name.
pub(crate) fn partition_of(group: &str, partitions: usize) -> i32 {
    let hash = group
        .encode_utf16()
        .fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) % partitions as i32
}

pub(crate) fn route(group: &str, view: &View) -> Result<Route, ApiError> {
    let topic = view.named(OFFSETS_TOPIC);
    topic
        .and_then(|topic| topic.route(partition_of(group, topic.owners.len())))
        .map_err(|_| elsewhere())
}

fn elsewhere() -> ApiError {
    ErrorCode::NotCoordinator.because("another broker coordinates the group")
}

fn answer(ticket: Ticket, reply: Reply, env: &mut Env) {
    env.out.answer(ticket, Answer::Coordinated(Box::new(reply)));
}

impl Groups {
    /// Takes up and gives up partitions, as the present view has it.
    pub fn follow_view(&mut self, env: &mut Env) {
        let topic = env.view.named(OFFSETS_TOPIC).into_iter();
        let all = topic.flat_map(|topic| topic.topic.iter().zip(&topic.owners));
        let mut led: BTreeMap<_, _> = all
            .filter(|((_, state), owner)| {
                state.leader == Some(env.me()) && **owner == Some(env.out.shard)
            })
            .map(|((id, state), _)| (id, state.leader_epoch))
            .collect();
        let is_over = |_: &_, seat: &mut Seat| {
            let goes_on = led.get(&seat.partition) == Some(&seat.epoch);
            !(goes_on && led.remove(&seat.partition).is_some())
        };
        for (_, mut seat) in self.seats.extract_if(.., is_over) {
            seat.give_up(&elsewhere(), env);
        }
        for (partition, epoch) in led {
            self.seats.insert(partition.index, Seat::new(partition, epoch));
            self.due_ms = Some(0);
        }
    }

    fn stir(&mut self, index: i32) -> Option<&mut Seat> {
        self.due_ms = Some(0);
        self.seats.get_mut(&index)
    }

    /// `standing` is what a write to the partition would meet with now.
    pub fn ask(
        &mut self,
        ticket: Ticket,
        partition: PartitionId,
        question: Question,
        standing: Result<(), ErrorCode>,
        env: &mut Env,
    ) {
        match self.stir(partition.index).filter(|seat| seat.partition == partition) {
            Some(seat) => seat.ask(ticket, question, standing, env),
            None => answer(ticket, Err(elsewhere()), env),
        }
    }

    fn awaiting(&mut self, ticket: Ticket) -> Option<&mut Seat> {
        self.stir(ticket.part as i32).filter(|seat| seat.attempt == ticket.request)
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
