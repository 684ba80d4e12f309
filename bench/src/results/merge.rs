//! Adds up generators that ran at the same time. Percentiles come from the added histograms.

use anyhow::{Context, Result, bail, ensure};

use super::latency::LatencyHistogram;
use super::{Note, Point, PointLatency, Run, rounded};

/// Rates can be added only over the same period, so starts and ends may differ by at most this
/// fraction of the run.
const MOST_SKEW: f64 = 0.05;

/// Merges runs, each with the name to use for it in messages. The result has the first run's
/// settings and host.
pub fn merge(runs: Vec<(String, Run)>) -> Result<Run> {
    if let [(_, only)] = &runs[..] {
        return Ok(only.clone());
    }
    let identity = |run: &Run| (run.started_at_unix_ms, run.histograms.produce_us.0.clone());
    for (index, (name, run)) in runs.iter().enumerate() {
        let twin = runs[..index].iter().find(|(_, other)| identity(other) == identity(run));
        if let Some((twin, _)) = twin {
            bail!("{twin} and {name} hold the same run");
        }
    }
    let mut runs = runs.into_iter().map(|(name, mut run)| {
        run.notes.iter_mut().for_each(|note| note.text = format!("{name}: {}", note.text));
        (name, run)
    });
    let (first, mut sum) = runs.next().context("there is nothing to merge")?;
    for (name, run) in runs {
        add(&mut sum, run).with_context(|| format!("cannot add {name} to {first}"))?;
    }
    sum.produce_latency_ms = sum.histograms.produce_us.latency();
    sum.end_to_end_latency_ms =
        sum.histograms.end_to_end_us.as_ref().map(LatencyHistogram::latency);
    sum.derive();
    let text =
        "The timeline shows the worst generator's percentiles. The others are of all records.";
    sum.notes.insert(0, Note::new("merged", text.into()));
    Ok(sum)
}

fn window(run: &Run) -> [f64; 2] {
    let start = run.started_at_unix_ms as f64 / 1e3 + run.settings.warmup_seconds;
    [start, start + run.measured_seconds]
}

fn add(sum: &mut Run, run: Run) -> Result<()> {
    let skew =
        window(sum).into_iter().zip(window(&run)).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    ensure!(
        skew <= MOST_SKEW * sum.measured_seconds,
        "they did not measure the same time, but are {skew:.1} s apart. Give each generator the \
         same --start-at, --warmup and --duration"
    );
    let shape = |run: &Run| {
        let interval = run.timeline.first().map(|point| point.seconds);
        (run.settings.record_bytes, run.settings.warmup_seconds, interval)
    };
    ensure!(shape(sum) == shape(&run), "their --record-size, --warmup or --duration differ");

    sum.histograms.produce_us.0.add(&run.histograms.produce_us.0)?;
    match (&mut sum.histograms.end_to_end_us, run.histograms.end_to_end_us) {
        (Some(ours), Some(theirs)) => ours.0.add(&theirs.0)?,
        (ours, theirs) => *ours = ours.take().or(theirs),
    }
    let (settings, more) = (&mut sum.settings, &run.settings);
    settings.rate = settings.rate.zip(more.rate).map(|(a, b)| a + b);
    settings.topics = settings.topics.saturating_add(more.topics);
    settings.consumers = settings.consumers.max(more.consumers);
    sum.records_per_second = rounded(sum.records_per_second + run.records_per_second);
    sum.consumed_records_per_second =
        rounded(sum.consumed_records_per_second + run.consumed_records_per_second);
    sum.tally += run.tally;
    sum.unsent = sum.unsent.saturating_add(run.unsent);
    let add_counts = |a: Option<u64>, b| a.into_iter().chain(b).reduce(u64::saturating_add);
    sum.transactions = add_counts(sum.transactions, run.transactions);
    sum.offset_commits = add_counts(sum.offset_commits, run.offset_commits);
    if let Some((ours, theirs)) = sum.throttled.as_mut().zip(run.throttled) {
        ours.produce += theirs.produce;
        ours.fetch += theirs.fetch;
    }
    sum.notes.extend(run.notes);
    run.errors.iter().for_each(|error| error.add_to(&mut sum.errors));
    let (generator, more) = (&mut sum.generator, &run.generator);
    generator.processes = generator.processes.saturating_add(more.processes);
    generator.cpu_seconds = rounded(generator.cpu_seconds + more.cpu_seconds);
    generator.busy_share = generator.busy_share.max(more.busy_share);
    generator.lateness_p99_ms = generator.lateness_p99_ms.max(more.lateness_p99_ms);
    generator.was_limit |= more.was_limit;
    (sum.backlog, sum.search) = (None, None);

    // Generators that watched the same broker processes have each counted all of those brokers' CPU
    // time.
    let is_watched_twice = sum.host.name == run.host.name
        && run.cluster.pids.iter().any(|pid| sum.cluster.pids.contains(pid));
    match (&mut sum.broker, run.broker.filter(|_| !is_watched_twice)) {
        (Some(ours), Some(theirs)) => {
            ours.cpu_seconds = rounded(ours.cpu_seconds + theirs.cpu_seconds);
            ours.peak_memory_mib = rounded(ours.peak_memory_mib + theirs.peak_memory_mib);
        }
        (ours, theirs) => *ours = ours.take().or(theirs),
    }
    sum.cluster.pids.extend(run.cluster.pids.iter().filter(|_| !is_watched_twice));
    for (ours, theirs) in sum.timeline.iter_mut().zip(&run.timeline) {
        add_point(ours, theirs, is_watched_twice);
    }
    Ok(())
}

fn add_point(sum: &mut Point, point: &Point, is_watched_twice: bool) {
    let worst = |a: Option<PointLatency>, b: Option<PointLatency>| {
        a.into_iter().chain(b).reduce(|a, b| PointLatency {
            p50: a.p50.max(b.p50),
            p99: a.p99.max(b.p99),
            max: a.max.max(b.max),
        })
    };
    sum.records_per_second += point.records_per_second;
    sum.consumed_records_per_second += point.consumed_records_per_second;
    sum.produce_latency_ms = worst(sum.produce_latency_ms, point.produce_latency_ms);
    sum.end_to_end_latency_ms = worst(sum.end_to_end_latency_ms, point.end_to_end_latency_ms);
    let more = point.broker_cpu_seconds.filter(|_| !is_watched_twice);
    sum.broker_cpu_seconds = sum.broker_cpu_seconds.into_iter().chain(more).reduce(|a, b| a + b);
}
