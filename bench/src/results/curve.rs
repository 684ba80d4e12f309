//! Latency against rate, from a sweep of rates or the trials of a search, and the knee of that curve.
//! The field names are `--json` keys, and never change.

use serde::Serialize;

use super::sets::{self, Set};
use super::summary::{Table, amount, count, row};
use super::{Latency, Run, Trial};

#[derive(Serialize)]
pub struct Curve {
    pub name: String,
    /// One for each rate, in ascending order. Of repeated runs, it is the one with the median p99.
    pub points: Vec<Trial>,
    /// The rate with the most records a second for each millisecond of p99, which is Kleinrock's
    /// power. Past it, latency grows faster than throughput.
    pub knee: u64,
}

/// A curve for each set, and within it for each value of any swept setting other than the rate.
pub fn curves(sets: &[Set]) -> Vec<Curve> {
    let mut others = sets::swept(sets);
    others.remove("rate");
    let of_set = |set: &Set| {
        let curve = |values| {
            let name = [set.name.clone(), sets::describe(&values)].join(" ");
            Curve::new(name.trim(), set.at(&others, &values).into_iter().flat_map(trials).collect())
        };
        sets::combinations(&set.runs, &others).into_iter().filter_map(curve).collect::<Vec<_>>()
    };
    sets.iter().flat_map(of_set).collect()
}

/// A run without a set rate has no point, since its latency is that of the producers' own queue.
/// Nor has an interrupted run, which may have ended before a queue could build.
fn trials(run: &Run) -> Vec<Trial> {
    match &run.search {
        Some(search) => [&search.trials[..], &search.lower_rates].concat(),
        None if run.has_note("interrupted") => Vec::new(),
        None => Vec::from_iter(Trial::of(run, f64::INFINITY)),
    }
}

impl Curve {
    /// `None` unless the trials have two rates or more.
    fn new(name: &str, mut trials: Vec<Trial>) -> Option<Self> {
        trials.sort_by(|a, b| a.rate.cmp(&b.rate).then(a.p99_ms.total_cmp(&b.p99_ms)));
        let points = trials.chunk_by(|a, b| a.rate == b.rate).map(|all| all[all.len() / 2].clone());
        let points: Vec<_> = points.collect();
        let power = |point: &Trial| point.records_per_second / point.p99_ms.max(f64::MIN_POSITIVE);
        let knee = points.iter().max_by(|a, b| power(a).total_cmp(&power(b)))?.rate;
        (points.len() > 1).then(|| Self { name: name.into(), points, knee })
    }

    pub(super) fn knee_point(&self) -> &Trial {
        self.points.iter().find(|point| point.rate == self.knee).expect("the knee is a point")
    }

    /// If the knee is at an end of the curve, the true knee may be "lower" or "higher".
    pub(super) fn open_end(&self) -> Option<&'static str> {
        let ends = [(self.points.first()?, "lower"), (self.points.last()?, "higher")];
        ends.into_iter().find(|(end, _)| end.rate == self.knee).map(|(_, side)| side)
    }

    /// Says where the knee is, in a sentence.
    pub fn knee_text(&self) -> String {
        let of = if self.name.is_empty() { String::new() } else { format!(" of {}", self.name) };
        let (rate, p99) = (count(self.knee), amount(self.knee_point().p99_ms));
        let beyond = self.open_end().map(|it| format!(" It may be {it}: no {it} rate was tried."));
        let beyond = beyond.unwrap_or_default();
        format!("The knee{of} is at {rate} records/s, with a p99 of {p99} ms.{beyond}")
    }

    pub(super) fn table(&self) -> Table {
        let name = if self.name.is_empty() { "Rate" } else { &self.name };
        let head =
            [name, "Records/s", "Produce p50", "p99", "p99.9", "End to end p50", "p99", "p99.9"];
        let lines = self.points.iter().map(|point| {
            let rate = count(point.rate) + if point.rate == self.knee { " (knee)" } else { "" };
            let figures = |latency: Option<Latency>| match latency {
                Some(it) => [it.p50, it.p99, it.p99_9].map(amount),
                None => ["-"; 3].map(String::from),
            };
            let latencies = [point.produce_latency_ms, point.end_to_end_latency_ms].map(figures);
            [&[rate, amount(point.records_per_second)][..], &latencies.concat()].concat()
        });
        [row(head)].into_iter().chain(lines).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each point is a rate, the rate that was achieved, and a p99.
    fn curve(points: &[(u64, f64, f64)]) -> Option<Curve> {
        let trial = |&(rate, records_per_second, p99_ms)| Trial {
            rate,
            records_per_second,
            p99_ms,
            held: true,
            generator_limited: false,
            produce_latency_ms: None,
            end_to_end_latency_ms: None,
            broker_cpu_seconds_per_gib: None,
        };
        Curve::new("", points.iter().map(trial).collect())
    }

    #[test]
    fn the_knee_is_the_last_rate_before_latency_outgrows_throughput() {
        let points = [(80, 80.0, 3.2), (10, 10.0, 1.2), (40, 40.0, 1.5), (160, 90.0, 900.0)];
        let curve = curve(&points).unwrap();
        assert_eq!((curve.knee, curve.open_end()), (40, None));
    }

    #[test]
    fn a_flat_curve_may_have_its_knee_past_its_end() {
        let curve = curve(&[(10, 10.0, 1.2), (20, 20.0, 1.3)]).unwrap();
        assert_eq!((curve.knee, curve.open_end()), (20, Some("higher")));
    }

    #[test]
    fn an_overloaded_curve_may_have_its_knee_before_its_start() {
        let curve = curve(&[(400, 300.0, 700.0), (800, 300.0, 1900.0)]).unwrap();
        assert_eq!((curve.knee, curve.open_end()), (400, Some("lower")));
    }

    #[test]
    fn one_stalled_run_among_repeats_does_not_move_the_knee() {
        let points = [(10, 10.0, 1.0), (20, 20.0, 1.1), (20, 20.0, 80.0), (20, 20.0, 1.2)];
        assert_eq!(curve(&points).unwrap().knee, 20);
        assert!(curve(&points[1..]).is_none());
    }
}
