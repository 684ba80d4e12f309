//! Rewrites a damaged range in place, with the same batches from another replica.
//!
//! Batches are written only if they match what the range held: the same offsets under the same
//! leader epochs, filling the same bytes. Replicas compact independently, and batches from a
//! replica that is ahead or behind could bring back a deleted key or an aborted record.

use std::ops::Range;
use std::path::PathBuf;

use penstock_core::batch::{Batch, Header};
use penstock_core::{LeaderEpoch, Offset};

use super::Log;
use super::excerpt::Excerpt;
use crate::disk::{Access, SharedDisk, parent};
use crate::epochs::Epochs;
use crate::index::{entries_within, offset_entry};
use crate::segment::{self, Cursor, Wait};
use crate::verify::{Damage, Expected, Verifier};
use crate::{AtPath, Result};

/// The most bytes that are buffered before they are proven to fit the range.
const MAX_UNPROVEN_BYTES: usize = 128 << 20;

/// The remaining work of one damaged range's repair.
#[derive(Debug)]
pub struct Repair {
    damage: Damage,
    epochs: Epochs,
    /// Whether the log's epochs were rebuilt over this damage, so only the next epoch is certain.
    has_unsure_epochs: bool,
    /// Whether the range had no offset gap, so that batches without gaps must be the same batches.
    is_dense: bool,
    /// Whether the range ends its segment, where a truncation may have left surplus bytes.
    is_last: bool,
    /// The position where the next patch starts, and an offset in or before the batch there.
    proven: (u32, Offset),
    /// The batches from `proven` on, which have not yet reached an index entry or the range's end.
    unproven: Vec<u8>,
    /// The offset to ask for next.
    next: Offset,
    /// Whether an offset gap may come next. A batch next to a gap has an index entry.
    may_skip: bool,
}

/// The error for an excerpt whose batches differ from those that the damaged range held.
#[derive(Debug, PartialEq, Eq)]
pub struct Mismatch;

/// Bytes to write over damaged ones.
#[derive(Debug)]
pub struct Patch {
    disk: SharedDisk,
    path: PathBuf,
    position: u32,
    bytes: Vec<u8>,
    /// The new name for a segment file that cannot be opened.
    kept_path: PathBuf,
}

/// A job that rereads a damaged range, in case the fault was transient or the file was restored.
#[derive(Debug)]
pub struct Recheck {
    disk: SharedDisk,
    path: PathBuf,
    expected: Expected,
    damage: Damage,
}

impl Log {
    /// Starts the repair of the first damaged range that ends above `offset`.
    pub fn repair(&self, offset: Offset) -> Option<(Repair, Recheck)> {
        let damage = self.damage().find(|damage| damage.offsets.end > offset)?;
        let Range { start, end } = damage.offsets;
        let expected = self.expected(self.segment_at(damage.segment));
        let repair = Repair {
            damage: damage.clone(),
            epochs: self.epochs.between(start, end + 1),
            has_unsure_epochs: expected.epochs.is_none(),
            is_dense: self.gaps_below <= start,
            is_last: damage.bytes.end == expected.size,
            proven: (damage.bytes.start, start),
            unproven: Vec::new(),
            next: start,
            may_skip: true,
        };
        let path = segment::path(&self.dir, damage.segment, segment::LOG);
        Some((repair, Recheck { disk: self.disk.clone(), path, expected, damage: damage.clone() }))
    }

    /// Whether the range is still damaged and still in the same file.
    pub fn needs(&self, repair: &Repair) -> bool {
        self.damage_in(repair.damage.segment).contains(&repair.damage)
    }

    /// Fits an excerpt of the [wanted](Repair::wanted) offsets into the range. No compaction may
    /// run until the patch has been written.
    pub fn patch(
        &self,
        repair: &mut Repair,
        excerpt: Excerpt,
        wall_ms: i64,
    ) -> std::result::Result<Option<Patch>, Mismatch> {
        let proven @ (position, _) = repair.proven;
        let bytes = repair.fit(excerpt).inspect_err(|_| repair.go_on_from(proven))?;
        let base = repair.damage.segment;
        Ok((!bytes.is_empty()).then(|| Patch {
            disk: self.disk.clone(),
            path: segment::path(&self.dir, base, segment::LOG),
            position,
            bytes,
            kept_path: super::kept_files::path(&self.dir, base, wall_ms),
        }))
    }

    /// Schedules a scrub of a patched segment. Only a scrub can declare the segment intact.
    pub fn scrub_again(&mut self, base: Offset) {
        let Some(at) = self.find_segment(base).filter(|_| self.swapping != Some(base)) else {
            return;
        };
        // Close the file, since a patch creates a new file in place of a missing one.
        (self.segments[at].file, self.segments[at].cache_hints) = Default::default();
        self.faults_mut().suspects.insert(base);
        if !self.epoch_bounds.repaired.contains(&base) {
            self.epoch_bounds.repaired.push(base);
        }
    }
}

impl Repair {
    /// All the damaged offsets.
    pub fn offsets(&self) -> Range<Offset> {
        self.damage.offsets.clone()
    }

    /// The offsets to ask a replica for, or `None` once the range's end is reached.
    pub fn wanted(&self) -> Option<Range<Offset>> {
        (self.proven.0 < self.damage.bytes.end).then_some(self.next..self.damage.offsets.end)
    }

    /// Whether the bytes may be intact, in a file that the node may not open.
    pub fn is_forbidden(&self) -> bool {
        self.damage.is_forbidden
    }

    /// The base offset of the damaged segment.
    pub fn segment(&self) -> Offset {
        self.damage.segment
    }

    fn go_on_from(&mut self, proven: (u32, Offset)) {
        (self.proven, self.next) = (proven, proven.1);
        (self.unproven, self.may_skip) = (Vec::new(), true);
    }

    /// Skips the offsets below `offset`, which no replica has intact. The repair resumes at the
    /// next index entry, since only an entry tells where a later batch belongs.
    pub fn skip_to(&mut self, offset: Offset) {
        let Damage { bytes, entries, segment, offsets, .. } = &self.damage;
        let later = entries_within(entries, self.proven.0 + 1..bytes.end);
        let next = later.partition_point(|entry| *segment + offset_entry(entry).0 < offset);
        let entry = later.get(next).map(offset_entry);
        self.go_on_from(entry.map_or((bytes.end, offsets.end), |it| (it.1, *segment + it.0)));
    }

    /// The last offset of the batch at `position`, if the index has it.
    fn indexed_at(&self, position: u32) -> Option<Offset> {
        let entry = entries_within(&self.damage.entries, position..position + 1).first()?;
        Some(self.damage.segment + offset_entry(entry).0)
    }

    fn has_expected_epoch(&self, header: &Header, epoch_after: LeaderEpoch) -> bool {
        header.leader_epoch() == self.epochs.at(header.base_offset())
            || (self.has_unsure_epochs && epoch_after == self.epochs.at(self.damage.offsets.end))
    }

    /// Checks an excerpt against the range, and returns the bytes that are newly proven to fit.
    fn fit(&mut self, excerpt: Excerpt) -> std::result::Result<Vec<u8>, Mismatch> {
        let Excerpt { mut batches, reached, epoch_after } = excerpt;
        let (start, end, last) = (self.proven.0, self.damage.bytes.end, self.damage.offsets.end);
        if reached <= self.next {
            return Err(Mismatch);
        }
        while let Some(batch) = Batch::split_from(&mut batches).map_err(|_| Mismatch)? {
            let (header, position) = (&batch.header, start + self.unproven.len() as u32);
            let indexed = self.indexed_at(position);
            let is_in_our_gap =
                position == end || indexed.is_some_and(|it| header.last_offset() < it);
            if is_in_our_gap && self.may_skip {
                continue;
            }
            let past = u32::try_from(header.size()).ok().and_then(|it| position.checked_add(it));
            let past = past.filter(|past| *past <= end).ok_or(Mismatch)?;
            if indexed.is_some_and(|offset| offset != header.last_offset())
                || !entries_within(&self.damage.entries, position + 1..past).is_empty()
                || (header.base_offset() < self.next && indexed.is_none())
                || header.next_offset() > last
                || !self.has_expected_epoch(header, epoch_after)
            {
                return Err(Mismatch);
            }
            if indexed.is_some() {
                self.proven = (position, header.last_offset());
            }
            let is_unfiltered = header.record_count() - 1 == header.last_offset_delta();
            if self.is_dense {
                if !is_unfiltered || header.base_offset() > self.next {
                    return Err(Mismatch);
                }
                self.proven = (past, header.next_offset());
            }
            self.unproven.extend_from_slice(header.as_bytes());
            self.unproven.extend_from_slice(&batch.records);
            (self.next, self.may_skip) = (header.next_offset(), indexed.is_some());
        }
        if self.is_dense && reached > self.next {
            return Err(Mismatch);
        }
        self.next = self.next.max(reached);
        let is_full = start + self.unproven.len() as u32 == end;
        match (is_full, self.next >= last) {
            (true, has_ended) if has_ended || self.may_skip => self.proven = (end, last),
            (false, true) if self.is_dense && self.is_last => self.proven = (end, last),
            (_, false) if self.proven.0 < end && self.unproven.len() <= MAX_UNPROVEN_BYTES => {}
            _ => return Err(Mismatch),
        }
        let rest =
            self.unproven.split_off(self.unproven.len().min((self.proven.0 - start) as usize));
        Ok(std::mem::replace(&mut self.unproven, rest))
    }
}

impl Patch {
    /// Writes and syncs the patch. Blocks.
    pub fn run(self) -> Result<()> {
        let Self { disk, path, .. } = &self;
        let file = match disk.open(path, Access::Create) {
            Err(error) if error.unreadable_file().is_some() && self.position == 0 => {
                disk.rename(path, &self.kept_path)?;
                tracing::warn!("{error}; it is kept as {}", self.kept_path.display());
                disk.open(path, Access::Create)?
            }
            other => other?,
        };
        file.write_at(&self.bytes, self.position.into()).at("write", path)?;
        file.sync().synced(path)?;
        let position = u64::from(self.position);
        file.evict(position..position + self.bytes.len() as u64);
        disk.sync_dir(parent(path))
    }
}

impl Recheck {
    /// Whether the range now starts with an intact batch. Blocks.
    pub fn run(self) -> bool {
        let Ok(file) = self.disk.open(&self.path, Access::Direct) else { return false };
        let cursor = Cursor::new(&*file, self.expected.size, 0, Wait::Direct);
        let (entries, start) = (&self.damage.entries, self.damage.start());
        Verifier::new(cursor, &self.expected, entries, start).next_batch().is_ok()
    }
}
