//! `penstock user delete`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use penstock_client::Client;
use penstock_core::access::Scram;

use crate::confirmation::Confirmation;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// Delete only the credential for SCRAM-SHA-256, or for SCRAM-SHA-512
    #[arg(long, value_parser = super::parse_mechanism)]
    mechanism: Option<Scram>,
    /// Skip users that do not exist
    #[arg(long)]
    if_exists: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let noun = args.mechanism.map_or("user".into(), |it| format!("{} user", it.name()));
    let (users, mut to_delete) = (client.users()?, BTreeMap::new());
    for name in &args.names {
        let held = users.get(name).into_iter().flat_map(|credentials| credentials.keys().copied());
        let held: Vec<_> = held.filter(|it| args.mechanism.is_none_or(|one| one == *it)).collect();
        ensure!(args.if_exists || !held.is_empty(), "{noun} {name} does not exist");
        to_delete.extend((!held.is_empty()).then_some((name.as_str(), held)));
    }
    let names: Vec<_> = to_delete.keys().copied().collect();
    if !names.is_empty() {
        args.confirmation.ask(&format!("Delete {noun} {}?", names.join(", ")))?;
    }
    output.delete_each(&noun, &names, |name| Ok(client.delete_credentials(name, &to_delete[name])?))
}
