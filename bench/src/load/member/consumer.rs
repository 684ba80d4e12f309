//! The consumer group protocol (KIP-848), with the broker's default assignor.

use std::time::{Duration, Instant};

use anyhow::Result;
use kafka_protocol::ResponseError::{self, FencedMemberEpoch, UnknownMemberId};
use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use super::{
    JOINING_EPOCH, LEAVING_EPOCH, Member, REBALANCE_TIMEOUT_MS, State, StepContext, code_of_leaving,
};

impl Member {
    pub(super) fn step_consumer(&mut self, context: &mut StepContext) -> Result<()> {
        let epoch = if matches!(self.state, State::Joining) { JOINING_EPOCH } else { self.epoch };
        // Every heartbeat carries every field, so a lost response needs no other request.
        let owned = TopicPartitions::default()
            .with_topic_id(self.topic_id)
            .with_partitions(self.assignment.iter().map(|index| *index as i32).collect());
        let request = (self.heartbeat_request(epoch))
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT_MS)
            .with_subscribed_topic_names(Some(vec![self.topic.clone().into()]))
            .with_topic_partitions(Some(Vec::from_iter(
                (!self.assignment.is_empty()).then_some(owned),
            )));
        let Some(response) = self.coordinator.call(context, || request)? else { return Ok(()) };
        if let Some(error @ (FencedMemberEpoch | UnknownMemberId)) =
            ResponseError::try_from_code(response.error_code)
        {
            self.rejoin(error, context);
            return Ok(());
        } else if !self.coordinator.accepts(response.error_code, context)? {
            return Ok(());
        }
        (self.epoch, self.state) = (response.member_epoch, State::Stable);
        self.beat_after(
            Duration::from_millis(response.heartbeat_interval_ms.max(0) as u64),
            context,
        );
        let Some(topics) = response.assignment.map(|it| it.topic_partitions) else { return Ok(()) };
        let former = std::mem::take(&mut self.assignment);
        self.topic_id = topics.first().map_or(self.topic_id, |topic| topic.topic_id);
        self.assign(topics.into_iter().flat_map(|topic| topic.partitions));
        if self.assignment != former {
            // The next heartbeat acknowledges the assignment.
            self.heartbeat_at = Instant::now();
        }
        Ok(())
    }

    pub(super) fn leave_consumer(&mut self, context: &mut StepContext) -> Result<Option<i16>> {
        let request = self.heartbeat_request(LEAVING_EPOCH);
        let response = self.coordinator.call(context, || request)?;
        Ok(response.and_then(|it| code_of_leaving(it.error_code, it.member_epoch)))
    }

    fn heartbeat_request(&self, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.coordinator.key.clone().into())
            .with_member_id(self.id.clone())
            .with_member_epoch(epoch)
    }
}
