//! Reads a text file as editors and shells on any system save it.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 256 << 20;

/// UTF-8, or UTF-16 behind a byte order mark. Bytes that are neither can only be in names and
/// comments, and are replaced.
pub(crate) fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    ensure!(
        !text.contains('\0') && (bytes.len() as u64) < MAX_BYTES,
        "{} is not a text file in UTF-8, or in UTF-16 with a byte order mark",
        path.display()
    );
    Ok(text.replace('\u{feff}', ""))
}
