//! Matches the open transactions in partitions with their transactional ids, and finds the hanging
//! ones.
//!
//! A coordinator lists a partition in a transaction from before the first batch until after the
//! marker. So a transaction is hanging if it is open at the same offset both before and after its
//! coordinator is found not to list the partition.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use penstock_core::{Offset, ProducerId};

use super::{ONGOING, Transaction};
use crate::{Client, Result, TopicPartition, age};

/// The wait before a suspect is checked again, which lets a broker learn of a recent leader change.
const RECHECK_DELAY: Duration = Duration::from_millis(200);

/// A transaction that is open in one partition.
#[derive(Clone, Debug)]
pub struct OpenTransaction {
    pub partition: TopicPartition,
    pub producer: ProducerId,
    pub epoch: i16,
    /// The offset of the transaction's first record in this partition.
    pub start: Offset,
    /// The offsets from the last stable offset to the high watermark. `None` if an earlier
    /// transaction is also open in the partition, since that one blocks the consumers.
    pub held_back: Option<u64>,
    /// The producer's transactional id, if a coordinator knows it.
    pub id: Option<String>,
    pub status: OpenStatus,
    pub(super) since_ms: Option<i64>,
    /// The timestamp of the producer's last write to this partition.
    pub(super) last_ms: Option<i64>,
    pub(super) coordinator_epoch: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenStatus {
    Ongoing,
    /// The transaction has been committed or aborted, and its marker is not yet written.
    Ending,
    /// No coordinator is going to end the transaction.
    Hanging,
}

impl OpenTransaction {
    pub fn is_hanging(&self) -> bool {
        self.status == OpenStatus::Hanging
    }

    /// How long the transaction has been open in this partition. Kafka does not report that, so on
    /// Kafka this is the transaction's age, or else the age of the producer's last write.
    pub fn age(&self) -> Option<Duration> {
        self.since_ms.or(self.last_ms).map(age)
    }

    pub(super) fn key(&self) -> (TopicPartition, ProducerId, Offset) {
        (self.partition.clone(), self.producer, self.start)
    }

    pub(super) fn attribute(&mut self, owner: Option<&Transaction>, hangs: bool) {
        let covering = owner.filter(|owner| owner.covers(&self.partition));
        self.id = owner.map(|owner| owner.id.clone());
        self.since_ms = self.since_ms.or(covering.and_then(|owner| owner.started_ms));
        self.status = match covering {
            _ if hangs => OpenStatus::Hanging,
            Some(owner) if owner.state != ONGOING => OpenStatus::Ending,
            _ => OpenStatus::Ongoing,
        };
    }
}

impl Client {
    /// Every transaction that is open in these partitions, in order of partition and offset.
    pub fn open_transactions(
        &mut self,
        partitions: &[TopicPartition],
    ) -> Result<Vec<OpenTransaction>> {
        let mut open_txns = self.open_in(partitions)?;
        let mut owners =
            self.owners(open_txns.iter().map(|open_txn| open_txn.producer).collect())?;
        let mut suspects: BTreeSet<_> = open_txns.iter().map(OpenTransaction::key).collect();
        suspects.retain(|(id, by, _)| !owners.get(by).is_some_and(|owner| owner.covers(id)));
        if !suspects.is_empty() {
            let doubtful: BTreeSet<_> = suspects.iter().map(|(id, ..)| id.clone()).collect();
            sleep(RECHECK_DELAY);
            owners.extend(self.owners(suspects.iter().map(|(_, by, _)| *by).collect())?);
            suspects.retain(|(id, by, _)| !owners.get(by).is_some_and(|owner| owner.covers(id)));
            open_txns.retain(|open_txn| !doubtful.contains(&open_txn.partition));
            self.leaders.clear();
            open_txns.extend(self.open_in(&Vec::from_iter(doubtful))?);
        }
        for open_txn in &mut open_txns {
            open_txn.attribute(owners.get(&open_txn.producer), suspects.contains(&open_txn.key()));
        }
        open_txns.sort_by_cached_key(|open_txn| (open_txn.partition.clone(), open_txn.start));
        Ok(open_txns)
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::NodeId;

    use super::*;

    #[test]
    fn without_penstocks_tag_the_age_is_the_coordinators_or_the_last_writes() {
        let (partition, producer) = (TopicPartition::new("t", 0), ProducerId(7));
        let hours_ago = |hours: i64| jiff::Timestamp::now().as_millisecond() - hours * 3_600_000;
        for (tagged, state, hangs, expected) in [
            (Some(2), "Ongoing", false, (2, OpenStatus::Ongoing)),
            (None, "Ongoing", false, (3, OpenStatus::Ongoing)),
            (None, "PrepareCommit", false, (3, OpenStatus::Ending)),
            (None, "CompleteAbort", true, (1, OpenStatus::Hanging)),
        ] {
            let owner = Transaction {
                id: "id".into(),
                coordinator: NodeId(1),
                state: state.into(),
                producer,
                epoch: 0,
                timeout: Duration::ZERO,
                started_ms: Some(hours_ago(3)),
                partitions: [(partition.clone(), None)].into(),
            };
            let mut open_txn = OpenTransaction {
                partition: partition.clone(),
                producer,
                epoch: 0,
                start: Offset(0),
                held_back: None,
                id: None,
                status: OpenStatus::Ongoing,
                since_ms: tagged.map(hours_ago),
                last_ms: Some(hours_ago(1)),
                coordinator_epoch: -1,
            };
            open_txn.attribute(Some(&owner), hangs);
            assert_eq!(
                (open_txn.age().unwrap().as_secs() / 3600, open_txn.status),
                expected,
                "{state}"
            );
        }
    }
}
