//! An operator, who creates the topic and then moves replicas, calls elections, changes settings
//! until the storm is over, and raises the feature level by then or soon after.
//! Whether a change is refused or times out is of no concern here.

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

use super::line::Reply;
use super::{Link, Role, topic_name};
use crate::check::Verdict;
use crate::plan::pick;
use crate::stage::Stage;

const TIMEOUT_MS: i32 = 300;
const TOPIC_RESOURCE: i8 = 2;

pub struct Admin {
    gap_ms: Millis,
    next_at: Millis,
}

impl Admin {
    pub fn new(stage: &mut Stage) -> Self {
        Self { gap_ms: pick(&mut stage.rng, &[300, 1000, 5000]), next_at: 0 }
    }
}

impl Role for Admin {
    fn act(&mut self, link: &mut Link, stage: &mut Stage) -> Millis {
        // Damage is repaired only from level 2 on.
        let (must_raise, is_over) =
            (stage.checks.newest.level < FeatureLevel::NEWEST, stage.calm_at < Millis::MAX);
        if !link.line.is_idle() || (is_over && !must_raise) {
            return Millis::MAX;
        }
        if stage.agenda.now < self.next_at {
            return self.next_at;
        }
        let (line, node) = (&mut link.line, stage.rng.usize(stage.plan.brokers.clone()));
        match stage.rng.u8(..8) {
            _ if stage.checks.partition(0).is_none() => line.send(node, &create(stage), 5, stage),
            _ if must_raise && (is_over || stage.rng.u8(..3) == 0) => {
                line.send(node, &raise_level(), 1, stage)
            }
            0..4 => line.send(node, &reassign(stage), 0, stage),
            4..6 => line.send(node, &elect(stage), 2, stage),
            _ => line.send(node, &change_setting(stage), 1, stage),
        }
        Millis::MAX
    }

    fn hear(&mut self, _: Reply, _: &mut Link, stage: &mut Stage) -> Verdict {
        let gap_ms = if stage.checks.partition(0).is_none() { 50 } else { self.gap_ms };
        self.next_at = stage.agenda.now + stage.rng.u64(..gap_ms);
        stage.totals.add("admin requests answered", 1);
        Ok(())
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        None
    }
}

fn create(stage: &mut Stage) -> CreateTopicsRequest {
    let (plan, rng) = (&stage.plan, &mut stage.rng);
    let flush = if plan.flushes_every_write { 1 } else { pick(rng, &[10, i64::MAX, i64::MAX]) };
    let settings = [
        ("min.insync.replicas", plan.min_isr.to_string()),
        ("flush.messages", flush.to_string()),
        ("segment.bytes", plan.segment_bytes.to_string()),
        ("index.interval.bytes", pick(rng, &[100, 4096]).to_string()),
        ("file.delete.delay.ms", "200".into()),
        ("cleanup.policy", if plan.compacts { "compact" } else { "delete" }.into()),
        ("min.cleanable.dirty.ratio", "0.1".into()),
        ("unclean.leader.election.enable", (plan.is_reckless && rng.bool()).to_string()),
    ];
    tracing::info!("creating the topic with {settings:?}");
    let configs = settings.map(|(name, value)| {
        CreatableTopicConfig::default().with_name(name.into()).with_value(Some(value.into()))
    });
    let topic = CreatableTopic::default()
        .with_name(topic_name())
        .with_num_partitions(plan.partitions as i32)
        .with_replication_factor(plan.copies as i16)
        .with_configs(configs.into());
    CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(TIMEOUT_MS)
}

/// Starts a move to at least as many copies as the minimum ISR, or cancels one.
fn reassign(stage: &mut Stage) -> AlterPartitionReassignmentsRequest {
    let (name, index) = stage.plan.any_partition(&mut stage.rng);
    let is_moving = stage.checks.partition_of(name, index).is_some_and(|it| it.is_reassigning());
    let mut target: Vec<_> = stage.plan.brokers.clone().map(|id| BrokerId(id as i32)).collect();
    stage.rng.shuffle(&mut target);
    let any = stage.rng.usize(stage.plan.min_isr..=target.len());
    target.truncate(pick(&mut stage.rng, &[stage.plan.copies, any]));
    let target = (!is_moving || stage.rng.bool()).then_some(target);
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

fn elect(stage: &mut Stage) -> ElectLeadersRequest {
    let is_unclean = stage.plan.is_reckless && stage.rng.bool();
    let request = ElectLeadersRequest::default().with_topic_partitions(None);
    request.with_election_type(is_unclean.into()).with_timeout_ms(TIMEOUT_MS)
}

fn change_setting(stage: &mut Stage) -> IncrementalAlterConfigsRequest {
    let (name, value) = match stage.rng.u8(..4) {
        0 => ("segment.bytes", (stage.plan.segment_bytes * stage.rng.usize(1..=2)).to_string()),
        1 => ("flush.ms", pick(&mut stage.rng, &["0", "50", "100000"]).into()),
        2 if stage.plan.compacts => {
            ("cleanup.policy", pick(&mut stage.rng, &["compact", "delete"]).into())
        }
        _ => ("min.insync.replicas", (stage.plan.min_isr + stage.rng.usize(..2)).to_string()),
    };
    tracing::info!("setting {name} to {value}");
    let value = Some(StrBytes::from_string(value));
    let resource = AlterConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(topic_name().0)
        .with_configs(vec![AlterableConfig::default().with_name(name.into()).with_value(value)]);
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
}
