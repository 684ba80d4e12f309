//! The parts of a self-contained HTML page, which fetches no script, font or image.

use anyhow::Result;
use plotters::style::RGBColor;

use super::chart::{Axis, Chart, Line};
use super::latency::{LatencyHistogram, ms_at};
use super::summary::{Table, amount};

const STYLE: &str = include_str!("report.css");
pub const BLUE: RGBColor = RGBColor(0x00, 0x62, 0xb1);
pub const ORANGE: RGBColor = RGBColor(0xd5, 0x5e, 0x00);
const PERCENTILES: [&str; 7] = ["min", "p90", "p99", "p99.9", "p99.99", "p99.999", "p99.9999"];

pub fn page(title: &str, unix_ms: Option<i64>, body: &str) -> String {
    let time = unix_ms.and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
    let time = time.map(|time| time.strftime("%Y-%m-%d %H:%M UTC").to_string()).unwrap_or_default();
    format!(
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
         <link rel=\"icon\" href=\"data:,\"><title>{title}, {time}</title>\
         <style>\n{STYLE}</style></head>\n\
         <body><h1>{title} <small>{time}</small></h1>\n{body}</body></html>\n"
    )
}

pub fn note(text: &str) -> String {
    format!("<p class=\"note\">{}</p>\n", escape(text))
}

pub fn bars(title: &str, bars: &[(String, RGBColor, f64)]) -> String {
    let most = bars.iter().map(|bar| bar.2).fold(f64::MIN_POSITIVE, f64::max);
    let bars = bars.iter().map(|(name, RGBColor(r, g, b), value)| {
        let (name, width, value) = (escape(name), 88.0 * value / most, amount(*value));
        format!("<dt>{name}</dt><dd><i style=\"width:{width:.1}%;background:rgb({r},{g},{b})\"></i>{value}</dd>")
    });
    let bars: String = bars.collect();
    format!(
        "<figure><figcaption><b>{title}</b></figcaption><dl class=\"bars\">{bars}</dl></figure>\n"
    )
}

/// Charts latency by percentile. Each step to the right adds a nine, as far as the sample count
/// allows.
pub fn percentiles(curves: &[(&str, RGBColor, &LatencyHistogram)]) -> Chart {
    let samples = curves.iter().map(|curve| curve.2.0.len()).max().unwrap_or(0);
    let nines = (samples.max(10).ilog10() as usize).min(PERCENTILES.len() - 1);
    let mut ticks: Vec<_> = (0..=nines).map(|it| (it as f64, PERCENTILES[it].into())).collect();
    ticks.insert(1, (2f64.log10(), "p50".into()));
    let lines = curves.iter().map(|&(name, colour, histogram)| {
        let steps = (0..=nines * 50).map(|step| step as f64 / 50.0);
        let points = steps.map(|nines| (nines, ms_at(&histogram.0, 1.0 - 10f64.powf(-nines))));
        Line { name: name.into(), colour, points: points.collect() }
    });
    let x = Axis { ticks, end: nines as f64 };
    Chart { x, shaded: 0.0, is_logarithmic: true, is_paired: false, lines: lines.collect() }
}

pub fn figure(title: &str, chart: &Chart) -> Result<String> {
    let key = |Line { name, colour: RGBColor(r, g, b), .. }: &Line| {
        format!("<span><i style=\"background:rgb({r},{g},{b})\"></i>{}</span>", escape(name))
    };
    let mut legend: String = chart.lines.iter().map(key).collect();
    if chart.shaded > 0.0 {
        legend += "<span><i class=\"shade\"></i>Warm-up</span>";
    }
    let svg = chart.svg()?;
    Ok(format!("<figure><figcaption><b>{title}</b>{legend}</figcaption>{svg}</figure>\n"))
}

pub fn list(rows: &[(&str, String)]) -> String {
    let rows =
        rows.iter().map(|(label, text)| format!("<dt>{label}</dt><dd>{}</dd>", escape(text)));
    format!("<dl>{}</dl>", rows.collect::<String>())
}

pub fn table(table: &Table) -> String {
    let rows = table.iter().enumerate().map(|(index, row)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells = row.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell)));
        format!("<tr>{}</tr>", cells.collect::<String>())
    });
    format!("<table>{}</table>\n", rows.collect::<String>())
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
