//! `penstock group`: consumer and share groups, their lag and their offsets.

mod describe;
mod list;
mod reset;
mod settings;

use std::collections::BTreeSet;

use anyhow::Result;
use penstock_client::Client;

use crate::confirmation::Confirmation;
use crate::output::Output;
use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List consumer groups and share groups, with their consumer lag
    List,
    /// Show a group's members, offsets, consumer lag and last rebalance
    Describe { name: String },
    /// Reset the offsets of a group that has no members
    Reset(reset::Args),
    /// Delete groups that have no members, with their offsets
    Delete(DeleteArgs),
    /// Show a group's settings, and where each value comes from
    Settings { name: String },
    /// Change a group's own settings. The group need not exist yet
    Alter(settings::AlterArgs),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::List => list::run(client, output),
        Command::Describe { name } => describe::run(&name, client, output),
        Command::Reset(args) => reset::run(args, client, output),
        Command::Delete(args) => delete(args, client, output),
        Command::Settings { name } => settings::show(&name, client, output),
        Command::Alter(args) => settings::alter(args, client, output),
    }
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    confirmation: Confirmation,
}

fn delete(args: DeleteArgs, client: &mut Client, output: Output) -> Result<()> {
    let names = Vec::from_iter(BTreeSet::from_iter(args.names.iter().map(String::as_str)));
    for name in &names {
        client.group(name)?.require_idle()?;
    }
    args.confirmation.ask(&format!("Delete {}, with all committed offsets?", names.join(", ")))?;
    output.delete_each("group", &names, |name| Ok(client.delete_group(name)?))
}
