//! `penstock profile disk`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use penstock_client::units::{parse_size, show_duration, show_size};
use penstock_tuning::disk::{self, Access, JOBS, Job, Limits, Measurement, Mode, Profile};
use serde_json::{Value, json};

use crate::numbers::seconds;
use crate::output::{Output, labelled, table};

#[derive(clap::Args)]
pub struct Args {
    /// A directory on the disk. Nothing is left in it
    dir: PathBuf,
    /// The most space to use, up to half of what is free
    #[arg(long, default_value = "1GiB", value_parser = parse_size)]
    size: u64,
    /// The most time for each of the 11 measurements
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = seconds)]
    duration: Duration,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<()> {
    let style = ProgressStyle::with_template("Measuring {pos}/{len}: {msg}")?;
    let bar = ProgressBar::new(JOBS.len() as u64).with_style(style);
    let profile =
        disk::profile(&args.dir, Limits { size_bytes: args.size, time: args.duration }, |job| {
            bar.inc(1);
            bar.set_message(job.id());
        });
    bar.finish_and_clear();
    let mut profile = profile?;
    let place = |job: &Job| (job.access as u8, job.pattern as u8, job.mode as u8);
    profile.measurements.sort_by_key(|(job, _)| place(job));
    args.output.show(&text(&args, &profile), &json(&args, &profile))
}

fn latency(time: Duration) -> String {
    match time.as_secs_f64() {
        ..1e-3 => format!("{:.1} µs", time.as_secs_f64() * 1e6),
        seconds => format!("{:.2} ms", seconds * 1e3),
    }
}

fn text(args: &Args, profile: &Profile) -> String {
    let measured =
        || profile.measurements.iter().filter_map(|(job, one)| Some((*job, one.as_ref().ok()?)));
    let rows = measured().map(|(job, measurement)| {
        let throughput = format!("{}/s", show_size(measurement.bytes_per_second() as u64));
        let operations = format!("{:.0}", measurement.operations_per_second());
        let [p50, p99, max] = [measurement.p50, measurement.p99, measurement.max].map(latency);
        [job.id(), show_size(job.block_bytes()), throughput, operations, p50, p99, max]
    });
    let mut sections = vec![
        labelled([
            ("Directory", args.dir.display().to_string()),
            ("File", show_size(profile.file_bytes)),
            ("Time", format!("up to {} each, one request at a time", show_duration(args.duration))),
        ]),
        table(["MEASUREMENT", ">BLOCK", ">THROUGHPUT", ">OPS/S", ">P50", ">P99", ">MAX"], rows),
    ];
    let skipped =
        profile.measurements.iter().filter_map(|(job, one)| Some((job.id(), one.as_ref().err()?)));
    let skipped: Vec<_> = skipped.collect();
    if !skipped.is_empty() {
        let rows = labelled(skipped.iter().map(|(id, reason)| (id.as_str(), reason.to_string())));
        sections.push(format!("Not measured\n{}", textwrap::indent(&rows, "  ")));
    }
    let reads =
        |mode| measured().filter(move |(job, _)| (job.access, job.mode) == (Access::Read, mode));
    let gains = reads(Mode::Warm).filter_map(|(job, warm)| {
        let (_, cold) = reads(Mode::Cold).find(|(other, _)| other.pattern == job.pattern)?;
        let times = warm.bytes_per_second() / cold.bytes_per_second();
        Some(format!("{:?} reads are {times:.1} times as fast warm as cold.\n", job.pattern))
    });
    sections.push(gains.collect());
    sections.join("\n\n")
}

fn json(args: &Args, profile: &Profile) -> Value {
    let measurements = profile.measurements.iter().map(|(job, outcome)| {
        let measurement = outcome.as_ref().ok();
        let micros = |pick: fn(&Measurement) -> Duration| {
            measurement.map(|f| pick(f).as_nanos() as f64 / 1e3)
        };
        json!({
            "id": job.id(),
            "block_bytes": job.block_bytes(),
            "skipped": outcome.as_ref().err(),
            "operations": measurement.map(|measurement| measurement.operations),
            "bytes": measurement.map(|measurement| measurement.bytes),
            "seconds": measurement.map(|measurement| measurement.elapsed.as_secs_f64()),
            "bytes_per_second": measurement.map(Measurement::bytes_per_second),
            "operations_per_second": measurement.map(Measurement::operations_per_second),
            "p50_us": micros(|measurement| measurement.p50),
            "p99_us": micros(|measurement| measurement.p99),
            "max_us": micros(|measurement| measurement.max),
            "fio_options": job.fio_options(),
        })
    });
    json!({
        "directory": args.dir.to_string_lossy(),
        "file_bytes": profile.file_bytes,
        "figures": Value::from_iter(measurements),
    })
}
