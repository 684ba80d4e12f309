//! Plans changes to the settings of the cluster, a broker, a topic, a group or a subscription.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Error, Result};
use penstock_client::{Client, Config, ConfigChange, Metadata, Resource};
use penstock_core::NodeId;

use super::plan::{Action, Phase, Plan};
use crate::cluster::file::{Configs, Located, Named, NamedConfigs, at_line, is_exported};
use crate::config_changes::setting_text;

/// The changes to one resource's settings, and a line of text for each.
#[derive(Default)]
pub struct Difference {
    pub changes: Vec<ConfigChange>,
    pub details: Vec<String>,
}

pub fn plan_cluster(wanted: &Located<Configs>, client: &mut Client, plan: &mut Plan) -> Result<()> {
    plan_dynamic(Resource::Cluster, &wanted.value, wanted.line, client, plan)
}

pub fn plan_brokers(
    wanted: &BTreeMap<NodeId, Located<Configs>>,
    cluster: &Metadata,
    client: &mut Client,
    plan: &mut Plan,
) -> Result<()> {
    if let Some((id, entry)) = wanted.iter().find(|(id, _)| !cluster.is_live(**id)) {
        let cause = format!("the cluster has no live broker {id}; start it, or remove this entry");
        return Err(at_line(entry.line, cause));
    }
    let unlisted = Located { line: 1, value: Configs::new() };
    cluster.brokers.iter().try_for_each(|broker| {
        let Located { line, value } = wanted.get(&broker.id).unwrap_or(&unlisted);
        plan_dynamic(Resource::Broker(broker.id), value, *line, client, plan)
    })
}

fn plan_dynamic(
    resource: Resource<'static>,
    wanted: &Configs,
    line: usize,
    client: &mut Client,
    plan: &mut Plan,
) -> Result<()> {
    let current = client.configs(resource)?;
    let Difference { changes, details } = compare(resource, &current, wanted, plan);
    if !changes.is_empty() {
        check(&changes, wanted, line, |changes| client.check_configs(resource, changes))?;
        require_known(&changes, wanted, client)?;
        plan.show(Action::Change, resource, details);
        plan.step(Phase::Build, move |client| Ok(client.alter_configs(resource, &changes)?));
    }
    Ok(())
}

/// Plans the settings of groups or of subscriptions.
pub fn plan_named(
    resource: Named,
    wanted: &NamedConfigs,
    client: &mut Client,
    plan: &mut Plan,
) -> Result<()> {
    let mut names = BTreeSet::from_iter(client.config_resources(resource(""))?.unwrap_or_default());
    names.extend(wanted.keys().cloned());
    let unlisted = Located { line: 1, value: Configs::new() };
    for name in names {
        let Located { line, value: own } = wanted.get(&name).unwrap_or(&unlisted);
        let current = match client.configs(resource(&name)) {
            // An export leaves out what its user may not describe.
            Err(error) if error.is_acl_refusal() && !wanted.contains_key(&name) => continue,
            current => current.map_err(|error| at_line(*line, error))?,
        };
        let Difference { changes, details } = compare(resource(&name), &current, own, plan);
        if !changes.is_empty() {
            check(&changes, own, *line, |changes| client.check_configs(resource(&name), changes))?;
            plan.show(Action::Change, resource(&name), details);
            plan.step(Phase::Build, move |it| Ok(it.alter_configs(resource(&name), &changes)?));
        }
    }
    Ok(())
}

/// Kafka stores a broker setting of any name, so a misspelt one would seem to have been set.
fn require_known(changes: &[ConfigChange], wanted: &Configs, client: &mut Client) -> Result<()> {
    /// How the names begin of the settings that Kafka describes only once they are set.
    const UNDESCRIBED: [&str; 4] = [
        "listener.name.",
        "leader.replication.throttled.rate",
        "follower.replication.throttled.rate",
        "replica.alter.log.dirs.io.max.bytes.per.second",
    ];
    let Some(broker) = client.metadata(Some(&[]))?.brokers.pop() else { return Ok(()) };
    let described = client.configs(Resource::Broker(broker.id))?;
    for (key, Located { line, .. }) in changes.iter().filter_map(|it| wanted.get_key_value(&it.0)) {
        if !described.iter().any(|it| it.name == *key)
            && !UNDESCRIBED.iter().any(|it| key.starts_with(it))
        {
            return Err(at_line(*line, format_args!("{key} is not a broker setting")));
        }
    }
    Ok(())
}

pub fn compare(
    resource: Resource,
    current: &[Config],
    wanted: &Configs,
    plan: &mut Plan,
) -> Difference {
    let mut difference = Difference::default();
    let mut change = |old: &Config, new: Option<&str>, plan: &mut Plan| {
        let key = &old.name;
        let shown =
            |value: Option<&str>| value.map_or("default".into(), |it| setting_text(key, it));
        let before = shown(old.value.as_deref().filter(|_| old.is_override));
        difference.details.push(format!("{key}: {before} -> {}", shown(new)));
        difference.changes.push((key.clone(), new.map(String::from)));
        if old.may_delete_records(new) {
            plan.warnings.push(format!("Changing {key} of {resource} may delete records."));
        }
    };
    for (key, Located { value, .. }) in wanted {
        let unset = Config { name: key.clone(), ..Config::default() };
        let old = current.iter().find(|config| config.name == *key).unwrap_or(&unset);
        match &old.value {
            None if old.is_override => {
                let warning = format!("{key} of {resource} is secret, so it stays as it is.");
                plan.warnings.push(warning);
            }
            Some(before) if old.is_override && is_same(before, value) => {}
            _ => change(old, Some(value), plan),
        }
    }
    // An export leaves secret values out, so their absence from a file deletes nothing.
    let own = current.iter().filter(|config| is_exported(config) && config.value.is_some());
    for old in own.filter(|config| !wanted.contains_key(&config.name)) {
        if plan.may_delete(format_args!("{} of {resource}", old.name)) {
            change(old, None, plan);
        }
    }
    difference
}

/// Whether two values mean the same. A broker describes numbers, booleans and lists in its own
/// spelling.
fn is_same(one: &str, other: &str) -> bool {
    let normal = |value: &str| {
        let items = value.split(',').map(str::trim).map(|item| {
            let number = item.parse::<i64>().map(|it| it.to_string());
            let number = number.or_else(|_| item.parse::<f64>().map(|it| it.to_string()));
            let boolean = || item.to_lowercase().parse::<bool>().map(|it| it.to_string());
            number.or_else(|_| boolean()).unwrap_or(item.into())
        });
        Vec::from_iter(items)
    };
    normal(one) == normal(other)
}

/// Has the cluster validate changes. The error has the line of a setting that is refused on its own,
/// or else `line`.
pub fn check(
    changes: &[ConfigChange],
    wanted: &Configs,
    line: usize,
    mut validate: impl FnMut(&[ConfigChange]) -> penstock_client::Result<()>,
) -> Result<()> {
    let Err(error) = validate(changes) else { return Ok(()) };
    if error.code().is_none() || error.is_acl_refusal() {
        return Err(at_line(line, error));
    }
    let refused_alone = |change: &ConfigChange| -> Option<Error> {
        let line = wanted.get(&change.0)?.line;
        Some(at_line(line, validate(std::slice::from_ref(change)).err()?))
    };
    Err(changes.iter().find_map(refused_alone).unwrap_or_else(|| at_line(line, error)))
}
