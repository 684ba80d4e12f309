//! Makes the changes that the host's checks ask for, and undoes them.
//!
//! No setting is written until its old value is on disk, and none is forgotten until it is back.

mod state;

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;
use penstock_host::Root;

use crate::host::tuner_of;
use crate::report::{Change, Report};
use state::StateFile;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    Planned,
    Changed,
    /// A revert found the old value in place, or the setting's device gone.
    Unneeded,
    Failed(String),
}

#[derive(Debug)]
pub struct Step {
    /// The check that it belongs to.
    pub id: &'static str,
    pub path: String,
    /// `None` if it cannot be read.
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
        let id = tuner_of(&path).expect("a check declares the files that it changes");
        Step { id, path, from: Some(from), to, status: Status::Planned }
    });
    steps.collect()
}

/// Tries every step of a plan, whichever fail, and leaves the outcome in each.
pub fn apply(root: &Root, steps: &mut [Step]) -> Result<()> {
    if steps.is_empty() {
        return Ok(());
    }
    let file = StateFile::lock(root)?;
    let earlier = file.load()?;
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

/// Puts back what `apply` found, and adds a step for each value. What fails stays saved.
pub fn revert(root: &Root, steps: &mut Vec<Step>) -> Result<()> {
    if root.read_if_any(&state::path())?.is_none() {
        return Ok(());
    }
    let file = StateFile::lock(root)?;
    let mut originals = file.load()?;
    originals.retain(|path, original| {
        let id = tuner_of(path).expect("loading refuses other paths");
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

/// The kernel takes some values and then ignores them, so each is read back.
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
