//! Creates and deletes a run's topics and groups, under names that no other run uses.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use penstock_client::{Client, Error, NewTopic, Position, TopicPartition};

use crate::Settings;

pub(crate) const ADMIN_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn names(count: u32) -> Vec<String> {
    let run = fastrand::u32(..);
    (0..count).map(|index| format!("penstock-bench-{run:08x}-{index}")).collect()
}

/// The group id of each subscription to a topic.
pub(crate) fn groups(topic: &str, settings: &Settings) -> impl Iterator<Item = String> {
    (0..settings.subscriptions).map(move |index| format!("{topic}-group-{index}"))
}

/// Waits until metadata lists `count` brokers. Just after a start, a node may not know of the
/// others yet.
pub(crate) fn await_brokers(client: &mut Client, count: usize) -> Result<()> {
    Ok(client.retry(|client| match client.metadata(Some(&[]))?.brokers.len() {
        live if live == count => Ok(()),
        live => Err(Error::Unavailable(format!("only {live} of {count} brokers have joined"))),
    })?)
}

/// Creates the topics, and returns once every partition has a leader that serves requests. A share
/// group is given its start, since it would otherwise skip what is written before its first fetch.
pub(crate) fn create(client: &mut Client, names: &[String], settings: &Settings) -> Result<()> {
    for name in names {
        penstock_host::check_interrupt()?;
        let topic = client.create_topic(&NewTopic {
            name: name.clone(),
            partitions: Some(settings.partitions.cast_signed()),
            replication_factor: settings.replication_factor.map(u16::cast_signed),
            configs: settings.topic_config.clone().into_iter().collect(),
        })?;
        let partitions = topic.partitions.into_iter().map(|partition| partition.id);
        let ends = client.list_offsets(&partitions.collect::<Vec<_>>(), Position::Latest)?;
        for group in groups(name, settings).filter(|_| settings.is_share()) {
            client.set_share_offsets(&group, &ends)?;
        }
    }
    Ok(())
}

/// Checks that each group has stored the offsets that its coordinator acknowledged.
pub(crate) fn check_commits(
    client: &mut Client,
    acknowledged: &BTreeMap<String, BTreeMap<TopicPartition, i64>>,
) -> Result<()> {
    for (group, offsets) in acknowledged {
        let stored = client.committed(group)?;
        for (partition, offset) in offsets {
            let found = stored.get(partition).map(|offset| offset.0);
            ensure!(
                found >= Some(*offset),
                "group {group} has lost a commit: offset {offset} of {partition} was acknowledged, \
                 and it has {}",
                found.map_or("none".into(), |found| found.to_string())
            );
        }
    }
    Ok(())
}

/// Deletes the topics and their groups, and skips any that were never created.
pub(crate) fn remove(client: &mut Client, names: &[String], settings: &Settings) -> Result<()> {
    for (index, name) in names.iter().enumerate() {
        // If this user may not describe a topic, this run did not create it.
        let failure = match client.topic(name) {
            Err(error) if error.is_acl_refusal() => continue,
            found => found.and_then(|_| client.delete_topic(name)).err(),
        };
        if let Some(error) = failure.filter(|error| !matches!(error, Error::NoSuchTopic(_))) {
            bail!("these topics are left on the cluster: {}. {error}", names[index..].join(", "));
        }
    }
    let subscribed = names.iter().filter(|_| settings.group_protocol.is_some());
    for group in subscribed.flat_map(|name| groups(name, settings)) {
        match client.delete_group(&group) {
            Ok(()) | Err(Error::NoSuchGroup(_)) => {}
            Err(error) if error.is_acl_refusal() => {}
            Err(error) => bail!("groups are left on the cluster, until they expire. {error}"),
        }
    }
    Ok(())
}
