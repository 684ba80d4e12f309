//! Describes runs in words and rounded numbers, for both the terminal and the HTML report.

use penstock_client::units::show_size;
use serde_json::Value;

use super::{ErrorSeen, Latency, Run};

pub type Table = Vec<Vec<String>>;

/// Formats a number with thousands separators.
pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// Formats a number to three significant figures, or as a whole number if that has more.
pub fn amount(value: f64) -> String {
    match value {
        99.95.. => count(value.round() as u64),
        9.995.. => format!("{value:.1}"),
        0.9995.. => format!("{value:.2}"),
        0.0 => "0".into(),
        _ => format!("{value:.3}"),
    }
}

pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn errors(errors: &[ErrorSeen]) -> String {
    let each = errors.iter().map(|error| format!("{} ({})", error.name, count(error.count)));
    each.reduce(|left, right| format!("{left}, {right}")).unwrap_or("none".into())
}

fn cpus(cpus: &[usize]) -> String {
    let mut cpus = cpus.to_vec();
    cpus.sort_unstable();
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("CPU {}", runs.collect::<Vec<_>>().join(","))
}

/// Describes a run's setup, as labelled lines.
pub fn setup(run: &Run) -> Vec<(&'static str, String)> {
    let (settings, cluster, host) = (&run.settings, &run.cluster, &run.host);
    let brokers = counted(cluster.brokers as u64, "broker");
    let place = match cluster.is_own {
        true => {
            format!("{brokers} of Penstock {} on {}", host.penstock_version, cpus(&cluster.cpus))
        }
        false => format!("{brokers} at {}", cluster.bootstrap.join(",")),
    };
    let topics = format!(
        "{} of {}, replication factor {}",
        counted(settings.topics.into(), "topic"),
        counted(settings.partitions.into(), "partition"),
        settings.replication_factor.unwrap_or(1)
    );
    let rate = settings.rate.map(|rate| format!("{} records/s", count(rate)));
    let in_all = |per_topic: u64, noun| counted(u64::from(settings.topics) * per_topic, noun);
    let load = format!(
        "{} for {} s, {} each; {}, {}",
        rate.unwrap_or("Records at full speed".into()),
        amount(run.measured_seconds),
        show_size(settings.record_bytes as u64),
        in_all(settings.producers.into(), "producer"),
        in_all(u64::from(settings.subscriptions) * u64::from(settings.consumers), "consumer"),
    );
    let producer = format!(
        "acks={}, {}, batches of {}, linger {} ms, codec {}",
        settings.acks,
        if settings.idempotence { "idempotent" } else { "not idempotent" },
        show_size(settings.batch_bytes as u64),
        settings.linger_ms,
        format!("{:?}", settings.codec).to_lowercase()
    );
    let model = host.cpu_model.as_deref().unwrap_or("an unnamed CPU");
    let memory =
        host.memory_bytes.map(|bytes| format!(", {}", show_size(bytes))).unwrap_or_default();
    let host =
        format!("{} of {model}{memory}, Linux {}", counted(host.cpus as u64, "core"), host.kernel);
    let cluster = format!("{place}; {topics}");
    vec![("Cluster", cluster), ("Load", load), ("Producers", producer), ("Host", host)]
}

/// Describes a run's results other than latency, as labelled lines.
pub fn findings(run: &Run) -> Vec<(&'static str, String)> {
    let rate = |records, mib| format!("{} records/s, {} MiB/s", amount(records), amount(mib));
    let cost = |per_gib: Option<f64>| {
        format!("{} CPU seconds per GiB", per_gib.map_or("no".into(), amount))
    };
    let mut rows = vec![("Produced", rate(run.records_per_second, run.mib_per_second))];
    if run.settings.consumers > 0 {
        rows.push(("Consumed", rate(run.consumed_records_per_second, run.consumed_mib_per_second)));
    }
    rows.extend(run.backlog.map(|backlog| {
        let (seconds, speed) = (amount(backlog.drain_seconds), amount(backlog.mib_per_second));
        let size = show_size(backlog.bytes);
        ("Backlog", format!("{size} drained in {seconds} s, at {speed} MiB/s"))
    }));
    rows.extend(run.broker.as_ref().map(|broker| {
        let cores = amount(broker.cpu_seconds / run.measured_seconds);
        let (cost, memory) = (cost(broker.cpu_seconds_per_gib), amount(broker.peak_memory_mib));
        ("Broker", format!("{cost}, {cores} cores, {memory} MiB of memory"))
    }));
    let generator = &run.generator;
    let place = match generator.processes {
        1 => cpus(&generator.cpus),
        many => format!("the busiest of {many}"),
    };
    let (cost, busy) = (cost(generator.cpu_seconds_per_gib), generator.busy_share * 100.0);
    rows.push(("Generator", format!("{cost}, {busy:.0}% busy on {place}")));
    let tally = &run.tally;
    let counts = [
        (tally.acknowledged, "acknowledged", true),
        (tally.failed, "failed", false),
        (tally.lost, "lost", true),
        (tally.duplicated, "duplicated", true),
        (tally.reordered, "reordered", true),
        (tally.corrupt, "corrupt", false),
    ];
    let counts = counts.iter().filter(|(number, _, always)| *always || *number > 0);
    let counts: Vec<_> =
        counts.map(|(number, what, _)| format!("{} {what}", count(*number))).collect();
    rows.push(("Check", counts.join(", ")));
    rows.extend((!run.errors.is_empty()).then(|| ("Errors", errors(&run.errors))));
    rows
}

fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}

pub fn latencies(run: &Run) -> Table {
    let line = |name: &str, it: Latency| {
        let values = [it.p50, it.p90, it.p99, it.p99_9, it.p99_99, it.max].map(amount);
        [name.into()].into_iter().chain(values).collect()
    };
    let mut table = vec![row(["Latency, ms", "p50", "p90", "p99", "p99.9", "p99.99", "max"])];
    table.push(line("Produce", run.produce_latency_ms));
    table.extend(run.end_to_end_latency_ms.map(|latency| line("End to end", latency)));
    table
}

pub fn trials(run: &Run) -> Option<Table> {
    let search = run.search.as_ref()?;
    let verdict = format!("Within {} ms", search.p99_bound_ms);
    let mut table = vec![row(["Rate tried", "Records/s", "p99, ms", &verdict])];
    table.extend(search.trials.iter().map(|trial| {
        let verdict = match (trial.held, trial.generator_limited) {
            (true, _) => "yes",
            (false, false) => "no",
            (false, true) => "no, for the generator",
        };
        row([&count(trial.rate), &amount(trial.records_per_second), &amount(trial.p99_ms), verdict])
    }));
    Some(table)
}

/// The named settings that can differ between runs.
fn named_settings(run: &Run) -> Vec<(String, String)> {
    let settings = serde_json::to_value(&run.settings).ok();
    let settings = settings.as_ref().and_then(Value::as_object).into_iter().flatten();
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        _ => value.to_string().trim_end_matches(".0").into(),
    };
    let plain = settings.filter(|(_, value)| !value.is_object());
    let mut named_settings: Vec<_> =
        plain.map(|(name, value)| (name.clone(), text(value))).collect();
    named_settings.extend(run.settings.topic_config.clone());
    named_settings.extend(run.cluster.overrides.clone());
    named_settings.push(("brokers".into(), run.cluster.brokers.to_string()));
    named_settings.push(("threads".into(), run.generator.cpus.len().to_string()));
    named_settings
}

/// For each run, the settings in which it differs from the other runs, as `name=value`.
pub(crate) fn differences<'a>(runs: impl IntoIterator<Item = &'a Run>) -> Vec<String> {
    let all: Vec<_> = runs.into_iter().map(named_settings).collect();
    let describe = |named_settings: &Vec<(String, String)>| {
        let own = named_settings.iter().filter(|it| !all.iter().all(|others| others.contains(it)));
        let own = own.map(|(name, value)| match (name.as_str(), value.as_str()) {
            ("rate", "null") => "rate=max".into(),
            _ => format!("{name}={value}"),
        });
        own.collect::<Vec<_>>().join(" ")
    };
    all.iter().map(describe).collect()
}

pub fn labels(runs: &[Run]) -> Vec<String> {
    let label =
        |(number, own): (usize, String)| if own.is_empty() { format!("Run {number}") } else { own };
    (1..).zip(differences(runs)).map(label).collect()
}

/// A table with one row for each run.
pub fn overview(runs: &[Run]) -> Table {
    let head = [
        "",
        "Records/s",
        "MiB/s",
        "Produce p50",
        "p99",
        "End to end p50",
        "p99",
        "Broker s/GiB",
        "Lost",
        "Duplicated",
    ];
    let lines = runs.iter().zip(labels(runs)).map(|(run, label)| {
        let (produce, end_to_end) = (run.produce_latency_ms, run.end_to_end_latency_ms);
        let values =
            [run.records_per_second, run.mib_per_second, produce.p50, produce.p99].map(Some);
        let cost = run.broker.as_ref().and_then(|broker| broker.cpu_seconds_per_gib);
        let more = [end_to_end.map(|it| it.p50), end_to_end.map(|it| it.p99), cost];
        let values = values.into_iter().chain(more).map(|value| value.map_or("-".into(), amount));
        let damage = [run.tally.lost, run.tally.duplicated].map(count);
        [label].into_iter().chain(values).chain(damage).collect()
    });
    [row(head)].into_iter().chain(lines).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_figures_and_lists_of_cores_collapse() {
        let shown = [0.0, 0.0123, 0.9996, 9.996, 99.96, 1234567.8].map(amount);
        assert_eq!(shown, ["0", "0.012", "1.00", "10.0", "100", "1,234,568"]);
        assert_eq!(cpus(&[4, 0, 1, 2, 7, 8]), "CPU 0-2,4,7-8");
    }
}
