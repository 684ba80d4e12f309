//! A segment's sparse offset and time indexes, held in memory in Kafka's file format.
//!
//! Indexes are derived data. The log's checkpoint holds their sizes and checksums, so the files
//! need no sync: a missing or corrupt index is rebuilt from the segment.
//!
//! The batches on both sides of an offset gap always have an entry. No checksum covers a batch's
//! base offset, and next to a gap the neighbouring batches do not determine it either.

use std::ops::Range;
use std::path::Path;

use penstock_core::Offset;
use penstock_core::batch::{Header, crc32c};
use serde::{Deserialize, Serialize};

use crate::disk::{Access, Disk};
use crate::segment::{self, OFFSET_INDEX, Summary, TIME_INDEX};
use crate::{AtPath, Result};

/// A batch's last offset relative to the segment's base, then the batch's position.
pub type OffsetEntry = [u8; 8];
/// The greatest timestamp so far, then its batch's last offset relative to the segment's base.
pub type TimeEntry = [u8; 12];

pub fn offset_entry(entry: &OffsetEntry) -> (i64, u32) {
    let both = u64::from_be_bytes(*entry);
    ((both >> 32) as i64, both as u32)
}

pub fn time_entry(entry: &TimeEntry) -> (i64, i64) {
    let [timestamp @ .., a, b, c, d] = *entry;
    (i64::from_be_bytes(timestamp), u32::from_be_bytes([a, b, c, d]).into())
}

/// The entries whose batches start within `bytes`.
pub fn entries_within(entries: &[OffsetEntry], bytes: Range<u32>) -> &[OffsetEntry] {
    let at = |position| entries.partition_point(|entry| offset_entry(entry).1 < position);
    &entries[at(bytes.start)..at(bytes.end.max(bytes.start))]
}

/// A position at or before the batch that holds the offset `relative` to the segment's base.
pub fn position_before(entries: &[OffsetEntry], relative: i64) -> u32 {
    let after = entries.partition_point(|entry| offset_entry(entry).0 <= relative);
    entries[..after].last().map_or(0, |entry| offset_entry(entry).1)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Indexes {
    offsets: Vec<OffsetEntry>,
    times: Vec<TimeEntry>,
    /// The batch sizes for the offset entries that were added since the files were read.
    sizes: Vec<u32>,
    /// The position of the last batch, if it has no entry and was added since the files were read.
    unindexed: Option<u32>,
    /// Whether the next batch follows damage, and so can be found only through an index entry.
    is_after_damage: bool,
}

/// The size and checksum of the offset index file and of the time index file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexChecksums([(u32, u32); 2]);

impl IndexChecksums {
    /// A value that matches no files, since an empty file's checksum is 0.
    pub const INVALID: Self = Self([(0, 1); 2]);
}

/// The unwritten end of each of the two index files, as a position and the bytes from there on.
#[derive(Debug)]
pub struct IndexTails([(u32, Vec<u8>); 2]);

const EXTENSIONS: [&str; 2] = [OFFSET_INDEX, TIME_INDEX];

impl Indexes {
    /// Adds a batch to the end of a segment.
    pub fn add(&mut self, summary: &mut Summary, header: &Header, interval_bytes: u32) {
        let (position, follows_gap) = (summary.size, header.base_offset() > summary.end);
        if let Some(before) = self.unindexed.replace(position).filter(|_| follows_gap) {
            self.push(summary.end - summary.base - 1, before, position - before);
        }
        summary.add(header);
        let distance = position - self.offsets.last().map_or(0, |last| offset_entry(last).1);
        if distance > interval_bytes || follows_gap || self.is_after_damage {
            self.push(header.last_offset() - summary.base, position, header.size() as u32);
            (self.unindexed, self.is_after_damage) = (None, false);
            self.note_newest(summary);
        }
    }

    fn push(&mut self, relative: i64, position: u32, size: u32) {
        self.offsets.push(((relative as u64) << 32 | u64::from(position)).to_be_bytes());
        self.sizes.push(size);
    }

    /// Extends a segment by damaged bytes, which end at position `size` and at offset `end`.
    pub fn add_damage(&mut self, summary: &mut Summary, size: u32, end: Offset) {
        (summary.size, summary.end) = (size, end);
        (self.unindexed, self.is_after_damage) = (None, true);
    }

    /// Adds a time entry for the segment's greatest timestamp. Kafka's tools take a closed
    /// segment's greatest timestamp from its last time entry.
    pub fn note_newest(&mut self, summary: &Summary) {
        let (timestamp, offset) = summary.newest;
        if timestamp > self.times.last().map_or(-1, |last| time_entry(last).0) {
            let mut entry = [0; 12];
            entry[..8].copy_from_slice(&timestamp.to_be_bytes());
            entry[8..].copy_from_slice(&((offset - summary.base) as u32).to_be_bytes());
            self.times.push(entry);
        }
    }

    /// A position at or before the batch that holds `offset`.
    pub fn position_before(&self, base: Offset, offset: Offset) -> u32 {
        position_before(&self.offsets, offset - base)
    }

    /// The position of the last indexed batch that starts at or before `position`.
    pub fn indexed_at_or_before(&self, position: u32) -> u32 {
        let after = self.offsets.partition_point(|entry| offset_entry(entry).1 <= position);
        self.offsets[..after].last().map_or(0, |entry| offset_entry(entry).1)
    }

    pub fn offsets(&self) -> &[OffsetEntry] {
        &self.offsets
    }

    /// Returns the position of the first indexed batch that ends at or after `offset`. Also returns
    /// the batch's size if the entries alone prove that no earlier batch reaches `offset`.
    pub fn batch_after(&self, base: Offset, offset: Offset) -> Option<(u32, Option<u32>)> {
        let at = self.offsets.partition_point(|entry| offset_entry(entry).0 < offset - base);
        Some((offset_entry(self.offsets.get(at)?).1, self.size_if_adjacent(at)))
    }

    /// An offset above those of every batch that starts before `position`, if the index has one.
    pub fn offset_past(&self, base: Offset, position: u32) -> Option<Offset> {
        let at = self.offsets.partition_point(|entry| offset_entry(entry).1 < position);
        Some(base + offset_entry(self.offsets.get(at)?).0)
    }

    /// The size of an entry's batch, if the batch is known to directly follow the previous entry's.
    fn size_if_adjacent(&self, at: usize) -> Option<u32> {
        let sized = at.checked_sub(self.offsets.len() - self.sizes.len() + 1)?;
        let &[size_before, size] = self.sizes[sized..].first_chunk()?;
        let [before, position] = [at - 1, at].map(|at| offset_entry(&self.offsets[at]).1);
        (before + size_before == position).then_some(size)
    }

    /// A position at or before the first batch with a timestamp of `timestamp` or later.
    pub fn position_before_time(&self, base: Offset, timestamp: i64) -> u32 {
        let after = self.times.partition_point(|entry| time_entry(entry).0 < timestamp);
        let last = self.times[..after].last();
        last.map_or(0, |entry| self.position_before(base, base + time_entry(entry).1))
    }

    /// Drops the entries from `offset` on. Returns a position at or before every remaining batch
    /// that the time index does not cover, and the time index's newest timestamp.
    pub fn truncate(&mut self, base: Offset, offset: Offset) -> (u32, (i64, Offset)) {
        self.offsets.retain(|entry| offset_entry(entry).0 < offset - base);
        (self.sizes, self.unindexed) = Default::default();
        self.times.retain(|entry| time_entry(entry).1 < offset - base);
        let (timestamp, relative) = self.times.last().map_or((-1, 0), time_entry);
        (self.position_before(base, offset), (timestamp, base + relative))
    }

    /// Whether either file has reached `segment.index.bytes`, leaving room for a closing entry.
    pub fn is_full(&self, max_bytes: u32) -> bool {
        let max_bytes = max_bytes as usize;
        self.offsets.len() >= max_bytes / 8 || self.times.len() + 1 >= max_bytes / 12
    }

    fn files(&self) -> [&[u8]; 2] {
        [self.offsets.as_flattened(), self.times.as_flattened()]
    }

    pub fn checksums(&self) -> IndexChecksums {
        IndexChecksums(self.files().map(|bytes| (bytes.len() as u32, crc32c(bytes))))
    }

    /// Whether entries were added since the files matched `stored`.
    pub fn has_grown_since(&self, stored: IndexChecksums) -> bool {
        self.files().map(<[u8]>::len) != stored.0.map(|(size, _)| size as usize)
    }

    pub fn tails(&self, stored: IndexChecksums) -> IndexTails {
        let files = self.files();
        IndexTails([0, 1].map(|i| (stored.0[i].0, files[i][stored.0[i].0 as usize..].to_vec())))
    }

    /// Reads index file `i`, or returns `None` if its contents do not match `stored`.
    fn read_file(
        disk: &dyn Disk,
        dir: &Path,
        (base, stored): (Offset, IndexChecksums),
        i: usize,
    ) -> Result<Option<Vec<u8>>> {
        let (size, crc) = stored.0[i];
        let contents = match disk.read(&segment::path(dir, base, EXTENSIONS[i])) {
            Err(error) if error.unreadable_file().is_some() => None,
            other => other?,
        };
        Ok(contents.and_then(|mut contents| {
            contents.truncate(size as usize);
            (contents.len() == size as usize && crc32c(&contents) == crc).then_some(contents)
        }))
    }

    /// Reads only the offset index. Returns no entries if the file does not match `stored`.
    pub fn read_offsets(
        disk: &dyn Disk,
        dir: &Path,
        base: Offset,
        stored: IndexChecksums,
    ) -> Vec<OffsetEntry> {
        let contents = Self::read_file(disk, dir, (base, stored), 0).ok().flatten();
        contents.unwrap_or_default().as_chunks().0.to_vec()
    }

    /// Reads both index files, or returns `None` if they do not match `stored`.
    pub fn read(
        disk: &dyn Disk,
        dir: &Path,
        base: Offset,
        stored: IndexChecksums,
    ) -> Result<Option<Self>> {
        let read = |i| Self::read_file(disk, dir, (base, stored), i);
        Ok(read(0)?.zip(read(1)?).map(|(offsets, times)| Self {
            offsets: offsets.as_chunks().0.to_vec(),
            times: times.as_chunks().0.to_vec(),
            ..Self::default()
        }))
    }

    /// Writes both files whole. A failure only causes a later rebuild, so that a log on a full disk
    /// stays readable.
    pub fn store(&self, disk: &dyn Disk, dir: &Path, base: Offset) {
        if let Err(error) = self.tails(IndexChecksums::default()).write(disk, dir, base) {
            tracing::warn!("{error}; the index will be rebuilt when it is next needed");
        }
    }
}

impl IndexTails {
    pub fn write(&self, disk: &dyn Disk, dir: &Path, base: Offset) -> Result<()> {
        for ((position, bytes), extension) in self.0.iter().zip(EXTENSIONS) {
            let path = segment::path(dir, base, extension);
            let file = disk.open(&path, Access::Create)?;
            let end = u64::from(*position) + bytes.len() as u64;
            file.write_at(bytes, (*position).into()).at("write", &path)?;
            if file.size().at("write", &path)? != end {
                file.set_size(end).at("write", &path)?;
            }
        }
        Ok(())
    }
}
