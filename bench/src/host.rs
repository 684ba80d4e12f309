//! The machine that the generator runs on.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub cpu_model: Option<String>,
    pub cpus: usize,
    /// The machine's memory, or the cgroup's limit if that is lower.
    pub memory_bytes: Option<u64>,
    pub penstock_version: String,
}

impl Host {
    pub fn this() -> Self {
        let system = nix::sys::utsname::uname().ok();
        let text = |text: Option<&std::ffi::OsStr>| text.unwrap_or_default().display().to_string();
        let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN);

        Self {
            name: text(system.as_ref().map(|system| system.nodename())),
            kernel: text(system.as_ref().map(|system| system.release())),
            cpu_model: penstock_host::cpus::model_name(),
            cpus: cpus.ok().flatten().unwrap_or(1) as usize,
            memory_bytes: penstock_host::memory::usable_bytes(),
            penstock_version: env!("CARGO_PKG_VERSION").into(),
        }
    }
}
