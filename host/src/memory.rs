//! How much memory this process has, and how much of it is free.

use anyhow::Result;
use procfs::Meminfo;

use crate::Root;
use crate::cgroup::Cgroup;

pub fn info(root: &Root) -> Result<Meminfo> {
    root.parse("/proc/meminfo")
}

/// The machine's memory, or the cgroup's limit if that is lower.
pub fn usable_bytes() -> Option<u64> {
    let root = Root::host();
    let limits = Cgroup::find(&root, "memory").and_then(|cgroup| cgroup.memory_limits());
    let limits = limits.into_iter().flatten().map(|(bytes, _)| bytes);
    Some(limits.fold(info(&root).ok()?.mem_total, u64::min))
}

/// How far the page cache can still grow: the free memory of the machine or of the cgroup.
pub fn headroom_bytes() -> Option<u64> {
    let root = Root::host();
    let of_cgroup = Cgroup::find(&root, "memory").ok().and_then(|it| it.memory_headroom());
    Some(info(&root).ok()?.mem_free.min(of_cgroup.unwrap_or(u64::MAX)))
}
