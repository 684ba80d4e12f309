//! The threads and clients that take turns in a simulation.

use std::fmt;

use crate::plan::MAX_NODES;

/// The threads of a node: the control thread and two shards.
pub const THREADS: usize = 3;
const FIRST_CLIENT: usize = MAX_NODES * THREADS;
pub const CLIENTS: usize = 26;
pub const ACTORS: usize = FIRST_CLIENT + CLIENTS;

/// A thread of a node, or a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Actor {
    Control(usize),
    Shard(usize, usize),
    Client(usize),
}

/// One lifetime of a node's process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Incarnation {
    pub node: usize,
    pub number: u32,
}

impl Actor {
    pub fn index(self) -> usize {
        match self {
            Self::Control(node) => node * THREADS,
            Self::Shard(node, shard) => node * THREADS + 1 + shard,
            Self::Client(client) => FIRST_CLIENT + client,
        }
    }

    pub fn at(index: usize) -> Self {
        match (index / THREADS, index % THREADS) {
            _ if index >= FIRST_CLIENT => Self::Client(index - FIRST_CLIENT),
            (node, 0) => Self::Control(node),
            (node, thread) => Self::Shard(node, thread - 1),
        }
    }

    pub fn threads_of(node: usize) -> impl Iterator<Item = Self> {
        (node * THREADS..(node + 1) * THREADS).map(Self::at)
    }

    /// The actor's host. Clients are spread over two hosts, which are numbered after the nodes.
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
