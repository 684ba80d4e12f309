//! The order of a command's runs. Repeats are outermost and set-ups innermost, and the set-ups go
//! backwards every other time, so that drift in the machine's speed favours nothing.

use std::time::Duration;

use anyhow::Result;

use crate::Plan;
use crate::results::Run;
use crate::results::summary::count;
use crate::search::Searcher;

pub struct Series {
    pub setups: Vec<Setup>,
    pub repeats: usize,
    /// With a bound on the p99, each plan is a search for the highest rate.
    pub p99_bound: Option<Duration>,
}

pub struct Setup {
    /// `None` if there is no other set-up.
    pub name: Option<String>,
    /// A plan for each value of the sweep.
    pub plans: Vec<Plan>,
}

/// Makes one run, and shows its progress under a title.
type Runner<'a> = &'a mut dyn FnMut(&Plan, String) -> Result<Run>;

impl Series {
    /// Adds each result to `results`, which keeps those that were finished if a later run fails.
    pub fn run(&self, runner: Runner, results: &mut Vec<Run>) -> Result<()> {
        let values = self.setups[0].plans.len();
        let (rounds, mut order) = (self.repeats * values, Vec::from_iter(0..self.setups.len()));
        for round in 0..rounds {
            let title =
                if rounds == 1 { "Run".into() } else { format!("Run {} of {rounds}", round + 1) };
            let mut attempt = |at: usize, rate: Option<Option<u64>>| {
                penstock_host::check_interrupt()?;
                let Setup { name, plans } = &self.setups[at];
                let (mut plan, mut title) = (plans[round % values].clone(), title.clone());
                title.extend(name.as_ref().map(|name| format!(" ({name})")));
                if let Some(rate) = rate {
                    plan.settings.rate = rate;
                    title += &rate
                        .map_or(" without a limit".into(), |it| format!(" at {}/s", count(it)));
                }
                Ok(Run { setup: name.clone(), ..runner(&plan, title)? })
            };
            match self.p99_bound {
                Some(bound) => search(bound, &mut order, &mut attempt, results)?,
                None => {
                    order
                        .iter()
                        .try_for_each(|at| attempt(*at, None).map(|run| results.push(run)))?;
                    order.reverse();
                }
            }
        }
        penstock_host::check_interrupt()
    }
}

/// Runs one search for each set-up, a trial of each in turn.
fn search(
    bound: Duration,
    order: &mut [usize],
    attempt: &mut dyn FnMut(usize, Option<Option<u64>>) -> Result<Run>,
    results: &mut Vec<Run>,
) -> Result<()> {
    let mut searchers: Vec<_> = order.iter().map(|_| Searcher::new(bound)).collect();
    let mut outcome = Ok(());
    while outcome.is_ok() && searchers.iter().any(|searcher| searcher.next().is_some()) {
        outcome = order.iter().try_for_each(|&at| match searchers[at].next() {
            Some(rate) => attempt(at, Some(rate)).map(|run| searchers[at].learn(run)),
            None => Ok(()),
        });
        order.reverse();
    }
    for searcher in searchers {
        outcome = outcome.and(searcher.finish().map(|run| results.extend(run)));
    }
    outcome
}
