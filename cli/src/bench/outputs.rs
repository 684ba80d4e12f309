//! Where results go: the terminal, `--json` and `--report`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use penstock_bench::results::{self, Run, summary};

use crate::output::{columns, labelled, print};
use crate::report_file;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Outputs {
    /// Print the settings, the host and the results as one JSON document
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
        print(&if self.json { results::to_json(runs)? } else { text(runs) })?;
        if let Some(path) = &self.report {
            report_file::write(path, &results::report(runs)?)?;
        }
        ensure!(
            !runs.iter().any(Run::violated_guarantee),
            "records were lost, repeated, reordered or corrupted, which these settings rule out"
        );
        Ok(())
    }
}

fn text(runs: &[Run]) -> String {
    let mut parts = Vec::new();
    let shared = |row: &(&str, String)| runs.iter().all(|run| summary::setup(run).contains(row));
    let setup = runs.iter().take(1).flat_map(summary::setup).filter(shared);
    parts.push(labelled(setup));
    if let [run] = runs {
        parts.extend(summary::trials(run).as_deref().map(columns));
        parts.extend([labelled(summary::findings(run)), columns(&summary::latencies(run))]);
    } else {
        parts.push(format!("{}\nLatency is in ms.", columns(&summary::overview(runs))));
    }
    let mut notes: Vec<String> = Vec::new();
    for (run, label) in runs.iter().zip(summary::labels(runs)) {
        for note in &run.notes {
            let is_common = runs.iter().all(|other| other.notes.contains(note));
            let about = if is_common { String::new() } else { format!(" on {label}") };
            let line = format!("Note{about}: {}", note.text);
            notes.extend((!notes.contains(&line)).then_some(line));
        }
    }
    parts.push(notes.join("\n"));
    parts.join("\n\n")
}
