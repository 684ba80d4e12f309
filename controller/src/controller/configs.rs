//! Changes to dynamic configuration. The ELR depends on `min.insync.replicas`, so a change to that
//! setting clears the ELR.

use std::collections::BTreeSet;
use std::sync::Arc;

use penstock_config::{AlterOp, Resource};
use penstock_core::ErrorCode;
use penstock_core::metadata::{Image, Overrides, Partition, Record, Topic};

use super::delta::MetadataDelta;
use super::{cordon, tiering, topics};
use crate::{ConfigChange, ConfigResource, Outcome, TopicRef};

/// The most client metrics subscriptions. A broker matches each new client against all of them.
const MAX_SUBSCRIPTIONS: usize = 100;

pub(super) fn alter(
    delta: &mut MetadataDelta,
    changes: &[ConfigChange],
    validate_only: bool,
) -> Vec<Outcome> {
    let mentions = topics::occurrences(changes.iter().map(|change| &change.resource));
    let before = delta.image().clone();
    let alter_one = |change: &ConfigChange| {
        if mentions[&change.resource] > 1 {
            let message = "The request names this resource more than once.";
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        let record = plan(delta.image(), change)?;
        if change.edits.iter().any(|edit| matches!(edit.1, AlterOp::Set | AlterOp::Append)) {
            delta.check_room()?;
        }
        if !validate_only {
            let keys: Vec<_> = change.edits.iter().map(|edit| &edit.0).collect();
            tracing::info!("changing the dynamic configuration of {:?}: {keys:?}", change.resource);
            delta.push(record);
        }
        Ok(())
    };
    let outcomes = changes.iter().map(alter_one).collect();
    clear_stale_elrs(delta, &before);
    cordon::move_leaders(delta, &before);
    outcomes
}

fn plan(image: &Image, change: &ConfigChange) -> Outcome<Record> {
    let none = Overrides::new();
    let altered = |resource, current: &Overrides| {
        let edits = change.edits.iter().map(|(key, op, value)| (&**key, *op, value.as_deref()));
        let current = if change.replace { &none } else { current };
        penstock_config::alter_overrides(resource, current, edits).map(Arc::new)
    };
    match &change.resource {
        ConfigResource::Topic(name) => {
            let topic = topics::find(image, &TopicRef::Name(name.clone()))?;
            let overrides = altered(Resource::Topic, &topic.overrides)?;
            penstock_config::validate_topic_overrides(&overrides)?;
            tiering::check_settings(image, &topic.overrides, &overrides)?;
            tiering::check_return(&topic, &overrides)?;
            Ok(Record::TopicOverrides(topic.id, overrides))
        }
        ConfigResource::Broker(node) => {
            let current = image.broker_overrides.get(node);
            if current.is_none() && !image.brokers.contains_key(node) {
                let message = format!("Broker {node} is not registered.");
                return Err(ErrorCode::BrokerIdNotRegistered.because(message));
            }
            let overrides = altered(Resource::Broker, current.map_or(&none, |current| current))?;
            penstock_config::validate_broker_overrides(&overrides, false)?;
            cordon::check_setting(image, *node, &overrides)?;
            Ok(Record::BrokerOverrides(*node, overrides))
        }
        ConfigResource::Cluster => {
            let overrides = altered(Resource::Broker, &image.cluster_overrides)?;
            penstock_config::validate_broker_overrides(&overrides, true)?;
            Ok(Record::ClusterOverrides(overrides))
        }
        ConfigResource::Group(id) => {
            let current = image.group_overrides.get(id.as_str());
            let overrides = altered(Resource::Group, current.map_or(&none, |it| it))?;
            penstock_config::validate_group_overrides(&overrides)?;
            Ok(Record::GroupOverrides(id.as_str().into(), overrides))
        }
        ConfigResource::ClientMetrics(name) => {
            let current = image.client_metrics.get(name.as_str());
            let overrides = altered(Resource::ClientMetrics, current.map_or(&none, |it| it))?;
            let is_new = current.is_none() && !overrides.is_empty();
            if is_new && image.client_metrics.len() >= MAX_SUBSCRIPTIONS {
                return Err(ErrorCode::PolicyViolation.because(format!(
                    "The cluster has its limit of {MAX_SUBSCRIPTIONS} client metrics subscriptions."
                )));
            }
            penstock_config::validate_client_metrics(&overrides)?;
            Ok(Record::ClientMetrics(name.as_str().into(), overrides))
        }
    }
}

/// Clears the ELR wherever `min.insync.replicas` has changed since `before`. A partition without a
/// leader keeps its ELR, since its high watermark cannot move.
pub(super) fn clear_stale_elrs(delta: &mut MetadataDelta, before: &Image) {
    let now = delta.image();
    let min_isr_in = |image: &Image, topic: &Topic| image.configured_min_isr(&topic.overrides);
    let changed = now.topics.iter().filter(|(id, topic)| {
        before.topics.get(*id).map(|old| min_isr_in(before, old)) != Some(min_isr_in(now, topic))
    });
    let changed: BTreeSet<_> = changed.map(|(id, _)| *id).collect();
    if !changed.is_empty() {
        let affected = |topic: &Topic, partition: &Partition| {
            partition.leader.is_some() && changed.contains(&topic.id)
        };
        delta.edit_all(affected, |edit| edit.remove_from_elr(&edit.next.elr.clone()));
    }
}
