//! Where each leader epoch starts in a log. Only epochs that wrote something are listed.

use std::fmt::Write;
use std::ops::Range;

use penstock_core::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

pub(crate) const FILE_NAME: &str = "leader-epoch-checkpoint";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epochs(Vec<(LeaderEpoch, Offset)>);

/// The limits on the leader epochs of batches past the checkpoint, as known when the log opened.
#[derive(Clone, Debug)]
pub(crate) struct EpochBounds {
    pub latest: LeaderEpoch,
    /// The epochs in `leader-epoch-checkpoint`. The file may be stale, but an epoch starts at the
    /// same offset on every replica.
    pub recorded: Epochs,
    /// The segments that have been repaired. `recorded` may hold a guess that was made at their damage.
    pub repaired: Vec<Offset>,
}

impl EpochBounds {
    pub fn up_to(latest: LeaderEpoch) -> Self {
        Self { latest, recorded: Epochs::default(), repaired: Vec::new() }
    }

    /// Whether `epoch` can have begun by `offset`. An epoch that is not recorded had no batch before
    /// the next one that is.
    pub fn allow(&self, epoch: LeaderEpoch, offset: Offset) -> bool {
        let at = self.recorded.0.partition_point(|entry| entry.0 < epoch);
        // Kafka moves the first entry up to the log's start.
        let next = self.recorded.0.get(at).filter(|_| at > 0);
        epoch <= self.latest && next.is_none_or(|next| next.1 <= offset)
    }

    /// Whether a later epoch than `epoch` had begun by `offset`. The last recorded epoch may never
    /// have had a batch, so it counts only if it is that of the `next` batch.
    pub fn has_ended(
        &self,
        epoch: LeaderEpoch,
        offset: Offset,
        next: impl FnOnce() -> Option<LeaderEpoch>,
    ) -> bool {
        let begun = self.recorded.at(offset);
        epoch < begun && (begun < self.recorded.latest() || next() == Some(begun))
    }
}

impl Epochs {
    pub fn latest(&self) -> LeaderEpoch {
        self.0.last().map_or(LeaderEpoch::NONE, |entry| entry.0)
    }

    /// Records a batch, and returns whether the batch starts an epoch.
    pub(crate) fn add(&mut self, epoch: LeaderEpoch, base_offset: Offset) -> bool {
        let starts = epoch > self.latest();
        if starts {
            self.0.push((epoch, base_offset));
        }
        starts
    }

    /// Records the batch that follows `damaged` offsets. Their epochs are those in `recorded`, if that
    /// knows where `epoch` began. Otherwise they are guessed to be `epoch`, until a repair.
    pub(crate) fn add_after_damage(
        &mut self,
        epoch: LeaderEpoch,
        damaged: Range<Offset>,
        recorded: &Self,
    ) {
        let is_within = |start| damaged.start < start && start <= damaged.end;
        if recorded.0.iter().any(|entry| entry.0 == epoch && is_within(entry.1)) {
            let known = recorded.between(damaged.start, damaged.end + 1).0;
            for (earlier, start) in known.into_iter().filter(|entry| entry.0 <= epoch) {
                self.add(earlier, start.max(damaged.start));
            }
        }
        self.add(epoch, damaged.start);
    }

    /// Records a batch whose epoch may have been guessed while the batch was damaged.
    pub(crate) fn correct(&mut self, epoch: LeaderEpoch, offsets: Range<Offset>) {
        if self.at(offsets.start) == epoch {
            return;
        }
        let later = self.0.iter_mut().filter(|entry| entry.0 > epoch);
        later.for_each(|entry| entry.1 = entry.1.max(offsets.end));
        match self.0.binary_search_by_key(&epoch, |entry| entry.0) {
            Ok(at) => self.0[at].1 = self.0[at].1.min(offsets.start),
            Err(at) => self.0.insert(at, (epoch, offsets.start)),
        }
    }

    /// Adds the epochs of the batches that follow.
    pub fn extend(&mut self, later: &Self) {
        later.0.iter().for_each(|&(epoch, start)| _ = self.add(epoch, start));
    }

    /// Adds the epochs that start before the first known one. Returns whether there were any.
    pub(crate) fn prepend(&mut self, earlier: &Self) -> bool {
        let is_earlier = |it: &(LeaderEpoch, Offset)| {
            self.0.first().is_none_or(|first| it.0 <= first.0 && it.1 < first.1)
        };
        let mut all = Self(earlier.0.iter().copied().filter(is_earlier).collect());
        all.extend(self);
        std::mem::replace(self, all) != *self
    }

    pub(crate) fn contains(&self, epoch: LeaderEpoch) -> bool {
        self.0.binary_search_by_key(&epoch, |entry| entry.0).is_ok()
    }

    pub(crate) fn truncate(&mut self, end: Offset) {
        self.0.retain(|entry| entry.1 < end);
    }

    /// The epoch in which `offset` was written.
    pub fn at(&self, offset: Offset) -> LeaderEpoch {
        let after = self.0.partition_point(|entry| entry.1 <= offset);
        self.0[..after].last().map_or(LeaderEpoch::NONE, |entry| entry.0)
    }

    /// The entries that [`at`](Self::at) needs for the offsets from `start` up to `end`.
    pub fn between(&self, start: Offset, end: Offset) -> Self {
        let first = self.0.partition_point(|entry| entry.1 <= start).saturating_sub(1);
        Self(self.0[first..].iter().copied().take_while(|entry| entry.1 < end).collect())
    }

    /// Returns the greatest epoch up to `epoch` and the offset after its last record. If the log
    /// has only later epochs, returns `epoch` itself and the start of the first epoch.
    pub fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> (LeaderEpoch, Offset) {
        let after = self.0.partition_point(|entry| entry.0 <= epoch);
        let found = self.0[..after].last().map_or(epoch, |entry| entry.0);
        (found, self.0.get(after).map_or(log_end, |entry| entry.1))
    }

    /// Each epoch and the offset after its last record, the newest first. An empty log that starts
    /// above offset 0 may know no epoch, and still has its end listed.
    pub fn ends(&self, log_end: Offset) -> impl Iterator<Item = (LeaderEpoch, Offset)> {
        let with_end =
            |end: &mut Offset, &(epoch, start)| Some((epoch, std::mem::replace(end, start)));
        let unknown =
            (self.0.is_empty() && log_end > Offset(0)).then_some((LeaderEpoch::NONE, log_end));
        self.0.iter().rev().scan(log_end, with_end).chain(unknown)
    }

    /// Formats the epochs as Kafka's checkpoint file: a version, a count, and a line per epoch.
    pub(crate) fn to_text(&self) -> String {
        let mut text = format!("0\n{}\n", self.0.len());
        for (epoch, offset) in &self.0 {
            writeln!(text, "{epoch} {offset}").expect("a string takes any text");
        }
        text
    }

    pub(crate) fn from_text(text: &str) -> Option<Self> {
        let mut lines = text.strip_prefix("0\n")?.lines();
        let count: usize = lines.next()?.parse().ok()?;
        let entry = |line: &str| {
            let (epoch, offset) = line.split_once(' ')?;
            Some((LeaderEpoch(epoch.parse().ok()?), Offset(offset.parse().ok()?)))
        };
        let entries: Vec<_> = lines.map(entry).collect::<Option<_>>()?;
        let rising = entries.is_sorted_by(|a, b| a.0 < b.0 && a.1 <= b.1);
        (rising && entries.len() == count).then_some(Self(entries))
    }

    pub(crate) fn entries(&self) -> &[(LeaderEpoch, Offset)] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_batches_take_their_epochs_from_the_file_if_it_has_the_next_one() {
        let after = |text| {
            let (mut epochs, recorded) = (Epochs::default(), Epochs::from_text(text).unwrap());
            epochs.add_after_damage(LeaderEpoch(3), Offset(0)..Offset(4), &recorded);
            epochs.to_text()
        };
        assert_eq!(after("0\n4\n0 0\n1 2\n3 4\n5 9\n"), "0\n3\n0 0\n1 2\n3 4\n");
        assert_eq!(after("0\n1\n0 0\n"), "0\n1\n3 0\n");
    }

    #[test]
    fn an_epoch_ends_where_the_next_one_that_wrote_starts() {
        let epochs = Epochs::from_text("0\n2\n2 10\n5 30\n").unwrap();
        let end_of = |epoch| epochs.end_of(LeaderEpoch(epoch), Offset(50));
        let ends = [1, 2, 4, 5, 6].map(end_of).map(|(epoch, end)| (epoch.0, end.0));
        assert_eq!(ends, [(1, 10), (2, 30), (2, 30), (5, 50), (5, 50)]);
        assert_eq!([9, 10, 29, 30].map(|offset| epochs.at(Offset(offset)).0), [-1, 2, 2, 5]);
        assert!(epochs.ends(Offset(50)).eq([end_of(5), end_of(2)]));
        assert_eq!(Epochs::from_text(&epochs.to_text()), Some(epochs));
    }
}
