//! `penstock topic delete`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use penstock_client::Client;
use penstock_client::units::{counted, show_size};

use crate::confirmation::Confirmation;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// Skip topics that do not exist
    #[arg(long)]
    if_exists: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let names = Vec::from_iter(BTreeSet::from_iter(args.names.iter().map(String::as_str)));
    let found = client.metadata(Some(&names))?;
    if !args.if_exists {
        found.require(&names)?;
    }
    for topic in &found.topics {
        ensure!(!topic.is_internal, "{} is an internal topic, which the brokers need", topic.name);
    }
    let names: Vec<_> = found.topics.iter().map(|topic| topic.name.as_str()).collect();
    if !names.is_empty() {
        let sizes = client.sizes(found.partitions().map(|partition| &partition.id));
        let size: Option<u64> = found.partitions().map(|partition| sizes.of(partition)).sum();
        args.confirmation.ask(&format!(
            "Delete {}, with {} in {}?",
            names.join(", "),
            size.map_or("all records".into(), show_size),
            counted(found.partitions().count(), "partition")
        ))?;
    }
    output.delete_each("topic", &names, |name| Ok(client.delete_topic(name)?))
}
