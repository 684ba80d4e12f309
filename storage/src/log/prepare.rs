//! The blocking steps that may precede a write: opening the active segment, trimming what a failed
//! write left, listing a new epoch, rolling, and syncing directory entries for a durable write.

use std::path::Path;

use penstock_config::TopicConfig;
use penstock_core::Offset;
use penstock_core::batch::{Header, crc32c};

use super::epoch_file::{EpochFile, EpochFileWrite};
use super::writeback::{SMALLEST_STEP, Writeback};
use super::{Log, Opened, Opener, Segment};
use crate::disk::{Access, Disk};
use crate::index::{IndexChecksums, Indexes};
use crate::segment::{self, Summary};
use crate::{AtPath, Result, partition_dir};

#[derive(Debug)]
pub struct Prepare {
    active: Opener,
    trim: bool,
    roll: Option<Summary>,
    epoch_file: Option<EpochFileWrite>,
    barrier: Option<Barrier>,
}

/// The syncs after which an fdatasync of the active segment makes the whole log durable.
#[derive(Debug)]
struct Barrier {
    unsynced_segments: Vec<Offset>,
    is_first: bool,
}

#[derive(Debug)]
pub struct Prepared {
    active: Opened,
    rolled: Option<Opened>,
    passed_barrier: bool,
    epoch_file: Option<EpochFile>,
}

impl Prepared {
    pub fn rolled(&self) -> bool {
        self.rolled.is_some()
    }
}

impl Log {
    /// Returns the job that must run before `next`, which has its offset and epoch, can be staged
    /// or, if `next` is `None`, before a sync alone. `flush` is true if the write will sync.
    pub fn prepare(
        &self,
        next: Option<&Header>,
        config: &TopicConfig,
        flush: bool,
        wall_ms: i64,
    ) -> Option<Prepare> {
        let active = self.active();
        let summary = &active.summary;
        let roll = (self.wants_roll && summary.size > 0)
            || next.is_some_and(|next| self.must_roll(summary, next, config, wall_ms));
        let may_sync = flush || config.flush_messages < i64::MAX;
        let barrier = may_sync
            && (roll || self.dir_synced_to != Some(summary.base) || self.synced_end < summary.base);
        let is_open = active.file.is_some() && active.indexes.is_some();
        let epoch_file = self.epoch_file_write(next, may_sync);
        if is_open && !(roll || barrier || self.needs_trim || epoch_file.is_some()) {
            return None;
        }
        let closed_end = if roll { summary.end } else { summary.base };
        Some(Prepare {
            active: self.opener(self.segments.len() - 1, config.index_interval_bytes),
            trim: self.needs_trim,
            roll: roll.then(|| Summary::empty(summary.end, wall_ms)),
            epoch_file,
            barrier: barrier.then(|| Barrier {
                unsynced_segments: self.unsynced_segments(closed_end),
                is_first: self.dir_synced_to.is_none(),
            }),
        })
    }

    /// Whether the next write, or its [`Prepare`], may sync a segment.
    pub fn may_sync(&self, config: &TopicConfig, flush: bool) -> bool {
        flush || config.flush_messages < i64::MAX || self.needs_trim
    }

    /// Whether a [`Prepare`] is due even without a write, to roll or to rewrite the epoch file.
    pub fn needs_prepare(&self) -> bool {
        self.epoch_file.is_stale || (self.wants_roll && self.active().summary.size > 0)
    }

    /// Drops the work of a failed [`Prepare`], so that an idle log does not retry it endlessly.
    pub fn cancel_prepare(&mut self) {
        (self.epoch_file, self.wants_roll) = Default::default();
    }

    /// The segments below `end` that hold unsynced batches.
    pub(super) fn unsynced_segments(&self, end: Offset) -> Vec<Offset> {
        let summaries = self.segments.iter().rev().map(|segment| &segment.summary);
        let unsynced = summaries.take_while(|summary| summary.end > self.synced_end);
        unsynced.map(|summary| summary.base).filter(|base| *base < end).collect()
    }

    pub(super) fn must_roll(
        &self,
        active: &Summary,
        next: &Header,
        config: &TopicConfig,
        wall_ms: i64,
    ) -> bool {
        if active.size == 0 {
            return false;
        }
        // Kafka rolls by record timestamps. The broker's clock counts too, so that one record dated
        // far ahead cannot hold a segment open.
        let mut age = wall_ms.saturating_sub(active.created_ms);
        if active.first_timestamp >= 0 {
            age = age.max(next.max_timestamp().saturating_sub(active.first_timestamp));
        }
        let records =
            (active.end + next.last_offset_delta().into()).max(next.last_offset()) - active.base;
        let indexes = self.active().indexes.as_ref();
        active.size as usize + next.size() > config.segment_bytes as usize
            || age > config.segment_ms - self.jitter_ms(active, config)
            || records > i32::MAX.into()
            || indexes.is_some_and(|indexes| indexes.is_full(config.segment_index_bytes))
    }

    /// The roll jitter, which is constant for a segment and differs between partitions.
    fn jitter_ms(&self, active: &Summary, config: &TopicConfig) -> i64 {
        let most = config.segment_jitter_ms.min(config.segment_ms);
        if most <= 0 {
            return 0;
        }
        let seed = u64::from(crc32c(self.dir.as_os_str().as_encoded_bytes())) << 32;
        fastrand::Rng::with_seed(seed ^ active.base.0 as u64).i64(0..most)
    }

    pub fn prepared(&mut self, prepared: Prepared) {
        (self.needs_trim, self.epoch_file) =
            (false, prepared.epoch_file.unwrap_or(self.epoch_file));
        self.adopt(prepared.active);
        if let Some(rolled) = prepared.rolled {
            self.roll(rolled);
        }
        if prepared.passed_barrier {
            let base = self.active().summary.base;
            (self.dir_synced_to, self.synced_end) = (Some(base), self.synced_end.max(base));
        }
    }

    pub(super) fn roll(&mut self, next: Opened) {
        let closed = self.active_mut();
        if let Some(indexes) = &mut closed.indexes {
            indexes.note_newest(&closed.summary);
        }
        self.segments.push(Segment::new(next.summary, IndexChecksums::default()));
        self.recent.clear();
        self.unreplicated.clear();
        (self.writeback, self.wants_roll) = (Writeback::default(), false);
        self.adopt(next);
    }
}

impl Prepare {
    pub fn run(self) -> Result<Prepared> {
        let (disk, dir) = (&*self.active.disk, &*self.active.dir);
        let active = self.active.run()?;
        let may_have_spare_blocks = active.summary.size >= SMALLEST_STEP / 2;
        if self.trim || (self.roll.is_some() && may_have_spare_blocks) {
            let path = self.active.path();
            active.file.set_size(active.summary.size.into()).at("trim", &path)?;
            // Even at the same size, ext4 dirties the last page of a segment that may be synced.
            if self.trim || self.barrier.is_some() {
                active.file.sync().synced(&path)?;
            }
        }
        self.epoch_file.iter().try_for_each(|write| write.run(disk, dir))?;
        let rolled = self.roll.map(|summary| create_segment(disk, dir, summary)).transpose()?;
        if let Some(barrier) = &self.barrier {
            sync_segments(disk, dir, &barrier.unsynced_segments)?;
            partition_dir::sync_names(disk, dir, barrier.is_first)?;
        }
        let epoch_file = self.epoch_file.map(|write| write.outcome);
        Ok(Prepared { active, rolled, passed_barrier: self.barrier.is_some(), epoch_file })
    }
}

/// Creates a segment's files, the `.log` last, so that a failure leaves no unknown segment.
pub(super) fn create_segment(disk: &dyn Disk, dir: &Path, summary: Summary) -> Result<Opened> {
    let indexes = Box::<Indexes>::default();
    indexes.tails(IndexChecksums::default()).write(disk, dir, summary.base)?;
    let file = disk.open(&segment::path(dir, summary.base, segment::LOG), Access::Create)?;
    Ok(Opened::new(summary, file, Some(indexes)))
}

pub(super) fn sync_segments(disk: &dyn Disk, dir: &Path, bases: &[Offset]) -> Result<()> {
    bases.iter().try_for_each(|base| {
        let path = segment::path(dir, *base, segment::LOG);
        match disk.open(&path, Access::Read) {
            // Retention has already deleted the segment.
            Err(error) if error.is_not_found() => Ok(()),
            file => file?.sync().synced(&path),
        }
    })
}
