//! The part of a share group's member that talks to the coordinator. It gives the group its settings,
//! and heartbeats. Once the faults are over, it watches the group's offsets reach the logs' ends.

use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    DescribeShareGroupOffsetsRequest, FindCoordinatorRequest, IncrementalAlterConfigsRequest,
    ShareGroupHeartbeatRequest,
};
use kafka_protocol::protocol::StrBytes;
use penstock_core::{ErrorCode, Millis, Offset};

use super::connection::Reply;
use super::coordinators::{Coordinators, Key};
use super::{NetworkClient, Role, topic_name};
use crate::check::{CheckResult, Checker};
use crate::environment::Environment;
use crate::plan::Workload;

pub const SHARE_GROUP: Key = Key::Group(12);
const GROUP_RESOURCE: i8 = 32;

pub struct ShareMember {
    number: usize,
    coordinators: Coordinators,
    id: StrBytes,
    epoch: i32,
    next_at: Millis,
    wants_offsets: bool,
    /// Each partition's start offset and lag, as last described, and whether all are assigned.
    offsets: Vec<(i64, i64)>,
    is_all_assigned: bool,
    /// False if data may be lost with transactions, since one may then hang and block the group.
    must_finish: bool,
}

fn settings(limit: i16) -> IncrementalAlterConfigsRequest {
    let pairs = [
        ("share.auto.offset.reset", "earliest".into()),
        ("share.isolation.level", "read_committed".into()),
        ("share.delivery.count.limit", limit.to_string()),
    ];
    let configs = pairs.map(|(name, value)| {
        AlterableConfig::default().with_name(name.into()).with_value(Some(value.into()))
    });
    let group = AlterConfigsResource::default()
        .with_resource_type(GROUP_RESOURCE)
        .with_resource_name(SHARE_GROUP.name());
    IncrementalAlterConfigsRequest::default()
        .with_resources(vec![group.with_configs(configs.into())])
}

impl ShareMember {
    pub fn new(number: usize, env: &Environment) -> Self {
        let (coordinators, id, epoch, next_at, wants_offsets, offsets, is_all_assigned) =
            Default::default();
        let must_finish =
            !(env.plan.allows_data_loss && env.plan.workload == Workload::Transactions);
        Self {
            number,
            coordinators,
            id,
            epoch,
            next_at,
            wants_offsets,
            offsets,
            is_all_assigned,
            must_finish,
        }
    }

    fn heartbeat(&mut self, env: &mut Environment) -> ShareGroupHeartbeatRequest {
        if self.epoch == 0 && env.rng.bool() || self.id.is_empty() {
            self.id = format!("member-{}", env.rng.u32(..)).into();
        }
        let leaves = self.epoch > 0 && !env.faults_are_over() && env.rng.u8(..40) == 0;
        let epoch = if leaves { -1 } else { self.epoch };
        ShareGroupHeartbeatRequest::default()
            .with_group_id(SHARE_GROUP.name())
            .with_member_id(self.id.clone())
            .with_member_epoch(epoch)
            .with_subscribed_topic_names((epoch == 0).then(|| vec![topic_name()]))
    }

    /// Returns the response's error code.
    fn apply(&mut self, reply: Reply, env: &mut Environment) -> i16 {
        if reply.is::<DescribeShareGroupOffsetsRequest>() {
            let group = reply.decode::<DescribeShareGroupOffsetsRequest>().groups.remove(0);
            let partitions = group.topics.iter().flat_map(|topic| &topic.partitions);
            self.offsets = partitions.map(|it| (it.start_offset, it.lag)).collect();
            return group.error_code;
        }
        let response = reply.decode::<ShareGroupHeartbeatRequest>();
        if response.error_code == 0 {
            self.epoch = response.member_epoch.max(0);
            self.wants_offsets = env.faults_are_over();
        }
        let assigned = &mut env.checks.shares.assigned;
        if let Some(assignment) = response.assignment {
            let partitions = assignment.topic_partitions.into_iter().flat_map(|it| it.partitions);
            assigned.insert(self.number, partitions.collect());
        }
        let is_assigned = |index| assigned.values().any(|all| all.contains(&index));
        self.is_all_assigned = (0..env.plan.partitions as i32).all(is_assigned);
        response.error_code
    }
}

impl Role for ShareMember {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() {
            return Millis::MAX;
        }
        if env.clock.now < self.next_at {
            return self.next_at;
        }
        if env.awaits_share_settings() {
            let request = settings(env.plan.delivery_limit.expect("the plan has a share group"));
            network.connection.send(env.any_broker(), &request, 1, env);
        } else if let Some(node) = self.coordinators.find(SHARE_GROUP, network, env) {
            if std::mem::take(&mut self.wants_offsets) {
                let group = DescribeShareGroupOffsetsRequestGroup::default()
                    .with_group_id(SHARE_GROUP.name());
                let request = DescribeShareGroupOffsetsRequest::default()
                    .with_groups(vec![group.with_topics(None)]);
                network.connection.send(node, &request, 1, env);
            } else {
                network.connection.send(node, &self.heartbeat(env), 1, env);
            }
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
        self.next_at = env.clock.now + env.rng.u64(50..130);
        if reply.is::<IncrementalAlterConfigsRequest>() {
            return Ok(());
        }
        let code = self.apply(reply, env);
        match (code != 0).then(|| ErrorCode::from(code)) {
            None => {}
            Some(ErrorCode::UnknownMemberId | ErrorCode::FencedMemberEpoch) => self.epoch = 0,
            Some(
                ErrorCode::NotCoordinator
                | ErrorCode::CoordinatorNotAvailable
                | ErrorCode::CoordinatorLoadInProgress,
            ) => network.back_off(env),
            Some(code) => {
                return Checker::Protocol
                    .fails(format!("a share group's member was answered with {code:?}"));
            }
        }
        Ok(())
    }

    fn forget_in_flight(&mut self, _: &mut Environment) {
        self.coordinators.forget();
    }

    fn unfinished(&self, ends: Option<&[Offset]>) -> Option<String> {
        let done = Vec::from_iter(ends?.iter().map(|end| (end.0, 0)));
        match self.is_all_assigned {
            false => Some("a partition is assigned to no member of the share group".into()),
            true => (self.must_finish && self.offsets != done).then(|| {
                format!(
                    "the share group's offsets and lags are {:?}, and not {done:?}",
                    self.offsets
                )
            }),
        }
    }
}
