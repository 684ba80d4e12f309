//! `penstock completions` and `penstock manuals`, which are generated from the commands' help.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_mangen::Man;

pub fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Command::command(), "penstock", &mut script);
    crate::output::print(&String::from_utf8_lossy(&script))
}

pub fn write_manuals(dir: &Path) -> Result<()> {
    let mut command = crate::Command::command().disable_help_subcommand(true);
    command.build();
    std::fs::create_dir_all(dir)
        .and_then(|()| write_pages(&command, dir))
        .with_context(|| format!("cannot write man pages to {}", dir.display()))
}

/// Writes the pages of a command and its subcommands. The footer is set explicitly, since
/// clap_mangen would use the subcommand's name.
fn write_pages(command: &Command, dir: &Path) -> io::Result<()> {
    let source = concat!("penstock ", env!("CARGO_PKG_VERSION"));
    Man::new(command.clone()).source(source).generate_to(dir)?;
    let mut shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    shown.try_for_each(|subcommand| write_pages(subcommand, dir))
}
