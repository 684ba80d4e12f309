//! A member of a consumer group, on either protocol or on each in turn. It reads the offset of each partition that it is
//! given, and then keeps committing the next one. A commit whose outcome is unknown could land later,
//! so the member then starts again under a new id.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerProtocolAssignment, ConsumerProtocolSubscription,
    FindCoordinatorRequest, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest,
    OffsetCommitRequest, OffsetFetchRequest, SyncGroupRequest, consumer_protocol_assignment,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use penstock_core::{ErrorCode, Millis, Offset};

use super::connection::Reply;
use super::coordinators::{Coordinators, Key};
use super::{NetworkClient, Role, topic_name};
use crate::check::liveness::Subject;
use crate::check::{CheckResult, Checker, groups};
use crate::environment::Environment;
use crate::plan::{GroupProtocol, TOPIC, Workload};

const REBALANCE_MS: i32 = 300;

pub struct GroupMember {
    /// `None` for the only member of a second group, which never commits.
    number: Option<usize>,
    is_classic: bool,
    /// Whether the member picks its protocol anew with each id.
    switches: bool,
    coordinators: Coordinators,
    id: StrBytes,
    /// The generation, or the member epoch.
    epoch: i32,
    step: Step,
    /// The partitions that the member owns, each with its committed offset once that is known.
    owned: BTreeMap<i32, Option<i64>>,
    /// The lowest offsets that the OffsetFetch in flight may return.
    floors: Vec<i64>,
    is_committing: bool,
    has_committed_after_faults: bool,
    next_at: Millis,
}

enum Step {
    Join,
    Sync(Vec<SyncGroupRequestAssignment>),
    Heartbeat,
    Commit,
}

/// A classic consumer's subscription or assignment, in version 0.
fn embedded(message: &impl Encodable) -> Bytes {
    let mut bytes = vec![0, 0];
    message.encode(&mut bytes, 0).expect("version 0 has every field that is set");
    bytes.into()
}

impl GroupMember {
    pub fn new(number: Option<usize>, protocol: GroupProtocol) -> Self {
        Self {
            number,
            is_classic: protocol == GroupProtocol::Classic,
            switches: protocol == GroupProtocol::Mixed,
            coordinators: Coordinators::default(),
            id: StrBytes::default(),
            epoch: 0,
            step: Step::Join,
            owned: BTreeMap::new(),
            floors: Vec::new(),
            is_committing: false,
            has_committed_after_faults: false,
            next_at: 0,
        }
    }

    fn group(&self) -> Key {
        Key::Group(self.number.map_or(11, |_| 10))
    }

    fn own(&mut self, partitions: Vec<i32>, env: &mut Environment) {
        let known = |index: &i32| (*index, self.owned.get(index).copied().flatten());
        self.owned = partitions.iter().map(known).collect();
        env.checks.groups.owned.extend(self.number.map(|number| (number, partitions)));
    }

    fn rejoin(&mut self, keeps_id: bool, env: &mut Environment) {
        self.own(Vec::new(), env);
        (self.step, self.epoch, self.has_committed_after_faults) = (Step::Join, 0, false);
        if !keeps_id {
            self.id = StrBytes::default();
        }
    }

    fn consumer_heartbeat(&mut self, env: &mut Environment) -> ConsumerGroupHeartbeatRequest {
        if self.id.is_empty() {
            self.id = format!("member-{}", env.rng.u32(..)).into();
        }
        let owned = TopicPartitions::default()
            .with_topic_id(env.checks.partition_id(0).topic.0.into())
            .with_partitions(self.owned.keys().copied().collect());
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.group().name())
            .with_member_id(self.id.clone())
            .with_member_epoch(self.epoch)
            .with_rebalance_timeout_ms(env.plan.group_session_ms() as i32)
            .with_topic_partitions(Some(Vec::from_iter((self.epoch > 0).then_some(owned))));
        match self.number {
            Some(1) => request
                .with_subscribed_topic_names(Some(Vec::new()))
                .with_subscribed_topic_regex(Some(format!("{}.*", &TOPIC[..2]).into())),
            _ => request.with_subscribed_topic_names(Some(vec![topic_name()])),
        }
    }

    fn send(&mut self, node: usize, network: &mut NetworkClient, env: &mut Environment) {
        let (group, connection) = (self.group(), &mut network.connection);
        if self.switches && self.id.is_empty() {
            self.is_classic = env.rng.bool();
        }
        let is_classic = self.is_classic;
        let leave_odds = if self.switches { 6 } else { 40 };
        let leaves = env.plan.workload == Workload::Plain
            && !env.faults_are_over()
            && env.rng.u8(..leave_odds) == 0;
        match &self.step {
            Step::Commit if self.owned.values().any(Option::is_none) => {
                let indexes: Vec<_> = (0..env.plan.partitions as i32).collect();
                self.floors = indexes.iter().map(|index| env.checks.groups.floor(*index)).collect();
                let topic = OffsetFetchRequestTopic::default()
                    .with_name(topic_name())
                    .with_partition_indexes(indexes);
                let request = OffsetFetchRequest::default()
                    .with_group_id(group.name())
                    .with_require_stable(true);
                connection.send(node, &request.with_topics(Some(vec![topic])), 7, env);
            }
            Step::Commit => {
                let partition = |(index, offset): (&i32, &Option<i64>)| {
                    let partition =
                        OffsetCommitRequestPartition::default().with_partition_index(*index);
                    partition.with_committed_offset(offset.expect("it was fetched") + 1)
                };
                let topic = OffsetCommitRequestTopic::default()
                    .with_name(topic_name())
                    .with_partitions(self.owned.iter().map(partition).collect());
                let request = OffsetCommitRequest::default()
                    .with_group_id(group.name())
                    .with_member_id(self.id.clone())
                    .with_generation_id_or_member_epoch(self.epoch);
                self.is_committing = true;
                connection.send(node, &request.with_topics(vec![topic]), 9, env);
            }
            Step::Heartbeat if leaves && is_classic => {
                let request = LeaveGroupRequest::default().with_group_id(group.name());
                connection.send(node, &request.with_member_id(self.id.clone()), 2, env);
                self.rejoin(false, env);
            }
            Step::Heartbeat if leaves => {
                let request = self.consumer_heartbeat(env).with_member_epoch(-1);
                connection.send(node, &request, 1, env);
                self.rejoin(false, env);
            }
            _ if !is_classic => connection.send(node, &self.consumer_heartbeat(env), 1, env),
            Step::Join => {
                let subscription =
                    ConsumerProtocolSubscription::default().with_topics(vec![topic_name().0]);
                let protocol = JoinGroupRequestProtocol::default().with_name("even".into());
                let protocol = protocol.with_metadata(embedded(&subscription));
                let request = JoinGroupRequest::default()
                    .with_group_id(group.name())
                    .with_member_id(self.id.clone())
                    .with_session_timeout_ms(env.plan.group_session_ms() as i32)
                    .with_rebalance_timeout_ms(REBALANCE_MS)
                    .with_protocol_type("consumer".into())
                    .with_protocols(vec![protocol]);
                connection.send(node, &request, 5, env);
            }
            Step::Sync(assignments) => {
                let request = SyncGroupRequest::default()
                    .with_group_id(group.name())
                    .with_member_id(self.id.clone())
                    .with_generation_id(self.epoch);
                connection.send(node, &request.with_assignments(assignments.clone()), 3, env);
            }
            Step::Heartbeat => {
                let request = HeartbeatRequest::default()
                    .with_group_id(group.name())
                    .with_member_id(self.id.clone());
                connection.send(node, &request.with_generation_id(self.epoch), 3, env);
            }
        }
    }

    /// Applies a response to a request about membership, and returns its error code.
    fn apply_membership(&mut self, reply: Reply, env: &mut Environment) -> i16 {
        let code = if reply.is::<JoinGroupRequest>() {
            let response = reply.decode::<JoinGroupRequest>();
            if [0, ErrorCode::MemberIdRequired as i16].contains(&response.error_code) {
                (self.id, self.epoch) = (response.member_id, response.generation_id);
            }
            let (members, partitions) = (response.members.len(), env.plan.partitions as i32);
            let assignments = response.members.into_iter().enumerate().map(|(at, member)| {
                let share = consumer_protocol_assignment::TopicPartition::default()
                    .with_topic(topic_name())
                    .with_partitions((at as i32..partitions).step_by(members).collect());
                let share =
                    ConsumerProtocolAssignment::default().with_assigned_partitions(vec![share]);
                SyncGroupRequestAssignment::default()
                    .with_member_id(member.member_id)
                    .with_assignment(embedded(&share))
            });
            if response.error_code == 0 {
                self.step = Step::Sync(assignments.collect());
            }
            return response.error_code;
        } else if reply.is::<SyncGroupRequest>() {
            let response = reply.decode::<SyncGroupRequest>();
            let topics = response.assignment.get(2..).map(|mut body| {
                let assignment = ConsumerProtocolAssignment::decode(&mut body, 0);
                assignment.expect("an assignment is well-formed").assigned_partitions
            });
            self.own(topics.into_iter().flatten().flat_map(|it| it.partitions).collect(), env);
            response.error_code
        } else if reply.is::<HeartbeatRequest>() {
            reply.decode::<HeartbeatRequest>().error_code
        } else if reply.is::<LeaveGroupRequest>() {
            return reply.decode::<LeaveGroupRequest>().error_code;
        } else {
            let response = reply.decode::<ConsumerGroupHeartbeatRequest>();
            if response.error_code != 0 || self.id.is_empty() {
                return response.error_code;
            }
            self.epoch = response.member_epoch;
            if let Some(assignment) = response.assignment {
                self.own(
                    assignment.topic_partitions.into_iter().flat_map(|it| it.partitions).collect(),
                    env,
                );
            }
            0
        };
        if code == 0 {
            let commits = self.number.is_some() && !self.owned.is_empty();
            self.step = if commits { Step::Commit } else { Step::Heartbeat };
            self.has_committed_after_faults |= !commits && env.faults_are_over();
            if self.number.is_none() {
                env.checks.liveness.served(Subject::QuietGroup, env.clock.now);
            }
        }
        code
    }

    /// Applies a response to a request about offsets, and returns its error code.
    fn apply_offsets(&mut self, reply: Reply, env: &mut Environment) -> CheckResult<i16> {
        self.step = Step::Heartbeat;
        if reply.is::<OffsetFetchRequest>() {
            let response = reply.decode::<OffsetFetchRequest>();
            for part in response
                .topics
                .iter()
                .flat_map(|topic| &topic.partitions)
                .filter(|_| response.error_code == 0)
            {
                let (index, offset) = (part.partition_index, part.committed_offset);
                env.checks.if_durable(groups::fetched(
                    index,
                    offset,
                    self.floors[index as usize],
                ))?;
                self.owned.entry(index).and_modify(|known| _ = known.get_or_insert(offset));
            }
            return Ok(response.error_code);
        }
        self.is_committing = false;
        let code = reply.decode::<OffsetCommitRequest>().topics[0].partitions[0].error_code;
        if code == 0 {
            for (index, offset) in &mut self.owned {
                let offset = offset.as_mut().expect("it was fetched");
                *offset += 1;
                let result = env.checks.groups.committed(*index, *offset);
                env.checks.if_durable(result)?;
            }
            env.totals.add("group commits acknowledged", 1);
            self.has_committed_after_faults |= env.faults_are_over();
        } else if ![ErrorCode::RebalanceInProgress, ErrorCode::StaleMemberEpoch]
            .contains(&code.into())
        {
            self.rejoin(false, env);
        }
        Ok(code)
    }
}

impl Role for GroupMember {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() {
            return Millis::MAX;
        }
        if env.clock.now < self.next_at || env.checks.partition(0).is_none() {
            return self.next_at.max(env.clock.now + 10);
        }
        if let Some(node) = self.coordinators.find(self.group(), network, env) {
            self.send(node, network, env);
        }
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        if reply.is::<FindCoordinatorRequest>() {
            self.coordinators.handle_reply(reply, network, env);
            return Ok(());
        }
        let code = match reply.is::<OffsetFetchRequest>() || reply.is::<OffsetCommitRequest>() {
            true => self.apply_offsets(reply, env)?,
            false => self.apply_membership(reply, env),
        };
        if matches!(self.step, Step::Heartbeat) {
            self.next_at = env.clock.now + env.rng.u64(50..130);
        }
        match (code != 0).then(|| ErrorCode::from(code)) {
            None | Some(ErrorCode::MemberIdRequired | ErrorCode::StaleMemberEpoch) => {}
            Some(
                ErrorCode::RebalanceInProgress
                | ErrorCode::IllegalGeneration
                | ErrorCode::FencedMemberEpoch,
            ) => {
                env.totals.add("rebalances seen", 1);
                self.rejoin(true, env)
            }
            Some(ErrorCode::UnknownMemberId | ErrorCode::GroupIdNotFound) => {
                self.rejoin(false, env)
            }
            Some(
                ErrorCode::NotCoordinator
                | ErrorCode::CoordinatorNotAvailable
                | ErrorCode::CoordinatorLoadInProgress
                | ErrorCode::UnknownTopicOrPartition,
            ) => network.back_off(env),
            Some(code) => {
                return Checker::Protocol.fails(format!("a member was answered with {code:?}"));
            }
        }
        Ok(())
    }

    fn forget_in_flight(&mut self, env: &mut Environment) {
        self.coordinators.forget();
        if std::mem::take(&mut self.is_committing) {
            self.rejoin(false, env);
        }
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        (!self.has_committed_after_faults)
            .then(|| format!("member {:?} has not settled", self.number))
    }
}
