//! The controller's Raft log: one file of checksummed frames, each an atomic write.
//!
//! The first frame is written by rename, and each later frame is synced before the next begins. So
//! only the last frame can be torn, and only if it lies past the [recovery point](recovery_point).
//! A bad frame anywhere else is damage, and is never truncated.

mod recovery_point;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::path::{Path, PathBuf};

use crc_fast::CrcAlgorithm::Crc32Iscsi;
use penstock_core::metadata::{self, FormatError, RaftState};
use penstock_core::sabotage::{Rule, is_removed};

use self::recovery_point::Generation;
use crate::disk::{Access, File, SharedDisk, parent};
use crate::{AtPath, Result, StorageError};

/// The folder within the metadata directory.
const FOLDER: &str = "metadata";
const FILE: &str = "raft.log";
/// The file that holds the bytes that were last truncated from the log.
const TORN_FILE: &str = "raft.log.torn";
const MAGIC: &[u8; 8] = b"PENSRAFT";
const VERSION: u32 = 1;
const PREAMBLE_BYTES: usize = MAGIC.len() + 4;
/// The size of a frame's header: the body's length, the body's checksum, and a checksum of those
/// two fields and the frame's position.
const HEADER_BYTES: usize = 16;
const REMEDY: &str = "If a majority of the controllers is running, remove the file and this node will replicate the log from them";

/// The open Raft log. Every call blocks. An error must stop the node, as Raft relied on the write.
#[derive(Debug)]
pub struct RaftLog {
    disk: SharedDisk,
    path: PathBuf,
    /// The log's file, or `None` until the first write.
    file: Option<File>,
    generation: Generation,
    end: u64,
}

impl RaftLog {
    /// Opens the log in `metadata_dir`, and returns its state, all of which is durable.
    pub fn open(disk: SharedDisk, metadata_dir: &Path) -> Result<(Self, RaftState)> {
        let folder = metadata_dir.join(FOLDER);
        let path = folder.join(FILE);
        disk.create_dir(&folder)?;
        // The log has the credentials of cluster links.
        disk.make_private(&folder)?;
        disk.sync_dir(metadata_dir)?;
        let Some(contents) = disk.read(&path)? else {
            // Remove the old recovery point, since a new log may begin with the same frame.
            disk.remove(&folder.join(recovery_point::FILE))?;
            disk.sync_dir(&folder)?;
            let log = Self { disk, path, file: None, generation: Generation::default(), end: 0 };
            return Ok((log, RaftState::default()));
        };
        let (state, last) = replay(&contents, &path)?;
        let generation = recovery_point::generation(&contents);
        let (synced, end) = (recovery_point::read(&*disk, &folder, generation)?, last.end);
        if end < synced && !is_removed(Rule::RaftRecoveryPoint) {
            let what = format!(
                "it was synced up to byte {synced}, and is intact only up to byte {end}. {REMEDY}. \
                 Otherwise restore it, or remove {} to give up the changes after that byte",
                folder.join(recovery_point::FILE).display()
            );
            return Err(StorageError::damaged(&path, what));
        }
        let file = disk.open(&path, Access::Write)?;
        if end < contents.len() {
            let kept = folder.join(TORN_FILE);
            disk.replace(&kept, &contents[end..])?;
            tracing::warn!(
                "truncating {} by {} bytes, which hold no complete write and are not known to have \
                 been synced, as after a crash; they are kept in {}",
                path.display(),
                contents.len() - end,
                kept.display()
            );
            file.set_size(end as u64).at("truncate", &path)?;
        }
        if synced < end {
            // The last write may be only in the page cache. If its sync failed, the kernel counts
            // its pages as clean, and another sync would skip them unless they are rewritten.
            file.write_at(&contents[last.clone()], last.start as u64).at("write", &path)?;
        }
        file.sync().synced(&path)?;
        disk.sync_dir(&folder)?;
        let generation = generation.expect("the log has a whole first frame");
        let log = Self { disk, path, file: Some(file), generation, end: end as u64 };
        log.advance_recovery_point();
        Ok((log, state))
    }

    /// Returns once the write is durable. A write with a snapshot replaces the whole file.
    pub fn write(&mut self, write: &RaftState) -> Result<()> {
        let body = metadata::encode(write.level, write);
        if let (Some(file), None) = (&self.file, &write.snapshot) {
            let frame = [&header(&body, self.end)[..], &body].concat();
            file.write_at(&frame, self.end).at("write", &self.path)?;
            file.sync().synced(&self.path)?;
            self.end += frame.len() as u64;
        } else {
            let header = header(&body, PREAMBLE_BYTES as u64);
            let contents = [&MAGIC[..], &VERSION.to_be_bytes(), &header, &body].concat();
            self.disk.replace(&self.path, &contents)?;
            self.file = Some(self.disk.open(&self.path, Access::Write)?);
            self.generation = recovery_point::generation(&contents).expect("it has a frame");
            self.end = contents.len() as u64;
        }
        self.advance_recovery_point();
        Ok(())
    }

    /// Copies the log to a file beside it whose name ends in `suffix`, and returns that file's path.
    pub fn keep_copy(&self, suffix: &str) -> Result<PathBuf> {
        let copy = self.path.with_file_name(format!("{FILE}.{suffix}"));
        self.disk.replace(&copy, &self.disk.read(&self.path)?.unwrap_or_default())?;
        Ok(copy)
    }

    /// Stores the recovery point. A failure leaves an earlier one or none, which is safe.
    fn advance_recovery_point(&self) {
        let _ = recovery_point::write(&*self.disk, parent(&self.path), self.generation, self.end);
    }

    /// Makes the recovery point durable, for a clean shutdown.
    pub fn sync_recovery_point(&self) -> Result<()> {
        let folder = parent(&self.path);
        let file = recovery_point::write(&*self.disk, folder, self.generation, self.end)?;
        file.sync().synced(&folder.join(recovery_point::FILE))?;
        self.disk.sync_dir(folder)
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    (crc_fast::checksum(Crc32Iscsi, bytes) as u32).to_be_bytes()
}

/// The header's checksum. It covers the position, so that bytes inside a torn frame cannot pass for
/// another frame.
fn header_checksum(fields: &[u8], position: u64) -> [u8; 4] {
    checksum(&[fields, &position.to_be_bytes()].concat())
}

fn header(body: &[u8], position: u64) -> Vec<u8> {
    let fields = [&(body.len() as u64).to_be_bytes()[..], &checksum(body)].concat();
    [&fields[..], &header_checksum(&fields, position)].concat()
}

/// The body of the frame at `position`, if there is a whole one.
fn frame_at(contents: &[u8], position: usize) -> Option<&[u8]> {
    let (header, rest) = contents.get(position..)?.split_first_chunk::<HEADER_BYTES>()?;
    let body = rest.get(..usize::try_from(u64::from_be_bytes(*header.first_chunk()?)).ok()?)?;
    let whole = !body.is_empty()
        && header[12..] == header_checksum(&header[..12], position as u64)
        && header[8..12] == checksum(body);
    whole.then_some(body)
}

/// Returns the state that the frames add up to, and the position of the last whole frame.
fn replay(contents: &[u8], path: &Path) -> Result<(RaftState, Range<usize>)> {
    let from_the_future = |version| StorageError::FromTheFuture { path: path.into(), version };
    let version = contents.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
    match version.copied().map(u32::from_be_bytes) {
        Some(VERSION) => {}
        Some(version) if version > VERSION => return Err(from_the_future(version)),
        _ => return Err(StorageError::damaged(path, "it does not begin as a Raft log does")),
    }
    let (mut state, mut start, mut end) = (RaftState::default(), PREAMBLE_BYTES, PREAMBLE_BYTES);
    while let Some(body) = frame_at(contents, end) {
        state.merge(metadata::decode(body).map_err(|error| match error {
            FormatError::FromTheFuture(version) => from_the_future(version.into()),
            FormatError::Malformed => {
                StorageError::damaged(path, format!("the write at byte {end} is malformed"))
            }
        })?);
        (start, end) = (end, end + HEADER_BYTES + body.len());
    }
    if end == PREAMBLE_BYTES || (end..contents.len()).any(|at| frame_at(contents, at).is_some()) {
        let what = format!("the write at byte {end} fails its checksum. {REMEDY}");
        return Err(StorageError::damaged(path, what));
    }
    Ok((state, start..end))
}
