//! `penstock group reset`.

use anyhow::{Context, Result};
use clap::ArgGroup;
use penstock_client::groups::Target;
use penstock_client::units::counted;
use penstock_client::{Client, Position};
use penstock_core::Offset;
use serde_json::{Value, json};

use crate::confirmation::PlanFlags;
use crate::consume::parse_time_position;
use crate::output::{Output, or_dash, table};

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
    Ok(match text {
        "earliest" => Target::At(Position::Earliest),
        "latest" => Target::At(Position::Latest),
        _ => {
            let offset = text.parse().ok().filter(|offset| *offset >= 0);
            Target::Offset(Offset(offset.context("expected earliest, latest or an offset")?))
        }
    })
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { name, to, to_time, shift, topic, partition, plan_flags } = args;
    let target = to.or(to_time.map(Target::At)).or(shift.map(Target::Shift));
    let plan = client.plan_reset(&name, &topic, &partition, target.context("give a target")?)?;
    let rows = plan.iter().map(|one| {
        let (topic, index) = (one.id.topic.clone(), one.id.index.to_string());
        [topic, index, or_dash(one.from), one.to.to_string(), one.lag.to_string()]
    });
    let text = table(["TOPIC", ">PARTITION", ">FROM", ">TO", ">NEW-LAG"], rows);
    let subject = format!("{} of group {name}", counted(plan.len(), "offset"));
    if plan_flags.approve(output, &text, Some(&format!("Reset {subject}?")))? {
        client.reset(&name, &plan)?;
    }
    let partitions = plan.iter().map(|one| {
        json!({
            "topic": one.id.topic,
            "partition": one.id.index,
            "from_offset": one.from,
            "to_offset": one.to,
            "lag_records": one.lag,
        })
    });
    output.show(
        plan_flags.closing(&format!("Reset {subject}.")),
        &json!({ "name": name, "dry_run": plan_flags.dry_run, "partitions": Value::from_iter(partitions) }),
    )
}
