//! Applies the changes that the host's checks recommend, reverts them, and writes them as files.
//!
//! No setting is written until its old value is saved on disk, and no saved value is dropped until
//! it has been restored.

mod persist;
mod state;

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;
use penstock_host::Root;

use crate::host::check_that_tunes;
use crate::report::{Change, Report};
pub use persist::{Persisted, UNIT_NAME, installed, persist};
use state::StateFile;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    Planned,
    Changed,
    /// A revert found the old value already in place, or found the setting's device gone.
    Unneeded,
    Failed(String),
}

#[derive(Debug)]
pub struct Step {
    /// The id of the check that the step belongs to.
    pub id: &'static str,
    pub path: String,
    /// The current value, or `None` if it cannot be read.
    pub from: Option<String>,
    pub to: String,
    pub status: Status,
}

/// Where the old values are kept.
pub fn state_path(root: &Root) -> PathBuf {
    root.shown(&state::path())
}

pub fn plan(report: &Report) -> Vec<Step> {
    let changes = report.findings.iter().flat_map(|finding| &finding.changes);
    let steps = changes.cloned().map(|Change { path, from, to }| {
        let id = check_that_tunes(&path).expect("a check declares the files that it changes");
        Step { id, path, from: Some(from), to, status: Status::Planned }
    });
    steps.collect()
}

/// Tries every step of a plan, even after a failure, and records the outcome in each step.
pub fn apply(root: &Root, steps: &mut [Step]) -> Result<()> {
    if steps.is_empty() {
        return Ok(());
    }
    let file = StateFile::lock(root)?;
    let earlier = state::load(root)?;
    let mut originals = earlier.clone();
    for step in &*steps {
        if let Some(from) = &step.from {
            originals.entry(step.path.clone()).or_insert_with(|| from.clone());
        }
    }
    file.save(&originals)?;
    for step in steps {
        step.status = set(root, &step.path, &step.to);
        if !earlier.contains_key(&step.path) && root.value(&step.path).ok() == step.from {
            originals.remove(&step.path);
        }
    }
    file.save(&originals)
}

/// Restores the values that `apply` saved, and adds a step for each. A value that cannot be
/// restored stays saved.
pub fn revert(root: &Root, steps: &mut Vec<Step>) -> Result<()> {
    if root.read_if_any(&state::path())?.is_none() {
        return Ok(());
    }
    let file = StateFile::lock(root)?;
    let mut originals = state::load(root)?;
    originals.retain(|path, original| {
        let id = check_that_tunes(path).expect("loading refuses other paths");
        let from = root.value(path).ok();
        let is_gone = matches!(root.read_if_any(path), Ok(None));
        let is_needed = !is_gone && from.as_ref() != Some(original);
        let status = if is_needed { set(root, path, original) } else { Status::Unneeded };
        let has_failed = matches!(status, Status::Failed(_));
        steps.push(Step { id, path: path.clone(), from, to: original.clone(), status });
        has_failed
    });
    file.save(&originals)
}

/// Writes a setting and reads it back, since the kernel accepts some values and then ignores them.
fn set(root: &Root, path: &str, value: &str) -> Status {
    Status::Failed(match root.write(path, value).map(|()| root.value(path)) {
        Ok(Ok(now)) if now == value => return Status::Changed,
        Ok(Ok(now)) => format!("it reads back as {now}"),
        Ok(Err(error)) => format!("{error:#}"),
        Err(error) => explain(&error),
    })
}

fn explain(error: &std::io::Error) -> String {
    match error.kind() {
        ErrorKind::PermissionDenied => "permission denied. Run it as root".into(),
        ErrorKind::ReadOnlyFilesystem => {
            "it is read-only here. In a container, tune the host".into()
        }
        _ => error.to_string(),
    }
}
