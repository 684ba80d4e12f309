//! A run's progress: a bar on a terminal, and elsewhere a line for each phase and each half minute.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use penstock_bench::results::summary::amount;
use penstock_bench::{Phase, Progress};

use crate::output::print_stderr;

const STEPS: f64 = 1000.0;
const LINE_INTERVAL: Duration = Duration::from_secs(30);

pub struct Bar {
    bar: ProgressBar,
    title: String,
    phase: Option<Phase>,
    last_line: Instant,
}

impl Bar {
    pub fn new(title: String) -> Self {
        let style = ProgressStyle::with_template("{prefix} [{bar:30}] {percent:>3}% {wide_msg}");
        let style = style.expect("the template is valid").progress_chars("=> ");
        let bar = ProgressBar::new(STEPS as u64).with_style(style).with_prefix(title.clone());
        bar.set_message("setting up");
        Self { bar, title, phase: None, last_line: Instant::now() }
    }

    pub fn show(&mut self, progress: Progress) {
        let doing = match progress.phase {
            Phase::Waiting => "waiting for the start",
            Phase::WarmingUp => "warming up",
            Phase::BuildingBacklog => "building the backlog",
            Phase::Measuring => "measuring",
            Phase::ReadingBack => "reading the rest back",
        };
        let message = match progress.phase {
            Phase::Waiting | Phase::ReadingBack => doing.into(),
            _ => format!("{doing}, {} records/s", amount(progress.records_per_second.round())),
        };
        let is_new = self.phase.replace(progress.phase) != Some(progress.phase);
        if self.bar.is_hidden() && (is_new || self.last_line.elapsed() >= LINE_INTERVAL) {
            let so_far = format!("{message}, {:.0}% done", progress.share * 100.0);
            print_stderr(&format!("{}: {}", self.title, if is_new { doing } else { &so_far }));
            self.last_line = Instant::now();
        }
        self.bar.set_position((progress.share * STEPS) as u64);
        self.bar.set_message(message);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
