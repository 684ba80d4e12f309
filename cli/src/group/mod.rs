//! `penstock group`: consumer groups, their lag and their offsets.

mod delete;
mod describe;
mod list;
mod reset;

use anyhow::Result;

use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List consumer groups, with their consumer lag
    List,
    /// Show a group's members, offsets, consumer lag and last rebalance
    Describe(describe::Args),
    /// Reset the offsets of a group that has no members
    Reset(reset::Args),
    /// Delete groups that have no members, with their offsets
    Delete(delete::Args),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::List => list::run(client, output),
        Command::Describe(args) => describe::run(args, client, output),
        Command::Reset(args) => reset::run(args, client, output),
        Command::Delete(args) => delete::run(args, client, output),
    }
}
