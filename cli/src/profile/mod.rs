//! `penstock profile`: disk against page cache.

mod cache;
mod fetch;

use anyhow::Result;

use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show what of each partition is in the page cache, and when each group will fall out of it
    Cache(cache::Args),
    /// Measure hot against cold fetches, the send paths, and what a backfill does to the tail
    Fetch(fetch::Args),
}

pub fn run(args: Args) -> Result<()> {
    match args.command {
        Command::Cache(cache) => cache::run(cache, args.output),
        Command::Fetch(fetch) => fetch::run(fetch, args.output),
    }
}
