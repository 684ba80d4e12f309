//! Which cores the shards run on.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// The core of each shard: those listed, or one for each core that affinity and the cgroup's quota
/// allow. More shards than cores share them in turn.
pub fn shard_cpus(count: Option<usize>, listed: Option<&[usize]>) -> Result<Vec<usize>, String> {
    let mask = sched_getaffinity(Pid::from_raw(0))
        .map_err(|cause| format!("cannot read this process's CPU affinity: {cause}"))?;
    let allowed: Vec<_> =
        (0..CpuSet::count()).filter(|cpu| mask.is_set(*cpu) == Ok(true)).collect();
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
