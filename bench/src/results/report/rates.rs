//! A report's charts of latency against rate.

use crate::page::{Axis, Chart, Line, Mark, Page, Stroke, Tile};
use crate::results::summary::{amount, count};
use crate::results::{Curve, Latency, Trial};

type Percentile = (&'static str, Stroke, fn(Latency) -> f64);

const PERCENTILES: [Percentile; 3] = [
    ("p99", Stroke::Solid, |it| it.p99),
    ("p50", Stroke::Dotted, |it| it.p50),
    ("p99.9", Stroke::Dashed, |it| it.p99_9),
];
/// With more curves than this, each percentile gets a chart of its own.
const MAX_CURVES_TOGETHER: usize = 2;
/// Rates that span more than this ratio get a logarithmic axis.
const WIDE_SPAN: u64 = 30;

pub(super) fn add_curves(page: &mut Page, curves: &[Curve]) {
    let rates = || curves.iter().flat_map(|curve| &curve.points).map(|point| point.rate);
    let Some((least, most)) = rates().min().zip(rates().max()) else { return };
    let axis = if most / WIDE_SPAN > least { Axis::logarithmic } else { Axis::linear };
    let x = axis("Rate, records/s");
    page.tiles(curves.iter().map(|curve| {
        let rate = count(curve.knee) + &or_beyond(curve);
        let of = if curve.name.is_empty() { String::new() } else { format!(" of {}", curve.name) };
        let p99 = amount(curve.knee_point().p99_ms);
        Tile::new(rate, format!("records/s at the knee{of}, with a p99 of {p99} ms"))
    }));
    let mut charts = Vec::new();
    for percentiles in PERCENTILES.chunks(if curves.len() > MAX_CURVES_TOGETHER { 1 } else { 3 }) {
        let chart = |kind, of| latency_chart(kind, of, curves, percentiles, &x);
        charts.push(chart("End-to-end", |point| point.end_to_end_latency_ms));
        charts.push(chart("Produce", |point| point.produce_latency_ms));
    }
    let chart = |title, unit, value: fn(&Trial) -> Option<f64>| {
        let lines = curves.iter().enumerate().map(|(colour, curve)| {
            line(if curve.name.is_empty() { unit } else { &curve.name }, colour, curve, value)
        });
        Chart::new(title, x.clone(), Axis::linear(unit), lines)
    };
    charts.push(chart("Throughput against rate", "Records/s", |it| Some(it.records_per_second)));
    charts.push(chart("Broker CPU against rate", "CPU s/GiB", |it| it.broker_cpu_seconds_per_gib));
    page.charts(charts);
    page.paragraph(
        "The knee is the rate with the most records a second for each millisecond of p99. Past it, \
         latency grows faster than throughput. Latency is in ms.",
    );
    curves.iter().for_each(|curve| page.table(&curve.table()));
}

fn or_beyond(curve: &Curve) -> String {
    curve.open_end().map(|side| format!(" or {side}")).unwrap_or_default()
}

fn line(name: &str, colour: usize, curve: &Curve, value: impl Fn(&Trial) -> Option<f64>) -> Line {
    Line::new(name, colour, curve.points.iter().filter_map(|it| Some((it.rate as f64, value(it)?))))
}

fn latency_chart(
    kind: &str,
    of: fn(&Trial) -> Option<Latency>,
    curves: &[Curve],
    percentiles: &[Percentile],
    x: &Axis,
) -> Chart {
    let (mut lines, mut marks) = (Vec::new(), Vec::new());
    for (colour, curve) in curves.iter().enumerate() {
        for (percentile, stroke, value) in percentiles {
            let name = format!("{} {percentile}", curve.name);
            lines.push(
                line(name.trim(), colour, curve, |it| of(it).map(value)).with_stroke(*stroke),
            );
        }
        let text = format!("knee{}", or_beyond(curve));
        let point = of(curve.knee_point()).map(|it| (curve.knee as f64, percentiles[0].2(it)));
        marks.extend(point.map(|point| Mark { text, colour, point }));
    }
    let title = format!("{kind} latency against rate");
    Chart { marks, ..Chart::new(&title, x.clone(), Axis::logarithmic("Latency, ms"), lines) }
}
