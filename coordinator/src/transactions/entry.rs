//! The stored state of one transactional id: its producer, and its current transaction.

use penstock_core::ErrorCode::InvalidTxnState;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, Now, PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use super::{Description, ProducerIdAndEpoch};
use crate::Partitions;

/// Every state that Kafka's tools know, starting with the six that Penstock uses.
pub const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareAbort",
    "PrepareCommit",
    "CompleteAbort",
    "CompleteCommit",
    "Dead",
    "PrepareEpochFence",
];
const LAST_EPOCH: i16 = ProducerIdAndEpoch::LAST_EPOCH;
/// The memory of an entry apart from its id, of an open transaction apart from its partitions, and
/// of each partition with its marker, apart from the marker's copy of the id.
const ENTRY_BYTES: usize = 320;
const OPEN_BYTES: usize = 512;
const PARTITION_BYTES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct TxnMetadata {
    pub id_and_epoch: ProducerIdAndEpoch,
    bumped_by: BumpedBy,
    pub timeout_ms: i32,
    pub state: State,
    /// The serial of the latest transaction.
    pub serial: u64,
    pub started_ms: Option<i64>,
    pub partitions: Partitions,
    pub metadata_index: u64,
    pub updated_ms: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum State {
    #[default]
    Empty,
    Ongoing,
    /// PrepareCommit if true and PrepareAbort if false. The markers are being written.
    Prepare(bool),
    Complete(bool),
}

/// What caused the current epoch. The first two variants are stored as release 0.1.0's `Option`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum BumpedBy {
    /// A new producer, or at feature level 1 a timeout.
    #[default]
    Other,
    /// The producer's own InitProducerId or EndTxn. A retry of that request gets the same epoch.
    Producer(ProducerIdAndEpoch),
    /// A timeout. A producer of transactions v2 gets the epoch when it aborts. Needs level 2.
    Timeout,
}

fn fenced(ProducerIdAndEpoch { producer, epoch }: ProducerIdAndEpoch) -> ApiError {
    ErrorCode::ProducerFenced
        .because(format!("epoch {epoch} of producer {producer} has been fenced"))
}

pub(super) fn unknown(id_and_epoch: ProducerIdAndEpoch) -> ApiError {
    let cause = format!("producer {} does not have this transactional id", id_and_epoch.producer);
    ErrorCode::InvalidProducerIdMapping.because(cause)
}

pub(super) fn busy() -> ApiError {
    ErrorCode::ConcurrentTransactions
        .because("the last transaction's markers are still being written")
}

impl TxnMetadata {
    pub fn new(producer: ProducerId, timeout_ms: i32) -> Self {
        let id_and_epoch = ProducerIdAndEpoch { producer, epoch: 0 };
        Self { id_and_epoch, timeout_ms, ..Self::default() }
    }

    fn bytes_with(id: &str, partitions: usize) -> usize {
        let open = if partitions == 0 { 0 } else { OPEN_BYTES };
        ENTRY_BYTES + id.len() + open + partitions * (PARTITION_BYTES + id.len())
    }

    /// The memory that the entry counts as.
    pub fn bytes(&self, id: &str) -> usize {
        Self::bytes_with(id, self.partitions.len())
    }

    /// The memory that adding these partitions would take.
    pub fn growth(&self, id: &str, partitions: &Partitions) -> usize {
        let added = partitions.difference(&self.partitions).count();
        Self::bytes_with(id, self.partitions.len() + added) - self.bytes(id)
    }

    pub fn state_name(&self) -> &'static str {
        STATES[match self.state {
            State::Empty => 0,
            State::Ongoing => 1,
            State::Prepare(commits) => 2 + usize::from(commits),
            State::Complete(commits) => 4 + usize::from(commits),
        }]
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Empty | State::Complete(_))
    }

    fn check(&self, id_and_epoch: ProducerIdAndEpoch) -> Result<(), ApiError> {
        match id_and_epoch {
            _ if id_and_epoch == self.id_and_epoch && id_and_epoch.epoch <= LAST_EPOCH => Ok(()),
            _ if id_and_epoch.producer == self.id_and_epoch.producer => Err(fenced(id_and_epoch)),
            _ => Err(unknown(id_and_epoch)),
        }
    }

    /// Handles InitProducerId. An open transaction is aborted first, and the producer must retry.
    pub fn init(
        &mut self,
        timeout_ms: i32,
        requester: Option<ProducerIdAndEpoch>,
        fresh: ProducerId,
    ) -> Result<ProducerIdAndEpoch, ApiError> {
        let bumped_by = requester.map_or(BumpedBy::Other, BumpedBy::Producer);
        let is_repeat = requester.is_some() && bumped_by == self.bumped_by;
        if let Some(requester) = requester.filter(|_| !is_repeat) {
            self.check(requester).map_err(|_| fenced(requester))?;
        }
        match self.state {
            State::Prepare(_) => Err(busy()),
            _ if is_repeat && self.id_and_epoch.epoch <= LAST_EPOCH => Ok(self.id_and_epoch),
            State::Ongoing => {
                self.fence(bumped_by);
                Err(busy())
            }
            State::Empty | State::Complete(_) => {
                self.id_and_epoch = match self.id_and_epoch.epoch {
                    LAST_EPOCH.. => ProducerIdAndEpoch { producer: fresh, epoch: 0 },
                    epoch => ProducerIdAndEpoch { epoch: epoch + 1, ..self.id_and_epoch },
                };
                (self.bumped_by, self.timeout_ms) = (bumped_by, timeout_ms);
                (self.state, self.started_ms) = (State::Empty, None);
                Ok(self.id_and_epoch)
            }
        }
    }

    /// Aborts the open transaction in a new epoch, whose markers fence the old epoch.
    pub fn fence(&mut self, bumped_by: BumpedBy) {
        self.id_and_epoch.epoch += 1;
        (self.state, self.bumped_by) = (State::Prepare(false), bumped_by);
    }

    pub fn add(
        &mut self,
        id_and_epoch: ProducerIdAndEpoch,
        partitions: &Partitions,
        now: Now,
        metadata_index: u64,
    ) -> Result<(), ApiError> {
        self.check(id_and_epoch)?;
        match self.state {
            State::Prepare(_) => return Err(busy()),
            State::Ongoing if partitions.is_subset(&self.partitions) => return Ok(()),
            State::Ongoing => {}
            State::Empty | State::Complete(_) => {
                // The clock is a floor, so serials rise even if an unclean election lost the last.
                self.serial = (self.serial + 1).max(now.wall_ms.max(0) as u64 * 1000);
                (self.state, self.started_ms) = (State::Ongoing, Some(now.wall_ms));
            }
        }
        self.partitions.extend(partitions);
        self.metadata_index = self.metadata_index.max(metadata_index);
        Ok(())
    }

    pub fn end(&mut self, id_and_epoch: ProducerIdAndEpoch, commits: bool) -> Result<(), ApiError> {
        self.check(id_and_epoch)?;
        match self.state {
            State::Ongoing => self.state = State::Prepare(commits),
            State::Prepare(decision) | State::Complete(decision) if decision == commits => {}
            _ => return Err(self.cannot_end()),
        }
        Ok(())
    }

    fn cannot_end(&self) -> ApiError {
        let state = self.state_name();
        InvalidTxnState
            .because(format!("the transaction cannot be committed or aborted in state {state}"))
    }

    /// Handles an EndTxn of transactions v2, and returns the producer's next id and epoch. The
    /// markers carry the bumped epoch. An abort needs no open transaction, since the producer cannot
    /// know whether a write that failed has opened one.
    pub fn end_and_bump(
        &mut self,
        by: ProducerIdAndEpoch,
        commits: bool,
        fresh: Option<ProducerId>,
    ) -> Result<ProducerIdAndEpoch, ApiError> {
        let ProducerIdAndEpoch { producer, epoch } = self.id_and_epoch;
        let is_bumped = match self.bumped_by {
            BumpedBy::Other => false,
            BumpedBy::Producer(requester) => requester == by,
            BumpedBy::Timeout => by == ProducerIdAndEpoch { producer, epoch: epoch - 1 },
        };
        match self.state {
            State::Prepare(decision) | State::Complete(decision) if is_bumped => {
                match (decision, commits) {
                    // The commit came after a timeout. Kafka Streams survives only this error.
                    (false, true) => return Err(fenced(by)),
                    (true, false) => return Err(self.cannot_end()),
                    _ => {}
                }
            }
            state => {
                self.check(by)?;
                // A retry of a commit that was served without a bump, at feature level 1.
                let is_retry = state == State::Complete(true) && self.bumped_by == BumpedBy::Other;
                match state {
                    State::Prepare(_) => return Err(busy()),
                    State::Empty | State::Complete(_) if commits && !is_retry => {
                        return Err(self.cannot_end());
                    }
                    _ => self.state = State::Prepare(commits),
                }
                self.id_and_epoch.epoch += i16::from(!is_removed(Rule::EpochBump));
            }
        }
        self.bumped_by = BumpedBy::Producer(by);
        if self.id_and_epoch.epoch > LAST_EPOCH {
            // The markers need the old producer id, so the new one waits until they are written.
            let producer = fresh.filter(|_| self.is_idle()).ok_or_else(busy)?;
            self.id_and_epoch = ProducerIdAndEpoch { producer, epoch: 0 };
        }
        Ok(self.id_and_epoch)
    }

    pub fn verify(&self, by: ProducerIdAndEpoch, partition: PartitionId) -> Result<u64, ApiError> {
        self.check(by)?;
        match self.state {
            State::Ongoing if self.partitions.contains(&partition) => Ok(self.serial),
            State::Prepare(_) => Err(busy()),
            _ => Err(InvalidTxnState.because("the partition is not in an open transaction")),
        }
    }

    pub fn describe(&self) -> Description {
        let Self { id_and_epoch, timeout_ms, started_ms, .. } = *self;
        let (state, partitions) = (self.state_name(), self.partitions.clone());
        Description { id_and_epoch, state, timeout_ms, started_ms, partitions }
    }
}
