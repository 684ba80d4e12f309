//! What nodes say to each other's control planes.
//!
//! A link opens with a [`Hello`] each way, whose layout never changes and which names the formats
//! that the sender reads. Every later message leads with its format version, and must be written in
//! one that the peer named. So releases that share a format can be rolled one node at a time.

use std::sync::Arc;

use bytes::Bytes;
use penstock_core::metadata::{Entry, FORMAT_VERSION, Image, Member};
use penstock_core::settings::Endpoint;
use penstock_core::{Millis, NodeId, PartitionId, Uuid};
use serde::{Deserialize, Serialize};

use crate::controller::{Process, Pulse, Registration};
use crate::quorum::RaftMessage;
use crate::{LogEnd, MAX_FRAME_BYTES, Outcome, Request, Response};

const MAGIC: &[u8] = b"PENSTOCK";
const OLDEST_FORMAT: u8 = 1;
pub(super) const MAX_HELLO_BYTES: usize = 4096;
/// Room for a snapshot of the largest cluster.
pub(super) const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// A frame's first byte says whether it ends a message.
const MORE: u8 = 0;
const LAST: u8 = 1;

/// Later releases may add fields at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub oldest_format: u8,
    pub newest_format: u8,
    pub cluster: String,
    pub process: Process,
}

impl Hello {
    pub fn new(cluster: &str, process: Process) -> Self {
        let (oldest_format, newest_format) = (OLDEST_FORMAT, FORMAT_VERSION);
        Self { oldest_format, newest_format, cluster: cluster.into(), process }
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, MAGIC.to_vec()).expect("a greeting has no unsized part")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(MAGIC)?).ok()
    }

    /// Why the two cannot work together, if they cannot.
    pub fn objection_to(&self, peer: &Self) -> Option<String> {
        let node = peer.process.node;
        if peer.cluster != self.cluster {
            return Some(format!(
                "node {node} belongs to cluster {:?} and this node to {:?}",
                peer.cluster, self.cluster
            ));
        }
        (peer.oldest_format > self.newest_format || self.oldest_format > peer.newest_format).then(|| {
            format!(
                "node {node} speaks formats {} to {} and this node {} to {}: their releases are too \
                 far apart",
                peer.oldest_format, peer.newest_format, self.oldest_format, self.newest_format
            )
        })
    }
}

/// How far a controller has come since it had no log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    Blank,
    /// It holds the founding snapshot, and has seen no election.
    Seated,
    Running,
}

/// What a controller tells everyone who dials it, at once and whenever it changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Standing {
    pub phase: Phase,
    pub founders: Arc<[NodeId]>,
    /// Where the quorum's members listen, for a node that was given only some of them.
    pub members: Arc<[(NodeId, Endpoint)]>,
    /// Set while it is the active controller.
    pub active_term: Option<u64>,
}

/// Variants are known by position: add new ones last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message {
    KeepAlive,
    Standing(Standing),
    Raft(RaftMessage),
    ToController(ToController),
    ToNode(ToNode),
}

/// A controller that is not active drops these. The sender learns that from its standing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum ToController {
    Join(Member),
    Register(Registration),
    Heartbeat {
        pulse: Pulse,
        sent_at: Millis,
        applied: u64,
    },
    /// From a node outside the quorum, to be sent everything after `applied`.
    Follow {
        history: Uuid,
        applied: u64,
    },
    Request {
        id: u64,
        request: Request,
    },
    LogEnds {
        index: u64,
        ends: Vec<(PartitionId, LogEnd)>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum ToNode {
    TurnedAway(String),
    Acknowledged {
        sent_at: Millis,
    },
    Committed(Vec<Entry>),
    Snapshot(Arc<Image>),
    /// To be delivered once the node has applied `index`.
    Reply {
        id: u64,
        index: u64,
        response: Outcome<Response>,
    },
    /// To be answered once the node has applied `index`.
    QueryLogEnds {
        index: u64,
        partitions: Vec<PartitionId>,
    },
}

pub(super) fn frames(message: &[u8]) -> impl Iterator<Item = Bytes> {
    let chunks = message.chunks(MAX_FRAME_BYTES - 1);
    let count = chunks.len();
    let flags = (1..=count).map(move |number| if number == count { LAST } else { MORE });
    flags.zip(chunks).map(|(flag, chunk)| [&[flag], chunk].concat().into())
}

/// Adds a frame to the `partial` message, and returns the message if that ends it.
pub(super) fn assemble(
    partial: &mut Vec<u8>,
    frame: Bytes,
    limit: usize,
) -> Result<Option<Bytes>, &'static str> {
    match frame.first() {
        _ if partial.len() + frame.len() > limit => Err("it sent a message that is too long"),
        Some(&LAST) if partial.is_empty() => Ok(Some(frame.slice(1..))),
        Some(&flag @ (MORE | LAST)) => {
            partial.extend_from_slice(&frame[1..]);
            Ok((flag == LAST).then(|| std::mem::take(partial).into()))
        }
        _ => Err("it does not speak Penstock's controller protocol"),
    }
}
