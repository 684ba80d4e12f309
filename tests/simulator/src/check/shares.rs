//! Checks a share group. A record that was accepted or rejected is never delivered again, and any
//! other is, until its delivery count reaches the limit. No two deliveries of a record have the same
//! count, which would show two holders.

use std::collections::{BTreeMap, BTreeSet};

use penstock_core::batch::Header;
use penstock_core::{Millis, Offset};

use super::{CheckResult, Checker};

/// A partition's index and an offset.
pub type RecordId = (usize, Offset);

#[derive(Default)]
pub struct Shares {
    records: BTreeMap<RecordId, Deliveries>,
    /// For each partition, the wall-clock times of the events that may each have cost its records a
    /// delivery that no client saw: a fetch without a response, or a change of leader.
    unseen: BTreeMap<usize, Vec<i64>>,
    /// The partitions that each member is assigned.
    pub assigned: BTreeMap<usize, Vec<i32>>,
}

#[derive(Default)]
struct Deliveries {
    counts: BTreeSet<i16>,
    /// Whether a member has asked to be done with the record.
    is_acknowledged: bool,
    /// When a broker first confirmed such an acknowledgement.
    confirmed_at: Option<Millis>,
}

impl Shares {
    /// A fetch that was sent at `sent_at` has acquired a record.
    pub fn delivered(
        &mut self,
        id: RecordId,
        count: i16,
        limit: i16,
        sent_at: Millis,
    ) -> CheckResult {
        let record = self.records.entry(id).or_default();
        let fault = match record.confirmed_at {
            Some(at) if at < sent_at => format!("it was acknowledged at {at} ms, before the fetch"),
            _ if !(1..=limit).contains(&count) => format!("the limit is {limit}"),
            // A failover gives a record's last delivery again.
            _ if !record.counts.insert(count) && count < limit => "it has had that count".into(),
            _ => return Ok(()),
        };
        Checker::Shares.fails(format!("record {id:?} is delivered with count {count}, and {fault}"))
    }

    /// A member has sent an acknowledgement that ends a record's deliveries.
    pub fn acknowledged(&mut self, id: RecordId) {
        self.records.entry(id).or_default().is_acknowledged = true;
    }

    pub fn confirmed(&mut self, id: RecordId, now: Millis) {
        self.records.entry(id).or_default().confirmed_at.get_or_insert(now);
    }

    pub fn may_have_missed(&mut self, index: usize, wall_ms: i64) {
        self.unseen.entry(index).or_default().push(wall_ms);
    }

    /// Checks a batch that the group has got past, and that was to be delivered.
    pub(super) fn check_passed(&self, index: usize, batch: &Header, limit: i16) -> CheckResult {
        let unseen = self.unseen.get(&index).into_iter().flatten();
        let unseen = unseen.filter(|at| **at >= batch.max_timestamp()).count();
        for offset in (batch.base_offset().0..batch.next_offset().0).map(Offset) {
            let record = self.records.get(&(index, offset));
            let count = record.and_then(|it| it.counts.last().copied()).unwrap_or(0);
            if !record.is_some_and(|it| it.is_acknowledged)
                && count as usize + unseen < limit as usize
            {
                return Checker::Shares.fails(format!(
                    "the group has passed offset {offset} of partition {index}, which had {count} of \
                     {limit} deliveries and no acknowledgement"
                ));
            }
        }
        Ok(())
    }
}
