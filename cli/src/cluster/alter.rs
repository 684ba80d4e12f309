//! `penstock cluster alter`.

use anyhow::Result;
use clap::{ArgGroup, value_parser};
use penstock_client::{Client, Resource};
use serde_json::{Value, json};

use crate::config_changes::{Preview, changes, parse_setting};
use crate::confirmation::PlanFlags;
use crate::output::Output;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Args {
    /// A dynamic configuration, such as follower.replication.throttled.rate=50MB/s. May be repeated
    #[arg(short, long, group = "change", value_name = "KEY=VALUE", value_parser = parse_setting)]
    config: Vec<(String, String)>,
    /// Remove a dynamic configuration, so that the next value in precedence applies. May be
    /// repeated
    #[arg(long, group = "change", value_name = "KEY")]
    delete_config: Vec<String>,
    /// Change this broker's own values, which override the cluster-wide ones
    #[arg(long, value_name = "ID", value_parser = value_parser!(i32).range(0..))]
    broker: Option<i32>,
    #[command(flatten)]
    plan_flags: PlanFlags,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { config, delete_config, broker, plan_flags } = args;
    let resource = match broker {
        Some(id) => Resource::Broker(super::live_broker(client, id)?),
        None => Resource::Cluster,
    };
    let changes = changes(config, delete_config);
    if Preview::of(client, resource, &changes)?.approve(resource, &plan_flags, output)? {
        client.alter_configs(resource, &changes)?;
    }
    let configs = Value::from_iter(changes);
    output.show(
        plan_flags.closing(&format!("Altered {resource}.")),
        &json!({ "broker": broker, "dry_run": plan_flags.dry_run, "configs": configs }),
    )
}
