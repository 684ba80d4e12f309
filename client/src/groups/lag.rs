//! Consumer lag, in records and in time.

use std::collections::BTreeMap;
use std::time::Duration;

use penstock_core::Offset;

use super::{Group, Protocol};
use crate::{Bounds, Client, Partition, Result, TopicPartition, age};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lag {
    /// The offsets from the committed offset to the high watermark. The count starts at the log
    /// start offset if that is later, or if there is no commit. A share group's leaves out the
    /// records that it is done with.
    pub records: u64,
    /// The age of the first unread record, or `None` if that record has no timestamp. Transaction
    /// markers and aborted records are skipped.
    pub age: Option<Duration>,
}

/// A partition of a topic in which the group has committed an offset, or has an assignment.
#[derive(Clone, Debug)]
pub struct PartitionLag {
    pub id: TopicPartition,
    /// The index in the group's members of the member that is assigned the partition. A share group's
    /// partitions have no owner.
    pub owner: Option<usize>,
    pub committed: Option<Offset>,
    /// The high watermark, or `None` while the partition is offline.
    pub end: Option<Offset>,
    /// The consumer lag, or `None` while the partition is offline.
    pub lag: Option<Lag>,
}

impl Lag {
    /// Adds up the records and takes the greatest age. Returns `None` if there are no partitions,
    /// or if any is offline, since a partial sum would understate the lag.
    pub fn total(partitions: &[PartitionLag]) -> Option<Self> {
        partitions.iter().map(|one| one.lag).reduce(|left, right| {
            let (left, right) = left.zip(right)?;
            let age = left.age.zip(right.age).map(|(left, right)| left.max(right));
            Some(Self { records: left.records.saturating_add(right.records), age })
        })?
    }
}

impl Client {
    pub fn lag(&mut self, group: &Group) -> Result<Vec<PartitionLag>> {
        // Committed offsets are read before high watermarks, so that no offset is past its log's
        // end.
        let (committed, share_lags) = self.offsets_of(group)?;
        let mut owners = BTreeMap::new();
        for (at, member) in group.members.iter().enumerate() {
            owners.extend(member.assignment.iter().map(|id| (id, at)));
        }
        let cluster = self.metadata_of(committed.keys().chain(owners.keys().copied()))?;
        let bounds = self.online_bounds(cluster.partitions())?;
        let lags = cluster.partitions().map(|Partition { id, .. }| {
            let (committed, log) = (committed.get(id).copied(), bounds.get(id).copied());
            let lag = log.map(|log| self.lag_from(id, committed, log));
            let unfinished = share_lags.get(id).copied().unwrap_or(u64::MAX);
            let lag =
                lag.transpose()?.map(|lag| Lag { records: lag.records.min(unfinished), ..lag });
            let (owner, end) = (
                owners.get(id).copied().filter(|_| group.protocol != Protocol::Share),
                log.map(|log| log.end),
            );
            Ok(PartitionLag { id: id.clone(), owner, committed, end, lag })
        });
        lags.collect()
    }

    fn lag_from(
        &mut self,
        id: &TopicPartition,
        committed: Option<Offset>,
        log: Bounds,
    ) -> Result<Lag> {
        let next = log.first_unread(committed);
        let timestamp = if next < log.end { self.timestamp_from(id, next)? } else { None };
        let age = match timestamp {
            None => Some(Duration::ZERO),
            Some(..0) => None,
            Some(ms) => Some(age(ms)),
        };
        Ok(Lag { records: log.lag(committed), age })
    }
}
