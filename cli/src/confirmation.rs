//! Asks for confirmation before anything destructive.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};

use crate::output::{Output, print, print_stderr};

#[derive(clap::Args)]
pub struct Confirmation {
    /// Go ahead without asking
    #[arg(short, long)]
    yes: bool,
}

/// The flags of commands that show a plan before they act.
#[derive(clap::Args)]
pub struct PlanFlags {
    /// Show the plan and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

impl Confirmation {
    /// Asks a question on the terminal, and fails unless the answer is yes.
    pub fn ask(&self, question: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        ensure!(
            io::stdin().is_terminal(),
            "nothing changed, as there is no terminal to ask on. Add --yes to answer: {question}"
        );
        write!(io::stderr(), "{question} [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        let is_confirmed = matches!(&*answer.trim().to_lowercase(), "y" | "yes");
        ensure!(is_confirmed, "declined, so nothing changed");
        Ok(())
    }
}

impl PlanFlags {
    /// Shows the plan, asks the question if there is one, and returns whether to go ahead.
    pub fn approve(&self, output: Output, plan: &str, question: Option<&str>) -> Result<bool> {
        let question = question.filter(|_| !self.dry_run && !self.confirmation.yes);
        if !output.json && !plan.is_empty() {
            print(plan)?;
        } else if question.is_some() {
            print_stderr(plan);
        }
        question.map_or(Ok(()), |question| self.confirmation.ask(question))?;
        Ok(!self.dry_run)
    }

    /// The last line of the text output: `done`, or a notice for a dry run.
    pub fn closing<'a>(&self, done: &'a str) -> &'a str {
        if self.dry_run { "Dry run: nothing changed." } else { done }
    }
}
