//! Checks the CPU quota and the memory limit of this process's cgroup.

use anyhow::Result;
use penstock_client::units::{counted, show_size};
use penstock_host::cgroup::Cgroup;
use penstock_host::{cpu_list, memory};

use super::{Check, Host};
use crate::quoted;
use crate::report::CheckResults;
use crate::report::Severity::{Advice, Warning};

const LEAST_MEMORY_BYTES: u64 = 1 << 30;

/// The command that removes the limit in a cgroup's file.
fn removal_command(cgroup: &Cgroup, path: &str) -> String {
    format!("echo {} | sudo tee {}", if cgroup.is_v2 { "max" } else { "-1" }, quoted(path))
}

pub const CPU_QUOTA: Check = Check {
    id: "cpu-quota",
    why: "Once the quota is spent, every thread stops until the period ends, which by default is \
          up to 100 ms. A set of CPUs limits a node without such stops.",
    tunes: &[],
    run: cpu_quota,
};

fn cpu_quota(host: &Host, results: &mut CheckResults) -> Result<()> {
    let cgroup = Cgroup::find(&host.root, "cpu")?;
    let Some((cores, path)) = cgroup.cpu_quota()? else {
        results.pass("no quota");
        return Ok(());
    };
    let allowed = cpu_list::allowed(&host.root)?.len();
    // By default a node runs one shard for each whole core of the quota.
    let listed = host.config.shard_cpus.as_ref().map(Vec::len);
    let shards = host.config.num_shards.or(listed).unwrap_or(cores as usize).max(1);
    let found = format!("a quota of {cores:.2} cores on {}", counted(allowed, "CPU"));
    if cores >= allowed as f64 {
        results.pass(found);
    } else {
        let severity = if shards as f64 > cores { Warning } else { Advice };
        let fix =
            format!("{}  # in Docker, --cpuset-cpus for --cpus", removal_command(&cgroup, &path));
        results.find(severity, format!("{found}, for {}", counted(shards, "shard")), [fix]);
    }
    Ok(())
}

pub const MEMORY_LIMIT: Check = Check {
    id: "memory-limit",
    why: "The page cache counts against the cgroup's limit, so the limit decides how far a \
          consumer may lag before it reads from the disk.",
    tunes: &[],
    run: memory_limit,
};

fn memory_limit(host: &Host, results: &mut CheckResults) -> Result<()> {
    let cgroup = Cgroup::find(&host.root, "memory")?;
    let (limits, total) = (cgroup.memory_limits()?, memory::info(&host.root)?.mem_total);
    let Some((bytes, path)) = limits.into_iter().min().filter(|(bytes, _)| *bytes < total) else {
        results.pass(format!("no limit under the host's {}", show_size(total)));
        return Ok(());
    };
    let found = format!("the cgroup may use {} of {}", show_size(bytes), show_size(total));
    let fix = [format!("{}  # in Docker, a larger --memory", removal_command(&cgroup, &path))];
    match bytes {
        ..LEAST_MEMORY_BYTES => results.find(Warning, found, fix),
        _ if bytes < total / 2 => results.find(Advice, found, fix),
        _ => results.pass(found),
    }
    Ok(())
}
