//! Reads a workload, driver or result file as text.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 256 << 20;

/// Decodes UTF-8, or the encoding that a byte order mark names. Invalid bytes become U+FFFD.
pub(crate) fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!((bytes.len() as u64) < MAX_BYTES, "{} is too large to be a text file", path.display());
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}
