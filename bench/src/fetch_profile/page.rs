//! A profile's figures as tables, and as one HTML page of charts.

use anyhow::Result;
use penstock_client::units::show_size;

use super::{Profile, Reads, Tail};
use crate::results::html::{self, BLUE, ORANGE};
use crate::results::summary::{Table, amount};

fn percent(rate: Option<f64>) -> String {
    rate.map_or("-".into(), |rate| format!("{:.1}%", (rate * 1e3).floor() / 10.0))
}

fn title(tail: &Tail) -> &'static str {
    if tail.with_backfill { "With a backfill" } else { "Quiet" }
}

pub fn read_table(profile: &Profile) -> Table {
    let headings = ["Reads", "MiB/s", "CPU s/GiB", "p50 ms", "p99 ms", "Cache hits"];
    let rows = profile.reads.iter().map(|reads| {
        let Reads { mib_per_second, broker_cpu_seconds_per_gib: cpu, latency_ms, .. } = *reads;
        let figures = [mib_per_second, cpu, latency_ms.p50, latency_ms.p99].map(amount);
        let name = format!("{}, {}", reads.send_path, reads.cache);
        [&[name][..], &figures, &[percent(reads.hit_rate)]].concat()
    });
    [headings.map(String::from).into()].into_iter().chain(rows).collect()
}

pub fn tail_table(profile: &Profile) -> Table {
    let headings =
        ["Tail, end to end", "p50 ms", "p99 ms", "p99.9 ms", "Cache hits", "Backfill MiB/s"];
    let rows = profile.tail.iter().map(|tail| {
        let latency = tail.end_to_end_latency_ms;
        let figures = [latency.p50, latency.p99, latency.p99_9].map(amount);
        let backfill = tail.backfill_mib_per_second.map_or("-".into(), amount);
        [&[title(tail).into()][..], &figures, &[percent(tail.hit_rate), backfill]].concat()
    });
    [headings.map(String::from).into()].into_iter().chain(rows).collect()
}

pub fn page(profile: &Profile) -> Result<String> {
    let bars = |title: &str, value: fn(&Reads) -> f64| {
        let bars = profile.reads.iter().map(|reads| {
            let colour = if reads.cache == "hot" { BLUE } else { ORANGE };
            (format!("{}, {}", reads.send_path, reads.cache), colour, value(reads))
        });
        html::bars(title, &bars.collect::<Vec<_>>())
    };
    let curves = profile.tail.iter().zip([BLUE, ORANGE]);
    let curves: Vec<_> =
        curves.map(|(tail, colour)| (title(tail), colour, &tail.end_to_end_histogram_us)).collect();
    let Profile { host, broker_cpus, client_cpus, rate, duration_seconds, .. } = profile;
    let model = host.cpu_model.as_deref().unwrap_or(&host.name);
    let body = [
        html::list(&[
            ("Host", format!("{model}, Linux {}", host.kernel)),
            ("Cores", format!("broker {broker_cpus:?}, clients {client_cpus:?}")),
            ("Backlog", format!("{}, read 1 MiB at a time", show_size(profile.size_bytes))),
            ("Tail", format!("{rate} records of 1 KiB a second, for {duration_seconds} s")),
        ]),
        profile.notes.iter().map(|text| html::note(text)).collect(),
        "<h2>Hot against cold, by send path</h2>".into(),
        bars("Throughput, MiB/s", |reads| reads.mib_per_second),
        bars("Broker CPU seconds per GiB", |reads| reads.broker_cpu_seconds_per_gib),
        html::table(&read_table(profile)),
        "<h2>The tail, with and without a backfill</h2>".into(),
        html::figure("End-to-end latency by percentile, ms", &html::percentiles(&curves))?,
        html::table(&tail_table(profile)),
    ];
    let now = jiff::Timestamp::now().as_millisecond();
    Ok(html::page("Penstock fetch profile", Some(now), &body.concat()))
}
