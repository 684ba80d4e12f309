//! One broker's traffic over the last hour, and the rates of several brokers together.

use std::collections::VecDeque;
use std::ops::Range;

use penstock_broker::metrics::{Counts, Histogram, RequestKind, Stage};
use serde::{Deserialize, Serialize};

const KEPT_MS: i64 = 3_660_000;
/// Intervals that are older than this are joined, up to `JOINED_MS` each.
const FINE_MS: i64 = 310_000;
const JOINED_MS: u64 = 9500;
/// The API key and the kind of the requests that are timed.
const TIMED: [(usize, RequestKind); 2] = [(0, RequestKind::Produce), (1, RequestKind::Fetch)];

/// What a broker did between two samples.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Interval {
    /// When the interval ended, by the uptime of the node that holds it.
    pub end_ms: i64,
    length_ms: u64,
    /// Produced bytes, produced records, consumed bytes, and fetched bytes from the cache and from
    /// the disk.
    amounts: [u64; 5],
    /// For produces and for fetches, each bucket of their latency that has a count.
    buckets: [Vec<(u8, u64)>; 2],
    stage_us: [[u64; Stage::ALL.len()]; 2],
}

#[derive(Default)]
pub(crate) struct History {
    joined: VecDeque<Interval>,
    fine: VecDeque<Interval>,
}

/// Amounts a second, and latencies in microseconds.
#[derive(Serialize)]
pub(crate) struct Rates {
    produced: f64,
    records: f64,
    consumed: f64,
    from_disk: f64,
    hit_rate: Option<f64>,
    produce: Latency,
    fetch: Latency,
}

#[derive(Serialize)]
struct Latency {
    p50: Option<f64>,
    p99: Option<f64>,
    /// The time spent in each stage, in the order of the stages.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stages: Vec<(&'static str, u64)>,
}

fn amounts(counts: &Counts) -> [u64; 5] {
    let (traffic, fetched) = (counts.traffic(), counts.traffic().fetched());
    [
        traffic.produced_bytes,
        traffic.produced_records,
        traffic.consumed_bytes(),
        fetched.cache,
        fetched.disk,
    ]
}

fn sparse(counts: impl Iterator<Item = u64>) -> Vec<(u8, u64)> {
    (0..).zip(counts).filter(|(_, count)| *count > 0).collect()
}

fn histogram<'a>(buckets: impl Iterator<Item = &'a (u8, u64)>) -> Histogram {
    let mut sum = Histogram::default();
    for (bucket, count) in buckets {
        sum.counts.get_mut(usize::from(*bucket)).into_iter().for_each(|sum| *sum += count);
    }
    sum
}

impl Interval {
    pub fn between(before: &Counts, now: &Counts, span_ms: Range<i64>) -> Self {
        let (none, was, is) = (Histogram::default(), amounts(before), amounts(now));
        let buckets = TIMED.map(|(key, _)| {
            let [was, is] = [before, now].map(|counts| counts.requests.get(key).unwrap_or(&none));
            sparse(is.counts.iter().zip(&was.counts).map(|(is, was)| is - was))
        });
        let stage_us = TIMED.map(|(_, kind)| {
            let spent = |counts: &Counts, stage: usize| counts.stages[kind as usize][stage].sum_us;
            std::array::from_fn(|stage| spent(now, stage) - spent(before, stage))
        });
        let (end_ms, length_ms) = (span_ms.end, span_ms.end.abs_diff(span_ms.start));
        Self {
            end_ms,
            length_ms,
            amounts: std::array::from_fn(|at| is[at] - was[at]),
            buckets,
            stage_us,
        }
    }

    fn join(&mut self, next: &Self) {
        (self.end_ms, self.length_ms) = (next.end_ms, self.length_ms + next.length_ms);
        let sums = self.amounts.iter_mut().chain(self.stage_us.as_flattened_mut());
        sums.zip(next.amounts.iter().chain(next.stage_us.as_flattened()))
            .for_each(|(a, b)| *a += b);
        for (own, more) in self.buckets.iter_mut().zip(&next.buckets) {
            *own = sparse(histogram(own.iter().chain(more)).counts.into_iter());
        }
    }
}

impl History {
    /// Adds the next interval. One that a restart has placed before the last is moved after it.
    pub fn push(&mut self, mut interval: Interval) {
        interval.end_ms =
            self.fine.back().map_or(interval.end_ms, |it| it.end_ms.max(interval.end_ms));
        let now_ms = interval.end_ms;
        self.fine.push_back(interval);
        while let Some(old) = self.fine.pop_front_if(|it| it.end_ms < now_ms - FINE_MS) {
            let is_adjacent = |last: &Interval| last.end_ms.abs_diff(old.end_ms) < JOINED_MS;
            match self.joined.back_mut() {
                Some(last) if last.length_ms < JOINED_MS && is_adjacent(last) => last.join(&old),
                _ => self.joined.push_back(old),
            }
        }
        while self.joined.pop_front_if(|it| it.end_ms < now_ms - KEPT_MS).is_some() {}
    }

    /// The intervals that ended in this span.
    pub fn within(&self, span_ms: Range<i64>) -> impl Iterator<Item = &Interval> + Clone {
        [&self.joined, &self.fine].into_iter().flat_map(move |all| {
            let [from, to] =
                [span_ms.start, span_ms.end].map(|ms| all.partition_point(|it| it.end_ms < ms));
            all.range(from..to.max(from))
        })
    }
}

impl Rates {
    /// Adds up brokers, each of which is given by its intervals. `None` if none has any.
    pub fn of<'a, I>(brokers: &[I], with_stages: bool) -> Option<Self>
    where
        I: Iterator<Item = &'a Interval> + Clone,
    {
        let all = || brokers.iter().cloned().flatten();
        all().next()?;
        let rate = |at: usize| {
            let of_broker = |intervals: &I| {
                let add = |(sum, ms), it: &Interval| (sum + it.amounts[at], ms + it.length_ms);
                let (sum, ms): (u64, u64) = intervals.clone().fold((0, 0), add);
                sum as f64 * 1e3 / ms.max(1) as f64
            };
            (brokers.iter().map(of_broker).sum::<f64>() * 100.0).round() / 100.0
        };
        let latency = |kind: usize| {
            let sum = histogram(all().flat_map(|it| &it.buckets[kind]));
            let [p50, p99] = [0.5, 0.99].map(|share| sum.quantile_us(share).map(f64::round));
            let stages = Stage::ALL.iter().enumerate().filter(|_| with_stages);
            let spent = |at: usize| all().map(|it| it.stage_us[kind][at]).sum();
            Latency {
                p50,
                p99,
                stages: stages.map(|(at, stage)| (stage.name(), spent(at))).collect(),
            }
        };
        let [produced, records, consumed, from_cache, from_disk] = std::array::from_fn(rate);
        let hit_rate = Some(from_cache / (from_cache + from_disk)).filter(|it| it.is_finite());
        Some(Self {
            produced,
            records,
            consumed,
            from_disk,
            hit_rate,
            produce: latency(0),
            fetch: latency(1),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(end: i64, bytes: u64, bucket: u8) -> Interval {
        let (amounts, buckets) = ([bytes, 1, 0, 0, 0], [vec![(bucket, 1)], Vec::new()]);
        Interval { end_ms: end * 1000, length_ms: 1000, amounts, buckets, ..Interval::default() }
    }

    #[test]
    fn an_hour_is_kept_in_few_intervals_with_every_byte() {
        let mut history = History::default();
        (1..=7200).for_each(|end| history.push(second(end, 100, 3)));
        let all = history.within(0..i64::MAX);
        assert!(all.clone().count() < 700);
        assert!((3600..3700).contains(&all.clone().map(|it| it.amounts[1]).sum::<u64>()));
        let old = Rates::of(&[history.within(3_700_000..3_720_000)], false).unwrap();
        assert_eq!((old.produced, old.records), (100.0, 1.0));
        assert!(Rates::of(&[history.within(0..3_000_000)], false).is_none());
    }

    #[test]
    fn brokers_add_their_rates_and_pool_their_latencies() {
        let (quick, slow) =
            (Vec::from_iter((1..=9).map(|end| second(end, 10, 0))), [second(9, 5, 4)]);
        let both = Rates::of(&[quick.iter(), slow.iter(), [].iter()], false).unwrap();
        assert_eq!((both.produced, both.hit_rate, both.fetch.p99), (15.0, None, None));
        assert_eq!([both.produce.p50, both.produce.p99], [Some(9.0), Some(32.0)]);
    }
}
