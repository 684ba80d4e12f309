//! The page of `bench --report` and `bench compare --report`.

mod rates;
mod run;

use anyhow::Result;
use penstock_client::units::show_size;

use super::compare::{Comparison, Point, compare};
use super::{LatencyHistogram, Run, Set, summary};
use crate::page::{Axis, Chart, Line, Page, this_command};
pub(crate) use run::percentile_chart;

/// The metrics that get a chart, by their keys.
const CHARTED: [&str; 4] =
    ["mib_per_second", "broker_cpu_seconds_per_gib", "produce_p99_ms", "end_to_end_p99_ms"];

pub fn report(sets: &[Set]) -> Result<String> {
    let runs: Vec<_> = sets.iter().flat_map(|set| &set.runs).collect();
    let started = runs.iter().map(|run| run.started_at_unix_ms).min().unwrap_or(0);
    let title = if sets.len() > 1 { "Penstock comparison" } else { "Penstock benchmark" };
    let mut page = Page::new(title, started);
    // The last is the `compare` or `merge` that makes this page, if the runs were saved ones.
    let commands = runs.iter().filter_map(|run| run.command.clone()).chain([this_command()]);
    let mut commands: Vec<_> = commands.collect();
    commands.dedup();
    commands.iter().for_each(|command| page.command(command));

    let comparison = compare(sets);
    rates::add_curves(&mut page, &comparison.curves);
    if let [run] = runs[..] {
        if run.search.is_some() {
            page.heading("The fastest run that held");
        }
        run::add_run(&mut page, run)?;
        return Ok(page.finish());
    }
    match &comparison.points[..] {
        [point] => add_side_by_side(&mut page, sets, point),
        points if points.iter().all(|it| it.settings.keys().eq(["rate"])) => {}
        _ => add_sweep(&mut page, &comparison),
    }
    if sets.len() > 1 {
        page.heading("Each figure, against the first result");
        comparison.tables().for_each(|table| page.table(&table));
        comparison.remarks.iter().for_each(|text| page.note(text));
    }
    for set in sets {
        page.heading(&format!("The runs{}{}", if sets.len() > 1 { " of " } else { "" }, set.name));
        page.table(&summary::overview(&set.runs));
        page.paragraph("Latency is in ms.");
        for (run, label) in set.runs.iter().zip(summary::labels(&set.runs)) {
            let codes = run.notes.iter().map(|note| note.code.replace('_', " "));
            let codes = codes.reduce(|a, b| format!("{a}, {b}")).map(|it| format!(" ({it})"));
            page.fold(&(label + &codes.unwrap_or_default()), |page| run::add_run(page, run))?;
        }
    }
    Ok(page.finish())
}

/// Draws results without a sweep as bars, and overlays their latencies.
fn add_side_by_side(page: &mut Page, sets: &[Set], point: &Point) {
    let charted =
        point.metrics.iter().filter(|row| sets.len() > 1 && CHARTED.contains(&row.metric));
    page.bars(charted.map(|row| {
        let figures = sets.iter().zip(&row.figures).enumerate();
        let bars = figures
            .filter_map(|(colour, (set, it))| Some((set.name.clone(), colour, it.as_ref()?.value)));
        (row.name, bars.collect())
    }));
    let chart = |title, of: fn(&Run) -> Option<&LatencyHistogram>| {
        let sum = |set: &Set| LatencyHistogram::sum(set.runs.iter().filter_map(of));
        let sums: Vec<_> = sets.iter().map(sum).collect();
        let name = |name| if sets.len() > 1 { name } else { "All runs" };
        let curves = sets.iter().map(|set| name(&set.name)).zip(&sums);
        percentile_chart(title, &Vec::from_iter(curves))
    };
    page.charts([
        chart("Produce latency by percentile", |run| Some(&run.histograms.produce_us)),
        chart("End-to-end latency by percentile", |run| run.histograms.end_to_end_us.as_ref()),
    ]);
}

/// Draws each metric against the sweep's values, with a line for each result.
fn add_sweep(page: &mut Page, comparison: &Comparison) {
    let Comparison { points, results, .. } = comparison;
    let shown = |(name, value): (&String, &String)| match value.parse() {
        Ok(bytes) if name.ends_with("bytes") => show_size(bytes),
        _ => value.clone(),
    };
    let ticks = points.iter().enumerate().map(|(index, point)| {
        (index as f64, point.settings.iter().map(shown).collect::<Vec<_>>().join(", "))
    });
    let names = points.iter().flat_map(|point| point.settings.keys().map(String::as_str));
    let names = Vec::from_iter(std::collections::BTreeSet::from_iter(names)).join(", ");
    let x = Axis::linear(&names).with_ticks(ticks);
    let chart = |key: &str| {
        let rows = || points.iter().map(|it| it.metrics.iter().find(|row| row.metric == key));
        let name = rows().flatten().next()?.name;
        let lines = results.iter().enumerate().map(|(result, label)| {
            let point = |(index, row): (usize, Option<&super::compare::Row>)| {
                Some((index as f64, row?.figures[result].as_ref()?.value))
            };
            let label = if label.is_empty() { name } else { label };
            Line::new(label, result, rows().enumerate().filter_map(point))
        });
        let y = if key.ends_with("_ms") { Axis::logarithmic(name) } else { Axis::linear(name) };
        Some(Chart::new(&format!("{name}, by {names}"), x.clone(), y, lines))
    };
    page.charts(CHARTED.into_iter().filter_map(chart));
}
