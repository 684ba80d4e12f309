//! One `.log` file: its name, a summary of what it holds, and a cursor over its batches.

use std::cell::Cell;
use std::io;
use std::path::{Path, PathBuf};

use penstock_core::Offset;
use penstock_core::batch::{HEADER_BYTES, Header};
use serde::{Deserialize, Serialize};

use crate::disk::{Disk, DiskFile};
use crate::error::is_unreadable;

pub const LOG: &str = "log";
pub const OFFSET_INDEX: &str = "index";
pub const TIME_INDEX: &str = "timeindex";
pub const TRANSACTION_INDEX: &str = "txnindex";
pub const EXTENSIONS: [&str; 4] = [LOG, OFFSET_INDEX, TIME_INDEX, TRANSACTION_INDEX];

/// How much a cursor reads at a time when it scans a whole file.
pub const SCAN_BYTES: usize = 256 << 10;

pub fn path(dir: &Path, base: Offset, extension: &str) -> PathBuf {
    dir.join(format!("{base:020}.{extension}"))
}

pub fn remove(disk: &dyn Disk, dir: &Path, base: Offset) -> crate::Result<()> {
    EXTENSIONS.iter().try_for_each(|extension| disk.remove(&path(dir, base, extension)))
}

/// The base offset and the extension in the name of one of a segment's files.
pub fn parse_name(name: &str) -> Option<(Offset, &str)> {
    let (digits, extension) = name.split_once('.')?;
    let well_formed = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit());
    Some((Offset(digits.parse().ok().filter(|_| well_formed)?), extension))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub base: Offset,
    /// The offset after the last batch.
    pub end: Offset,
    pub size: u32,
    pub created_ms: i64,
    /// The first batch's max timestamp, from which rolling by time counts.
    pub first_timestamp: i64,
    /// The greatest timestamp, and the last offset of the first batch to have it.
    pub newest: (i64, Offset),
}

impl Summary {
    pub fn empty(base: Offset, created_ms: i64) -> Self {
        Self { base, end: base, size: 0, created_ms, first_timestamp: -1, newest: (-1, base) }
    }

    pub fn add(&mut self, header: &Header) {
        if self.size == 0 {
            self.first_timestamp = header.max_timestamp();
        }
        if header.max_timestamp() > self.newest.0 {
            self.newest = (header.max_timestamp(), header.last_offset());
        }
        self.end = header.next_offset();
        self.size += header.size() as u32;
    }
}

/// Whether a read may wait for the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Never,
    Allowed,
    /// Every read goes to the device.
    Direct,
}

/// Reads a file through a window. Damage is reported as [`io::ErrorKind::InvalidData`].
pub struct Cursor<'a> {
    file: &'a dyn DiskFile,
    size: u32,
    wait: Wait,
    read_ahead: usize,
    /// The cursor does not read ahead past this position.
    read_ahead_limit: u32,
    /// The read buffer, whose first `filled` bytes hold the file's data from `window_at` on.
    window: Vec<u8>,
    filled: usize,
    window_at: u32,
}

thread_local! {
    /// A small buffer left by a dropped cursor, so that a fetch need not allocate and clear one.
    static SPARE_WINDOW: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        if (1..=16 << 10).contains(&self.window.capacity()) {
            SPARE_WINDOW.set(std::mem::take(&mut self.window));
        }
    }
}

pub fn damage(position: u32, what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("at byte {position}, {what}"))
}

impl<'a> Cursor<'a> {
    pub fn new(file: &'a dyn DiskFile, size: u32, read_ahead: usize, wait: Wait) -> Self {
        let (window, read_ahead_limit) = (SPARE_WINDOW.take(), size);
        Self { file, size, wait, read_ahead, read_ahead_limit, window, filled: 0, window_at: 0 }
    }

    pub fn limit_read_ahead(&mut self, position: u32) {
        self.read_ahead_limit = position.min(self.size);
    }

    /// Returns the bytes if they are already in the window.
    pub fn held(&self, position: u32, size: usize) -> Option<&[u8]> {
        let start = position.checked_sub(self.window_at)? as usize;
        self.window[..self.filled].get(start..start + size)
    }

    pub fn bytes(&mut self, position: u32, size: usize) -> io::Result<&[u8]> {
        let left = self.size.saturating_sub(position) as usize;
        if size > left {
            return Err(damage(position, "the file ends in the middle of a batch"));
        }
        if self.held(position, size).is_none() {
            let ahead =
                self.read_ahead.min(self.read_ahead_limit.saturating_sub(position) as usize);
            match self.fill(position, size.max(ahead)) {
                // The fault may lie past the bytes that are wanted.
                Err(error) if ahead > size && is_unreadable(&error) => self.fill(position, size)?,
                other => other?,
            }
        }
        Ok(self.held(position, size).expect("the window was just filled"))
    }

    fn fill(&mut self, position: u32, size: usize) -> io::Result<()> {
        self.window.resize(size.max(self.window.len()), 0);
        self.filled = 0;
        let window = &mut self.window[..size];
        match self.wait {
            Wait::Never => self.file.read_cached(window, position.into())?,
            Wait::Allowed => self.file.read_at(window, position.into())?,
            Wait::Direct => self.file.read_direct(window, position.into())?,
        }
        (self.filled, self.window_at) = (size, position);
        Ok(())
    }

    /// The header of a batch that lies wholly within the file.
    pub fn header(&mut self, position: u32) -> io::Result<Header> {
        let header = Header::read(self.bytes(position, HEADER_BYTES)?);
        let header = header.map_err(|fault| damage(position, fault))?;
        header
            .filter(|header| header.size() <= (self.size - position) as usize)
            .ok_or_else(|| damage(position, "the file ends in the middle of a batch"))
    }

    /// Reads a batch's records, and verifies their checksum.
    pub fn records(&mut self, position: u32, header: &Header) -> io::Result<&[u8]> {
        let records = self.bytes(position + HEADER_BYTES as u32, header.size() - HEADER_BYTES)?;
        header.verify(records).map_err(|fault| damage(position, fault))?;
        Ok(records)
    }

    /// The position of the first batch from `position` on that `wanted` rejects, or else the end.
    pub fn run_end(&mut self, position: u32, wanted: impl Fn(&Header) -> bool) -> io::Result<u32> {
        Ok(self.find(position, |header| !wanted(header))?.map_or(self.size, |found| found.0))
    }

    /// The first batch from `position` on that `wanted` accepts, and where it lies.
    pub fn find(
        &mut self,
        mut position: u32,
        mut wanted: impl FnMut(&Header) -> bool,
    ) -> io::Result<Option<(u32, Header)>> {
        while position < self.size {
            let header = self.header(position)?;
            if wanted(&header) {
                return Ok(Some((position, header)));
            }
            position += header.size() as u32;
        }
        Ok(None)
    }
}
