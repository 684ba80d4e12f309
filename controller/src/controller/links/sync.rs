//! Creates, grows and configures a link's topics, and keeps its ACLs. A request may be old or repeated, so
//! each topic is checked again here.

use std::collections::BTreeSet;
use std::sync::Arc;

use penstock_config::validate_topic_overrides;
use penstock_core::access::{Acl, AclFilter, Change};
use penstock_core::metadata::{LinkState, Overrides, PartitionLink, Record, Topic, TopicLink};
use penstock_core::{ErrorCode, LeaderEpoch, Offset};

use super::super::cluster_settings::ClusterSettings;
use super::super::delta::MetadataDelta;
use super::super::{access, configs, create_partitions, tiering, topics};
use crate::{LinkSync, NewPartitions, NewTopic, Outcome, TopicSync};

pub(in crate::controller) fn sync(
    delta: &mut MetadataDelta,
    settings: &ClusterSettings,
    rng: &mut fastrand::Rng,
    sync: LinkSync,
) -> Outcome<Vec<Outcome>> {
    let (name, before) = (sync.link, delta.image().clone());
    let mut link = super::find(delta, &name)?;
    if link.state != LinkState::Active || !sync.topics.iter().all(|it| it.link.is_of(&name, &link))
    {
        return Err(ErrorCode::InvalidRequest.because(format!("Link {name} has changed.")));
    }
    delta.check_room()?;
    if let Some(wanted) = sync.acls.filter(|_| link.options.copies_acls) {
        link.acls = sync_acls(delta, &link.acls, wanted);
    }
    link.source.brokers = sync.brokers.unwrap_or(link.source.brokers);
    if *before.links[name.as_str()] != link {
        delta.push(Record::Link(name.into(), Some(Arc::new(link))));
    }
    let outcomes = sync.topics.into_iter().map(|it| sync_topic(delta, settings, rng, it)).collect();
    configs::clear_stale_elrs(delta, &before);
    Ok(outcomes)
}

/// Returns the ACLs that the link then owns. One that this cluster had already is never the link's.
fn sync_acls(
    delta: &mut MetadataDelta,
    owned: &BTreeSet<Acl>,
    wanted: BTreeSet<Acl>,
) -> BTreeSet<Acl> {
    let present = BTreeSet::from_iter(delta.image().access.acls.matching(&AclFilter::default()));
    let (added, removed) = (&wanted - &present, &(owned - &wanted) & &present);
    let changes = added.iter().cloned().map(Change::AddAcl);
    changes
        .chain(removed.into_iter().map(Change::RemoveAcl))
        .for_each(|it| access::push(delta, it));
    &(owned & &wanted) | &added
}

fn sync_topic(
    delta: &mut MetadataDelta,
    settings: &ClusterSettings,
    rng: &mut fastrand::Rng,
    TopicSync { name, partitions, mut link, reverses }: TopicSync,
) -> Outcome {
    let local = delta.image().topic_named(&name).cloned();
    let earlier = local.as_ref().and_then(|it| delta.image().topic_links.get(&it.id)).cloned();
    let is_same = |it: &TopicLink| {
        (&it.source_cluster, it.source_topic) == (&link.source_cluster, link.source_topic)
    };
    let may_reverse =
        |it: &TopicLink| it.is_promoted && (!is_same(it) || it.reversals < link.reversals);
    match (&local, earlier.as_deref(), reverses) {
        (None, _, None) => {
            let (name, overrides, assignments) = (name.clone(), link.settings.clone(), Vec::new());
            let new = NewTopic { name, partitions, replication_factor: -1, assignments, overrides };
            topics::create(delta, settings, rng, &[new], false).remove(0)?;
        }
        (Some(topic), Some(earlier), _)
            if !earlier.is_promoted && earlier.link == link.link && is_same(earlier) =>
        {
            let record = configure(delta, topic, &earlier.settings, &link.settings)?;
            delta.push(record);
            link = TopicLink { settings: link.settings, ..earlier.clone() };
        }
        (Some(topic), earlier, Some((id, offsets)))
            if topic.id == id && earlier.is_none_or(may_reverse) =>
        {
            // The source may have no bucket, and so lack the settings that keep this one's records.
            let mut replaced = Overrides::clone(&topic.overrides);
            replaced.retain(|name, _| !name.starts_with("remote.") && !name.starts_with("local."));
            let record = configure(delta, topic, &replaced, &link.settings)?;
            reverse(delta, topic, &offsets)?;
            delta.push(record);
        }
        _ => return Err(ErrorCode::TopicAlreadyExists.because("The topic here is not the link's.")),
    }
    let topic = delta.image().topic_named(&name).expect("it exists by now").clone();
    let more = NewPartitions { topic: name, total: partitions, assignments: None };
    let grown = (topic.partitions.len() < partitions as usize)
        .then(|| create_partitions::add(delta, rng, &more, &mut 0, false));
    let all = delta.image().topics[&topic.id].clone();
    let new =
        all.iter().filter(|(_, partition)| partition.link.is_none()).map(|(id, partition)| {
            let mut partition = partition.clone();
            Arc::make_mut(&mut partition).link = Some(Box::default());
            (id.index, partition)
        });
    delta.push(Record::Partitions { topic: topic.id, changed: new.collect() });
    delta.push(Record::TopicLink(topic.id, Arc::new(link)));
    grown.unwrap_or(Ok(()))
}

/// Applies what has changed on the source, so that a setting which was changed here stays until then.
fn configure(
    delta: &MetadataDelta,
    topic: &Topic,
    before: &Overrides,
    now: &Overrides,
) -> Outcome<Record> {
    let mut overrides = Overrides::clone(&topic.overrides);
    overrides.retain(|name, _| now.contains_key(name) || !before.contains_key(name));
    overrides
        .extend(now.clone().into_iter().filter(|(name, value)| before.get(name) != Some(value)));
    validate_topic_overrides(&overrides)?;
    tiering::check_settings(delta.image(), &topic.overrides, &overrides)?;
    tiering::check_return(topic, &overrides)?;
    Ok(Record::TopicOverrides(topic.id, Arc::new(overrides)))
}

/// Links a topic that was the source of its new source, from the offsets at which that was promoted.
fn reverse(delta: &mut MetadataDelta, topic: &Topic, offsets: &[Offset]) -> Outcome {
    for (id, partition) in topic.iter() {
        let cause = match offsets.get(id.index as usize) {
            None => "The topic has more partitions here than on the source.".into(),
            Some(offset) if partition.remote.as_ref().is_some_and(|it| it.end() > *offset) => {
                format!(
                    "Tiered storage has records of partition {} from after offset {offset}, where the source \
                 was promoted. Delete the topic here to have it copied whole.",
                    id.index
                )
            }
            _ => continue,
        };
        return Err(ErrorCode::PolicyViolation.because(cause));
    }
    tracing::info!("topic {} is linked in reverse, from offsets {offsets:?}", topic.name);
    for ((id, _), &offset) in topic.iter().zip(offsets) {
        delta.edit(id, |edit| {
            let reversed = Some((LeaderEpoch(edit.next.leader_epoch.0 + 1), offset));
            edit.next.link = Some(Box::new(PartitionLink { reversed, ..PartitionLink::default() }));
            edit.bump_leader_epoch();
        });
    }
    Ok(())
}
