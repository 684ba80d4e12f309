//! `penstock manuals`: a man page for each command, for those who package Penstock.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write them, such as /usr/local/share/man/man1
    dir: PathBuf,
}

pub fn run(Args { dir }: Args) -> Result<()> {
    std::fs::create_dir_all(&dir)
        .and_then(|()| clap_mangen::generate_to(crate::Command::command(), &dir))
        .with_context(|| format!("cannot write man pages to {}", dir.display()))
}
