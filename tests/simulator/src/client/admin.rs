//! An admin client. It creates the topic, then reassigns partitions, elects leaders, deletes records
//! and changes settings until the faults stop, and raises the feature level by then or soon after. It
//! ignores errors and timeouts.

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, CreateTopicsRequest, DeleteRecordsRequest,
    ElectLeadersRequest, IncrementalAlterConfigsRequest, UpdateFeaturesRequest,
};
use kafka_protocol::protocol::StrBytes;
use penstock_core::metadata::FeatureLevel;
use penstock_core::protocol::{LEVEL_FEATURE, TRANSACTION_FEATURE};
use penstock_core::{Millis, Offset};

use super::connection::Reply;
use super::{NetworkClient, Role, topic_name};
use crate::check::CheckResult;
use crate::environment::{Environment, Errand};
use crate::plan::{Deletion, TOPIC, Workload, pick};

const TIMEOUT_MS: i32 = 300;
const ERRAND_CHECK_MS: Millis = 50;
const TOPIC_RESOURCE: i8 = 2;
const SAFE_DOWNGRADE: i8 = 2;

pub struct Admin {
    gap_ms: Millis,
    next_at: Millis,
}

impl Admin {
    pub fn new(env: &mut Environment) -> Self {
        Self { gap_ms: pick(&mut env.rng, &[300, 1000, 5000]), next_at: 0 }
    }
}

impl Role for Admin {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        // Damage is repaired only from level 2 on.
        let (must_raise, is_over) =
            (env.checks.newest.level < FeatureLevel::NEWEST, env.faults_end_at < Millis::MAX);
        if !network.connection.is_idle() || (is_over && !must_raise) {
            return Millis::MAX;
        }
        let (now, connection, node) = (env.clock.now, &mut network.connection, env.any_broker());
        match env.errands.pop_front_if(|errand| errand.0 <= now && !is_over) {
            Some((_, Errand::Reassign(index, target))) => {
                let target = target.into_iter().map(|id| BrokerId(id as i32)).collect();
                connection.send(node, &reassignment(TOPIC, index, Some(target)), 0, env);
                return Millis::MAX;
            }
            Some((_, Errand::Empty(index))) => {
                let (leader, request) = delete_records(index, env.checks.committed_end(index), env);
                connection.send(leader.unwrap_or(node), &request, 2, env);
                return Millis::MAX;
            }
            None => {}
        }
        let is_quiet = env.plan.workload == Workload::Liveness && env.checks.partition(0).is_some();
        if now < self.next_at || is_quiet || env.awaits_share_settings() {
            return now + ERRAND_CHECK_MS;
        }
        match env.rng.u8(..8) {
            _ if env.checks.partition(0).is_none() => connection.send(node, &create(env), 5, env),
            _ if must_raise && (is_over || env.rng.u8(..3) == 0) => {
                connection.send(node, &raise_level(), 1, env)
            }
            0..3 if env.plan.deletion == Deletion::DeleteRecords => {
                let index = env.rng.usize(..env.plan.partitions);
                let end = env.checks.committed_end(index);
                let any = Offset(env.rng.i64(0..=end.0));
                let (leader, request) = delete_records(index, pick(&mut env.rng, &[any, end]), env);
                connection.send(leader.unwrap_or(node), &request, 2, env)
            }
            0..4 => connection.send(node, &reassign(env), 0, env),
            _ if env.plan.workload == Workload::Transactions && env.rng.u8(..4) == 0 => {
                connection.send(node, &set_transaction_version(env), 2, env)
            }
            4..6 => connection.send(node, &elect(env), 2, env),
            _ => connection.send(node, &change_setting(env), 1, env),
        }
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        _: Reply,
        _: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        let gap_ms = if env.checks.partition(0).is_none() { 50 } else { self.gap_ms };
        self.next_at = env.clock.now + env.rng.u64(..gap_ms);
        env.totals.add("admin requests answered", 1);
        Ok(())
    }
}

pub(super) fn setting((name, value): (&'static str, String)) -> CreatableTopicConfig {
    CreatableTopicConfig::default().with_name(name.into()).with_value(Some(value.into()))
}

fn create(env: &mut Environment) -> CreateTopicsRequest {
    let (plan, rng) = (&env.plan, &mut env.rng);
    let flush = if plan.flushes_every_write { 1 } else { pick(rng, &[10, i64::MAX, i64::MAX]) };
    let settings = [
        ("min.insync.replicas", plan.min_isr.to_string()),
        ("flush.messages", flush.to_string()),
        ("segment.bytes", plan.segment_bytes.to_string()),
        ("index.interval.bytes", pick(rng, &[100, 4096]).to_string()),
        ("file.delete.delay.ms", "200".into()),
        ("delete.retention.ms", "100".into()),
        match plan.deletion {
            Deletion::RetentionMs(ms) => ("retention.ms", ms.to_string()),
            Deletion::RetentionBytes(bytes) => ("retention.bytes", bytes.to_string()),
            Deletion::Never | Deletion::DeleteRecords => ("retention.ms", "-1".into()),
        },
        ("cleanup.policy", if plan.compacts { "compact" } else { "delete" }.into()),
        ("min.cleanable.dirty.ratio", "0.1".into()),
        ("unclean.leader.election.enable", (plan.allows_data_loss && rng.bool()).to_string()),
    ];
    tracing::info!("creating the topic with {settings:?}");
    let configs = settings.into_iter().chain(plan.tiering()).map(setting);
    let topic = CreatableTopic::default()
        .with_name(topic_name())
        .with_num_partitions(plan.partitions as i32)
        .with_replication_factor(plan.replication_factor as i16)
        .with_configs(configs.collect());
    CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(TIMEOUT_MS)
}

/// Starts a reassignment to at least as many replicas as the minimum ISR, or cancels one.
pub(super) fn reassign(env: &mut Environment) -> AlterPartitionReassignmentsRequest {
    let (name, index) = env.plan.any_partition(&mut env.rng);
    let is_reassigning = env.checks.partition_of(name, index).is_some_and(|it| it.is_reassigning());
    let mut target: Vec<_> = env.plan.brokers.clone().map(|id| BrokerId(id as i32)).collect();
    env.rng.shuffle(&mut target);
    let any = env.rng.usize(env.plan.min_isr..=target.len());
    target.truncate(pick(&mut env.rng, &[env.plan.replication_factor, any]));
    let target = (!is_reassigning || env.rng.bool()).then_some(target);
    reassignment(name, index, target)
}

/// Returns the request with the leader that it is for.
fn delete_records(
    index: usize,
    below: Offset,
    env: &mut Environment,
) -> (Option<usize>, DeleteRecordsRequest) {
    let requested = &mut env.checks.deletions.requested[index];
    *requested = below.max(*requested);
    tracing::info!("deleting the records of partition {index} below offset {below}");
    let partition =
        DeleteRecordsPartition::default().with_partition_index(index as i32).with_offset(below.0);
    let topic =
        DeleteRecordsTopic::default().with_name(topic_name()).with_partitions(vec![partition]);
    let leader = env.checks.partition(index).and_then(|state| state.leader);
    let request =
        DeleteRecordsRequest::default().with_timeout_ms(TIMEOUT_MS).with_topics(vec![topic]);
    (leader.map(|node| node.0 as usize), request)
}

fn reassignment(
    name: &'static str,
    index: usize,
    target: Option<Vec<BrokerId>>,
) -> AlterPartitionReassignmentsRequest {
    let partition = ReassignablePartition::default().with_partition_index(index as i32);
    let topic = ReassignableTopic::default()
        .with_name(StrBytes::from_static_str(name).into())
        .with_partitions(vec![partition.with_replicas(target)]);
    let request = AlterPartitionReassignmentsRequest::default();
    request.with_timeout_ms(TIMEOUT_MS).with_topics(vec![topic])
}

fn raise_level() -> UpdateFeaturesRequest {
    let update = FeatureUpdateKey::default()
        .with_feature(LEVEL_FEATURE.into())
        .with_max_version_level(FeatureLevel::NEWEST.0.into());
    UpdateFeaturesRequest::default().with_timeout_ms(TIMEOUT_MS).with_feature_updates(vec![update])
}

fn set_transaction_version(env: &mut Environment) -> UpdateFeaturesRequest {
    let update = FeatureUpdateKey::default()
        .with_feature(TRANSACTION_FEATURE.into())
        .with_max_version_level(pick(&mut env.rng, &[0, 2, 2]))
        .with_upgrade_type(SAFE_DOWNGRADE);
    UpdateFeaturesRequest::default().with_timeout_ms(TIMEOUT_MS).with_feature_updates(vec![update])
}

fn elect(env: &mut Environment) -> ElectLeadersRequest {
    let is_unclean = env.plan.allows_data_loss && env.rng.bool();
    let request = ElectLeadersRequest::default().with_topic_partitions(None);
    request.with_election_type(is_unclean.into()).with_timeout_ms(TIMEOUT_MS)
}

fn change_setting(env: &mut Environment) -> IncrementalAlterConfigsRequest {
    let (name, value) = match env.rng.u8(..4) {
        0 => ("segment.bytes", (env.plan.segment_bytes * env.rng.usize(1..=2)).to_string()),
        1 => ("flush.ms", pick(&mut env.rng, &["0", "50", "100000"]).into()),
        2 if env.plan.compacts => {
            ("cleanup.policy", pick(&mut env.rng, &["compact", "delete"]).into())
        }
        _ => ("min.insync.replicas", (env.plan.min_isr + env.rng.usize(..2)).to_string()),
    };
    tracing::info!("setting {name} to {value}");
    let value = Some(StrBytes::from_string(value));
    let resource = AlterConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(topic_name().0)
        .with_configs(vec![AlterableConfig::default().with_name(name.into()).with_value(value)]);
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
}
