//! Checks whether a log directory is too full for produces.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result};
use penstock_client::units::show_size;
use penstock_client::{Client, LogDir, is_compact_only};

use super::{Check, Cluster};
use crate::quoted;
use crate::report::CheckResults;
use crate::report::Severity::Critical;

pub const FULL: Check = Check {
    id: "disk-full",
    why: "Writes to every partition in it are refused until there is room. Lowering retention is \
          slow to make any, and retention.bytes never deletes a partition's only segment.",
    run: full,
};

fn full(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    cluster.each_log_dir(results, |place, dir, results| {
        let space = dir.space.with_context(|| format!("the free space of {place} is not given"))?;
        let left = show_size(space.free_bytes);
        if space.is_full() {
            let (total, held) = (show_size(space.total_bytes), dir.replicas.values().sum());
            let found = format!(
                "{place} is full: {left} of {total} is left for records, and its logs hold {}",
                show_size(held)
            );
            let others = format!("# Grow the filesystem of {place}, or remove other files from it");
            let fix = deletion(cluster, dir, space.min_free_bytes());
            results.find(Critical, found, [others].into_iter().chain(fix));
        } else {
            results.pass(format!("{place} has {left} left for records"));
        }
        Ok(())
    })
}

/// The command that empties the directory's largest topic, if that holds enough to matter.
fn deletion(cluster: &Cluster, dir: &LogDir, enough: u64) -> Option<String> {
    let mut topics = BTreeMap::<_, (u64, Vec<_>)>::new();
    for (id, size) in dir.replicas.iter().filter(|(_, size)| **size > 0) {
        let (held, indexes) = topics.entry(&id.topic).or_default();
        *held += size;
        indexes.push(id.index);
    }
    let known = topics.into_iter().filter_map(|(name, (held, indexes))| {
        Some((cluster.metadata.topic(name).filter(|it| !it.is_internal)?, held, indexes))
    });
    let largest = known.min_by_key(|(_, held, _)| Reverse(*held));
    let (topic, held, mut indexes) = largest.filter(|(_, held, _)| *held >= enough)?;
    let policy = cluster.setting::<String>(topic, "cleanup.policy");
    let name = quoted(&topic.name);
    let arguments = if policy.is_ok_and(|policy| is_compact_only(&policy)) {
        format!("topic delete {name}")
    } else {
        indexes.sort();
        let indexes: Vec<_> = indexes.iter().map(i32::to_string).collect();
        format!("topic trim {name} --all --partition {}", indexes.join(","))
    };
    Some(format!("{}  # DELETES these {} of records", cluster.command(&arguments), show_size(held)))
}
