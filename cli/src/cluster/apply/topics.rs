//! Plans new topics, changes to topics, and their deletion.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use penstock_client::plan::Goal;
use penstock_client::units::show_size;
use penstock_client::{Client, Config, ConfigChange, Metadata, NewTopic, Resource};

use super::configs::{self, Difference};
use super::plan::{Action, Phase, Plan};
use crate::cluster::file::{Located, Topic, at_line};
use crate::config_changes::setting_text;
use crate::reassignments::execute;

type Topics = BTreeMap<String, Located<Topic>>;

pub fn plan(
    wanted: &Topics,
    cluster: &Metadata,
    client: &mut Client,
    plan: &mut Plan,
) -> Result<()> {
    let existing = wanted.keys().map(String::as_str).filter(|name| cluster.topic(name).is_some());
    let described = client.topic_configs(&Vec::from_iter(existing), &[])?;
    for (name, entry) in wanted {
        match cluster.topic(name).zip(described.get(name)) {
            Some((topic, configs)) => alter(topic, configs, entry, client, plan)?,
            None => create(name, entry, client, plan)?,
        }
    }
    let mut deletes_any = false;
    for topic in
        cluster.topics.iter().filter(|it| !it.is_internal && !wanted.contains_key(&it.name))
    {
        let name = topic.name.clone();
        if plan.deletes(Resource::Topic(&name)) {
            deletes_any = true;
            plan.step(Phase::DeleteData, move |client| Ok(client.delete_topic(&name)?));
        }
    }
    if deletes_any {
        // DeleteTopics cannot be validated, so this looks for the setting that would refuse it.
        let configs =
            cluster.brokers.first().and_then(|it| client.configs(Resource::Broker(it.id)).ok());
        let forbids =
            |it: &Config| it.name == "delete.topic.enable" && it.value.as_deref() == Some("false");
        ensure!(
            !configs.iter().flatten().any(forbids),
            "--prune would delete topics, and delete.topic.enable is false"
        );
        plan.warnings.push("Deleting a topic deletes its records.".into());
    }
    Ok(())
}

/// How many partitions each topic will have. `None` is the broker's default, for a new topic.
pub fn partition_counts<'a>(
    wanted: Option<&'a Topics>,
    cluster: &'a Metadata,
    prunes: bool,
) -> BTreeMap<&'a str, Option<i32>> {
    let is_pruned = |name| prunes && wanted.is_some_and(|wanted| !wanted.contains_key(name));
    let kept = cluster.topics.iter().filter(|topic| topic.is_internal || !is_pruned(&topic.name));
    let mut counts =
        BTreeMap::from_iter(kept.map(|it| (&*it.name, Some(it.partitions.len() as i32))));
    for (name, entry) in wanted.into_iter().flatten() {
        let count = counts.entry(name).or_default();
        *count = entry.value.partitions.as_ref().map(|it| it.value).or(*count);
    }
    counts
}

fn create(name: &str, entry: &Located<Topic>, client: &mut Client, plan: &mut Plan) -> Result<()> {
    let Topic { partitions, replication_factor, configs } = &entry.value;
    let values = configs.iter().map(|(key, it)| (key.clone(), it.value.clone()));
    let new = NewTopic {
        name: name.into(),
        partitions: partitions.as_ref().map(|it| it.value),
        replication_factor: replication_factor.as_ref().map(|it| it.value),
        configs: values.collect(),
    };
    if let Err(error) = client.check_topic(&new) {
        locate_refusal(&new, entry, client)?;
        return Err(at_line(entry.line, error));
    }
    let counts = [
        new.partitions.map(|count| format!("partitions: {count}")),
        new.replication_factor.map(|count| format!("replication_factor: {count}")),
    ];
    let settings = new.configs.iter().map(|(key, it)| format!("{key}: {}", setting_text(key, it)));
    let details = counts.into_iter().flatten().chain(settings).collect();
    plan.show(Action::Create, Resource::Topic(name), details);
    plan.step(Phase::Build, move |client| Ok(client.create_topic(&new).map(drop)?));
    Ok(())
}

/// Validates a refused topic one field at a time, and fails with the line of the field at fault.
fn locate_refusal(new: &NewTopic, entry: &Located<Topic>, client: &mut Client) -> Result<()> {
    let Topic { partitions, replication_factor, configs } = &entry.value;
    let mut check = |trial: &NewTopic, line: Option<usize>| {
        client.check_topic(trial).map_err(|error| at_line(line.unwrap_or(entry.line), error))
    };
    let (name, one) = (new.name.clone(), Some(1));
    let mut trial =
        NewTopic { name, partitions: one, replication_factor: Some(1), configs: Vec::new() };
    check(&trial, None)?;
    trial.partitions = new.partitions;
    check(&trial, partitions.as_ref().map(|it| it.line))?;
    trial.replication_factor = new.replication_factor;
    check(&trial, replication_factor.as_ref().map(|it| it.line))?;
    let changes: Vec<ConfigChange> =
        new.configs.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
    configs::check(&changes, configs, entry.line, |changes| {
        trial.configs =
            changes.iter().filter_map(|(key, it)| Some((key.clone(), it.clone()?))).collect();
        client.check_topic(&trial)
    })
}

/// The replication factor changes before partitions are added, so that new partitions get it too.
fn alter(
    topic: &penstock_client::Topic,
    current: &[Config],
    entry: &Located<Topic>,
    client: &mut Client,
    plan: &mut Plan,
) -> Result<()> {
    let (Topic { partitions, replication_factor, configs }, name) = (&entry.value, &topic.name);
    let resource = Resource::Topic(name);
    let Difference { changes, mut details } = configs::compare(resource, current, configs, plan);
    if !changes.is_empty() {
        configs::check(&changes, configs, entry.line, |it| client.check_configs(resource, it))?;
        let name = name.clone();
        plan.step(Phase::Build, move |client| {
            Ok(client.alter_configs(Resource::Topic(&name), &changes)?)
        });
    }
    let had = topic.replication_factor();
    if let Some(Located { line, value }) =
        replication_factor.as_ref().filter(|it| it.value as usize != had)
    {
        let (name, factor) = (name.clone(), *value as usize);
        let moves = client.plan(Goal::ReplicationFactor(&name, factor));
        let copied = show_size(moves.map_err(|error| at_line(*line, error))?.bytes_to_copy);
        let effect =
            if factor > had { format!("copies {copied}") } else { "deletes replicas".into() };
        details.push(format!("replication_factor: {had} -> {factor}, which {effect}"));
        // The reassignments are planned again, since earlier steps change where there is room.
        plan.step(Phase::Build, move |client| {
            let moves = client.plan(Goal::ReplicationFactor(&name, factor))?;
            execute(client, &moves, None)
        });
    }
    let had = topic.partitions.len() as i32;
    if let Some(&Located { line, value: count }) = partitions.as_ref().filter(|it| it.value != had)
    {
        if count < had {
            let cause =
                format!("topic {name} has {had} partitions, and partitions cannot be removed");
            return Err(at_line(line, cause));
        }
        client.check_growth(name, count).map_err(|error| at_line(line, error))?;
        details.push(format!("partitions: {had} -> {count}"));
        let name = name.clone();
        plan.step(Phase::Build, move |client| Ok(client.grow_topic(&name, count).map(drop)?));
    }
    if !details.is_empty() {
        plan.show(Action::Change, resource, details);
    }
    Ok(())
}
