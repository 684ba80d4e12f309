//! Takes new client connections, on the first shard, and gives each to the shard with the fewest.

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use penstock_broker::View;
use penstock_net::{BoundSocket, Reactor};

use crate::address_limits::AddressLimits;
use crate::shared::{Accepted, PortState, Shared};

pub(super) struct Acceptor {
    /// The ports are bound from the start, and refuse clients until the cluster has a quorum.
    bound: Vec<BoundSocket>,
    /// From then on, clients wait in the backlog for the moment that the node takes to catch up.
    listening: Vec<TcpListener>,
    /// Each socket's index in the `listeners` setting.
    listeners: Vec<usize>,
    next_shard: usize,
    addresses: AddressLimits,
}

impl Acceptor {
    pub fn new(sockets: Vec<(usize, BoundSocket)>) -> Self {
        let ((listeners, bound), listening) = (sockets.into_iter().unzip(), Vec::new());
        Self { bound, listening, listeners, next_shard: 0, addresses: AddressLimits::default() }
    }

    pub fn set_state<F>(&mut self, state: PortState, reactor: &mut Reactor<F>) -> Result<()> {
        if state == PortState::Closed {
            (self.bound, self.listening) = Default::default();
            reactor.stop_listening();
        }
        for socket in self.bound.drain(..) {
            self.listening.push(socket.listen()?);
        }
        if state == PortState::Accepting {
            self.listening
                .drain(..)
                .try_for_each(|it| reactor.listen(it))
                .context("cannot listen")?;
        }
        Ok(())
    }

    /// Returns the next connection with the shard that is to serve it. An error is a peer that has
    /// been disconnected, and why. As in Kafka, a listener that only brokers use is not held to
    /// `max.connections`.
    pub fn accept<F>(
        &mut self,
        reactor: &mut Reactor<F>,
        view: &View,
        shared: &Shared,
    ) -> Option<Result<(usize, Accepted), (SocketAddr, String)>> {
        let (counts, config) = (&shared.connections, &shared.node.config);
        let (socket_index, socket, peer) = reactor.accept(|socket_index| {
            let listener = self.listeners[socket_index];
            let is_protected = config.listeners[listener].name == config.inter_broker_listener
                && self.listeners.iter().any(|other| *other != listener);
            let total: usize = counts.iter().map(|count| count.load(Relaxed)).sum();
            total < shared.node.capacity.connections
                && (is_protected || total < view.dynamic.max_connections)
        })?;
        let permit =
            match self.addresses.admit(peer.ip(), view, shared.now(reactor.now()).steady_ms) {
                Ok(permit) => permit,
                Err(cause) => return Some(Err((peer, cause))),
            };
        let shards = (0..counts.len()).map(|step| (self.next_shard + step) % counts.len());
        let shard =
            shards.min_by_key(|shard| counts[*shard].load(Relaxed)).expect("there is a shard");
        counts[shard].fetch_add(1, Relaxed);
        self.next_shard = shard + 1;
        let number = shared.node.next_connection();
        Some(Ok((
            shard,
            Accepted { listener: self.listeners[socket_index], socket, peer, number, permit },
        )))
    }
}
