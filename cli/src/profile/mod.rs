//! `penstock profile`: measurements of the disk and the page cache.

mod disk;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure a directory's disk: sequential and random, buffered and direct, cold and warm
    Disk(disk::Args),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Disk(args) => disk::run(args),
    }
}
