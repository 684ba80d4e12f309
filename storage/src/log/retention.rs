//! Dropping the start of a log. The start offset moves at once. The files go only after a
//! checkpoint that no longer lists them, or a restart would take their absence for damage.

use penstock_core::Offset;
use penstock_core::settings::TopicConfig;

use super::Log;

impl Log {
    /// Where the first file begins. Followers copy from here, since it lies between batches.
    pub fn first_offset(&self) -> Offset {
        self.segments[0].summary.base
    }

    /// The start offset that a restart would find.
    pub fn stored_start(&self) -> Offset {
        self.checkpointed.start
    }

    pub fn size(&self) -> u64 {
        self.segments.iter().map(|segment| u64::from(segment.summary.size)).sum()
    }

    /// The offset below which retention has no use for the log. It never passes `high_watermark`.
    pub fn expired_below(
        &self,
        config: &TopicConfig,
        high_watermark: Offset,
        wall_ms: i64,
    ) -> Offset {
        let (mut below, mut size) = (self.start, self.size());
        for (at, segment) in self.segments.iter().enumerate().filter(|_| config.delete) {
            let summary = &segment.summary;
            size -= u64::from(summary.size);
            let age = wall_ms.saturating_sub(self.newest_time(at, config));
            let is_expired = summary.end <= self.start
                || config.retention_bytes.is_some_and(|limit| size >= limit)
                || config.retention_ms.is_some_and(|limit| age > limit as i64);
            if !is_expired || summary.end > high_watermark {
                break;
            }
            below = below.max(summary.end);
        }
        below
    }

    /// A segment's greatest timestamp, but no later than it can have been written to, so that a
    /// record dated far ahead does not keep it for ever.
    pub(super) fn newest_time(&self, at: usize, config: &TopicConfig) -> i64 {
        let summary = &self.segments[at].summary;
        let closed_ms = match self.segments.get(at + 1) {
            Some(next) => next.summary.created_ms,
            None => summary.created_ms.saturating_add(config.segment_ms),
        };
        if summary.newest.0 < 0 { closed_ms } else { summary.newest.0.min(closed_ms) }
    }

    /// Hides the records below `offset`, and tells whether there were any.
    pub fn advance_start(&mut self, offset: Offset) -> bool {
        let start = offset.min(self.end());
        if start <= self.start {
            return false;
        }
        self.start = start;
        self.wants_roll |= start == self.end() && self.active().summary.size > 0;
        true
    }

    /// Lets go of the closed segments below the start, and tells whether there were any. No
    /// compaction may be under way.
    pub fn drop_hidden_segments(&mut self) -> bool {
        let closed = &self.segments[..self.segments.len() - 1];
        let hidden = closed.iter().take_while(|segment| segment.summary.end <= self.start).count();
        if hidden == 0 || self.swapping.is_some() {
            return false;
        }
        self.obsolete.extend(self.segments.drain(..hidden).map(|segment| segment.summary.base));
        let first = self.first_offset();
        self.held.retain(|base| *base >= first);
        self.layout += 1;
        true
    }
}
