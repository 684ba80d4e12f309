//! `penstock storage`: commands that work on files, with no node running.

mod add_scram;
mod dump;
mod format;
mod recover_quorum;

use std::io::{Write, stdout};

use penstock_core::Uuid;

use crate::system_rng;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a new cluster id
    RandomUuid,
    /// Mark a node's empty directories as part of a cluster
    Format(format::Args),
    /// Show and verify segments, indexes and checkpoints
    Dump(dump::Args),
    /// Make a stopped controller the only voter, after a majority of the voters is lost for good
    RecoverQuorum(recover_quorum::Args),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::RandomUuid => Ok(writeln!(stdout(), "{}", Uuid::random(&mut system_rng()))?),
        Command::Format(args) => format::run(args),
        Command::RecoverQuorum(args) => recover_quorum::run(args),
        Command::Dump(args) => dump::run(args),
    }
}
