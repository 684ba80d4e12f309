//! `penstock cluster export`.

use std::collections::BTreeSet;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_client::{Client, Config, ExportedCredentials, Metadata, QuotaValues, Resource};
use penstock_core::access::Entity;
use serde_json::{Map, Value, json};

use super::file::{Named, VERSION, entity_keys, is_exported, to_yaml};
use crate::output::{Output, print_stderr, printable};

#[derive(clap::Args)]
pub struct Args {
    /// Add users' SCRAM credentials, which only a super user may read. Guard the output
    #[arg(long)]
    credentials: bool,
    /// Leave out the groups' offsets, which change all the time
    #[arg(long)]
    no_offsets: bool,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let users = args.credentials.then(|| client.export_credentials()).transpose()?;
    let cluster = client.metadata_after_reassignments()?;
    let acls = client.acls_if_enabled()?.map(Vec::from_iter);
    let sections = [
        ("version", Some(VERSION.into())),
        ("configs", Some(overrides(Resource::Cluster, &client.configs(Resource::Cluster)?).into())),
        ("brokers", Some(brokers(&cluster, client)?)),
        ("topics", Some(topics(&cluster, client)?)),
        ("users", users.map(self::users)),
        ("acls", acls.map(|acls| crate::acl::to_json(&acls))),
        ("quotas", Some(client.quota_values()?.into_iter().map(quota).collect())),
        ("client_metrics", named(|name| Resource::ClientMetrics(name), client)?),
        ("group_configs", named(|id| Resource::Group(id), client)?),
        ("groups", (!args.no_offsets).then(|| groups(&cluster, client)).transpose()?),
    ];
    let present = sections.into_iter().filter_map(|(key, value)| Some((key.into(), value?)));
    let document = Map::from_iter(present);
    output.show(&to_yaml(&document), &document.into())
}

/// The settings that are set on the resource itself, and that belong in a file.
fn overrides(resource: Resource, configs: &[Config]) -> Map<String, Value> {
    let own = configs.iter().filter(|config| is_exported(config));
    let shown = own.filter_map(|Config { name, value, .. }| {
        if value.is_none() {
            let name = printable(name);
            print_stderr(&format!("warning: {name} of {resource} is secret, and is left out"));
        }
        Some((name.clone(), value.clone()?.into()))
    });
    shown.collect()
}

fn brokers(cluster: &Metadata, client: &mut Client) -> Result<Value> {
    let holders = cluster.partitions().flat_map(|partition| &partition.replicas);
    for id in BTreeSet::from_iter(holders).into_iter().filter(|id| !cluster.is_live(**id)) {
        print_stderr(&format!("warning: broker {id} is down, so its own settings are left out"));
    }
    let mut brokers = Map::new();
    for broker in &cluster.brokers {
        let resource = Resource::Broker(broker.id);
        let configs = overrides(resource, &client.configs(resource)?);
        if !configs.is_empty() {
            brokers.insert(broker.id.to_string(), json!({ "configs": configs }));
        }
    }
    Ok(brokers.into())
}

/// The settings of each group or subscription, or `None` if the cluster cannot list them.
fn named(resource: Named, client: &mut Client) -> Result<Option<Value>> {
    let Some(names) = client.config_resources(resource(""))? else { return Ok(None) };
    let mut all = Map::new();
    for name in &names {
        match client.configs(resource(name)) {
            Err(error) if error.is_acl_refusal() => {}
            configs => _ = all.insert(name.clone(), overrides(resource(name), &configs?).into()),
        }
    }
    Ok(Some(all.into()))
}

fn topics(cluster: &Metadata, client: &mut Client) -> Result<Value> {
    let names = cluster.topics.iter().filter(|it| !it.is_internal).map(|it| it.name.as_str());
    let described = client.topic_configs(&Vec::from_iter(names), &[])?;
    let topics = described.into_iter().filter_map(|(name, configs)| {
        let topic = cluster.topic(&name)?;
        let (partitions, factor) = (topic.partitions.len(), topic.replication_factor());
        let mut entry = json!({ "partitions": partitions, "replication_factor": factor });
        let configs = overrides(Resource::Topic(&name), &configs);
        if !configs.is_empty() {
            entry["configs"] = configs.into();
        }
        Some((name, entry))
    });
    Ok(topics.collect())
}

fn users(users: ExportedCredentials) -> Value {
    Value::from_iter(users.into_iter().map(|(name, credentials)| {
        let each = credentials.into_iter().map(|(scram, credential)| {
            let fields = json!({
                "iterations": credential.iterations,
                "salt": BASE64_STANDARD.encode(credential.salt),
                "stored_key": BASE64_STANDARD.encode(credential.stored_key),
                "server_key": BASE64_STANDARD.encode(credential.server_key),
            });
            (scram.name(), fields)
        });
        (name, Value::from_iter(each))
    }))
}

fn quota((entity, values): (Entity, QuotaValues)) -> Value {
    let parts = entity.0.into_iter().map(|(kind, name)| match (entity_keys(kind), name) {
        ([named, _], Some(name)) => (named.to_string(), name.into()),
        ([_, default], None) => (default.to_string(), true.into()),
    });
    let number =
        |value: f64| if value as u64 as f64 == value { json!(value as u64) } else { json!(value) };
    parts.chain(values.into_iter().map(|(name, value)| (name, number(value)))).collect()
}

fn groups(cluster: &Metadata, client: &mut Client) -> Result<Value> {
    let mut groups = json!({});
    for group in client.group_ids()? {
        for (id, offset) in client.committed(&group)? {
            if cluster.partition(&id).is_some() {
                groups[&group][&id.topic][id.index.to_string()] = offset.0.into();
            }
        }
    }
    Ok(groups)
}
