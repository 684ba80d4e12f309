//! How busy each shard is, and what part of that each connection and replica causes.
//!
//! A shard's load is its thread's measured CPU time. Timing each request would cost too much, so
//! that load is shared out by [`Work`], which counts requests and bytes.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use penstock_core::PartitionId;

use crate::view::ShardId;

/// Microseconds of CPU time in each second.
pub(crate) type Load = u32;

/// Bytes handled, plus [`REQUEST`] for each request.
pub(crate) type Work = u64;

/// A request costs about as much CPU as moving this many bytes.
pub(crate) const REQUEST: Work = 16 << 10;

pub(crate) const fn percent(of_a_core: u32) -> Load {
    of_a_core * 10_000
}

/// The part of `load` that `work` out of `total` causes.
pub(crate) fn share(load: Load, work: Work, total: Work) -> Load {
    (u128::from(load) * u128::from(work.min(total)) / u128::from(total.max(1))) as Load
}

/// A shard's load since its last report, with the replicas that caused the most of it.
#[derive(Clone, Debug, Default)]
pub(crate) struct LoadReport {
    pub load: Load,
    /// The busiest replica comes first.
    pub replicas: Vec<(PartitionId, Load)>,
}

/// Each shard's latest load. A shard writes its own a few times a second.
#[derive(Debug)]
pub(crate) struct ShardLoads(Vec<AtomicU32>);

impl ShardLoads {
    pub fn new(shards: usize) -> Self {
        Self((0..shards).map(|_| AtomicU32::new(0)).collect())
    }

    pub fn get(&self, shard: ShardId) -> Load {
        self.0[usize::from(shard)].load(Relaxed)
    }

    pub fn set(&self, shard: ShardId, load: Load) {
        self.0[usize::from(shard)].store(load, Relaxed);
    }

    /// The shard with the least load, where one on another NUMA node than `from` counts as busier.
    pub fn idlest(&self, from: ShardId, numa_nodes: &[usize]) -> ShardId {
        let is_far = |shard: ShardId| {
            numa_nodes.get(usize::from(shard)) != numa_nodes.get(usize::from(from))
        };
        let load = |shard: &ShardId| self.get(*shard) + Load::from(is_far(*shard)) * percent(20);
        (0..self.0.len() as ShardId).min_by_key(load).expect("it has a shard")
    }

    /// Counts a connection's load on its new shard before that shard has measured it, so that
    /// connections do not all move to the shard that looks idle.
    pub fn transfer(&self, from: ShardId, to: ShardId, load: Load) {
        self.0[usize::from(from)].update(Relaxed, Relaxed, |old| old.saturating_sub(load));
        self.0[usize::from(to)].update(Relaxed, Relaxed, |old| old.saturating_add(load));
    }
}
