//! Plans groups' offsets. An offset is committed as the file has it, even outside its log.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use penstock_client::units::counted;
use penstock_client::{Client, Error, Metadata, TopicPartition};

use super::plan::{Action, Phase, Plan};
use crate::cluster::file::{Located, Offsets, at_line};

/// `counts` has the number of partitions of each topic, once the plan has been carried out.
pub fn plan(
    wanted: &BTreeMap<String, Located<Offsets>>,
    counts: &BTreeMap<&str, Option<i32>>,
    cluster: &Metadata,
    client: &mut Client,
    plan: &mut Plan,
) -> Result<()> {
    let mut all_moved = Vec::new();
    for (group, Located { line, value: offsets }) in wanted {
        offsets.iter().try_for_each(|(id, it)| {
            require_partition(id, counts).map_err(|why| at_line(it.line, why))
        })?;
        let current = client.committed(group).map_err(|error| at_line(*line, error))?;
        let listed = offsets.iter().map(|(id, offset)| (id.clone(), offset.value));
        let moved =
            BTreeMap::from_iter(listed.filter(|(id, offset)| current.get(id) != Some(offset)));
        if moved.is_empty() {
            continue;
        }
        require_idle(group, client).map_err(|error| at_line(*line, error))?;
        let details = moved.iter().map(|(id, new)| {
            format!("{id}: {} -> {new}", current.get(id).map_or("none".into(), ToString::to_string))
        });
        let action = if current.is_empty() { Action::Create } else { Action::Change };
        plan.show(action, format_args!("group {group}"), details.collect());
        all_moved.extend(moved.clone());
        let group = group.clone();
        plan.step(Phase::Build, move |client| Ok(client.commit(&group, &moved)?));
    }
    let online = all_moved
        .iter()
        .map(|(id, _)| id)
        .filter(|id| cluster.partition(id).is_some_and(|it| it.leader.is_some()));
    let online = BTreeSet::from_iter(online.cloned());
    let bounds = client.bounds(&Vec::from_iter(online))?;
    let past_end = all_moved.iter().filter(|(id, offset)| match bounds.get(id) {
        Some(log) => log.nearest(*offset) < *offset,
        None => cluster.partition(id).is_none() && offset.0 > 0,
    });
    if let count @ 1.. = past_end.count() {
        plan.warnings.push(format!(
            "Past the end of the log: {}. Consumers there will reset, or skip the records that are \
             written up to that offset.",
            counted(count, "offset")
        ));
    }
    plan_deletions(wanted, client, plan)
}

fn require_partition(
    id: &TopicPartition,
    counts: &BTreeMap<&str, Option<i32>>,
) -> Result<(), String> {
    let TopicPartition { topic, index } = id;
    match counts.get(topic.as_str()) {
        None => Err(format!("topic {topic} will not exist, so it cannot have offsets")),
        Some(None) if *index > 0 => Err(format!("give the new topic {topic} its partitions")),
        Some(Some(count)) if index >= count => {
            Err(format!("topic {topic} has no partition {index}"))
        }
        Some(_) => Ok(()),
    }
}

fn require_idle(group: &str, client: &mut Client) -> Result<(), Error> {
    match client.group(group) {
        Err(Error::NoSuchGroup(_)) => Ok(()),
        found => found?.require_idle(),
    }
}

/// A group without offsets is in no export, so its absence from a file deletes nothing.
fn plan_deletions(
    wanted: &BTreeMap<String, Located<Offsets>>,
    client: &mut Client,
    plan: &mut Plan,
) -> Result<()> {
    for group in client.group_ids()?.into_iter().filter(|group| !wanted.contains_key(group)) {
        if !client.committed(&group)?.is_empty() && plan.deletes(format_args!("group {group}")) {
            require_idle(&group, client)?;
            // Kafka deletes an empty group by itself once its topics are gone.
            plan.step(Phase::DeleteData, move |client| match client.delete_group(&group) {
                Err(Error::NoSuchGroup(_)) => Ok(()),
                outcome => Ok(outcome?),
            });
        }
    }
    Ok(())
}
