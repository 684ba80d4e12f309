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
    let of_cgroup = Cgroup::find(&root, "memory").map(|it| it.limited_memory()).unwrap_or_default();
    Some(of_cgroup.iter().map(|[free, ..]| *free).fold(info(&root).ok()?.mem_free, u64::min))
}

/// The memory that this process's files can be cached in, by the kernel's LRU lists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCache {
    pub free_bytes: u64,
    pub active_bytes: u64,
    pub inactive_bytes: u64,
}

/// The page cache of the machine, or of the cgroup whose limit leaves less room for one.
pub fn page_cache(root: &Root) -> Option<PageCache> {
    let info = info(root).ok()?;
    let machine = PageCache {
        free_bytes: info.mem_free,
        active_bytes: info.active_file?,
        inactive_bytes: info.inactive_file?,
    };
    let limited = Cgroup::find(root, "memory").map(|it| it.limited_memory()).unwrap_or_default();
    let limited = limited.into_iter().map(|[free_bytes, active_bytes, inactive_bytes]| PageCache {
        free_bytes,
        active_bytes,
        inactive_bytes,
    });
    let all = [machine].into_iter().chain(limited);
    let mut least =
        all.min_by_key(|it| it.free_bytes.saturating_add(it.active_bytes + it.inactive_bytes))?;
    // The multi-generational LRU reports its youngest generations as active, and they age in turn.
    if root.read("/sys/kernel/mm/lru_gen/enabled").is_ok_and(|flags| is_lowest_bit_set(&flags)) {
        least.inactive_bytes += std::mem::take(&mut least.active_bytes);
    }
    Some(least)
}

fn is_lowest_bit_set(hex: &str) -> bool {
    u32::from_str_radix(hex.trim_start_matches("0x"), 16).is_ok_and(|flags| flags & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_cache_is_that_of_the_tightest_limit_and_has_one_list_under_the_multi_gen_lru() {
        let dir = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            std::fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(dir.path().join(path), text).unwrap();
        };
        write("proc/meminfo", &std::fs::read_to_string("/proc/meminfo").unwrap());
        write("proc/self/cgroup", "0::/pod/broker\n");
        write("proc/self/mountinfo", "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
        write("sys/fs/cgroup/pod/broker/memory.max", "max");
        write("sys/fs/cgroup/pod/memory.max", "1000");
        write("sys/fs/cgroup/pod/memory.current", "900");
        write("sys/fs/cgroup/pod/memory.stat", "anon 200\ninactive_file 300\nactive_file 400\n");
        let root = Root::at(dir.path()).unwrap();
        let cache = PageCache { free_bytes: 100, active_bytes: 400, inactive_bytes: 300 };
        assert_eq!(page_cache(&root), Some(cache));
        write("sys/kernel/mm/lru_gen/enabled", "0x0007");
        let cache = PageCache { active_bytes: 0, inactive_bytes: 700, ..cache };
        assert_eq!(page_cache(&root), Some(cache));
    }
}
