//! `penstock drill`: shows what a fault costs, on a local cluster.

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use penstock_bench::drill::{DRILLS, Event, EventKind, Outcome, ScenarioResult, Update};
use penstock_bench::results::summary::{amount, count, errors};

use crate::output::{labelled, print, word};

#[derive(clap::Args)]
#[command(arg_required_else_help = true, after_help = catalogue())]
pub struct Args {
    /// The drill to run
    #[arg(hide_possible_values = true)]
    #[arg(value_parser = PossibleValuesParser::new(DRILLS.iter().map(|drill| drill.name)))]
    name: String,
    /// Print one JSON document, for scripts
    #[arg(long)]
    json: bool,
}

fn catalogue() -> String {
    let lines = DRILLS.iter().map(|drill| format!("\n  {:<18}{}", drill.name, drill.about));
    format!("Drills:{}", lines.collect::<String>())
}

pub fn run(args: Args) -> Result<()> {
    let drill = DRILLS.iter().find(|drill| drill.name == args.name).context("no such drill")?;
    penstock_host::catch_interrupts()?;
    if args.json {
        let outcome = drill.run(&std::env::temp_dir(), &mut |_| {})?;
        return print(&serde_json::to_string_pretty(&outcome)?);
    }
    print(&format!("{}.", drill.about))?;
    // A write error is ignored here, since the last print reports it.
    let outcome = drill.run(&std::env::temp_dir(), &mut |update| drop(print(&describe(update))))?;
    print(&remedy(&outcome))
}

fn describe(update: Update) -> String {
    match update {
        Update::ScenarioStarted(setup) => format!("\n{setup}\n\n{:>8}  Acknowledged", "Time"),
        Update::Event(Event { seconds, kind, text, acknowledged }) => {
            let kind = if matches!(kind, EventKind::State) { String::new() } else { word(kind) };
            format!("{seconds:>6.2} s  {:>12}  {kind:<6}  {text}", count(*acknowledged))
        }
        Update::ScenarioEnded(scenario) => format!("\n{}", counts(scenario)),
    }
}

fn counts(scenario: &ScenarioResult) -> String {
    labelled([
        ("Acknowledged", count(scenario.tally.acknowledged)),
        ("Lost", count(scenario.tally.lost)),
        ("Duplicated", count(scenario.tally.duplicated)),
        ("Reordered", count(scenario.tally.reordered)),
        ("Errors", errors(&scenario.errors)),
        ("Longest pause", format!("{} ms", amount(scenario.longest_pause_ms))),
    ])
}

fn remedy(outcome: &Outcome) -> String {
    let settings =
        outcome.recommended_settings.iter().map(|(key, value)| format!("  {key}={value}\n"));
    let (explanation, settings) = (&outcome.explanation, settings.collect::<String>());
    format!("\n{explanation}\n\nSettings that prevent the damage:\n{settings}")
}
