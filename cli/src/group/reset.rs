//! `penstock group reset`.

use anyhow::{Context, Result, bail};
use clap::ArgGroup;
use penstock_client::groups::{Reset, Target};
use penstock_client::units::counted;
use penstock_client::{Client, Position};
use penstock_core::Offset;
use serde_json::json;

use crate::confirmation::PlanFlags;
use crate::consume::parse_time_position;
use crate::output::{Output, cells, or_dash, table};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub struct Args {
    name: String,
    /// Reset to earliest, latest or an offset
    #[arg(long, group = "target", value_name = "OFFSET", value_parser = parse_target)]
    to: Option<Target>,
    /// Reset to a time: 2h (ago), 2025-01-31T08:00 (local), 2025-01-31T08:00Z, or epoch
    /// milliseconds
    #[arg(long, group = "target", value_name = "TIME", value_parser = parse_time_position)]
    to_time: Option<Position>,
    /// Move forwards by this many offsets, or backwards if negative
    #[arg(long, group = "target", value_name = "N", allow_hyphen_values = true)]
    #[arg(value_parser = crate::numbers::signed_count)]
    shift: Option<i64>,
    /// Only these topics, separated by commas [default: all that the group has offsets for]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    topic: Vec<String>,
    /// Only these partitions of the topics, separated by commas
    #[arg(short, long, value_name = "N", value_delimiter = ',', requires = "topic")]
    partition: Vec<i32>,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

fn parse_target(text: &str) -> Result<Target> {
    Ok(match (text, text.parse()) {
        ("earliest", _) => Target::At(Position::Earliest),
        ("latest", _) => Target::At(Position::Latest),
        (_, Ok(offset @ 0..)) => Target::Offset(Offset(offset)),
        _ => bail!("expected earliest, latest or an offset"),
    })
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { name, to, to_time, shift, topic, partition, plan_flags } = args;
    let target = to.or(to_time.map(Target::At)).or(shift.map(Target::Shift));
    let plan = client.plan_reset(&name, &topic, &partition, target.context("give a target")?)?;
    let rows = plan.iter().map(|Reset { id, from_offset, to_offset, lag_records }| {
        cells([&id.topic, &id.index, &or_dash(*from_offset), to_offset, lag_records])
    });
    let text = table(["TOPIC", ">PARTITION", ">FROM", ">TO", ">NEW-LAG"], rows);
    let subject = format!("{} of group {name}", counted(plan.len(), "offset"));
    if plan_flags.approve(output, &text, Some(&format!("Reset {subject}?")))? {
        client.reset(&name, &plan)?;
    }
    let json = json!({ "name": name, "dry_run": plan_flags.dry_run, "partitions": plan });
    output.show(plan_flags.closing(&format!("Reset {subject}.")), &json)
}
