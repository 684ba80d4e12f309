//! An admin client. It creates the topic, then reassigns partitions, elects leaders and changes
//! settings until the faults stop, and raises the feature level by then or soon after. It ignores
//! errors and timeouts.

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, CreateTopicsRequest, ElectLeadersRequest,
    IncrementalAlterConfigsRequest, UpdateFeaturesRequest,
};
use kafka_protocol::protocol::StrBytes;
use penstock_core::metadata::FeatureLevel;
use penstock_core::protocol::LEVEL_FEATURE;
use penstock_core::{Millis, Offset};

use super::connection::Reply;
use super::{NetworkClient, Role, topic_name};
use crate::check::CheckResult;
use crate::environment::Environment;
use crate::plan::pick;

const TIMEOUT_MS: i32 = 300;
const TOPIC_RESOURCE: i8 = 2;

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
        if env.clock.now < self.next_at {
            return self.next_at;
        }
        let (connection, node) = (&mut network.connection, env.rng.usize(env.plan.brokers.clone()));
        match env.rng.u8(..8) {
            _ if env.checks.partition(0).is_none() => connection.send(node, &create(env), 5, env),
            _ if must_raise && (is_over || env.rng.u8(..3) == 0) => {
                connection.send(node, &raise_level(), 1, env)
            }
            0..4 => connection.send(node, &reassign(env), 0, env),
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

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        None
    }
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
        ("cleanup.policy", if plan.compacts { "compact" } else { "delete" }.into()),
        ("min.cleanable.dirty.ratio", "0.1".into()),
        ("unclean.leader.election.enable", (plan.allows_data_loss && rng.bool()).to_string()),
    ];
    tracing::info!("creating the topic with {settings:?}");
    let configs = settings.map(|(name, value)| {
        CreatableTopicConfig::default().with_name(name.into()).with_value(Some(value.into()))
    });
    let topic = CreatableTopic::default()
        .with_name(topic_name())
        .with_num_partitions(plan.partitions as i32)
        .with_replication_factor(plan.replication_factor as i16)
        .with_configs(configs.into());
    CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(TIMEOUT_MS)
}

/// Starts a reassignment to at least as many replicas as the minimum ISR, or cancels one.
fn reassign(env: &mut Environment) -> AlterPartitionReassignmentsRequest {
    let (name, index) = env.plan.any_partition(&mut env.rng);
    let is_reassigning = env.checks.partition_of(name, index).is_some_and(|it| it.is_reassigning());
    let mut target: Vec<_> = env.plan.brokers.clone().map(|id| BrokerId(id as i32)).collect();
    env.rng.shuffle(&mut target);
    let any = env.rng.usize(env.plan.min_isr..=target.len());
    target.truncate(pick(&mut env.rng, &[env.plan.replication_factor, any]));
    let target = (!is_reassigning || env.rng.bool()).then_some(target);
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
