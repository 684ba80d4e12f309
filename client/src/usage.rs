//! Measures what a plan weighs. It uses only what Kafka reports too, and nothing that depends on
//! which broker has a replica, so a finished plan does not change the next one's figures.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::plan::{Reassignment, Usage};
use crate::{Client, Metadata, Position, Result, TopicPartition};

/// Traffic is the mean over this many seconds.
const TRAFFIC_SECONDS: u64 = 300;
/// A partition that is smaller than this has too little traffic to be worth a look-up.
const LEAST_BUSY_BYTES: u64 = 1 << 20;

impl Client {
    /// Measures the cluster as it will be once the reassignments `in_progress` have copied the rest.
    pub(crate) fn usage<'a>(
        &mut self,
        cluster: &Metadata,
        in_progress: impl Iterator<Item = &'a Reassignment>,
    ) -> Usage {
        let (mut usage, cordons) = (Usage::default(), self.cordons());
        let described = self.log_dirs_with(cluster.partitions().map(|partition| &partition.id));
        for (&broker, dirs) in &described {
            let cordon = cordons.get(&broker).cloned().unwrap_or_default();
            let all = dirs.iter().flatten();
            for (id, bytes) in all.clone().flat_map(|dir| &dir.replicas) {
                let weight = usage.weights.entry(id.clone()).or_default();
                weight.bytes = weight.bytes.max(*bytes);
            }
            // A broker that does not answer gets no replicas, and one that is too old to tell has room.
            if all.clone().all(|dir| dir.is_offline || dir.space.is_some()) {
                let open = all.filter(|dir| !dir.is_offline && !cordon.covers(&dir.path));
                let spaces = open.filter_map(|dir| Some((dir.path.clone(), dir.space?)));
                usage.log_dirs.insert(broker, spaces.collect());
            }
        }
        usage.cordoned.extend(cordons.iter().filter(|it| it.1.is_whole()).map(|it| *it.0));
        for (id, broker) in in_progress.flat_map(|one| one.added().map(|it| (&one.id, it))) {
            let mut dirs = described.get(&broker).into_iter().flatten().flatten();
            if let Some((path, copied)) = dirs.find_map(|it| Some((&it.path, it.replicas.get(id)?)))
            {
                let left = usage.weight(id).bytes - copied;
                let space = usage.log_dirs.get_mut(&broker).and_then(|dirs| dirs.get_mut(path));
                space.into_iter().for_each(|it| it.free_bytes = it.free_bytes.saturating_sub(left));
            }
        }
        let online = cluster.partitions().filter(|partition| partition.leader.is_some());
        let large = online.filter(|it| usage.weight(&it.id).bytes >= LEAST_BUSY_BYTES);
        // A plan is still sound without traffic, and a drain must work while a leader is failing.
        let shares = self.recent_shares(&Vec::from_iter(large.map(|it| it.id.clone())));
        for (id, share) in shares.unwrap_or_default() {
            let weight = usage.weights.entry(id).or_default();
            weight.traffic = (weight.bytes as f64 * share) as u64 / TRAFFIC_SECONDS;
        }
        usage
    }

    /// The share of each partition's records whose timestamps are recent.
    fn recent_shares(
        &mut self,
        partitions: &[TopicPartition],
    ) -> Result<BTreeMap<TopicPartition, f64>> {
        let since_ms = Timestamp::now().as_millisecond() - TRAFFIC_SECONDS as i64 * 1000;
        let recent = self.list_offsets(partitions, Position::Time(since_ms))?;
        let shares = self.bounds(partitions)?.into_iter().map(|(id, bounds)| {
            let share =
                bounds.lag(recent.get(&id).copied()) as f64 / bounds.lag(None).max(1) as f64;
            (id, share)
        });
        Ok(shares.collect())
    }
}
