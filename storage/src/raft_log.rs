//! The controller's Raft log: one file of checksummed frames, each an atomic write.
//!
//! The first frame arrives by rename and each later one is synced before the next begins, so only
//! the last can be torn. A bad frame anywhere else is damage, and is never cut.

use std::path::{Path, PathBuf};

use crc_fast::CrcAlgorithm::Crc32Iscsi;
use penstock_core::metadata::{self, FormatError, RaftState};

use crate::disk::{Access, File, SharedDisk};
use crate::{AtPath, Result, StorageError};

/// The folder within the metadata directory.
const FOLDER: &str = "metadata";
const FILE: &str = "raft.log";
const MAGIC: &[u8; 8] = b"PENSRAFT";
const VERSION: u32 = 1;
const PREAMBLE_BYTES: usize = MAGIC.len() + 4;
/// The body's length, the body's checksum, and a checksum of those two and the frame's position.
const HEADER_BYTES: usize = 16;

/// Every call blocks. After an error the node must stop: Raft has counted on the write.
#[derive(Debug)]
pub struct RaftLog {
    disk: SharedDisk,
    path: PathBuf,
    /// `None` until the first write.
    file: Option<File>,
    end: u64,
}

impl RaftLog {
    /// Opens the log in `metadata_dir`, and returns what it holds, all of it durable.
    pub fn open(disk: SharedDisk, metadata_dir: &Path) -> Result<(Self, RaftState)> {
        let folder = metadata_dir.join(FOLDER);
        let path = folder.join(FILE);
        disk.create_dir(&folder)?;
        disk.sync_dir(metadata_dir)?;
        let Some(contents) = disk.read(&path)? else {
            return Ok((Self { disk, path, file: None, end: 0 }, RaftState::default()));
        };
        let (state, end) = replay(&contents, &path)?;
        let file = disk.open(&path, Access::Write)?;
        if end < contents.len() {
            tracing::warn!(
                "cutting {} bytes from the end of {}: a crash interrupted the last write",
                contents.len() - end,
                path.display()
            );
            file.set_size(end as u64).at("truncate", &path)?;
        }
        // A killed process may have left its last write in the page cache only.
        file.sync().synced(&path)?;
        disk.sync_dir(&folder)?;
        Ok((Self { disk, path, file: Some(file), end: end as u64 }, state))
    }

    /// Returns once the write is durable. One with a snapshot starts the file afresh.
    pub fn write(&mut self, write: &RaftState) -> Result<()> {
        let body = metadata::encode(write);
        if let (Some(file), None) = (&self.file, &write.snapshot) {
            let frame = [&header(&body, self.end)[..], &body].concat();
            file.write_at(&frame, self.end).at("write", &self.path)?;
            file.sync().synced(&self.path)?;
            self.end += frame.len() as u64;
            return Ok(());
        }
        let header = header(&body, PREAMBLE_BYTES as u64);
        let contents = [&MAGIC[..], &VERSION.to_be_bytes(), &header, &body].concat();
        self.disk.replace(&self.path, &contents)?;
        self.file = Some(self.disk.open(&self.path, Access::Write)?);
        self.end = contents.len() as u64;
        Ok(())
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    (crc_fast::checksum(Crc32Iscsi, bytes) as u32).to_be_bytes()
}

/// Covering the position keeps bytes inside a torn frame from passing for a frame of their own.
fn seal(fields: &[u8], position: u64) -> [u8; 4] {
    checksum(&[fields, &position.to_be_bytes()].concat())
}

fn header(body: &[u8], position: u64) -> Vec<u8> {
    let fields = [&(body.len() as u64).to_be_bytes()[..], &checksum(body)].concat();
    [&fields[..], &seal(&fields, position)].concat()
}

/// The body of the frame at `position`, if there is a whole one.
fn frame_at(contents: &[u8], position: usize) -> Option<&[u8]> {
    let (header, rest) = contents.get(position..)?.split_first_chunk::<HEADER_BYTES>()?;
    let body = rest.get(..usize::try_from(u64::from_be_bytes(*header.first_chunk()?)).ok()?)?;
    let whole = !body.is_empty()
        && header[12..] == seal(&header[..12], position as u64)
        && header[8..12] == checksum(body);
    whole.then_some(body)
}

/// The state that the frames add up to, and where the last whole one ends.
fn replay(contents: &[u8], path: &Path) -> Result<(RaftState, usize)> {
    let from_the_future = |version| StorageError::FromTheFuture { path: path.into(), version };
    let version = contents.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
    match version.copied().map(u32::from_be_bytes) {
        Some(VERSION) => {}
        Some(version) if version > VERSION => return Err(from_the_future(version)),
        _ => return Err(StorageError::damaged(path, "it does not begin as a Raft log does")),
    }
    let (mut state, mut end) = (RaftState::default(), PREAMBLE_BYTES);
    while let Some(body) = frame_at(contents, end) {
        state.absorb(metadata::decode(body).map_err(|error| match error {
            FormatError::FromTheFuture(version) => from_the_future(version.into()),
            FormatError::Malformed => {
                StorageError::damaged(path, format!("the write at byte {end} is malformed"))
            }
        })?);
        end += HEADER_BYTES + body.len();
    }
    if end == PREAMBLE_BYTES || (end..contents.len()).any(|at| frame_at(contents, at).is_some()) {
        let what = format!(
            "the write at byte {end} fails its checksum. If a majority of the controllers is \
             running, remove the file and this node will refill from them"
        );
        return Err(StorageError::damaged(path, what));
    }
    Ok((state, end))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use penstock_core::NodeId;
    use penstock_core::metadata::{Entry, Image, RaftId, Snapshot};

    use super::*;
    use crate::disk::{Disk, MemoryDisk};

    const PATH: &str = "/metadata/raft.log";

    fn open(disk: &MemoryDisk) -> Result<(RaftLog, RaftState)> {
        RaftLog::open(Arc::new(disk.clone()), Path::new("/"))
    }

    /// An append, an overwrite of the tail or a snapshot.
    fn next_write(state: &RaftState, rng: &mut fastrand::Rng) -> RaftState {
        let term = state.term + 1;
        let base = state.snapshot.as_ref().map_or(0, |snapshot| snapshot.image.index);
        let after = rng.u64(base..=base + state.entries.len() as u64);
        let image = Arc::new(Image { index: after, ..Image::default() });
        let entries = (after + 1..after + rng.u64(1..4)).map(|index| Entry {
            index,
            term,
            changes_quorum: false,
            records: vec![index as u8; 40].into(),
        });
        let snapshot = (rng.u8(..5) == 0).then_some(Snapshot { term, image });
        let id = Some(RaftId::founding(NodeId(1)));
        RaftState { id, term, vote: id, commit: base, snapshot, entries: entries.collect() }
    }

    #[test]
    fn a_crash_keeps_every_finished_write_and_all_or_none_of_the_last() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let disk = MemoryDisk::default();
            let (mut finished, mut attempted) = <(RaftState, RaftState)>::default();
            for _ in 0..6 {
                let (mut log, found) = open(&disk).unwrap();
                assert!(found == finished || found == attempted, "seed {seed}");
                attempted = found;
                disk.fail_after(Some(rng.u64(..16)));
                loop {
                    finished = attempted.clone();
                    let write = next_write(&finished, &mut rng);
                    attempted.absorb(write.clone());
                    if log.write(&write).is_err() {
                        break;
                    }
                }
                disk.fail_after(None);
                if rng.bool() {
                    disk.lose_power(&mut rng);
                }
            }
        }
    }

    fn three_writes() -> (MemoryDisk, Vec<u8>, usize) {
        let disk = MemoryDisk::default();
        let (mut log, _) = open(&disk).unwrap();
        let mut last_start = 0;
        for term in 1..=3 {
            last_start = log.end as usize;
            log.write(&RaftState { term, ..RaftState::default() }).unwrap();
        }
        let contents = disk.read(Path::new(PATH)).unwrap().unwrap();
        (disk, contents, last_start)
    }

    #[test]
    fn damage_before_the_last_write_is_reported_and_left_in_place() {
        let (disk, contents, last_start) = three_writes();
        for at in 0..last_start {
            let mut damaged = contents.clone();
            damaged[at] ^= 1;
            disk.write(Path::new(PATH), &damaged).unwrap();
            assert!(open(&disk).is_err(), "byte {at}");
            assert_eq!(disk.read(Path::new(PATH)).unwrap(), Some(damaged));
        }
    }

    #[test]
    fn a_log_from_a_newer_release_is_refused() {
        let (disk, mut contents, _) = three_writes();
        contents[PREAMBLE_BYTES - 1] = 2;
        disk.write(Path::new(PATH), &contents).unwrap();
        assert!(matches!(open(&disk), Err(StorageError::FromTheFuture { version: 2, .. })));
    }
}
