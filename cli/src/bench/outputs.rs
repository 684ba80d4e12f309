//! Where results go: the terminal, `--json` and `--report`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use penstock_bench::results::compare::{Comparison, compare};
use penstock_bench::results::{self, Curve, Run, Set, summary};

use crate::output::{columns, labelled, print};
use crate::report_file;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Outputs {
    /// Print the results as one JSON document
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page of charts
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

impl Outputs {
    pub fn check(&self) -> Result<()> {
        self.report.as_deref().map_or(Ok(()), report_file::check)
    }

    /// Prints and writes the results. Then fails if any run found damage that its settings rule
    /// out.
    pub fn deliver(&self, runs: &[Run]) -> Result<()> {
        let sets = Set::split(None, runs);
        self.show(&if self.json { results::to_json(runs)? } else { text(runs, &sets) }, &sets)?;
        ensure!(
            !runs.iter().any(Run::violated_guarantee),
            "records were lost, repeated, reordered or corrupted, which these settings rule out"
        );
        Ok(())
    }

    pub fn compare(&self, sets: &[Set]) -> Result<()> {
        let comparison = compare(sets);
        let json = || serde_json::to_string_pretty(&comparison);
        self.show(&if self.json { json()? } else { comparison_text(&comparison) }, sets)
    }

    /// The report is written even if the reader of the standard output has gone, as after Ctrl-C.
    fn show(&self, text: &str, sets: &[Set]) -> Result<()> {
        let write = |path: &PathBuf| report_file::write(path, &results::report(sets)?);
        let written = self.report.iter().try_for_each(write);
        print(text).and(written)
    }
}

fn knees(curves: &[Curve]) -> String {
    curves.iter().map(Curve::knee_text).collect::<Vec<_>>().join("\n")
}

fn paragraphs(mut parts: Vec<String>) -> String {
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

fn comparison_text(comparison: &Comparison) -> String {
    let tables = comparison.tables().map(|table| columns(&table));
    paragraphs(tables.chain([knees(&comparison.curves), comparison.remarks.join("\n")]).collect())
}

fn text(runs: &[Run], sets: &[Set]) -> String {
    let mut parts = Vec::new();
    let shared = |row: &(&str, String)| runs.iter().all(|run| summary::setup(run).contains(row));
    let setup = runs.iter().take(1).flat_map(summary::setup).filter(shared);
    parts.push(labelled(setup));
    if let [run] = runs {
        parts.extend(summary::trials(run).as_deref().map(columns));
        parts.extend([labelled(summary::findings(run)), columns(&summary::latencies(run))]);
    } else if sets.len() == 1 {
        parts.push(format!("{}\nLatency is in ms.", columns(&summary::overview(runs))));
    }
    let is_comparison = sets.len() > 1;
    parts.push(if is_comparison {
        comparison_text(&compare(sets))
    } else {
        knees(&results::curves(sets))
    });
    let mut notes: Vec<String> = Vec::new();
    for (run, label) in runs.iter().zip(summary::labels(runs)) {
        for note in &run.notes {
            let is_common = runs.iter().all(|other| other.notes.contains(note));
            let about = if is_common { String::new() } else { format!(" on {label}") };
            let line = format!("Note{about}: {}", note.text);
            // A comparison's remarks already say which runs are doubtful.
            let is_wanted = is_common || !is_comparison;
            notes.extend((is_wanted && !notes.contains(&line)).then_some(line));
        }
    }
    parts.push(notes.join("\n"));
    paragraphs(parts)
}
