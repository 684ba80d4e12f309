//! Requests to the shard that owns a partition, and their responses.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use penstock_coordinator::share::ShareMember;
use penstock_coordinator::transactions::ProducerIdAndEpoch;
use penstock_core::batch::Batch;
use penstock_core::link_messages::LinkedLogReport;
use penstock_core::tag_values::RemoteLogReport;
use penstock_core::{BrokerEpoch, ErrorCode, LeaderEpoch, Millis, NodeId, Offset};
use penstock_protocol::fetch_response::PartitionState;
use penstock_replication::{FetchPosition, RepairRequest, RepairResponse};
use penstock_storage::log::{History, Slice, TimestampAndOffset};
use penstock_storage::transactions::OpenTxn;

use super::ShareRequest;
use crate::metrics::AppendTimings;
use crate::node::ConnectionNumber;

pub(crate) enum PartitionRequest {
    Append(Append),
    /// A read replaces any watch that its sender has on the partition.
    Read(Read),
    /// Ends the sender's watch, and gets no response.
    Unwatch,
    Share(Arc<ShareMember>, ShareRequest),
    Offset(OffsetQuery),
    /// Deletes the records below an offset, or below the high watermark if none is given.
    DeleteRecords {
        offset: Option<Offset>,
        deadline_ms: Millis,
    },
    /// The log's size and damage, for DescribeLogDirs. Followers answer too.
    DescribeLog,
    AlterLogDir(AlterLogDir),
    /// The state of each producer, for DescribeProducers. Followers answer too.
    DescribeProducers,
    /// Asks the leader of this epoch for what its log knows from below an offset.
    History(LeaderEpoch, Offset),
    /// Another replica's request about damage or compaction. Followers answer too.
    Repair(RepairRequest),
    /// What was read from this offset was bad, so its segment must be verified again. This gets no
    /// response.
    Reverify(Offset),
}

/// Asks a replica to move to a log directory, or to stay if it is there already.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AlterLogDir {
    /// An index into `log.dirs`.
    pub log_dir: usize,
    /// Whether that directory is cordoned, so that no new move to it may start.
    pub is_cordoned: bool,
    /// The move's own throttle, in bytes a second.
    pub throttle: Option<NonZeroU64>,
}

pub(crate) struct Append {
    pub batch: Batch,
    /// True under `acks=all`.
    pub waits_for_isr: bool,
    /// When the wait for the high watermark fails. An append without a deadline is written even
    /// below the minimum ISR, and waits until it commits or the leadership ends.
    pub deadline_ms: Option<Millis>,
    /// Set if the connection's shard rejected an earlier batch of this producer, to that error code.
    pub earlier_rejection: Option<ErrorCode>,
    /// Set for a transactional batch.
    pub verification: Option<Box<TxnVerification>>,
    /// True for a batch or an operator's marker of transactions v2. Such a batch adds its partition
    /// to the transaction, and such a marker must bump the epoch.
    pub is_txn_v2: bool,
}

/// The transaction that a batch claims to be part of.
pub(crate) struct TxnVerification {
    pub id: Arc<str>,
    /// The transaction's serial, once its coordinator has confirmed that it includes the partition.
    pub serial: Option<u64>,
}

impl Append {
    /// An append under `acks=all` of a batch that the broker has made itself.
    pub fn acks_all(batch: Batch, deadline_ms: Option<Millis>) -> Self {
        Self {
            batch,
            waits_for_isr: true,
            deadline_ms,
            earlier_rejection: None,
            verification: None,
            is_txn_v2: false,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Appended {
    pub base_offset: Offset,
    pub log_append_time: i64,
    pub log_start: Offset,
    pub timings: AppendTimings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IsolationLevel {
    ReadUncommitted,
    /// The reader stops at the last stable offset, and is told which transactions were aborted.
    ReadCommitted,
}

impl IsolationLevel {
    /// Reads a request's field. Only a consumer can ask for `read_committed`.
    pub fn of(field: i8, is_consumer: bool) -> Self {
        if field == 1 && is_consumer { Self::ReadCommitted } else { Self::ReadUncommitted }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Read {
    /// Tells a log's readers apart, whichever shard they are on. It is 0 for the broker's own reads.
    pub reader: ConnectionNumber,
    pub position: FetchPosition,
    /// Set if the reader is a follower.
    pub follower: Option<(NodeId, BrokerEpoch)>,
    /// True for a consumer that may fetch from a follower (KIP-392).
    pub may_use_follower: bool,
    /// The follower in that consumer's rack, which a leader sends the consumer to.
    pub nearest: Option<NodeId>,
    pub isolation: IsolationLevel,
    pub max_bytes: usize,
    /// Whether the first batch is returned even if it exceeds `max_bytes`.
    pub at_least_one: bool,
    /// If the read finds fewer bytes than this, the owner keeps it as a watch, and responds again
    /// whenever the partition changes.
    pub watch_below: usize,
    /// True for a follower's fetch session, which can go on without a read that has to wait.
    pub may_defer: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Fetched {
    pub state: PartitionState,
    pub slice: Slice,
    pub is_watched: bool,
    /// The read waits for its log or for the disk, and will be answered by its watch. The other
    /// fields mean nothing.
    pub is_deferred: bool,
    /// How long a worker thread took to bring the slice into the page cache.
    pub cold_us: u32,
}

impl From<PartitionState> for Fetched {
    fn from(state: PartitionState) -> Self {
        Self { state, slice: Slice::default(), is_watched: false, is_deferred: false, cold_us: 0 }
    }
}

impl Fetched {
    pub fn error(code: ErrorCode) -> Self {
        PartitionState::error(code).into()
    }
}

/// A look-up of an offset, which only the leader answers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OffsetQuery {
    pub leader_epoch: LeaderEpoch,
    pub spec: OffsetSpec,
    pub isolation: IsolationLevel,
}

impl OffsetQuery {
    pub fn uncommitted(leader_epoch: LeaderEpoch, spec: OffsetSpec) -> Self {
        Self { leader_epoch, spec, isolation: IsolationLevel::ReadUncommitted }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum OffsetSpec {
    Earliest,
    /// The high watermark, or the last stable offset under `read_committed`.
    Latest,
    LogEnd,
    /// The first record with at least this timestamp, searched for from an offset on.
    Timestamp(i64, Offset),
    /// The first record with the greatest timestamp, searched for from an offset on.
    MaxTimestamp(Offset),
    EndOfEpoch(LeaderEpoch),
    /// The first offset on the leader's disk.
    EarliestLocal,
    /// The last offset in the bucket.
    LatestTiered,
    /// The first offset that has yet to be uploaded.
    EarliestPendingUpload,
}

/// The response to any request but an append or a read.
pub(crate) type QueryOutcome = Result<QueryResult, ErrorCode>;

#[derive(Clone, Debug)]
pub(crate) enum QueryResult {
    Done,
    NoMatch,
    Offset(TimestampAndOffset),
    Producers(Vec<ProducerState>),
    /// `log_dir` is an index into `log.dirs`.
    Log {
        log_dir: usize,
        bytes: u64,
        lag: i64,
        damaged: Vec<Range<Offset>>,
        future: Option<FutureLog>,
        /// Why a follower cannot fetch from its leader.
        fetch_failure: Option<String>,
        remote: Option<RemoteLogReport>,
        link: Option<Box<LinkedLogReport>>,
    },
    Repair(Box<RepairResponse>),
    History(Box<History>),
}

/// The copy of a replica that is moving to the log directory with this index.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FutureLog {
    pub log_dir: usize,
    pub bytes: u64,
    pub lag: i64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ProducerState {
    pub id: ProducerIdAndEpoch,
    pub last_sequence: i32,
    pub last_ms: i64,
    pub coordinator_epoch: i32,
    pub open: Option<OpenTxn>,
}
