//! Opening a log: the checkpoint is trusted, and only what lies past it is read.
//!
//! A torn tail past the recovery point is cut and reported. Damage below it is an error, and then
//! nothing is cut.

use std::collections::VecDeque;
use std::io;
use std::path::Path;

use penstock_core::settings::TopicConfig;
use penstock_core::{Offset, TopicId};

use super::checkpoint::Marks;
use super::compaction::{DRAFT, draft_path};
use super::pace::Pace;
use super::prepare::create_segment;
use super::{Log, Segment, Stored};
use crate::disk::{Access, DiskFile, SharedDisk};
use crate::index::{Fingerprint, Indexes};
use crate::segment::{self, Cursor, SCAN_BYTES, Summary, Wait};
use crate::{AtPath, Result, StorageError, epochs, partition_dir};

struct Recovery<'a> {
    log: Log,
    names: Vec<String>,
    interval_bytes: u32,
    /// A follower of a compacted topic copies batches with gaps between them.
    allows_gaps: bool,
    wall_ms: i64,
    /// Set if the checkpoint is unreadable: then nobody knows what may be cut.
    lost_checkpoint: Option<&'a StorageError>,
}

impl Log {
    /// Opens or creates the log of `topic` in `dir`. This blocks.
    pub fn open(
        disk: SharedDisk,
        dir: &Path,
        topic: TopicId,
        config: &TopicConfig,
        wall_ms: i64,
    ) -> Result<Self> {
        partition_dir::claim(&*disk, dir, topic)?;
        let (stored, lost_checkpoint) = match Stored::read(&*disk, dir) {
            Err(error @ StorageError::Damaged { .. }) => {
                tracing::warn!("{error}; reading the whole log instead");
                (None, Some(error))
            }
            other => (other?, None),
        };
        let has_checkpoint = stored.is_some();
        let mut log = Self::at_checkpoint(disk, dir, stored);
        let names = if has_checkpoint { log.finish_checkpoint()? } else { log.start_from_files()? };
        let interval_bytes = config.index_interval_bytes;
        let lost_checkpoint = lost_checkpoint.as_ref();
        let mut recovery = Recovery {
            log,
            names,
            allows_gaps: config.compact,
            interval_bytes,
            wall_ms,
            lost_checkpoint,
        };
        recovery.check_stored_segments()?;
        recovery.read_tail()?;
        let mut log = recovery.log;
        log.mend_txn_indexes(&recovery.names)?;
        if log.segments.is_empty() {
            let first = create_segment(&*log.disk, dir, Summary::empty(log.synced_end, wall_ms))?;
            log.segments.push(Segment::new(first.summary, Fingerprint::default()));
        }
        log.segments.shrink_to_fit();
        log.pace = Pace::from(log.active().summary.size);
        let (epoch_file, text) = (dir.join(epochs::FILE_NAME), log.epochs.to_text());
        if log.disk.read(&epoch_file)?.as_deref() != Some(text.as_bytes()) {
            log.epoch_file_is_stale = log.disk.write(&epoch_file, text.as_bytes()).is_err();
        }
        // Where a write counts only once synced, so must one that outlived the process in memory.
        if log.end() - log.synced_end >= config.flush_messages {
            log.checkpointed(log.checkpoint(log.start()).run()?);
        }
        Ok(log)
    }

    fn at_checkpoint(disk: SharedDisk, dir: &Path, stored: Option<Stored>) -> Self {
        let mut log = Self {
            disk,
            dir: dir.into(),
            start: Offset(0),
            segments: Vec::new(),
            held: Vec::new(),
            epochs: Default::default(),
            epoch_file_is_stale: false,
            producers: Default::default(),
            transactions: Default::default(),
            recent: VecDeque::new(),
            in_flight: None,
            needs_trim: false,
            pace: Pace::default(),
            synced_end: Offset(0),
            named: None,
            checkpointed: Marks::default(),
            wants_roll: false,
            compaction: Default::default(),
            swapping: None,
            obsolete: Vec::new(),
            backfill: None,
            layout: 0,
        };
        if let Some(stored) = stored {
            let segments = stored.segments.into_iter();
            log.segments = segments.map(|(summary, files)| Segment::new(summary, files)).collect();
            (log.epochs, log.producers) = (stored.epochs, stored.producers);
            log.transactions = stored.transactions;
            log.synced_end = stored.recovery_point;
            log.named = log.segments.last().map(|last| last.summary.base);
            let Stored { log_start: start, recovery_point, high_watermark, compaction, .. } =
                stored;
            (log.start, log.compaction) = (start, compaction);
            log.checkpointed = Marks { start, recovery_point, high_watermark, compaction };
        }
        log
    }

    /// Renames the draft that the checkpoint made current, and removes the files that it left
    /// behind. Returns the directory's names after that.
    fn finish_checkpoint(&self) -> Result<Vec<String>> {
        let (names, mut has_changed) = (self.disk.list(&self.dir)?, false);
        for name in &names {
            let Some((base, extension)) = segment::parse_name(name) else { continue };
            let path = self.dir.join(name);
            let is_listed =
                self.segments.binary_search_by_key(&base, |one| one.summary.base).is_ok();
            if is_listed && path == draft_path(&self.dir, base, self.compaction.serial) {
                self.disk.rename(&path, &segment::path(&self.dir, base, segment::LOG))?;
            } else if extension.ends_with(DRAFT) || (!is_listed && base < self.synced_end) {
                self.disk.remove(&path)?;
            } else {
                continue;
            }
            has_changed = true;
        }
        if has_changed { self.disk.list(&self.dir) } else { Ok(names) }
    }

    /// With no checkpoint, the log starts where its first segment does.
    fn start_from_files(&mut self) -> Result<Vec<String>> {
        let names = self.disk.list(&self.dir)?;
        let mut files = names.iter().filter_map(|name| segment::parse_name(name));
        self.start = files.find(|file| file.1 == segment::LOG).map_or(Offset(0), |file| file.0);
        self.synced_end = self.start;
        Ok(names)
    }
}

impl Recovery<'_> {
    fn has(&self, base: Offset, extension: &str) -> bool {
        self.names.binary_search(&format!("{base:020}.{extension}")).is_ok()
    }

    /// Every checkpointed segment must be there at its full size.
    fn check_stored_segments(&mut self) -> Result<()> {
        for at in 0..self.log.segments.len() {
            let Summary { base, size, .. } = self.log.segments[at].summary;
            let path = segment::path(&self.log.dir, base, segment::LOG);
            if !self.has(base, segment::LOG) {
                return Err(StorageError::damaged(&path, "it is missing"));
            }
            let found = self.log.disk.open(&path, Access::Read)?.size().at("read", &path)?;
            if found < size.into() {
                let what = format!("it has {found} bytes, and {size} were synced");
                return Err(StorageError::damaged(&path, what));
            }
            if !self.has(base, segment::OFFSET_INDEX) || !self.has(base, segment::TIME_INDEX) {
                let rebuilt = self.log.opener(at, self.interval_bytes).run()?.indexes;
                self.log.segments[at].stored = rebuilt.unwrap_or_default().fingerprint();
            }
        }
        Ok(())
    }

    /// Takes in the batches past the recovery point, up to the first that is torn or out of place.
    fn read_tail(&mut self) -> Result<()> {
        let last_stored = self.log.segments.last().map(|last| last.summary.base);
        let files = self.names.iter().filter_map(|name| segment::parse_name(name));
        let bases = files.filter(|file| file.1 == segment::LOG).map(|file| file.0);
        let bases: Vec<_> = bases.filter(|base| Some(*base) >= last_stored).collect();
        let mut changed = false;
        for (at, &base) in bases.iter().enumerate() {
            let end = self.log.segments.last().map_or(self.log.synced_end, |last| last.summary.end);
            if Some(base) != last_stored {
                if base != end {
                    self.drop_segment(base, end)?;
                    changed = true;
                    continue;
                }
                let summary = Summary::empty(base, self.wall_ms);
                self.log.segments.push(Segment::new(summary, Fingerprint::default()));
            }
            changed |= self.read_segment(at + 1 < bases.len())?;
        }
        // Or a second crash could bring the old tail back behind new batches.
        if changed { self.log.disk.sync_dir(&self.log.dir) } else { Ok(()) }
    }

    /// Reads the rest of the last segment, and tells whether it had to be cut.
    fn read_segment(&mut self, is_closed: bool) -> Result<bool> {
        let at = self.log.segments.len() - 1;
        let mut opener = self.log.opener(at, self.interval_bytes);
        let (path, mut summary) = (opener.path(), opener.summary);
        let file = self.log.disk.open(&path, Access::Write)?;
        let size = file.size().at("read", &path)?;
        if size > 0 && size == summary.size.into() {
            return Ok(false);
        }
        (opener.file, opener.needs_indexes) = (Some(file.clone()), summary.size > 0);
        opener.is_closed = false;
        let mut indexes = opener.run()?.indexes.unwrap_or_default();
        let fault = match self.scan(&*file, size, &mut summary, &mut indexes) {
            Err(fault) if fault.kind() == io::ErrorKind::InvalidData => Some(fault),
            other => other.map(|()| None).at("read", &path)?,
        };
        if let Some(fault) = &fault {
            self.refuse_to_cut_blind(&path, fault)?;
            let cut = size - u64::from(summary.size);
            tracing::warn!(
                "cut a torn tail of {cut} bytes from {}, which now ends before offset {}: {fault}",
                path.display(),
                summary.end
            );
            file.set_size(summary.size.into()).at("cut", &path)?;
            file.sync().synced(&path)?;
        }
        if is_closed {
            indexes.note_newest(&summary);
        }
        indexes.store(&*self.log.disk, &self.log.dir, summary.base);
        self.log.segments[at] = Segment::new(summary, indexes.fingerprint());
        Ok(fault.is_some())
    }

    fn scan(
        &mut self,
        file: &dyn DiskFile,
        size: u64,
        summary: &mut Summary,
        indexes: &mut Indexes,
    ) -> io::Result<()> {
        let readable = size.min(i32::MAX as u64) as u32;
        let mut cursor = Cursor::new(file, readable, SCAN_BYTES, Wait::Allowed);
        while u64::from(summary.size) < size {
            let header = cursor.header(summary.size)?;
            // The checksum covers neither the offset nor the epoch.
            let gap = header.base_offset() - summary.end;
            if !(0..=if self.allows_gaps { i32::MAX.into() } else { 0 }).contains(&gap)
                || header.leader_epoch() < self.log.epochs.latest()
                || !header.has_sound_span()
            {
                let (offset, epoch) = (header.base_offset(), header.leader_epoch());
                let what = format!("a batch at offset {offset}, epoch {epoch} is out of place");
                return Err(segment::damage(summary.size, what));
            }
            let records = cursor.records(summary.size, &header)?;
            self.log.transactions.add(&header, records, self.wall_ms);
            indexes.add(summary, &header, self.interval_bytes);
            self.log.epochs.add(header.leader_epoch(), header.base_offset());
            self.log.producers.add(&header, self.wall_ms);
        }
        Ok(())
    }

    fn drop_segment(&self, base: Offset, end: Offset) -> Result<()> {
        let path = segment::path(&self.log.dir, base, segment::LOG);
        let cause = format!("the log before it ends at offset {end}");
        self.refuse_to_cut_blind(&path, &cause)?;
        tracing::warn!("removed {}, which was never synced: {cause}", path.display());
        segment::remove(&*self.log.disk, &self.log.dir, base)
    }

    fn refuse_to_cut_blind(&self, path: &Path, fault: &dyn std::fmt::Display) -> Result<()> {
        match self.lost_checkpoint {
            Some(lost) => Err(StorageError::damaged(path, format!("{fault}; and {lost}"))),
            None => Ok(()),
        }
    }
}
