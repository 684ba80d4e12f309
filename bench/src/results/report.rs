//! The page of `bench --report`.

use anyhow::Result;
use plotters::style::RGBColor;

use super::chart::{Axis, Chart, Line};
use super::html::{self, BLUE, ORANGE, escape, figure, list, percentiles, table};
use super::summary::{self, amount};
use super::{Point, Run};

const PALE_BLUE: RGBColor = RGBColor(0x8c, 0xc0, 0xe8);
const PALE_ORANGE: RGBColor = RGBColor(0xf2, 0xbb, 0x8a);
/// Okabe and Ito's palette, whose colours most colour-blind readers can tell apart.
const PALETTE: [RGBColor; 7] = [
    BLUE,
    ORANGE,
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x00, 0x00, 0x00),
];

pub fn report(runs: &[Run]) -> Result<String> {
    let (labels, mut body) = (summary::labels(runs), String::new());
    if runs.len() > 1 {
        let curves = runs.iter().zip(&labels).zip(PALETTE.into_iter().cycle());
        let curves: Vec<_> = curves
            .map(|((run, label), colour)| (label.as_str(), colour, &run.histograms.produce_us))
            .collect();
        body += "<h2>Overview, with latency in ms</h2>";
        body += &table(&summary::overview(runs));
        body += &figure("Produce latency by percentile, ms", &percentiles(&curves))?;
    }
    for (run, label) in runs.iter().zip(&labels) {
        if runs.len() > 1 {
            body += &format!("<h2>{}</h2>", escape(label));
        }
        body += &section(run)?;
    }
    Ok(html::page("Penstock benchmark", runs.first().map(|run| run.started_at_unix_ms), &body))
}

fn section(run: &Run) -> Result<String> {
    let mut html = tiles(run);
    let (setup, findings) = (list(&summary::setup(run)), list(&summary::findings(run)));
    html += &format!("<div class=\"facts\">{setup}{findings}</div>\n");
    for note in &run.notes {
        html += &html::note(&note.text);
    }
    html += &summary::trials(run).map(|trials| table(&trials)).unwrap_or_default();
    html += &table(&summary::latencies(run));
    let mut curves = vec![("Produce", BLUE, &run.histograms.produce_us)];
    curves.extend(run.histograms.end_to_end_us.as_ref().map(|it| ("End to end", ORANGE, it)));
    let is_consuming = run.settings.consumers > 0;
    let curves = Chart { is_paired: is_consuming, ..percentiles(&curves) };
    html += &figure("Latency by percentile, ms", &curves)?;

    let mut rates = vec![line(run, "Produced", BLUE, |it| Some(run.mib(it.records_per_second)))];
    rates.push(line(run, "Consumed", ORANGE, |it| {
        is_consuming.then(|| run.mib(it.consumed_records_per_second))
    }));
    html += &figure("Throughput over time, MiB/s", &over_time(run, false, rates))?;
    let latencies = vec![
        line(run, "Produce p50", PALE_BLUE, |it| Some(it.produce_latency_ms?.p50)),
        line(run, "End to end p50", PALE_ORANGE, |it| Some(it.end_to_end_latency_ms?.p50)),
        line(run, "Produce p99", BLUE, |it| Some(it.produce_latency_ms?.p99)),
        line(run, "End to end p99", ORANGE, |it| Some(it.end_to_end_latency_ms?.p99)),
    ];
    html += &figure("Latency by when records were due, ms", &over_time(run, true, latencies))?;
    let settings = escape(&serde_json::to_string_pretty(&run.settings)?);
    Ok(html + &format!("<details><summary>All settings</summary><pre>{settings}</pre></details>\n"))
}

fn tiles(run: &Run) -> String {
    let tiles = [
        (Some(run.records_per_second), "records/s"),
        (Some(run.mib_per_second), "MiB/s"),
        (Some(run.produce_latency_ms.p99), "ms, produce p99"),
        (run.end_to_end_latency_ms.map(|it| it.p99), "ms, end to end p99"),
        (run.broker.as_ref().and_then(|it| it.cpu_seconds_per_gib), "broker CPU s per GiB"),
    ];
    let tile = |(value, unit): (Option<f64>, _)| {
        Some(format!("<div><b>{}</b>{unit}</div>", amount(value?)))
    };
    let (class, verdict) =
        if run.tally.is_damaged() { ("bad", "Damaged") } else { ("good", "Intact") };
    let tiles: String = tiles.into_iter().filter_map(tile).collect();
    format!(
        "<div class=\"tiles\">{tiles}<div class=\"{class}\"><b>{verdict}</b>when read back</div></div>\n"
    )
}

fn line(run: &Run, name: &str, colour: RGBColor, value: impl Fn(&Point) -> Option<f64>) -> Line {
    let point = |it: &Point| Some((it.start_seconds + it.seconds / 2.0, value(it)?));
    Line { name: name.into(), colour, points: run.timeline.iter().filter_map(point).collect() }
}

fn over_time(run: &Run, is_logarithmic: bool, mut lines: Vec<Line>) -> Chart {
    lines.retain(|line| !line.points.is_empty());
    let shaded = run.settings.warmup_seconds;
    let x = Axis::linear(shaded + run.measured_seconds, 12.0, " s");
    Chart { x, shaded, is_logarithmic, is_paired: run.settings.consumers > 0, lines }
}
