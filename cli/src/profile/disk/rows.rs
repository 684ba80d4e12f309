//! A disk profile's tables and notes, which the text and the page share.

use std::time::Duration;

use penstock_bench::results::summary::{Table, count};
use penstock_client::units::show_size;
use penstock_tuning::disk::{Job, Measurement, Mode, Profile};

use crate::output::{commas, or_dash};

pub fn latency(time: Duration) -> String {
    match time.as_secs_f64() {
        ..1e-3 => format!("{:.1} µs", time.as_secs_f64() * 1e6),
        seconds => format!("{:.2} ms", seconds * 1e3),
    }
}

pub fn rate(bytes_per_second: f64) -> String {
    format!("{}/s", show_size(bytes_per_second as u64))
}

pub fn operations(measurement: &Measurement) -> String {
    count(measurement.operations_per_second().round() as u64)
}

/// The table of the queue depth sweep, or of the blocking calls. `None` if it would have no rows.
pub fn table(profile: &Profile, is_sweep: bool) -> Option<Table> {
    let with_fio = profile.measurements().any(|(_, it)| it.fio_bytes_per_second.is_some());
    let row = |name: String, depth: String, figures: [String; 6], fio: [String; 2]| {
        let (depth, fio) = (is_sweep.then_some(depth), fio.into_iter().filter(|_| with_fio));
        [name].into_iter().chain(depth).chain(figures).chain(fio).collect::<Vec<_>>()
    };
    let figures = ["Block", "Throughput", "Ops/s", "p50", "p99", "Max"].map(String::from);
    let fio = ["fio", "Ratio"].map(String::from);
    let mut table = vec![row("Measurement".into(), "Depth".into(), figures, fio)];
    for (job, it) in profile.measurements().filter(|(job, _)| job.queue_depth.is_some() == is_sweep)
    {
        let (block, throughput) = (show_size(job.block_bytes()), rate(it.bytes_per_second()));
        let [p50, p99, max] = [it.p50, it.p99, it.max].map(latency);
        let ratio = it.ratio_to_fio().map(|ratio| format!("{ratio:.2}"));
        let fio = [it.fio_bytes_per_second.map(rate), ratio].map(or_dash);
        let figures = [block, throughput, operations(it), p50, p99, max];
        table.push(row(job.id(), or_dash(job.queue_depth), figures, fio));
    }
    (table.len() > 1).then_some(table)
}

/// Names jobs with the steps of each sweep together, as in "read-random-direct at queue depth 4,16".
fn names(jobs: impl Iterator<Item = Job>) -> String {
    let mut jobs: Vec<_> = jobs.collect();
    jobs.sort_by_key(|job| job.queue_depth.is_some());
    let names = jobs.chunk_by(|a, b| a.queue_depth.is_some() && b.is_sweep_of(*a)).map(|steps| {
        let depths = commas(steps.iter().filter_map(|job| job.queue_depth));
        let suffix = steps[0].queue_depth.map(|_| format!(" at queue depth {depths}"));
        steps[0].id() + &suffix.unwrap_or_default()
    });
    names.collect::<Vec<_>>().join("; ")
}

/// The caveats on a profile's figures.
pub fn notes(profile: &Profile) -> Vec<String> {
    let mut notes = Vec::from_iter(profile.error.iter().map(|error| {
        format!("The profile ended early, and has the figures up to then: {error:#}.")
    }));
    let mut reasons = Vec::new();
    for reason in profile.outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().err()) {
        if !reasons.contains(&reason) {
            reasons.push(reason);
            let skipped = profile.outcomes.iter().filter(|it| it.1.as_ref().err() == Some(reason));
            notes.push(format!(
                "Not measured: {}. Reason: {reason}.",
                names(skipped.map(|it| it.0))
            ));
        }
    }
    let busy = profile.measurements().filter(|(job, it)| {
        job.mode == Mode::Direct && job.queue_depth.is_some() && it.is_cpu_bound()
    });
    let busy = names(busy.map(|(job, _)| job));
    if !busy.is_empty() {
        notes.push(format!(
            "The measuring thread was over 90% busy, so the disk may do more: {busy}."
        ));
    }
    if cfg!(debug_assertions) {
        notes.push("This build is not optimised, which lowers the fastest figures.".into());
    }
    notes
}
