//! Share groups (KIP-932), whose members take records from the same partitions. The coordinator keeps
//! a group's members and stores its [`states`]. Each partition's leader keeps a [`SharePartition`].

mod members;
mod partition;
mod states;

use penstock_core::metadata::FeatureLevel;
use penstock_core::{ApiError, ErrorCode, PartitionId};

pub use crate::request::share::*;
use crate::{Context, Request as GroupRequest, Response as GroupResponse};
pub(crate) use members::{Member, Members, StoredGroup};
pub use partition::{
    AcknowledgeType, Acknowledgements, AcquiredRecords, RecordLimit, ShareCounts, ShareMember,
    SharePartition, record_count,
};
use states::States;
pub(crate) use states::Stored;

#[derive(Default)]
pub(crate) struct ShareGroup {
    pub members: Members,
    pub states: States,
}

/// A change to a share group that is replayed from the log. `None` is a tombstone.
pub(crate) enum Change {
    Group(Option<StoredGroup>),
    Member(String, Option<Member>),
    Partition(PartitionId, Option<Stored>),
}

/// Fails below the feature level whose formats have share groups.
pub fn require_level(level: FeatureLevel) -> Result<(), ApiError> {
    if level >= FeatureLevel::V2 {
        return Ok(());
    }
    let cause = "share groups need feature level 2: run `penstock cluster upgrade`";
    Err(ErrorCode::UnsupportedVersion.because(cause))
}

impl Change {
    pub fn is_tombstone(&self) -> bool {
        matches!(self, Self::Group(None) | Self::Member(_, None) | Self::Partition(_, None))
    }
}

impl ShareGroup {
    pub fn replay(&mut self, change: Change) {
        match change {
            Change::Group(stored) => self.members.stored = stored.unwrap_or_default(),
            Change::Member(id, member) => self.members.replay(id, member),
            Change::Partition(id, stored) => self.states.set(id, stored),
        }
    }

    /// Whether the group has no record in the log, and so does not exist.
    pub fn is_unused(&self) -> bool {
        self.members.stored.epoch == 0 && self.members.is_empty() && self.states.is_empty()
    }

    pub fn handle(
        &mut self,
        request: GroupRequest,
        ctx: &mut Context,
    ) -> Result<GroupResponse, ApiError> {
        let code = match request {
            GroupRequest::Share(request) if ctx.group.is_empty() => {
                let code = match request {
                    Request::Heartbeat(_) => ErrorCode::InvalidRequest,
                    _ => ErrorCode::InvalidGroupId,
                };
                return Err(code.because("a group needs a name"));
            }
            GroupRequest::Share(request) => return self.decide(request, ctx),
            GroupRequest::Delete if self.members.is_empty() => {
                self.delete(ctx);
                return Ok(GroupResponse::Done);
            }
            GroupRequest::Delete => return Err(crate::api_error(ErrorCode::NonEmptyGroup)),
            GroupRequest::Join(_) => ErrorCode::InconsistentGroupProtocol,
            GroupRequest::Sync { .. } | GroupRequest::Heartbeat(_) | GroupRequest::Leave(_) => {
                ErrorCode::UnknownMemberId
            }
            _ => ErrorCode::GroupIdNotFound,
        };
        Err(code.because(format!("group {} is a share group", ctx.group)))
    }

    fn decide(&mut self, request: Request, ctx: &mut Context) -> Result<GroupResponse, ApiError> {
        require_level(ctx.image.level)?;
        let id = ctx.group;
        match request {
            Request::Heartbeat(heartbeat) => self.members.heartbeat(*heartbeat, ctx),
            Request::DescribeOffsets => Ok(GroupResponse::Share(self.states.describe(ctx))),
            Request::DeleteOffsets(_) if self.is_unused() => {
                Err(ErrorCode::GroupIdNotFound.because(format!("there is no group {id}")))
            }
            Request::AlterOffsets(_) | Request::DeleteOffsets(_) if !self.members.is_empty() => {
                let cause = format!("group {id} has members; stop them first");
                Err(ErrorCode::NonEmptyGroup.because(cause))
            }
            Request::AlterOffsets(offsets) => {
                let errors = self.states.alter(offsets, ctx)?;
                if self.members.stored.epoch == 0 {
                    self.members.rebalance("an operator set the offsets".into(), ctx);
                }
                Ok(GroupResponse::Each(errors))
            }
            Request::DeleteOffsets(topics) => {
                let delete = |topic| self.states.delete_topic(topic, ctx);
                Ok(GroupResponse::Each(topics.into_iter().map(delete).collect()))
            }
            Request::State(partition, StateRequest::Read(leader_epoch)) => {
                // A coordinator that has yet to hear of the topic has assigned it to nobody.
                let topic = ctx.image.topics.get(&partition.topic);
                if !topic.is_some_and(|topic| self.members.subscribes_to(&topic.name)) {
                    return Err(crate::api_error(ErrorCode::UnknownTopicOrPartition));
                }
                self.states.read(partition, leader_epoch, ctx).map(GroupResponse::Share)
            }
            Request::State(partition, StateRequest::Write { state_epoch, version, state }) => {
                self.states.write(partition, state_epoch, version, state, ctx)?;
                Ok(GroupResponse::Done)
            }
        }
    }

    /// Deletes a group that has no members.
    fn delete(&mut self, ctx: &mut Context) {
        self.states.delete_where(|_| true, ctx);
        self.members.delete(ctx);
    }

    /// Forgets deleted topics. The group goes too if nothing is left of it. As on Kafka, a share
    /// group's offsets never expire.
    pub fn expire(&mut self, ctx: &mut Context) {
        let image = ctx.image;
        self.states.delete_where(|id| !image.topics.contains_key(&id.topic), ctx);
        if self.members.is_empty() && self.states.is_empty() {
            self.delete(ctx);
        }
    }
}
