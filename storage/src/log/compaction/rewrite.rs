//! The blocking steps of a round: mapping keys, and rewriting one group of segments.

use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;

use penstock_core::Offset;
use penstock_core::batch::{Batch, Header, Record, Records, decompress};

use super::key_map::KeyMap;
use super::transactions::RetainedTxns;
use super::{CLEANED, Compacted, Compaction, cleaned_path};
use crate::disk::{Access, File};
use crate::index::Indexes;
use crate::log::Opened;
use crate::log::damage::SegmentView;
use crate::segment::{self, Cursor, SCAN_BYTES, Summary, Wait};
use crate::verify::{Boundary, Verifier};
use crate::{AtPath, Result};

/// A batch, both as stored and as decoded records.
struct DecodedBatch<'a> {
    header: Header,
    stored: &'a [u8],
    records: Vec<Record<'a>>,
}

/// The cleaned segment that is being written.
struct CleanedSegment {
    file: File,
    summary: Summary,
    indexes: Box<Indexes>,
    unwritten: Vec<u8>,
    has_changed: bool,
    tombstones_due_ms: Option<i64>,
    retained: RetainedTxns,
    removed_markers: Vec<Offset>,
}

impl DecodedBatch<'_> {
    fn offset(&self, record: &Record) -> Offset {
        self.header.base_offset() + record.offset_delta.into()
    }
}

impl Compaction {
    /// Runs one step. Blocks for as long as it takes to rewrite a segment.
    pub fn run(mut self: Box<Self>) -> Result<Compacted> {
        let keys = match self.keys.take() {
            Some(keys) => keys,
            None => self.map_keys()?,
        };
        let mut group = self.next_group();
        let mut rewritten = None;
        if let Some(base) = group.first().map(|first| first.0.base) {
            // An unfinished file has no serial in its name, so recovery can never commit it.
            let path = segment::path(&self.dir, base, CLEANED);
            let outcome = self.rewrite(&mut group, &keys, &path);
            let finished = cleaned_path(&self.dir, base, self.progress.serial + 1);
            match outcome {
                Ok(Some(_)) => self.disk.rename(&path, &finished)?,
                _ => self.disk.remove(&path)?,
            }
            rewritten = outcome?;
        }
        self.progress.serial += u64::from(rewritten.is_some());
        self.keys = Some(keys);
        Ok(Compacted { rewritten, round: self })
    }

    /// Maps as many dirty records as fit, and limits the round to the mapped records.
    fn map_keys(&mut self) -> Result<KeyMap> {
        let from = self.progress.compacted_to;
        let mut segments = std::mem::take(&mut self.segments);
        let dirty: Vec<_> = segments.iter_mut().filter(|one| one.0.end > from).collect();
        let mut end = dirty.last().map_or(from, |last| last.0.end);
        let records = dirty.first().map_or(0, |first| end - first.0.base) as usize;
        let keys = KeyMap::new(records, self.limits.memory_bytes, self.limits.seed);
        let mut keys = keys.at("compact", &self.dir)?;
        for (_, view) in dirty {
            let flow = self.each_batch(view, |batch| {
                let is_visible = self.aborted.is_visible(&batch.header);
                let records = batch.records.iter().filter(|_| is_visible);
                let keyed = records.filter_map(|r| Some((r.key?, batch.offset(r))));
                let left_out = keyed.filter(|r| r.1 >= from).find(|r| !keys.put(r.0, r.1));
                Ok(left_out.map_or(ControlFlow::Continue(()), |r| ControlFlow::Break(r.1)))
            })?;
            if let ControlFlow::Break(offset) = flow {
                end = offset;
                break;
            }
        }
        segments.retain(|(summary, _)| summary.base < end);
        (self.segments, self.progress.compacted_to) = (segments, end);
        Ok(keys)
    }

    /// Takes as many adjacent segments as would fit in one segment even if no record were removed.
    fn next_group(&mut self) -> Vec<(Summary, SegmentView)> {
        let mut group: Vec<_> = self.segments.pop_front().into_iter().collect();
        let mut size = group.first().map_or(0, |first| u64::from(first.0.size));
        while let Some(next) = self.segments.pop_front_if(|(next, _)| {
            size += u64::from(next.size);
            size <= self.config.segment_bytes.into()
                && next.end - group[0].0.base <= i32::MAX.into()
        }) {
            group.push(next);
        }
        group
    }

    fn each_batch<B>(
        &self,
        view: &mut SegmentView,
        mut each: impl FnMut(DecodedBatch) -> Result<ControlFlow<B>>,
    ) -> Result<ControlFlow<B>> {
        view.load_entries();
        let path = view.path();
        // A buffered read could cache damaged pages, which a fetch would then serve as intact.
        let file = self.disk.open(&path, Access::Direct)?;
        let cursor = Cursor::new(&*file, view.expected.size, SCAN_BYTES, Wait::Direct);
        let first = Boundary::at(view.expected.base, 0);
        let mut verifier = Verifier::new(cursor, &view.expected, view.entries(), first);
        let (mut position, mut scratch) = (0, Vec::new());
        while let Some((header, stored)) = verifier.next_batch().at("read", &path)? {
            if self.limits.cancelled.load(Relaxed) {
                return Err(io::ErrorKind::Interrupted.into()).at("compact", &path);
            }
            // The batch's decompressed size was bounded when the batch was validated.
            let limit = i32::MAX as usize;
            let plain = header.codec().map(|codec| decompress(codec, stored, limit, &mut scratch));
            let records = plain.and_then(|it| Records::new(it.ok()?).map(|r| r.ok()).collect());
            let unreadable =
                || io::Error::other(format!("the records at byte {position} cannot be read"));
            let records = records.ok_or_else(unreadable).at("compact", &path)?;
            if let flow @ ControlFlow::Break(_) = each(DecodedBatch { header, stored, records })? {
                return Ok(flow);
            }
            position += header.size() as u32;
        }
        Ok(ControlFlow::Continue(()))
    }

    fn rewrite(
        &mut self,
        group: &mut [(Summary, SegmentView)],
        keys: &KeyMap,
        path: &std::path::Path,
    ) -> Result<Option<Opened>> {
        self.disk.remove(path)?;
        let mut cleaned = CleanedSegment {
            file: self.disk.open(path, Access::Create)?,
            summary: Summary::empty(group[0].0.base, group[0].0.created_ms),
            indexes: Box::default(),
            unwritten: Vec::new(),
            has_changed: group.len() > 1,
            tombstones_due_ms: self.progress.tombstones_due_ms,
            retained: std::mem::take(&mut self.retained),
            removed_markers: Vec::new(),
        };
        let (end, mut last_epoch) = (group[group.len() - 1].0.end, self.last_epoch);
        for (_, view) in group {
            let _: ControlFlow<()> = self.each_batch(view, |batch| {
                let epoch = batch.header.leader_epoch();
                let starts_epoch = std::mem::replace(&mut last_epoch, epoch) < epoch;
                let is_boundary = starts_epoch || batch.header.next_offset() == end;
                self.filter_batch(&batch, keys, is_boundary, &mut cleaned).at("write", path)?;
                if cleaned.unwritten.len() >= SCAN_BYTES {
                    self.write_out(&mut cleaned, path)?;
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        self.last_epoch = last_epoch;
        self.progress.tombstones_due_ms = cleaned.tombstones_due_ms;
        self.retained = std::mem::take(&mut cleaned.retained);
        self.removed_markers = std::mem::take(&mut cleaned.removed_markers);
        if !cleaned.has_changed {
            return Ok(None);
        }
        self.write_out(&mut cleaned, path)?;
        // Nothing depends on the cleaned file yet, so a failed sync is not fatal here.
        cleaned.file.sync().at("sync", path)?;
        cleaned.indexes.note_newest(&cleaned.summary);
        Ok(Some(Opened::new(cleaned.summary, cleaned.file, Some(cleaned.indexes))))
    }

    fn has_expired(&self, header: &Header, horizon: Option<i64>) -> bool {
        let expiry = self.limits.expiry;
        header.next_offset() <= expiry.below && horizon.is_some_and(|due| due <= expiry.by_ms)
    }

    /// Adds a batch's retained records to the cleaned segment. A batch that `is_boundary` always
    /// stays, if only as a header. The group's last batch does, so that a reader in a gap finds a
    /// batch to advance by. A leader epoch's first batch does, so that a replica which copies this
    /// log learns where the epoch starts, and as leader has a diverged follower truncate to there.
    fn filter_batch(
        &self,
        batch: &DecodedBatch,
        keys: &KeyMap,
        is_boundary: bool,
        cleaned: &mut CleanedSegment,
    ) -> io::Result<()> {
        let header = batch.header;
        if header.is_control() {
            return self.filter_marker(batch, is_boundary, cleaned);
        }
        let is_visible = self.aborted.is_visible(&header);
        let is_mapped = |record: &Record| batch.offset(record) < self.progress.compacted_to;
        let horizon = header.has_delete_horizon().then(|| header.base_timestamp());
        let stays = |record: &&Record| match record.key {
            _ if !is_visible => false,
            _ if !is_mapped(record) => true,
            Some(key) if keys.supersedes(key, batch.offset(record)) => false,
            Some(_) => record.value.is_some() || !self.has_expired(&batch.header, horizon),
            None => false,
        };
        let kept: Vec<_> = batch.records.iter().filter(stays).copied().collect();
        if !kept.is_empty() {
            cleaned.retained.note(&header);
        }
        let has_tombstones = kept.iter().any(|record| record.value.is_none());
        let new_horizon = (has_tombstones && horizon.is_none() && kept.iter().all(is_mapped))
            .then(|| self.wall_ms.saturating_add(self.config.delete_retention_ms));
        let due = horizon.or(new_horizon).filter(|_| has_tombstones);
        cleaned.tombstones_due_ms = cleaned.tombstones_due_ms.into_iter().chain(due).min();

        let must_stay = is_boundary || self.last_batches.contains(&header.last_offset());
        if kept.is_empty() && !must_stay {
            cleaned.has_changed = true;
        } else if kept.len() == batch.records.len() && new_horizon.is_none() {
            cleaned.add(&header, batch.stored, self.config.index_interval_bytes)?;
        } else {
            let filtered = Batch::filtered(header, &kept, new_horizon, &self.config.batch)?;
            cleaned.add(&filtered.header, &filtered.records, self.config.index_interval_bytes)?;
            cleaned.has_changed = true;
        }
        Ok(())
    }

    /// Adds a marker to the cleaned segment unless it has expired. A marker that `is_boundary`
    /// stays whole, since some clients cannot read an empty control batch.
    fn filter_marker(
        &self,
        batch: &DecodedBatch,
        is_boundary: bool,
        cleaned: &mut CleanedSegment,
    ) -> io::Result<()> {
        let (header, interval_bytes) = (batch.header, self.config.index_interval_bytes);
        if cleaned.retained.needs_marker(&header) || is_boundary {
            return cleaned.add(&header, batch.stored, interval_bytes);
        }
        let horizon = header.has_delete_horizon().then(|| header.base_timestamp());
        if self.has_expired(&batch.header, horizon) {
            cleaned.removed_markers.push(header.base_offset());
            cleaned.has_changed = true;
            return Ok(());
        }
        let due = horizon.unwrap_or(self.wall_ms.saturating_add(self.config.delete_retention_ms));
        cleaned.tombstones_due_ms = cleaned.tombstones_due_ms.into_iter().chain([due]).min();
        cleaned.has_changed |= horizon.is_none();
        let dated = Batch::filtered(header, &batch.records, Some(due), &self.config.batch)?;
        cleaned.add(&dated.header, &dated.records, interval_bytes)
    }

    /// Writes the buffered batches. Compaction frees space, so it may use half of the disk reserve.
    fn write_out(&self, cleaned: &mut CleanedSegment, path: &std::path::Path) -> Result<()> {
        let space = self.disk.space(&self.dir)?;
        if space.free_bytes < space.reserve_bytes() / 2 + cleaned.unwritten.len() as u64 {
            return Err(io::ErrorKind::StorageFull.into()).at("write", path);
        }
        let position = cleaned.summary.size as usize - cleaned.unwritten.len();
        cleaned.file.write_at(&cleaned.unwritten, position as u64).at("write", path)?;
        cleaned.unwritten.clear();
        Ok(())
    }
}

impl CleanedSegment {
    fn add(&mut self, header: &Header, records: &[u8], interval_bytes: u32) -> io::Result<()> {
        if self.summary.size as usize + header.size() > i32::MAX as usize {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.indexes.add(&mut self.summary, header, interval_bytes);
        self.unwritten.extend_from_slice(header.as_bytes());
        self.unwritten.extend_from_slice(records);
        Ok(())
    }
}
