//! Reads a cluster file's users, ACLs and quotas.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_client::units::parse_byte_rate;
use penstock_core::access::{
    Acl, CLUSTER_NAME, Credential, Entity, EntityType, Operation, Pattern, PatternType, Permission,
    ResourceType, Rule, Scram, WILDCARD,
};
use penstock_security::sasl::scram::key_bytes;

use super::tree::{Node, repeated};
use super::{Located, Quotas, Users, entity_keys};
use crate::output::word;
use penstock_core::access::QuotaType;

pub fn users(node: &Node) -> Result<Users> {
    let mut users = Users::new();
    for (name, node) in node.entries("users")? {
        if !(1..=Scram::MAX_TEXT_BYTES).contains(&name.len()) {
            let max = Scram::MAX_TEXT_BYTES;
            return Err(node.error(format_args!("a user's name must have from 1 to {max} bytes")));
        }
        let given = Scram::ALL.into_iter().zip(node.fields("a user", Scram::ALL.map(Scram::name))?);
        let credentials = given.filter_map(|(scram, node)| Some((scram, node?)));
        let credentials = credentials.map(|(scram, node)| Ok((scram, credential(scram, node)?)));
        users.insert(name.to_string(), credentials.collect::<Result<_>>()?);
    }
    Ok(users)
}

/// No error quotes a salt or a key.
fn credential(scram: Scram, node: &Node) -> Result<Credential> {
    let [iterations, salt, stored_key, server_key] =
        node.fields("a credential", ["iterations", "salt", "stored_key", "server_key"])?;
    let binary = |field, key, sizes: RangeInclusive<usize>| {
        let field = node.required(field, key)?;
        let bytes = BASE64_STANDARD.decode(field.text(key)?).ok();
        bytes.filter(|it| sizes.contains(&it.len())).ok_or_else(|| {
            field.error(format_args!("{key} is not base64 of the right size; export it again"))
        })
    };
    let (count, (min, max)) =
        (node.required(iterations, "iterations")?, Scram::ITERATIONS.into_inner());
    let iterations = count.number("iterations", min.into())?;
    if iterations > max {
        return Err(count.error(format_args!("iterations must be at most {max}")));
    }
    let key_sizes = key_bytes(scram)..=key_bytes(scram);
    Ok(Credential {
        iterations,
        salt: binary(salt, "salt", 1..=Scram::MAX_TEXT_BYTES)?,
        stored_key: binary(stored_key, "stored_key", key_sizes.clone())?,
        server_key: binary(server_key, "server_key", key_sizes)?,
    })
}

/// One of `all`, in any of the spellings `describe-configs`, `DescribeConfigs` and `DESCRIBE_CONFIGS`.
fn choice<T: Copy + Debug>(node: &Node, key: &str, all: &[T]) -> Result<T> {
    let text = node.text(key)?;
    let bare = text.replace(['-', '_'], "");
    all.iter().copied().find(|it| format!("{it:?}").eq_ignore_ascii_case(&bare)).ok_or_else(|| {
        let all = Vec::from_iter(all.iter().map(word)).join(", ");
        node.error(format_args!("{key} cannot be {text}; it is one of {all}"))
    })
}

pub fn acls(node: &Node) -> Result<BTreeMap<Acl, usize>> {
    let mut acls = BTreeMap::new();
    for item in node.items("acls")? {
        for acl in acls_of_item(item)? {
            acl.check().map_err(|why| item.error(format_args!("the ACL is invalid: {why}")))?;
            if let Some(first) = acls.insert(acl, item.line) {
                return Err(repeated(item.line, "the ACL", first));
            }
        }
    }
    Ok(acls)
}

/// An ACL for each of the item's operations.
fn acls_of_item(item: &Node) -> Result<Vec<Acl>> {
    let keys = ["principal", "permission", "operation", "resource", "name", "pattern", "host"];
    let [principal, permission, operations, resource, name, kind, host] =
        item.fields("an ACL", keys)?;
    let resource = choice(item.required(resource, "resource")?, "resource", ResourceType::ALL)?;
    let name = match (resource, name) {
        (ResourceType::Cluster, None) => CLUSTER_NAME,
        _ => item.required(name, "name")?.text("name")?,
    };
    let kind =
        kind.map_or(Ok(PatternType::Literal), |it| choice(it, "pattern", PatternType::ALL))?;
    let principal = item.required(principal, "principal")?.text("principal")?;
    let permission =
        choice(item.required(permission, "permission")?, "permission", Permission::ALL)?;
    let host = host.map_or(Ok(WILDCARD), |it| it.text("host"))?;
    let acls = item.required(operations, "operation")?.one_or_more().iter().map(|operation| {
        let operation = choice(operation, "operation", Operation::ALL)?;
        let rule = Rule { principal: principal.into(), host: host.into(), operation, permission };
        Ok(Acl { pattern: Pattern { resource, kind, name: name.into() }, rule })
    });
    acls.collect()
}

pub fn quotas(node: &Node) -> Result<BTreeMap<Entity, Located<Quotas>>> {
    let mut all = BTreeMap::new();
    for item in node.items("quotas")? {
        let (entity, value) = quota(item)?;
        if let Some(first) = all.insert(entity.clone(), Located { line: item.line, value }) {
            return Err(repeated(item.line, format_args!("the quota of {entity}"), first.line));
        }
    }
    Ok(all)
}

fn quota(item: &Node) -> Result<(Entity, Quotas)> {
    let (mut entity, mut quotas) = (Entity::default(), Quotas::new());
    for (key, node) in item.entries("a quota")? {
        let kind = EntityType::ALL.into_iter().find(|it| entity_keys(*it).contains(&&**key));
        if let Some(kind) = kind {
            if entity.0.insert(kind, entity_name(kind, key, node)?).is_some() {
                let [named, default] = entity_keys(kind);
                return Err(node.error(format_args!("a quota has either {named} or {default}")));
            }
        } else if QuotaType::ALL.map(QuotaType::name).contains(&&**key) {
            quotas.insert(key.to_string(), Located { line: node.line, value: rate(key, node)? });
        } else {
            let keys = EntityType::ALL
                .into_iter()
                .flat_map(entity_keys)
                .chain(QuotaType::ALL.map(QuotaType::name));
            let keys = Vec::from_iter(keys).join(", ");
            return Err(node.error(format_args!("a quota has no key {key}; its keys are {keys}")));
        }
    }
    if entity.0.is_empty() {
        return Err(item.error("a quota needs user, client_id, ip or one of their defaults"));
    }
    Ok((entity, quotas))
}

/// The name that `key` gives, or `None` for a default.
fn entity_name(kind: EntityType, key: &str, node: &Node) -> Result<Option<String>> {
    let (text, [named, _]) = (node.text(key)?, entity_keys(kind));
    match kind {
        _ if key != named && text.eq_ignore_ascii_case("true") => Ok(None),
        _ if key != named => Err(node.error(format_args!("{key} can only be true"))),
        EntityType::Address if text.parse::<IpAddr>().is_err() => {
            Err(node.error(format_args!("{text} is not an IP address")))
        }
        _ => Ok(Some(text.into())),
    }
}

fn rate(key: &str, node: &Node) -> Result<f64> {
    let text = node.text(key)?;
    let with_unit = || key.ends_with("_byte_rate").then(|| parse_byte_rate(text).ok()).flatten();
    let rate = text.parse().ok().or_else(|| with_unit().map(|bytes| bytes as f64));
    let rate = rate.filter(|it: &f64| it.is_finite() && *it > 0.0);
    rate.ok_or_else(|| node.error(format_args!("{key} must be a rate above zero, not {text}")))
}
