//! Sets results side by side, at each value of their sweeps. The field names are `--json` keys, and
//! never change.

use std::collections::BTreeSet;

use serde::Serialize;

use super::estimate::{Estimate, METRICS, Metric};
use super::sets::{self, Named, Set};
use super::summary::{Table, amount};
use super::{Curve, FORMAT_VERSION, Run, curves, rounded};

/// The topic settings that change what a run costs or promises, and that brokers may set differently.
const INHERITED: [&str; 5] =
    ["min.insync.replicas", "flush.messages", "flush.ms", "compression.type", "segment.bytes"];
/// The notes that have a remark of their own, or that nearly every run has with its own figures.
const UNQUOTED_NOTES: [&str; 6] =
    ["generator_limited", "throttled", "rate_not_held", "interrupted", "disk_not_tested", "merged"];

#[derive(Serialize)]
pub struct Comparison {
    format_version: u32,
    /// The names of the results. The others are compared with the first.
    pub results: Vec<String>,
    /// One for each value of the sweeps, or a single one without a sweep.
    pub points: Vec<Point>,
    pub curves: Vec<Curve>,
    pub remarks: Vec<String>,
}

#[derive(Serialize)]
pub struct Point {
    /// The values of the swept settings.
    pub(super) settings: Named,
    pub(super) metrics: Vec<Row>,
}

#[derive(Serialize)]
pub(super) struct Row {
    #[serde(skip)]
    pub name: &'static str,
    pub metric: &'static str,
    /// One for each result. `None` where the result has not measured this.
    pub figures: Vec<Option<Figure>>,
}

#[derive(Serialize)]
pub(super) struct Figure {
    pub value: f64,
    /// Half the width of the 95% confidence interval.
    margin: Option<f64>,
    runs: usize,
    /// The change from the first result, as a fraction.
    change: Option<f64>,
    verdict: Option<&'static str>,
}

pub fn compare(sets: &[Set]) -> Comparison {
    let swept = sets::swept(sets);
    let mut has_single_run = false;
    let point = |settings: Named| {
        let runs: Vec<_> = sets.iter().map(|set| set.at(&swept, &settings)).collect();
        has_single_run |= runs.iter().any(|runs| runs.len() == 1);
        Point { settings, metrics: METRICS.iter().filter_map(|it| row(it, &runs)).collect() }
    };
    let values = sets::combinations(sets.iter().flat_map(|set| &set.runs), &swept);
    let points = values.into_iter().map(point).collect();
    let mut remarks = vec!["± is the 95% confidence interval.".to_string()];
    if has_single_run {
        let text = "A single run's comes from its own timeline, and understates how runs differ. \
                    --runs 5 measures that.";
        remarks.push(text.into());
    }
    remarks.extend(remarks_on(sets, &swept));
    let results = sets.iter().map(|set| set.name.clone()).collect();
    Comparison { format_version: FORMAT_VERSION, results, points, curves: curves(sets), remarks }
}

fn row(metric: &Metric, runs: &[Vec<&Run>]) -> Option<Row> {
    let first = Estimate::of(metric, &runs[0]);
    let figure = |(index, runs): (usize, &Vec<&Run>)| {
        let (estimate, base) = (Estimate::of(metric, runs)?, first.filter(|_| index > 0));
        let change = base.map(|base| rounded(estimate.value / base.value - 1.0));
        Some(Figure {
            value: rounded(estimate.value),
            margin: estimate.margin().map(rounded),
            runs: runs.len(),
            change: change.filter(|change| change.is_finite()),
            verdict: base.map(|base| estimate.verdict(base, metric.more_is_better)),
        })
    };
    let figures: Vec<_> = runs.iter().enumerate().map(figure).collect();
    let has_any = figures.iter().any(Option::is_some);
    has_any.then_some(Row { name: metric.name, metric: metric.key, figures })
}

impl Comparison {
    /// A table for each point, with the swept settings in its first heading.
    pub fn tables(&self) -> impl Iterator<Item = Table> {
        self.points.iter().map(|point| {
            let mut head = vec![sets::describe(&point.settings)];
            for (index, name) in self.results.iter().enumerate() {
                head.push(name.clone());
                head.extend((index > 0).then(|| "Change".into()));
            }
            [head].into_iter().chain(point.metrics.iter().map(Row::cells)).collect()
        })
    }
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let mut cells = vec![self.name.to_string()];
        for (index, figure) in self.figures.iter().map(Option::as_ref).enumerate() {
            cells.push(figure.map_or("-".into(), |it| {
                format!("{} ± {}", amount(it.value), it.margin.map_or("?".into(), amount))
            }));
            let verdict = figure.and_then(|it| {
                let change = it.change.map(|change| format!("{:+.1}%, ", change * 100.0));
                Some(change.unwrap_or_default() + it.verdict?)
            });
            cells.extend((index > 0).then(|| verdict.unwrap_or("-".into())));
        }
        cells
    }
}

/// Says how the sets differ apart from their sweeps, and what makes a set's figures doubtful.
fn remarks_on(sets: &[Set], swept: &BTreeSet<String>) -> Vec<String> {
    // What one result has not recorded is not known to differ.
    let is_described = sets.iter().all(|set| set.runs[0].cluster.topic_settings.is_some());
    let fixed = |set: &Set| {
        let inherited = set.runs[0].cluster.topic_settings.clone().filter(|_| is_described);
        let inherited = inherited.unwrap_or_default();
        let inherited = inherited.into_iter().filter(|(key, _)| INHERITED.contains(&key.as_str()));
        let mut named: Named = inherited.chain(sets::all_values(&set.runs)).collect();
        named.retain(|name, value| !swept.contains(name) && value.parse() != Ok(i64::MAX));
        named
    };
    let fixed: Vec<_> = sets.iter().map(fixed).collect();
    let (varied, mut remarks) = (sets::varied(&fixed), Vec::new());
    for (Set { name, runs }, mut own) in sets.iter().zip(fixed) {
        own.retain(|name, _| varied.contains(name));
        remarks.extend((!own.is_empty()).then(|| format!("{name} has {}.", sets::describe(&own))));
        // Where in the sweep something holds. `None` if it holds for no run.
        let places = |holds: &dyn Fn(&Run) -> bool| {
            let found: Vec<_> = runs.iter().filter(|run| holds(run)).collect();
            let places = sets::combinations(found.iter().copied(), swept);
            let places = places.iter().map(sets::describe).collect::<Vec<_>>().join(", ");
            let is_everywhere = found.len() == runs.len() || places.is_empty();
            let places = if is_everywhere { String::new() } else { format!(" at {places}") };
            (!found.is_empty()).then_some(places)
        };
        let mut remark = |holds: &dyn Fn(&Run) -> bool, text: &str| {
            remarks.extend(places(holds).map(|places| format!("{name} {text}{places}.")));
        };
        remark(&|run| run.host.name != sets[0].runs[0].host.name, "comes from another host");
        remark(&|run| run.generator.was_limit, "was limited by the generator");
        remark(&|run| run.has_note("throttled"), "was throttled by a quota");
        remark(&|run| !run.kept_its_rate(), "did not hold its rate");
        remark(&|run| run.has_note("interrupted"), "was interrupted");
        remark(&|run| run.tally.is_damaged(), "has lost or damaged records");
        for note in runs.iter().flat_map(|run| &run.notes) {
            let has_it = |run: &Run| run.notes.contains(note);
            let is_common = sets.iter().flat_map(|set| &set.runs).all(has_it);
            let places = places(&has_it).unwrap_or_default();
            let text = format!("Note on {name}{places}: {}", note.text);
            if !is_common && !UNQUOTED_NOTES.contains(&&*note.code) && !remarks.contains(&text) {
                remarks.push(text);
            }
        }
    }
    remarks
}
