//! How long ago the source had no more than the copy has now. Any record that the copy lacks has been
//! on the source for less time than that, so a shorter lag than `delete.retention.ms` misses no
//! tombstone.

use std::collections::VecDeque;

use penstock_core::Offset;

/// How many of the source's ends are noted within one `delete.retention.ms`, and kept at most.
const SAMPLES: usize = 32;

pub(crate) struct Lag {
    complete_ms: i64,
    /// The source's ends that the copy has yet to reach, each with when it was seen.
    ends: VecDeque<(Offset, i64)>,
}

impl Lag {
    pub fn since(complete_ms: i64) -> Self {
        Self { complete_ms, ends: VecDeque::new() }
    }

    pub fn ms(&self, wall_ms: i64) -> i64 {
        wall_ms.saturating_sub(self.complete_ms)
    }

    /// Notes where the copy and the source end now.
    pub fn update(&mut self, copied: Offset, source_end: Offset, retention_ms: i64, wall_ms: i64) {
        if copied >= source_end {
            self.ends.clear();
            return self.complete_ms = wall_ms;
        }
        while let Some((_, seen_ms)) = self.ends.pop_front_if(|end| end.0 <= copied) {
            self.complete_ms = seen_ms;
        }
        let is_due = |last: &(Offset, i64)| wall_ms - last.1 >= retention_ms / SAMPLES as i64;
        if self.ends.len() < SAMPLES && self.ends.back().is_none_or(is_due) {
            self.ends.push_back((source_end, wall_ms));
        }
    }
}
