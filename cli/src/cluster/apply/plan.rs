//! The differences between a cluster and a file, and the requests that remove them.

use anyhow::{Context, Result};
use penstock_client::Client;
use serde::Serialize;

use crate::output::printable;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Change,
    Delete,
}

#[derive(Serialize)]
pub struct Change {
    pub action: Action,
    pub subject: String,
    pub details: Vec<String>,
}

/// When a step runs. What could take away the command's own access comes last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Build,
    DeleteData,
    AddAcls,
    Users,
    RemoveAcls,
}

type Step = Box<dyn FnOnce(&mut Client) -> Result<()>>;

#[derive(Default)]
pub struct Plan {
    prunes: bool,
    pub changes: Vec<Change>,
    /// What the cluster has and the file lacks, and stays because there is no `--prune`.
    pub kept: Vec<String>,
    pub warnings: Vec<String>,
    steps: Vec<(Phase, Step)>,
}

impl Plan {
    pub fn new(prunes: bool) -> Self {
        Self { prunes, ..Self::default() }
    }

    pub fn show(&mut self, action: Action, subject: impl ToString, details: Vec<String>) {
        self.changes.push(Change { action, subject: subject.to_string(), details });
    }

    pub fn step(&mut self, phase: Phase, step: impl FnOnce(&mut Client) -> Result<()> + 'static) {
        self.steps.push((phase, Box::new(step)));
    }

    /// Whether to delete something that the file lacks. If not, it is noted as kept.
    pub fn may_delete(&mut self, subject: impl ToString) -> bool {
        self.kept.extend((!self.prunes).then(|| subject.to_string()));
        self.prunes
    }

    /// Like [`may_delete`](Self::may_delete), and shows the deletion as a change of its own.
    pub fn deletes(&mut self, subject: impl ToString) -> bool {
        if self.prunes {
            self.show(Action::Delete, subject.to_string(), Vec::new());
        }
        self.may_delete(subject)
    }

    pub fn text(&self) -> String {
        let mut lines = Vec::new();
        for Change { action, subject, details } in &self.changes {
            lines.push(format!("{} {subject}", ['+', '~', '-'][*action as usize]));
            lines.extend(details.iter().map(|detail| format!("    {detail}")));
        }
        lines.extend(self.warnings.iter().cloned());
        if let [first, rest @ ..] = &self.kept[..] {
            let more =
                if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            lines.push(format!("Not in the file, and kept without --prune: {first}{more}."));
        }
        Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n")
    }

    pub fn carry_out(mut self, client: &mut Client) -> Result<()> {
        self.steps.sort_by_key(|(phase, _)| *phase);
        let outcome = self.steps.into_iter().try_for_each(|(_, step)| step(client));
        outcome.context("the plan stopped part of the way; run the command again for the rest")
    }
}
