//! Retention. The log start offset advances at once, but files are removed only after a checkpoint
//! that no longer lists them, or else a restart would take their absence for damage.

use penstock_config::{Retention, TopicConfig};
use penstock_core::Offset;

use super::Log;

impl Log {
    /// The base offset of the first segment.
    pub fn first_offset(&self) -> Offset {
        self.segments[0].summary.base
    }

    /// The log start offset in the last checkpoint.
    pub fn stored_start(&self) -> Offset {
        self.checkpointed.start
    }

    pub fn size(&self) -> u64 {
        self.segments.iter().map(|segment| u64::from(segment.summary.size)).sum()
    }

    /// The offset below which retention may delete records. No segment goes that ends above `limit`.
    pub fn expired_below(&self, retention: Retention, limit: Offset, wall_ms: i64) -> Offset {
        let (mut below, mut size) = (self.start, self.size());
        for (at, segment) in self.segments.iter().enumerate() {
            let summary = &segment.summary;
            size -= u64::from(summary.size);
            let age = wall_ms.saturating_sub(self.newest_time(at));
            let is_expired = summary.end <= self.start
                || retention.bytes.is_some_and(|most| size >= most)
                || retention.ms.is_some_and(|most| age > most as i64);
            if !is_expired || summary.end > limit {
                break;
            }
            below = below.max(summary.end);
        }
        below
    }

    /// A segment's greatest timestamp, capped at the time when the segment was closed, so that a
    /// record dated far ahead cannot retain it for ever. The active segment has no such cap.
    pub(super) fn newest_time(&self, at: usize) -> i64 {
        let newest = self.segments[at].summary.newest.0;
        let closed_ms = self.segments.get(at + 1).map_or(i64::MAX, |next| next.summary.created_ms);
        if newest < 0 { closed_ms } else { newest.min(closed_ms) }
    }

    /// Requests a roll after `segment.ms` if the active segment would never expire, because its
    /// timestamps are missing or in the future. Returns whether a roll was requested.
    pub fn roll_if_undated(&mut self, config: &TopicConfig, wall_ms: i64) -> bool {
        let summary = &self.active().summary;
        let must_close = config.delete
            && config.retention_ms.is_some()
            && summary.size > 0
            && !(0..=wall_ms).contains(&summary.newest.0)
            && wall_ms.saturating_sub(summary.created_ms) > config.segment_ms;
        self.wants_roll |= must_close;
        must_close
    }

    /// Advances the log start offset to `offset`, and returns whether it moved.
    pub fn advance_start(&mut self, offset: Offset) -> bool {
        let start = offset.min(self.end());
        if start <= self.start {
            return false;
        }
        self.start = start;
        self.wants_roll |= start == self.end() && self.active().summary.size > 0;
        true
    }

    /// Drops the closed segments below the log start offset, and returns whether there were any. No
    /// compaction may be in progress.
    pub fn drop_hidden_segments(&mut self) -> bool {
        let closed = &self.segments[..self.segments.len() - 1];
        let hidden = closed.iter().take_while(|segment| segment.summary.end <= self.start).count();
        if hidden == 0 || self.swapping.is_some() {
            return false;
        }
        self.obsolete.extend(self.segments.drain(..hidden).map(|segment| segment.summary.base));
        let first = self.first_offset();
        self.held.retain(|base| *base >= first);
        self.transactions.forget_aborted(|marker| marker < first);
        self.forget_faults(|base| base < first);
        self.generation += 1;
        true
    }
}
