//! Everything that passes between a node's threads, and between the parts of one shard.

mod job;
mod moves;
mod partition;
mod rpc;
mod share;

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_controller::{LogEnd, Outcome, Request, Response};
use penstock_coordinator::transactions;
use penstock_core::{ApiError, ErrorCode, Millis, PartitionId};
use penstock_protocol::ConnectionId;

use crate::load::LoadReport;
use crate::node::ConnectionNumber;
use crate::view::{ShardId, View};
pub use job::Pool;
pub(crate) use job::{JobResult, RemoteJobResult, Removal, ReplicaJobResult};
pub(crate) use moves::{Move, MoveMessage};
pub(crate) use partition::*;
pub(crate) use rpc::{Rpc, RpcOutcome, RpcResponse};
pub(crate) use share::{Acquire, ShareRequest, ShareResponse};

slotmap::new_key_type! {
    /// A replica's key in its shard's table.
    pub struct Slot;
}

/// What a shard finds in its mailbox. Drivers carry it, and cannot look inside.
pub struct Message(pub(crate) ShardMessage);

pub(crate) enum ShardMessage {
    /// A request to the shard that owns a partition.
    Partition(ReplyTo, PartitionId, PartitionRequest),
    /// A request to the shard that owns the partition in which a group or a transactional id is
    /// stored. The serial is that of the client's connection, or 0 if a broker asks.
    Coordinator(ReplyTo, PartitionId, Box<CoordinatorRequest>, ConnectionNumber),
    Response(ReplyTo, ShardResponse),
    /// A request that has come by way of the partition's last owner.
    Forwarded(ReplyTo, PartitionId, PartitionRequest),
    Move(MoveMessage),
    /// The result of the shard's job with this number.
    JobDone(u64, Box<JobResult>),
    /// The log directory with this index has begun or ceased to hang.
    DirHealth(usize),
    View(Arc<View>, Vec<ReplicaChange>),
    /// The controller has answered ISR changes, which were proposed against these partition epochs.
    IsrAnswered(Vec<(PartitionId, i32)>),
    QueryLogEnds(u64, Vec<PartitionId>),
    /// The shard answers a ping once it has handled every earlier message.
    Ping(u64),
    Stop,
}

/// Where a response goes, and which request it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReplyTo {
    pub address: Address,
    /// The recipient's own number for the request, and for one part of that request.
    pub request: u64,
    pub part: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    pub shard: ShardId,
    pub recipient: Recipient,
}

/// The part of a shard that awaits a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Recipient {
    Connection(ConnectionId),
    Coordinator,
    /// The server of an RPC that came on this connection, or from this shard itself.
    Rpc(Option<ConnectionId>),
    /// A leader that is verifying a transaction. The request's number is the producer id.
    Verification(Slot),
    /// A replica that has asked another replica about damage or compaction.
    Repair(Slot),
    /// A follower that has asked its leader for the history below its new start.
    History(Slot),
    /// The share partition with this key in a replica.
    SharePartition(Slot, u32),
    /// The shard's fetchers for cluster links.
    LinkFetchers,
    /// The survey of a link that has the request's number.
    LinkSurvey,
    Nobody,
}

pub(crate) enum ShardResponse {
    Appended(Result<Appended, ApiError>),
    Fetched(Fetched),
    Query(QueryOutcome),
    Share(PartitionId, ShareResponse),
    Coordinator(Box<penstock_coordinator::Reply>),
    Controller(Box<Outcome<Response>>),
    /// The outcome of the RPC with this number.
    Rpc(u64, RpcOutcome),
    /// What a job on a worker thread returned. The recipient knows the type.
    Job(Box<dyn Any + Send>),
}

impl ShardResponse {
    pub fn query_error(code: ErrorCode) -> Self {
        Self::Query(Err(code))
    }
}

/// A request to a coordinator, with the group or the transactional id that it is for.
pub(crate) enum CoordinatorRequest {
    Group(String, penstock_coordinator::Request),
    Transaction(String, transactions::Request),
}

/// What a new view changes in one shard's replicas.
pub(crate) enum ReplicaChange {
    /// Unless `dir` was found at start to be this replica's, any directory of that name is set aside.
    Add {
        id: PartitionId,
        dir: Arc<Path>,
        is_found: bool,
    },
    Update(PartitionId),
    /// The replica's records are kept, unless they are known to be unwanted.
    Remove {
        id: PartitionId,
        is_unwanted: bool,
    },
    /// A directory found at start belongs to no replica. Its records are kept, unless they are known
    /// to be unwanted.
    Stray {
        dir: Arc<Path>,
        is_unwanted: bool,
    },
    /// An earlier run had begun to move this replica to another log directory.
    Resume(PartitionId, AlterLogDir),
    /// An earlier run meant to remove this directory.
    Trash(PathBuf),
}

/// What the control thread finds in its mailbox. Drivers carry it, and cannot look inside.
pub struct ToControl(pub(crate) ShardId, pub(crate) ControlMessage);

pub(crate) enum ControlMessage {
    Request {
        reply_to: ControllerReplyTo,
        request: Request,
        timeout_ms: Millis,
    },
    LogEnds(u64, Vec<(PartitionId, Option<LogEnd>)>),
    Pong(u64),
    Load(LoadReport),
    /// This replica has reached the shard that it was moving to.
    Arrived(PartitionId),
    /// Every shard now sends this partition's requests straight to its new owner.
    Moved(PartitionId),
    /// This replica has moved from the first directory to the second.
    Switched(PartitionId, Arc<Path>, Arc<Path>),
    /// The name of this directory may now be given to another shard.
    Released(Arc<Path>),
    Stopped {
        is_clean: bool,
    },
    Fatal(String),
}

/// Who waits for the controller's response.
pub(crate) enum ControllerReplyTo {
    Client(ReplyTo),
    /// Partition leaders, each with the partition epoch that its ISR change was proposed against.
    Leaders(Vec<(PartitionId, i32)>),
    Nobody,
}
