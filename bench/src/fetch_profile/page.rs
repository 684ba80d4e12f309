//! A profile's figures as tables, and as one HTML page of charts.

use penstock_client::units::show_size;

use super::{Profile, Reads, Tail};
use crate::Host;
use crate::page::{Page, this_command};
use crate::results::percentile_chart;
use crate::results::summary::{Table, amount};

pub(super) fn percent(rate: Option<f64>) -> String {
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

pub(super) fn machine(
    host: &Host,
    broker: &[usize],
    clients: &[usize],
) -> [(&'static str, String); 2] {
    let model = host.cpu_model.as_deref().unwrap_or(&host.name);
    [
        ("Host", format!("{model}, Linux {}", host.kernel)),
        ("Cores", format!("broker {broker:?}, clients {clients:?}")),
    ]
}

pub fn page(profile: &Profile) -> String {
    let bars = |value: fn(&Reads) -> f64| {
        let bars = profile.reads.iter().map(|reads| {
            let colour = usize::from(reads.cache != "hot");
            (format!("{}, {}", reads.send_path, reads.cache), colour, value(reads))
        });
        bars.collect::<Vec<_>>()
    };
    let curves = Vec::from_iter(
        profile.tail.iter().map(|tail| (title(tail), &tail.end_to_end_histogram_us)),
    );
    let Profile { host, broker_cpus, client_cpus, rate, duration_seconds, .. } = profile;
    let mut page = Page::new("Penstock fetch profile", jiff::Timestamp::now().as_millisecond());
    page.command(&this_command());
    page.facts(&[
        &machine(host, broker_cpus, client_cpus),
        &[
            ("Backlog", format!("{}, read 1 MiB at a time", show_size(profile.size_bytes))),
            ("Tail", format!("{rate} records of 1 KiB a second, for {duration_seconds} s")),
        ],
    ]);
    profile.notes.iter().for_each(|text| page.note(text));
    page.heading("Hot against cold, by send path");
    page.bars([
        ("Throughput, MiB/s", bars(|reads| reads.mib_per_second)),
        ("Broker CPU seconds per GiB", bars(|reads| reads.broker_cpu_seconds_per_gib)),
    ]);
    page.table(&read_table(profile));
    page.heading("The tail, with and without a backfill");
    page.charts([percentile_chart("End-to-end latency by percentile", &curves)]);
    page.table(&tail_table(profile));
    page.finish()
}
