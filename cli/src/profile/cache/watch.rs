//! Asks for cache reports until the nodes have measured every group's read rate.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use penstock_client::units::show_duration;
use penstock_host::check_interrupt;
use penstock_tuning::cache::{Outlook, Report};

use crate::output::print_stderr;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// The periods of measurement that are long enough, and recent enough, to describe the present.
const GOOD_SECONDS: RangeInclusive<f64> = 10.0..=60.0;

/// What the report still lacks, if anything.
fn awaited(report: &Report) -> Option<String> {
    let unknown =
        report.groups.iter().filter(|it| it.outlook == Outlook::Unknown && !it.is_stopped);
    let is_measured = report.measured_seconds.is_some_and(|it| GOOD_SECONDS.contains(&it));
    match (unknown.count(), report.groups.len()) {
        (0, all) if all == 0 || is_measured => None,
        (0, _) => Some("measuring rates".into()),
        (unknown, all) => Some(format!("waiting for commits from {unknown} of {all} groups")),
    }
}

/// Returns the first report that lacks nothing, or the latest after `limit`, an interrupt or an
/// error. Progress is a spinner on a terminal, and elsewhere a line for each change.
pub fn watch(limit: Duration, mut ask: impl FnMut() -> Result<Report>) -> Result<Report> {
    let (mut report, began) = (ask()?, Instant::now());
    let (spinner, mut shown) = (ProgressBar::new_spinner(), String::new());
    while let Some(awaited) = awaited(&report).filter(|_| began.elapsed() < limit) {
        let line = format!("Watching the groups for up to {}: {awaited}", show_duration(limit));
        if spinner.is_hidden() && line != shown {
            print_stderr(&line);
        }
        shown = line;
        let ask_at = limit.min(began.elapsed() + POLL_INTERVAL);
        while began.elapsed() < ask_at && check_interrupt().is_ok() {
            spinner.set_message(format!("{shown} ({} s)", began.elapsed().as_secs()));
            std::thread::sleep(INTERRUPT_CHECK_INTERVAL);
        }
        match check_interrupt().and_then(|()| ask()) {
            Ok(next) => report = next,
            Err(error) => {
                report.notes.push(format!("Watching the groups ended early: {error:#}"));
                break;
            }
        }
    }
    spinner.finish_and_clear();
    Ok(report)
}
