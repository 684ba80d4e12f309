//! The blocking steps of a round: mapping keys, and rewriting one group of segments.

use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;

use penstock_core::Offset;
use penstock_core::batch::{Batch, Header, Record, Records, decompress};

use super::key_map::KeyMap;
use super::outcomes::Survivors;
use super::{Compacted, Compaction, DRAFT, draft_path};
use crate::disk::{Access, File};
use crate::index::Indexes;
use crate::log::Opened;
use crate::log::damage::SegmentView;
use crate::segment::{self, Cursor, SCAN_BYTES, Summary, Wait};
use crate::verify::{Boundary, Verifier};
use crate::{AtPath, Result};

/// A batch, as stored and as records.
struct Seen<'a> {
    header: Header,
    stored: &'a [u8],
    records: Vec<Record<'a>>,
}

/// The new segment.
struct Draft {
    file: File,
    summary: Summary,
    indexes: Box<Indexes>,
    unwritten: Vec<u8>,
    has_changed: bool,
    tombstones_due_ms: Option<i64>,
    survivors: Survivors,
    removed_markers: Vec<Offset>,
}

impl Seen<'_> {
    fn offset(&self, record: &Record) -> Offset {
        self.header.base_offset() + record.offset_delta.into()
    }
}

impl Compaction {
    /// Does one step. This blocks, for as long as it takes to rewrite a segment.
    pub fn run(mut self: Box<Self>) -> Result<Compacted> {
        let keys = match self.keys.take() {
            Some(keys) => keys,
            None => self.map_keys()?,
        };
        let mut group = self.next_group();
        let rewritten = match group.first().map(|first| first.0.base) {
            Some(base) => {
                // An unfinished draft has no serial, so that recovery can never make it current.
                let path = segment::path(&self.dir, base, DRAFT);
                let rewritten = self.rewrite(&mut group, &keys, &path);
                match rewritten {
                    Ok(Some(_)) => {
                        let serial = self.progress.serial + 1;
                        self.disk.rename(&path, &draft_path(&self.dir, base, serial))?;
                    }
                    _ => self.disk.remove(&path)?,
                }
                rewritten?
            }
            None => None,
        };
        self.progress.serial += u64::from(rewritten.is_some());
        self.keys = Some(keys);
        Ok(Compacted { rewritten, round: self })
    }

    /// Maps as many of the uncompacted records as fit, and ends the round where they do.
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
                let counts = self.outcomes.counts(&batch.header);
                let records = batch.records.iter().filter(|_| counts);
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

    /// As many neighbours as would fit in one segment even if nothing went.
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
        mut each: impl FnMut(Seen) -> Result<ControlFlow<B>>,
    ) -> Result<ControlFlow<B>> {
        view.load_entries();
        let path = view.path();
        // Through the page cache, it could bring in damaged pages that a fetch would take as intact.
        let file = self.disk.open(&path, Access::Direct)?;
        let cursor = Cursor::new(&*file, view.expected.size, SCAN_BYTES, Wait::Direct);
        let first = Boundary::at(view.expected.base, 0);
        let mut verifier = Verifier::new(cursor, &view.expected, view.entries(), first);
        let (mut position, mut scratch) = (0, Vec::new());
        while let Some((header, stored)) = verifier.next_batch().at("read", &path)? {
            if self.limits.cancelled.load(Relaxed) {
                return Err(io::ErrorKind::Interrupted.into()).at("compact", &path);
            }
            // What the batch may decompress to was bounded when it was admitted.
            let plain = header
                .codec()
                .map(|codec| decompress(codec, stored, i32::MAX as usize, &mut scratch));
            let records =
                plain.and_then(|plain| Records::new(plain.ok()?).map(|r| r.ok()).collect());
            let unreadable =
                || io::Error::other(format!("the records at byte {position} cannot be read"));
            let records = records.ok_or_else(unreadable).at("compact", &path)?;
            if let flow @ ControlFlow::Break(_) = each(Seen { header, stored, records })? {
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
        let mut draft = Draft {
            file: self.disk.open(path, Access::Create)?,
            summary: Summary::empty(group[0].0.base, group[0].0.created_ms),
            indexes: Box::default(),
            unwritten: Vec::new(),
            has_changed: group.len() > 1,
            tombstones_due_ms: self.progress.tombstones_due_ms,
            survivors: std::mem::take(&mut self.survivors),
            removed_markers: Vec::new(),
        };
        let end = group[group.len() - 1].0.end;
        for (_, view) in group {
            let _: ControlFlow<()> = self.each_batch(view, |batch| {
                self.sift(&batch, keys, end, &mut draft).at("write", path)?;
                if draft.unwritten.len() >= SCAN_BYTES {
                    self.write_out(&mut draft, path)?;
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        self.progress.tombstones_due_ms = draft.tombstones_due_ms;
        self.survivors = std::mem::take(&mut draft.survivors);
        self.removed_markers = std::mem::take(&mut draft.removed_markers);
        if !draft.has_changed {
            return Ok(None);
        }
        self.write_out(&mut draft, path)?;
        // Nothing depends on the draft yet, so this failure, unlike a log's, can be lived with.
        draft.file.sync().at("sync", path)?;
        draft.indexes.note_newest(&draft.summary);
        Ok(Some(Opened::new(draft.summary, draft.file, Some(draft.indexes))))
    }

    fn has_expired(&self, horizon: Option<i64>) -> bool {
        self.limits.may_expire && horizon.is_some_and(|due| due <= self.wall_ms)
    }

    /// Adds what is to stay of a batch. The group's last always stays, if only as a header, so that
    /// a reader in a gap finds a batch to move on by.
    fn sift(
        &self,
        batch: &Seen,
        keys: &KeyMap,
        group_end: Offset,
        draft: &mut Draft,
    ) -> io::Result<()> {
        let header = batch.header;
        if header.is_control() {
            return self.sift_marker(batch, group_end, draft);
        }
        let counts = self.outcomes.counts(&header);
        let is_mapped = |record: &Record| batch.offset(record) < self.progress.compacted_to;
        let horizon = header.has_delete_horizon().then(|| header.base_timestamp());
        let stays = |record: &&Record| match record.key {
            _ if !counts => false,
            _ if !is_mapped(record) => true,
            Some(key) if keys.supersedes(key, batch.offset(record)) => false,
            Some(_) => record.value.is_some() || !self.has_expired(horizon),
            None => false,
        };
        let kept: Vec<_> = batch.records.iter().filter(stays).copied().collect();
        if !kept.is_empty() {
            draft.survivors.note(&header);
        }
        let has_tombstones = kept.iter().any(|record| record.value.is_none());
        let new_horizon = (has_tombstones && horizon.is_none() && kept.iter().all(is_mapped))
            .then(|| self.wall_ms.saturating_add(self.config.delete_retention_ms));
        let due = horizon.or(new_horizon).filter(|_| has_tombstones);
        draft.tombstones_due_ms = draft.tombstones_due_ms.into_iter().chain(due).min();

        let must_stay =
            header.next_offset() == group_end || self.last_batches.contains(&header.last_offset());
        if kept.is_empty() && !must_stay {
            draft.has_changed = true;
        } else if kept.len() == batch.records.len() && new_horizon.is_none() {
            draft.add(&header, batch.stored, self.config.index_interval_bytes)?;
        } else {
            let filtered =
                Batch::filtered(header, &kept, new_horizon, &self.config.batch_config())?;
            draft.add(&filtered.header, &filtered.records, self.config.index_interval_bytes)?;
            draft.has_changed = true;
        }
        Ok(())
    }

    /// The group's last stays whole, since some clients cannot read an empty control batch.
    fn sift_marker(&self, batch: &Seen, group_end: Offset, draft: &mut Draft) -> io::Result<()> {
        let (header, interval_bytes) = (batch.header, self.config.index_interval_bytes);
        if draft.survivors.need(&header) || header.next_offset() == group_end {
            return draft.add(&header, batch.stored, interval_bytes);
        }
        let horizon = header.has_delete_horizon().then(|| header.base_timestamp());
        if self.has_expired(horizon) {
            draft.removed_markers.push(header.base_offset());
            draft.has_changed = true;
            return Ok(());
        }
        let due = horizon.unwrap_or(self.wall_ms.saturating_add(self.config.delete_retention_ms));
        draft.tombstones_due_ms = Some(draft.tombstones_due_ms.map_or(due, |other| other.min(due)));
        draft.has_changed |= horizon.is_none();
        let dated =
            Batch::filtered(header, &batch.records, Some(due), &self.config.batch_config())?;
        draft.add(&dated.header, &dated.records, interval_bytes)
    }

    /// It may use half of the space that is kept from producers, since it is what frees more.
    fn write_out(&self, draft: &mut Draft, path: &std::path::Path) -> Result<()> {
        let space = self.disk.space(&self.dir)?;
        if space.free_bytes < space.reserve_bytes() / 2 + draft.unwritten.len() as u64 {
            return Err(io::ErrorKind::StorageFull.into()).at("write", path);
        }
        let position = draft.summary.size as usize - draft.unwritten.len();
        draft.file.write_at(&draft.unwritten, position as u64).at("write", path)?;
        draft.unwritten.clear();
        Ok(())
    }
}

impl Draft {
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
