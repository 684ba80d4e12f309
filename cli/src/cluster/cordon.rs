//! `penstock cluster cordon` and `uncordon`.

use anyhow::Result;
use clap::value_parser;
use penstock_client::units::counted;
use penstock_client::{Client, Cordon};
use penstock_core::NodeId;
use serde_json::json;

use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// The id of the broker
    #[arg(value_name = "BROKER", value_parser = value_parser!(i32).range(0..))]
    broker: i32,
    /// Only this log directory of the broker. May be repeated
    #[arg(long, value_name = "PATH")]
    log_dir: Vec<String>,
}

/// Cordons or uncordons some of a live broker's log directories, and keeps the others as they are.
pub fn change(
    client: &mut Client,
    broker: NodeId,
    paths: &[String],
    is_cordoned: bool,
) -> Result<Cordon> {
    let before = client.cordons().remove(&broker).unwrap_or_default();
    let all = client.log_dirs(broker)?.into_iter().map(|dir| dir.path);
    let stays =
        |path: &String| if paths.contains(path) { is_cordoned } else { before.covers(path) };
    let cordon = Cordon(all.filter(stays).collect());
    client.set_cordon(broker, &cordon)?;
    Ok(cordon)
}

pub fn run(args: Args, is_cordoned: bool, client: &mut Client, output: Output) -> Result<()> {
    let (id, cluster) = (NodeId(args.broker), client.metadata(None)?);
    client.require_brokers(&cluster, &[id])?;
    let verb = if is_cordoned { "Cordoned" } else { "Uncordoned" };
    let (cordon, mut done) = if args.log_dir.is_empty() {
        let cordon = if is_cordoned { Cordon::whole() } else { Cordon::default() };
        client.set_cordon(id, &cordon)?;
        (cordon, format!("{verb} broker {id}."))
    } else {
        super::live_broker(client, id.0)?;
        let paths = client.find_log_dirs(id, &args.log_dir)?;
        let done = format!("{verb} {} on broker {id}.", paths.join(", "));
        (change(client, id, &paths, is_cordoned)?, done)
    };
    let led = client.metadata(None)?.partitions().filter(|it| it.leader == Some(id)).count();
    if cordon.is_whole() && led > 0 {
        let partitions = counted(led, "partition");
        done += &format!(" It still leads {partitions} that no other in-sync replica can take.");
    }
    output.show(&done, &json!({ "broker": id, "cordoned_log_dirs": cordon.0, "leader_count": led }))
}
