//! `penstock topic trim`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::{ArgGroup, value_parser};
use penstock_client::units::counted;
use penstock_client::{Client, Position, Resource, is_compact_only};
use penstock_core::Offset;
use serde_json::{Value, json};

use crate::confirmation::PlanFlags;
use crate::consume::parse_time_position;
use crate::output::{Output, cells, table};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("extent").required(true))]
pub struct Args {
    name: String,
    /// Delete every record
    #[arg(long, group = "extent")]
    all: bool,
    /// Delete the records before this offset
    #[arg(long, group = "extent", value_name = "OFFSET")]
    #[arg(value_parser = value_parser!(i64).range(0..))]
    before: Option<i64>,
    /// Delete the records before a time: 2h (ago), 2025-01-31T08:00 (local), or epoch milliseconds
    #[arg(long, group = "extent", value_name = "TIME", value_parser = parse_time_position)]
    before_time: Option<Position>,
    /// Only these partitions, separated by commas
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { name, before, before_time, partition, plan_flags, .. } = args;
    let topic = client.topic(&name)?;
    ensure!(!topic.is_internal, "{name} is an internal topic, which the brokers need");
    let configs = client.configs(Resource::Topic(&name)).unwrap_or_default();
    let policy = configs.into_iter().find(|config| config.name == "cleanup.policy");
    ensure!(
        !policy.and_then(|policy| policy.value).is_some_and(|policy| is_compact_only(&policy)),
        "topic {name} is only compacted, and trimming needs delete in its cleanup.policy"
    );
    let ids = topic.select(&partition)?;
    let at_time = before_time.map(|time| client.list_offsets(&ids, time)).transpose()?;
    let mut plan = Vec::new();
    for (id, log) in client.bounds(&ids)? {
        let wanted = at_time.as_ref().map(|offsets| offsets[&id]).or(before.map(Offset));
        let start = log.nearest(wanted.unwrap_or(log.end));
        plan.extend((start > log.start).then_some((id, log, start)));
    }
    let partitions = plan.iter().map(|(id, log, start)| {
        json!({ "partition": id.index, "from_offset": log.start, "to_offset": start })
    });
    let json = json!({
        "name": name,
        "dry_run": plan_flags.dry_run,
        "partitions": Value::from_iter(partitions),
    });
    if plan.is_empty() {
        return output.show("Nothing to delete.", &json);
    }
    let rows = plan.iter().map(|(id, log, start)| cells([&id.index, &log.start, start, &log.end]));
    let text = table([">PARTITION", ">START", ">NEW-START", ">END"], rows);
    let count: usize = plan.iter().map(|(_, log, start)| (*start - log.start) as usize).sum();
    let subject = format!("{} of topic {name}", counted(count, "record"));
    if plan_flags.approve(output, &text, Some(&format!("Delete {subject}?")))? {
        client.trim(&BTreeMap::from_iter(plan.into_iter().map(|(id, _, start)| (id, start))))?;
    }
    output.show(plan_flags.closing(&format!("Deleted {subject}.")), &json)
}
