//! `penstock topic alter`: changes settings first, then the replication factor, and then adds
//! partitions, so that new partitions get the new replication factor.

use anyhow::{Result, ensure};
use clap::ArgGroup;
use penstock_client::plan::Goal;
use penstock_client::{Client, Resource};
use serde_json::{Value, json};

use crate::config_changes::{Preview, changes, parse_setting};
use crate::confirmation::PlanFlags;
use crate::numbers::count_in;
use crate::output::Output;
use crate::reassignments::{execute, plan_json, plan_text};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Args {
    name: String,
    /// Add partitions until there are this many. Keys will map to other partitions than before
    #[arg(short, long, group = "change", value_name = "N")]
    #[arg(value_parser = count_in(1..=i32::MAX))]
    partitions: Option<i32>,
    /// Reassign each partition to have this many replicas
    #[arg(short, long, group = "change", value_name = "N")]
    #[arg(value_parser = count_in(1..=u16::MAX))]
    replication_factor: Option<u16>,
    /// A setting, such as retention.ms=7d or retention.bytes=1GiB. May be repeated
    #[arg(short, long, group = "change", value_name = "KEY=VALUE", value_parser = parse_setting)]
    config: Vec<(String, String)>,
    /// Return a setting to the broker's default. May be repeated
    #[arg(long, group = "change", value_name = "KEY")]
    delete_config: Vec<String>,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { name, partitions, replication_factor, config, delete_config, plan_flags } = args;
    let topic = client.topic(&name)?;
    let had = topic.partitions.len() as i32;
    let count = partitions.unwrap_or(had);
    ensure!(count >= had, "topic {name} has {had} partitions, and partitions cannot be removed");
    let changes = changes(config, delete_config);
    let plan =
        replication_factor.map(|count| client.plan(Goal::ReplicationFactor(&name, count.into())));
    let plan = plan.transpose()?.unwrap_or_default();

    let mut preview = Preview::of(client, Resource::Topic(&name), &changes)?;
    preview.lines.extend((count > had).then(|| format!("partitions: {had} -> {count}")));
    if plan.reassignments.iter().any(|one| one.to.len() < one.from.len()) {
        preview.risks.push("Replicas will be deleted.".into());
    }
    preview.lines.extend((!plan.is_empty()).then(|| plan_text(&plan, plan_flags.dry_run)));
    if preview.approve(Resource::Topic(&name), &plan_flags, output)? {
        if !changes.is_empty() {
            client.alter_configs(Resource::Topic(&name), &changes)?;
        }
        if !plan.is_empty() {
            execute(client, &plan, None)?;
        }
        if count > had {
            client.grow_topic(&name, count)?;
        }
    }

    let mut json = plan_json(&plan, plan_flags.dry_run);
    json["name"] = json!(name);
    json["partition_count"] = json!(count);
    json["replication_factor"] =
        json!(replication_factor.map_or(topic.replication_factor(), usize::from));
    json["configs"] = Value::from_iter(changes);
    let done = format!("Altered topic {name}.");
    let is_unchanged = preview.lines.is_empty();
    output.show(if is_unchanged { "Nothing to change." } else { plan_flags.closing(&done) }, &json)
}
