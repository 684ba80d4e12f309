//! CPU affinity and topology, and the choice of CPUs for shards.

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

/// The CPU of each shard: those listed, or else one for each CPU that the affinity mask and the
/// cgroup's quota allow. With more shards than CPUs, the CPUs are assigned round-robin.
pub fn shard_cpus(count: Option<usize>, listed: Option<&[usize]>) -> Result<Vec<usize>, String> {
    let allowed =
        affinity(0).map_err(|cause| format!("cannot read this process's CPU affinity: {cause}"))?;
    let quota = std::thread::available_parallelism().map_or(1, usize::from);
    choose(&allowed, quota, count, listed)
}

fn choose(
    allowed: &[usize],
    quota: usize,
    count: Option<usize>,
    listed: Option<&[usize]>,
) -> Result<Vec<usize>, String> {
    if let Some(cpu) = listed.into_iter().flatten().find(|cpu| !allowed.contains(cpu)) {
        return Err(format!(
            "shard.cpus names CPU {cpu}, but this process may run only on {allowed:?}. Choose \
             among those, or widen its affinity (taskset, cpuset)"
        ));
    }
    let count = count.or(listed.map(<[usize]>::len)).unwrap_or(quota);
    Ok(listed.unwrap_or(allowed).iter().copied().cycle().take(count).collect())
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn shards_follow_the_quota_unless_told_otherwise() {
        let allowed = [2, 3, 6];
        assert_eq!(choose(&allowed, 2, None, None).unwrap(), [2, 3]);
        assert_eq!(choose(&allowed, 2, Some(4), None).unwrap(), [2, 3, 6, 2]);
        assert_eq!(choose(&allowed, 1, None, Some(&[6, 2])).unwrap(), [6, 2]);
        assert!(choose(&allowed, 3, None, Some(&[0])).unwrap_err().contains("CPU 0"));
    }
}
