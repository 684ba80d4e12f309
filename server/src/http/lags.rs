//! Consumer lag in seconds, and each group's lag over time. The lag in seconds is the age of the first
//! unread record, as in `penstock group describe`, so that record is read once for each new commit.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use penstock_client::groups::GroupOffsets;
use penstock_client::{Client, TopicPartition};
use penstock_core::{NodeId, Offset};

use crate::http::cluster::Peers;
use crate::http::scan::Scan;
use crate::inspector::thread_cpu_time;

/// How long one request may spend reading records. Later requests go on from there.
const MAX_READING: Duration = Duration::from_secs(1);
const KEPT_MS: i64 = 3_600_000;
const MAX_SAMPLES: usize = 120;
const SAMPLE_SPACING_MS: i64 = 1500;
/// A trend compares the two halves of at most this long, and needs at least `MIN_TREND_MS`.
const TREND_MS: i64 = 120_000;
const MIN_TREND_MS: i64 = 10_000;
const MIN_SAMPLES_PER_HALF: usize = 3;

#[derive(Default)]
pub(crate) struct Lags(Mutex<State>);

#[derive(Default)]
pub(crate) struct State {
    /// The scan that the other fields have been brought up to.
    pub scan: Option<Arc<Scan>>,
    /// What was found on reading from each offset that a group has got to.
    found: BTreeMap<(TopicPartition, Offset), Found>,
    /// The groups of the scan, and those that earlier scans saw and this one may have missed.
    pub groups: BTreeMap<String, Remembered>,
}

#[derive(Clone, Copy, PartialEq)]
enum Found {
    Timestamp(i64),
    /// Only transaction markers and aborted records are left.
    Nothing,
    Failure,
}

pub(crate) struct Remembered {
    pub coordinator: NodeId,
    pub topics: BTreeSet<String>,
    /// When a scan last saw the group, in milliseconds since 1970.
    pub seen_ms: i64,
    /// The group's lag in records at each time.
    pub samples: VecDeque<(i64, u64)>,
}

impl Lags {
    /// Brings the state up to `scan`, with the lag in seconds of the `wanted` groups.
    pub fn at(
        &self,
        scan: &Arc<Scan>,
        peers: &Peers,
        wanted: impl Fn(&GroupOffsets) -> bool,
    ) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().expect("a panic ends the process");
        if state.scan.as_ref().is_none_or(|last| last.began < scan.began) {
            state.follow(scan.clone());
        }
        let (scan, began) = (state.scan.clone().expect("it was just set"), Instant::now());
        let (mut client, cpu_before) = (None::<Option<Client>>, thread_cpu_time());
        for key in
            scan.all_offsets.groups.iter().filter(|it| wanted(it)).flat_map(|it| unread(&scan, it))
        {
            if began.elapsed() > MAX_READING {
                break;
            } else if state.found.contains_key(&key) {
                continue;
            }
            let client = client.get_or_insert_with(|| peers.client().ok()).as_mut();
            let found = match client.map(|client| client.timestamp_from(&key.0, key.1)) {
                Some(Ok(Some(ms))) => Found::Timestamp(ms),
                Some(Ok(None)) => Found::Nothing,
                _ => Found::Failure,
            };
            state.found.insert(key, found);
        }
        // Only reads are charged. Frequent scrapes would otherwise put the next scan off for ever.
        if client.is_some() {
            scan.charge(thread_cpu_time() - cpu_before);
        }
        state
    }
}

/// The first unread offset in each partition that a group has not read to its end.
fn unread<'a>(
    scan: &'a Scan,
    group: &'a GroupOffsets,
) -> impl Iterator<Item = (TopicPartition, Offset)> {
    let behind = scan.all_offsets.lags(group).filter(|(.., lag)| *lag > Some(0));
    behind.filter_map(|(id, committed, _)| {
        Some((id.clone(), scan.all_offsets.partitions[id]?.first_unread(committed)))
    })
}

impl State {
    fn follow(&mut self, scan: Arc<Scan>) {
        let (all, now_ms) = (&scan.all_offsets, scan.wall_ms);
        let current: BTreeSet<_> =
            all.groups.iter().flat_map(|group| unread(&scan, group)).collect();
        self.found
            .retain(|key, found| matches!(found, Found::Timestamp(_)) && current.contains(key));
        for group in &all.groups {
            let mut samples =
                self.groups.remove(&group.id).map(|it| it.samples).unwrap_or_default();
            let lag = all.lags(group).try_fold(0u64, |sum, one| Some(sum.saturating_add(one.2?)));
            lag.into_iter().for_each(|lag| add_sample(&mut samples, now_ms, lag));
            let (coordinator, topics) = (group.coordinator, group.topics.clone());
            self.groups.insert(
                group.id.clone(),
                Remembered { coordinator, topics, seen_ms: now_ms, samples },
            );
        }
        self.groups.retain(|_, group| group.seen_ms == now_ms || !all.problems.is_empty());
        self.scan = Some(scan);
    }

    /// How old the first record after a committed offset was at the scan. `None` if that is unknown.
    pub fn seconds(&self, id: &TopicPartition, committed: Option<Offset>) -> Option<f64> {
        let scan = self.scan.as_ref()?;
        let log = (*scan.all_offsets.partitions.get(id)?)?;
        match self.found.get(&(id.clone(), log.first_unread(committed))) {
            _ if log.lag(committed) == 0 => Some(0.0),
            Some(Found::Nothing) => Some(0.0),
            Some(Found::Timestamp(ms @ 0..)) => Some((scan.wall_ms - ms).max(0) as f64 / 1e3),
            _ => None,
        }
    }
}

fn add_sample(samples: &mut VecDeque<(i64, u64)>, now_ms: i64, lag: u64) {
    let mut latest = samples.iter().rev();
    let is_redundant = latest.next().zip(latest.next()).is_some_and(|(last, before)| {
        (last.1 == lag && before.1 == lag) || last.0 - before.0 < SAMPLE_SPACING_MS
    });
    samples.truncate(samples.len() - usize::from(is_redundant));
    samples.push_back((now_ms, lag));
    while samples.get(1).is_some_and(|second| second.0 < now_ms - KEPT_MS) {
        samples.pop_front();
    }
    if samples.len() > MAX_SAMPLES {
        // The older half keeps every second sample.
        let mut places = 0..;
        samples.retain(|_| places.next().is_some_and(|at| at % 2 == 0 || at > MAX_SAMPLES / 2));
    }
}

impl Remembered {
    /// Lag rises between commits and drops at each, so it counts as growing only if all of its later
    /// samples are above all of its earlier ones, and as shrinking in the opposite case.
    pub fn trend(&self) -> Option<&'static str> {
        let (&(first_ms, _), &(last_ms, _)) = (self.samples.front()?, self.samples.back()?);
        let span_ms = Some((last_ms - first_ms).min(TREND_MS)).filter(|ms| *ms >= MIN_TREND_MS)?;
        let [from, middle] = [span_ms, span_ms / 2]
            .map(|ago| self.samples.partition_point(|it| it.0 < last_ms - ago));
        let [earlier, later] = [from..middle, middle..self.samples.len()].map(|half| {
            let lags = self.samples.range(half).map(|it| it.1);
            (lags.len() >= MIN_SAMPLES_PER_HALF)
                .then(|| lags.clone().min().zip(lags.max()))
                .flatten()
        });
        // A lag that does not change has only its first sample and its last.
        let recent = self.samples.range(from.saturating_sub(1)..);
        match earlier.zip(later) {
            _ if recent.clone().all(|it| it.1 == self.samples[from].1) => Some("steady"),
            Some(((_, most), (least, _))) if least > most => Some("growing"),
            Some(((least, _), (_, most))) if most < least => Some("shrinking"),
            halves => halves.map(|_| "steady"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples a lag every two seconds.
    fn sampled(seconds: i64, lag: impl Fn(i64) -> i64) -> Remembered {
        let mut samples = VecDeque::new();
        (0..=seconds).step_by(2).for_each(|at| add_sample(&mut samples, at * 1000, lag(at) as u64));
        Remembered { coordinator: NodeId(1), topics: BTreeSet::new(), seen_ms: 0, samples }
    }

    #[test]
    fn the_sawtooth_of_commits_is_no_trend() {
        assert_eq!(sampled(8, |at| at).trend(), None);
        let sparse = Remembered { samples: [(0, 9), (20_000, 1)].into(), ..sampled(0, |_| 0) };
        assert_eq!(sparse.trend(), None);
        assert_eq!(sampled(600, |_| 7).trend(), Some("steady"));
        assert_eq!(sampled(600, |at| at % 30).trend(), Some("steady"));
        assert_eq!(sampled(600, |at| at).trend(), Some("growing"));
        assert_eq!(sampled(600, |at| 1000 - at).trend(), Some("shrinking"));
        assert_eq!(sampled(600, |at| at.min(300)).trend(), Some("steady"));
    }

    #[test]
    fn samples_stay_few() {
        assert_eq!(sampled(7200, |_| 0).samples.len(), 2);
        assert!(sampled(7200, |at| at).samples.len() <= MAX_SAMPLES);
    }
}
