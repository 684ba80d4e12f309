//! One thread's measurements. A latency is recorded under the time when its record was due, and a
//! count under the time when the record arrived.

use std::ops::{AddAssign, Range};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::Nanos;

const DIGITS: u8 = 3;
/// The precision of the per-interval histograms. There are hundreds of them, and one digit less
/// makes each an eighth of the size.
const INTERVAL_DIGITS: u8 = 2;

pub(crate) struct Meter {
    /// The measured time, from the end of the warm-up to the end of the run.
    pub window: Range<Nanos>,
    pub produced: Series,
    pub consumed: Series,
    /// The size of the acknowledged batches, after compression.
    pub stored_bytes: u64,
    /// Records that came due but were never generated, because the producer was too far behind.
    pub unsent: u64,
    /// How much of the window the thread spent waiting.
    pub idle: Nanos,
    /// How late the thread was in serving its producers. Each delay is weighted by its length in
    /// microseconds.
    pub lateness: Histogram<u64>,
    /// The longest time without an acknowledgement.
    pub longest_pause: Nanos,
    last_acknowledged: Option<Nanos>,
    /// The committed transactions. Like the fields below, this counts the whole run.
    pub transactions: u64,
    pub offset_commits: u64,
    pub produce_throttle: Throttle,
    pub fetch_throttle: Throttle,
}

/// The responses that a quota throttled, and the sum of their throttle times.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Throttle {
    pub responses: u64,
    pub total_ms: u64,
}

impl Throttle {
    pub(super) fn add(&mut self, throttle_time_ms: i32) {
        if throttle_time_ms > 0 {
            *self += Self { responses: 1, total_ms: throttle_time_ms as u64 };
        }
    }
}

impl AddAssign for Throttle {
    fn add_assign(&mut self, other: Self) {
        self.responses = self.responses.saturating_add(other.responses);
        self.total_ms = self.total_ms.saturating_add(other.total_ms);
    }
}

pub(crate) struct Series {
    interval: Nanos,
    pub total: u64,
    pub in_window: u64,
    /// The latencies within the window, in microseconds.
    pub latency: Histogram<u64>,
    pub intervals: Vec<Interval>,
}

pub(crate) struct Interval {
    pub records: u64,
    pub latency: Histogram<u64>,
}

/// Counts one record in a list of due times, each with its number of records.
#[inline]
pub(super) fn add_due(dues: &mut Vec<(Nanos, u32)>, due: Nanos) {
    match dues.last_mut() {
        Some((last, count)) if *last == due => *count += 1,
        _ => dues.push((due, 1)),
    }
}

fn histogram(digits: u8) -> Histogram<u64> {
    Histogram::new(digits).expect("up to five digits are allowed")
}

impl Meter {
    pub fn new(warmup: Nanos, interval: Nanos) -> Self {
        let series = || Series {
            interval,
            total: 0,
            in_window: 0,
            latency: histogram(DIGITS),
            intervals: Vec::new(),
        };
        Self {
            window: warmup..Nanos::MAX,
            produced: series(),
            consumed: series(),
            stored_bytes: 0,
            unsent: 0,
            idle: 0,
            lateness: histogram(INTERVAL_DIGITS),
            longest_pause: 0,
            last_acknowledged: None,
            transactions: 0,
            offset_commits: 0,
            produce_throttle: Throttle::default(),
            fetch_throttle: Throttle::default(),
        }
    }

    /// Adds another thread's counts and latencies.
    pub fn add(&mut self, other: &Self) {
        self.produced.add(&other.produced);
        self.consumed.add(&other.consumed);
        self.stored_bytes += other.stored_bytes;
        self.unsent += other.unsent;
        self.transactions += other.transactions;
        self.offset_commits += other.offset_commits;
        self.produce_throttle += other.produce_throttle;
        self.fetch_throttle += other.fetch_throttle;
    }

    pub(super) fn acknowledged(&mut self, now: Nanos, dues: &[(Nanos, u32)], bytes: usize) {
        self.produced.arrived(&self.window, now, dues);
        self.stored_bytes += bytes as u64;
        let pause = now - self.last_acknowledged.replace(now).unwrap_or(now);
        self.longest_pause = self.longest_pause.max(pause);
    }

    pub(super) fn read(&mut self, now: Nanos, dues: &[(Nanos, u32)]) {
        self.consumed.arrived(&self.window, now, dues);
    }

    /// Records the time that unsent records have waited, so that dropping them does not hide
    /// latency.
    pub(super) fn gave_up(&mut self, now: Nanos, due: Nanos, count: u64, subscriptions: u64) {
        self.unsent += count;
        self.produced.waited(&self.window, now, due, count);
        self.consumed.waited(&self.window, now, due, count * subscriptions);
    }

    fn within_window(&self, span: Range<Nanos>) -> Nanos {
        span.end.min(self.window.end).saturating_sub(span.start.max(self.window.start))
    }

    pub(super) fn idled(&mut self, span: Range<Nanos>) {
        self.idle += self.within_window(span);
    }

    pub(super) fn was_late(&mut self, span: Range<Nanos>) {
        let late_us = self.within_window(span) / 1000;
        self.lateness.record_n(late_us, late_us).expect("the histogram grows");
    }
}

impl Series {
    fn interval_at(&mut self, time: Nanos) -> &mut Interval {
        let index = (time / self.interval) as usize;
        while self.intervals.len() <= index {
            self.intervals.push(Interval { records: 0, latency: histogram(INTERVAL_DIGITS) });
        }
        &mut self.intervals[index]
    }

    fn arrived(&mut self, window: &Range<Nanos>, now: Nanos, dues: &[(Nanos, u32)]) {
        let mut records = 0;
        for &(due, count) in dues {
            self.waited(window, now, due, count.into());
            records += u64::from(count);
        }
        self.total += records;
        if now < window.end {
            self.interval_at(now).records += records;
            self.in_window += if now >= window.start { records } else { 0 };
        }
    }

    #[inline]
    fn waited(&mut self, window: &Range<Nanos>, now: Nanos, due: Nanos, count: u64) {
        if due >= window.end || due > now {
            return;
        }
        let latency_us = (now - due) / 1000;
        self.interval_at(due).latency.record_n(latency_us, count).expect("the histogram grows");
        if due >= window.start {
            self.latency.record_n(latency_us, count).expect("the histogram grows");
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.total += other.total;
        self.in_window += other.in_window;
        self.latency.add(&other.latency).expect("the histogram grows");
        for (index, more) in (0..).zip(&other.intervals) {
            let sum = self.interval_at(index * self.interval);
            sum.records += more.records;
            sum.latency.add(&more.latency).expect("the histogram grows");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Nanos = 1_000_000;

    #[test]
    fn a_stall_counts_against_every_record_that_came_due_in_it() {
        let mut meter = Meter::new(1000 * MS, 500 * MS);
        meter.window.end = 11_000 * MS;
        for due in (0..12_000).map(|ms| ms * MS) {
            let is_stalled = (5000 * MS..6000 * MS).contains(&due);
            meter.acknowledged(if is_stalled { 6000 * MS } else { due }, &[(due, 1)], 0);
        }
        let latency = &meter.produced.latency;
        assert_eq!((latency.len(), meter.produced.in_window), (10_000, 10_000));
        let at = |quantile| latency.value_at_quantile(quantile) / 10_000 * 10;
        assert_eq!([at(0.5), at(0.95), at(0.99), at(1.0)], [0, 500, 900, 1000]);
        assert_eq!(meter.longest_pause, 1001 * MS);
        let counts = meter.produced.intervals[9..14].iter().map(|interval| interval.records);
        assert_eq!(counts.collect::<Vec<_>>(), [500, 0, 0, 1500, 500]);
    }
}
