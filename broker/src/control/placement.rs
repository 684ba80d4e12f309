//! Which shard owns each of this node's replicas, and which data directory holds it. The table is
//! never stored, so the number of shards may change between starts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_core::{NodeId, PartitionId};

use crate::view::ShardId;

pub(super) struct Placement {
    placed: BTreeMap<PartitionId, Placed>,
    /// How many replicas each shard has, in all and of each preferred leader.
    counts: Vec<usize>,
    counts_by_leader: BTreeMap<NodeId, Vec<usize>>,
    log_dirs: Vec<(PathBuf, usize)>,
    /// Directories found at start that no replica has claimed yet.
    found: BTreeMap<PartitionId, PathBuf>,
    /// Names that a shard is still moving out of the way, and how many times. A new partition of
    /// such a name goes to the same shard, which opens it only afterwards.
    releasing: BTreeMap<PathBuf, (ShardId, usize)>,
}

struct Placed {
    shard: ShardId,
    /// The shard that gets the requests. It is the last owner until a moved replica has arrived.
    route: ShardId,
    leader: NodeId,
    dir: Arc<Path>,
}

fn name(dir: &Path) -> PathBuf {
    dir.file_name().unwrap_or_default().into()
}

impl Placement {
    pub fn new(shards: usize, log_dirs: &[PathBuf]) -> Self {
        Self {
            placed: BTreeMap::new(),
            counts: vec![0; shards],
            counts_by_leader: BTreeMap::new(),
            log_dirs: log_dirs.iter().map(|dir| (dir.clone(), 0)).collect(),
            found: BTreeMap::new(),
            releasing: BTreeMap::new(),
        }
    }

    /// Reserves a directory from an earlier run for its partition. Returns false if the partition
    /// already has one.
    pub fn reuse(&mut self, id: PartitionId, dir: &Path) -> bool {
        let is_first = !self.found.contains_key(&id);
        if is_first {
            self.found.insert(id, dir.into());
            self.count_in_log_dir(dir, 1);
        }
        is_first
    }

    fn count_in_log_dir(&mut self, dir: &Path, change: isize) {
        if let Some((_, count)) = self.log_dirs.iter_mut().find(|one| Some(&*one.0) == dir.parent())
        {
            *count = count.saturating_add_signed(change);
        }
    }

    /// Whether the partition has a directory from an earlier run, which `add` will give it.
    pub fn is_found(&self, id: PartitionId) -> bool {
        self.found.contains_key(&id)
    }

    pub fn owner(&self, id: PartitionId) -> Option<ShardId> {
        self.placed.get(&id).map(|placed| placed.shard)
    }

    pub fn route(&self, id: PartitionId) -> Option<ShardId> {
        self.placed.get(&id).map(|placed| placed.route)
    }

    /// Gives a replica to another shard. Its requests keep their route until [`Self::reroute`].
    pub fn transfer(&mut self, id: PartitionId, to: ShardId) {
        let placed = self.placed.get_mut(&id).expect("a removal settles the moves first");
        let (from, leader) = (std::mem::replace(&mut placed.shard, to), placed.leader);
        self.count(from, leader, -1);
        self.count(to, leader, 1);
    }

    pub fn reroute(&mut self, id: PartitionId) {
        self.placed.entry(id).and_modify(|placed| placed.route = placed.shard);
    }

    fn count(&mut self, shard: ShardId, leader: NodeId, change: isize) {
        let of_leader = self.counts_by_leader.entry(leader).or_insert(vec![0; self.counts.len()]);
        for counts in [of_leader, &mut self.counts] {
            let count = &mut counts[usize::from(shard)];
            *count = count.saturating_add_signed(change);
        }
    }

    /// Places a replica. Each preferred leader's partitions are spread evenly, so nodes that have the
    /// same partitions place them alike, and a follower's fetch needs only one shard of its leader. A
    /// new replica goes to the log directory whose index has the lowest `rank`, and then to the one with
    /// the fewest replicas.
    pub fn add<R: Ord>(
        &mut self,
        id: PartitionId,
        topic: &str,
        leader: NodeId,
        rank: impl Fn(usize) -> R,
    ) -> (ShardId, Arc<Path>) {
        let name = PathBuf::from(format!("{topic}-{}", id.index));
        let lightest = || {
            let of_leader = self.counts_by_leader.get(&leader);
            let load = |shard: &usize| (of_leader.map(|it| it[*shard]), self.counts[*shard]);
            (0..self.counts.len()).min_by_key(load).expect("a broker has a shard") as ShardId
        };
        let shard = self.releasing.get(&name).map_or_else(lightest, |releasing| releasing.0);
        self.count(shard, leader, 1);
        let dir = self.found.remove(&id).unwrap_or_else(|| {
            let dirs = self.log_dirs.iter_mut().enumerate();
            let emptiest = dirs.min_by_key(|(index, (_, count))| (rank(*index), *count));
            let (_, (log_dir, count)) = emptiest.expect("a broker has a data directory");
            *count += 1;
            log_dir.join(name)
        });
        let dir = Arc::<Path>::from(dir);
        self.placed.insert(id, Placed { shard, route: shard, leader, dir: dir.clone() });
        (shard, dir)
    }

    /// Notes that a replica has moved to another log directory, unless it has been removed since.
    pub fn switched(&mut self, id: PartitionId, from: &Path, to: Arc<Path>) {
        if let Some(placed) = self.placed.get_mut(&id).filter(|placed| *placed.dir == *from) {
            placed.dir = to.clone();
            self.count_in_log_dir(from, -1);
            self.count_in_log_dir(&to, 1);
        }
    }

    pub fn remove(&mut self, id: PartitionId) -> Option<ShardId> {
        let Placed { shard, leader, dir, .. } = self.placed.remove(&id)?;
        self.count(shard, leader, -1);
        self.count_in_log_dir(&dir, -1);
        self.releasing.entry(name(&dir)).or_insert((shard, 0)).1 += 1;
        Some(shard)
    }

    /// Picks the shard that is to move a stray directory out of the way.
    pub fn add_stray(&mut self, dir: &Path) -> ShardId {
        let spread = (self.releasing.len() % self.counts.len()) as ShardId;
        let (shard, count) = self.releasing.entry(name(dir)).or_insert((spread, 0));
        *count += 1;
        *shard
    }

    pub fn released(&mut self, dir: &Path) {
        let name = name(dir);
        let (_, count) = self.releasing.get_mut(&name).expect("it was counted");
        *count -= 1;
        if *count == 0 {
            self.releasing.remove(&name);
        }
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::{TopicId, Uuid};

    use super::*;

    fn id(topic: u8, index: i32) -> PartitionId {
        PartitionId { topic: TopicId(Uuid([topic; 16])), index }
    }

    #[test]
    fn leaders_spread_over_the_shards_even_when_every_other_partition_is_led_here() {
        let mut placement = Placement::new(2, &["a".into(), "b".into()]);
        (0..8).for_each(|index| {
            drop(placement.add(id(1, index), "events", NodeId(index % 2), |_| false))
        });
        assert!(placement.counts_by_leader.values().eq([&[2, 2], &[2, 2]]));
        assert_eq!(placement.log_dirs, [("a".into(), 4), ("b".into(), 4)]);
    }

    #[test]
    fn new_replicas_avoid_a_hung_directory() {
        let mut placement = Placement::new(1, &["a".into(), "b".into()]);
        (0..3).for_each(|index| {
            drop(placement.add(id(1, index), "events", NodeId(1), |dir| dir == 0))
        });
        assert_eq!(placement.log_dirs, [("a".into(), 0), ("b".into(), 3)]);
    }

    #[test]
    fn a_name_stays_with_its_shard_until_the_old_directory_is_out_of_the_way() {
        let mut placement = Placement::new(2, &["data".into()]);
        let (shard, dir) = placement.add(id(1, 0), "events", NodeId(1), |_| false);
        placement.remove(id(1, 0));
        assert_eq!(placement.add(id(2, 0), "other", NodeId(1), |_| false).0, shard);
        assert_eq!(placement.add(id(3, 0), "events", NodeId(1), |_| false), (shard, dir.clone()));
        placement.released(&dir);
        assert!(placement.releasing.is_empty());
    }
}
