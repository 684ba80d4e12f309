//! Every group's committed offsets at once, for those who watch a cluster. It reads no record, so
//! it brings nothing into a broker's page cache.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::ListGroupsRequest;
use penstock_core::{NodeId, Offset};

use crate::error::check;
use crate::{Client, Position, Result, TopicPartition};

#[derive(Clone, Debug, Default)]
pub struct Census {
    /// In order of id.
    pub groups: Vec<Counted>,
    /// The high watermarks of the partitions with a committed offset, unless they are offline.
    pub ends: BTreeMap<TopicPartition, Offset>,
    /// Why some groups or ends are missing.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Counted {
    pub id: String,
    pub coordinator: NodeId,
    pub state: String,
    pub committed: BTreeMap<TopicPartition, Offset>,
}

impl Census {
    /// In records. `None` while the partition is offline.
    pub fn lag(&self, id: &TopicPartition, committed: Offset) -> Option<u64> {
        Some(self.ends.get(id)?.0.saturating_sub(committed.0).max(0) as u64)
    }
}

impl Client {
    /// Asks each broker once, and goes on without those that fail.
    pub fn census(&mut self) -> Result<Census> {
        let mut census = Census::default();
        for broker in self.refresh(Some(&[]))?.brokers {
            let counted = self.count_groups(broker.id, &mut census.groups);
            census.problems.extend(counted.err().map(|error| error.to_string()));
        }
        census.groups.sort_by(|a, b| a.id.cmp(&b.id));
        census.groups.dedup_by(|a, b| a.id == b.id);
        let ids: BTreeSet<_> = census.groups.iter().flat_map(|it| it.committed.keys()).collect();
        let (cluster, mut by_leader) = (self.metadata_of(ids.iter().copied())?, BTreeMap::new());
        for id in ids {
            if let Some(leader) = cluster.partition(id).and_then(|partition| partition.leader) {
                by_leader.entry(leader).or_insert_with(Vec::new).push(id.clone());
            }
        }
        for ids in by_leader.values() {
            match self.list_offsets(ids, Position::Latest) {
                Ok(ends) => census.ends.extend(ends),
                Err(error) => census.problems.push(error.to_string()),
            }
        }
        for group in &mut census.groups {
            group.committed.retain(|id, _| cluster.partition(id).is_some());
        }
        Ok(census)
    }

    fn count_groups(&mut self, coordinator: NodeId, groups: &mut Vec<Counted>) -> Result<()> {
        let reply = self.call(coordinator, &ListGroupsRequest::default())?;
        for listed in &reply.groups {
            let (id, state) = (listed.group_id.to_string(), listed.group_state.to_string());
            let committed = self.committed_at(coordinator, &id)?;
            groups.push(Counted { id, coordinator, state, committed });
        }
        check(
            reply.error_code,
            None,
            format_args!("cannot list the groups of broker {coordinator}"),
        )
    }
}
