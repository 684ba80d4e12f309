//! Adds up the threads' measurements into a run's results.

use std::collections::BTreeMap;

use penstock_client::TopicPartition;

use super::latency::{LatencyHistogram, ms_at};
use super::{
    Backlog, BrokerCost, ClusterInfo, ErrorSeen, FORMAT_VERSION, GeneratorCost, Histograms, MIB,
    Note, Point, PointLatency, Run, Throttling, notes, rounded,
};
use crate::load::{Meter, Nanos, Series, seconds};
use crate::{Host, Settings, Tally};

/// A run's raw measurements, before the threads' figures are added up.
pub(crate) struct Measurements {
    pub started_at_unix_ms: i64,
    pub window: std::ops::Range<Nanos>,
    pub interval: Nanos,
    pub meters: Vec<Meter>,
    pub tally: Tally,
    /// The offsets that each group's coordinator last acknowledged.
    pub committed: BTreeMap<String, BTreeMap<TopicPartition, i64>>,
    pub errors: Vec<ErrorSeen>,
    pub generator_cpu_seconds: f64,
    pub broker_cpu_seconds: f64,
    /// The brokers' CPU time so far, at the start of each interval and at the end.
    pub broker_cpu_marks: Vec<f64>,
    pub broker_memory_bytes: u64,
    pub backlog: Option<Backlog>,
    pub notes: Vec<Note>,
}

pub(crate) fn assemble(
    settings: Settings,
    cluster: ClusterInfo,
    generator_cpus: Vec<usize>,
    measurements: Measurements,
) -> Run {
    let mut sum = Meter::new(measurements.window.start, measurements.interval);
    measurements.meters.iter().for_each(|meter| sum.add(meter));
    let (is_consuming, has_pids) = (settings.consumers > 0, !cluster.pids.is_empty());
    let measured_seconds = seconds(measurements.window.end - measurements.window.start);
    let rate = |series: &Series| rounded(series.in_window as f64 / measured_seconds);
    let histograms = Histograms {
        produce_us: LatencyHistogram(sum.produced.latency.clone()),
        end_to_end_us: is_consuming.then(|| LatencyHistogram(sum.consumed.latency.clone())),
    };
    let mut run = Run {
        format_version: FORMAT_VERSION,
        started_at_unix_ms: measurements.started_at_unix_ms,
        command: Some(crate::page::this_command()),
        setup: None,
        transactions: settings.transaction_interval_ms.map(|_| sum.transactions),
        offset_commits: settings.commit_interval_ms.map(|_| sum.offset_commits),
        throttled: Some(Throttling { produce: sum.produce_throttle, fetch: sum.fetch_throttle }),
        settings,
        host: Host::this(),
        cluster,
        measured_seconds,
        records_per_second: rate(&sum.produced),
        mib_per_second: 0.0,
        consumed_records_per_second: rate(&sum.consumed),
        consumed_mib_per_second: 0.0,
        produce_latency_ms: histograms.produce_us.latency(),
        end_to_end_latency_ms: histograms.end_to_end_us.as_ref().map(LatencyHistogram::latency),
        tally: measurements.tally,
        unsent: sum.unsent,
        broker: has_pids.then(|| BrokerCost {
            cpu_seconds: rounded(measurements.broker_cpu_seconds),
            cpu_seconds_per_gib: None,
            peak_memory_mib: rounded(measurements.broker_memory_bytes as f64 / MIB),
        }),
        generator: generator_cost(generator_cpus, &measurements),
        backlog: measurements.backlog,
        search: None,
        timeline: timeline(&sum, &measurements, is_consuming, has_pids),
        histograms,
        errors: measurements.errors,
        notes: measurements.notes,
    };
    run.derive();
    notes::add(&mut run, sum.stored_bytes);
    run
}

fn generator_cost(cpus: Vec<usize>, measurements: &Measurements) -> GeneratorCost {
    let length = measurements.window.end - measurements.window.start;
    let least_idle = measurements.meters.iter().map(|meter| meter.idle).min().unwrap_or(0);
    let lateness = measurements.meters.iter().map(|meter| {
        // The histogram holds only the time spent late. The rest of the window counts as zero
        // lateness.
        let late_share = meter.lateness.len() as f64 * 1e3 / length as f64;
        if late_share > 0.01 { ms_at(&meter.lateness, 1.0 - 0.01 / late_share) } else { 0.0 }
    });
    GeneratorCost {
        processes: 1,
        cpus,
        cpu_seconds: rounded(measurements.generator_cpu_seconds),
        cpu_seconds_per_gib: None,
        busy_share: rounded(1.0 - least_idle as f64 / length as f64),
        lateness_p99_ms: lateness.fold(0.0, f64::max),
        was_limit: false,
    }
}

fn timeline(
    sum: &Meter,
    measurements: &Measurements,
    is_consuming: bool,
    has_pids: bool,
) -> Vec<Point> {
    let starts = (0..measurements.window.end).step_by(measurements.interval as usize).enumerate();
    let points = starts.filter_map(|(index, start)| {
        let length = measurements.interval.min(measurements.window.end - start);
        let rate = |series: &Series| {
            let records = series.intervals.get(index).map_or(0, |interval| interval.records);
            rounded(records as f64 / seconds(length))
        };
        let latency = |series: &Series| PointLatency::of(&series.intervals.get(index)?.latency);
        let marks = measurements.broker_cpu_marks.get(index..index + 2).filter(|_| has_pids);
        // A very short last interval is dropped, since it would show mostly noise.
        (index == 0 || length >= measurements.interval / 2).then(|| Point {
            start_seconds: seconds(start),
            seconds: seconds(length),
            records_per_second: rate(&sum.produced),
            consumed_records_per_second: rate(&sum.consumed),
            produce_latency_ms: latency(&sum.produced),
            end_to_end_latency_ms: latency(&sum.consumed).filter(|_| is_consuming),
            broker_cpu_seconds: marks.map(|marks| rounded(marks[1] - marks[0])),
        })
    });
    points.collect()
}
