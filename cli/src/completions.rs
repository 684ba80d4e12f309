//! `penstock completions`: a shell's completion script.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::output::print;

#[derive(clap::Args)]
#[command(after_help = "For bash, add to ~/.bashrc: source <(penstock completions bash)")]
pub struct Args {
    shell: Shell,
}

pub fn run(args: Args) -> Result<()> {
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Command::command(), "penstock", &mut script);
    print(&String::from_utf8_lossy(&script))
}
