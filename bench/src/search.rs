//! Finds the highest rate at which the 99th percentile stays within a bound.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::results::{Note, Run, Search, Trial};

/// The search ends when the highest passing rate and the lowest failing rate are within this ratio.
const PRECISION: f64 = 1.05;
/// The search gives up at the unlimited rate divided by this.
const DEEPEST: u64 = 256;
/// The shares of the rate that was found at which the curve of latency gets a point, in quarters.
const FILLED_QUARTERS: [u64; 3] = [3, 2, 1];
/// A trial within this ratio of such a rate stands in for it.
const NEAR: f64 = 1.15;

/// A search in progress. Its caller makes the runs, so that several searches can alternate.
pub(crate) struct Searcher {
    search: Search,
    /// `None` until the first run, which has no limit.
    bracket: Option<Bracket>,
    /// The fastest run that held. Until one does, this is the first run.
    best: Option<Run>,
}

impl Searcher {
    pub fn new(bound: Duration) -> Self {
        let search = Search {
            p99_bound_ms: bound.as_secs_f64() * 1e3,
            unlimited_records_per_second: 0.0,
            trials: Vec::new(),
            lower_rates: Vec::new(),
        };
        Self { search, bracket: None, best: None }
    }

    /// The rate of the next run, which is `Some(None)` for no limit. `None` ends the search.
    pub fn next(&self) -> Option<Option<u64>> {
        let Some(bracket) = &self.bracket else { return Some(None) };
        if self.best.as_ref().is_some_and(Run::violated_guarantee) {
            return None;
        }
        let is_new = |rate: &u64| {
            let mut tried = self.search.trials.iter().chain(&self.search.lower_rates);
            *rate > 0
                && tried.all(|it| it.rate.max(*rate) as f64 > it.rate.min(*rate) as f64 * NEAR)
        };
        let lower = |held: u64| FILLED_QUARTERS.map(|it| held * it / 4).into_iter().find(is_new);
        bracket.next().or_else(|| lower(bracket.held?)).map(Some)
    }

    pub fn learn(&mut self, run: Run) {
        let trial = Trial::of(&run, self.search.p99_bound_ms);
        let is_best = match self.bracket.as_mut().zip(trial) {
            None => {
                self.search.unlimited_records_per_second = run.records_per_second;
                self.bracket = Some(Bracket::new(run.records_per_second as u64));
                true
            }
            // A run that was cut off is too short to judge its rate.
            Some(_) if run.has_note("interrupted") => false,
            Some((bracket, trial)) if bracket.next().is_none() => {
                self.search.lower_rates.push(trial);
                false
            }
            Some((bracket, trial)) => {
                bracket.learn(trial.rate, trial.held);
                self.search.trials.push(trial);
                self.search.trials.last().is_some_and(|trial| trial.held)
            }
        };
        if is_best || run.violated_guarantee() {
            self.best = Some(run);
        }
    }

    /// Returns the fastest run that met the bound, or a run that lost records. A search that was
    /// stopped returns what it has, which is nothing before its first run.
    pub fn finish(self) -> Result<Option<Run>> {
        let Some((mut best, bracket)) = self.best.zip(self.bracket) else { return Ok(None) };
        if best.violated_guarantee() {
            return Ok(Some(best));
        } else if bracket.next().is_some() {
            let text = match bracket.held {
                Some(_) => "The search was stopped early, so a higher rate may hold.",
                None => {
                    "The search was stopped before a rate held. This is its run without a limit."
                }
            };
            best.notes.push(Note::new("interrupted", text.into()));
        } else if bracket.held.is_none() {
            let Search { p99_bound_ms, trials, .. } = self.search;
            let Trial { rate, p99_ms, .. } = trials.last().expect("the first rate is always tried");
            bail!(
                "no rate holds a p99 of {p99_bound_ms} ms: even at {rate} records a second it is \
                 {p99_ms} ms. Latency includes --linger"
            );
        }
        Ok(Some(Run { search: Some(self.search), ..best }))
    }
}

/// The rates that have held and failed. The rate drops from the ceiling until a trial passes, and is then bisected.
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
