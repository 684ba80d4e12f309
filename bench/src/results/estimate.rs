//! Estimates a figure with its spread, and tells a difference from noise by Welch's t-test at 95%.
//!
//! The samples are repeated runs. A single run is split into time slices, which show how it varied
//! within itself, but not how another run would differ.

use super::{Point, Run};

const SLICES: usize = 5;
/// A difference below this is within what the histograms and clocks resolve.
const LEAST_CHANGE: f64 = 0.02;
/// Student's t at 97.5%, for 1 to 12 degrees of freedom. The last value is used for any more.
const T: [f64; 12] = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18];

pub(super) struct Metric {
    pub name: &'static str,
    /// The figure's key in `--json`.
    pub key: &'static str,
    pub more_is_better: bool,
    of_run: fn(&Run) -> Option<f64>,
    of_slice: fn(&Run, &[Point]) -> Option<f64>,
}

pub(super) const METRICS: [Metric; 7] = [
    Metric {
        name: "Records/s",
        key: "records_per_second",
        more_is_better: true,
        of_run: |run| Some(run.records_per_second),
        of_slice: |_, points| mean(points.iter().map(|it| it.records_per_second)),
    },
    Metric {
        name: "MiB/s",
        key: "mib_per_second",
        more_is_better: true,
        of_run: |run| Some(run.mib_per_second),
        of_slice: |run, points| mean(points.iter().map(|it| run.mib(it.records_per_second))),
    },
    Metric {
        name: "Produce p50, ms",
        key: "produce_p50_ms",
        more_is_better: false,
        of_run: |run| Some(run.produce_latency_ms.p50),
        of_slice: |_, points| mean(points.iter().filter_map(|it| Some(it.produce_latency_ms?.p50))),
    },
    // A run's tail latency comes from its worst moments, so each slice contributes its worst p99.
    Metric {
        name: "Produce p99, ms",
        key: "produce_p99_ms",
        more_is_better: false,
        of_run: |run| Some(run.produce_latency_ms.p99),
        of_slice: |_, points| {
            points.iter().filter_map(|it| Some(it.produce_latency_ms?.p99)).reduce(f64::max)
        },
    },
    Metric {
        name: "End to end p50, ms",
        key: "end_to_end_p50_ms",
        more_is_better: false,
        of_run: |run| Some(run.end_to_end_latency_ms?.p50),
        of_slice: |_, points| {
            mean(points.iter().filter_map(|it| Some(it.end_to_end_latency_ms?.p50)))
        },
    },
    Metric {
        name: "End to end p99, ms",
        key: "end_to_end_p99_ms",
        more_is_better: false,
        of_run: |run| Some(run.end_to_end_latency_ms?.p99),
        of_slice: |_, points| {
            points.iter().filter_map(|it| Some(it.end_to_end_latency_ms?.p99)).reduce(f64::max)
        },
    },
    Metric {
        name: "Broker CPU, s/GiB",
        key: "broker_cpu_seconds_per_gib",
        more_is_better: false,
        of_run: |run| run.broker.as_ref()?.cpu_seconds_per_gib,
        of_slice: |run, points| {
            let cpu: Option<f64> = points.iter().map(|it| it.broker_cpu_seconds).sum();
            let mib = run.mib(points.iter().map(|it| it.records_per_second * it.seconds).sum());
            Some(cpu? * 1024.0 / mib).filter(|cost| cost.is_finite())
        },
    },
];

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) = values.fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
    (count > 0.0).then(|| sum / count)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    pub value: f64,
    /// The variance of `value` and its degrees of freedom. `None` if there is only one sample.
    spread: Option<(f64, f64)>,
}

fn t(freedom: f64) -> f64 {
    T[(freedom as usize).clamp(1, T.len()) - 1]
}

impl Estimate {
    fn new(value: f64, samples: &[f64]) -> Self {
        let (count, centre) = (samples.len() as f64, mean(samples.iter().copied()).unwrap_or(0.0));
        let squares: f64 = samples.iter().map(|sample| (sample - centre).powi(2)).sum();
        let spread = (count > 1.0).then(|| (squares / (count - 1.0) / count, count - 1.0));
        Self { value, spread }
    }

    pub fn of(metric: &Metric, runs: &[&Run]) -> Option<Self> {
        let mut samples = runs.iter().copied().map(metric.of_run).collect::<Option<Vec<_>>>()?;
        let value = mean(samples.iter().copied())?;
        if let [run] = runs {
            let warmup =
                run.timeline.partition_point(|it| it.start_seconds < run.settings.warmup_seconds);
            let points = &run.timeline[warmup..];
            let slices = points.chunks(points.len().div_ceil(SLICES).max(1));
            samples = slices.filter_map(|slice| (metric.of_slice)(run, slice)).collect();
        }
        Some(Self::new(value, &samples))
    }

    /// Half the width of the 95% confidence interval.
    pub fn margin(self) -> Option<f64> {
        self.spread.map(|(variance, freedom)| t(freedom) * variance.sqrt())
    }

    fn is_noise_beside(self, other: Self) -> Option<bool> {
        let ((a, a_freedom), (b, b_freedom)) = self.spread.zip(other.spread)?;
        let freedom = (a + b).powi(2) / (a * a / a_freedom + b * b / b_freedom);
        let margin = (t(freedom) * (a + b).sqrt()).max(LEAST_CHANGE * other.value);
        Some((self.value - other.value).abs() <= margin)
    }

    pub fn verdict(self, base: Self, more_is_better: bool) -> &'static str {
        match self.is_noise_beside(base) {
            None => "too short to tell",
            Some(true) => "noise",
            Some(false) if (self.value > base.value) == more_is_better => "better",
            Some(false) => "worse",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_counts_only_beyond_the_spread() {
        let of = |samples: &[f64]| Estimate::new(mean(samples.iter().copied()).unwrap(), samples);
        let verdict = |base: &[f64], other: &[f64]| of(other).verdict(of(base), true);
        assert_eq!(verdict(&[99.0, 100.0, 101.0], &[109.0, 110.0, 111.0]), "better");
        assert_eq!(verdict(&[99.0, 100.0, 101.0], &[89.0, 90.0, 91.0]), "worse");
        assert_eq!(verdict(&[80.0, 100.0, 120.0], &[90.0, 110.0, 130.0]), "noise");
        assert_eq!(verdict(&[100.0, 100.0], &[101.0, 101.0]), "noise");
        assert_eq!(verdict(&[100.0], &[200.0, 201.0]), "too short to tell");
        assert_eq!(of(&[99.0, 100.0, 101.0]).margin().map(|it| (it * 100.0).round()), Some(248.0));
    }
}
