//! Describes runs in words and rounded numbers, for both the terminal and the HTML report.

use std::collections::BTreeSet;

use penstock_client::units::show_size;

use super::sets::differences;
use super::{ErrorSeen, Latency, Run};
pub use crate::figures::{Table, amount, count, counted};

pub fn errors(errors: &[ErrorSeen]) -> String {
    let each = errors.iter().map(|error| format!("{} ({})", error.name, count(error.count)));
    each.reduce(|left, right| format!("{left}, {right}")).unwrap_or("none".into())
}

fn cpus(cpus: &[usize]) -> String {
    let mut cpus = cpus.to_vec();
    cpus.sort_unstable();
    let runs = cpus.chunk_by(|a, b| b - a == 1).map(|run| match run {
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
    let guarantee = match settings.transaction_interval_ms {
        Some(ms) => format!("a transaction every {ms} ms"),
        None => if settings.idempotence { "idempotent" } else { "not idempotent" }.into(),
    };
    let producer = format!(
        "acks={}, {guarantee}, batches of {}, linger {} ms, codec {}",
        settings.acks,
        show_size(settings.batch_bytes as u64),
        settings.linger_ms,
        format!("{:?}", settings.codec).to_lowercase()
    );
    let model = host.cpu_model.as_deref().unwrap_or("an unnamed CPU");
    let memory =
        host.memory_bytes.map(|bytes| format!(", {}", show_size(bytes))).unwrap_or_default();
    let host =
        format!("{} of {model}{memory}, Linux {}", counted(host.cpus as u64, "core"), host.kernel);
    let rows = [
        ("Cluster", Some(format!("{place}; {topics}"))),
        (
            "Security",
            cluster.security.as_ref().filter(|_| !cluster.is_own).map(|it| it.to_string()),
        ),
        ("Durability", durability(run)),
        ("Load", Some(load)),
        ("Producers", Some(producer)),
        ("Consumers", consumers(run)),
        ("Host", Some(host)),
    ];
    rows.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
}

/// The topic settings that decide what an acknowledgement promises.
fn durability(run: &Run) -> Option<String> {
    let settings = run.cluster.topic_settings.as_ref()?;
    let set = ["min.insync.replicas", "flush.messages", "flush.ms"].into_iter().filter_map(|key| {
        let value = settings.get(key).filter(|value| value.parse() != Ok(i64::MAX))?;
        Some(format!("{key}={value}"))
    });
    set.reduce(|left, right| format!("{left}, {right}"))
}

fn consumers(run: &Run) -> Option<String> {
    let settings = &run.settings;
    let group = settings.group_protocol.zip(settings.commit_interval_ms).map(|(protocol, ms)| {
        let protocol = format!("{protocol:?}").to_lowercase();
        format!("in groups by the {protocol} protocol, a commit every {ms} ms")
    });
    let group = group.or(settings.is_share().then(|| "in share groups".into()));
    let isolation = settings.transaction_interval_ms.map(|_| "read_committed".to_string());
    group.into_iter().chain(isolation).reduce(|left, right| format!("{left}, {right}"))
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
    let commits = [(run.transactions, "transaction"), (run.offset_commits, "offset commit")];
    let commits = commits.into_iter().filter_map(|(number, noun)| Some(counted(number?, noun)));
    rows.extend(commits.reduce(|a, b| format!("{a}, {b}")).map(|text| ("Committed", text)));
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

pub(super) fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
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

/// A name for each run: its set-up, and the settings in which it differs from that set-up's others.
pub fn labels(runs: &[Run]) -> Vec<String> {
    let mut labels = vec![String::new(); runs.len()];
    for setup in BTreeSet::from_iter(runs.iter().map(|run| &run.setup)) {
        let own = || runs.iter().enumerate().filter(|(_, run)| run.setup == *setup);
        let differences = differences(own().map(|(_, run)| run));
        for (((index, _), text), number) in own().zip(differences).zip(1..) {
            let text = if text.is_empty() { format!("Run {number}") } else { text };
            labels[index] = setup.as_ref().map_or(text.clone(), |setup| format!("{setup}, {text}"));
        }
    }
    labels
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
    fn lists_of_cores_collapse() {
        assert_eq!(cpus(&[4, 0, 1, 2, 7, 8]), "CPU 0-2,4,7-8");
        assert!(cpus(&[usize::MAX; 2]).contains(','));
    }
}
