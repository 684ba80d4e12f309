//! Opens a log. The checkpoint is trusted, and only the [tail](super::tail) past it is read.
//! Nothing below the recovery point is ever truncated.

use std::collections::{BTreeSet, VecDeque};
use std::io::ErrorKind::{IsADirectory, NotFound};
use std::ops::Range;
use std::path::Path;

use penstock_config::TopicConfig;
use penstock_core::metadata::FeatureLevel;
use penstock_core::{LeaderEpoch, Offset, TopicId};

use super::checkpoint::CheckpointState;
use super::checkpoint_format::Integrity;
use super::compaction::{CLEANED, cleaned_path};
use super::damage::Faults;
use super::prepare::create_segment;
use super::tail::Tail;
use super::writeback::Writeback;
use super::{Log, Segment, StoredCheckpoint, kept_files};
use crate::disk::{Access, SharedDisk};
use crate::epochs::{EpochBounds, Epochs};
use crate::index::IndexChecksums;
use crate::segment::{self, Summary};
use crate::{AtPath, Result, StorageError, epochs, partition_dir};

/// What the node knows as it opens a log.
#[derive(Clone, Copy, Debug)]
pub struct OpenContext {
    pub level: FeatureLevel,
    /// The partition's current leader epoch.
    pub leader_epoch: LeaderEpoch,
    /// Whether the cluster assumes that this log holds every committed record.
    pub is_in_sync: bool,
    pub wall_ms: i64,
}

/// The context for a log outside any cluster.
impl Default for OpenContext {
    fn default() -> Self {
        let (level, leader_epoch) = (FeatureLevel::NEWEST, LeaderEpoch(i32::MAX));
        Self { level, leader_epoch, is_in_sync: true, wall_ms: 0 }
    }
}

impl Log {
    /// Opens or creates the log of `topic` in `dir`. Blocks.
    pub fn open(
        disk: SharedDisk,
        dir: &Path,
        topic: TopicId,
        config: &TopicConfig,
        OpenContext { level, leader_epoch, is_in_sync, wall_ms }: OpenContext,
    ) -> Result<Self> {
        partition_dir::create_or_check(&*disk, dir, topic)?;
        let (stored, lost_checkpoint) = match StoredCheckpoint::read(&*disk, dir) {
            Err(error @ StorageError::Damaged { .. }) => {
                tracing::warn!("{error}; reading the whole log instead");
                (None, Some(error))
            }
            other => (other?, None),
        };
        let has_checkpoint = stored.is_some();
        if !has_checkpoint {
            partition_dir::rewrite_topic_id(&*disk, dir, topic)?;
        }
        let gaps_below = stored.as_ref().and_then(|it| Some(it.integrity.as_ref()?.gaps_below));
        let epoch_file = dir.join(epochs::FILE_NAME);
        let epoch_text = disk.read(&epoch_file)?.unwrap_or_default();
        let recorded = Epochs::from_text(&String::from_utf8_lossy(&epoch_text));
        // Release 0.1.0, which may run at feature level 1, lists an epoch after its first batch.
        let are_epochs_announced = recorded.is_some() && level >= FeatureLevel::V2;
        let epoch_bounds = EpochBounds {
            recorded: recorded.unwrap_or_default(),
            ..EpochBounds::up_to(leader_epoch)
        };
        let mut log = Self { level, epoch_bounds, ..Self::at_checkpoint(disk, dir, stored) };
        let invalid = log.segments.iter().find(|it| it.stored == IndexChecksums::INVALID);
        let invalid_index = invalid.filter(|_| gaps_below.is_none()).map(|it| it.summary.base);
        let names = if has_checkpoint { log.finish_checkpoint()? } else { log.start_from_files()? };
        let kept = |name: &String| Some((kept_files::parse_name(name)?, dir.join(name)));
        log.kept = names.iter().filter_map(kept).collect();
        let interval_bytes = config.index_interval_bytes;
        let lost_last = log.check_stored_segments(&names, interval_bytes)?;
        let last_stored = log.segments.last().map(|last| last.summary.base);
        let files = names.iter().filter_map(|name| segment::parse_name(name));
        let bases = files.filter(|file| file.1 == segment::LOG).map(|file| file.0);
        let bases = bases.filter(|base| Some(*base) >= last_stored && Some(*base) != lost_last);
        let lost_checkpoint = lost_checkpoint.as_ref();
        let mut tail = Tail {
            log: &mut log,
            interval_bytes,
            wall_ms,
            leader_epoch,
            are_epochs_announced,
            gaps_below,
            lost_checkpoint,
            is_in_sync,
            damage_start: None,
            has_met_gap: false,
        };
        tail.read(&bases.collect::<Vec<_>>())?;
        if let Some(base) = invalid_index {
            log.faults_mut().partly_indexed.insert(base);
            log.faults_mut().undecided = vec![Range { start: Offset(0), end: log.end() }];
            log.replay_all(wall_ms)?;
        }
        log.repair_txn_indexes(&names)?;
        if log.segments.last().is_none_or(|last| Some(last.summary.base) == lost_last) {
            let first = create_segment(&*log.disk, dir, Summary::empty(log.synced_end, wall_ms))?;
            log.segments.push(Segment::new(first.summary, IndexChecksums::default()));
        }
        log.segments.iter_mut().for_each(|segment| segment.mark_unverified(0..u32::MAX));
        log.segments.shrink_to_fit();
        log.writeback = Writeback::from(log.active().summary.size);
        if log.undecided().is_empty() {
            log.epoch_bounds = EpochBounds::up_to(leader_epoch);
        }
        let text = log.epochs.to_text();
        if epoch_text != text.as_bytes() {
            // A new log's file replaces nothing, and so needs no sync.
            let written = match epoch_text.is_empty() {
                true => log.disk.write(&epoch_file, text.as_bytes()).map(drop),
                false => log.rewrite_epoch_file(),
            };
            log.epoch_file.is_stale = written.is_err();
        }
        // If writes must be synced, so must a write that survived a crash only in the page cache.
        if log.end() - log.synced_end >= config.flush_messages {
            log.checkpointed(log.checkpoint(log.start()).run()?);
        }
        Ok(log)
    }

    fn at_checkpoint(disk: SharedDisk, dir: &Path, stored: Option<StoredCheckpoint>) -> Self {
        let mut log = Self {
            disk,
            dir: dir.into(),
            start: Offset(0),
            segments: Vec::new(),
            held: Vec::new(),
            epochs: Default::default(),
            epoch_file: Default::default(),
            producers: Default::default(),
            transactions: Default::default(),
            recent: VecDeque::new(),
            unreplicated: Default::default(),
            in_flight: None,
            needs_trim: false,
            writeback: Writeback::default(),
            synced_end: Offset(0),
            dir_synced_to: None,
            checkpointed: CheckpointState::default(),
            wants_roll: false,
            compaction: Default::default(),
            swapping: None,
            obsolete: Vec::new(),
            lagging: None,
            generation: 0,
            level: FeatureLevel::OLDEST,
            epoch_bounds: EpochBounds::up_to(LeaderEpoch::NONE),
            gaps_below: Offset(0),
            faults: None,
            scrubs: 0,
            kept: Vec::new(),
        };
        let Some(stored) = stored else { return log };
        let StoredCheckpoint { log_start: start, recovery_point, high_watermark, .. } = stored;
        let segments = stored.segments.into_iter();
        log.segments = segments.map(|(summary, files)| Segment::new(summary, files)).collect();
        (log.epochs, log.producers) = (stored.epochs, stored.producers);
        (log.transactions, log.compaction) = (stored.transactions, stored.compaction);
        (log.start, log.synced_end) = (start, recovery_point);
        log.dir_synced_to = log.segments.last().map(|last| last.summary.base);
        // Version 2 does not say whether the log has gaps, so it may have them anywhere.
        let unknown = || Integrity { gaps_below: recovery_point, ..Integrity::default() };
        log.take_integrity(stored.integrity.unwrap_or_else(unknown));
        let (compaction, gaps_below) = (log.compaction, log.gaps_below);
        log.checkpointed = CheckpointState {
            start,
            recovery_point,
            high_watermark,
            compaction,
            gaps_below,
            scrubs: 0,
        };
        log
    }

    fn take_integrity(&mut self, integrity: Integrity) {
        let Integrity { scrubbed_ms, suspects, partly_indexed, needs_replay, undecided, .. } =
            integrity;
        self.gaps_below = integrity.gaps_below;
        self.segments.iter_mut().zip(scrubbed_ms).for_each(|(one, ms)| one.scrubbed_ms = ms);
        let listed = |bases: BTreeSet<_>| {
            bases.into_iter().filter(|base| self.find_segment(*base).is_some()).collect()
        };
        let (suspects, partly_indexed) = (listed(suspects), listed(partly_indexed));
        let faults =
            Faults { damage: Vec::new(), suspects, partly_indexed, needs_replay, undecided };
        self.faults = (faults != Faults::default()).then(|| Box::new(faults));
    }

    /// Renames the cleaned segment that the checkpoint committed, and removes obsolete files.
    /// Returns the names that are then in the directory.
    fn finish_checkpoint(&self) -> Result<Vec<String>> {
        let (names, mut has_changed) = (self.disk.list(&self.dir)?, false);
        for name in &names {
            let Some((base, extension)) = segment::parse_name(name) else { continue };
            let path = self.dir.join(name);
            let is_listed = self.find_segment(base).is_some();
            // A removal that was cut short leaves indexes without their segment.
            let lacks_log =
                || names.binary_search(&format!("{base:020}.{}", segment::LOG)).is_err();
            let is_obsolete = !is_listed
                && (base < self.synced_end || lacks_log())
                && segment::EXTENSIONS.contains(&extension);
            if is_listed && path == cleaned_path(&self.dir, base, self.compaction.serial) {
                self.disk.rename(&path, &segment::path(&self.dir, base, segment::LOG))?;
            } else if extension.ends_with(CLEANED) || is_obsolete {
                self.disk.remove(&path)?;
            } else {
                continue;
            }
            has_changed = true;
        }
        if has_changed { self.disk.list(&self.dir) } else { Ok(names) }
    }

    /// Starts a log without a checkpoint at its first segment. Returns the names in the directory.
    fn start_from_files(&mut self) -> Result<Vec<String>> {
        let names = self.disk.list(&self.dir)?;
        let mut files = names.iter().filter_map(|name| segment::parse_name(name));
        self.start = files.find(|file| file.1 == segment::LOG).map_or(Offset(0), |file| file.0);
        self.synced_end = self.start;
        Ok(names)
    }

    /// Checks that every checkpointed segment exists at its full size, and marks any other for
    /// repair. Returns the last segment's base offset if it is damaged, and so takes no appends.
    fn check_stored_segments(
        &mut self,
        names: &[String],
        interval_bytes: u32,
    ) -> Result<Option<Offset>> {
        let mut lost_last = None;
        for at in 0..self.segments.len() {
            let Summary { base, size, .. } = self.segments[at].summary;
            let path = segment::path(&self.dir, base, segment::LOG);
            let is_last = at + 1 == self.segments.len();
            let file = self.disk.open(&path, if is_last { Access::Write } else { Access::Read });
            let fault = match file.and_then(|file| file.size().at("read", &path)) {
                Ok(found) if found >= size.into() => None,
                Ok(found) => Some(format!("it has {found} bytes, and {size} were synced")),
                Err(StorageError::Io { cause, .. })
                    if matches!(cause.kind(), NotFound | IsADirectory) =>
                {
                    Some("it is missing".into())
                }
                Err(error) if !is_last && error.unreadable_file().is_some() => {
                    Some(error.to_string())
                }
                Err(error) => return Err(error),
            };
            let has = |extension| names.binary_search(&format!("{base:020}.{extension}")).is_ok();
            match fault {
                // Feature level 1 cannot repair ranges, so the whole log must be replicated again.
                Some(fault) if self.level < FeatureLevel::V2 => {
                    return Err(StorageError::damaged(&path, fault));
                }
                Some(_) => {
                    self.faults_mut().suspects.insert(base);
                    lost_last = is_last.then_some(base);
                }
                None if has(segment::OFFSET_INDEX) && has(segment::TIME_INDEX) => {}
                None => {
                    self.adopt(self.opener(at, interval_bytes).run()?);
                    self.release(true);
                }
            }
        }
        Ok(lost_last)
    }
}
