//! Reads a cluster file, and makes every check that needs no cluster.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use penstock_client::TopicPartition;
use penstock_client::units::setting_value;
use penstock_core::protocol::INTERNAL_TOPICS;
use penstock_core::{NodeId, Offset};

use super::tree::{self, Node};
use super::{ClusterFile, Configs, Located, NamedConfigs, Offsets, Topic, VERSION, access};

const MAX_FILE_MIB: u64 = 64;

pub fn read(path: &Path) -> Result<ClusterFile> {
    let (mut bytes, max_bytes) = (Vec::new(), MAX_FILE_MIB << 20);
    std::fs::File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, "it has over {MAX_FILE_MIB} MiB");
    let root = tree::parse(&bytes)?;
    // The version comes first, since a later version may have other keys.
    let version = root.entries("the file")?.iter().find(|(key, _)| &**key == "version");
    let version = root.required(version.map(|(_, it)| it), &format!("`version: {VERSION}`"))?;
    if version.number::<u32>("version", 1)? != VERSION {
        return Err(version.error(format_args!("this release reads only version {VERSION}")));
    }
    let keys = [
        "version",
        "configs",
        "brokers",
        "topics",
        "users",
        "acls",
        "quotas",
        "client_metrics",
        "group_configs",
        "groups",
    ];
    let [_, configs, brokers, topics, users, acls, quotas, client_metrics, group_configs, groups] =
        root.fields("the file", keys)?;
    Ok(ClusterFile {
        configs: configs.map(|node| located(node, self::configs(node))).transpose()?,
        brokers: brokers.map(self::brokers).transpose()?,
        topics: topics.map(self::topics).transpose()?,
        users: users.map(|node| located(node, access::users(node))).transpose()?,
        acls: acls.map(access::acls).transpose()?,
        quotas: quotas.map(access::quotas).transpose()?,
        client_metrics: client_metrics.map(|it| named(it, "client_metrics")).transpose()?,
        group_configs: group_configs.map(|it| named(it, "group_configs")).transpose()?,
        groups: groups.map(self::groups).transpose()?,
    })
}

fn located<T>(node: &Node, value: Result<T>) -> Result<Located<T>> {
    Ok(Located { line: node.line, value: value? })
}

fn configs(node: &Node) -> Result<Configs> {
    let entries = node.entries("configs")?.iter().map(|(key, node)| {
        let items = node.one_or_more().iter().map(|item| item.text(key));
        let typed = items.collect::<Result<Vec<_>>>()?.join(",");
        let value = setting_value(key, typed.trim());
        let value = value.map_err(|cause| node.error(format_args!("{key}: {cause}")));
        Ok((key.to_string(), located(node, value)?))
    });
    entries.collect()
}

fn named(node: &Node, section: &str) -> Result<NamedConfigs> {
    let entries = node.entries(section)?.iter();
    entries.map(|(name, node)| Ok((name.to_string(), located(node, configs(node))?))).collect()
}

fn brokers(node: &Node) -> Result<BTreeMap<NodeId, Located<Configs>>> {
    let entries = node.entries("brokers")?.iter().map(|(id, node)| {
        let [own] = node.fields("a broker", ["configs"])?;
        let own = located(node, own.map_or(Ok(Configs::new()), configs))?;
        Ok((NodeId(node.number_in(id, "a broker's id", 0)?), own))
    });
    entries.collect()
}

fn topics(node: &Node) -> Result<BTreeMap<String, Located<Topic>>> {
    let mut metric_names = HashMap::new();
    let entries = node.entries("topics")?.iter().map(|(name, node)| {
        if INTERNAL_TOPICS.contains(&&**name) {
            return Err(node.error(format_args!("{name} is internal, and the brokers manage it")));
        }
        if let Some(other) = metric_names.insert(name.replace('.', "_"), name) {
            let cause = "metric names do not tell '.' from '_'";
            return Err(node.error(format_args!("topic {name} collides with {other}: {cause}")));
        }
        Ok((name.to_string(), located(node, topic(node))?))
    });
    entries.collect()
}

fn topic(node: &Node) -> Result<Topic> {
    let [partitions, factor, own] =
        node.fields("a topic", ["partitions", "replication_factor", "configs"])?;
    Ok(Topic {
        partitions: partitions.map(|it| located(it, it.number("partitions", 1))).transpose()?,
        replication_factor: (factor.map(|it| located(it, it.number("replication_factor", 1))))
            .transpose()?,
        configs: own.map(configs).transpose()?.unwrap_or_default(),
    })
}

fn groups(node: &Node) -> Result<BTreeMap<String, Located<Offsets>>> {
    let entries = node.entries("groups")?.iter();
    entries.map(|(id, node)| Ok((id.to_string(), located(node, offsets(node))?))).collect()
}

fn offsets(group: &Node) -> Result<Offsets> {
    let mut offsets = Offsets::new();
    for (topic, partitions) in group.entries("a group")? {
        for (index, node) in partitions.entries("a group's topic")? {
            let id = TopicPartition::new(topic, node.number_in(index, "a partition", 0)?);
            offsets.insert(id, located(node, node.number("an offset", 0).map(Offset))?);
        }
    }
    Ok(offsets)
}
