//! `penstock group reset`.

use anyhow::{Context, Result};
use clap::ArgGroup;
use penstock_client::groups::Target;
use penstock_client::units::counted;
use penstock_client::{Client, Position};
use penstock_core::Offset;
use serde_json::{Value, json};

use crate::consent::Review;
use crate::consume::parse_moment;
use crate::output::{Output, or_dash, table};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub struct Args {
    name: String,
    /// earliest, latest or an offset
    #[arg(long, group = "target", value_name = "OFFSET", value_parser = parse_target)]
    to: Option<Target>,
    /// 2h (ago), 2025-01-31T08:00 (local), 2025-01-31T08:00Z, or epoch milliseconds
    #[arg(long, group = "target", value_name = "TIME", value_parser = parse_moment)]
    to_time: Option<Position>,
    /// Move forwards by this many offsets, or backwards if negative
    #[arg(long, group = "target", value_name = "N", allow_hyphen_values = true)]
    #[arg(value_parser = crate::numbers::signed_count)]
    shift: Option<i64>,
    /// Only these topics, separated by commas [default: all that the group has offsets for]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    topic: Vec<String>,
    /// Only these partitions of them, separated by commas
    #[arg(short, long, value_name = "N", value_delimiter = ',', requires = "topic")]
    partition: Vec<i32>,
    #[command(flatten)]
    review: Review,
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
    let Args { name, to, to_time, shift, topic, partition, review } = args;
    let target = to.or(to_time.map(Target::At)).or(shift.map(Target::Shift));
    let plan = client.plan_reset(&name, &topic, &partition, target.context("give a target")?)?;
    let rows = plan.iter().map(|one| {
        let (topic, index) = (one.id.topic.clone(), one.id.index.to_string());
        [topic, index, or_dash(one.from), one.to.to_string(), one.lag.to_string()]
    });
    let text = table(["TOPIC", ">PARTITION", ">FROM", ">TO", ">NEW-LAG"], rows);
    let subject = format!("{} of group {name}", counted(plan.len(), "offset"));
    if review.approve(output, &text, Some(&format!("Reset {subject}?")))? {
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
        review.closing(&format!("Reset {subject}.")),
        &json!({ "name": name, "dry_run": review.dry_run, "partitions": Value::from_iter(partitions) }),
    )
}
