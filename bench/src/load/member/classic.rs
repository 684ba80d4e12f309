//! The classic group protocol, with eager rebalances and the range assignor.

use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, HeartbeatRequest, JoinGroupRequest,
    LeaveGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Encodable, StrBytes};

use super::{Member, REBALANCE_TIMEOUT_MS, State, StepContext};

/// The Java consumer's default `session.timeout.ms` and `heartbeat.interval.ms`.
const SESSION_TIMEOUT_MS: i32 = 45_000;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
const PROTOCOL_TYPE: StrBytes = StrBytes::from_static_str("consumer");
const ASSIGNOR: StrBytes = StrBytes::from_static_str("range");
/// The version of a subscription and of an assignment, which precedes each.
const EMBEDDED_VERSION: i16 = 0;

fn embedded(message: &impl Encodable) -> Bytes {
    let mut bytes = EMBEDDED_VERSION.to_be_bytes().to_vec();
    message.encode(&mut bytes, EMBEDDED_VERSION).expect("the version has the fields that are set");
    bytes.into()
}

impl Member {
    pub(super) fn step_classic(&mut self, context: &mut StepContext) -> Result<()> {
        match self.state {
            State::Joining => self.join(context),
            State::Syncing(_) => self.sync(context),
            State::Stable => self.heartbeat(context),
            State::Left => Ok(()),
        }
    }

    pub(super) fn leave_classic(&mut self, context: &mut StepContext) -> Result<Option<i16>> {
        let request = LeaveGroupRequest::default()
            .with_group_id(self.coordinator.key.clone().into())
            .with_member_id(self.id.clone());
        Ok(self.coordinator.call(context, || request)?.map(|response| response.error_code))
    }

    fn join(&mut self, context: &mut StepContext) -> Result<()> {
        let group = self.coordinator.key.clone();
        let request = || {
            let topics =
                ConsumerProtocolSubscription::default().with_topics(vec![self.topic.clone()]);
            let protocol = JoinGroupRequestProtocol::default().with_name(ASSIGNOR);
            JoinGroupRequest::default()
                .with_group_id(group.into())
                .with_member_id(self.id.clone())
                .with_session_timeout_ms(SESSION_TIMEOUT_MS)
                .with_rebalance_timeout_ms(REBALANCE_TIMEOUT_MS)
                .with_protocol_type(PROTOCOL_TYPE)
                .with_protocols(vec![protocol.with_metadata(embedded(&topics))])
        };
        let Some(response) = self.coordinator.call(context, request)? else { return Ok(()) };
        if response.error_code == MemberIdRequired.code() {
            self.id = response.member_id;
        } else if self.accepts(response.error_code, context)? {
            (self.id, self.epoch) = (response.member_id, response.generation_id);
            let mut members: Vec<_> = response.members.into_iter().map(|it| it.member_id).collect();
            members.sort();
            self.state = State::Syncing(members);
        }
        Ok(())
    }

    fn sync(&mut self, context: &mut StepContext) -> Result<()> {
        let State::Syncing(members) = &self.state else { return Ok(()) };
        let group = self.coordinator.key.clone();
        let assignment = |(index, id): (usize, &StrBytes)| {
            let [start, end] =
                [index, index + 1].map(|it| (it * self.partitions / members.len()) as i32);
            let topic = TopicPartition::default()
                .with_topic(self.topic.clone().into())
                .with_partitions((start..end).collect());
            let assignment =
                ConsumerProtocolAssignment::default().with_assigned_partitions(vec![topic]);
            SyncGroupRequestAssignment::default()
                .with_member_id(id.clone())
                .with_assignment(embedded(&assignment))
        };
        let request = || {
            SyncGroupRequest::default()
                .with_group_id(group.into())
                .with_member_id(self.id.clone())
                .with_generation_id(self.epoch)
                .with_protocol_type(Some(PROTOCOL_TYPE))
                .with_protocol_name(Some(ASSIGNOR))
                .with_assignments(members.iter().enumerate().map(assignment).collect())
        };
        let Some(response) = self.coordinator.call(context, request)? else { return Ok(()) };
        if !self.accepts(response.error_code, context)? {
            return Ok(());
        }
        // A leader that is not the generator's may have assigned nothing, as no bytes at all.
        let assignment: ConsumerProtocolAssignment = match response.assignment.get(2..) {
            Some(body) => penstock_protocol::decode(
                &mut response.assignment.slice_ref(body),
                EMBEDDED_VERSION,
            )
            .map_err(|cause| {
                anyhow!("group {} has a garbled assignment: {cause}", self.coordinator.key)
            })?,
            None => Default::default(),
        };
        self.assign(assignment.assigned_partitions.into_iter().flat_map(|it| it.partitions));
        self.beat_after(HEARTBEAT_INTERVAL, context);
        Ok(())
    }

    fn heartbeat(&mut self, context: &mut StepContext) -> Result<()> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.coordinator.key.clone().into())
            .with_member_id(self.id.clone())
            .with_generation_id(self.epoch);
        if let Some(response) = self.coordinator.call(context, || request)?
            && self.accepts(response.error_code, context)?
        {
            self.beat_after(HEARTBEAT_INTERVAL, context);
        }
        Ok(())
    }

    fn accepts(&mut self, code: i16, context: &mut StepContext) -> Result<bool> {
        match ResponseError::try_from_code(code) {
            Some(error @ (RebalanceInProgress | IllegalGeneration)) => self.rejoin(error, context),
            Some(UnknownMemberId) => {
                self.id = StrBytes::default();
                self.rejoin(UnknownMemberId, context);
            }
            _ => return self.coordinator.accepts(code, context),
        }
        Ok(false)
    }
}
