//! Copies a log to another log directory while it is in use, and then switches it over.
//!
//! Segments are copied byte for byte, so no compaction or repair may run meanwhile, and a truncation
//! must be [reported](LogCopy::forget_above). Each step syncs what it wrote, which leaves the switch
//! little to do. [`future_dir`] describes the commit.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use penstock_core::{Offset, PartitionId, Uuid};

use super::{Log, Segment, Writeback};
use crate::disk::{Access, Disk, SharedDisk, parent};
use crate::future_dir::{self, Intent};
use crate::index::IndexChecksums;
use crate::segment::{self, Summary};
use crate::{AtPath, Result, StorageError, partition_dir};

const BUFFER_BYTES: u64 = 1 << 20;

/// What has been copied of a log so far.
#[derive(Debug)]
pub struct LogCopy {
    disk: SharedDisk,
    source: Arc<Path>,
    dir: PathBuf,
    tag: Uuid,
    intent: Intent,
    /// Whether the directory exists and records `intent`.
    is_recorded: bool,
    segments: BTreeMap<Offset, Copied>,
    /// The segments whose copies are to be removed.
    outdated: Vec<Offset>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Copied {
    bytes: u32,
    /// The segment's end offset when it was last copied from.
    end: Offset,
    /// The state of the segment's index files when they were copied.
    indexes: Option<IndexState>,
}

type IndexState = (IndexChecksums, Option<usize>);

/// The part of one segment that a step copies.
#[derive(Debug)]
struct Piece {
    summary: Summary,
    bytes: Range<u32>,
    /// Whether the segment is closed and synced, so that it can bypass the page cache.
    is_cold: bool,
    indexes: Option<IndexState>,
}

/// A job that copies the next part of a log.
#[derive(Debug)]
pub struct CopyStep {
    copy: Box<LogCopy>,
    pieces: Vec<Piece>,
    /// How many bytes the copy lacks before this step.
    missing: u64,
}

/// How a switch ended.
#[derive(Debug)]
pub enum Switched {
    /// The log is in its new directory. The old one is at `trash`, for the caller to remove.
    Done { log: Box<Log>, trash: PathBuf },
    /// The log is where it was, and the copy is of no use.
    Failed(Box<Log>, StorageError),
    /// The move is committed and not complete. Only a restart can complete it.
    Interrupted(StorageError),
}

impl LogCopy {
    /// An empty copy in `log_dir` of the log in `source`. No file exists before the first step.
    pub fn new(
        disk: SharedDisk,
        (partition, source): (PartitionId, Arc<Path>),
        log_dir: &Path,
        tag: Uuid,
    ) -> Box<Self> {
        let name = source.file_name().unwrap_or_default().to_string_lossy().into();
        let (dir, intent) =
            (future_dir::path(&source, log_dir, tag), Intent { partition, name, throttle: None });
        let (is_recorded, segments, outdated) = Default::default();
        Box::new(Self { disk, source, dir, tag, intent, is_recorded, segments, outdated })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Has the next step record the move's throttle, for the next start.
    pub fn set_throttle(&mut self, throttle: Option<NonZeroU64>) {
        self.is_recorded &= std::mem::replace(&mut self.intent.throttle, throttle) == throttle;
    }

    /// Whether the copy's directory exists, and would resume the move after a restart.
    pub fn is_recorded(&self) -> bool {
        self.is_recorded
    }

    /// Gives up the copy of each segment that reached past `offset`.
    pub fn forget_above(&mut self, offset: Offset) {
        let changed = self.segments.extract_if(.., |_, copied| copied.end > offset);
        self.outdated.extend(changed.map(|(base, _)| base));
    }

    fn of(&self, segment: &Segment) -> Copied {
        self.segments.get(&segment.summary.base).copied().unwrap_or_default()
    }

    fn run(&mut self, pieces: &[Piece]) -> Result<()> {
        let disk = &*self.disk;
        if !self.is_recorded {
            future_dir::create(disk, &self.dir, &self.intent)?;
            self.is_recorded = true;
        }
        while let Some(&base) = self.outdated.last() {
            segment::remove(disk, &self.dir, base)?;
            self.outdated.pop();
        }
        for Piece { summary: Summary { base, end, .. }, bytes, is_cold, indexes } in pieces {
            let paths = |it| [&*self.source, &self.dir].map(|dir| segment::path(dir, *base, it));
            // The entry comes first, so that the files of a piece that fails are removed in time.
            let copied = self.segments.entry(*base).or_default();
            copied.end = *end;
            let range = bytes.start.into()..bytes.end.into();
            copy_range(disk, paths(segment::LOG), range, *is_cold)?;
            copied.bytes = bytes.end;
            if indexes.is_some() {
                let mut extensions = segment::EXTENSIONS.iter().filter(|it| **it != segment::LOG);
                extensions.try_for_each(|extension| copy_file(disk, paths(extension)))?;
                copied.indexes = *indexes;
            }
        }
        Ok(())
    }

    /// Copies the last pieces and every file that is no segment's, and makes it all durable.
    fn complete(&mut self, pieces: &[Piece]) -> Result<()> {
        self.run(pieces)?;
        let disk = &*self.disk;
        for name in disk.list(&self.source)? {
            let of_segment =
                segment::parse_name(&name).is_some_and(|it| segment::EXTENSIONS.contains(&it.1));
            if !of_segment && name != future_dir::FILE_NAME {
                copy_file(disk, [self.source.join(&name), self.dir.join(name)])?;
            }
        }
        partition_dir::confirm(disk, &self.dir, self.intent.partition.topic)?;
        let promoted = self.dir.with_file_name(&self.intent.name);
        partition_dir::clear_for_new_replica(disk, &promoted, self.tag, &[])?;
        disk.sync_dir(&self.dir)
    }
}

/// Copies a range of one file to the same place in another, and syncs that one.
fn copy_range(
    disk: &dyn Disk,
    [from, to]: [PathBuf; 2],
    range: Range<u64>,
    is_cold: bool,
) -> Result<()> {
    let source = disk.open(&from, if is_cold { Access::Direct } else { Access::Read })?;
    let target = disk.open(&to, Access::Create)?;
    let mut buffer = vec![0; BUFFER_BYTES.min(range.end - range.start) as usize];
    for position in range.clone().step_by(BUFFER_BYTES as usize) {
        let buffer = &mut buffer[..BUFFER_BYTES.min(range.end - position) as usize];
        match is_cold {
            true => source.read_direct(buffer, position).at("read", &from)?,
            false => source.read_at(buffer, position).at("read", &from)?,
        }
        target.write_at(buffer, position).at("write", &to)?;
    }
    target.sync().synced(&to)?;
    if is_cold {
        target.evict(0..range.end);
    }
    Ok(())
}

/// Replaces a file with a durable copy of another, or removes it if that other does not exist.
fn copy_file(disk: &dyn Disk, [from, to]: [PathBuf; 2]) -> Result<()> {
    disk.remove(&to)?;
    match disk.open(&from, Access::Read) {
        Err(error) if error.is_not_found() => Ok(()),
        file => {
            let size = file?.size().at("read", &from)?;
            copy_range(disk, [from, to], 0..size, false)
        }
    }
}

impl CopyStep {
    /// How many bytes of segments the step copies.
    pub fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.bytes.len() as u64).sum()
    }

    /// Whether the step copies all that the log had when the step was made.
    pub fn is_last(&self) -> bool {
        self.bytes() == self.missing
    }

    /// Blocks. After an error the copy is still sound, unless the error is that of a sync.
    pub fn run(mut self) -> (Box<LogCopy>, Result<()>) {
        let outcome = self.check_space().and_then(|()| self.copy.run(&self.pieces));
        (self.copy, outcome)
    }

    /// Fails unless the rest of the log fits with room to spare for the disk's other partitions.
    fn check_space(&self) -> Result<()> {
        let log_dir = parent(&self.copy.dir);
        let space = self.copy.disk.space(log_dir)?;
        let (missing, usable) = (self.missing, space.usable_bytes());
        if missing + space.reserve_bytes() <= usable {
            return Ok(());
        }
        let cause = format!("{missing} more bytes would fill it, since it has {usable} to spare");
        Err(io::Error::new(io::ErrorKind::StorageFull, cause)).at("copy to", log_dir)
    }
}

impl Log {
    /// How many bytes of the log the copy lacks, and an offset below which it has every record.
    pub fn uncopied(&self, copy: &LogCopy) -> (u64, Offset) {
        let (mut missing, mut copied_to) = (0, self.end());
        for segment in self.segments.iter().rev() {
            let (Summary { base, end, size, .. }, bytes) =
                (segment.summary, copy.of(segment).bytes);
            if bytes < size {
                missing += u64::from(size - bytes);
                let share = i128::from(end - base) * i128::from(bytes) / i128::from(size);
                copied_to = base + share as i64;
            }
        }
        (missing, copied_to)
    }

    /// The job that copies up to `max_bytes` more. No compacted segment may wait for its swap.
    pub fn copy_step(&self, mut copy: Box<LogCopy>, max_bytes: u64) -> CopyStep {
        let pieces = self.pieces(&mut copy, Some(max_bytes));
        CopyStep { missing: self.uncopied(&copy).0, copy, pieces }
    }

    /// What to copy next, the oldest first. Without a limit, the pieces complete every segment.
    fn pieces(&self, copy: &mut LogCopy, max_bytes: Option<u64>) -> Vec<Piece> {
        let deleted = copy.segments.extract_if(.., |base, _| self.find_segment(*base).is_none());
        copy.outdated.extend(deleted.map(|(base, _)| base));
        let (mut pieces, mut room) = (Vec::new(), max_bytes.unwrap_or(u64::MAX));
        for (at, segment) in self.segments.iter().enumerate() {
            let (summary, copied) = (segment.summary, copy.of(segment));
            let taken = room.min((summary.size - copied.bytes).into());
            let bytes = copied.bytes..copied.bytes + taken as u32;
            let is_cold = at + 1 < self.segments.len() && summary.end <= self.synced_end;
            // Until a checkpoint has passed a segment, its index files may still change.
            let is_final = is_cold && bytes.end == summary.size && !segment.has_unstored_entries();
            let indexes = Some((segment.stored, segment.txn_indexed)).filter(|state| {
                (is_final || max_bytes.is_none()) && copied.indexes != Some(*state)
            });
            if taken > 0 || indexes.is_some() {
                pieces.push(Piece { summary, bytes, is_cold, indexes });
            }
            room -= taken;
        }
        pieces
    }

    /// Whether the log's files are all that its last checkpoint lists, and so can be switched.
    pub fn may_switch(&self) -> bool {
        !(self.needs_checkpoint_soon() || self.has_faults() || self.is_writing())
    }

    /// Copies the rest, and moves the log to the copy. Blocks, and no other job on the log may be in
    /// flight.
    pub fn switch_to(mut self: Box<Self>, mut copy: Box<LogCopy>) -> Switched {
        assert!(self.may_switch(), "the checkpoint must fit the copied files");
        let (pieces, disk) = (self.pieces(&mut copy, None), self.disk.clone());
        let trash = partition_dir::tagged_path(&self.dir, copy.tag, partition_dir::DELETED);
        if let Err(error) = copy.complete(&pieces).and_then(|()| disk.rename(&self.dir, &trash)) {
            return Switched::Failed(self, error);
        }
        let synced = disk.sync_dir(parent(&trash));
        match synced.and_then(|()| future_dir::promote(&*disk, &copy.dir, &copy.intent)) {
            Ok(dir) => {
                self.continue_in(dir);
                Switched::Done { log: self, trash }
            }
            Err(error) => Switched::Interrupted(error),
        }
    }

    fn continue_in(&mut self, dir: PathBuf) {
        self.release(true);
        self.segments.iter_mut().for_each(|segment| segment.mark_unverified(0..u32::MAX));
        for (_, path) in &mut self.kept {
            *path = dir.join(path.file_name().unwrap_or_default());
        }
        self.writeback = Writeback::from(self.active().summary.size);
        (self.dir, self.lagging) = (dir.into(), None);
        self.generation += 1;
    }
}
