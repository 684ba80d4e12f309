//! Divides this process's CPUs between the load generator and the brokers.

use anyhow::{Result, anyhow, ensure};
use penstock_host::cpus;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cores {
    pub generator: Vec<usize>,
    /// The brokers' CPUs. Empty if the brokers are not known to be on this host.
    pub brokers: Vec<usize>,
}

impl Cores {
    /// Divides the CPUs for brokers that are yet to start. The generator gets `threads` CPUs, or
    /// half.
    pub fn split(threads: Option<usize>) -> Result<Self> {
        let all = usable(threads)?;
        Ok(Self::split_at(&all, threads.unwrap_or(all.len() / 2).max(1)))
    }

    fn split_at(all: &[usize], threads: usize) -> Self {
        let (brokers, generator) = all.split_at(all.len() - threads);
        let brokers = if brokers.is_empty() { all } else { brokers };
        Self { generator: generator.into(), brokers: brokers.into() }
    }

    /// Chooses the generator's CPUs beside running brokers, and avoids the brokers' CPUs if it can.
    pub fn beside(pids: &[i32], threads: Option<usize>) -> Result<Self> {
        let mut brokers = Vec::new();
        for &pid in pids {
            let missing = |_| anyhow!("--broker-pid {pid}: this host has no such process");
            brokers.extend(cpus::affinity(pid).map_err(missing)?);
        }
        brokers.sort_unstable();
        brokers.dedup();
        let mut generator = usable(threads)?;
        generator.sort_by_key(|cpu| brokers.contains(cpu));
        let free = generator.iter().filter(|cpu| !brokers.contains(cpu)).count();
        generator.truncate(threads.unwrap_or(if free > 0 { free } else { generator.len() }));
        Ok(Self { generator, brokers })
    }
}

/// The usable CPUs, with a core's hardware threads adjacent so that a split seldom divides a core.
fn usable(threads: Option<usize>) -> Result<Vec<usize>> {
    let mut cpus = penstock_host::usable_cpus()?;
    ensure!(
        threads.is_none_or(|threads| (1..=cpus.len()).contains(&threads)),
        "--threads must be from 1 to {}, the cores that this process may use",
        cpus.len()
    );
    cpus::sort_by_core(&mut cpus);
    Ok(cpus)
}

/// One node's contiguous share of the CPUs. With fewer CPUs than nodes, nodes share a CPU.
pub(crate) fn share(cpus: &[usize], index: usize, nodes: usize) -> &[usize] {
    let start = index * cpus.len() / nodes;
    &cpus[start..((index + 1) * cpus.len() / nodes).max(start + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_shared_only_when_there_are_too_few() {
        let split = |all, threads| {
            let Cores { brokers, generator } = Cores::split_at(all, threads);
            [brokers, generator]
        };
        assert_eq!(split(&[0, 4, 1, 5], 2), [[0, 4], [1, 5]]);
        assert_eq!(split(&[3], 1), [[3], [3]]);
        assert_eq!([0, 1].map(|node| share(&[0, 4, 1, 5], node, 2)), [[0, 4], [1, 5]]);
        assert_eq!([0, 1, 2].map(|node| share(&[6, 7], node, 3)), [[6], [6], [7]]);
    }
}
