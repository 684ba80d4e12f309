//! A disk profile as JSON.

use std::path::Path;
use std::time::Duration;

use penstock_tuning::disk::{Estimate, Job, Measurement, Outcome, Profile};
use serde_json::{Value, json};

pub fn json(dir: &Path, profile: &Profile) -> Value {
    let figures = |is_sweep: bool| {
        let outcomes = profile.outcomes.iter();
        let outcomes = outcomes.filter(|(job, _)| job.queue_depth.is_some() == is_sweep);
        Value::from_iter(outcomes.map(|(job, outcome)| figure(job, outcome)))
    };
    json!({
        "directory": dir.to_string_lossy(),
        "file_bytes": profile.file_bytes,
        "figures": figures(false),
        "queue_depth_sweep": figures(true),
        "broker": broker(&Estimate::of(profile)),
        "error": profile.error.as_ref().map(|error| format!("{error:#}")),
    })
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

fn figure(job: &Job, outcome: &Outcome) -> Value {
    let measurement = outcome.as_ref().ok();
    json!({
        "id": job.id(),
        "queue_depth": job.queue_depth.unwrap_or(1),
        "block_bytes": job.block_bytes(),
        "skipped": outcome.as_ref().err(),
        "operations": measurement.map(|it| it.operations),
        "bytes": measurement.map(|it| it.bytes),
        "seconds": measurement.map(|it| it.elapsed.as_secs_f64()),
        "cpu_seconds": measurement.map(|it| it.cpu_time.as_secs_f64()),
        "bytes_per_second": measurement.map(Measurement::bytes_per_second),
        "operations_per_second": measurement.map(Measurement::operations_per_second),
        "p50_us": measurement.map(|it| micros(it.p50)),
        "p99_us": measurement.map(|it| micros(it.p99)),
        "max_us": measurement.map(|it| micros(it.max)),
        "fio_options": job.fio_options(),
        "fio_bytes_per_second": measurement.and_then(|it| it.fio_bytes_per_second),
    })
}

fn broker(estimate: &Estimate) -> Value {
    let flushes = estimate.flushes.iter().map(|(partitions, sync)| {
        json!({
            "partitions": partitions,
            "syncs_per_second": sync.operations_per_second(),
            "p50_us": micros(sync.p50),
            "p99_us": micros(sync.p99),
        })
    });
    json!({
        "ingest_bytes_per_second": estimate.ingest_bytes_per_second,
        "peak_ingest_bytes_per_second": estimate.peak_ingest_bytes_per_second,
        "cold_read_bytes_per_second": estimate.cold_read_bytes_per_second,
        "flush_latency": Value::from_iter(flushes),
    })
}
