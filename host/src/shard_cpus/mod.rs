//! Chooses the CPU of each shard from the machine's topology.
//!
//! Whole cores come before their second hardware threads. Where only some cores are needed, they are
//! taken one NUMA node at a time, starting with the nodes that have a network card.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use crate::network_cards::{cards, interrupts, served_by};
use crate::{Root, cpu_list, cpus, numa};

#[derive(Clone, Copy, Default)]
pub struct ShardSettings<'a> {
    /// By default there is one shard for each usable CPU, as far as the cgroup's quota allows. With
    /// more shards than CPUs, the CPUs are assigned round-robin.
    pub count: Option<usize>,
    pub listed: Option<&'a [usize]>,
    pub avoids_smt_siblings: bool,
    pub avoids_irq_cores: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardCpu {
    pub cpu: usize,
    /// `None` unless the machine has CPUs on several NUMA nodes.
    pub numa_node: Option<usize>,
}

pub fn shard_cpus(settings: &ShardSettings) -> Result<Vec<ShardCpu>> {
    let allowed = cpus::affinity(0).context("cannot read this process's CPU affinity")?;
    choose(&Root::host(), &allowed, quota(), settings)
}

/// Whether shards are pinned to their CPUs. A cgroup's quota below the allowed CPUs means that the
/// CPUs are shared with other containers, each of which would choose the same ones.
pub fn pins_shards(settings: &ShardSettings) -> bool {
    let is_chosen =
        settings.listed.is_some() || settings.avoids_smt_siblings || settings.avoids_irq_cores;
    is_chosen || cpus::affinity(0).is_ok_and(|allowed| quota() >= allowed.len())
}

/// How many whole CPUs the affinity mask and the cgroup's quota allow, and at least one.
fn quota() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The CPUs that a node with default settings would run its shards on.
pub fn usable_cpus() -> Result<Vec<usize>> {
    Ok(shard_cpus(&ShardSettings::default())?.iter().map(|it| it.cpu).collect())
}

fn choose(
    root: &Root,
    allowed: &[usize],
    quota: usize,
    settings: &ShardSettings,
) -> Result<Vec<ShardCpu>> {
    let nodes = numa::nodes_by_cpu(root);
    let is_numa = nodes.values().collect::<BTreeSet<_>>().len() > 1;
    let node_of = |cpu: usize| nodes.get(&cpu).copied().filter(|_| is_numa);
    let cpus = if let Some(listed) = settings.listed {
        if let Some(cpu) = listed.iter().find(|cpu| !allowed.contains(cpu)) {
            bail!(
                "shard.cpus names CPU {cpu}, but this process may run only on {allowed:?}. Choose \
                 among those, or widen its affinity (taskset, cpuset)"
            );
        }
        listed.to_vec()
    } else {
        let (near, mut threads) =
            (nodes_with_cards(root), hardware_threads(root, allowed, settings)?);
        let is_far = |cpu| node_of(cpu).is_some_and(|node| !near.contains(&node));
        threads.sort_by_key(|&(rank, cpu)| (rank, is_far(cpu), node_of(cpu), cpu));
        let best = threads.iter().map(|thread| thread.1).take(settings.count.unwrap_or(quota));
        let mut cpus: Vec<_> = best.collect();
        cpus.sort_by_key(|cpu| (node_of(*cpu), *cpu));
        cpus
    };
    let assigned = cpus.iter().cycle().take(settings.count.unwrap_or(cpus.len()));
    Ok(assigned.map(|&cpu| ShardCpu { cpu, numa_node: node_of(cpu) }).collect())
}

/// The CPUs that shards may use, each after its rank among the allowed threads of its core.
fn hardware_threads(
    root: &Root,
    allowed: &[usize],
    settings: &ShardSettings,
) -> Result<Vec<(usize, usize)>> {
    let irq_cpus = match settings.avoids_irq_cores {
        true => irq_cpus(root).context("cannot honour shard.irq.cpus.enable=false")?,
        false => cpu_list::Cpus::new(),
    };
    let mut threads = Vec::new();
    for &cpu in allowed {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        let core = match cpu_list::read(root, &path) {
            Err(_) if !settings.avoids_smt_siblings => [cpu as u16].into(),
            core => core.context("cannot honour shard.smt.siblings.enable=false")?,
        };
        let rank =
            core.range(..cpu as u16).filter(|it| allowed.contains(&usize::from(**it))).count();
        if core.is_disjoint(&irq_cpus) && !(settings.avoids_smt_siblings && rank > 0) {
            threads.push((rank, cpu));
        }
    }
    ensure!(
        !threads.is_empty(),
        "shard.irq.cpus.enable=false leaves no core for a shard, since every core that this process \
         may use serves a network card's interrupts. Give the interrupts fewer CPUs, in \
         /proc/irq/*/smp_affinity_list"
    );
    Ok(threads)
}

fn irq_cpus(root: &Root) -> Result<cpu_list::Cpus> {
    let mut cpus = cpu_list::Cpus::new();
    for card in cards(root)? {
        for irq in interrupts(root, &card)? {
            cpus.extend(served_by(root, &irq)?);
        }
    }
    Ok(cpus)
}

fn nodes_with_cards(root: &Root) -> BTreeSet<usize> {
    let node = |card: String| root.number(&format!("/sys/class/net/{card}/device/numa_node")).ok();
    cards(root).unwrap_or_default().into_iter().filter_map(node).collect()
}
