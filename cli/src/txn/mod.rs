//! `penstock txn`: transactions, and the partitions in which they block `read_committed` consumers.

mod abort;
mod describe;
mod list;
mod show;

use anyhow::Result;

use crate::remote::RemoteCommand;

pub type Args = RemoteCommand<Command>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List open and hanging transactions, with the partitions in which they block read_committed
    /// consumers
    List {
        /// Also list the transactional ids that have no open transaction
        #[arg(long)]
        all: bool,
    },
    /// Show a transactional id's state, producer, age and partitions
    Describe {
        /// A transactional id
        id: String,
    },
    /// Abort an id's open transaction and fence its producer, or abort a hanging transaction
    Abort(abort::Args),
}

pub fn run(Args { command, remote, output }: Args) -> Result<()> {
    let client = &mut remote.connect()?;
    match command {
        Command::List { all } => list::run(all, client, output),
        Command::Describe { id } => describe::run(&id, client, output),
        Command::Abort(args) => abort::run(args, client, output),
    }
}
