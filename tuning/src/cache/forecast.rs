//! Forecasts when each consumer group will fall out of the page cache, if consumers and producers
//! keep their rates.
//!
//! The cached tail of a log grows until free memory is used up. From then on the tail's oldest byte
//! advances as fast as the partition is written, and overtakes any group that reads more slowly.

use std::collections::HashMap;

use penstock_client::TopicPartition;
use penstock_client::groups::AllOffsets;

use super::{GroupPosition, Outlook, ScannedLog};

/// The log end offsets and committed offsets at one moment. Rates come from comparing two of these.
#[derive(Clone, Debug, Default)]
pub struct OffsetSnapshot {
    ends: HashMap<TopicPartition, i64>,
    /// The committed offsets, by partition and then by group.
    committed: HashMap<TopicPartition, HashMap<String, i64>>,
}

/// The offsets of the groups on a node's partitions, now and at an earlier time.
pub struct Groups<'a> {
    now: &'a OffsetSnapshot,
    /// The earlier offsets, and how many seconds ago they were taken.
    before: Option<(&'a OffsetSnapshot, f64)>,
    /// How long the current writes will take to fill the free memory.
    grace_seconds: f64,
}

impl OffsetSnapshot {
    pub fn of(logs: &[ScannedLog], all_offsets: &AllOffsets) -> Self {
        let ends = logs.iter().filter_map(|log| Some((log.id.clone(), log.offsets().1?)));
        let mut snapshot = Self { ends: ends.collect(), committed: HashMap::new() };
        for group in &all_offsets.groups {
            for (id, offset) in
                group.committed.iter().filter(|(id, _)| snapshot.ends.contains_key(id))
            {
                let log = all_offsets.partitions.get(id).copied().flatten();
                let offset = log.map_or(*offset, |log| log.start.max(*offset));
                snapshot
                    .committed
                    .entry(id.clone())
                    .or_default()
                    .insert(group.id.clone(), offset.0);
            }
        }
        snapshot
    }
}

/// Converts an advance in offsets to bytes a second, assuming that the log's records are all the
/// same size.
fn bytes_per_second(log: &ScannedLog, offsets: i64, seconds: f64) -> Option<f64> {
    let (start, end) = log.offsets();
    Some(offsets.max(0) as f64 * log.size as f64 / (end? - start?).max(1) as f64 / seconds)
}

impl<'a> Groups<'a> {
    pub fn new(
        now: &'a OffsetSnapshot,
        before: Option<(&'a OffsetSnapshot, f64)>,
        logs: &[ScannedLog],
        headroom: u64,
    ) -> Self {
        let groups = Self { now, before, grace_seconds: 0.0 };
        let filling: f64 = logs.iter().filter_map(|log| groups.write_rate(log)).sum();
        Self { grace_seconds: headroom as f64 / filling.max(1.0), ..groups }
    }

    pub(super) fn measured_seconds(&self) -> Option<f64> {
        Some(self.before?.1)
    }

    pub(super) fn write_rate(&self, log: &ScannedLog) -> Option<f64> {
        let ((before, seconds), (start, end)) = (self.before?, log.offsets());
        let earlier = before.ends.get(&log.id).copied().or(start)?;
        bytes_per_second(log, end? - earlier, seconds)
    }

    /// The position of each group on a partition, in order of group name.
    pub(super) fn on(&self, log: &ScannedLog) -> Vec<GroupPosition> {
        let groups = self.now.committed.get(&log.id).into_iter().flatten();
        let mut readers: Vec<_> = groups.map(|(group, at)| self.reader(log, group, *at)).collect();
        readers.sort_by(|a, b| a.group.cmp(&b.group));
        readers
    }

    fn reader(&self, log: &ScannedLog, group: &str, offset: i64) -> GroupPosition {
        let (position, tail_start) = (log.position_of(offset), log.tail_start());
        let earlier = self.before.and_then(|(before, seconds)| {
            Some((*before.committed.get(&log.id)?.get(group)?, before.ends[&log.id], seconds))
        });
        let read_rate =
            earlier.and_then(|(at, _, seconds)| bytes_per_second(log, offset - at, seconds));
        // Commits come in steps, so a group that has passed the earlier log end counts as keeping
        // up.
        let keeps_up = earlier.is_some_and(|(at, end, _)| offset > at && offset >= end);
        let (outlook, falls_out_in_seconds) = match read_rate.zip(self.write_rate(log)) {
            _ if position < tail_start => (Outlook::Out, Some(0.0)),
            None => (Outlook::Unknown, None),
            Some((reads, writes)) if keeps_up || reads >= writes => (Outlook::Safe, None),
            Some((reads, writes)) => {
                let margin = (position - tail_start) as f64 + writes * self.grace_seconds;
                (Outlook::Falling, Some((margin / (writes - reads)).round()))
            }
        };
        GroupPosition {
            group: group.into(),
            offset,
            position_bytes: position,
            lag_records: log.offsets().1.map_or(0, |end| end.saturating_sub(offset).max(0) as u64),
            read_bytes_per_second: read_rate.map(f64::round),
            outlook,
            falls_out_in_seconds,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Forecasts for a log that is cached from offset 4,000 on and grows by 100 bytes a second.
    fn outlook(offsets: [i64; 2], headroom: u64) -> (Outlook, Option<f64>) {
        let logs = [ScannedLog::example(10_000, &[0..10, 4000..10_000])];
        let snapshot = |end, offset| OffsetSnapshot {
            ends: [(logs[0].id.clone(), end)].into(),
            committed: [(logs[0].id.clone(), [("group".into(), offset)].into())].into(),
        };
        let (before, now) = (snapshot(9000, offsets[0]), snapshot(10_000, offsets[1]));
        let reader =
            Groups::new(&now, Some((&before, 10.0)), &logs, headroom).on(&logs[0]).remove(0);
        (reader.outlook, reader.falls_out_in_seconds)
    }

    #[test]
    fn eviction_overtakes_a_slower_group_once_free_memory_is_used() {
        assert_eq!(outlook([6000, 6000], 0), (Outlook::Falling, Some(20.0)));
        assert_eq!(outlook([5500, 6000], 0), (Outlook::Falling, Some(40.0)));
        assert_eq!(outlook([6000, 6000], 3000), (Outlook::Falling, Some(50.0)));
        assert_eq!(outlook([5000, 6000], 0), (Outlook::Safe, None));
        assert_eq!(outlook([8900, 9100], 0), (Outlook::Safe, None));
        assert_eq!(outlook([1000, 3999], 0), (Outlook::Out, Some(0.0)));
    }
}
