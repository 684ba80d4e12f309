//! Tells from a group's commits on one partition whether the group keeps up, lags or has stopped.
//!
//! A committed offset moves in steps. Rates are therefore measured from one commit to another, and
//! lag at the moment of a commit, so that the result does not depend on when a scan happens.

use super::ScannedLog;
use super::log::RATE_WINDOW_MS;

/// The least time between two commits from which a rate is computed. Kept commits are this far
/// apart too, except for the latest.
const MIN_SPAN_MS: i64 = 10_000;
/// A commit that is this much older than the latest says nothing of the present rate.
const MAX_SPAN_MS: i64 = 600_000;
/// A group that commits records no older than this is at the end of the log.
const CAUGHT_UP_MS: i64 = 3000;
/// A group keeps up while its lag changes by at most one second in this many.
const STEADY_LAG_SHARE: i64 = 20;
/// How long a group whose commit interval is unknown may leave records uncommitted. Kafka Connect
/// commits every 60 s, which is the longest of the usual defaults.
const DEFAULT_TIMEOUT_MS: i64 = 75_000;
const MIN_TIMEOUT_MS: i64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pace {
    /// The group reads as fast as the partition is written, this long after the writes.
    KeepsUp { lag_ms: i64 },
    /// The group lags, and has read on at this rate since its commit at `since_ms`.
    Lags { records_per_second: f64, since_ms: i64 },
    /// The group has records to read, and has lost its members or no longer commits.
    Stopped,
    /// Too few commits have been seen. `may_keep_up` is true if the group has members and was at
    /// the end of the log when it last committed.
    Unknown { may_keep_up: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Members {
    Present,
    Left,
    /// The group only stores the offsets of consumers that assign their own partitions.
    Never,
}

#[derive(Clone, Copy, Debug)]
struct Commit {
    offset: i64,
    at_ms: i64,
    /// The age, at the commit, of the first record that the group had not read.
    lag_ms: i64,
    /// The timeout that suits the interval before this commit, if that interval was seen.
    timeout_ms: Option<i64>,
}

/// One group's recent commits on one partition.
#[derive(Clone, Debug)]
pub(super) struct Commits {
    /// Oldest first, with rising offsets. Never empty.
    kept: Vec<Commit>,
    members: Members,
    /// Whether the group has committed since a scan found that its members had left.
    commits_without_members: bool,
    /// How long records had gone uncommitted at the last scan.
    overdue_ms: i64,
}

fn timeout_for(interval_ms: i64) -> i64 {
    interval_ms.saturating_add(interval_ms / 2 + 5000)
}

impl Commits {
    /// Adds what a scan at `now_ms` has found to the earlier commits: that `offset` was committed at
    /// `at_ms`.
    pub fn update(
        earlier: Option<Self>,
        (offset, at_ms): (i64, i64),
        members: Members,
        log: &ScannedLog,
        now_ms: i64,
    ) -> Self {
        let lag_ms = match log.written_by_ms(offset) {
            Some(by_ms) if at_ms - by_ms > CAUGHT_UP_MS => {
                at_ms - log.written_ms(log.position_of(offset)).unwrap_or(by_ms)
            }
            _ => 0,
        };
        let commit = Commit { offset, at_ms, lag_ms, timeout_ms: None };
        let mut commits = match earlier {
            Some(same) if same.last().offset == offset => same,
            Some(mut earlier) if earlier.last().offset < offset => {
                earlier.commits_without_members = earlier.members == Members::Left;
                earlier.push(commit);
                earlier
            }
            _ => {
                Self { kept: vec![commit], members, commits_without_members: false, overdue_ms: 0 }
            }
        };
        commits.members = members;
        commits.commits_without_members &= members == Members::Left;
        let unread_since = log.written_by_ms(offset).map(|ms| ms.max(commits.last().at_ms));
        commits.overdue_ms = unread_since.map_or(0, |since_ms| now_ms - since_ms);
        commits
    }

    fn last(&self) -> Commit {
        self.kept[self.kept.len() - 1]
    }

    fn push(&mut self, mut commit: Commit) {
        // Scans miss commits, so the time between two that they saw only bounds the interval from
        // above. The time for which they saw none bounds it from below.
        let at_most = timeout_for(commit.at_ms - self.last().at_ms);
        commit.timeout_ms = Some(at_most.min(timeout_for(self.overdue_ms).max(DEFAULT_TIMEOUT_MS)));
        if let [.., before, last] = self.kept[..]
            && last.at_ms - before.at_ms < MIN_SPAN_MS
        {
            commit.timeout_ms = commit.timeout_ms.max(last.timeout_ms);
            self.kept.pop();
        }
        self.kept.push(commit);
        while let [first, second, ..] = self.kept[..] {
            let (span_ms, rest_ms) = (commit.at_ms - first.at_ms, commit.at_ms - second.at_ms);
            let is_stale = span_ms > 2 * RATE_WINDOW_MS && rest_ms >= MIN_SPAN_MS;
            if rest_ms < RATE_WINDOW_MS && !is_stale && span_ms <= MAX_SPAN_MS {
                break;
            }
            self.kept.remove(0);
        }
    }

    fn rate_since(&self, earlier: &Commit) -> Option<f64> {
        let (last, span_ms) = (self.last(), self.last().at_ms - earlier.at_ms);
        (span_ms >= MIN_SPAN_MS)
            .then(|| (last.offset - earlier.offset) as f64 * 1e3 / span_ms as f64)
    }

    pub fn records_per_second(&self) -> Option<f64> {
        self.rate_since(&self.kept[0])
    }

    fn has_stopped(&self) -> bool {
        let timeout_ms = self.kept.iter().filter_map(|commit| commit.timeout_ms).max();
        let timeout_ms = timeout_ms.filter(|_| self.records_per_second().is_some());
        (self.members == Members::Left && !self.commits_without_members)
            || self.overdue_ms > timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS).max(MIN_TIMEOUT_MS)
    }

    /// Whether the group was at the end of the log lately, and is only working off a burst: its lag
    /// has peaked, or it reads faster than the partition is written on average.
    fn absorbs_burst(&self, log: &ScannedLog, now_ms: i64) -> bool {
        let (last, earlier) = (self.last(), &self.kept[..self.kept.len() - 1]);
        let lately = earlier.iter().rev().find_map(|commit| self.rate_since(commit));
        let lately = lately.unwrap_or(0.0) * log.record_bytes_from(last.offset);
        earlier.iter().any(|commit| commit.lag_ms == 0)
            && (earlier.iter().any(|commit| commit.lag_ms >= last.lag_ms)
                || lately >= log.write_rate(now_ms))
    }

    pub fn pace(&self, log: &ScannedLog, now_ms: i64) -> Pace {
        let (first, last) = (self.kept[0], self.last());
        let is_steady =
            (last.lag_ms - first.lag_ms).abs() <= (last.at_ms - first.at_ms) / STEADY_LAG_SHARE;
        match self.records_per_second() {
            _ if log.lag_records(last.offset) == 0 => Pace::KeepsUp { lag_ms: 0 },
            _ if self.has_stopped() => Pace::Stopped,
            None => {
                Pace::Unknown { may_keep_up: last.lag_ms == 0 && self.members == Members::Present }
            }
            Some(_) if last.lag_ms == 0 || is_steady || self.absorbs_burst(log, now_ms) => {
                Pace::KeepsUp { lag_ms: last.lag_ms }
            }
            Some(records_per_second) => Pace::Lags { records_per_second, since_ms: last.at_ms },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEEPS_UP: Pace = Pace::KeepsUp { lag_ms: 0 };

    /// The pace at each of these seconds, on a log that gets a record every millisecond.
    /// `committed` gives the latest commit's offset and time.
    fn paces(
        seconds: impl IntoIterator<Item = i64>,
        members: Members,
        committed: impl Fn(i64) -> (i64, i64),
    ) -> Vec<Pace> {
        let mut commits = None;
        let scan = |second: i64| {
            let now_ms = second * 1000 + 500;
            let log = ScannedLog::example(now_ms as u64, &[]);
            let updated = Commits::update(commits.take(), committed(now_ms), members, &log, now_ms);
            commits.insert(updated).pace(&log, now_ms)
        };
        seconds.into_iter().map(scan).collect()
    }

    /// Commits every `seconds`, of a group that reads this percentage of what is written.
    fn every(seconds: i64, percent: i64) -> impl Fn(i64) -> (i64, i64) {
        move |now_ms| {
            let at_ms = now_ms - now_ms % (seconds * 1000);
            (at_ms * percent / 100, at_ms)
        }
    }

    #[test]
    fn a_group_at_the_end_keeps_up_whenever_it_commits_and_whenever_scans_happen() {
        for (interval, step) in [(1, 1), (5, 15), (30, 1), (30, 7), (30, 45), (60, 2), (60, 120)] {
            let all = paces((600..2000).step_by(step), Members::Present, every(interval, 100));
            let known = all.iter().position(|pace| *pace == KEEPS_UP).unwrap();
            assert!(known <= (interval.max(10) as usize).div_ceil(step), "{interval} {step}");
            assert!(all[..known].iter().all(|pace| *pace == Pace::Unknown { may_keep_up: true }));
            assert!(all[known..].iter().all(|pace| *pace == KEEPS_UP), "{interval} {step}");
        }
    }

    #[test]
    fn a_long_commit_interval_is_learnt_from_one_interval() {
        let all = paces((600..3000).step_by(15), Members::Present, every(300, 100));
        assert!(all[20..].iter().all(|pace| *pace == KEEPS_UP));
    }

    #[test]
    fn a_slow_group_has_the_same_rate_at_every_scan_between_its_commits() {
        for pace in &paces(600..900, Members::Present, every(30, 50))[30..] {
            assert!(matches!(pace, Pace::Lags { records_per_second: 500.0, .. }), "{pace:?}");
        }
    }

    #[test]
    fn a_constant_lag_counts_as_keeping_up() {
        let behind = |now_ms| (every(5, 100)(now_ms).0 - 90_000, every(5, 100)(now_ms).1);
        assert_eq!(paces([600, 620], Members::Never, behind)[1], Pace::KeepsUp { lag_ms: 90_000 });
    }

    #[test]
    fn a_group_has_stopped_once_a_commit_is_overdue_or_its_members_have_left() {
        let until_700 = |interval| move |now_ms: i64| every(interval, 100)(now_ms.min(700_000));
        let stopped_at = |all: Vec<Pace>| all.iter().position(|pace| *pace == Pace::Stopped);
        assert_eq!(stopped_at(paces(600..800, Members::Present, until_700(5))), Some(114));
        assert_eq!(stopped_at(paces(600..800, Members::Never, until_700(20))), Some(136));
        assert_eq!(stopped_at(paces(700..800, Members::Never, until_700(5))), Some(76));
        assert_eq!(paces([701], Members::Left, until_700(5)), [Pace::Stopped]);
        // The group has read all that the earlier scan saw.
        assert_eq!(paces([600, 900], Members::Present, until_700(5))[1], Pace::Stopped);
    }

    #[test]
    fn a_group_whose_members_have_left_has_not_stopped_while_it_commits() {
        assert_eq!(paces([600, 615], Members::Left, every(5, 100)), [Pace::Stopped, KEEPS_UP]);
    }

    #[test]
    fn a_seek_backwards_starts_the_measurement_again() {
        let rewound = |now_ms| every(5, if now_ms < 630_000 { 100 } else { 10 })(now_ms);
        let all = paces([600, 615, 630], Members::Present, rewound);
        assert_eq!(all[1..], [KEEPS_UP, Pace::Unknown { may_keep_up: false }]);
    }

    #[test]
    fn a_lag_that_has_peaked_after_a_burst_counts_as_keeping_up() {
        let lags = |now_ms: i64| {
            let at_ms = now_ms - 500;
            (at_ms - [0, 9000, 6000][(at_ms as usize - 600_000) / 10_000], at_ms)
        };
        let all = paces([600, 610, 620], Members::Present, lags);
        assert_eq!(all[2], Pace::KeepsUp { lag_ms: 6000 });
    }
}
