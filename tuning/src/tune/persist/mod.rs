//! Writes `tune`'s changes as sysctl.d, udev and systemd files, which make them again at each boot.
//!
//! A setting that is in force is no longer a finding. So each file starts from its earlier version,
//! and a second run drops nothing that the first one wrote.

mod file;
mod sysctl;
mod udev;
mod unit;

use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use penstock_host::Root;

use super::{Status, Step, explain, state};
use crate::host::check_that_tunes;
use file::{Entry, Format};
pub use unit::NAME as UNIT_NAME;

const FORMATS: [&Format; 3] = [&sysctl::FORMAT, &udev::FORMAT, &unit::FORMAT];

#[derive(Debug, Default)]
pub struct Persisted {
    pub files: Vec<PathBuf>,
    /// The settings that are left out, or that may not hold after a reboot.
    pub warnings: Vec<String>,
}

/// The files of an earlier run that are installed in the host's `/etc`.
pub fn installed(root: &Root) -> Vec<PathBuf> {
    let paths = FORMATS.iter().map(|format| format.installed_path());
    paths.filter(|path| root.exists(path)).map(|path| root.shown(&path)).collect()
}

/// Writes the steps that have not failed, and the changes that `apply` made since the last boot,
/// into `dir`, which is laid out as `/etc` is. No file is written unless all can be composed.
pub fn persist(root: &Root, steps: &[Step], dir: &Path) -> Result<Persisted> {
    let (mut entries, mut warnings) = (Vec::new(), Vec::new());
    for (path, value) in settings(root, steps)? {
        match entry(root, &path, &value, &mut warnings) {
            Ok(entry) => entries.push(entry),
            Err(reason) => warnings.push(format!("{path} is left out: {reason:#}")),
        }
    }
    let mut texts = Vec::new();
    for format in FORMATS {
        let own = entries.iter().filter(|(its, _)| its.path == format.path);
        let path = dir.join(format.path);
        let text = format.compose(earlier(root, format, &path)?, own.map(|(_, entry)| entry));
        texts.extend(text.map(|text| (path, text)));
    }
    for (path, text) in &texts {
        let written = replace(path, text).map_err(|cause| anyhow::Error::msg(explain(&cause)));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    warnings.dedup();
    Ok(Persisted { files: texts.into_iter().map(|(path, _)| path).collect(), warnings })
}

/// Each kernel file to set, with its value.
fn settings(root: &Root, steps: &[Step]) -> Result<Vec<(String, String)>> {
    let is_planned = |path: &str| steps.iter().any(|step| step.path == path);
    let applied = state::load(root)?.into_iter().filter_map(|(path, original)| {
        let value = root.value(&path).ok().filter(|value| *value != original)?;
        (!is_planned(&path)).then_some((path, value))
    });
    let planned = steps.iter().filter(|step| !matches!(step.status, Status::Failed(_)));
    Ok(applied.chain(planned.map(|step| (step.path.clone(), step.to.clone()))).collect())
}

/// Chooses the file that suits a setting, and words the setting for that file.
fn entry(
    root: &Root,
    path: &str,
    value: &str,
    warnings: &mut Vec<String>,
) -> Result<(&'static Format, Entry)> {
    ensure!(is_plain(value), "its value, {value:?}, is not a plain word or number");
    let id = check_that_tunes(path).context("tune never changes it")?;
    let (format, (subject, line)) = match path.split('/').collect::<Vec<_>>()[1..] {
        ["proc", "sys", ref key @ ..] => {
            let key = key.join(".");
            warnings.extend(sysctl::overrides(root, &key, value));
            (&sysctl::FORMAT, (key.clone(), sysctl::line(&key, value)))
        }
        ["sys", "block", disk, ref attribute @ ..] => {
            let matches = udev::match_disk(root, disk, warnings);
            (&udev::FORMAT, (disk.into(), udev::rule(&matches, &attribute.join("/"), value)?))
        }
        ["sys", "class", "net", card, ref attribute @ ..] => {
            let matches = udev::match_card(root, card, warnings);
            (&udev::FORMAT, (card.into(), udev::rule(&matches, &attribute.join("/"), value)?))
        }
        ["proc", "irq", irq, file] => {
            let pattern = unit::interrupt_pattern(root, irq, file)?;
            (&unit::FORMAT, (format!("interrupt {irq}"), unit::line(&pattern, value)))
        }
        ["sys", "devices", "system", "cpu", "cpufreq", _, file] => {
            let pattern = format!("/sys/devices/system/cpu/cpufreq/policy*/{file}");
            (&unit::FORMAT, ("every CPU".into(), unit::line(&pattern, value)))
        }
        _ => (&unit::FORMAT, ("the whole host".into(), unit::line(&crate::quoted(path), value))),
    };
    Ok((format, Entry { comment: format!("{id}: {}", subject.escape_debug()), line }))
}

/// Whether text means only itself to sysctl.d, udev, systemd and the shell.
fn is_plain(text: &str) -> bool {
    text.chars().all(|it| it.is_ascii_alphanumeric() || " ,._-/".contains(it))
}

/// The text of a file's earlier version: the one at `path`, or else the installed one.
fn earlier(root: &Root, format: &Format, path: &Path) -> Result<Option<String>> {
    let (text, source) = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let installed = format.installed_path();
            (root.read_if_any(&installed)?, root.shown(&installed))
        }
        found => {
            let read = found.and_then(|it| match it.is_file() {
                true => fs::read_to_string(path),
                false => Err(io::Error::other("it is not a regular file")),
            });
            (Some(read.with_context(|| format!("cannot use {}", path.display()))?), path.into())
        }
    };
    let is_foreign = text.as_ref().is_some_and(|text| !text.starts_with(file::FIRST_LINE));
    ensure!(!is_foreign, "{} was not written by tune. Move it away", source.display());
    Ok(text)
}

/// Replaces a file atomically, so that no boot reads half of it.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let dir = path.parent().expect("each format's path has a directory");
    fs::create_dir_all(dir)?;
    let mut temporary = tempfile::NamedTempFile::new_in(dir)?;
    temporary.write_all(text.as_bytes())?;
    temporary.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
    temporary.as_file().sync_all()?;
    temporary.persist(path)?;
    fs::File::open(dir)?.sync_all()
}
