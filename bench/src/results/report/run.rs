//! One run's part of a report.

use anyhow::Result;

use crate::page::{Axis, Chart, Line, Page, Stroke, Tile};
use crate::results::latency::ms_at;
use crate::results::summary::{self, amount};
use crate::results::{LatencyHistogram, Point, Run};

const PERCENTILES: [&str; 6] = ["90", "99", "99.9", "99.99", "99.999", "99.9999"];

/// Charts latency by percentile. Each step to the right adds a nine, as far as the sample count
/// allows.
pub(crate) fn percentile_chart(title: &str, curves: &[(&str, &LatencyHistogram)]) -> Chart {
    let samples = curves.iter().map(|curve| curve.1.0.len()).max().unwrap_or(0);
    let nines = (samples.max(10).ilog10() as usize).min(PERCENTILES.len());
    let ticks = (1..=nines).map(|it| (it as f64, PERCENTILES[it - 1].into()));
    let x = Axis::linear("Percentile")
        .with_ticks([(2f64.log10(), "50".into())].into_iter().chain(ticks));
    let lines = curves.iter().enumerate().map(|(colour, (name, histogram))| {
        let steps = (0..=nines * 50).map(|step| step as f64 / 50.0);
        let points = steps.map(|nines| (nines, ms_at(&histogram.0, 1.0 - 10f64.powf(-nines))));
        Line::new(name, colour, points.filter(|_| !histogram.0.is_empty()))
    });
    Chart::new(title, x, Axis::logarithmic("Latency, ms"), lines)
}

pub(super) fn add_run(page: &mut Page, run: &Run) -> Result<()> {
    page.tiles(tiles(run));
    page.facts(&[&summary::setup(run), &summary::findings(run)]);
    run.notes.iter().for_each(|note| page.note(&note.text));
    summary::trials(run).iter().for_each(|trials| page.table(trials));
    page.table(&summary::latencies(run));
    let mut curves = vec![("Produce", &run.histograms.produce_us)];
    curves.extend(run.histograms.end_to_end_us.as_ref().map(|it| ("End to end", it)));
    let mut percentiles = percentile_chart("Latency by percentile", &curves);
    // The two lines mostly coincide, so the upper one is dashed.
    percentiles.lines.iter_mut().skip(1).for_each(|line| line.stroke = Stroke::Dashed);

    let is_consuming = run.settings.consumers > 0;
    let consumed = |it: &Point| is_consuming.then(|| run.mib(it.consumed_records_per_second));
    let rates = [
        line(run, "Produced", 0, |it| Some(run.mib(it.records_per_second))),
        line(run, "Consumed", 1, consumed).with_stroke(Stroke::Dashed),
    ];
    let latencies = [
        line(run, "Produce p50", 5, |it| Some(it.produce_latency_ms?.p50)),
        line(run, "End to end p50", 4, |it| Some(it.end_to_end_latency_ms?.p50))
            .with_stroke(Stroke::Dashed),
        line(run, "Produce p99", 0, |it| Some(it.produce_latency_ms?.p99)),
        line(run, "End to end p99", 1, |it| Some(it.end_to_end_latency_ms?.p99))
            .with_stroke(Stroke::Dashed),
    ];
    page.charts([
        percentiles,
        over_time(
            run,
            "Latency by when records were due",
            Axis::logarithmic("Latency, ms"),
            latencies,
        ),
        over_time(run, "Throughput over time", Axis::linear("MiB/s"), rates),
    ]);
    let all = serde_json::json!({ "settings": serde_json::to_value(&run.settings)?, "cluster": serde_json::to_value(&run.cluster)? });
    page.details("All settings", &format!("{all:#}"));
    Ok(())
}

fn tiles(run: &Run) -> impl Iterator<Item = Tile> {
    let figures = [
        (Some(run.records_per_second), "records/s"),
        (Some(run.mib_per_second), "MiB/s"),
        (Some(run.produce_latency_ms.p99), "ms, produce p99"),
        (run.end_to_end_latency_ms.map(|it| it.p99), "ms, end to end p99"),
        (run.broker.as_ref().and_then(|it| it.cpu_seconds_per_gib), "broker CPU s per GiB"),
    ];
    let is_intact = !run.tally.is_damaged();
    let verdict = Tile::new(if is_intact { "Intact" } else { "Damaged" }, "when read back");
    let figures = figures.into_iter().filter_map(|(it, unit)| Some(Tile::new(amount(it?), unit)));
    figures.chain([Tile { is_good: Some(is_intact), ..verdict }])
}

fn line(run: &Run, name: &str, colour: usize, value: impl Fn(&Point) -> Option<f64>) -> Line {
    let point = |it: &Point| Some((it.start_seconds + it.seconds / 2.0, value(it)?));
    Line::new(name, colour, run.timeline.iter().filter_map(point))
}

fn over_time(run: &Run, title: &str, y: Axis, lines: impl IntoIterator<Item = Line>) -> Chart {
    let warmup = run.settings.warmup_seconds;
    let shade = (warmup > 0.0).then(|| (warmup, "Warm-up".into()));
    Chart { shade, ..Chart::new(title, Axis::linear("Time, s"), y, lines) }
}
