//! The page that `--report` names.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};

fn unwritable(path: &Path) -> String {
    format!("cannot write the report to {}", path.display())
}

/// Checks that the report can be written, so that a long run does not fail at its end.
pub fn check(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "{}: it is a directory", unwritable(path));
    let mut place = std::path::absolute(path).with_context(|| unwritable(path))?;
    if !place.exists() {
        place.pop();
    }
    access(&place, AccessFlags::W_OK)
        .map_err(std::io::Error::from)
        .with_context(|| unwritable(path))
}

pub fn write(path: &Path, page: &str) -> Result<()> {
    std::fs::write(path, page).with_context(|| unwritable(path))
}
