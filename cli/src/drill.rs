//! `penstock drill`: shows what a fault costs, on a local cluster.

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use penstock_bench::drill::{ActResult, DRILLS, Event, EventKind, News, Outcome};
use penstock_bench::results::summary::{amount, count, errors};

use crate::output::{labelled, print};

#[derive(clap::Args)]
#[command(arg_required_else_help = true, after_help = catalogue())]
pub struct Args {
    /// Which fault, under which settings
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
    // Output that fails here fails again at the end.
    let outcome = drill.run(&std::env::temp_dir(), &mut |news| drop(print(&tell(news))))?;
    print(&remedy(&outcome))
}

fn tell(news: News) -> String {
    match news {
        News::ActBegins(setup) => format!("\n{setup}\n\n{:>8}  Acknowledged", "Time"),
        News::Event(Event { seconds, kind, text, acknowledged }) => {
            let kind = match kind {
                EventKind::Fault => "fault",
                EventKind::Repair => "repair",
                EventKind::Error => "error",
                EventKind::State => "",
            };
            format!("{seconds:>6.2} s  {:>12}  {kind:<6}  {text}", count(*acknowledged))
        }
        News::ActEnded(act) => format!("\n{}", counts(act)),
    }
}

fn counts(act: &ActResult) -> String {
    labelled([
        ("Acknowledged", count(act.tally.acknowledged)),
        ("Lost", count(act.tally.lost)),
        ("Duplicated", count(act.tally.duplicated)),
        ("Reordered", count(act.tally.reordered)),
        ("Errors", errors(&act.errors)),
        ("Longest pause", format!("{} ms", amount(act.longest_pause_ms))),
    ])
}

fn remedy(outcome: &Outcome) -> String {
    let settings =
        outcome.recommended_settings.iter().map(|(key, value)| format!("  {key}={value}\n"));
    format!(
        "\n{}\n\nSettings that prevent the damage:\n{}",
        outcome.explanation,
        settings.collect::<String>()
    )
}
