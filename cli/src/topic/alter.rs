//! `penstock topic alter`: settings first, then replicas, then new partitions, which thereby get
//! the new number of replicas.

use anyhow::{Result, ensure};
use clap::ArgGroup;
use penstock_client::plan::Goal;
use penstock_client::{Client, Plan, Resource};
use serde_json::{Value, json};

use crate::config_changes::{Preview, changes, parse_setting};
use crate::consent::Review;
use crate::moves::{carry_out, plan_json, plan_text};
use crate::numbers::count_in;
use crate::output::Output;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Args {
    name: String,
    /// Add partitions until there are this many. Keys will map to other partitions than before
    #[arg(short, long, group = "change", value_name = "N")]
    #[arg(value_parser = count_in(1..=i32::MAX))]
    partitions: Option<i32>,
    /// Add or remove replicas until each partition has this many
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
    review: Review,
}

fn add_moves(preview: &mut Preview, plan: &Plan, is_whole: bool) {
    if plan.moves.iter().any(|one| one.to.len() < one.from.len()) {
        preview.risks.push("Replicas will be deleted.".into());
    }
    preview.lines.extend((!plan.is_empty()).then(|| plan_text(plan, is_whole)));
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { name, partitions, replication_factor, config, delete_config, review } = args;
    let topic = client.topic(&name)?;
    let had = topic.partitions.len() as i32;
    let count = partitions.unwrap_or(had);
    ensure!(count >= had, "topic {name} has {had} partitions, and partitions cannot be removed");
    let changes = changes(config, delete_config);
    let plan = replication_factor.map(|count| client.plan(Goal::Replicas(&name, count.into())));
    let plan = plan.transpose()?.unwrap_or_default();

    let mut preview = Preview::of(client, Resource::Topic(&name), &changes)?;
    preview.lines.extend((count > had).then(|| format!("partitions: {had} -> {count}")));
    add_moves(&mut preview, &plan, review.dry_run);
    let (question, lines) = (preview.question(Resource::Topic(&name)), preview.lines);
    if review.approve(output, &lines.join("\n"), question.as_deref())? {
        if !changes.is_empty() {
            client.alter_configs(Resource::Topic(&name), &changes)?;
        }
        if !plan.is_empty() {
            carry_out(client, &plan)?;
        }
        if count > had {
            client.grow_topic(&name, count)?;
        }
    }

    let mut json = plan_json(&plan, review.dry_run);
    json["name"] = json!(name);
    json["partition_count"] = json!(count);
    json["replication_factor"] =
        json!(replication_factor.map_or(topic.replication_factor(), usize::from));
    json["configs"] = Value::from_iter(changes);
    let done = format!("Altered topic {name}.");
    output.show(if lines.is_empty() { "Nothing to change." } else { review.closing(&done) }, &json)
}
