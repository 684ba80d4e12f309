//! What checks conclude. A check that lacks the facts says so, and never passes for want of them.

use std::cmp::Reverse;

use crate::quoted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Worth trying, and not wrong as it is.
    Advice,
    /// It costs speed or safety.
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
    /// The check's. One check may have several findings, as for several disks.
    pub id: &'static str,
    pub severity: Severity,
    pub found: String,
    pub why: &'static str,
    /// Lines for a shell.
    pub fix: Vec<String>,
    /// The same fix, if `tune` can make it.
    pub changes: Vec<Change>,
}

/// What a check saw that was fine, or why it could not look.
#[derive(Clone, Debug)]
pub struct Note {
    pub id: &'static str,
    pub text: String,
}

#[derive(Debug, Default)]
pub struct Report {
    /// The most severe first.
    pub findings: Vec<Finding>,
    pub passed: Vec<Note>,
    pub unchecked: Vec<Note>,
}

impl Report {
    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    /// Advice does not count against it.
    pub fn is_ok(&self) -> bool {
        self.findings.iter().all(|finding| finding.severity == Severity::Advice)
    }

    /// Runs one check. Its error is the reason that it could not be finished.
    pub(crate) fn check(
        &mut self,
        id: &'static str,
        why: &'static str,
        run: impl FnOnce(&mut Verdicts) -> anyhow::Result<()>,
    ) {
        Verdicts { id, why, report: self }.part(run);
        self.findings.sort_by_key(|finding| Reverse(finding.severity));
    }
}

/// Where one check puts its conclusions.
pub(crate) struct Verdicts<'a> {
    id: &'static str,
    why: &'static str,
    report: &'a mut Report,
}

impl Verdicts<'_> {
    pub fn pass(&mut self, found: impl Into<String>) {
        self.report.passed.push(Note { id: self.id, text: found.into() });
    }

    pub fn unchecked(&mut self, reason: impl Into<String>) {
        self.report.unchecked.push(Note { id: self.id, text: reason.into() });
    }

    /// A finding that only a person should fix.
    pub fn find(
        &mut self,
        severity: Severity,
        found: impl Into<String>,
        fix: impl IntoIterator<Item = impl Into<String>>,
    ) {
        self.add(severity, found.into(), fix.into_iter().map(Into::into).collect(), Vec::new());
    }

    /// A finding that `tune` can fix.
    pub fn tune(
        &mut self,
        severity: Severity,
        found: impl Into<String>,
        changes: impl IntoIterator<Item = Change>,
    ) {
        let changes: Vec<_> = changes.into_iter().collect();
        self.add(severity, found.into(), changes.iter().map(Change::command).collect(), changes);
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
