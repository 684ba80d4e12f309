//! The group coordinator's requests and responses that concern share groups (KIP-932).

use std::collections::BTreeSet;
use std::ops::Range;

use penstock_core::{LeaderEpoch, Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub enum Request {
    /// ShareGroupHeartbeat, which is answered as a heartbeat of the consumer protocol is.
    Heartbeat(Box<Heartbeat>),
    /// DescribeShareGroupOffsets, answered by [`Response::Offsets`].
    DescribeOffsets,
    /// AlterShareGroupOffsets, answered with each partition's error.
    AlterOffsets(Vec<(PartitionId, Offset)>),
    /// DeleteShareGroupOffsets, answered with each topic's error.
    DeleteOffsets(Vec<TopicId>),
    /// A request of a partition's leader.
    State(PartitionId, StateRequest),
}

/// What a partition's leader sends to a share group's coordinator, and so an inter-node format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StateRequest {
    /// Begins a new state epoch, which fences every earlier reader. Answered by [`Response::State`].
    Read(LeaderEpoch),
    /// Replaces the state, unless the state epoch has had a later version.
    Write { state_epoch: StateEpoch, version: u64, state: ShareState },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    /// The state is `None` until a leader has applied `share.auto.offset.reset`.
    State(StateEpoch, Option<ShareState>),
    Offsets(Vec<(PartitionId, Progress)>),
}

/// A random number that stands for one reader of a share partition's state.
pub type StateEpoch = u64;

/// A heartbeat of a share group's member. A field that is `None` is unchanged.
#[derive(Clone, Debug, Default)]
pub struct Heartbeat {
    pub member: String,
    pub epoch: i32,
    pub client_id: String,
    pub client_host: String,
    pub rack: Option<String>,
    pub topics: Option<BTreeSet<String>>,
}

/// What outlasts a leader of one share partition, and so a stored format. It holds no locks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareState {
    /// The epoch of the leader that wrote the state, or none if an operator did.
    pub leader_epoch: LeaderEpoch,
    /// No record from this offset on has been delivered.
    pub end: Offset,
    /// The records below `end` that are not done with, in order, with their delivery counts.
    pub in_flight: Vec<(Range<Offset>, i16)>,
}

/// How far a share group has got in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub leader_epoch: LeaderEpoch,
    /// The group is done with every record below this offset.
    pub start: Offset,
    /// How many records above `start` the group is done with.
    pub completed: i64,
}

impl ShareState {
    pub fn starting_at(offset: Offset) -> Self {
        Self { leader_epoch: LeaderEpoch::NONE, end: offset, in_flight: Vec::new() }
    }

    pub fn progress(&self) -> Progress {
        let start = self.in_flight.first().map_or(self.end, |(offsets, _)| offsets.start);
        let sizes = self.in_flight.iter().map(|(offsets, _)| offsets.end - offsets.start);
        let completed = sizes.fold(self.end - start, i64::saturating_sub);
        Progress { leader_epoch: self.leader_epoch, start, completed }
    }
}
