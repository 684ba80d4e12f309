//! What all of a running node's threads can reach, and the envelopes that they post to each other.

use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use nix::sys::signal::Signal;
use penstock_broker::{
    ConnectionNumber, Message, MovedConnection, Node, NodeStatus, Shard, Slot, ToControl,
};
use penstock_core::Now;
use penstock_net::{CloseCause, Detached, Mailbox};
use penstock_protocol::ConnectionId;
use penstock_security::sasl::SaslStep;
use penstock_storage::disk::File;
use penstock_storage::ring::Completed;

use crate::certificates::Certificates;
use crate::io_backend::IoChoice;
use crate::pools::Pools;

pub(crate) struct Shared {
    pub node: Arc<Node>,
    pub started: Instant,
    pub shards: Vec<Mailbox<ShardEnvelope>>,
    pub control: Mailbox<ControlEnvelope>,
    /// How many client connections each shard has.
    pub connections: Vec<AtomicUsize>,
    /// The NUMA node that each shard and its jobs take their memory from.
    pub memory_nodes: Vec<Option<usize>>,
    pub io: IoChoice,
    pub pools: Pools,
    pub certificates: Certificates,
    /// The node's status, and when the control thread last set it. No shard takes this lock.
    pub status: Mutex<(NodeStatus, Instant)>,
}

pub(crate) enum ShardEnvelope {
    One(Message),
    Several(Vec<Message>),
    Connection(Accepted),
    Moved(Box<(MovedConnection, Detached<File>)>),
    /// A writer thread has begun the fdatasync of this replica's write.
    Syncing(Slot),
    Written(Box<Completed<Slot>>),
    /// Monitoring runs this on the shard's thread, to copy what it wants to know.
    Inspect(Box<dyn FnOnce(&Shard) + Send>),
    Ports(PortState),
}

/// What the ports for clients do with a new connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PortState {
    /// The connection waits in the backlog.
    Listening,
    Accepting,
    Closed,
}

pub(crate) enum ControlEnvelope {
    FromShard(Vec<ToControl>),
    Persisted(u64),
    PasswordChecked(ConnectionId, SaslStep),
    Signal(Signal),
    Fatal(String),
}

/// A client's connection, on its way from the acceptor to the shard that will serve it.
pub(crate) struct Accepted {
    /// An index into the `listeners` setting.
    pub listener: usize,
    pub socket: TcpStream,
    pub peer: SocketAddr,
    pub number: ConnectionNumber,
    /// Counts the connection against its address's limit, until it is dropped.
    pub permit: Arc<()>,
}

impl Shared {
    /// The node's steady clock, in microseconds.
    pub fn micros(&self, instant: Instant) -> u64 {
        /// The clock starts here, so that a time of zero always lies well in the past.
        const START_SECONDS: u64 = 3600;
        let since = instant - self.started;
        (START_SECONDS + since.as_secs()) * 1_000_000 + u64::from(since.subsec_micros())
    }

    pub fn now(&self, instant: Instant) -> Now {
        let wall_ms = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64);
        Now { steady_ms: self.micros(instant) / 1000, wall_ms }
    }

    /// Why a connection ended, if that is worth a line in the log.
    pub fn explain(&self, cause: &CloseCause) -> Option<String> {
        let hint = match cause {
            CloseCause::Tls(error) => {
                return Some(format!("TLS failed: {}", penstock_security::tls::explain(error)));
            }
            CloseCause::Io(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return Some(error.to_string());
            }
            CloseCause::Stalled => return Some(cause.to_string()),
            CloseCause::Oversized { limit, .. }
                if *limit == self.node.config.security.max_pre_auth_bytes =>
            {
                "sasl.server.max.receive.size, before authentication; TLS on this port looks the same"
            }
            CloseCause::Oversized { .. } => {
                "socket.request.max.bytes; TLS or HTTP on this port looks the same"
            }
            CloseCause::AuthTimeout => "authentication.timeout.ms",
            CloseCause::Hangup | CloseCause::Io(_) | CloseCause::Idle => return None,
        };
        Some(format!("{cause} ({hint})"))
    }
}
