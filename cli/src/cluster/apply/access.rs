//! Plans changes to users, ACLs and quotas.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use penstock_client::{Client, QuotaValues};
use penstock_core::access::{Acl, Entity, EntityType, PatternType};

use super::plan::{Action, Phase, Plan};
use crate::acl::parse_host;
use crate::cluster::file::{Located, Quotas, Users, at_line};
use crate::output::word;

pub fn plan_users(wanted: &Located<Users>, client: &mut Client, plan: &mut Plan) -> Result<()> {
    let current = client.export_credentials().map_err(|error| at_line(wanted.line, error))?;
    let own_name = client.dialer().credentials().map(|own| own.user.clone());
    let mut imports = Vec::new();
    for (name, credentials) in &wanted.value {
        for (scram, new) in credentials {
            let old = current.get(name).and_then(|held| held.get(scram));
            if old != Some(new) {
                let action = if old.is_some() { Action::Change } else { Action::Create };
                plan.show(
                    action,
                    format_args!("{} credential of {name}", scram.name()),
                    Vec::new(),
                );
                imports.push((name.clone(), *scram, new.clone()));
            }
        }
    }
    if !imports.is_empty() {
        // The command's own credential changes last, as a new connection may then be refused.
        imports.sort_by_key(|(name, ..)| Some(name) == own_name.as_ref());
        plan.step(Phase::Users, move |client| {
            imports
                .iter()
                .try_for_each(|(name, scram, new)| client.import_credential(name, *scram, new))?;
            client.await_credentials(|seen| {
                imports.iter().all(|(name, scram, new)| {
                    seen.get(name).and_then(|it| it.get(scram)) == Some(new)
                })
            });
            Ok(())
        });
    }
    for (name, scram) in
        current.iter().flat_map(|(name, held)| held.keys().map(move |it| (name, *it)))
    {
        let listed = wanted.value.get(name).filter(|credentials| !credentials.is_empty());
        if listed.is_some_and(|credentials| credentials.contains_key(&scram))
            || !plan.deletes(format_args!("{} credential of {name}", scram.name()))
        {
            continue;
        }
        if listed.is_none() && Some(name) == own_name.as_ref() {
            let cause = format!("--prune would delete {name}, whom this command authenticates as");
            return Err(at_line(wanted.line, cause));
        }
        let name = name.clone();
        plan.step(Phase::Users, move |client| Ok(client.delete_credentials(&name, &[scram])?));
    }
    Ok(())
}

fn acl_text(Acl { pattern, rule }: &Acl) -> String {
    let prefix = if pattern.kind == PatternType::Prefixed { " (prefix)" } else { "" };
    let (permission, operation) = (word(rule.permission), word(rule.operation));
    let resource = format!("{} {}{prefix}", word(pattern.resource), pattern.name);
    format!("ACL: {permission} {} from {} to {operation} {resource}", rule.principal, rule.host)
}

pub fn plan_acls(
    wanted: &BTreeMap<Acl, usize>,
    client: &mut Client,
    plan: &mut Plan,
) -> Result<()> {
    let Some(current) = client.acls_if_enabled()? else {
        let cause = "the cluster takes no ACLs, since it has no authorizer.class.name";
        return wanted.values().min().map_or(Ok(()), |line| Err(at_line(*line, cause)));
    };
    let mut added = Vec::new();
    for (acl, line) in wanted.iter().filter(|(acl, _)| !current.contains(acl)) {
        let host = &acl.rule.host;
        parse_host(host).map_err(|why| at_line(*line, format_args!("host {host}: {why}")))?;
        plan.show(Action::Create, acl_text(acl), Vec::new());
        added.push(acl.clone());
    }
    if !added.is_empty() {
        plan.step(Phase::AddAcls, move |client| Ok(client.add_acls(&added)?));
    }
    let unlisted = current.into_iter().filter(|acl| !wanted.contains_key(acl));
    let removed = Vec::from_iter(unlisted.filter(|acl| plan.deletes(acl_text(acl))));
    if !removed.is_empty() {
        plan.step(Phase::RemoveAcls, move |client| Ok(client.remove_acls(&removed)?));
    }
    Ok(())
}

/// The entity with its IP address in one spelling, since a broker may store another than the file has.
fn canonical(entity: &Entity) -> Entity {
    let mut entity = entity.clone();
    if let Some(Some(name)) = entity.0.get_mut(&EntityType::Address)
        && let Ok(address) = name.parse::<IpAddr>()
    {
        *name = address.to_canonical().to_string();
    }
    entity
}

pub fn plan_quotas(
    wanted: &BTreeMap<Entity, Located<Quotas>>,
    client: &mut Client,
    plan: &mut Plan,
) -> Result<()> {
    let described = client.quota_values()?.into_iter();
    let mut current = BTreeMap::from_iter(described.map(|it| (canonical(&it.0), it)));
    let mut entries = Vec::new();
    for (entity, listed) in wanted {
        let key = canonical(entity);
        let (entity, old) = current.remove(&key).unwrap_or((key, QuotaValues::new()));
        entries.push((entity, old, Some(listed)));
    }
    entries.extend(current.into_values().map(|(entity, old)| (entity, old, None)));
    let mut alterations = Vec::new();
    for (entity, old, listed) in entries {
        let changes = quota_changes(&entity, &old, listed.map(|it| &it.value), plan);
        if changes.is_empty() {
            continue;
        }
        let checked = client.alter_quota_values(&entity, &changes, true);
        checked.map_err(|error| match listed {
            Some(listed) => at_line(listed.line, error),
            None => error.into(),
        })?;
        let shown = |value: Option<&f64>| value.map_or("none".into(), f64::to_string);
        let details = changes
            .iter()
            .map(|(key, new)| format!("{key}: {} -> {}", shown(old.get(key)), shown(new.as_ref())));
        let action = match listed {
            None => Action::Delete,
            Some(_) if old.is_empty() => Action::Create,
            Some(_) => Action::Change,
        };
        plan.show(action, format_args!("quota of {entity}"), details.collect());
        alterations.push((entity, changes));
    }
    if !alterations.is_empty() {
        plan.step(Phase::Build, move |client| alter_quotas(&alterations, client));
    }
    Ok(())
}

/// Each quota's name, and its new value or `None` to remove it.
type QuotaChanges = Vec<(String, Option<f64>)>;

fn quota_changes(
    entity: &Entity,
    old: &QuotaValues,
    listed: Option<&Quotas>,
    plan: &mut Plan,
) -> QuotaChanges {
    let differing =
        listed.into_iter().flatten().filter(|(key, new)| old.get(*key) != Some(&new.value));
    let unlisted = old.keys().filter(|key| listed.is_none_or(|it| !it.contains_key(*key)));
    let removed = unlisted.filter(|key| plan.may_delete(format_args!("{key} of {entity}")));
    let set = differing.map(|(key, new)| (key.clone(), Some(new.value)));
    set.chain(removed.map(|key| (key.clone(), None))).collect()
}

fn alter_quotas(alterations: &[(Entity, QuotaChanges)], client: &mut Client) -> Result<()> {
    for (entity, changes) in alterations {
        client.alter_quota_values(entity, changes, false)?;
    }
    client.await_quotas(|seen| {
        alterations.iter().all(|(entity, changes)| {
            changes
                .iter()
                .all(|(key, new)| seen.get(entity).and_then(|it| it.get(key)) == new.as_ref())
        })
    });
    Ok(())
}
