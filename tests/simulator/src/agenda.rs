//! The simulated clock: what is to happen and when, and whose turn is next.

use std::collections::BTreeMap;
use std::fmt;

use penstock_core::Millis;

use crate::echo::Echo;
use crate::network::{Packet, Socket};
use crate::node::{DiskWork, Letter};
use crate::plan::MAX_NODES;

/// The control thread and two shards.
pub const THREADS: usize = 3;
const FIRST_CLIENT: usize = MAX_NODES * THREADS;
pub const CLIENTS: usize = 16;
const ACTORS: usize = FIRST_CLIENT + CLIENTS;

/// A thread of a node, or a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Actor {
    Control(usize),
    Shard(usize, usize),
    Client(usize),
}

/// One run of one node's process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    pub node: usize,
    pub number: u32,
}

pub enum Event {
    Turn(Actor),
    Dial(Socket, u16),
    Packet(Socket, Packet),
    Letter(Run, Actor, Letter),
    Disk(Run, Actor, DiskWork),
    Start(usize),
    /// The node's disk takes writes again, and its page cache is warm.
    Mend(usize),
    Fault,
    Echo(Echo),
    /// An echo's connection closes.
    HangUp(Socket),
    /// Time to see whether the cluster has converged.
    Inspect,
}

pub struct Agenda {
    pub now: Millis,
    /// By time, then by order of scheduling.
    queue: BTreeMap<(Millis, u64), Box<Event>>,
    scheduled: u64,
    turns: [Millis; ACTORS],
    paused_until: [Millis; ACTORS],
}

impl Actor {
    pub fn index(self) -> usize {
        match self {
            Self::Control(node) => node * THREADS,
            Self::Shard(node, shard) => node * THREADS + 1 + shard,
            Self::Client(client) => FIRST_CLIENT + client,
        }
    }

    fn at(index: usize) -> Self {
        match (index / THREADS, index % THREADS) {
            _ if index >= FIRST_CLIENT => Self::Client(index - FIRST_CLIENT),
            (node, 0) => Self::Control(node),
            (node, thread) => Self::Shard(node, thread - 1),
        }
    }

    pub fn threads_of(node: usize) -> impl Iterator<Item = Self> {
        (node * THREADS..(node + 1) * THREADS).map(Self::at)
    }

    /// Its machine. Clients are spread over two, which come after the nodes'.
    pub fn host(self) -> usize {
        match self {
            Self::Control(node) | Self::Shard(node, _) => node,
            Self::Client(client) => MAX_NODES + client % 2,
        }
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Control(node) => write!(f, "node {node}"),
            Self::Shard(node, shard) => write!(f, "node {node} shard {shard}"),
            Self::Client(client) => write!(f, "client {client}"),
        }
    }
}

impl Agenda {
    pub fn new() -> Self {
        let (turns, paused_until) = ([Millis::MAX; ACTORS], [0; ACTORS]);
        Self { now: 0, queue: BTreeMap::new(), scheduled: 0, turns, paused_until }
    }

    /// Events of one time happen in the order that they were scheduled.
    pub fn schedule(&mut self, at: Millis, event: Event) {
        self.scheduled += 1;
        self.queue.insert((at, self.scheduled), Box::new(event));
    }

    /// Gives the actor a turn no later than `at`, or as soon after as it is not paused.
    pub fn wake(&mut self, actor: Actor, at: Millis) {
        let index = actor.index();
        self.turns[index] = self.turns[index].min(at.max(self.now).max(self.paused_until[index]));
    }

    pub fn pause(&mut self, actor: Actor, until: Millis) {
        let index = actor.index();
        self.paused_until[index] = self.paused_until[index].max(until);
        self.turns[index] = self.turns[index].max(until);
    }

    pub fn forget(&mut self, actor: Actor) {
        (self.turns[actor.index()], self.paused_until[actor.index()]) = (Millis::MAX, 0);
    }

    /// Moves the clock to the next thing that happens.
    pub fn advance(&mut self) -> Event {
        let first = self.queue.first_entry().expect("an inspection is always to come");
        let at = first.key().0;
        if at > self.now {
            let earliest = self.turns.iter().copied().fold(at, Millis::min);
            if earliest < at {
                let index = self.turns.iter().position(|turn| *turn == earliest);
                let index = index.expect("it was just found");
                (self.now, self.turns[index]) = (earliest, Millis::MAX);
                return Event::Turn(Actor::at(index));
            }
        }
        self.now = self.now.max(at);
        *first.remove()
    }
}
