//! A share group's heartbeats (KIP-932).

use std::time::Duration;

use anyhow::Result;
use kafka_protocol::ResponseError::{self, FencedMemberEpoch, UnknownMemberId};
use kafka_protocol::messages::ShareGroupHeartbeatRequest;

use super::{JOINING_EPOCH, LEAVING_EPOCH, Member, State, StepContext, code_of_leaving};

impl Member {
    pub(super) fn step_share(&mut self, context: &mut StepContext) -> Result<()> {
        let epoch = if matches!(self.state, State::Joining) { JOINING_EPOCH } else { self.epoch };
        let request = self
            .share_heartbeat(epoch)
            .with_subscribed_topic_names(Some(vec![self.topic.clone().into()]));
        let Some(beat) = self.coordinator.call(context, || request)? else { return Ok(()) };
        match ResponseError::try_from_code(beat.error_code) {
            Some(error @ (FencedMemberEpoch | UnknownMemberId)) => self.rejoin(error, context),
            _ if self.coordinator.accepts(beat.error_code, context)? => {
                (self.epoch, self.state) = (beat.member_epoch, State::Stable);
                self.beat_after(
                    Duration::from_millis(beat.heartbeat_interval_ms.max(0) as u64),
                    context,
                );
                if let Some(topics) = beat.assignment.map(|it| it.topic_partitions) {
                    self.topic_id = topics.first().map_or(self.topic_id, |topic| topic.topic_id);
                    self.assign(topics.into_iter().flat_map(|topic| topic.partitions));
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn leave_share(&mut self, context: &mut StepContext) -> Result<Option<i16>> {
        let request = self.share_heartbeat(LEAVING_EPOCH);
        let response = self.coordinator.call(context, || request)?;
        Ok(response.and_then(|it| code_of_leaving(it.error_code, it.member_epoch)))
    }

    fn share_heartbeat(&self, epoch: i32) -> ShareGroupHeartbeatRequest {
        let request = ShareGroupHeartbeatRequest::default()
            .with_group_id(self.coordinator.key.clone().into());
        request.with_member_id(self.id.clone()).with_member_epoch(epoch)
    }
}
