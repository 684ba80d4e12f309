//! `penstock group delete`.

use std::collections::BTreeSet;

use anyhow::Result;
use penstock_client::Client;

use crate::confirmation::Confirmation;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    confirmation: Confirmation,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let names = Vec::from_iter(BTreeSet::from_iter(args.names.iter().map(String::as_str)));
    for name in &names {
        client.group(name)?.require_idle()?;
    }
    args.confirmation.ask(&format!("Delete {}, with all committed offsets?", names.join(", ")))?;
    output.delete_each("group", &names, |name| Ok(client.delete_group(name)?))
}
