//! Checks the records that were read against those that were written. A producer numbers its
//! records from 0 in each partition, so the check needs memory only for gaps.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use serde::{Deserialize, Serialize};

/// What one producer wrote to one partition.
#[derive(Clone, Debug, Default)]
pub(crate) struct Written {
    pub count: u64,
    /// The numbers of the records that ran out of retries. These may or may not be in the log.
    pub failed: Vec<Range<u64>>,
}

/// What a consumer has read of one producer's records in one partition.
#[derive(Clone, Debug, Default)]
pub(crate) struct Seen {
    next: u64,
    /// The gaps below `next` that have not been read, as a map from start to end.
    holes: BTreeMap<u64, u64>,
    duplicated: u64,
    reordered: u64,
}

/// Counts of records over a whole run, including the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Records that the broker acknowledged. Under `acks=0`, records written to the socket.
    pub acknowledged: u64,
    /// Records that were dropped after `--retries` attempts.
    pub failed: u64,
    /// Records that were acknowledged but are not in the log.
    pub lost: u64,
    /// Appearances of a record after its first.
    pub duplicated: u64,
    /// Records found after a later record of the same producer.
    pub reordered: u64,
    /// Records with a bad CRC, or that no producer wrote.
    pub corrupt: u64,
}

impl Seen {
    #[inline]
    pub fn see(&mut self, number: u64) {
        if number == self.next {
            self.next += 1;
        } else {
            self.see_out_of_order(number);
        }
    }

    fn see_out_of_order(&mut self, number: u64) {
        if number > self.next {
            self.holes.insert(self.next, number);
            self.next = number + 1;
            return;
        }
        let hole = self.holes.range(..=number).next_back().filter(|(_, end)| number < **end);
        let Some((&start, &end)) = hole else {
            self.duplicated += 1;
            return;
        };
        self.reordered += 1;
        self.holes.remove(&start);
        let rest = [(start, number), (number + 1, end)];
        self.holes.extend(rest.into_iter().filter(|(start, end)| start < end));
    }

    /// Counts only the damage. Acknowledged records are counted elsewhere, since several
    /// subscriptions may read each one. The records after the last one read are lost only if the
    /// consumer `has_read_all` of the log.
    pub fn damage(&self, written: &Written, has_read_all: bool) -> Tally {
        let overlap =
            |a: &Range<u64>, b: &Range<u64>| a.end.min(b.end).saturating_sub(a.start.max(b.start));
        let holes = self.holes.iter().map(|(start, end)| *start..*end);
        let unwritten = written.count..self.next.max(written.count);
        let skipped: u64 = holes.clone().map(|hole| overlap(&hole, &unwritten)).sum();
        let corrupt = unwritten.end - unwritten.start - skipped;
        let lost = holes.chain(has_read_all.then_some(self.next..written.count)).map(|missing| {
            let excused: u64 = written.failed.iter().map(|failed| overlap(&missing, failed)).sum();
            overlap(&missing, &(0..written.count)) - excused
        });
        let (duplicated, reordered) = (self.duplicated, self.reordered);
        Tally { lost: lost.sum(), duplicated, reordered, corrupt, ..Tally::default() }
    }
}

impl Written {
    pub fn tally(&self) -> Tally {
        let failed = self.failed.iter().map(|range| range.end - range.start).sum();
        Tally { acknowledged: self.count - failed, failed, ..Tally::default() }
    }
}

impl Tally {
    pub(crate) fn is_damaged(&self) -> bool {
        [self.lost, self.duplicated, self.reordered, self.corrupt] != [0; 4]
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.acknowledged = self.acknowledged.saturating_add(other.acknowledged);
        self.failed = self.failed.saturating_add(other.failed);
        self.lost = self.lost.saturating_add(other.lost);
        self.duplicated = self.duplicated.saturating_add(other.duplicated);
        self.reordered = self.reordered.saturating_add(other.reordered);
        self.corrupt = self.corrupt.saturating_add(other.corrupt);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the lost, duplicated and reordered counts, given that six records were written.
    fn check(read: &[u64], failed: Option<Range<u64>>) -> [u64; 3] {
        let mut seen = Seen::default();
        read.iter().for_each(|number| seen.see(*number));
        let damage = seen.damage(&Written { count: 6, failed: failed.into_iter().collect() }, true);
        [damage.lost, damage.duplicated, damage.reordered]
    }

    #[test]
    fn a_whole_log_is_undamaged() {
        assert_eq!(check(&[0, 1, 2, 3, 4, 5], None), [0, 0, 0]);
    }

    #[test]
    fn a_dropped_record_is_lost_wherever_it_was() {
        assert_eq!(check(&[1, 2, 3, 4, 5], None), [1, 0, 0]);
        assert_eq!(check(&[0, 1, 3, 4, 5], None), [1, 0, 0]);
        assert_eq!(check(&[0, 1, 2, 3, 4], None), [1, 0, 0]);
        assert_eq!(check(&[], None), [6, 0, 0]);
    }

    #[test]
    fn a_repeated_record_is_duplicated_and_makes_up_for_no_loss() {
        assert_eq!(check(&[0, 1, 2, 1, 2, 3, 4, 5], None), [0, 2, 0]);
        assert_eq!(check(&[0, 1, 1, 3, 4, 5], None), [1, 1, 0]);
    }

    #[test]
    fn a_swapped_record_is_reordered_and_not_lost() {
        assert_eq!(check(&[0, 2, 1, 3, 4, 5], None), [0, 0, 1]);
        assert_eq!(check(&[0, 5, 3, 3], None), [3, 1, 1]);
    }

    #[test]
    fn a_consumer_that_was_stopped_has_lost_only_what_it_skipped() {
        let mut seen = Seen::default();
        [0, 2].into_iter().for_each(|number| seen.see(number));
        assert_eq!(seen.damage(&Written { count: 6, failed: Vec::new() }, false).lost, 1);
    }

    #[test]
    fn a_number_that_was_never_written_is_corrupt() {
        let mut seen = Seen::default();
        [0, 1, 2, 9].into_iter().for_each(|number| seen.see(number));
        let damage = seen.damage(&Written { count: 2, failed: Vec::new() }, true);
        assert_eq!(damage, Tally { corrupt: 2, ..Tally::default() });
    }

    #[test]
    fn a_record_that_was_never_acknowledged_may_be_missing_or_not() {
        assert_eq!(check(&[0, 1, 4, 5], Some(2..4)), [0, 0, 0]);
        assert_eq!(check(&[0, 1, 2, 3, 4, 5], Some(2..4)), [0, 0, 0]);
        assert_eq!(check(&[0, 5], Some(2..4)), [2, 0, 0]);
    }
}
