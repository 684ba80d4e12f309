//! The CPU and memory limits of this process's cgroup, in version 1 or 2. The effective limit is
//! the lowest among the cgroup and its ancestors.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use procfs::ProcessCGroups;

use crate::Root;
use crate::mounts::{self, Mount};

/// This process's cgroup under one controller.
pub struct Cgroup<'a> {
    root: &'a Root,
    pub is_v2: bool,
    /// The cgroup's directory, then those of its ancestors.
    pub(crate) dirs: Vec<String>,
}

impl<'a> Cgroup<'a> {
    pub fn find(root: &'a Root, controller: &str) -> Result<Self> {
        let ProcessCGroups(groups) = root.parse("/proc/self/cgroup")?;
        let v1 = groups.iter().find(|group| group.controllers.iter().any(|it| it == controller));
        let group = v1.or_else(|| groups.iter().find(|group| group.controllers.is_empty()));
        let group = &group.with_context(|| format!("no cgroup controls {controller}"))?.pathname;
        let is_hierarchy = |mount: &&Mount| match v1 {
            Some(_) => mount.kind == "cgroup" && mount.has(controller),
            None => mount.kind == "cgroup2",
        };
        // A container may see only its own part of the hierarchy.
        let dirs = mounts::read(root)?.iter().filter(is_hierarchy).find_map(|mount| {
            let below = Path::new(group).strip_prefix(&mount.subtree).ok()?;
            let dir = |below| Path::new(&mount.point).join(below).display().to_string();
            let dirs = below.ancestors().map(|below| dir(below).trim_end_matches('/').to_string());
            Some(dirs.collect::<Vec<_>>()).filter(|dirs| root.exists(&dirs[0]))
        });
        let dirs =
            dirs.with_context(|| format!("the {controller} cgroup {group} is not mounted"))?;
        Ok(Self { root, is_v2: v1.is_none(), dirs })
    }

    /// The effective CPU quota in cores, with the path of the file that sets it.
    pub fn cpu_quota(&self) -> Result<Option<(f64, String)>> {
        let [quota_file, period_file] =
            if self.is_v2 { ["cpu.max"; 2] } else { ["cpu.cfs_quota_us", "cpu.cfs_period_us"] };
        let mut quotas = Vec::new();
        for dir in &self.dirs {
            let path = format!("{dir}/{quota_file}");
            if let Some(quota_us) = self.limit(&path)? {
                let period = self.root.read(&format!("{dir}/{period_file}"))?;
                let period_us = period.rsplit(' ').next().and_then(|word| word.parse::<u64>().ok());
                let period_us = period_us.filter(|us| *us > 0);
                let period_us = period_us.with_context(|| format!("{dir} has no CPU period"))?;
                quotas.push((quota_us as f64 / period_us as f64, path));
            }
        }
        Ok(quotas.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)))
    }

    /// Every memory limit in bytes, with the path of the file that sets it.
    pub fn memory_limits(&self) -> Result<Vec<(u64, String)>> {
        let files: &[_] =
            if self.is_v2 { &["memory.max", "memory.high"] } else { &["memory.limit_in_bytes"] };
        let mut limits = Vec::new();
        for dir in &self.dirs {
            for path in files.iter().map(|file| format!("{dir}/{file}")) {
                limits.extend(self.limit(&path)?.map(|bytes| (bytes, path)));
            }
        }
        Ok(limits)
    }

    /// For each memory limit: how many more bytes may be charged before the limit is reached, and
    /// the bytes of files on the active and on the inactive list.
    pub(crate) fn limited_memory(&self) -> Vec<[u64; 3]> {
        let (usage_file, prefix) =
            if self.is_v2 { ("memory.current", "") } else { ("memory.usage_in_bytes", "total_") };
        let under = |(limit, path): (u64, String)| {
            let dir = path.rsplit_once('/')?.0;
            let usage = self.root.number(&format!("{dir}/{usage_file}")).ok()?;
            let stat = self.root.read(&format!("{dir}/memory.stat")).unwrap_or_default();
            let [active, inactive] = ["active_file ", "inactive_file "].map(|name| {
                let value =
                    stat.lines().find_map(|line| line.strip_prefix(prefix)?.strip_prefix(name));
                value.and_then(|value| value.parse().ok()).unwrap_or(0)
            });
            Some([limit.saturating_sub(usage), active, inactive])
        };
        self.memory_limits().unwrap_or_default().into_iter().filter_map(under).collect()
    }

    /// The limit in the first word of a file. `None` if the file is missing or sets no limit.
    fn limit(&self, path: &str) -> Result<Option<u64>> {
        let Some(text) = self.root.read_if_any(path)? else { return Ok(None) };
        match text.split(' ').next().unwrap_or_default() {
            "max" | "-1" => Ok(None),
            word => word.parse().map(Some).map_err(|_| anyhow!("{path} does not hold a limit")),
        }
    }
}
