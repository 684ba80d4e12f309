//! `penstock doctor`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use penstock_client::units::{counted, parse_duration};
use penstock_client::{Client, parse_address};
use penstock_core::Endpoint;
use penstock_tuning::cluster;
use penstock_tuning::report::{Finding, Note, Report, Severity};
use serde_json::{Value, json};

use crate::command_config::CommandConfig;
use crate::host::Target;
use crate::output::{Output, labelled, printable};

const WIDTH: usize = 100;
const FIX_LINES_SHOWN: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Also check the cluster of these brokers, separated by commas. Without this, no broker is
    /// contacted
    #[arg(short, long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = parse_address)]
    bootstrap_server: Vec<Endpoint>,
    #[command(flatten)]
    command_config: CommandConfig,
    /// How long to keep trying each request to the cluster
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    timeout: Duration,
    /// Warn of a transaction that has blocked read_committed consumers for this long
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_duration)]
    max_transaction_age: Duration,
    /// Exit with status 1 if there is a warning or a critical finding
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<()> {
    let mut report = args.target.host()?.examine();
    let bootstrap = &args.bootstrap_server;
    if !bootstrap.is_empty() {
        let (dialer, file) = (args.command_config.dialer()?, args.command_config.path());
        let mut client = Client::connect_with(bootstrap, dialer, args.timeout)
            .context("cannot reach a broker")?;
        let max_age = args.max_transaction_age;
        cluster::examine(&mut client, bootstrap, file.as_deref(), max_age, &mut report)?;
    }
    args.output.show(&text(&report, &args.target), &json(&report))?;
    ensure!(!args.check || report.is_ok(), "there are findings more severe than advice");
    Ok(())
}

fn text(report: &Report, target: &Target) -> String {
    let mut sections = Vec::new();
    for (heading, notes) in [("Passed", &report.passed), ("Not checked", &report.unchecked)] {
        if !notes.is_empty() {
            let rows = labelled(notes.iter().map(|note| (note.id, note.text.clone())));
            sections.push(format!("{heading}\n{}", textwrap::indent(&rows, "  ")));
        }
    }
    sections.extend(report.findings.iter().map(finding_text));
    let mut summary = format!(
        "{} critical, {}, {} advice; {} passed, {} not checked.",
        report.count(Severity::Critical),
        counted(report.count(Severity::Warning), "warning"),
        report.count(Severity::Advice),
        report.passed.len(),
        report.unchecked.len(),
    );
    let tunable = report.findings.iter().filter(|finding| !finding.changes.is_empty()).count();
    if tunable > 0 {
        let (command, findings) = (target.tune_command(None), counted(tunable, "finding"));
        summary += &format!("\n`{command}` shows the changes that fix {findings}.");
    }
    sections.push(summary);
    sections.join("\n\n")
}

fn finding_text(finding: &Finding) -> String {
    const HANGING: &str = "         ";
    let prose = |label, text: &str| {
        let options =
            textwrap::Options::new(WIDTH).initial_indent(label).subsequent_indent(HANGING);
        let whole_words =
            options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::fill(&printable(text), whole_words)
    };
    let mut fix: Vec<_> = finding.fix.iter().take(FIX_LINES_SHOWN).map(|l| printable(l)).collect();
    if finding.fix.len() > fix.len() {
        fix.push(format!("# and {} more, which --json lists", finding.fix.len() - fix.len()));
    }
    [
        format!("{}: {}", finding.severity.name().to_uppercase(), finding.id),
        prose("  Found  ", &finding.found),
        prose("  Why    ", finding.why),
        format!("  Fix    {}", fix.join(&format!("\n{HANGING}"))),
    ]
    .join("\n")
}

fn json(report: &Report) -> Value {
    let findings = report.findings.iter().map(|finding| {
        json!({
            "id": finding.id,
            "severity": finding.severity.name(),
            "found": finding.found,
            "why": finding.why,
            "fix": finding.fix.join("\n"),
            "tunable": !finding.changes.is_empty(),
        })
    });
    let notes = |notes: &[Note], field: &str| {
        Value::from_iter(notes.iter().map(|note| json!({ "id": note.id, field: note.text })))
    };
    json!({
        "ok": report.is_ok(),
        "findings": Value::from_iter(findings),
        "passed": notes(&report.passed, "found"),
        "unchecked": notes(&report.unchecked, "reason"),
    })
}
