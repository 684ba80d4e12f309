//! A file of lines that is renamed when it is full: `NAME.jsonl`, then `NAME.jsonl.1` and so on.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The number of files, the open one included.
const FILES: u64 = 4;

pub(super) struct RotatingFile {
    path: PathBuf,
    max_file_bytes: u64,
    is_failing: bool,
}

impl RotatingFile {
    /// `max_bytes` is for all the files together.
    pub fn open(dir: &Path, name: &str, max_bytes: u64) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o750).create(dir)?;
        let path = dir.join(format!("{name}.jsonl"));
        let file = Self { path, max_file_bytes: max_bytes / FILES, is_failing: false };
        file.open_at_line_start().map(|_| file)
    }

    /// Opens the file anew, since another program may have moved it, and returns its size too.
    fn open_at_line_start(&self) -> io::Result<(File, u64)> {
        let mut file =
            File::options().read(true).append(true).create(true).mode(0o640).open(&self.path)?;
        let (size, mut last) = (file.metadata()?.len(), *b"\n");
        if size > 0 {
            file.read_exact_at(&mut last, size - 1)?;
        }
        // A crash or a full disk may have cut the last line short.
        let added = if last == *b"\n" { 0 } else { file.write(b"\n")? };
        Ok((file, size + added as u64))
    }

    /// Appends whole lines, and returns whether that worked. A failure is logged once.
    pub fn append(&mut self, lines: &[u8], syncs: bool) -> bool {
        let outcome = self.try_append(lines, syncs);
        if let (Err(error), false) = (&outcome, self.is_failing) {
            tracing::error!("cannot write the audit log {}: {error}", self.path.display());
        }
        self.is_failing = outcome.is_err();
        outcome.is_ok()
    }

    fn try_append(&self, mut lines: &[u8], syncs: bool) -> io::Result<()> {
        while !lines.is_empty() {
            let (mut file, size) = self.open_at_line_start()?;
            let room = self.max_file_bytes.saturating_sub(size).min(lines.len() as u64) as usize;
            let is_end = |byte: &u8| *byte == b'\n';
            let first_end = lines.iter().position(is_end).filter(|_| size == 0);
            let Some(end) = lines[..room].iter().rposition(is_end).or(first_end) else {
                self.rotate()?;
                continue;
            };
            file.write_all(&lines[..=end])?;
            lines = &lines[end + 1..];
            if syncs {
                file.sync_data()?;
            }
        }
        Ok(())
    }

    fn rotate(&self) -> io::Result<()> {
        let name = |age: u64| match age {
            0 => self.path.clone(),
            _ => self.path.with_added_extension(age.to_string()),
        };
        (1..FILES).rev().try_for_each(|age| match fs::rename(name(age - 1), name(age)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        })
    }
}
