//! The results of checks. A check that lacks information is reported as unchecked, and never passes
//! by default.

use std::cmp::Reverse;

use crate::quoted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The change is worth trying, but nothing is wrong.
    Advice,
    /// The finding costs performance or safety.
    Warning,
    /// A node will not start, or clients cannot reach it or write to it.
    Critical,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Advice => "advice",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

/// A new value for one file of `/proc` or `/sys`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub path: String,
    pub from: String,
    pub to: String,
}

impl Change {
    pub(crate) fn new(path: &str, from: impl ToString, to: impl ToString) -> Self {
        Self { path: path.into(), from: from.to_string(), to: to.to_string() }
    }

    fn command(&self) -> String {
        match self.path.strip_prefix("/proc/sys/") {
            Some(key) => format!("sudo sysctl -w {}={}", key.replace('/', "."), quoted(&self.to)),
            None => format!("echo {} | sudo tee {}", quoted(&self.to), quoted(&self.path)),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Finding {
    /// The id of the check. One check may have several findings, such as one for each disk.
    pub id: &'static str,
    pub severity: Severity,
    pub found: String,
    pub why: &'static str,
    /// The fix, as shell commands.
    pub fix: Vec<String>,
    /// The fix as changes that `tune` can make. Empty if `tune` cannot fix the finding.
    pub changes: Vec<Change>,
}

/// What a passing check found, or why a check could not run.
#[derive(Clone, Debug)]
pub struct Note {
    pub id: &'static str,
    pub text: String,
}

#[derive(Debug, Default)]
pub struct Report {
    /// The findings, with the most severe first.
    pub findings: Vec<Finding>,
    pub passed: Vec<Note>,
    pub unchecked: Vec<Note>,
}

impl Report {
    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    /// Whether there is no finding more severe than advice.
    pub fn is_ok(&self) -> bool {
        self.findings.iter().all(|finding| finding.severity == Severity::Advice)
    }

    /// Runs one check. If the check returns an error, it is reported as unchecked for that reason.
    pub(crate) fn check(
        &mut self,
        id: &'static str,
        why: &'static str,
        run: impl FnOnce(&mut CheckResults) -> anyhow::Result<()>,
    ) {
        CheckResults { id, why, report: self }.part(run);
        self.findings.sort_by_key(|finding| Reverse(finding.severity));
    }
}

/// Collects the results of one check into the report.
pub(crate) struct CheckResults<'a> {
    id: &'static str,
    why: &'static str,
    report: &'a mut Report,
}

impl CheckResults<'_> {
    pub fn pass(&mut self, found: impl Into<String>) {
        self.report.passed.push(Note { id: self.id, text: found.into() });
    }

    pub fn unchecked(&mut self, reason: impl Into<String>) {
        self.report.unchecked.push(Note { id: self.id, text: reason.into() });
    }

    /// Adds a finding that must be fixed by hand.
    pub fn find(
        &mut self,
        severity: Severity,
        found: impl Into<String>,
        fix: impl IntoIterator<Item = impl Into<String>>,
    ) {
        self.add(severity, found.into(), fix.into_iter().map(Into::into).collect(), Vec::new());
    }

    /// Adds a finding that `tune` can fix.
    pub fn tune(
        &mut self,
        severity: Severity,
        found: impl Into<String>,
        changes: impl IntoIterator<Item = Change>,
    ) {
        let changes: Vec<_> = changes.into_iter().collect();
        self.add(severity, found.into(), changes.iter().map(Change::command).collect(), changes);
    }

    /// Adds a finding that `tune` can fix, or passes if there is nothing to change.
    pub fn tune_or_pass(&mut self, severity: Severity, found: String, change: Option<Change>) {
        match change {
            Some(change) => self.tune(severity, found, [change]),
            None => self.pass(found),
        }
    }

    /// Runs a part of the check whose failure should not stop the rest.
    pub fn part(&mut self, run: impl FnOnce(&mut Self) -> anyhow::Result<()>) {
        if let Err(reason) = run(self) {
            self.unchecked(format!("{reason:#}"));
        }
    }

    fn add(&mut self, severity: Severity, found: String, fix: Vec<String>, changes: Vec<Change>) {
        let (id, why) = (self.id, self.why);
        self.report.findings.push(Finding { id, severity, found, why, fix, changes });
    }
}
