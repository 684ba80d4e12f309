//! All that a shard asks of the world: sends, writes, jobs, and letters to other threads.

use std::collections::VecDeque;

use bytes::Bytes;
use penstock_core::Endpoint;
use penstock_protocol::ConnectionId;
use penstock_storage::log::{Slice, Write};

use crate::message::{Answer, Ask, Content, Message, Report, Ticket, ToControl};
use crate::replica::Slot;
use crate::view::{Route, ShardId};

/// Blocking work for a helper. What it returns goes to [`Shard::receive`](crate::Shard::receive).
pub struct Job {
    pub lane: Lane,
    pub run: Box<dyn FnOnce() -> Message + Send>,
}

/// Each has helpers of its own, so that one kind of work cannot hold up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// A client is waiting, and the work is short.
    Urgent,
    Background,
    /// Checking a request that would take a shard too long.
    Checking,
    /// Reading from the disk for those who have fallen out of the page cache.
    Cold,
    /// Hashing the passwords of PLAIN logins.
    Passwords,
}

pub enum Network {
    /// Bytes for the connection, then a slice's records.
    Send(ConnectionId, Bytes, Option<Slice>),
    /// The connection's appetite may have come back without anything being sent.
    Resume(ConnectionId),
    Close(ConnectionId),
    /// It has shown who it is, so its deadline and its limit to small frames end.
    Trust(ConnectionId),
    /// Answer with [`Shard::connected`](crate::Shard::connected) or `closed`.
    Connect(ConnectionId, Endpoint),
}

/// A shard's driver empties these after every call.
pub struct Outbox {
    pub network: Vec<Network>,
    /// By destination, to be delivered in order.
    shards: Vec<Vec<Message>>,
    /// Those that have any, so that a turn's cost does not grow with the number of shards.
    addressed: Vec<usize>,
    pub control: Vec<ToControl>,
    pub writes: Vec<(Slot, Write)>,
    pub jobs: Vec<Job>,
    /// Messages to itself, which the shard takes in before its turn ends.
    pub(crate) local: VecDeque<Content>,
    pub(crate) shard: ShardId,
}

impl Outbox {
    pub(crate) fn new(shard: ShardId, shards: usize) -> Self {
        let (network, addressed, control, writes, jobs, local) = Default::default();
        let shards = (0..shards).map(|_| Vec::new()).collect();
        Self { network, shards, addressed, control, writes, jobs, local, shard }
    }

    /// Hands over the messages for each shard that has any. `take` must take them all.
    pub fn take_messages(&mut self, mut take: impl FnMut(usize, &mut Vec<Message>)) {
        self.addressed.sort_unstable();
        self.addressed.drain(..).for_each(|to| take(to, &mut self.shards[to]));
    }

    pub(crate) fn post(&mut self, to: ShardId, content: Content) {
        if to == self.shard {
            self.local.push_back(content);
        } else {
            let messages = &mut self.shards[usize::from(to)];
            self.addressed.extend(messages.is_empty().then_some(usize::from(to)));
            messages.push(Message(content));
        }
    }

    pub(crate) fn ask(&mut self, route: Route, ticket: Ticket, ask: Ask) {
        self.post(route.shard, Content::Ask(ticket, route.partition, ask));
    }

    pub(crate) fn answer(&mut self, ticket: Ticket, answer: Answer) {
        self.post(ticket.caller.shard, Content::Answer(ticket, answer));
    }

    pub(crate) fn report(&mut self, report: Report) {
        self.control.push(ToControl(self.shard, report));
    }

    pub(crate) fn send(&mut self, connection: ConnectionId, bytes: Bytes) {
        self.network.push(Network::Send(connection, bytes, None));
    }
}
