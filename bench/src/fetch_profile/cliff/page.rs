//! The cliff's figures as a table, and as one HTML page of charts against consumer lag.

use penstock_client::units::show_size;

use super::{CatchUp, Cliff};
use crate::fetch_profile::page::{machine, percent};
use crate::page::{Axis, Chart, Line, Page, Stroke, Tile, this_command};
use crate::results::MIB;
use crate::results::summary::{Table, amount};

type Figure = (&'static str, Stroke, fn(&CatchUp) -> Option<f64>);

fn protection(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}

pub fn table(cliff: &Cliff) -> Table {
    let headings = [
        "Lag",
        "Protection",
        "MiB/s",
        "Fetch p50 ms",
        "p99 ms",
        "Cache hits",
        "Device reads",
        "Tail p99 ms",
    ];
    let rows = cliff.points.iter().map(|it| {
        vec![
            show_size(it.lag_bytes),
            protection(it.backfill_protection).into(),
            amount(it.mib_per_second),
            amount(it.fetch_latency_ms.p50),
            amount(it.fetch_latency_ms.p99),
            percent(it.hit_rate),
            it.device_read_bytes.map_or("-".into(), show_size),
            amount(it.tail_latency_ms.p99),
        ]
    });
    [headings.map(String::from).into()].into_iter().chain(rows).collect()
}

pub fn page(cliff: &Cliff) -> String {
    let mut page = Page::new("Penstock fetches by lag", jiff::Timestamp::now().as_millisecond());
    page.command(&this_command());
    let protected = || cliff.points.iter().filter(|point| point.backfill_protection);
    let ends = [protected().next(), protected().skip(1).last()].into_iter().flatten();
    let speeds = ends.map(|it| {
        Tile::new(
            amount(it.mib_per_second),
            format!("MiB/s at a lag of {}", show_size(it.lag_bytes)),
        )
    });
    page.tiles([Tile::new(show_size(cliff.memory_bytes), "of memory")].into_iter().chain(speeds));
    let load = [
        ("Reader", "catches up from its lag, 1 MiB at a time".into()),
        ("Tail", format!("meanwhile, {} records of 1 KiB a second in another topic", cliff.rate)),
    ];
    page.facts(&[&machine(&cliff.host, &cliff.broker_cpus, &cliff.client_cpus), &load]);
    cliff.notes.iter().for_each(|text| page.note(text));
    let one = |title, y, value| chart(cliff, title, y, &[("", Stroke::Solid, value)]);
    let latency = || Axis::logarithmic("Latency, ms");
    page.charts([
        one("The reader's throughput", Axis::linear("MiB/s"), |it| Some(it.mib_per_second)),
        one("The reader's cache hits", Axis::linear("Hit ratio, %"), |it| {
            Some(it.hit_rate? * 100.0)
        }),
        chart(
            cliff,
            "The reader's fetches",
            latency(),
            &[
                (", p99", Stroke::Solid, |it| Some(it.fetch_latency_ms.p99)),
                (", p50", Stroke::Dotted, |it| Some(it.fetch_latency_ms.p50)),
            ],
        ),
        one("Device reads", Axis::linear("Read from the disk, MiB"), |it| {
            Some(it.device_read_bytes? as f64 / MIB)
        }),
        chart(
            cliff,
            "End to end at the tail",
            latency(),
            &[
                (", p99", Stroke::Solid, |it| Some(it.tail_latency_ms.p99)),
                (", p50", Stroke::Dotted, |it| Some(it.tail_latency_ms.p50)),
            ],
        ),
    ]);
    page.table(&table(cliff));
    page.finish()
}

fn chart(cliff: &Cliff, title: &str, y: Axis, figures: &[Figure]) -> Chart {
    let lag = |point: &CatchUp| point.lag_bytes as f64 / cliff.memory_bytes as f64;
    let lines = [true, false].into_iter().enumerate().flat_map(|(colour, is_on)| {
        figures.iter().map(move |(name, stroke, value)| {
            let points = cliff.points.iter().filter(|point| point.backfill_protection == is_on);
            let points = points.filter_map(|point| Some((lag(point), value(point)?)));
            let name = format!("Protection {}{name}", protection(is_on));
            Line::new(&name, colour, points).with_stroke(*stroke)
        })
    });
    let label =
        format!("Consumer lag, as a multiple of {} of memory", show_size(cliff.memory_bytes));
    let shade = Some((1.0, "Inside memory".into()));
    Chart { shade, ..Chart::new(title, Axis::logarithmic(&label), y, lines) }
}
