//! `penstock profile`: measurements of the disk and the page cache.

mod cache;
mod disk;
mod fetch;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show which parts of each partition are in the page cache, and when each consumer group will
    /// fall out of it
    Cache(cache::Args),
    /// Measure a directory's disk, cold and warm and at several queue depths, and show what it means
    /// for the broker
    Disk(disk::Args),
    /// Measure hot and cold fetches, the zero-copy and copying send paths, and how a backfill
    /// affects tail reads
    Fetch(fetch::Args),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Cache(args) => cache::run(args),
        Command::Disk(args) => disk::run(args),
        Command::Fetch(args) => fetch::run(args),
    }
}
