//! The stored state of a share group's partitions. A partition's leader reads the state once, and
//! then replaces it before it answers an acknowledgement or delivers a record.

use std::collections::BTreeMap;

use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::request::share::{Response, ShareState, StateEpoch};
use crate::{Context, MAX_STORED_BYTES, Record, api_error, work};

/// The memory of a partition's state apart from its ranges, and of each range.
const PARTITION_BYTES: usize = 192;
const RANGE_BYTES: usize = 24;

#[derive(Default)]
pub(crate) struct States {
    by_partition: BTreeMap<PartitionId, Stored>,
    bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    /// The latest leader that has read the state.
    leader_epoch: LeaderEpoch,
    state_epoch: StateEpoch,
    /// The version of the last write in this state epoch.
    version: u64,
    state: Option<ShareState>,
}

impl Stored {
    fn bytes(&self) -> usize {
        PARTITION_BYTES + self.state.as_ref().map_or(0, |it| it.in_flight.len() * RANGE_BYTES)
    }
}

impl States {
    pub fn is_empty(&self) -> bool {
        self.by_partition.is_empty()
    }

    /// The memory that the states count as. That includes the group's name, which each one's
    /// tombstone will have.
    pub fn bytes(&self, group: &str) -> usize {
        self.bytes + self.by_partition.len() * group.len()
    }

    pub fn set(&mut self, id: PartitionId, stored: Option<Stored>) {
        self.bytes += stored.as_ref().map_or(0, Stored::bytes);
        let old = match stored {
            Some(stored) => self.by_partition.insert(id, stored),
            None => self.by_partition.remove(&id),
        };
        self.bytes -= old.as_ref().map_or(0, Stored::bytes);
    }

    fn store(&mut self, id: PartitionId, stored: Option<Stored>, ctx: &mut Context) {
        ctx.effects.records.push(Record::share_partition(ctx.group, id, stored.as_ref()));
        self.set(id, stored);
    }

    /// Fails if there is no memory for those of the partitions that are new.
    fn admit(
        &self,
        ids: impl Iterator<Item = PartitionId>,
        ctx: &mut Context,
    ) -> Result<(), ApiError> {
        let new = ids.filter(|id| !self.by_partition.contains_key(id)).count();
        let growth = new * (PARTITION_BYTES + ctx.group.len());
        let held = (!self.is_empty()).then_some(self.bytes(ctx.group));
        ctx.offset_memory.admit(growth, held, ErrorCode::InvalidCommitOffsetSize)
    }

    fn leader_epoch(&self, id: PartitionId) -> LeaderEpoch {
        self.by_partition.get(&id).map_or(LeaderEpoch::NONE, |stored| stored.leader_epoch)
    }

    fn begin_epoch(
        &mut self,
        id: PartitionId,
        leader_epoch: LeaderEpoch,
        state: Option<ShareState>,
        ctx: &mut Context,
    ) -> StateEpoch {
        let state_epoch = ctx.rng.u64(..);
        self.store(id, Some(Stored { leader_epoch, state_epoch, version: 0, state }), ctx);
        state_epoch
    }

    /// A read is a write too, so a coordinator that has been replaced answers none.
    pub fn read(
        &mut self,
        id: PartitionId,
        leader_epoch: LeaderEpoch,
        ctx: &mut Context,
    ) -> Result<Response, ApiError> {
        let known = ctx.image.partition(id).ok_or(api_error(ErrorCode::UnknownTopicOrPartition))?;
        if leader_epoch < self.leader_epoch(id).max(known.1.leader_epoch) {
            return Err(api_error(ErrorCode::FencedLeaderEpoch));
        }
        self.admit([id].into_iter(), ctx)?;
        let state = self.by_partition.get(&id).and_then(|stored| stored.state.clone());
        Ok(Response::State(self.begin_epoch(id, leader_epoch, state.clone(), ctx), state))
    }

    pub fn write(
        &mut self,
        id: PartitionId,
        state_epoch: StateEpoch,
        version: u64,
        state: ShareState,
        ctx: &mut Context,
    ) -> Result<(), ApiError> {
        let is_current = |it: &&Stored| it.state_epoch == state_epoch && it.version < version;
        let old =
            self.by_partition.get(&id).filter(|it| is_current(it) || is_removed(Rule::StateEpoch));
        let old = old.ok_or(api_error(ErrorCode::FencedStateEpoch))?;
        self.store(id, Some(Stored { version, state: Some(state), ..*old }), ctx);
        Ok(())
    }

    pub fn describe(&self, ctx: &mut Context) -> Response {
        ctx.effects.work += work::for_bytes(self.bytes);
        let progress =
            |(id, it): (&PartitionId, &Stored)| Some((*id, it.state.as_ref()?.progress()));
        Response::Offsets(self.by_partition.iter().filter_map(progress).collect())
    }

    /// Sets start offsets, and returns each one's error. An offset of -1 leaves the start to
    /// `share.auto.offset.reset`.
    pub fn alter(
        &mut self,
        offsets: Vec<(PartitionId, Offset)>,
        ctx: &mut Context,
    ) -> Result<Vec<Option<ErrorCode>>, ApiError> {
        if offsets.len() * (ctx.group.len() + size_of::<PartitionId>()) > MAX_STORED_BYTES {
            let cause = "the offsets take more than 16 MiB, with the group's name for each";
            return Err(ErrorCode::InvalidCommitOffsetSize.because(cause));
        }
        self.admit(offsets.iter().map(|(id, _)| *id), ctx)?;
        let alter = |(id, offset)| match ctx.image.partition(id) {
            None => Some(ErrorCode::UnknownTopicOrPartition),
            Some(_) if offset < Offset::NONE => Some(ErrorCode::InvalidRequest),
            Some(_) => {
                let state = (offset > Offset::NONE).then(|| ShareState::starting_at(offset));
                self.begin_epoch(id, self.leader_epoch(id), state, ctx);
                None
            }
        };
        Ok(offsets.into_iter().map(alter).collect())
    }

    /// Returns an error if the group has no offset in the topic.
    pub fn delete_topic(&mut self, topic: TopicId, ctx: &mut Context) -> Option<ErrorCode> {
        let [first, last] = [0, i32::MAX].map(|index| PartitionId { topic, index });
        let ids = Vec::from_iter(self.by_partition.range(first..=last).map(|(id, _)| *id));
        ids.iter().for_each(|id| self.store(*id, None, ctx));
        ids.is_empty().then_some(ErrorCode::UnknownTopicOrPartition)
    }

    pub fn delete_where(&mut self, goes: impl Fn(&PartitionId) -> bool, ctx: &mut Context) {
        ctx.effects.work += work::for_scan(4 * self.by_partition.len());
        let ids = Vec::from_iter(self.by_partition.keys().copied().filter(goes));
        ids.into_iter().for_each(|id| self.store(id, None, ctx));
    }
}
