//! One HTML page that needs nothing else: no script, font or image is fetched.

use anyhow::Result;
use plotters::style::RGBColor;

use super::chart::{Axis, Chart, Line};
use super::latency::{Encoded, ms_at};
use super::summary::{self, Table, amount};
use super::{Point, Run};

const STYLE: &str = include_str!("report.css");
const BLUE: RGBColor = RGBColor(0x00, 0x62, 0xb1);
const ORANGE: RGBColor = RGBColor(0xd5, 0x5e, 0x00);
const PALE_BLUE: RGBColor = RGBColor(0x8c, 0xc0, 0xe8);
const PALE_ORANGE: RGBColor = RGBColor(0xf2, 0xbb, 0x8a);
/// Okabe and Ito's, which most colour-blind readers can tell apart.
const PALETTE: [RGBColor; 7] = [
    BLUE,
    ORANGE,
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x00, 0x00, 0x00),
];
const PERCENTILES: [&str; 7] = ["min", "p90", "p99", "p99.9", "p99.99", "p99.999", "p99.9999"];

pub fn report(runs: &[Run]) -> Result<String> {
    let (labels, mut body) = (summary::labels(runs), String::new());
    if runs.len() > 1 {
        let curves = runs.iter().zip(&labels).zip(PALETTE.into_iter().cycle());
        let curves = curves
            .map(|((run, label), colour)| (label.as_str(), colour, &run.histograms.produce_us));
        body +=
            &format!("<h2>Overview, with latency in ms</h2>{}", table(&summary::overview(runs)));
        body += &figure(
            "Produce latency by percentile, ms",
            &percentiles(&curves.collect::<Vec<_>>()),
        )?;
    }
    for (run, label) in runs.iter().zip(&labels) {
        if runs.len() > 1 {
            body += &format!("<h2>{}</h2>", escape(label));
        }
        body += &section(run)?;
    }
    let started =
        runs.first().and_then(|run| jiff::Timestamp::from_millisecond(run.started_at_unix_ms).ok());
    let started =
        started.map(|time| time.strftime("%Y-%m-%d %H:%M UTC").to_string()).unwrap_or_default();
    Ok(format!(
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
         <link rel=\"icon\" href=\"data:,\"><title>Penstock benchmark, {started}</title>\
         <style>\n{STYLE}</style></head>\n\
         <body><h1>Penstock benchmark <small>{started}</small></h1>\n{body}</body></html>\n"
    ))
}

fn section(run: &Run) -> Result<String> {
    let mut html = tiles(run);
    html += &format!(
        "<div class=\"facts\">{}{}</div>\n",
        list(&summary::setup(run)),
        list(&summary::findings(run))
    );
    for note in &run.notes {
        html += &format!("<p class=\"note\">{}</p>\n", escape(&note.text));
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

/// Each step to the right is one more nine, as far as there are samples for.
fn percentiles(curves: &[(&str, RGBColor, &Encoded)]) -> Chart {
    let samples = curves.iter().map(|curve| curve.2.0.len()).max().unwrap_or(0);
    let nines = (samples.max(10).ilog10() as usize).min(PERCENTILES.len() - 1);
    let mut ticks: Vec<_> = (0..=nines).map(|it| (it as f64, PERCENTILES[it].into())).collect();
    ticks.insert(1, (2f64.log10(), "p50".into()));
    let lines = curves.iter().map(|&(name, colour, histogram)| {
        let steps = (0..=nines * 50).map(|step| step as f64 / 50.0);
        let points = steps.map(|nines| (nines, ms_at(&histogram.0, 1.0 - 10f64.powf(-nines))));
        Line { name: name.into(), colour, points: points.collect() }
    });
    Chart {
        x: Axis { ticks, end: nines as f64 },
        shaded: 0.0,
        is_logarithmic: true,
        is_paired: false,
        lines: lines.collect(),
    }
}

fn line(run: &Run, name: &str, colour: RGBColor, value: impl Fn(&Point) -> Option<f64>) -> Line {
    let points = run
        .timeline
        .iter()
        .filter_map(|it| Some((it.start_seconds + it.seconds / 2.0, value(it)?)));
    Line { name: name.into(), colour, points: points.collect() }
}

fn over_time(run: &Run, is_logarithmic: bool, mut lines: Vec<Line>) -> Chart {
    lines.retain(|line| !line.points.is_empty());
    let shaded = run.settings.warmup_seconds;
    Chart {
        x: Axis::linear(shaded + run.measured_seconds, 12.0, " s"),
        shaded,
        is_logarithmic,
        is_paired: run.settings.consumers > 0,
        lines,
    }
}

fn figure(title: &str, chart: &Chart) -> Result<String> {
    let key = |Line { name, colour: RGBColor(r, g, b), .. }: &Line| {
        format!("<span><i style=\"background:rgb({r},{g},{b})\"></i>{}</span>", escape(name))
    };
    let mut legend: String = chart.lines.iter().map(key).collect();
    if chart.shaded > 0.0 {
        legend += "<span><i class=\"shade\"></i>Warm-up</span>";
    }
    Ok(format!(
        "<figure><figcaption><b>{title}</b>{legend}</figcaption>{}</figure>\n",
        chart.svg()?
    ))
}

fn list(rows: &[(&str, String)]) -> String {
    let rows =
        rows.iter().map(|(label, text)| format!("<dt>{label}</dt><dd>{}</dd>", escape(text)));
    format!("<dl>{}</dl>", rows.collect::<String>())
}

fn table(table: &Table) -> String {
    let rows = table.iter().enumerate().map(|(index, row)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells = row.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell)));
        format!("<tr>{}</tr>", cells.collect::<String>())
    });
    format!("<table>{}</table>\n", rows.collect::<String>())
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
