//! The committed offsets of all groups, for monitoring consumer lag. No record is read, so nothing
//! is brought into a broker's page cache.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::ListGroupsRequest;
use penstock_core::{NodeId, Offset};

use super::share::ShareLags;
use crate::{Bounds, Client, Error, Result, TopicPartition, check};

#[derive(Clone, Debug, Default)]
pub struct AllOffsets {
    /// The groups, in order of id.
    pub groups: Vec<GroupOffsets>,
    /// Every partition of the groups' topics, with its bounds unless it is offline.
    pub partitions: BTreeMap<TopicPartition, Option<Bounds>>,
    /// Why some groups or bounds are missing.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct GroupOffsets {
    pub id: String,
    pub coordinator: NodeId,
    pub state: String,
    /// False for a group that only stores the offsets of consumers that assign their own partitions.
    pub has_had_members: bool,
    pub is_share: bool,
    /// Each offset, with when it was committed: in milliseconds since 1970 by this machine's clock.
    /// Only Penstock reports that time. For a share group, the start offsets.
    pub committed: BTreeMap<TopicPartition, (Offset, Option<i64>)>,
    pub share_lags: ShareLags,
    /// The topics in which the group has a committed offset or an assignment.
    pub topics: BTreeSet<String>,
}

impl AllOffsets {
    /// Every partition of a group's topics, with the committed offset and the consumer lag in
    /// records. The lag is `None` while the partition is offline.
    pub fn lags<'a>(
        &'a self,
        group: &'a GroupOffsets,
    ) -> impl Iterator<Item = (&'a TopicPartition, Option<Offset>, Option<u64>)> {
        let of = |topic: &String| {
            self.partitions
                .range(TopicPartition::new(topic, 0)..=TopicPartition::new(topic, i32::MAX))
        };
        group.topics.iter().flat_map(of).map(|(id, log)| {
            let committed = group.committed.get(id).map(|(offset, _)| *offset);
            let unfinished = group.share_lags.get(id).copied().unwrap_or(u64::MAX);
            (id, committed, log.map(|log| log.lag(committed).min(unfinished)))
        })
    }
}

impl Client {
    /// Collects every group's offsets. Each broker is asked once, and brokers that fail are
    /// skipped.
    pub fn all_offsets(&mut self) -> Result<AllOffsets> {
        let mut all_offsets = AllOffsets::default();
        for broker in self.refresh(Some(&[]))?.brokers {
            let counted = self.collect_groups(broker.id, &mut all_offsets.groups);
            all_offsets.problems.extend(counted.err().map(|error| error.to_string()));
        }
        all_offsets.groups.sort_by(|a, b| a.id.cmp(&b.id));
        all_offsets.groups.dedup_by(|a, b| a.id == b.id);
        let topics = all_offsets.groups.iter().flat_map(|group| &group.topics);
        let names = Vec::from_iter(BTreeSet::from_iter(topics.map(String::as_str)));
        let (cluster, mut by_leader) = (self.metadata(Some(&names))?, BTreeMap::new());
        for partition in cluster.partitions() {
            all_offsets.partitions.insert(partition.id.clone(), None);
            if let Some(leader) = partition.leader {
                by_leader.entry(leader).or_insert_with(Vec::new).push(partition.id.clone());
            }
        }
        for ids in by_leader.values() {
            match self.bounds(ids) {
                Ok(bounds) => {
                    all_offsets.partitions.extend(bounds.into_iter().map(|(id, it)| (id, Some(it))))
                }
                Err(error) => all_offsets.problems.push(error.to_string()),
            }
        }
        for group in &mut all_offsets.groups {
            group.committed.retain(|id, _| cluster.partition(id).is_some());
            group.topics.retain(|name| cluster.topic(name).is_some());
        }
        Ok(all_offsets)
    }

    fn collect_groups(
        &mut self,
        coordinator: NodeId,
        groups: &mut Vec<GroupOffsets>,
    ) -> Result<()> {
        let response = self.call(coordinator, &ListGroupsRequest::default())?;
        for listed in &response.groups {
            let (id, state) = (listed.group_id.to_string(), listed.group_state.to_string());
            let is_share = listed.group_type.as_str() == "share";
            let (committed, share_lags) = if is_share {
                let (starts, lags) = self.share_offsets_at(coordinator, &id)?;
                (starts.into_iter().map(|(id, start)| (id, (start, None))).collect(), lags)
            } else {
                (self.commits_at(coordinator, &id)?, ShareLags::new())
            };
            let members = match (state != "Empty").then(|| self.group_at(coordinator, &id)) {
                None | Some(Err(Error::NoSuchGroup(_))) => Vec::new(),
                Some(described) => described?.members,
            };
            let read = committed.keys().chain(members.iter().flat_map(|it| &it.assignment));
            let topics = read.map(|partition| partition.topic.clone()).collect();
            let has_had_members = !listed.protocol_type.is_empty();
            groups.push(GroupOffsets {
                id,
                coordinator,
                state,
                has_had_members,
                is_share,
                committed,
                share_lags,
                topics,
            });
        }
        let subject = format_args!("cannot list the groups of broker {coordinator}");
        check(response.error_code, None, subject)
    }
}
