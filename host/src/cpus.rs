//! CPU affinity and topology.

use anyhow::Context;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use procfs::{CpuInfo, Current};

use crate::Root;

/// The CPUs that a process may run on. A `pid` of 0 means the calling thread.
pub fn affinity(pid: i32) -> nix::Result<Vec<usize>> {
    let mask = sched_getaffinity(Pid::from_raw(pid))?;
    Ok((0..CpuSet::count()).filter(|cpu| mask.is_set(*cpu) == Ok(true)).collect())
}

/// Keeps the calling thread, and the threads that it starts, on these CPUs.
pub fn set_affinity(cpus: &[usize]) -> anyhow::Result<()> {
    sched_setaffinity(Pid::from_raw(0), &mask(cpus)?)
        .with_context(|| format!("cannot run on CPUs {cpus:?}"))
}

pub(crate) fn mask(cpus: &[usize]) -> nix::Result<CpuSet> {
    let mut mask = CpuSet::new();
    cpus.iter().try_for_each(|cpu| mask.set(*cpu))?;
    Ok(mask)
}

/// Sorts CPUs so that the hardware threads of one core are adjacent.
pub fn sort_by_core(cpus: &mut [usize]) {
    cpus.sort_by_cached_key(|cpu| {
        let path = |name| format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}");
        ["physical_package_id", "core_id"].map(|name| Root::host().number::<i64>(&path(name)).ok())
    });
}

pub fn model_name() -> Option<String> {
    CpuInfo::current().ok()?.model_name(0).map(String::from)
}
