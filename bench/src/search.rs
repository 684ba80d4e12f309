//! Finds the highest rate at which the 99th percentile stays within a bound.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::results::{Run, Search, Trial};

/// The search ends when the highest passing rate and the lowest failing rate are within this ratio.
const PRECISION: f64 = 1.05;
/// The search gives up at the unlimited rate divided by this.
const DEEPEST: u64 = 256;

/// Searches with `attempt`, which makes one run at a rate or without a limit. Returns the fastest
/// run that met the bound.
pub fn find_max(
    bound: Duration,
    mut attempt: impl FnMut(Option<u64>) -> Result<Run>,
) -> Result<Run> {
    let p99_bound_ms = bound.as_secs_f64() * 1e3;
    let unlimited = attempt(None)?;
    if unlimited.violated_guarantee() {
        return Ok(unlimited);
    }
    let mut bracket = Bracket::new(unlimited.records_per_second as u64);
    let (mut trials, mut best) = (Vec::new(), None);
    while let Some(rate) = bracket.next() {
        let run = attempt(Some(rate))?;
        if run.violated_guarantee() {
            return Ok(run);
        }
        let latencies = [Some(&run.produce_latency_ms), run.end_to_end_latency_ms.as_ref()];
        let p99_ms = latencies.into_iter().flatten().map(|it| it.p99).fold(0.0, f64::max);
        let held = p99_ms <= p99_bound_ms && run.kept_its_rate();
        let (records_per_second, generator_limited) =
            (run.records_per_second, run.generator.was_limit);
        trials.push(Trial { rate, records_per_second, p99_ms, held, generator_limited });
        bracket.learn(rate, held);
        best = if held { Some(run) } else { best };
    }
    let Some(best) = best else {
        let Trial { rate, p99_ms, .. } = trials.last().expect("the first rate is always tried");
        bail!(
            "no rate holds a p99 of {p99_bound_ms} ms: even at {rate} records a second it is \
             {p99_ms} ms. Latency includes --linger"
        );
    };
    let unlimited_records_per_second = unlimited.records_per_second;
    Ok(Run { search: Some(Search { p99_bound_ms, unlimited_records_per_second, trials }), ..best })
}

/// The search's state. The rate drops from the ceiling until a trial passes, and is then bisected.
struct Bracket {
    ceiling: u64,
    held: Option<u64>,
    failed: Option<u64>,
}

impl Bracket {
    fn new(ceiling: u64) -> Self {
        Self { ceiling: ceiling.max(1), held: None, failed: None }
    }

    fn next(&self) -> Option<u64> {
        match (self.held, self.failed) {
            (None, None) => Some(self.ceiling),
            (None, Some(failed)) => {
                Some(failed / 4).filter(|rate| *rate >= (self.ceiling / DEEPEST).max(1))
            }
            (Some(_), None) => None,
            (Some(held), Some(failed)) => {
                let between = (held as f64 * failed as f64).sqrt().round() as u64;
                (failed as f64 > held as f64 * PRECISION && between > held).then_some(between)
            }
        }
    }

    fn learn(&mut self, rate: u64, held: bool) {
        *(if held { &mut self.held } else { &mut self.failed }) = Some(rate);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(ceiling: u64, truth: u64) -> Option<u64> {
        let mut bracket = Bracket::new(ceiling);
        for _ in 0..=10 {
            let Some(rate) = bracket.next() else { return bracket.held };
            bracket.learn(rate, rate <= truth);
        }
        panic!("more than ten trials for {truth} of {ceiling}");
    }

    #[test]
    fn the_search_ends_just_below_the_true_limit_in_ten_trials() {
        for truth in [4000, 62_499, 250_000, 700_000, 999_999] {
            let found = search(1_000_000, truth).unwrap();
            assert!(
                found <= truth && found as f64 * PRECISION >= truth as f64,
                "{found} of {truth}"
            );
        }
        assert_eq!(search(1_000_000, 2_000_000), Some(1_000_000));
        assert_eq!(search(1_000_000, 3000), None);
        assert_eq!([search(5, 2), search(0, 0)], [Some(2), None]);
    }
}
