//! Whose each open transaction in a partition is, and whether anyone is going to end it.
//!
//! A coordinator has a partition in a transaction from before its first batch until after its
//! marker. So one hangs if it is open, at the same offset, both before and after its coordinator
//! says that it does not have it.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use penstock_core::{Offset, ProducerId};

use super::{ONGOING, Transaction};
use crate::{Client, Result, TopicPartition, age};

/// Lets a broker that has just lost or won a partition hear of it.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(200);

/// A transaction that is open in one partition.
#[derive(Clone, Debug)]
pub struct Hold {
    pub partition: TopicPartition,
    pub producer: ProducerId,
    pub epoch: i16,
    /// The offset of its first record here.
    pub start: Offset,
    /// From the last stable offset to the high watermark. `None` if an earlier transaction is
    /// open here too, as that is the one that holds readers back.
    pub held_back: Option<u64>,
    /// The transactional id that its producer has, if any.
    pub id: Option<String>,
    pub standing: Standing,
    pub(super) since_ms: Option<i64>,
    /// Of its producer's last write here.
    pub(super) last_ms: Option<i64>,
    pub(super) coordinator_epoch: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Ongoing,
    /// It has been decided, and its marker is on the way.
    Ending,
    /// No coordinator is going to end it.
    Hanging,
}

impl Hold {
    pub fn is_hanging(&self) -> bool {
        self.standing == Standing::Hanging
    }

    /// How long it has been open here. Kafka does not tell, so there it is the transaction's age
    /// or else that of the producer's last write.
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
        self.standing = match covering {
            _ if hangs => Standing::Hanging,
            Some(owner) if owner.state != ONGOING => Standing::Ending,
            _ => Standing::Ongoing,
        };
    }
}

impl Client {
    /// Every transaction that is open in these partitions, in order of partition and offset.
    pub fn holds(&mut self, partitions: &[TopicPartition]) -> Result<Vec<Hold>> {
        let mut holds = self.open_in(partitions)?;
        let mut owners = self.owners(holds.iter().map(|hold| hold.producer).collect())?;
        let mut suspects: BTreeSet<_> = holds.iter().map(Hold::key).collect();
        suspects.retain(|(id, by, _)| !owners.get(by).is_some_and(|owner| owner.covers(id)));
        if !suspects.is_empty() {
            let doubtful: BTreeSet<_> = suspects.iter().map(|(id, ..)| id.clone()).collect();
            sleep(SECOND_LOOK_AFTER);
            owners.extend(self.owners(suspects.iter().map(|(_, by, _)| *by).collect())?);
            suspects.retain(|(id, by, _)| !owners.get(by).is_some_and(|owner| owner.covers(id)));
            holds.retain(|hold| !doubtful.contains(&hold.partition));
            self.leaders.clear();
            holds.extend(self.open_in(&Vec::from_iter(doubtful))?);
        }
        for hold in &mut holds {
            hold.attribute(owners.get(&hold.producer), suspects.contains(&hold.key()));
        }
        holds.sort_by_cached_key(|hold| (hold.partition.clone(), hold.start));
        Ok(holds)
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
            (Some(2), "Ongoing", false, (2, Standing::Ongoing)),
            (None, "Ongoing", false, (3, Standing::Ongoing)),
            (None, "PrepareCommit", false, (3, Standing::Ending)),
            (None, "CompleteAbort", true, (1, Standing::Hanging)),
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
            let mut hold = Hold {
                partition: partition.clone(),
                producer,
                epoch: 0,
                start: Offset(0),
                held_back: None,
                id: None,
                standing: Standing::Ongoing,
                since_ms: tagged.map(hours_ago),
                last_ms: Some(hours_ago(1)),
                coordinator_epoch: -1,
            };
            hold.attribute(Some(&owner), hangs);
            assert_eq!((hold.age().unwrap().as_secs() / 3600, hold.standing), expected, "{state}");
        }
    }
}
