//! Adding partitions to a topic.

use penstock_core::ErrorCode;
use penstock_core::metadata::{Image, Nodes, Record, Topic};

use super::cordon;
use super::delta::MetadataDelta;
use super::topics::{check_count, check_new_partition, new_partition, occurrences, place};
use crate::{NewPartitions, Outcome};

pub(super) fn grow(
    delta: &mut MetadataDelta,
    rng: &mut fastrand::Rng,
    asked: &[NewPartitions],
    validate_only: bool,
) -> Vec<Outcome> {
    let names = occurrences(asked.iter().map(|more| &more.topic));
    let mut added = 0;
    let grow_one = |more: &NewPartitions| {
        let (image, name) = (delta.image(), &more.topic);
        if names[name] > 1 {
            let message = format!("The request names topic {name} more than once.");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        if let Some(link) = image.names.get(name.as_str()).and_then(|id| image.link_of(*id)) {
            let message =
                format!("Topic {name} gets its partitions from the source of link {}.", link.link);
            return Err(ErrorCode::PolicyViolation.because(message));
        }
        add(delta, rng, more, &mut added, validate_only)
    };
    asked.iter().map(grow_one).collect()
}

/// `added` counts the partitions of the whole request.
pub(super) fn add(
    delta: &mut MetadataDelta,
    rng: &mut fastrand::Rng,
    more: &NewPartitions,
    added: &mut usize,
    validate_only: bool,
) -> Outcome {
    let (image, name) = (delta.image(), &more.topic);
    let topic = image.topic_named(name).ok_or_else(|| {
        ErrorCode::UnknownTopicOrPartition.because(format!("There is no topic {name}."))
    })?;
    let held = topic.partitions.len() as i32;
    if more.total <= held {
        let message =
            format!("Topic {name} has {held} partitions, and their number can only grow.");
        return Err(ErrorCode::InvalidPartitions.because(message));
    }
    let count = (more.total - held) as usize;
    check_count(image, *added + count)?;
    let assignments = assignments(image, topic, more, count, rng)?;
    *added += count;
    if !validate_only {
        tracing::info!("topic {name} grows from {held} partitions to {}", more.total);
        let partitions = assignments.into_iter().map(|replicas| new_partition(image, replicas));
        let changed = (held..).zip(partitions);
        delta.push(Record::Partitions { topic: topic.id, changed: changed.collect() });
    }
    Ok(())
}

fn assignments(
    image: &Image,
    topic: &Topic,
    more: &NewPartitions,
    count: usize,
    rng: &mut fastrand::Rng,
) -> Outcome<Vec<Nodes>> {
    let factor = topic.partitions[0].replication_factor();
    let Some(given) = &more.assignments else { return place(image, count, factor, rng) };
    if given.len() != count {
        let message =
            format!("{count} partitions are to be added, and {} are assigned.", given.len());
        return Err(ErrorCode::InvalidReplicaAssignment.because(message));
    }
    given.iter().try_for_each(|replicas| cordon::check_added(image, replicas))?;
    let indexed = (topic.partitions.len() as i32..).zip(given);
    indexed.map(|(index, replicas)| check_new_partition(image, index, replicas, factor)).collect()
}
