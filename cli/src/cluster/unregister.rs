//! `penstock cluster unregister`.

use anyhow::Result;
use clap::value_parser;
use penstock_client::Client;
use penstock_client::units::counted;
use penstock_core::NodeId;
use serde_json::json;

use crate::confirmation::Confirmation;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// The id of the broker
    #[arg(value_name = "BROKER", value_parser = value_parser!(i32).range(0..))]
    broker: i32,
    #[command(flatten)]
    confirmation: Confirmation,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let (id, cluster) = (NodeId(args.broker), client.metadata(None)?);
    cluster.require_stopped(id)?;
    let held = cluster.partitions().filter(|partition| partition.replicas.contains(&id)).count();
    let (mut question, mut done) =
        (format!("Unregister broker {id}?"), format!("Unregistered broker {id}."));
    if held > 0 {
        let replicas = counted(held, "replica");
        question =
            format!("Broker {id} still holds {replicas}, whose records may be lost. {question}");
        done += &format!(" It is listed until `cluster drain {id}` has moved its {replicas}.");
    }
    args.confirmation.ask(&question)?;
    client.unregister_broker(id)?;
    output.show(&done, &json!({ "unregistered": id, "replica_count": held }))
}
