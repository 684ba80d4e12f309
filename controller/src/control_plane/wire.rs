//! The messages between control planes.
//!
//! A link opens with a [`Hello`] each way, whose layout never changes and which names the sender's
//! feature levels. Every later message is encoded at the cluster's level, as far as the sender
//! knows it. So releases that share a level support a rolling upgrade.

use std::sync::Arc;

use bytes::Bytes;
use penstock_config::NodeConfig;
use penstock_core::metadata::format::{Format, TaggedFields, Tags, untagged};
use penstock_core::metadata::{Entry, FeatureLevel, Image, Member, Overrides};
use penstock_core::{Endpoint, Millis, NodeId, PartitionId, Uuid};
use serde::{Deserialize, Serialize};

use super::history::History;
use crate::controller::{BrokerHeartbeat, Process, Registration};
use crate::quorum::RaftMessage;
use crate::{LogEnd, MAX_FRAME_BYTES, Outcome, Request, Response};

const MAGIC: &[u8] = b"PENSTOCK";
pub(super) const MAX_HELLO_BYTES: usize = 4096;
/// The size limit of a message, which has room for a snapshot of the largest cluster.
pub(super) const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// A frame's first byte says whether it ends a message.
const MORE: u8 = 0;
const LAST: u8 = 1;

/// The numbers of a [`Hello`]'s tagged fields.
const IS_BROKER_TAG: u32 = 0;
const FILE_SETTINGS_TAG: u32 = 1;
const STOPPED_AT_TAG: u32 = 2;
/// The numbers of a [`Message::Status`]'s tagged fields.
const METADATA_LOG_ID_TAG: u32 = 0;
const RECOVERIES_TAG: u32 = 1;

/// A link's first message. It ends with tagged fields, which release 0.1.0 neither sends nor reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Hello {
    /// The cluster's feature level, as far as the sender knows it.
    pub level: FeatureLevel,
    pub newest_level: FeatureLevel,
    pub cluster: String,
    pub process: Process,
    pub is_broker: bool,
    /// The settings in the sender's file that the controller acts on.
    pub file_settings: Overrides,
    /// The last metadata entry that the sender applied before a clean shutdown, or zero.
    pub stopped_at: u64,
}

impl Hello {
    pub fn new(cluster: &str, process: Process, config: &NodeConfig) -> Self {
        Self {
            level: FeatureLevel::OLDEST,
            newest_level: FeatureLevel::NEWEST,
            cluster: cluster.into(),
            process,
            is_broker: config.is_broker,
            file_settings: config.for_controller(),
            stopped_at: 0,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let tags = TaggedFields::default()
            .with(IS_BROKER_TAG, &self.is_broker)
            .with(FILE_SETTINGS_TAG, &self.file_settings)
            .with(STOPPED_AT_TAG, &self.stopped_at);
        let sent = (self.level, self.newest_level, &self.cluster, self.process, tags);
        postcard::to_extend(&sent, MAGIC.to_vec()).expect("a Hello has no unsized part")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (sent, rest) = postcard::take_from_bytes(bytes.strip_prefix(MAGIC)?).ok()?;
        let (level, newest_level, cluster, process) = sent;
        let tags: TaggedFields =
            if rest.is_empty() { Default::default() } else { postcard::from_bytes(rest).ok()? };
        let (is_broker, file_settings) = (tags.get(IS_BROKER_TAG)?, tags.get(FILE_SETTINGS_TAG)?);
        let stopped_at = tags.get(STOPPED_AT_TAG)?;
        Some(Self { level, newest_level, cluster, process, is_broker, file_settings, stopped_at })
    }

    /// The reason why this node and `peer` cannot work together, if there is one.
    pub fn incompatibility_with(&self, peer: &Self) -> Option<String> {
        let node = peer.process.node;
        if peer.cluster != self.cluster {
            let (theirs, ours) = (&peer.cluster, &self.cluster);
            Some(format!("node {node} belongs to cluster {theirs:?} and this node to {ours:?}"))
        } else if peer.level > self.newest_level {
            Some(format!(
                "node {node} is at feature level {}, and this node reads only up to level {}; run \
                 a newer release here",
                peer.level, self.newest_level
            ))
        } else if self.level > peer.newest_level {
            Some(format!(
                "the cluster is at feature level {}, and node {node} reads only up to level {}; \
                 run a newer release there",
                self.level, peer.newest_level
            ))
        } else {
            None
        }
    }
}

/// How far a controller has come in bootstrapping its metadata log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    Blank,
    /// The controller holds the initial snapshot, and has seen no election.
    Bootstrapped,
    Running,
}

/// What a controller tells every node that dials it, at once and on every change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ControllerStatus {
    pub phase: Phase,
    pub initial_voter_ids: Arc<[NodeId]>,
    /// The addresses of the quorum's members, for a node whose settings list only some of them.
    pub members: Arc<[(NodeId, Endpoint)]>,
    /// The sender's term, while the sender is the active controller.
    pub active_term: Option<u64>,
    /// The sender's log, which travels in the message's tagged fields.
    #[serde(skip)]
    pub history: History,
}

/// A message after the `Hello`. Postcard encodes fields and variants by position, in nested types
/// too. A new variant goes last and needs a new level. From level 2 on, tagged fields follow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message {
    KeepAlive,
    Status(ControllerStatus),
    Raft(RaftMessage),
    ToController(ToController),
    ToNode(ToNode),
}

impl Format for Message {
    type Layout<T: Tags> = (Self, T);

    fn to_layout<T: Tags>(&self) -> (Self, T) {
        let mut tags = T::default();
        if let Self::Status(ControllerStatus { history, .. }) = self {
            tags = tags
                .with(METADATA_LOG_ID_TAG, &history.metadata_log_id)
                .with(RECOVERIES_TAG, &history.recoveries);
        }
        (self.clone(), tags)
    }

    fn from_layout<T: Tags>((mut message, tags): (Self, T)) -> Option<Self> {
        if let Self::Status(ControllerStatus { history, .. }) = &mut message {
            history.metadata_log_id = tags.get(METADATA_LOG_ID_TAG)?;
            history.recoveries = tags.get(RECOVERIES_TAG)?;
        }
        Some(message)
    }
}

/// A message to the active controller. Any other controller drops it, and the sender learns that
/// from the controller's status.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum ToController {
    /// A controller without a vote or a leader asks to join the quorum.
    Join(Member),
    /// A broker asks to be registered for this run.
    Register(Registration),
    /// A registered broker reports its health, and the last entry that it has applied.
    Heartbeat { heartbeat: BrokerHeartbeat, sent_at: Millis, applied: u64 },
    /// A node outside the quorum asks for every entry after `applied`.
    Follow { metadata_log_id: Uuid, applied: u64 },
    /// A request, which [`ToNode::Reply`] answers under the same `id`.
    Request { id: u64, request: Request },
    /// The response to [`ToNode::QueryLogEnds`].
    LogEnds { index: u64, ends: Vec<(PartitionId, LogEnd)> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum ToNode {
    /// The node must stop, for this reason.
    Rejected(String),
    /// The controller has received the heartbeat that was sent at this time.
    Acknowledged { sent_at: Millis },
    /// The next committed entries, for a node outside the quorum.
    Committed(Vec<Entry>),
    /// A snapshot in the format of level 1.
    Snapshot(#[serde(with = "untagged")] Arc<Image>),
    /// A response, which the node delivers once it has applied `index`.
    Reply { id: u64, index: u64, response: Outcome<Response> },
    /// A query, which the node answers once it has applied `index`.
    QueryLogEnds { index: u64, partitions: Vec<PartitionId> },
    /// A snapshot encoded at its own level. Used from level 2 on.
    EncodedSnapshot(Bytes),
}

pub(super) fn frames(message: &[u8]) -> impl Iterator<Item = Bytes> {
    let chunks = message.chunks(MAX_FRAME_BYTES - 1);
    let count = chunks.len();
    let flags = (1..=count).map(move |number| if number == count { LAST } else { MORE });
    flags.zip(chunks).map(|(flag, chunk)| [&[flag], chunk].concat().into())
}

/// Adds a frame to the `partial` message, and returns the message if the frame is its last.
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
