//! `penstock cluster alter`.

use anyhow::Result;
use clap::{ArgGroup, value_parser};
use penstock_client::{Client, Resource};
use serde_json::{Value, json};

use crate::config_changes::{Preview, changes, parse_setting};
use crate::consent::Review;
use crate::output::Output;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Args {
    /// A live setting, such as follower.replication.throttled.rate=50MB/s. May be repeated
    #[arg(short, long, group = "change", value_name = "KEY=VALUE", value_parser = parse_setting)]
    config: Vec<(String, String)>,
    /// Remove a live value, so that the one beneath it applies. May be repeated
    #[arg(long, group = "change", value_name = "KEY")]
    delete_config: Vec<String>,
    /// Change this broker's own values, which outrank the cluster's
    #[arg(long, value_name = "ID", value_parser = value_parser!(i32).range(0..))]
    broker: Option<i32>,
    #[command(flatten)]
    review: Review,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { config, delete_config, broker, review } = args;
    let resource = match broker {
        Some(id) => Resource::Broker(super::live_broker(client, id)?),
        None => Resource::Cluster,
    };
    let changes = changes(config, delete_config);
    let preview = Preview::of(client, resource, &changes)?;
    if review.approve(output, &preview.lines.join("\n"), preview.question(resource).as_deref())? {
        client.alter_configs(resource, &changes)?;
    }
    let configs = Value::from_iter(changes);
    output.show(
        review.closing(&format!("Altered {resource}.")),
        &json!({ "broker": broker, "dry_run": review.dry_run, "configs": configs }),
    )
}
