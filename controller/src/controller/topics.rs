//! Creating and deleting topics. Every count is checked before anything is allocated for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_config::{default_replication_factor, validate_topic_overrides};
use penstock_core::metadata::{Image, ManifestHead, Nodes, Partition, Record, RemoteLog, Topic};
use penstock_core::protocol::{INTERNAL_TOPICS, MAX_NAME_BYTES, METADATA_TOPIC};
use penstock_core::tag_values::Restoration;
use penstock_core::{ErrorCode, LeaderEpoch, NodeId, TopicId, Uuid};
use tracing::{info, warn};

use super::cluster_settings::ClusterSettings;
use super::delta::MetadataDelta;
use super::{cordon, placement, reassignment};
use crate::{CreatedTopic, NewTopic, Outcome, TopicRef};

const MAX_PARTITIONS_PER_REQUEST: usize = 100_000;
pub const MAX_PARTITIONS: usize = 2_000_000;

pub(super) fn occurrences<T: Ord>(items: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

pub(super) fn create(
    delta: &mut MetadataDelta,
    settings: &ClusterSettings,
    rng: &mut fastrand::Rng,
    topics: &[NewTopic],
    validate_only: bool,
) -> Vec<Outcome<CreatedTopic>> {
    let wanted: usize = topics.iter().map(|topic| partition_count(settings, topic)).sum();
    if let Err(error) = check_count(delta.image(), wanted) {
        return vec![Err(error); topics.len()];
    }
    // Validation uses a throwaway delta, so that the topics are still checked against each other.
    let mut scratch = validate_only.then(|| delta.fork());
    let delta = scratch.as_mut().unwrap_or(delta);
    let names = occurrences(topics.iter().map(|topic| &topic.name));
    let create_one = |new: &NewTopic| {
        if names[&new.name] > 1 {
            let message = format!("The request names topic {} more than once.", new.name);
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        let topic = Arc::new(plan(delta.image(), settings, rng, new)?);
        delta.check_room()?;
        delta.push(Record::CreateTopic(topic.clone()));
        if !validate_only {
            announce(delta.image(), &topic);
        }
        Ok(CreatedTopic {
            id: if validate_only { TopicId::default() } else { topic.id },
            partitions: topic.partitions.len() as i32,
            replication_factor: topic.partitions[0].replicas.len() as i16,
        })
    };
    topics.iter().map(create_one).collect()
}

/// Creates a topic whose partitions go on where their manifests end, in a later leader epoch.
pub(super) fn restore(
    delta: &mut MetadataDelta,
    settings: &ClusterSettings,
    rng: &mut fastrand::Rng,
    new: &NewTopic,
    Restoration { id, heads }: &Restoration,
) -> Outcome<CreatedTopic> {
    let image = delta.image();
    check_count(image, partition_count(settings, new))?;
    let mut topic = Topic { id: *id, ..plan(image, settings, rng, new)? };
    let is_new = id.0 != Uuid::ZERO
        && !image.topics.contains_key(id)
        && !image.deleted_topics.contains_id(*id);
    let fits = |(index, head): (&i32, &ManifestHead)| {
        topic.partition(*index).is_some() && head.is_plausible()
    };
    if !(is_new && heads.iter().all(fits) && super::tiering::is_tiered(&new.overrides)) {
        let why = "A restored topic needs an unused id, tiered storage, and a partition for each manifest.";
        return Err(ErrorCode::InvalidRequest.because(why));
    }
    for (index, &manifest) in heads {
        let partition = Arc::make_mut(&mut topic.partitions[*index as usize]);
        partition.remote = Some(Box::new(RemoteLog { start: manifest.start, manifest }));
        partition.leader_epoch = LeaderEpoch(manifest.last_epoch.0 + 1);
    }
    let topic = Arc::new(topic);
    delta.check_room()?;
    delta.push(Record::CreateTopic(topic.clone()));
    announce(delta.image(), &topic);
    let (partitions, replication_factor) =
        (topic.partitions.len() as i32, topic.partitions[0].replicas.len() as i16);
    Ok(CreatedTopic { id: *id, partitions, replication_factor })
}

fn partition_count(settings: &ClusterSettings, new: &NewTopic) -> usize {
    match new.partitions {
        _ if !new.assignments.is_empty() => new.assignments.len(),
        -1 => settings.effective.num_partitions,
        count => count.max(0) as usize,
    }
}

pub(super) fn check_count(image: &Image, wanted: usize) -> Outcome {
    let held: usize = image.load.values().map(|load| load.preferred as usize).sum();
    let message = if wanted > MAX_PARTITIONS_PER_REQUEST {
        format!("One request may create {MAX_PARTITIONS_PER_REQUEST} partitions, not {wanted}.")
    } else if held + wanted > MAX_PARTITIONS {
        format!("A cluster may hold {MAX_PARTITIONS} partitions, and this one has {held}.")
    } else {
        return Ok(());
    };
    Err(ErrorCode::PolicyViolation.because(message))
}

fn plan(
    image: &Image,
    settings: &ClusterSettings,
    rng: &mut fastrand::Rng,
    new: &NewTopic,
) -> Outcome<Topic> {
    check_name(image, &new.name)?;
    validate_topic_overrides(&new.overrides)?;
    super::tiering::check_settings(image, &Default::default(), &new.overrides)?;
    let assignments = match new.assignments.is_empty() {
        true => placed(image, settings, rng, new)?,
        false => assigned(image, new)?,
    };
    let partitions = assignments.into_iter().map(|replicas| new_partition(image, replicas));
    let mut ids = std::iter::repeat_with(|| TopicId(Uuid::random(rng)));
    Ok(Topic {
        id: ids.find(|id| !image.topics.contains_key(id)).expect("the supply is endless"),
        name: new.name.as_str().into(),
        overrides: Arc::new(new.overrides.clone()),
        partitions: partitions.collect(),
    })
}

pub(super) fn new_partition(image: &Image, replicas: Nodes) -> Arc<Partition> {
    let isr: Nodes = replicas.iter().copied().filter(|node| image.is_active(*node)).collect();
    Arc::new(Partition { leader: isr.first().copied(), isr, replicas, ..Partition::default() })
}

fn announce(image: &Image, topic: &Topic) {
    let (name, count, first) = (&topic.name, topic.partitions.len(), &topic.partitions[0]);
    let (id, factor) = (topic.id, first.replicas.len());
    info!("creating topic {name} ({id}): {count} partitions, replication factor {factor}");
    if factor > 1 && image.min_isr(topic, first) == factor {
        warn!(
            "topic {name} has {factor} replicas and min.insync.replicas needs them all, so one \
             fault will stop its acks=all writes"
        );
    }
}

/// Validates a topic's name, regardless of which topics exist.
pub fn check_topic_name(name: &str) -> Outcome {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let message = if name.is_empty() || name.len() > MAX_NAME_BYTES {
        format!("A topic's name must have 1 to {MAX_NAME_BYTES} characters.")
    } else if name == "." || name == ".." {
        format!("A topic cannot be named {name:?}.")
    } else if !name.bytes().all(legal) {
        format!("Topic name {name:?} may hold only ASCII letters, digits, '.', '_' and '-'.")
    } else {
        return Ok(());
    };
    Err(ErrorCode::InvalidTopic.because(message))
}

pub(super) fn check_name(image: &Image, name: &str) -> Outcome {
    check_topic_name(name)?;
    if name == METADATA_TOPIC {
        let message = format!("The name {name} is reserved for the metadata log.");
        return Err(ErrorCode::InvalidRequest.because(message));
    }
    if image.names.contains_key(name) {
        // Clients match on the text of this message.
        let message = format!("Topic '{name}' already exists.");
        return Err(ErrorCode::TopicAlreadyExists.because(message));
    }
    let Some(other) = colliding_name(image, name) else { return Ok(()) };
    let message =
        format!("Topic {name} collides with {other}: metric names do not tell '.' from '_'.");
    Err(ErrorCode::InvalidTopic.because(message))
}

/// Finds a topic whose name differs only in '.' and '_'. The search follows only existing prefixes.
fn colliding_name(image: &Image, name: &str) -> Option<String> {
    let is_taken = |prefix: &String| {
        image.names.get_next(prefix.as_str()).is_some_and(|(next, _)| next.starts_with(prefix))
    };
    let mut parts = name.split(['.', '_']);
    let mut prefixes = vec![parts.next()?.to_owned()];
    for part in parts {
        let longer = prefixes.iter().flat_map(|it| ['.', '_'].map(|c| format!("{it}{c}{part}")));
        prefixes = longer.filter(is_taken).collect();
    }
    prefixes.into_iter().find(|other| image.names.contains_key(other.as_str()))
}

fn placed(
    image: &Image,
    settings: &ClusterSettings,
    rng: &mut fastrand::Rng,
    new: &NewTopic,
) -> Outcome<Vec<Nodes>> {
    let replication_factor = match new.replication_factor {
        -1 => default_factor(image, settings, &new.name),
        count @ 1.. => count as usize,
        _ => {
            let message = "The replication factor must be positive, or -1 for the default.";
            return Err(ErrorCode::InvalidReplicationFactor.because(message));
        }
    };
    let partitions = partition_count(settings, new);
    if partitions == 0 {
        let message = "The number of partitions must be positive, or -1 for the default.";
        return Err(ErrorCode::InvalidPartitions.because(message));
    }
    place(image, partitions, replication_factor, rng)
}

/// The replication factor of a topic whose creator names none. Groups and transactions cannot wait
/// for a cordon to end, so an internal topic starts without the cordoned brokers and gains them later.
fn default_factor(image: &Image, settings: &ClusterSettings, name: &str) -> usize {
    let brokers = image.brokers.len();
    let factor = settings.effective.replication_factor(name);
    let factor = factor.unwrap_or(default_replication_factor(brokers));
    match INTERNAL_TOPICS.contains(&name) && factor <= brokers {
        true => factor.min(placement::uncordoned(image).count().max(1)),
        false => factor,
    }
}

pub(super) fn place(
    image: &Image,
    partitions: usize,
    replication_factor: usize,
    rng: &mut fastrand::Rng,
) -> Outcome<Vec<Nodes>> {
    let refuse = |why: String| Err(ErrorCode::InvalidReplicationFactor.because(why));
    let brokers = image.brokers.len();
    if replication_factor > brokers {
        return refuse(format!(
            "A replication factor of {replication_factor} needs as many brokers, and the cluster has {brokers}."
        ));
    }
    let cordoned = Vec::from_iter(image.brokers.keys().filter(|node| image.is_cordoned(**node)));
    if replication_factor > brokers - cordoned.len() {
        return refuse(format!(
            "A replication factor of {replication_factor} needs as many brokers, and of the \
             cluster's {brokers}, these are cordoned: {cordoned:?}."
        ));
    }
    if placement::uncordoned(image).all(|broker| broker.fenced) {
        let or_cordoned = if cordoned.is_empty() { "" } else { " or cordoned" };
        return refuse(format!("Every broker is fenced{or_cordoned}."));
    }
    Ok(placement::place(image, partitions, replication_factor, rng))
}

fn assigned(image: &Image, new: &NewTopic) -> Outcome<Vec<Nodes>> {
    if new.partitions != -1 || new.replication_factor != -1 {
        let message = "With an assignment, the partition count and replication factor must be -1.";
        return Err(ErrorCode::InvalidRequest.because(message));
    }
    let mut sorted: Vec<_> = new.assignments.iter().collect();
    sorted.sort_by_key(|(index, _)| *index);
    if !sorted.iter().map(|(index, _)| *index).eq(0..sorted.len() as i32) {
        let message = "Partitions must be numbered from 0, with no gap or repeat.";
        return Err(ErrorCode::InvalidReplicaAssignment.because(message));
    }
    sorted.iter().try_for_each(|(_, nodes)| cordon::check_added(image, nodes))?;
    let factor = sorted[0].1.len();
    sorted.iter().map(|(index, nodes)| check_new_partition(image, *index, nodes, factor)).collect()
}

pub(super) fn check_new_partition(
    image: &Image,
    index: i32,
    replicas: &[NodeId],
    replication_factor: usize,
) -> Outcome<Nodes> {
    let refuse = |why: String| Err(ErrorCode::InvalidReplicaAssignment.because(why));
    reassignment::check_replicas(image, replicas)?;
    if replicas.len() != replication_factor {
        return refuse("Every partition must have the same number of replicas.".into());
    }
    if !replicas.iter().any(|node| image.is_active(*node)) {
        return refuse(format!("Every broker assigned to partition {index} is fenced."));
    }
    Ok(Nodes::from_slice(replicas))
}

pub(super) fn delete(
    delta: &mut MetadataDelta,
    settings: &ClusterSettings,
    topics: &[TopicRef],
) -> Vec<Outcome<(TopicId, String)>> {
    if !settings.effective.delete_topic_enable {
        let message = "Topics cannot be deleted while delete.topic.enable is false.";
        return vec![Err(ErrorCode::TopicDeletionDisabled.because(message)); topics.len()];
    }
    let found: Vec<_> = topics.iter().map(|topic| find(delta.image(), topic)).collect();
    let mentions = occurrences(found.iter().flatten().map(|topic| topic.id));
    let delete_one = |topic: Outcome<Arc<Topic>>| {
        let Topic { id, name, .. } = &*topic?;
        if mentions[id] > 1 {
            let message = format!("The request names topic {name} more than once.");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        info!("deleting topic {name} ({id})");
        delta.push(Record::DeleteTopic(*id));
        Ok((*id, name.to_string()))
    };
    found.into_iter().map(delete_one).collect()
}

pub(super) fn find(image: &Image, topic: &TopicRef) -> Outcome<Arc<Topic>> {
    match topic {
        TopicRef::Name(name) => image.topic_named(name).cloned().ok_or_else(|| {
            ErrorCode::UnknownTopicOrPartition.because(format!("There is no topic {name}."))
        }),
        TopicRef::Id(id) => image.topics.get(id).cloned().ok_or_else(|| {
            ErrorCode::UnknownTopicId.because(format!("There is no topic with id {id}."))
        }),
    }
}
