//! How much further this process's page cache can grow.

use std::fs::read_to_string;
use std::path::Path;

/// The free memory of the machine, or of the tightest cgroup above this process.
pub fn headroom_bytes() -> Option<u64> {
    let memory = read_to_string("/proc/meminfo").ok()?;
    let free = memory.lines().find_map(|line| line.strip_prefix("MemFree:")?.strip_suffix("kB"))?;
    let mut room = free.trim().parse::<u64>().ok()? << 10;
    for line in read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, limits, usage, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("", &["memory.max", "memory.high"][..], "memory.current", group),
            [_, "memory", group] => {
                ("memory", &["memory.limit_in_bytes"][..], "memory.usage_in_bytes", group)
            }
            _ => continue,
        };
        for dir in Path::new(group.trim_start_matches('/')).ancestors() {
            let dir = Path::new("/sys/fs/cgroup").join(root).join(dir);
            let read = |name: &str| read_to_string(dir.join(name)).ok()?.trim().parse::<u64>().ok();
            let left = |limit: &&str| Some(read(limit)?.saturating_sub(read(usage)?));
            room = limits.iter().filter_map(left).fold(room, u64::min);
        }
    }
    Some(room)
}
