//! The machine that the generator runs on.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub cpu_model: Option<String>,
    pub cpus: usize,
    /// All of it, or this cgroup's limit.
    pub memory_bytes: Option<u64>,
    pub penstock_version: String,
}

/// The value of a `name: value` line.
pub(crate) fn field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut lines = text.lines().filter_map(|line| line.split_once(':'));
    Some(lines.find(|(key, _)| key.trim() == name)?.1.trim().into())
}

/// The same, for one that counts kibibytes.
pub(crate) fn bytes_field(file: &str, name: &str) -> Option<u64> {
    Some(field(file, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

fn cgroup_memory_bytes() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limit = |dir: &Path| fs::read_to_string(dir.join("memory.max")).ok()?.trim().parse().ok();
    Path::new("/sys/fs/cgroup").join(group).ancestors().filter_map(limit).min()
}

impl Host {
    pub fn this() -> Self {
        let system = nix::sys::utsname::uname().ok();
        let text = |text: Option<&std::ffi::OsStr>| text.unwrap_or_default().display().to_string();
        let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN);
        let memory = [bytes_field("/proc/meminfo", "MemTotal"), cgroup_memory_bytes()];
        Self {
            name: text(system.as_ref().map(|system| system.nodename())),
            kernel: text(system.as_ref().map(|system| system.release())),
            cpu_model: field("/proc/cpuinfo", "model name"),
            cpus: cpus.ok().flatten().unwrap_or(1) as usize,
            memory_bytes: memory.into_iter().flatten().min(),
            penstock_version: env!("CARGO_PKG_VERSION").into(),
        }
    }
}
