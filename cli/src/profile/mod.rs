//! `penstock profile`: measurements of the disk and the page cache.

mod cache;
mod disk;
mod fetch;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what of each partition is in the page cache, and when each group will fall out of it
    Cache(cache::Args),
    /// Measure a directory's disk: sequential and random, buffered and direct, cold and warm
    Disk(disk::Args),
    /// Measure hot against cold fetches, the send paths, and what a backfill does to the tail
    Fetch(fetch::Args),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Cache(args) => cache::run(args),
        Command::Disk(args) => disk::run(args),
        Command::Fetch(args) => fetch::run(args),
    }
}
