//! The CPU and memory limits of this process's cgroup, in version 1 or 2. The tightest of a group
//! and its parents is the one that binds.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use penstock_client::units::{counted, show_size};

use super::{Check, Host, cpu_list, memory, mounts};
use crate::report::Severity::{Advice, Warning};
use crate::report::Verdicts;
use crate::{Root, quoted};

const LEAST_MEMORY_BYTES: u64 = 1 << 30;

/// The groups that bind this process under one controller.
struct Lineage {
    is_v2: bool,
    dirs: Vec<String>,
}

impl Lineage {
    fn find(root: &Root, controller: &str) -> Result<Self> {
        let table = root.read("/proc/self/cgroup")?;
        let groups = || table.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let v1 = groups().find(|(names, _)| names.split(',').any(|name| name == controller));
        let group = v1.or_else(|| groups().find(|(names, _)| names.is_empty()));
        let (_, group) = group.with_context(|| format!("no cgroup controls {controller}"))?;
        let is_its = |mount: &&mounts::Mount| match v1 {
            Some(_) => mount.kind == "cgroup" && mount.has(controller),
            None => mount.kind == "cgroup2",
        };
        // A container may see only its own part of the hierarchy.
        let dirs = mounts::read(root)?.iter().filter(is_its).find_map(|mount| {
            let below = Path::new(group).strip_prefix(&mount.subtree).ok()?;
            let dir = |below| Path::new(&mount.point).join(below).display().to_string();
            let dirs = below.ancestors().map(|below| dir(below).trim_end_matches('/').to_string());
            Some(dirs.collect::<Vec<_>>()).filter(|dirs| root.exists(&dirs[0]))
        });
        let dirs =
            dirs.with_context(|| format!("the {controller} cgroup {group} is not mounted"))?;
        Ok(Self { is_v2: v1.is_none(), dirs })
    }

    /// A limit, from the first word of a file. `None` if it sets none, or the group lacks the file.
    fn limit(root: &Root, path: &str) -> Result<Option<u64>> {
        let Some(text) = root.read_if_any(path)? else { return Ok(None) };
        match text.split(' ').next().unwrap_or_default() {
            "max" | "-1" => Ok(None),
            word => word.parse().map(Some).map_err(|_| anyhow!("{path} does not hold a limit")),
        }
    }

    /// The command that removes the limit in a file.
    fn lift(&self, path: &str) -> String {
        format!("echo {} | sudo tee {}", if self.is_v2 { "max" } else { "-1" }, quoted(path))
    }
}

pub const CPU_QUOTA: Check = Check {
    id: "cpu-quota",
    why: "Once the quota is spent, every thread stops until the period ends, which by default is \
          up to 100 ms. A set of CPUs limits a node without such stops.",
    tunes: &[],
    run: cpu_quota,
};

fn cpu_quota(host: &Host, verdicts: &mut Verdicts) -> Result<()> {
    let (root, mut quotas) = (&host.root, Vec::new());
    let lineage = Lineage::find(root, "cpu")?;
    let [quota_file, period_file] =
        if lineage.is_v2 { ["cpu.max"; 2] } else { ["cpu.cfs_quota_us", "cpu.cfs_period_us"] };
    for dir in &lineage.dirs {
        let path = format!("{dir}/{quota_file}");
        if let Some(quota_us) = Lineage::limit(root, &path)? {
            let period = root.read(&format!("{dir}/{period_file}"))?;
            let period_us = period.rsplit(' ').next().and_then(|word| word.parse::<u64>().ok());
            let period_us = period_us.filter(|us| *us > 0);
            let period_us = period_us.with_context(|| format!("{dir} has no CPU period"))?;
            quotas.push((quota_us as f64 / period_us as f64, path));
        }
    }
    let Some((cores, path)) = quotas.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)) else {
        verdicts.pass("no quota");
        return Ok(());
    };
    let allowed = cpu_list::allowed(root)?.len();
    // Unless it is told otherwise, a node runs a shard for each whole core of the quota.
    let listed = host.config.shard_cpus.as_ref().map(Vec::len);
    let shards = host.config.num_shards.or(listed).unwrap_or(cores as usize).max(1);
    let found = format!("a quota of {cores:.2} cores on {}", counted(allowed, "CPU"));
    if cores >= allowed as f64 {
        verdicts.pass(found);
    } else {
        let severity = if shards as f64 > cores { Warning } else { Advice };
        let fix = format!("{}  # in Docker, --cpuset-cpus for --cpus", lineage.lift(&path));
        verdicts.find(severity, format!("{found}, for {}", counted(shards, "shard")), [fix]);
    }
    Ok(())
}

pub const MEMORY_LIMIT: Check = Check {
    id: "memory-limit",
    why: "The page cache counts against the cgroup's limit, so the limit decides how far a \
          consumer may lag before it reads from the disk.",
    tunes: &[],
    run: memory_limit,
};

fn memory_limit(host: &Host, verdicts: &mut Verdicts) -> Result<()> {
    let (root, mut limits) = (&host.root, Vec::new());
    let lineage = Lineage::find(root, "memory")?;
    let files: &[_] =
        if lineage.is_v2 { &["memory.max", "memory.high"] } else { &["memory.limit_in_bytes"] };
    for dir in &lineage.dirs {
        for path in files.iter().map(|file| format!("{dir}/{file}")) {
            limits.extend(Lineage::limit(root, &path)?.map(|bytes| (bytes, path)));
        }
    }
    let total = memory::info(root, "MemTotal")?;
    let Some((bytes, path)) = limits.into_iter().min().filter(|(bytes, _)| *bytes < total) else {
        verdicts.pass(format!("no limit under the host's {}", show_size(total)));
        return Ok(());
    };
    let found = format!("the cgroup may use {} of {}", show_size(bytes), show_size(total));
    let fix = [format!("{}  # in Docker, a larger --memory", lineage.lift(&path))];
    match bytes {
        ..LEAST_MEMORY_BYTES => verdicts.find(Warning, found, fix),
        _ if bytes < total / 2 => verdicts.find(Advice, found, fix),
        _ => verdicts.pass(found),
    }
    Ok(())
}
