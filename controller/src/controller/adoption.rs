//! Adoption: partitions that the metadata has lost come back from the brokers' directories. They
//! start without a leader, so the replicas' logs are compared and the most complete one leads.

use std::sync::Arc;

use penstock_config::validate_topic_overrides;
use penstock_core::metadata::{Partition, Record, Topic};
use penstock_core::{ErrorCode, TopicId, Uuid};

use super::delta::MetadataDelta;
use super::topics::{check_count, check_name, check_new_partition};
use crate::recovery::{LOST_EPOCHS, unused_leader_epoch};
use crate::{CreatedTopic, NewTopic, Outcome};

/// Creates the topic, or adds the partitions to it if the metadata has its first ones. The topic
/// keeps `lost_id`, unless a topic of another name has that id.
pub(super) fn adopt(
    delta: &mut MetadataDelta,
    rng: &mut fastrand::Rng,
    lost_id: TopicId,
    new: &NewTopic,
    wall_ms: i64,
) -> Outcome<CreatedTopic> {
    let (image, name) = (delta.image(), &new.name);
    let refuse = |why: String| Err(ErrorCode::InvalidRequest.because(why));
    let is_taken = image.topics.get(&lost_id).is_some_and(|topic| *topic.name != **name);
    let id = if is_taken { TopicId(Uuid::random(rng)) } else { lost_id };
    let held = match image.topics.get(&id) {
        Some(topic) if !new.overrides.is_empty() => {
            return refuse(format!("Topic {} exists, and keeps its settings.", topic.name));
        }
        Some(topic) => topic.partitions.len(),
        None if id.0 == Uuid::ZERO || image.deleted_topics.contains_id(id) => {
            return refuse(format!("Topic id {id} is reserved, or its topic was deleted."));
        }
        None => check_name(image, name).map(|()| 0)?,
    };
    validate_topic_overrides(&new.overrides)?;
    super::tiering::check_settings(image, &Default::default(), &new.overrides)?;
    check_count(image, new.assignments.len())?;
    let total = held + new.assignments.len();
    if total == held || !new.assignments.iter().map(|it| it.0).eq(held as i32..total as i32) {
        let message = format!("The partitions to adopt must be numbered from {held}, in order.");
        return Err(ErrorCode::InvalidReplicaAssignment.because(message));
    }
    let factor = new.assignments[0].1.len();
    let partitions = new.assignments.iter().map(|(index, replicas)| {
        let partition = Partition {
            replicas: check_new_partition(image, *index, replicas, factor)?,
            leader_epoch: unused_leader_epoch(image, wall_ms),
            partition_epoch: LOST_EPOCHS,
            adopts: Some(lost_id),
            ..Partition::default()
        };
        Ok((*index, Arc::new(partition)))
    });
    let changed = partitions.collect::<Outcome<_>>()?;
    delta.check_room()?;
    if held == 0 {
        let (name, overrides) = (name.as_str().into(), Arc::new(new.overrides.clone()));
        let topic = Topic { id, name, overrides, partitions: Default::default() };
        delta.push(Record::CreateTopic(Arc::new(topic)));
    }
    delta.push(Record::Partitions { topic: id, changed });
    tracing::info!("adopting partitions {held} to {} of topic {name} ({id})", total - 1);
    Ok(CreatedTopic { id, partitions: total as i32, replication_factor: factor as i16 })
}
