//! All that crosses between a node's threads.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_controller::{LogEnd, Outcome, Request, Response};
use penstock_coordinator::transactions::ProducerIdAndEpoch;
use penstock_core::batch::Batch;
use penstock_core::{
    ApiError, BrokerEpoch, ErrorCode, LeaderEpoch, Millis, NodeId, Offset, PartitionId,
};
use penstock_protocol::ConnectionId;
use penstock_protocol::fetch_response::PartitionState;
use penstock_storage::log::{Slice, TimestampAndOffset};
use penstock_storage::transactions::Open;

use crate::Lane;
use crate::api::produce::Admitted;
use crate::coordinators::{Question, Replayed};
use crate::metrics::Passage;
use crate::node::ConnectionSerial;
use crate::relay::{RepairRequest, RepairResponse, Sender};
use crate::replica::{Finished, Slot};
use crate::view::{ShardId, View};

/// What a shard finds in its mailbox.
pub struct Message(pub(crate) Content);

pub(crate) enum Content {
    /// To a partition's owner, from the shard of the client that wants it.
    Ask(Ticket, PartitionId, Ask),
    /// To the owner of the partition that a group or a transactional id is kept in. The serial
    /// is that of the client's connection, or 0 if a broker asks.
    Coordinate(Ticket, PartitionId, Box<Question>, ConnectionSerial),
    Answer(Ticket, Answer),
    /// From the shard's own relay, with the errand's number.
    Relayed(Sender, u64, Result<u64, ErrorCode>),
    /// From the shard's own relay, to the replica that sent the errand of this number.
    RepairAnswered(Slot, u64, Result<Box<RepairResponse>, ErrorCode>),
    /// A follower has fetched through some shard of this node.
    FollowerSeen(NodeId),
    Done(Lane, Box<Work>),
    View(Arc<View>, Vec<Change>),
    /// From a shard that has acted on a view which this one may not have had yet.
    Preview(Arc<View>),
    Reply(Asker, Box<Outcome<Response>>),
    QueryLogEnds(u64, Vec<PartitionId>),
    /// Answered once everything before it has been taken in.
    Ping(u64),
    /// From a thread that wants to look at the shard.
    Visit(Box<dyn FnOnce(&crate::Shard) + Send>),
    Stop,
}

/// Says where an answer goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub caller: Caller,
    /// Never the same twice on one connection.
    pub request: u64,
    pub part: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Caller {
    pub shard: ShardId,
    pub connection: ConnectionId,
}

pub(crate) enum Ask {
    Append(Append),
    /// Replaces any watch that the caller has on the partition.
    Read(Read),
    /// Not answered.
    Unwatch,
    Find(Find),
    /// From another replica. Any replica answers, not only the leader.
    Repair(RepairRequest),
    /// What was read from this offset was bad, so it is to be verified. Not answered.
    Distrust(Offset),
}

pub(crate) struct Append {
    pub batch: Batch,
    pub waits_for_isr: bool,
    pub deadline_ms: Millis,
    /// The connection's shard refused an earlier batch of this producer, with this code.
    pub behind_refusal: Option<ErrorCode>,
    /// A transactional batch has one.
    pub claim: Option<Box<Claim>>,
}

/// The transaction that a batch is said to be part of.
pub(crate) struct Claim {
    pub id: Arc<str>,
    /// Once the coordinator has confirmed it.
    pub serial: Option<u64>,
}

impl Append {
    /// Of a batch that the broker has made itself.
    pub fn replicated(batch: Batch, deadline_ms: Millis) -> Self {
        Self { batch, waits_for_isr: true, deadline_ms, behind_refusal: None, claim: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Read {
    pub position: Position,
    pub follower: Option<(NodeId, BrokerEpoch)>,
    /// A consumer that a follower may serve, and the follower to send it to if this is the leader.
    pub takes_follower: bool,
    pub nearest: Option<NodeId>,
    /// It stops at the last stable offset, and is told which transactions were aborted.
    pub is_stable: bool,
    pub max_bytes: usize,
    pub at_least_one: bool,
    /// With fewer bytes than this to give, the owner answers anew whenever there is news.
    pub watch_below: usize,
}

/// Where a reader stands in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub offset: Offset,
    /// Of the batch before `offset`.
    pub last_epoch: LeaderEpoch,
    pub leader_epoch: LeaderEpoch,
    /// A follower's own.
    pub log_start: Offset,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Find {
    pub leader_epoch: LeaderEpoch,
    pub target: Target,
    /// The last stable offset stands in for the high watermark.
    pub is_stable: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    Start,
    HighWatermark,
    LogEnd,
    /// The first record that late, from an offset on.
    Time(i64, Offset),
    /// The first record with the greatest timestamp, from an offset on.
    MaxTime(Offset),
    EndOfEpoch(LeaderEpoch),
    /// Deletes the records below the offset, or below the high watermark, by the deadline.
    NewStart(Option<Offset>, Millis),
    /// Of any replica, leader or not.
    Size,
    /// Likewise.
    Producers,
    /// Only the leadership is checked.
    Nothing,
}

pub(crate) enum Answer {
    Appended(Result<Appended, ApiError>),
    Read(Fetched),
    Found(Found),
    Coordinated(Box<penstock_coordinator::Reply>),
    Repair(Box<RepairResponse>),
}

pub(crate) type Found = Result<Fact, ErrorCode>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ProducerState {
    pub holder: ProducerIdAndEpoch,
    pub last_sequence: i32,
    pub last_ms: i64,
    pub coordinator_epoch: i32,
    pub open: Option<Open>,
}

#[derive(Clone, Debug)]
pub(crate) enum Fact {
    NoMatch,
    Producers(Vec<ProducerState>),
    At(TimestampAndOffset),
    /// `log_dir` is a place in the settings' list.
    Stored {
        log_dir: usize,
        bytes: u64,
        lag: i64,
        damaged: Vec<Range<Offset>>,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Appended {
    pub base_offset: Offset,
    pub log_append_time: i64,
    pub log_start: Offset,
    pub passage: Passage,
}

#[derive(Clone, Debug)]
pub(crate) struct Fetched {
    pub state: PartitionState,
    pub slice: Slice,
    pub is_watched: bool,
    /// How long a helper took to bring the slice into the cache.
    pub cold_us: u32,
}

impl From<PartitionState> for Fetched {
    fn from(state: PartitionState) -> Self {
        Self { state, slice: Slice::default(), is_watched: false, cold_us: 0 }
    }
}

impl Fetched {
    pub fn error(code: ErrorCode) -> Self {
        PartitionState::error(code).into()
    }
}

/// What a new view changes for one shard.
pub(crate) enum Change {
    /// Unless the directory was found to be this replica's, whatever has its name is set aside.
    Add {
        id: PartitionId,
        dir: Arc<Path>,
        is_found: bool,
    },
    Update(PartitionId),
    /// Unless the replica is known to be unwanted, its records are kept.
    Remove {
        id: PartitionId,
        is_unwanted: bool,
    },
    /// A directory found at start that no replica takes. Unless it is known to be unwanted, its
    /// records are kept.
    Stray {
        dir: Arc<Path>,
        is_unwanted: bool,
    },
    /// What an earlier run meant to remove.
    Trash(PathBuf),
}

/// Who is waiting for the controller's reply.
pub(crate) enum Asker {
    Client(Ticket),
    /// Each with the partition epoch that its change was proposed against.
    Leaders(Vec<(PartitionId, i32)>),
    Nobody,
}

/// What the control thread finds in its mailbox.
pub struct ToControl(pub(crate) ShardId, pub(crate) Report);

pub(crate) enum Report {
    Request {
        asker: Asker,
        request: Request,
        timeout_ms: Millis,
    },
    LogEnds(u64, Vec<(PartitionId, Option<LogEnd>)>),
    Pong(u64),
    /// The name of this directory may now be given to another shard.
    Released(Arc<Path>),
    Stopped {
        is_clean: bool,
    },
    Fatal(String),
}

pub(crate) enum Work {
    Replica(Slot, Finished),
    /// The directory's name is free. What it held is at the path, to be removed after the delay.
    Retired(Arc<Path>, Option<(PathBuf, Millis)>),
    Admitted(Ticket, Vec<Admitted>),
    Replayed(Ticket, Replayed),
    Resume(Ticket, crate::api::Resumption),
    Stopped {
        is_clean: bool,
    },
    Nothing,
}
