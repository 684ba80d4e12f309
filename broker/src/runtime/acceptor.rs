//! Takes new client connections, on the first shard, and gives each to the shard with the fewest.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use penstock_net::Reactor;

use super::Shared;
use super::addresses::Addresses;
use crate::node::ConnectionSerial;
use crate::view::View;

/// How many client connections each shard has.
pub(super) struct Counts(Vec<AtomicUsize>);

impl Counts {
    pub fn new(shards: usize) -> Self {
        Self((0..shards).map(|_| AtomicUsize::new(0)).collect())
    }

    pub fn closed(&self, shard: usize, connections: usize) {
        self.0[shard].fetch_sub(connections, Relaxed);
    }
}

pub(super) struct Accepted {
    /// A place in the settings' list.
    pub listener: usize,
    pub socket: TcpStream,
    pub peer: SocketAddr,
    pub serial: ConnectionSerial,
    /// Counts it against its address, until it is dropped.
    pub keepsake: Arc<()>,
}

pub(super) struct Acceptor {
    /// Bound from the start, so that clients wait in the backlog until the node is ready.
    sockets: Vec<TcpListener>,
    /// Each socket's place in the settings' list.
    listeners: Vec<usize>,
    next_shard: usize,
    addresses: Addresses,
}

impl Acceptor {
    pub fn new(sockets: Vec<(usize, TcpListener)>) -> Self {
        let (listeners, sockets) = sockets.into_iter().unzip();
        Self { sockets, listeners, next_shard: 0, addresses: Addresses::default() }
    }

    pub fn open<F>(&mut self, reactor: &mut Reactor<F>) -> std::io::Result<()> {
        self.sockets.drain(..).try_for_each(|socket| reactor.listen(socket))
    }

    pub fn close<F>(&mut self, reactor: &mut Reactor<F>) {
        self.sockets.clear();
        reactor.stop_listening();
    }

    /// As in Kafka, a listener that only brokers use is not held to `max.connections`. An error is
    /// a caller that has been hung up on, and why.
    pub fn accept<F>(
        &mut self,
        reactor: &mut Reactor<F>,
        view: &View,
        shared: &Shared,
    ) -> Option<Result<(usize, Accepted), (SocketAddr, String)>> {
        let (counts, config) = (&shared.connections.0, &shared.node.config);
        let (socket_index, socket, peer) = reactor.accept(|socket_index| {
            let listener = self.listeners[socket_index];
            let is_protected = config.listeners[listener].name == config.inter_broker_listener
                && self.listeners.iter().any(|other| *other != listener);
            let total: usize = counts.iter().map(|count| count.load(Relaxed)).sum();
            total < shared.node.capacity.connections
                && (is_protected || total < view.live.max_connections)
        })?;
        let keepsake =
            match self.addresses.admit(peer.ip(), view, shared.now(reactor.now()).steady_ms) {
                Ok(keepsake) => keepsake,
                Err(cause) => return Some(Err((peer, cause))),
            };
        let shards = (0..counts.len()).map(|step| (self.next_shard + step) % counts.len());
        let shard =
            shards.min_by_key(|shard| counts[*shard].load(Relaxed)).expect("there is a shard");
        counts[shard].fetch_add(1, Relaxed);
        self.next_shard = shard + 1;
        let serial = shared.node.next_connection();
        Some(Ok((
            shard,
            Accepted { listener: self.listeners[socket_index], socket, peer, serial, keepsake },
        )))
    }
}
