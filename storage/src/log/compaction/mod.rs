//! Compaction: when a log is due for it, and how a cleaned segment replaces the old ones.
//!
//! A round maps as many keys of the dirty part as fit, and rewrites the log up to there, a few
//! adjacent segments at a time. Each cleaned segment is synced under a temporary name, committed by
//! a checkpoint that carries its serial number, and only then renamed. Recovery completes or
//! discards a swap by that number, so a crash at any step leaves the old segments or the new one.

mod key_map;
mod rewrite;
#[cfg(test)]
mod tests;
mod transactions;

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use penstock_config::TopicConfig;
use penstock_core::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

use super::damage::SegmentView;
use super::{Log, Opened, Segment};
use crate::disk::SharedDisk;
use crate::index::IndexChecksums;
use crate::segment::{self, Summary};
use key_map::KeyMap;
use transactions::{AbortedRanges, RetainedTxns};

pub(super) const CLEANED: &str = "cleaned";

/// The compaction state that a log's checkpoint stores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// No key has two records below this offset.
    pub compacted_to: Offset,
    /// When the first of the remaining tombstones may be removed.
    pub tombstones_due_ms: Option<i64>,
    /// The serial number of the latest cleaned segment that has been committed.
    pub serial: u64,
}

/// The remaining work of one compaction round.
#[derive(Debug)]
pub struct Compaction {
    disk: SharedDisk,
    dir: Arc<Path>,
    config: TopicConfig,
    wall_ms: i64,
    limits: CompactionLimits,
    /// The segments that have yet to be rewritten.
    segments: VecDeque<(Summary, SegmentView)>,
    /// The last offset of each producer's last batch, whose header must stay.
    last_batches: BTreeSet<Offset>,
    /// The leader epoch of the last batch that the round has rewritten.
    last_epoch: LeaderEpoch,
    /// The key map, which the first step fills up to `progress.compacted_to`.
    keys: Option<KeyMap>,
    aborted: AbortedRanges,
    retained: RetainedTxns,
    /// The offsets of the transaction markers that the last step removed, in order.
    removed_markers: Vec<Offset>,
    progress: Progress,
}

#[derive(Clone, Debug)]
pub struct CompactionLimits {
    pub memory_bytes: usize,
    /// The seed of the key map's hash.
    pub seed: u128,
    pub expiry: Expiry,
    /// Once this flag is set, a running step stops at its next batch.
    pub cancelled: Arc<AtomicBool>,
}

/// Which tombstones and markers may be removed: those below an offset whose `delete.retention.ms` had
/// run out by a time. The default allows none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expiry {
    pub below: Offset,
    pub by_ms: i64,
}

impl Expiry {
    /// Allows whatever is due at `wall_ms`.
    pub fn at(wall_ms: i64) -> Self {
        Self { below: Offset(i64::MAX), by_ms: wall_ms }
    }
}

/// The outcome of one step, for [`Log::compacted`].
#[derive(Debug)]
pub struct Compacted {
    /// The cleaned segment, or `None` if nothing changed.
    rewritten: Option<Opened>,
    round: Box<Compaction>,
}

pub(super) fn cleaned_path(dir: &Path, base: Offset, serial: u64) -> PathBuf {
    segment::path(dir, base, &format!("{serial}.{CLEANED}"))
}

impl Log {
    /// How many leading segments may be compacted: those that are closed, below the last stable
    /// offset, old enough and intact. Damage may hide a record that a later tombstone must outlive.
    fn compactable(&self, config: &TopicConfig, high_watermark: Offset, wall_ms: i64) -> usize {
        let last_stable = self.last_stable(high_watermark);
        let first_damaged = self.segments_to_scrub().first().copied();
        let may_go = |at: &usize| {
            let age = wall_ms.saturating_sub(self.newest_time(*at));
            self.segments[*at].summary.end <= last_stable
                && first_damaged.is_none_or(|base| self.segments[*at].summary.base < base)
                && (config.min_compaction_lag_ms == 0 || age >= config.min_compaction_lag_ms)
        };
        (0..self.segments.len() - 1).take_while(may_go).count()
    }

    /// The offset up to which the log is durably compacted.
    pub fn compacted_to(&self) -> Offset {
        self.compaction.compacted_to.min(self.checkpointed.compaction.compacted_to)
    }

    /// Whether a tombstone or a marker had passed `delete.retention.ms` by `wall_ms`.
    pub fn has_due_tombstones(&self, wall_ms: i64) -> bool {
        self.compaction.tombstones_due_ms.is_some_and(|due| due <= wall_ms)
    }

    /// Returns the dirty ratio if a round is due, which it is at any ratio while the log is not
    /// compacted up to `wanted_to`. Also requests a roll if the active segment has records below that
    /// offset, or has passed `max.compaction.lag.ms`.
    pub fn compaction_need(
        &mut self,
        config: &TopicConfig,
        high_watermark: Offset,
        wall_ms: i64,
        (expiry, wanted_to): (Expiry, Offset),
    ) -> Option<f64> {
        if !config.compact || self.swapping.is_some() {
            return None;
        }
        let is_overdue = |summary: &Summary| {
            let first = Some(summary.first_timestamp).filter(|first| *first >= 0);
            let since = first.unwrap_or(i64::MAX).min(summary.created_ms);
            summary.size > 0 && wall_ms.saturating_sub(since) > config.max_compaction_lag_ms
        };
        let active = &self.active().summary;
        self.wants_roll |= is_overdue(active) || (active.size > 0 && active.base < wanted_to);
        let segments = &self.segments[..self.compactable(config, high_watermark, wall_ms)];
        let summaries = || segments.iter().map(|segment| &segment.summary);
        let dirty = || summaries().filter(|summary| summary.end > self.compaction.compacted_to);
        let size = |summary: &Summary| f64::from(summary.size);
        let ratio = dirty().map(size).sum::<f64>() / summaries().map(size).sum::<f64>().max(1.0);
        let has_old_tombstones = self.has_due_tombstones(expiry.by_ms);
        let is_wanted = self.compaction.compacted_to < wanted_to;
        let is_due = (ratio > 0.0 && (is_wanted || ratio >= config.min_cleanable_dirty_ratio))
            || dirty().any(is_overdue)
            || (has_old_tombstones && !segments.is_empty());
        is_due.then_some(ratio)
    }

    /// Starts a round. No segment may be deleted or truncated until the round ends or is dropped.
    pub fn compaction(
        &self,
        config: &TopicConfig,
        high_watermark: Offset,
        wall_ms: i64,
        limits: CompactionLimits,
    ) -> Box<Compaction> {
        let segments = &self.segments[..self.compactable(config, high_watermark, wall_ms)];
        let end = segments.last().map_or(Offset(0), |last| last.summary.end);
        let lasts = self.producers.iter().filter_map(|(_, producer)| producer.batches.last());
        Box::new(Compaction {
            disk: self.disk.clone(),
            dir: self.dir.clone(),
            config: config.clone(),
            wall_ms,
            limits,
            segments: (0..).zip(segments).map(|(at, one)| (one.summary, self.view(at))).collect(),
            last_batches: lasts.map(|it| it.base_offset + i64::from(it.records - 1)).collect(),
            // No replica can have diverged before epoch 0, so where that epoch starts is not needed.
            last_epoch: LeaderEpoch(0),
            keys: None,
            aborted: AbortedRanges::new(self.transactions.aborted_between(Offset(0), end)),
            retained: RetainedTxns::default(),
            removed_markers: Vec::new(),
            progress: Progress { tombstones_due_ms: None, ..self.compaction },
        })
    }

    /// Whether a rewritten segment still waits for the checkpoint that renames it.
    pub fn is_swapping(&self) -> bool {
        self.swapping.is_some()
    }

    /// Applies a step's result, and returns the rest of the round, if any. The next step may run
    /// once no swap is pending.
    pub fn compacted(&mut self, step: Compacted) -> Option<Box<Compaction>> {
        let Compacted { rewritten, round } = step;
        if let Some(new) = rewritten {
            let Summary { base, end, .. } = new.summary;
            let first = self.segment_at(base);
            let count = self.segments[first..].partition_point(|old| old.summary.base < end);
            let segment = Segment {
                file: Some(new.file),
                indexes: new.indexes,
                txn_indexed: self.segments[first].txn_indexed.filter(|entries| *entries == 0),
                scrubbed_ms: round.wall_ms,
                ..Segment::new(new.summary, IndexChecksums::default())
            };
            let replaced = self.segments.splice(first..first + count, [segment]);
            self.obsolete.extend(replaced.skip(1).map(|old| old.summary.base));
            self.held.retain(|held| !(base..end).contains(held));
            self.held.push(base);
            self.forget_faults(|old| (base..end).contains(&old));
            self.allow_gaps_below(end);
            self.transactions
                .forget_aborted(|marker| round.removed_markers.binary_search(&marker).is_ok());
            self.compaction.serial = round.progress.serial;
            self.swapping = Some(base);
            self.generation += 1;
        }
        if round.segments.is_empty() {
            self.compaction = round.progress;
            return None;
        }
        Some(round)
    }
}
