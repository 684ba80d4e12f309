//! What the kernel says of this process.

use std::time::{Duration, SystemTime};

use nix::sys::resource::{Resource, getrlimit};
use nix::time::ClockId;

#[derive(Default)]
pub(super) struct Process {
    pub started_unix_seconds: Option<u64>,
    pub cpu_seconds: Option<f64>,
    pub resident_bytes: Option<u64>,
    pub descriptors: Option<u64>,
    pub max_descriptors: Option<u64>,
}

impl Process {
    pub fn read(uptime: Duration) -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let resident =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        // From Linux 6.2 the directory's size is its count, which spares listing it.
        let counted = std::fs::metadata("/proc/self/fd").ok().map(|dir| dir.len());
        let listed = || Some(std::fs::read_dir("/proc/self/fd").ok()?.count() as u64);
        let now = SystemTime::UNIX_EPOCH.elapsed().ok();
        let cpu_time = ClockId::CLOCK_PROCESS_CPUTIME_ID.now().ok().map(Duration::from);
        Self {
            started_unix_seconds: now.map(|now| now.saturating_sub(uptime).as_secs()),
            cpu_seconds: cpu_time.map(|time| time.as_secs_f64()),
            resident_bytes: resident.and_then(|kib| Some(kib.trim().parse::<u64>().ok()? << 10)),
            descriptors: counted.filter(|count| *count > 0).or_else(listed),
            max_descriptors: getrlimit(Resource::RLIMIT_NOFILE).ok().map(|limits| limits.0),
        }
    }
}
