//! `penstock topic create`.

use anyhow::Result;
use penstock_client::units::counted;
use penstock_client::{Client, Error, NewTopic};
use serde_json::json;

use crate::config_changes::parse_setting;
use crate::numbers::count_in;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// How many partitions [default: the broker's num.partitions]
    #[arg(short, long, value_name = "N", value_parser = count_in(1..=i32::MAX))]
    partitions: Option<i32>,
    /// How many replicas each partition has [default: the cluster's default.replication.factor]
    #[arg(short, long, value_name = "N")]
    #[arg(value_parser = count_in(1..=i16::MAX))]
    replication_factor: Option<i16>,
    /// A setting, such as retention.ms=7d or retention.bytes=1GiB. May be repeated
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    config: Vec<(String, String)>,
    /// Succeed if the topic exists, and leave it as it is
    #[arg(long)]
    if_not_exists: bool,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let Args { name, partitions, replication_factor, config, if_not_exists } = args;
    let new = NewTopic { name: name.clone(), partitions, replication_factor, configs: config };
    let (topic, created) = match client.create_topic(&new) {
        Err(Error::TopicExists(_)) if if_not_exists => (client.topic(&name)?, false),
        created => (created?, true),
    };
    let (partitions, replication_factor) = (topic.partitions.len(), topic.replication_factor());
    let opening =
        if created { format!("Created topic {name}") } else { format!("Topic {name} exists") };
    output.show(
        &format!("{opening}, with {} and replication factor {replication_factor}.", counted(partitions, "partition")),
        &json!({ "name": name, "created": created, "partition_count": partitions, "replication_factor": replication_factor }),
    )
}
