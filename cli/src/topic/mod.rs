//! `penstock topic`: creating, inspecting, changing and deleting topics.

mod adopt;
mod alter;
mod create;
mod delete;
mod describe;
mod list;
mod restore;
mod trim;

use anyhow::Result;

use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a topic
    Create(create::Args),
    /// List topics, with their sizes and health
    List(list::Args),
    /// Show a topic's partitions and settings
    Describe(describe::Args),
    /// Change a topic's settings, partition count or replication factor
    Alter(alter::Args),
    /// Delete a topic's oldest records, or all of them, and free their space at once
    Trim(trim::Args),
    /// Delete topics, with all their records
    Delete(delete::Args),
    /// Bring back a topic whose files the brokers hold and that the metadata has lost
    Adopt(adopt::Args),
    /// Bring back a tiered topic from its bucket, at the same offsets
    Restore(restore::Args),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::Create(args) => create::run(args, client, output),
        Command::List(args) => list::run(args, client, output),
        Command::Describe(args) => describe::run(args, client, output),
        Command::Alter(args) => alter::run(args, client, output),
        Command::Trim(args) => trim::run(args, client, output),
        Command::Adopt(args) => adopt::run(args, client, output),
        Command::Restore(args) => restore::run(args, client, output),
        Command::Delete(args) => delete::run(args, client, output),
    }
}
